"""A batch of prefilled chat turns, and the answers to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unghost._utils.checks import whole_number
from unghost._utils.errors import UnghostError
from unghost._utils.loops import shared_length
from unghost.models.lvlm.decoder import Batch, Past
from unghost.models.lvlm.families import Family
from unghost.models.lvlm.running import running
from unghost.models.lvlm.text import ChatText


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]  # without the end of the turn
    pieces: list[str]  # one for each token; they join to `text`
    residuals: Tensor  # float32 [tokens, width] on the CPU: the outputs that predict the tokens


@dataclass(frozen=True)
class Turn:
    seen: Past  # up to the end of the image
    prompt: str
    opening: str


class Dialogue:
    """Both methods start from the same prefill, in any order and any number of times."""

    def __init__(self, family: Family, text: ChatText, turns: Sequence[Turn]) -> None:
        self._family, self._text, self._turns = family, text, turns
        self._tokens = [text.tokens(turn.prompt, turn.opening) for turn in turns]
        if not turns:
            return
        rows = list(zip(turns, self._tokens, strict=True))
        lengths = [self._fitting(len(turn.seen) + len(tokens)) for turn, tokens in rows]
        with running(family.model):
            batch = Batch(family, [turn.seen for turn in turns])
            outputs = batch.read(self._tokens)
        self._last = outputs[range(len(turns)), [len(tokens) - 1 for tokens in self._tokens]]
        self._pasts = batch.pasts(lengths)

    def generate(
        self, max_tokens: int, stop: Callable[[int, str], bool] | None = None
    ) -> list[Answer]:
        """The greedy continuation of each opening. `stop(row, text)` ends a row at that text."""
        max_tokens = whole_number(max_tokens, "max_tokens")
        if not self._turns:
            return []
        tokens: list[list[int]] = [[] for _ in self._turns]
        residuals = [[self._last[:0].cpu()] for _ in self._turns]
        ends = self._ends()

        def goes_on(row: int, token: int, output: Tensor) -> bool:
            if token in ends:
                return False
            tokens[row].append(token)
            residuals[row].append(output[None])
            stopped = stop is not None and stop(row, self._text.decode(tokens[row]))
            return not stopped and len(tokens[row]) < max_tokens

        model, rows, outputs = self._family.model, list(range(len(tokens))), self._last
        with running(model):
            batch = Batch(self._family, self._pasts)
            while True:
                # Soft-capping keeps the order of the logits.
                chosen = model.get_output_embeddings()(outputs).argmax(-1).tolist()
                steps = zip(rows, chosen, outputs.cpu(), strict=True)
                live = [i for i, step in enumerate(steps) if goes_on(*step)]
                if not live:
                    break
                if len(live) < len(rows):
                    batch.keep(live)
                    rows = [rows[i] for i in live]
                outputs = batch.read([[chosen[i]] for i in live])[:, 0]
        return [self._answer(t, torch.cat(r)) for t, r in zip(tokens, residuals, strict=True)]

    def force(self, answers: Sequence[tuple[str, str]]) -> list[Answer]:
        """Make each row say its opening, a lead-in and an ending. The answer is the ending."""
        if len(answers) != len(self._turns):
            raise UnghostError(
                f"There are {len(self._turns)} questions and {len(answers)} answers: give one each."
            )
        if not answers:
            return []
        pasts, rows, endings = zip(
            *(self._script(row, *answer) for row, answer in enumerate(answers)), strict=True
        )
        with running(self._family.model):
            outputs = Batch(self._family, pasts).read(rows)
        return [
            self._answer(ending, output[len(row) - len(ending) : len(row)])
            for output, row, ending in zip(outputs, rows, endings, strict=True)
        ]

    def _script(self, row: int, lead_in: str, ending: str) -> tuple[Past, list[int], list[int]]:
        """The part of the prefill that holds, the tokens to read after it, and the ending's."""
        turn, prefilled = self._turns[row], self._tokens[row]
        whole = self._text.tokens(turn.prompt, turn.opening, lead_in, ending)
        self._fitting(len(turn.seen) + len(whole))
        start = shared_length(whole, self._text.tokens(turn.prompt, turn.opening, lead_in))
        if start < len(whole) and self._text.decode([whole[start]]) == " ":
            start += 1  # the joining space is a token of its own, and says nothing of the ending
        kept = min(shared_length(whole, prefilled), start - 1)
        past = self._pasts[row].without_last(len(prefilled) - kept)
        # The last token predicts nothing that is wanted, but no row may be empty.
        return past, whole[kept:-1] or whole[kept:], whole[start:]

    def _answer(self, tokens: list[int], residuals: Tensor) -> Answer:
        residuals = residuals.to("cpu", torch.float32, copy=True)
        if not residuals.isfinite().all():
            raise UnghostError("The model's output is not finite: use bfloat16 or float32.")
        pieces = self._text.pieces(tokens)
        return Answer("".join(pieces), tokens, pieces, residuals)

    def _ends(self) -> set[int]:
        ends = self._family.model.generation_config.eos_token_id
        return self._text.ends | set([ends] if isinstance(ends, int) else ends or [])

    def _fitting(self, length: int) -> int:
        window = self._family.decoder.config.max_position_embeddings
        if length > window:
            raise UnghostError(
                f"This prompt has {length} tokens and the model reads {window}: shorten it."
            )
        return length
