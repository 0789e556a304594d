"""The default against its alternatives, under the `absent` protocol.

python bench/default.py constants DATASET      # cross-validates the default's constants
python bench/default.py faithfulness DATASET   # insertion and deletion, against plain LeGrad
python bench/default.py cost DATASET           # time, against min-max LeGrad
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

import unghost
from timing import machine, medians
from unghost.attribution.plan import view_encoder
from unghost.attribution.presence import DEFAULT_PRESENCE, PRESENCES
from unghost.attribution.settings import Settings
from unghost.evaluation.metrics import THRESHOLDS, metrics, summands
from unghost.evaluation.protocols import Walk
from unghost.evaluation.result import measure
from unghost.evaluation.scorer import PLAIN, Arm, score_maps
from unghost.evaluation.summary import FOLDS

HEADLINE = ("auroc", "miou", "pointing", "hallucination")
MAP_CHOICES = list(product((1, 2), (1, 3), (0.5, 0.7, 0.9)))  # tiles, layers, cosine quantile
SCALE_CHOICES = list(product((2.3, 2.7, 3.1), (1, 2)))  # presence midpoint, contrast
SHIPPED = (2, 1, 0.7, 2.7, 2)
STEPS = 10


def constants(explainer: unghost.Explainer, walk: Walk) -> None:
    """Choose every constant and the threshold on four folds, and report on the fifth."""
    classes, space = list(walk.dataset.classes), explainer.text_space(Settings().template)
    plans = [
        explainer.plan(
            classes,
            Settings(tiles=t, layers=n, osp=unghost.OSP(max_cosine=space.cosine_quantile(q))),
        )
        for t, n, q in MAP_CHOICES
    ]
    per_image, encode = [], view_encoder(explainer.adapter, plans)
    for sample, pairs in walk:
        activations = encode([sample.image])
        scores = []
        for plan in plans:
            maps = plan.apply(activations).cpu()
            stretched, evidence = maps.scaled("minmax")[0], maps.scores.evidence[0, :, None, None]
            for midpoint, contrast in SCALE_CHOICES:
                gate = replace(PRESENCES[DEFAULT_PRESENCE], midpoint=midpoint)(evidence)
                grids = dict(zip(classes, stretched**contrast * gate, strict=True))
                scores.append(score_maps(sample, pairs, grids, 0.4))
        per_image.append(summands(np.stack(scores)).sum(1)[:, : len(THRESHOLDS)])

    choices = [(*a, *b) for a, b in product(MAP_CHOICES, SCALE_CHOICES)]
    folds = np.stack([sum(per_image[i::FOLDS]) for i in range(FOLDS)])

    def held_out(allowed: list[int]) -> str:
        total = 0
        for fold in folds:
            m = metrics((folds.sum(0) - fold)[allowed])
            merit = m["auroc"] + m["miou"] + m["pointing"] - m["hallucination"]
            choice, cut = np.unravel_index(merit.argmax(), merit.shape)
            total += fold[allowed[choice], cut]
        return "  ".join(f"{name} {metrics(total)[name]:.1f}" for name in HEADLINE)

    print(f"All {len(choices)} choices cross-validated: {held_out(list(range(len(choices))))}")
    print("Threshold only, by tiles, layers, cosine quantile, midpoint and contrast:")
    for i, choice in enumerate(choices):
        if sum(a != b for a, b in zip(choice, SHIPPED, strict=True)) <= 1:
            print(f"  {choice}{' shipped' * (choice == SHIPPED):8} {held_out([i])}")


def faithfulness(explainer: unghost.Explainer, walk: Walk) -> None:
    classes = list(walk.dataset.classes)
    variants = {"default": Settings(), "plain LeGrad": Settings("legrad", None, "minmax")}
    arms = [
        Arm(PLAIN, explainer.plan(classes, settings), settings.scale, explainer.adapter)
        for settings in variants.values()
    ]
    evaluation = measure(walk, arms, "cross-validated", STEPS)
    for title, result in zip(variants, evaluation.to_dict()["results"], strict=True):
        names = ("insertion", "deletion", "insertion_minus_deletion")
        print(title, *(f"{name} {result['metrics'][name]['value']:.2f}" for name in names))
    by_image: dict[str, list[float]] = {}
    for row in evaluation.rows():
        totals = by_image.setdefault(row["image"], [0, 0])
        totals[0] += row["insertion_minus_deletion"] * (-1 if row["method"] == "legrad" else 1)
        totals[1] += 1 / len(arms)
    drawn = np.random.default_rng(0).choice(list(by_image.values()), (1000, len(by_image))).sum(1)
    low, high = np.percentile(drawn[:, 0] / drawn[:, 1], [2.5, 97.5])
    print(f"default minus LeGrad, {STEPS} steps, 95% interval: {low:+.2f} to {high:+.2f}")


def cost(explainer: unghost.Explainer, walk: Walk) -> None:
    image = walk.dataset.load(walk.dataset.ids[0]).image
    explain = partial(explainer.explain, image, walk.dataset.classes)
    seconds = medians(
        {
            "minmax LeGrad": partial(explain, method="legrad", scale="minmax"),
            "default, tiles=1": partial(explain, tiles=1),
            "default": explain,
        }
    )
    print(f"{machine()}; {len(walk.dataset.classes)} prompts")
    for name, value in seconds.items():
        print(f"{name}: {value:.2f} s, {value / seconds['minmax LeGrad']:.1f}x")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (constants, faithfulness, cost)}
    if len(sys.argv) != 3 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    jobs[sys.argv[1]](unghost.Explainer.from_pretrained(), Walk(sys.argv[2], "absent"))
