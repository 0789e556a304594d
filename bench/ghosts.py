"""The headline figures: what is found, which ghosts are lit, pointing, and `segment`.

    python bench/ghosts.py DATA [--model NAME] [--half tuning] [--only lookalikes] [--json]

DATA has the folders lookalikes, coco-more, person-parts and car-parts: see docs/results.md. By file
name, the first, third and so on of each one's photos are reported on, and the others were tuned on.
"""

import argparse
import csv
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import unghost
from unghost.attribution import competition
from unghost.attribution.explainer import DEFAULT_MODEL
from unghost.attribution.grids import resize
from unghost.attribution.plan import Maps, Plan, view_encoder
from unghost.attribution.presence import SEEN
from unghost.attribution.settings import Settings
from unghost.data.datasets import Sample, open_dataset
from unghost.data.images import load_image
from unghost.evaluation.metrics import mean_iou
from unghost.evaluation.scorer import count_overlaps

VARIANTS = {"default": None, "tiles=1": 1}
HALVES = {"reporting": slice(0, None, 2), "tuning": slice(1, None, 2)}
LEAST_AREA = 0.02
Figures = dict[str, dict[str, tuple[float, int]]]  # by name and variant: a percentage, and of what


def lookalikes(explainer: unghost.Explainer, folder: Path, half: slice) -> Figures:
    with (folder / "pairs.csv").open(encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["image"])[half]
    hits = _hits()
    for row in rows:
        shown, other = pair = [row["shown"], row["lookalike"]]
        named = unghost.OSP({shown: [other], other: [shown]})
        plans = {
            (variant, suffix): explainer.plan(pair, Settings(tiles=tiles, osp=osp))
            for variant, tiles in VARIANTS.items()
            for suffix, osp in (("", unghost.OSP()), (", the other named", named))
        }
        encode = view_encoder(explainer.adapter, list(plans.values()), half=True)
        activations = encode([load_image(folder / "images" / row["image"])])
        for (variant, suffix), plan in plans.items():
            found, lit = _seen(plan.apply(activations).cpu())
            hits[f"The class shown is found{suffix}"][variant].append(found)
            hits[f"Its look-alike is lit{suffix}"][variant].append(lit)
    return _shares(hits)


def coco(explainer: unghost.Explainer, folder: Path, half: slice) -> Figures:
    categories = json.loads((folder / "instances.json").read_text(encoding="utf-8"))["categories"]
    family = {each["name"]: each["supercategory"] for each in categories}
    hits, labeller = _hits(), _Labeller(explainer, folder, None)
    for sample, variant, maps in labeller.walk(half):
        families = {family[name] for name in sample.present}
        for name, seen, grid in zip(labeller.classes, _seen(maps), maps.scaled()[0], strict=True):
            if name not in sample.present:
                hits["Absent classes lit"][variant].append(seen)
                if family[name] in families:
                    hits["Those of a present supercategory lit"][variant].append(seen)
            elif (mask := sample.masks.get(name)) is not None and mask.mean() >= LEAST_AREA:
                kind = "People" if name == "person" else "Other objects"
                hits[f"{kind} found"][variant].append(seen)
                hits["Pointing"][variant].append(mask.flat[resize(grid, mask.shape).argmax()])
    return _shares(hits) | labeller.ious()


def parts(explainer: unghost.Explainer, folder: Path, half: slice, whole: str) -> Figures:
    labeller = _Labeller(explainer, folder, whole)
    for _ in labeller.walk(half):
        pass
    return labeller.ious()


class _Labeller:
    """Lets all of a dataset's classes compete on each photo, and sums the overlaps."""

    def __init__(self, explainer: unghost.Explainer, folder: Path, whole: str | None) -> None:
        self._dataset, self._folder, self._whole = open_dataset(folder), folder, whole
        self.classes = list(self._dataset.classes)
        prompts = competition.part_prompts(self.classes, whole) if whole else self.classes
        self._plans: dict[str, Plan] = {
            variant: explainer.embedding_plan(prompts, Settings(tiles=tiles)).competing()
            for variant, tiles in VARIANTS.items()
        }
        self._encode = view_encoder(explainer.adapter, list(self._plans.values()), half=True)
        self._pixels = {variant: np.zeros((len(self.classes), 3)) for variant in VARIANTS}

    def walk(self, half: slice) -> Iterator[tuple[Sample, str, Maps]]:
        index = {name: i for i, name in enumerate(self.classes)}
        for image in sorted(self._dataset.ids)[half]:
            sample = self._dataset.load(image)
            activations = self._encode([sample.image])
            for variant, plan in self._plans.items():
                maps = plan.apply(activations).cpu()
                (leads,) = competition.leads(maps, within=self._whole is not None)
                labels = competition.label_map(leads, sample.image.size[::-1]).numpy()
                overlaps = count_overlaps(sample, labels, index)
                self._pixels[variant][overlaps[:, 0]] += overlaps[:, 1:]
                yield sample, variant, maps

    def ious(self) -> Figures:
        ious = {v: (float(mean_iou(p)), int((p[:, 0] > 0).sum())) for v, p in self._pixels.items()}
        return {f"IoU over classes, {self._folder.name}": ious}


def _seen(maps: Maps) -> list[bool]:
    assert maps.scores is not None
    return (maps.scores.presence[0] >= SEEN).tolist()


def _hits() -> dict[str, dict[str, list[bool]]]:
    return defaultdict(partial(defaultdict, list))


def _shares(hits: dict[str, dict[str, list[bool]]]) -> Figures:
    return {
        name: {variant: (100 * float(np.mean(own)), len(own)) for variant, own in each.items()}
        for name, each in sorted(hits.items())
    }


JOBS = {
    "lookalikes": lookalikes,
    "coco-more": coco,
    "person-parts": partial(parts, whole="person"),
    "car-parts": partial(parts, whole="car"),
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--half", choices=HALVES, default="reporting")
    parser.add_argument("--only", choices=JOBS, action="append")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    explainer, figures = unghost.Explainer.from_pretrained(arguments.model), Figures()
    for name in arguments.only or JOBS:
        figures |= JOBS[name](explainer, arguments.data / name, HALVES[arguments.half])
    if arguments.json:
        print(json.dumps(figures))
        return
    print(f"{arguments.model}, on the {arguments.half} half\n")
    print("| Figure | Of |", " | ".join(VARIANTS), "|\n" + "| --- " * (2 + len(VARIANTS)) + "|")
    for name, each in figures.items():
        values = " | ".join(f"{each[variant][0]:.1f}" for variant in VARIANTS)
        print(f"| {name} | {each['default'][1]:,} | {values} |")


if __name__ == "__main__":
    main()
