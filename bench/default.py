"""The default against its alternatives, on the reporting half of a dataset: see docs/results.md.

python bench/default.py controls DATASET       # OSP, against random words and the mean word
python bench/default.py faithfulness DATASET   # insertion and deletion, against plain LeGrad
python bench/default.py cost DATASET           # time for one photo, against min-max LeGrad
"""

import argparse
from functools import partial

import numpy as np

import unghost
from ghosts import HALVES
from timing import machine, medians
from unghost.attribution.settings import Settings
from unghost.data.datasets import Dataset, open_dataset
from unghost.evaluation import evaluate
from unghost.evaluation.protocols import Walk
from unghost.evaluation.result import measure
from unghost.evaluation.scorer import PLAIN, Arm

STEPS = 6


def controls(explainer: unghost.Explainer, dataset: Dataset) -> None:
    protocols, arms = ["absent", "nearest"], ["random-atoms", "vocabulary-mean"]
    print(evaluate(explainer, dataset, protocols=protocols, controls=arms).table())


def faithfulness(explainer: unghost.Explainer, dataset: Dataset) -> None:
    walk, classes = Walk(dataset, "absent"), list(dataset.classes)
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


def cost(explainer: unghost.Explainer, dataset: Dataset) -> None:
    explain = partial(explainer.explain, dataset.load(dataset.ids[0]).image, dataset.classes)
    seconds = medians(
        {
            "minmax LeGrad": partial(explain, method="legrad", scale="minmax"),
            "default, tiles=1": partial(explain, tiles=1),
            "default": explain,
        }
    )
    print(f"{machine()}; {len(dataset.classes)} prompts")
    for name, value in seconds.items():
        print(f"{name}: {value:.2f} s, {value / seconds['minmax LeGrad']:.1f}x")


def main() -> None:
    jobs = {job.__name__: job for job in (controls, faithfulness, cost)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("dataset")
    parser.add_argument("--half", choices=HALVES, default="reporting")
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.dataset)
    dataset.ids = sorted(dataset.ids)[HALVES[arguments.half]]
    jobs[arguments.job](unghost.Explainer.from_pretrained(), dataset)


if __name__ == "__main__":
    main()
