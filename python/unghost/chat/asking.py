"""Asking the model itself whether a thing is in the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from unghost._utils.loops import batched, shared_length
from unghost.chat.phrases import with_article
from unghost.chat.sight import Sight, Statement, Verdict


@dataclass(frozen=True)
class Probe:
    """A question whose next token is a yes or a no."""

    tokens: list[int]
    yes: list[int]
    no: list[int]

    @classmethod
    def of(cls, sight: Sight, thing: str, plural: bool) -> "Probe":
        question = f"Are there {thing}" if plural else f"Is there {with_article(thing)}"
        turn = partial(sight.inspection.tokens, f"{question} in the image?")
        (tokens, yes, no), lower = _fork(turn("Yes"), turn("No")), _fork(turn("yes"), turn("no"))
        if lower[0] == tokens and len({yes, no, *lower[1:]}) == 4:  # some models prefer these
            return cls(tokens, [yes, lower[1]], [no, lower[2]])
        return cls(tokens, [yes], [no])

    def margin(self, sight: Sight, final: Tensor) -> Tensor:
        """The log-odds of yes, given the outputs for its tokens."""
        logits = sight.model.logits(final[-1])
        return logits[self.yes].logsumexp(0) - logits[self.no].logsumexp(0)


def ask(sight: Sight, statements: Sequence[Statement]) -> list[Verdict]:
    """The probability of yes against no."""
    probes = [Probe.of(sight, m.claim, m.plural) for s in statements for m in s.mentions]
    margins = []
    for batch in batched(probes, sight.rows_at_once):
        states = sight.inspection.read([probe.tokens for probe in batch])
        margins += [p.margin(sight, s.final) for p, s in zip(batch, states, strict=True)]
    return [Verdict(chance) for chance in torch.stack(margins).cpu().double().sigmoid().tolist()]


def _fork(first: list[int], second: list[int]) -> tuple[list[int], int, int]:
    """The tokens that two turns share, and the next of each."""
    shared = shared_length(first, second)
    return first[:shared], first[shared], second[shared]
