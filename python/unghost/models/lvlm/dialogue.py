"""Chat turns: their tokens under the model's template, and the answers to a batch of them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from unghost._utils.checks import whole_number
from unghost._utils.errors import UnghostError
from unghost._utils.loops import shared_length
from unghost.models.checkpoints import quiet_transformers
from unghost.models.lvlm.decoder import DecoderBatch, KVCache
from unghost.models.lvlm.families import Family


class ChatTemplate:
    """Between text and tokens."""

    def __init__(self, name: str, family: Family) -> None:
        processor = family.processor
        if not processor.chat_template:
            raise UnghostError(f"{name} has no chat template: choose an instruction-tuned model.")
        self._processor, self._tokenizer = processor, processor.tokenizer
        self._image, self._image_end = family.placeholder, family.image_token + family.after_image
        self.image_id: int = self._tokenizer.convert_tokens_to_ids(family.image_token)
        added = self._tokenizer.added_tokens_decoder
        self._special = {i for i, token in added.items() if token.special}
        self._special |= {*self._tokenizer.all_special_ids, self.image_id}
        spellings = [*self._tokenizer.convert_ids_to_tokens(sorted(self._special)), self._image]
        self._reserved = re.compile("|".join(map(re.escape, spellings)))
        # Decoded on its own, a SentencePiece token loses its leading space.
        self._anchor = self._encode("a")

        before, image, after = self.prompt("QUESTION", image=True).partition(self._image)
        if not image or "QUESTION" in before:
            raise UnghostError(f"The chat template of {name} must put the image before the text.")
        if after.rstrip().endswith("<think>"):
            raise UnghostError(f"{name} reasons before every answer: use its Instruct version.")
        turns = [_message("user", "QUESTION"), _message("assistant", "REPLY")]
        before, _, after = self._render(turns).partition("REPLY")
        self._gap = " " if before.endswith(" ") else ""
        closing = [token for token in self._encode(after) if token in self._special]
        self.ends = {*closing[:1], self._tokenizer.eos_token_id} - {None}

    def prompt(self, text: str, *, image: bool) -> str:
        turn = _message("user", self._plain(text))
        if image:
            turn["content"].insert(0, {"type": "image"})
        return self._render([turn], add_generation_prompt=True)

    def lacks_start(self, prompt: str) -> bool:
        """Some templates write the start token, and others leave it to the tokenizer."""
        start = self._tokenizer.bos_token
        return not (start and prompt.startswith(start))

    def tokens(self, question: "Question", *reply: str) -> list[int]:
        """The tokens that follow the image, if any, with the parts of a reply joined by spaces."""
        prompt = self.prompt(question.text, image=question.prefix is not None)
        parts = (self._plain(part).strip() for part in (question.opening, *reply))
        if said := " ".join(filter(None, parts)):
            prompt += ("" if prompt[-1].isspace() else self._gap) + said
        _, image, rest = prompt.partition(self._image)
        if not image:
            return self._encode(prompt, self.lacks_start(prompt))
        # With the image token in front, the rest is not taken for the start of a text.
        ids = self._encode(self._image_end + rest)
        return ids[ids.index(self.image_id) + 1 :]

    def first_token(self, word: str) -> int:
        tokens = self._encode(f"a {word}")[len(self._anchor) :]
        # The joining space may be a token of its own.
        return next((token for token in tokens if self.decode([token]) != " "), tokens[-1])

    def decode(self, tokens: Sequence[int]) -> str:
        ids = self._anchor + [token for token in tokens if token not in self._special]
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False).partition("a")[2]

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character of several tokens goes to the one that completes it."""
        text = self.decode(tokens)
        ends = (shared_length(self.decode(tokens[:n]), text) for n in range(len(tokens) + 1))
        return [text[start:end] for start, end in pairwise(accumulate(ends, max))]

    def _render(self, turns: list[dict[str, Any]], **options: bool) -> str:
        with quiet_transformers():  # SmolVLM 2's processor may warn of its own arguments each time
            return self._processor.apply_chat_template(turns, tokenize=False, **options)

    def _encode(self, text: str, add_start: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=add_start, verbose=False)["input_ids"]

    def _plain(self, text: str) -> str:
        if not isinstance(text, str):
            raise UnghostError(f"A chat model reads text, not {type(text).__name__}.")
        if found := self._reserved.search(text):
            raise UnghostError(f"{found[0]!r} is a control token of this model: remove it.")
        if found := re.search("[\ud800-\udfff]", text):
            raise UnghostError(f"{found[0]!r} is not a character: give the text as UTF-8.")
        return text


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}]}


@dataclass(frozen=True, eq=False)
class ImagePrefix:
    """A prompt read up to the end of its image. It holds keys and values on the model's device."""

    cache: KVCache
    model: object  # the one that read it


@dataclass(frozen=True)
class Question:
    prefix: ImagePrefix | None  # None: text only
    text: str
    opening: str = ""  # the answer is made to begin with it


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: list[int]  # without the end of the turn
    pieces: list[str]  # one for each token; they join to `text`
    residuals: Tensor  # float32 [tokens, width] on the CPU: the outputs that predict the tokens


class Dialogue:
    """A batch of turns. Every method starts from the same prefill, as often as wanted."""

    def __init__(self, family: Family, template: ChatTemplate, turns: Sequence[Question]) -> None:
        self._family, self._template, self._turns = family, template, turns
        self._tokens = [template.tokens(turn) for turn in turns]
        if not turns:
            return
        seen = [turn.prefix.cache if turn.prefix else KVCache() for turn in turns]
        pairs = zip(seen, self._tokens, strict=True)
        lengths = [fitting(family, len(cache) + len(tokens)) for cache, tokens in pairs]
        with family.running():
            batch = DecoderBatch(family, seen)
            outputs = batch.read(self._tokens)
        self._last = outputs[range(len(turns)), [len(tokens) - 1 for tokens in self._tokens]]
        self._caches = batch.caches(lengths)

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
            stopped = stop is not None and stop(row, self._template.decode(tokens[row]))
            return not stopped and len(tokens[row]) < max_tokens

        model, rows, outputs = self._family.model, list(range(len(tokens))), self._last
        with self._family.running():
            batch = DecoderBatch(self._family, self._caches)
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
        caches, rows, endings = zip(
            *(self._script(row, *answer) for row, answer in enumerate(answers)), strict=True
        )
        with self._family.running():
            outputs = DecoderBatch(self._family, caches).read(rows)
        return [
            self._answer(ending, output[len(row) - len(ending) : len(row)])
            for output, row, ending in zip(outputs, rows, endings, strict=True)
        ]

    def next_residuals(self) -> Tensor:
        """What predicts the token after each opening, even if it ends the turn: [rows, width]."""
        return self._answer([], self._last).residuals

    def repeat(self, answers: Sequence[Answer]) -> list[Answer]:
        """Make each row say a generated answer token for token, which its text may not spell."""
        rows = [answer.tokens for answer in answers]
        with self._family.running():
            outputs = DecoderBatch(self._family, self._caches).read(rows)
        residuals = torch.cat([self._last[:, None], outputs], 1)
        return [self._answer(t, r[: len(t)]) for t, r in zip(rows, residuals, strict=True)]

    def _script(self, row: int, lead_in: str, ending: str) -> tuple[KVCache, list[int], list[int]]:
        """The part of the prefill that holds, the tokens to read after it, and the ending's."""
        turn, prefilled = self._turns[row], self._tokens[row]
        whole = self._template.tokens(turn, lead_in, ending)
        fitting(self._family, len(self._caches[row]) - len(prefilled) + len(whole))
        start = shared_length(whole, self._template.tokens(turn, lead_in))
        if start < len(whole) and self._template.decode([whole[start]]) == " ":
            start += 1  # the joining space is a token of its own, and says nothing of the ending
        kept = min(shared_length(whole, prefilled), start - 1)
        cache = self._caches[row].without_last(len(prefilled) - kept)
        # The last token predicts nothing that is wanted, but no row may be empty.
        return cache, whole[kept:-1] or whole[kept:], whole[start:]

    def _answer(self, tokens: list[int], residuals: Tensor) -> Answer:
        residuals = residuals.to("cpu", torch.float32, copy=True)
        if not residuals.isfinite().all():
            raise UnghostError("The model's output is not finite: use dtype float32.")
        pieces = self._template.pieces(tokens)
        return Answer("".join(pieces), tokens, pieces, residuals)

    def _ends(self) -> set[int]:
        ends = self._family.model.generation_config.eos_token_id
        return self._template.ends | set([ends] if isinstance(ends, int) else ends or [])


def fitting(family: Family, length: int) -> int:
    window = family.decoder.config.max_position_embeddings
    if length > window:
        raise UnghostError(
            f"This prompt has {length} tokens and the model reads {window}: shorten it."
        )
    return length
