"""Each prompt's rivals in a model's text space, and the lead that each needs to put it out.

They are the nearest words of the vocabulary, the prompt's neighbours in the lexicon, and the
user's distractors.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch import Tensor

from unghost.attribution.osp import TextSpace
from unghost.attribution.presence import FROM_VOCABULARY, Contest
from unghost.data.labels import prompt_text
from unghost.dictionary import Distractors, default_vocabulary, distractors_of
from unghost.dictionary.relatives import (
    LARGEST_NEIGHBOURHOOD,
    SMALL_GROUP,
    Relatives,
    Usage,
    relatives,
)

FROM_DISTRACTORS = 16
# The lead that a rival needs, in standard scores, if it is as far from the prompt as words usually
# are. It grows with the group that holds both: in a large one, the two may be side by side.
TOLERANCE, LARGE_GROUP = 0.58, 120
USAGE_FACTORS = {Usage.EVERYDAY: 2, Usage.PHRASE: 1, Usage.SPECIALIST: 0.55}  # for neighbours
NAMED_TOLERANCE = 0.3  # of a lone distractor. The more there are, the likelier one leads by chance
_NEAREST_DISTANCE = 0.15  # of the usual one
_AT_ONCE = 2**24  # values of a temporary
_IN_CACHE = 128  # this many prompts' rivals are copied at a time


def find_rivals(
    space: TextSpace,
    prompts: Sequence[str],
    targets: Tensor,
    distractors: Distractors | None,
    neighbours: bool,
    known: Mapping[int, Relatives],
) -> tuple[list[str], Contest]:
    """All the words that are anyone's rival, and the contest, whose indices are into them.

    `known` has the relatives of the rows that are no text.
    """
    vocabulary, step = default_vocabulary(), max(1, _AT_ONCE // len(space.vocabulary))
    named = _named(space, prompts, targets, distractors) if distractors else repeat([])
    roles: list[np.ndarray] = []
    own, counts = [], []
    for first in range(0, len(prompts), step):
        cosines = (targets[first : first + step] @ space.vocabulary.T).numpy()
        for prompt, near in zip(prompts[first : first + step], cosines, strict=True):
            kin = known.get(len(roles)) or relatives(prompt_text(prompt), vocabulary[near.argmax()])
            roles.append(kin.roles)
            counts.append(min(len(kin.akin), FROM_VOCABULARY))
            own.append(_tolerances(kin, near, next(named), neighbours))

    number = {word: i for i, word in enumerate(dict.fromkeys(chain(vocabulary, *own)))}
    others = list(number)[len(vocabulary) :]
    embedded = space.centred
    if others:
        embedded = torch.cat([embedded, space.embed(others, "rivals") - space.mean])
    shape = (
        len(prompts),
        FROM_VOCABULARY + max(len(r) - n for r, n in zip(own, counts, strict=True)),
    )
    indices, tolerances = np.zeros(shape, np.int64), np.full(shape, np.inf, np.float32)
    for row, (rivals, count) in enumerate(zip(own, counts, strict=True)):
        columns = slice(start := FROM_VOCABULARY - count, start + len(rivals))
        indices[row, columns] = [number[word] for word in rivals]
        tolerances[row, columns] = list(rivals.values())
    tables = map(torch.from_numpy, (np.stack(roles), indices, tolerances))
    contest = Contest(embedded, targets - space.mean, *tables)
    usual = (2 * space.centred.square().sum(1).mean()).sqrt()
    distances = _distances(contest, space.centred) / usual
    contest.tolerances.mul_(distances.clamp_min(_NEAREST_DISTANCE))
    return list(number), contest


def _tolerances(
    kin: Relatives, cosines: np.ndarray, distractors: list[str], neighbours: bool
) -> dict[str, float]:
    """One prompt's rivals, those of the vocabulary first, before their distances count."""
    vocabulary = default_vocabulary()
    nearest = kin.akin[np.argsort(-cosines[kin.akin], kind="stable")[:FROM_VOCABULARY]]
    groups = zip(nearest.tolist(), kin.groups[nearest].tolist(), strict=True)
    rivals = {vocabulary[i]: _tolerance(group) for i, group in groups}
    named = {
        w: kin.group_with(w) for w in islice(filter(kin.admits, distractors), FROM_DISTRACTORS)
    }
    if neighbours:
        factor = USAGE_FACTORS[kin.usage]
        if any(group <= LARGEST_NEIGHBOURHOOD for group in named.values()):
            factor = max(factor, 1)  # the user has said what the choice is between
        rivals |= {word: factor * _tolerance(group) for word, group in kin.neighbours.items()}
    most = NAMED_TOLERANCE * math.sqrt(len(distractors))
    for word, group in named.items():
        rivals[word] = min(most, _tolerance(group), rivals.get(word, most))
    return rivals


@cache
def _tolerance(group: int) -> float:
    return TOLERANCE * math.sqrt(min(max(group, SMALL_GROUP), LARGE_GROUP) / SMALL_GROUP)


def _named(
    space: TextSpace, prompts: Sequence[str], targets: Tensor, distractors: Distractors
) -> Iterator[list[str]]:
    """Each prompt's nearest distractors, nearest first, with some to spare for its own kinds."""
    shared = space.embed(distractors, "distractors") if isinstance(distractors, tuple) else None
    entries = distractors_of(prompts, distractors)
    for prompt, target, words in zip(prompts, targets, entries, strict=True):
        if not words:
            yield []
            continue
        embedded = shared if words is distractors else None
        cosines = (space.embed(words, "distractors") if embedded is None else embedded) @ target
        nearest = cosines.topk(min(len(words), 8 * FROM_DISTRACTORS)).indices.tolist()
        itself = prompt_text(prompt).casefold()
        yield [words[i] for i in nearest if words[i].casefold() != itself]


def _distances(contest: Contest, vocabulary: Tensor) -> Tensor:
    """From each prompt to each of its rivals: near words can only differ by a little."""
    words, targets, _, rivals, _ = contest
    products = []
    for own, some in zip(targets.split(_IN_CACHE), rivals.split(_IN_CACHE), strict=True):
        everyday = (own @ vocabulary.T).gather(1, some[:, :FROM_VOCABULARY])
        others = (words[some[:, FROM_VOCABULARY:]] @ own[..., None])[..., 0]
        products.append(torch.cat([everyday, others], 1))
    squares = words.norm(dim=1).square()[rivals] + targets.square().sum(1, keepdim=True)
    return (squares - 2 * torch.cat(products)).clamp_min(0).sqrt()
