"""Who sees which map, in which order, and with which class as the first option."""

import math
import random
from collections import Counter
from typing import NamedTuple

from unghost._utils.errors import UnghostError

ARMS = ("plain", "osp")
PROMPTS = 3  # of a photo: its two classes, and then one that is absent
_PAPERS_TRIALS = 30


class Trial(NamedTuple):
    photo: int
    prompt: int
    method: int
    arm: int
    swapped: bool  # whether the photo's second class is the first option


def trial_count(wanted: int | None, photos: int, methods: int) -> int:
    """By default near the paper's, and with every prompt equally often in every condition."""
    conditions = methods * len(ARMS)
    if wanted is not None and wanted % conditions:
        raise UnghostError(
            f"trials is {wanted}: give a multiple of {conditions}, so that a participant sees each "
            "method equally often with and without OSP."
        )
    if photos < (least := wanted or conditions):
        raise UnghostError(
            f"{least} trials need as many photos, since nobody sees one twice, and there are "
            f"{photos} besides the tutorial's and the attention check's: give more images, or "
            f"fewer {'trials' if wanted else 'methods'}."
        )
    step = conditions * PROMPTS if conditions * PROMPTS <= photos else conditions
    return wanted or step * min(max(1, round(_PAPERS_TRIALS / step)), photos // step)


def round_size(photos: int, methods: int, trials: int) -> int:
    """The fewest participants who see every map equally often."""
    return math.lcm(photos * PROMPTS * methods * len(ARMS), trials) // trials


def assign(
    photos: int, methods: int, trials: int, participants: int, rng: random.Random
) -> list[list[Trial]]:
    """Each participant's trials, for whole rounds of at least this many participants.

    A round deals from one stream, in which the photos and the kinds of map each go round in turn.
    When a pairing would come again, the kinds move on by one. That happens only after whole turns
    through the conditions, so every participant has each of those equally often.
    """
    conditions = methods * len(ARMS)
    kinds, size = conditions * PROMPTS, round_size(photos, methods, trials)
    period = math.lcm(photos, kinds)
    first, views = rng.sample(range(photos), photos), Counter[tuple[int, int]]()
    lists: list[list[Trial]] = []
    while len(lists) < participants:
        order, stream = rng.sample(range(photos), photos), []
        for place in range(size * trials):
            photo, kind = order[place % photos], (place + place // period) % kinds
            turn, condition = divmod(kind, conditions)
            method, arm = divmod(condition, len(ARMS))
            # Alike for all maps of a photo, so the right answer is first as often as second.
            swapped = (first[photo] + views[photo, kind]) % 2 == 1
            views[photo, kind] += 1
            stream.append(Trial(photo, (turn + method) % PROMPTS, method, arm, swapped))
        # Neighbours in the stream see a photo in the same arm. Shuffled, a round that is cut short
        # is a random sample of the whole one.
        starts = rng.sample(range(0, len(stream), trials), size)
        lists += [rng.sample(stream[start : start + trials], trials) for start in starts]
    return lists
