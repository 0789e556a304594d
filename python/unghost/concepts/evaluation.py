"""Measures concept dictionaries on labelled images that they have not seen."""

import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Unpack

import torch
from PIL import Image
from torch import Tensor

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched, progress
from unghost.concepts.contrast import without
from unghost.concepts.controls import Controls
from unghost.concepts.decomposers import DECOMPOSERS
from unghost.concepts.dictionary import ConceptDictionary, Stored
from unghost.concepts.discovery import DiscoverySettings, SharedOptions, discover_variants
from unghost.concepts.metrics import DEFAULT_BERT, DEFAULT_CLIP, FRACTIONS, Judges, concept_curves
from unghost.concepts.pipelines import PIPELINES
from unghost.concepts.prompts import (
    DEFAULT_PROMPT,
    GUIDED,
    SUBJECT,
    SUBJECT_OPENING,
    about,
    guided,
    judge,
)
from unghost.concepts.results import ConceptEvaluation, summarise, title
from unghost.concepts.work import require_local
from unghost.data.images import digest
from unghost.data.labels import class_names, prompt_text
from unghost.data.sources import (
    Images,
    ImagesLike,
    Labelled,
    NamedImage,
    open_images,
    open_labelled,
)
from unghost.data.strangers import warn_of_strangers
from unghost.data.truth import Classes
from unghost.models.lvlm import DEFAULT_MODEL, LVLM, ImagePrefix, Loader, ModelLike, Question

_Path = str | os.PathLike[str]
_LEAST_SHARE = 0.1  # of an image, for a class to be its main subject
_DEFAULT_CONCEPTS = 10


def evaluate(
    dictionaries: ConceptDictionary | Sequence[ConceptDictionary],
    dataset: _Path,
    *,
    images: _Path | None = None,
    split: str | None = None,
    clip_model: str = DEFAULT_CLIP,
    bert_model: str = DEFAULT_BERT,
    limit: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
) -> ConceptEvaluation:
    """Attribute labelled images to each dictionary of one model, on shared forward passes.

    Images that any of them was found in are left out. If the concepts were given, so are images
    whose main subject is another.

    Args:
        dictionaries: One, or several to compare.
        dataset: Class folders or a glob of them, a manifest with labels, or a dataset with masks.
        images, split: Where the dataset's images are, and its split.
        clip_model, bert_model: The judges for CLIPScore and BERTScore.
        limit: Stop after this many images, drawn at random.
        batch_size: Images at a time.
        seed: For the order of the images and the random baseline.
    """
    listed = dictionaries if isinstance(dictionaries, Sequence) else [dictionaries]
    if not listed or not all(isinstance(each, ConceptDictionary) for each in listed):
        raise UnghostError("Give dictionaries from concepts.discover or concepts.load.")
    limit = checks.whole_number_or_none(limit, "limit")
    batch_size = checks.whole_number(batch_size, "batch_size")
    labelled, seed = _open(dataset, images, split), checks.whole_number(seed, "seed", 0)
    listed[0].loader.check()
    judges = Judges(clip_model, bert_model, listed[0].loader)
    return _measure(listed, labelled, labelled.ids, judges, limit, batch_size, seed)


def compare(
    dataset: _Path,
    model: ModelLike = DEFAULT_MODEL,
    *,
    images: _Path | None = None,
    split: str | None = None,
    pipelines: str | Sequence[str] = PIPELINES,
    decomposers: str | Sequence[str] = DECOMPOSERS,
    prompts: str | Sequence[str] = DEFAULT_PROMPT,
    train: ImagesLike | None = None,
    test_share: float = 0.5,
    clip_model: str = DEFAULT_CLIP,
    bert_model: str = DEFAULT_BERT,
    limit: int | None = None,
    work: _Path | None = None,
    batch_size: int = 8,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
    **options: Unpack[SharedOptions],
) -> ConceptEvaluation:
    """`discover` with every combination of the three lists, then `evaluate`. Passes are shared.

    Without `concepts`, they are the dataset's `max_concepts` (10) commonest main subjects.

    Args:
        pipelines, decomposers, prompts: What to compare. Several prompts are the prompt ablation.
        train: Images to discover in. By default, those of the dataset that are not held out.
        test_share: Without `train`, the share of each concept's images that is held out.

    The other arguments are as for `discover` and `evaluate`.
    """
    for name in options:
        checks.one_of(name, SharedOptions.__annotations__, "option")
    options.setdefault("max_concepts", _DEFAULT_CONCEPTS)
    base = DiscoverySettings(**options)  # type: ignore[arg-type]
    choices = product(
        checks.some_of(pipelines, PIPELINES, "pipeline"),
        checks.some_of(decomposers, DECOMPOSERS, "decomposer"),
        checks.some_of(prompts, GUIDED, "prompt"),
    )
    limit = checks.whole_number_or_none(limit, "limit")
    if checks.fraction(test_share, "test_share") == 0:
        raise UnghostError("test_share=0 leaves nothing to measure on: raise it.")
    batch_size = checks.whole_number(batch_size, "batch_size")
    labelled, loader = _open(dataset, images, split), Loader(device, dtype, allow_pickle)
    loader.check()
    require_local(work)
    listed = None if train is None else open_images(train)
    by_subject = _by_subject(labelled)
    commonest = sorted(by_subject, key=lambda name: (-len(by_subject[name]), name))
    concepts = base.concepts or tuple(commonest[: base.max_concepts])
    subjects = dict.fromkeys(_subjects(concepts, labelled).values())
    if not (groups := [by_subject[subject] for subject in subjects if subject in by_subject]):
        _warn_of_strangers(concepts, labelled)
        raise UnghostError(f"No image of {labelled.name} has a concept as its main subject.")
    held_out = list(labelled.ids)
    if listed is None:
        rng = random.Random(base.seed)
        held_out = [i for g in groups for i in rng.sample(g, max(1, round(test_share * len(g))))]
        if not (rest := sorted(set(labelled.ids).difference(held_out))):
            raise UnghostError("No image is left to discover in: lower test_share, or give train.")
        listed = Images("", [NamedImage(i, partial(_image, labelled, i)) for i in rest], [])

    variants: dict[str, DiscoverySettings] = {}
    for pipeline, decomposer, prompt in choices:
        each = replace(
            base, concepts=concepts, pipeline=pipeline, decomposer=decomposer, prompt=prompt
        )
        variants.setdefault(title(each.describe()), each)
    judges = Judges(clip_model, bert_model, loader)  # a misspelt name fails before the long part
    found = discover_variants(listed, list(variants.values()), model, loader, work, batch_size)
    failures = [
        f"{name}: {each}"
        for name, each in zip(variants, found, strict=True)
        if isinstance(each, UnghostError)
    ]
    if not (dictionaries := [each for each in found if isinstance(each, ConceptDictionary)]):
        raise UnghostError(failures[0])
    return _measure(
        dictionaries, labelled, held_out, judges, limit, batch_size, base.seed, failures
    )


def _class_texts(dataset: Labelled) -> dict[str, str]:
    return {name: prompt_text(name) for name in class_names(dataset.classes)}


def _by_subject(dataset: Labelled) -> dict[str, list[str]]:
    texts = _class_texts(dataset)
    groups: dict[str, list[str]] = {}
    with progress("Reading labels", len(dataset.ids), show=len(dataset.ids) > 200) as advance:
        for image_id in dataset.ids:
            advance(1)
            try:
                label = dataset.load(image_id)[1]
            except UnghostError:
                continue  # it is not held out, so discovery reads it again and reports it
            if label is not None:
                groups.setdefault(texts[label].casefold(), []).append(image_id)
    return groups


def _subjects(concepts: Iterable[str], dataset: Labelled) -> dict[str, str]:
    """Each concept, as the main subject of its class's images is called."""
    classes, texts = Classes(dataset.classes), _class_texts(dataset)
    fitting = {concept: classes.fitting(concept) for concept in concepts}
    return {c: (texts[own[0][0]] if own else c).casefold() for c, own in fitting.items()}


def _warn_of_strangers(concepts: Iterable[str], dataset: Labelled) -> None:
    classes = Classes(dataset.classes)
    strangers: dict[str, list[str]] = {c: [] for c in concepts if not classes.fitting(c)}
    warn_of_strangers(strangers, dataset.classes, "no image is measured as such")


def _image(dataset: Labelled, image_id: str) -> Image.Image:
    return dataset.load(image_id)[0]


@dataclass(frozen=True)
class _Case:
    id: str
    image: Image.Image
    label: str


def _open(dataset: _Path, images: _Path | None, split: str | None) -> Labelled:
    if not isinstance(dataset, str | os.PathLike):
        raise UnghostError(
            "dataset must be one path, with labels: class folders or a glob of them, a manifest, "
            "or a dataset with masks."
        )
    return open_labelled(dataset, images=images, split=split, least_share=_LEAST_SHARE)


class _Cases:
    """The usable images, and an account of all the others."""

    def __init__(
        self, stored: Sequence[Stored], dataset: Labelled, ids: Sequence[str], limit: int | None
    ) -> None:
        self._dataset, self._ids, self._limit = dataset, ids, limit
        self._seen = frozenset().union(*(each.digests for each in stored))
        # A concept that got no vector is still asked for, and its images count as wrong.
        concepts = [
            name
            for content in (each.content for each in stored)
            for name in (*content["missing"], *(c["label"] for c in content["concepts"]))
        ]
        self.subjects, self._texts = _subjects(concepts, dataset), _class_texts(dataset)
        self.targets = set(self.subjects.values())
        self._only_targets = all(each.content["settings"]["concepts"] for each in stored)
        if self._only_targets:
            given = (name for each in stored for name in each.content["settings"]["concepts"])
            _warn_of_strangers(given, dataset)
        self.skipped = [vars(each) for each in dataset.skipped]
        self.counts = Counter(used=0, unreadable=0, discovered_on=0, with_another_subject=0)

    def __iter__(self) -> Iterator[_Case]:
        with progress("Images", min(len(self._ids), self._limit or len(self._ids))) as advance:
            for image_id in self._ids:
                if self.counts["used"] == self._limit:
                    break
                if case := self._load(image_id):
                    self.counts["used"] += 1
                    yield case
                advance(int(bool(case) or self._limit is None))
        if not self.counts["used"]:
            counts = ", ".join(f"{n} {k.replace('_', ' ')}" for k, n in self.counts.items() if n)
            raise UnghostError(
                f"No image of {self._dataset.name} is left to measure on ({counts}): give new "
                "images whose main subject is one of the concepts."
            )

    def _load(self, image_id: str) -> _Case | None:
        try:
            image, label = self._dataset.load(image_id)
        except UnghostError as error:
            self.skipped.append({"item": image_id, "reason": str(error)})
            self.counts["unreadable"] += 1
            return None
        name = label and self._texts[label]
        if digest(image) in self._seen:
            self.counts["discovered_on"] += 1
        elif not name:
            self.counts["without_a_known_subject"] += 1
        elif name.casefold() in self.targets or not self._only_targets:
            return _Case(image_id, image, name)
        else:
            self.counts["with_another_subject"] += 1
        return None


def _measure(
    dictionaries: Sequence[ConceptDictionary],
    dataset: Labelled,
    ids: Sequence[str],
    judges: Judges,
    limit: int | None,
    batch_size: int,
    seed: int,
    failures: Sequence[str] = (),
) -> ConceptEvaluation:
    model, rng = dictionaries[0].model(), random.Random(seed)
    for other in dictionaries[1:]:
        other.require_own(model)
    stored = [each.stored for each in dictionaries]
    cases = _Cases(stored, dataset, rng.sample(list(ids), len(ids)), limit)
    rows: list[list[dict[str, Any]]] = [[] for _ in stored]
    curves = [torch.zeros(()) for _ in stored]
    labelled = [(each.vectors, [c["label"] for c in each.content["concepts"]]) for each in stored]
    controls = Controls(model, labelled, cases.subjects)
    for batch in batched(cases, batch_size):
        images = [case.image for case in batch]
        prefixes = model.look(images)
        seen = zip(batch, prefixes, _ask(model, batch, prefixes), judges.embed(images), strict=True)
        for case, prefix, residuals, embedding in seen:
            draw = rng.random()
            controls.add(prefix, residuals["image"], case.label.casefold(), draw)
            attributed = residuals | {"image": without(residuals["image"], controls.on_grey)}
            for i, each in enumerate(stored):
                for row in _attribute(each, case, attributed, draw, cases):
                    if row["words"] and row["mode"] != "text":
                        row["clip_score"] = judges.clip_score(row["words"], embedding)
                    rows[i].append(row)
                curves[i] = curves[i] + concept_curves(model, residuals["image"], each.vectors)
    worded = [row for own in rows for row in own if row["words"]]
    scores = judges.bert_scores([r["words"] for r in worded], [r["label"] for r in worded])
    for row, score in zip(worded, scores, strict=True):
        row["bert_score"] = score

    of_controls, controlled = controls.summary()
    content = {
        "model": model.name,
        "dataset": dataset.name,
        **judges.names,
        "seed": seed,
        "images": {"offered": len(ids), **cases.counts},
        "skipped": cases.skipped,
        "failures": list(failures),
        "fractions": FRACTIONS,
        "controls": of_controls,
        "results": [
            summarise(each.content, own, total / cases.counts["used"]) | {"controlled": figures}
            for each, own, total, figures in zip(stored, rows, curves, controlled, strict=True)
        ],
    }
    return ConceptEvaluation(content, rows, list(dictionaries))


def _ask(
    model: LVLM, batch: Sequence[_Case], prefixes: Sequence[ImagePrefix]
) -> list[dict[str, Tensor]]:
    """For each case, the residual under each input mode. Only "image" is blind to the label."""
    labels, opening = [case.label for case in batch], SUBJECT_OPENING
    questions = [Question(prefix, SUBJECT, opening) for prefix in prefixes]
    questions += [Question(None, about(label), opening) for label in labels]
    answers = model.read(questions).generate(1)
    if not all(answer.tokens for answer in answers):
        raise UnghostError(f"{model.name} stops after {opening!r}: use an instruction-tuned model.")
    asked = [Question(s, guided("P1", n)) for s, n in zip(prefixes, labels, strict=True)]
    return [
        {
            "text": answers[len(batch) + i].residuals[0],
            "image": answers[i].residuals[0],
            "combined": residuals.mean(0),
        }
        for i, (_, _, residuals) in enumerate(judge(model, asked, labels))
    ]


def _attribute(
    stored: Stored, case: _Case, residuals: dict[str, Tensor], draw: float, cases: _Cases
) -> Iterator[dict[str, Any]]:
    picks = {"random": int(draw * len(stored.vectors))}
    picks |= {mode: int((stored.vectors @ each).argmax()) for mode, each in residuals.items()}
    label = case.label.casefold()
    for mode, pick in picks.items():
        concept = stored.content["concepts"][pick]
        is_right = cases.subjects[concept["label"]] == label
        yield {
            "image": case.id,
            "label": case.label,
            "mode": mode,
            "concept": concept["name"],
            "words": concept["words"],
            "top1": float(is_right) if label in cases.targets else None,
            "clip_score": None,
            "bert_score": None,
        }
