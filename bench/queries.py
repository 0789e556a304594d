"""A crop of a class from one photo as the query, in the other photos: see docs/queries.md.

python bench/queries.py DATASET [--model NAME] [--half tuning]
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

import unghost
from ghosts import HALVES, LEAST_AREA
from unghost.attribution.explainer import DEFAULT_MODEL
from unghost.attribution.grids import resize
from unghost.attribution.plan import view_encoder
from unghost.attribution.presence import SEEN
from unghost.attribution.settings import Settings
from unghost.data.datasets import Sample, open_dataset

LEAST_SIDE, CROPS_A_CLASS = 64, 3


def large(sample: Sample) -> dict[str, np.ndarray]:
    return {name: mask for name, mask in sample.masks.items() if mask.mean() >= LEAST_AREA}


def crops(samples: list[Sample]) -> Iterator[tuple[str, str, unghost.Query]]:
    """The box of a class's largest region, in its first photos, if another photo has it too."""
    photos, taken = Counter(name for each in samples for name in large(each)), Counter[str]()
    for sample in samples:
        for name, mask in large(sample).items():
            regions, _ = ndimage.label(mask)
            rows, columns = ndimage.find_objects(regions)[np.bincount(regions[mask]).argmax() - 1]
            crop = sample.image.crop((columns.start, rows.start, columns.stop, rows.stop))
            if photos[name] > 1 and taken[name] < CROPS_A_CLASS and min(crop.size) >= LEAST_SIDE:
                taken[name] += 1
                yield name, sample.id, unghost.Query.from_image(crop, name=f"{name} {taken[name]}")


def main(explainer: unghost.Explainer, samples: list[Sample]) -> None:
    classes, sources, queries = map(list, zip(*crops(samples), strict=True))
    crop = explainer.embedding_plan(queries, Settings())
    plans = {
        "crop": crop,
        "crop, osp=False": crop.with_queries(crop.targets),
        "class name": explainer.plan(classes, Settings()),
    }
    encode = view_encoder(explainer.adapter, list(plans.values()), half=True)
    hits: dict[tuple[str, str], dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        activations, masks = encode([sample.image]), large(sample)
        for variant, plan in plans.items():
            maps = plan.apply(activations).cpu()
            seen = (maps.scores.presence[0] >= SEEN).tolist()
            for name, source, lit, grid in zip(classes, sources, seen, maps.raw[0], strict=True):
                if name not in sample.present:
                    hits["lit", variant][name].append(lit)
                elif name in masks and source != sample.id:
                    peak = resize(grid, masks[name].shape).argmax()
                    hits["found", variant][name].append(lit)
                    hits["pointing", variant][name].append(masks[name].flat[peak])
    print(f"{len(samples)} photos, {len(queries)} crops of {len(set(classes))} classes")
    for (figure, variant), by_class in sorted(hits.items()):
        mean = np.mean([np.mean(each) for each in by_class.values()])
        pairs, dogs = sum(map(len, by_class.values())), by_class.get("dog", [])
        print(f"{figure}, {variant}: {mean:.1%} of {pairs} pairs; dog {sum(dogs)} of {len(dogs)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--half", choices=HALVES, default="reporting")
    given = parser.parse_args()
    dataset = open_dataset(given.dataset)
    chosen = [dataset.load(each) for each in sorted(dataset.ids)[HALVES[given.half]]]
    main(unghost.Explainer.from_pretrained(given.model), chosen)
