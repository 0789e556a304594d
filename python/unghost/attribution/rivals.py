"""Each prompt's rivals in a model's text space, and the lead that each needs to put it out.

They are the nearest words of the vocabulary, the prompt's neighbours in the lexicon, and the
user's distractors.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch import Tensor

from unghost.attribution.osp import TextSpace
from unghost.attribution.presence import Contest
from unghost.data.labels import readable
from unghost.dictionary import Distractors, default_vocabulary
from unghost.dictionary.relatives import (
    LARGEST_NEIGHBOURHOOD,
    SMALL_GROUP,
    Relatives,
    Usage,
    relatives,
)

FROM_VOCABULARY, FROM_DISTRACTORS = 24, 16
# The lead that a rival needs, in standard scores, if it is as far from the prompt as words usually
# are. It grows with the group that holds both: in a large one, the two may be side by side.
TOLERANCE, LARGE_GROUP = 0.58, 120
USAGE_FACTORS = {Usage.EVERYDAY: 2, Usage.PHRASE: 1, Usage.SPECIALIST: 0.55}  # for neighbours
NAMED_TOLERANCE = 0.3  # of a lone distractor. The more there are, the likelier one leads by chance
_NEAREST_DISTANCE = 0.15  # of the usual one
_AT_ONCE = 2**24  # values of a temporary


def find_rivals(
    space: TextSpace,
    prompts: Sequence[str],
    targets: Tensor,
    distractors: Distractors | None,
    neighbours: bool,
) -> tuple[list[str], Contest]:
    """All the words that are anyone's rival, and the contest, whose indices are into them."""
    vocabulary, step = default_vocabulary(), max(1, _AT_ONCE // len(space.vocabulary))
    named = _named(space, prompts, targets, distractors) if distractors else repeat([])
    roles, own = [], []
    for first in range(0, len(prompts), step):
        cosines = (targets[first : first + step] @ space.vocabulary.T).numpy()
        for prompt, near in zip(prompts[first : first + step], cosines, strict=True):
            kin = relatives(readable(prompt), vocabulary[near.argmax()])
            roles.append(kin.roles)
            own.append(_tolerances(kin, near, next(named), neighbours))

    number = {word: i for i, word in enumerate(dict.fromkeys(chain(vocabulary, *own)))}
    others = list(number)[len(vocabulary) :]
    embedded = space.centred
    if others:
        embedded = torch.cat([embedded, space.embed(others, "rivals") - space.mean])
    shape = len(prompts), max(1, *map(len, own))
    indices, tolerances = np.zeros(shape, np.int64), np.full(shape, np.inf, np.float32)
    for row, rivals in enumerate(own):
        indices[row, : len(rivals)] = [number[word] for word in rivals]
        tolerances[row, : len(rivals)] = list(rivals.values())
    tables = map(torch.from_numpy, (np.stack(roles), indices, tolerances))
    contest = Contest(embedded, targets - space.mean, *tables)
    usual = (2 * space.centred.square().sum(1).mean()).sqrt()
    contest.tolerances.mul_((_distances(contest) / usual).clamp_min(_NEAREST_DISTANCE))
    return list(number), contest


def _tolerances(
    kin: Relatives, cosines: np.ndarray, distractors: list[str], neighbours: bool
) -> dict[str, float]:
    """One prompt's rivals, before their distances count."""
    vocabulary = default_vocabulary()
    nearest = kin.akin[np.argsort(-cosines[kin.akin], kind="stable")[:FROM_VOCABULARY]]
    rivals = {vocabulary[i]: _tolerance(kin.groups[i]) for i in nearest}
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


def _tolerance(group: int) -> float:
    return TOLERANCE * math.sqrt(min(max(group, SMALL_GROUP), LARGE_GROUP) / SMALL_GROUP)


def _named(
    space: TextSpace, prompts: Sequence[str], targets: Tensor, distractors: Distractors
) -> Iterator[list[str]]:
    """Each prompt's nearest distractors, nearest first, with some to spare for its own kinds."""
    shared = space.embed(distractors, "distractors") if isinstance(distractors, tuple) else None
    for prompt, target in zip(prompts, targets, strict=True):
        words = distractors if isinstance(distractors, tuple) else distractors.get(prompt)
        if not words:
            yield []
            continue
        cosines = (space.embed(words, "distractors") if shared is None else shared) @ target
        nearest = cosines.topk(min(len(words), 8 * FROM_DISTRACTORS)).indices.tolist()
        itself = readable(prompt).casefold()
        yield [words[i] for i in nearest if words[i].casefold() != itself]


def _distances(contest: Contest) -> Tensor:
    """From each prompt to each of its rivals: near words can only differ by a little."""
    step = max(1, _AT_ONCE // 16 // (contest.rivals.shape[1] * contest.words.shape[1]))
    parts = zip(contest.rivals.split(step), contest.targets.split(step), strict=True)
    return torch.cat([contest.words[r].sub_(t[:, None]).norm(dim=-1) for r, t in parts])
