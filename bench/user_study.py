"""How often a user study's tests find an effect that is not there, on simulated participants.

    python bench/user_study.py [STUDIES]

Each study has 3 methods, 24 photos and 18 trials, and stops after 30 participants, in the middle of
its second round. No method and no arm is better on average. People differ in skill and in which
method and arm suit them, and prompts differ in difficulty. In the second case, photos too differ in
which method and arm suit them.
"""

import random
import sys
from collections import defaultdict

import numpy as np
from scipy import special, stats

from unghost.study.anova import two_way
from unghost.study.assignment import assign

METHODS, PHOTOS, TRIALS, PARTICIPANTS = 3, 24, 18, 30
EFFECTS = ("method", "osp", "interaction")


def tastes(count: int, rng: np.random.Generator) -> np.ndarray:
    """In logits: [count, methods, arms]."""
    shapes = [(count, METHODS, 1), (count, 1, 2), (count, METHODS, 2)]
    return np.sum(np.broadcast_arrays(*(rng.normal(0, 0.5, shape) for shape in shapes)), 0)


def simulate(seed: int, photos_differ: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Accuracy by participant, by photo and by answer, each [units, methods, arms]."""
    rng = np.random.default_rng(seed)
    lists = assign(PHOTOS, METHODS, TRIALS, PARTICIPANTS, random.Random(seed))[:PARTICIPANTS]
    photo, prompt, method, arm, _ = np.array(lists).reshape(-1, 5).T
    person = np.arange(PARTICIPANTS).repeat(TRIALS)
    logits = 0.5 + rng.normal(size=PARTICIPANTS)[person] - (prompt == 2)
    logits += rng.normal(size=(PHOTOS, 3))[photo, prompt]
    logits += tastes(PARTICIPANTS, rng)[person, method, arm]
    logits += photos_differ * tastes(PHOTOS, rng)[photo, method, arm]
    right = rng.random(len(logits)) < special.expit(logits)

    def means(unit: np.ndarray) -> np.ndarray:
        totals = np.zeros((unit.max() + 1, METHODS, 2, 2))
        np.add.at(totals, (unit, method, arm), np.column_stack([right, np.ones_like(right)]))
        return totals[..., 0] / totals[..., 1]

    answers = right[np.lexsort((arm, method))].reshape(METHODS, 2, -1).transpose(2, 0, 1)
    return means(person), means(photo), answers.astype(float)


def as_independent(values: np.ndarray) -> np.ndarray:
    """The p-values of the ordinary two-way ANOVA."""
    cells = values.mean(0) - values.mean()
    method, arm = cells.mean(1, keepdims=True), cells.mean(0, keepdims=True)
    parts = np.broadcast_arrays(method, arm, cells - method - arm)
    df = np.array([METHODS - 1, 1, METHODS - 1])
    squares = len(values) * np.square(parts).sum((1, 2)) / df
    return stats.f.sf(squares / values.var(0, ddof=1).mean(), df, cells.size * (len(values) - 1))


def main(studies: int) -> None:
    for photos_differ in (False, True):
        found = defaultdict(list)
        for seed in range(studies):
            people, photos, answers = simulate(seed, photos_differ)
            ours = [[test["p"] for test in two_way(m).values()] for m in (people, photos)]
            found["by participant"].append(ours[0])
            found["by photo"].append(ours[1])
            found["both"].append(np.max(ours, 0))
            found["participants' means as independent"].append(as_independent(people))
            found["answers as independent"].append(as_independent(answers))
        print(f"\nPhotos suit methods and arms: {photos_differ}. p < 0.05 for {', '.join(EFFECTS)}")
        for test, p in found.items():
            print(f"{test:36}", *(f"{share:6.1%}" for share in (np.array(p) < 0.05).mean(0)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
