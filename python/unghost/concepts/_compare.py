"""Discovers concepts in several ways on part of a labelled dataset, and measures on the rest."""

import os
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Unpack

import torch
from PIL import Image

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost.concepts._alignment import DEFAULT_BERT, DEFAULT_CLIP, Judges
from unghost.concepts._cases import LabelledLike, opened
from unghost.concepts._decomposers import DECOMPOSERS
from unghost.concepts._dictionary import ConceptDictionary
from unghost.concepts._discover import discover_variants
from unghost.concepts._errands import Spreading
from unghost.concepts._evaluate import measure
from unghost.concepts._evaluation import ConceptEvaluation, title
from unghost.concepts._model import DEFAULT_MODEL, Loader, ModelLike
from unghost.concepts._photos import ImagesLike, Source, sources
from unghost.concepts._prompts import DEFAULT_PROMPT, GUIDED
from unghost.concepts._settings import PIPELINES, Settings, SharedOptions
from unghost.concepts.work import require_local
from unghost.data.collections import Labelled
from unghost.data.labels import readable

_DEFAULT_CONCEPTS = 10


def compare(
    dataset: LabelledLike,
    model: ModelLike = DEFAULT_MODEL,
    *,
    pipelines: str | Sequence[str] = PIPELINES,
    decomposers: str | Sequence[str] = tuple(DECOMPOSERS),
    prompts: str | Sequence[str] = DEFAULT_PROMPT,
    train: ImagesLike | None = None,
    test_share: float = 0.5,
    clip_model: str = DEFAULT_CLIP,
    bert_model: str = DEFAULT_BERT,
    limit: int | None = None,
    work: str | os.PathLike[str] | None = None,
    batch_size: int = 8,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
    **options: Unpack[SharedOptions],
) -> ConceptEvaluation:
    """`discover` with every combination of the three lists, then `evaluate`. Passes are shared.

    Without `concepts`, they are the dataset's `max_concepts` (10) commonest main subjects.

    Args:
        dataset: Class folders, or a dataset with masks, such as COCO.
        pipelines, decomposers, prompts: What to compare. Several prompts are the prompt ablation.
        train: Images to discover in. By default, those of the dataset that are not held out.
        test_share: Without `train`, the share of each concept's images that is held out.

    The other arguments are as for `discover` and `evaluate`.
    """
    for name in options:
        checks.one_of(name, SharedOptions.__annotations__, "option")
    base = Settings(**({"max_concepts": _DEFAULT_CONCEPTS} | options))  # type: ignore[arg-type]
    choices = product(
        checks.some_of(pipelines, PIPELINES, "pipeline"),
        checks.some_of(decomposers, DECOMPOSERS, "decomposer"),
        checks.some_of(prompts, GUIDED, "prompt"),
    )
    limit = None if limit is None else checks.whole_number(limit, "limit")
    if checks.fraction(test_share, "test_share") == 0:
        raise UnghostError("test_share=0 leaves nothing to measure on: raise it.")
    batch_size = checks.whole_number(batch_size, "batch_size")
    labelled, loader = opened(dataset), Loader(device, dtype, allow_pickle)
    loader.check()
    require_local(work)
    listed = None if train is None else sources(train)
    by_subject = _by_subject(labelled)
    commonest = sorted(by_subject, key=lambda name: (-len(by_subject[name]), name))
    concepts = base.concepts or tuple(commonest[: base.max_concepts])
    groups = [by_subject[c.casefold()] for c in concepts if c.casefold() in by_subject]
    if not groups:
        raise UnghostError(f"No image of {labelled.name} has a concept as its main subject.")
    held_out = list(labelled.ids)
    if listed is None:
        rng = random.Random(base.seed)
        held_out = [i for g in groups for i in rng.sample(g, max(1, round(test_share * len(g))))]
        rest = sorted(set(labelled.ids).difference(held_out))
        if not (listed := [Source(i, partial(_image, labelled, i)) for i in rest]):
            raise UnghostError("No image is left to discover in: lower test_share, or give train.")

    variants: dict[str, Settings] = {}
    for pipeline, decomposer, prompt in choices:
        each = replace(
            base, concepts=concepts, pipeline=pipeline, decomposer=decomposer, prompt=prompt
        )
        variants.setdefault(title(each.describe()), each)
    judges = Judges(clip_model, bert_model, loader)  # a misspelt name fails before the long part
    found = discover_variants(
        listed, list(variants.values()), model, loader, work, batch_size, Spreading()
    )
    failures = [
        f"{name}: {each}"
        for name, each in zip(variants, found, strict=True)
        if isinstance(each, UnghostError)
    ]
    if not (dictionaries := [each for each in found if isinstance(each, ConceptDictionary)]):
        raise UnghostError(failures[0])
    return measure(dictionaries, labelled, held_out, judges, limit, batch_size, base.seed, failures)


def _by_subject(dataset: Labelled) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    with progress("Reading labels", len(dataset.ids), show=len(dataset.ids) > 200) as advance:
        for image_id in dataset.ids:
            advance(1)
            try:
                label = dataset.load(image_id)[1]
            except UnghostError:
                continue  # it is not held out, so discovery reads it again and reports it
            if label is not None:
                groups.setdefault(readable(label).casefold(), []).append(image_id)
    return groups


def _image(dataset: Labelled, image_id: str) -> Image.Image:
    return dataset.load(image_id)[0]
