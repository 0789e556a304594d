"""Asking the model itself whether a thing is in the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from unghost._utils.loops import batched, shared_length
from unghost.chat.phrases import Mention, with_article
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


def ask(sight: Sight, statements: Sequence[Statement]) -> list[Verdict]:
    """The probability of yes against no."""
    mentions = [mention for statement in statements for mention in statement.mentions]
    return [Verdict(chance) for chance in margins(sight, mentions).sigmoid().tolist()]


def margins(sight: Sight, mentions: Sequence[Mention]) -> Tensor:
    """The log-odds of yes for each claim, in float64 on the CPU. Each is asked once."""
    claims = [(mention.claim, mention.plural) for mention in mentions]
    found = {}
    for batch in batched(list(dict.fromkeys(claims)), sight.rows_at_once):
        probes = [Probe.of(sight, *claim) for claim in batch]
        states = sight.inspection.read([probe.tokens for probe in probes])
        logits = sight.model.logits(torch.stack([own[-1] for own in states]))
        for claim, probe, own in zip(batch, probes, logits, strict=True):
            found[claim] = own[probe.yes].logsumexp(0) - own[probe.no].logsumexp(0)
    return torch.stack([found[claim] for claim in claims]).cpu().double()


def _fork(first: list[int], second: list[int]) -> tuple[list[int], int, int]:
    """The tokens that two turns share, and the next of each."""
    shared = shared_length(first, second)
    return first[:shared], first[shared], second[shared]
