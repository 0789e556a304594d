"""Table A.11: LeGrad, CHILI and the default on parts, with and without OSP."""

import copy
import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from paper_scores import key_of, mask_key, model_key, photos
from paper_tables import LOOSE, PLAIN, Tables, loosened, published, table, thrice, title, titles
from unghost import OSP, Explainer, dictionary
from unghost.attribution.head_weights import HeadWeights
from unghost.attribution.settings import Settings
from unghost.data.datasets import Dataset
from unghost.data.images import digest
from unghost.evaluation.probes import ALPHA, fit_heads
from unghost.evaluation.protocols import Walk

# The paper's threshold, max_atoms and max_cosine.
A11 = {"legrad": (0.725, 3, 0.85), "chili": (0.5, 4, 0.7)}
PROBE_PHOTOS = 50
COLUMNS = [*thrice("miou"), ("map", "paper"), ("map", "equal")]
COLUMNS += [("auroc", "equal"), ("pointing", "equal")]


def half(dataset: Dataset, first: int) -> Dataset:
    """By name, every second photo. As in ghosts.py, the half from 0 is reported on."""
    part = copy.copy(dataset)
    part.ids = sorted(dataset.ids)[first::2]
    return part


def fitted(tables: Tables, explainer: Explainer, probes: Dataset, chili: Settings) -> HeadWeights:
    walk = Walk(probes, "other-object", limit=min(PROBE_PHOTOS, tables.limit), seed=tables.seed)
    samples = (probes.load(image) for image in walk.order())
    labels = [(digest(s.image), {n: mask_key(s, n) for n in s.masks}) for s in samples]
    key = key_of("heads", model_key(explainer), chili.size, ALPHA, walk.most, labels)

    def fit() -> np.ndarray:
        return np.array(json.dumps(fit_heads(explainer, walk, chili)[0].to_json()))

    return HeadWeights.from_json(json.loads(tables.store.kept(key, fit).item()))


def parts(tables: Tables, dataset: Dataset) -> Iterator[str]:
    """The dictionary is the names of all parts. Those that a photo shows would leak its labels."""
    words, reported, rows = dictionary.from_classes(dataset.classes), [half(dataset, 0)], []
    for explainer in tables.encoders:
        arms, family = {}, explainer.adapter.family
        for method, (threshold, atoms, cosine) in A11.items():
            osp = OSP(words, max_atoms=atoms, max_cosine=cosine)
            own = Settings(
                method, osp, "minmax", tables.size or 224, threshold=threshold, paper=True
            )
            if method == "chili":
                own = replace(own, head_weights=fitted(tables, explainer, half(dataset, 1), own))
            arms[method, PLAIN], arms[method, "paper"] = replace(own, osp=None), own
            arms[method, "loose"] = loosened(own)
        samples = photos(reported, "other-object", tables.seed)
        theirs = tables.measure(explainer, reported, arms, samples)
        # Apart, since the paper's forward pass resizes position embeddings in its own way.
        arms = {("densecam", PLAIN): Settings(osp=None), ("densecam", "default"): Settings()}
        samples = photos(reported, "other-object", tables.seed)
        for found in (theirs, tables.measure(explainer, reported, arms, samples)):
            for method, arm in (label for label in found.plans if label[1] != PLAIN):
                changes = found.changes((method, arm))
                if method not in A11:
                    changes = {key: each for key, each in changes.items() if key[1] == "equal"}
                where = [f"A.11 {dataset.name}", explainer.adapter.name, method, arm]
                cells = tables.cells(where, published("A.11", method, family), changes, COLUMNS)
                name = title(method, family) + f", at {LOOSE}" * (arm == "loose")
                rows.append([name, *found.extent((method, arm)), *cells])
    if rows:
        header = ["Method", "Photos", "Changed", *titles(COLUMNS)]
        yield from table(f"Table A.11: {dataset.name}", header, rows)
