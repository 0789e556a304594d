"""Measures concept dictionaries on labelled images that they have not seen."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.concepts import _prompts
from unghost.concepts._alignment import DEFAULT_BERT, DEFAULT_CLIP, Judges
from unghost.concepts._asking import judge
from unghost.concepts._cases import Case, Cases, LabelledLike, opened
from unghost.concepts._curves import FRACTIONS, concept_curves
from unghost.concepts._dictionary import ConceptDictionary
from unghost.concepts._evaluation import ConceptEvaluation, summarise
from unghost.concepts._storage import Stored
from unghost.data.collections import Labelled
from unghost.models.lvlm import LVLM, Question


def evaluate(
    dictionaries: ConceptDictionary | Sequence[ConceptDictionary],
    dataset: LabelledLike,
    *,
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
        dataset: Class folders, or a dataset with masks, such as COCO.
        clip_model, bert_model: The judges for CLIPScore and BERTScore.
        limit: Stop after this many images, drawn at random.
        batch_size: Images at a time.
        seed: For the order of the images and the random baseline.
    """
    listed = dictionaries if isinstance(dictionaries, Sequence) else [dictionaries]
    if not listed or not all(isinstance(each, ConceptDictionary) for each in listed):
        raise UnghostError("Give dictionaries from concepts.discover or concepts.load.")
    limit = None if limit is None else checks.whole_number(limit, "limit")
    batch_size = checks.whole_number(batch_size, "batch_size")
    labelled, seed = opened(dataset), checks.whole_number(seed, "seed", 0)
    listed[0]._loader.check()
    judges = Judges(clip_model, bert_model, listed[0]._loader)
    return measure(listed, labelled, labelled.ids, judges, limit, batch_size, seed)


def measure(
    dictionaries: Sequence[ConceptDictionary],
    dataset: Labelled,
    ids: Sequence[str],
    judges: Judges,
    limit: int | None,
    batch_size: int,
    seed: int,
    failures: Sequence[str] = (),
) -> ConceptEvaluation:
    model, rng = dictionaries[0]._model(), random.Random(seed)
    for other in dictionaries[1:]:
        other._own(model)
    stored = [each._stored for each in dictionaries]
    cases = Cases(stored, dataset, rng.sample(list(ids), len(ids)), limit)
    rows: list[list[dict[str, Any]]] = [[] for _ in stored]
    curves = [torch.zeros(()) for _ in stored]
    for batch in batched(cases, batch_size):
        embeddings = judges.embed([case.image for case in batch])
        for case, residuals, embedding in zip(batch, _ask(model, batch), embeddings, strict=True):
            draw = rng.random()
            for i, each in enumerate(stored):
                for row in _attribute(each, case, residuals, draw, cases.targets):
                    if row["words"] and row["mode"] != "text":
                        row["clip_score"] = judges.clip_score(row["words"], embedding)
                    rows[i].append(row)
                curves[i] = curves[i] + concept_curves(model, residuals["image"], each.vectors)
    worded = [row for own in rows for row in own if row["words"]]
    scores = judges.bert_scores([r["words"] for r in worded], [r["label"] for r in worded])
    for row, score in zip(worded, scores, strict=True):
        row["bert_score"] = score

    content = {
        "model": model.name,
        "dataset": dataset.name,
        **judges.names,
        "seed": seed,
        "images": {"offered": len(ids), **cases.counts},
        "skipped": cases.skipped,
        "failures": list(failures),
        "fractions": FRACTIONS,
        "results": [
            summarise(each.content, own, total / cases.counts["used"])
            for each, own, total in zip(stored, rows, curves, strict=True)
        ],
    }
    return ConceptEvaluation(content, rows, list(dictionaries))


def _ask(model: LVLM, batch: Sequence[Case]) -> list[dict[str, Tensor]]:
    """For each case, the residual under each input mode. Only "image" is blind to the label."""
    sights, labels = model.look([case.image for case in batch]), [case.label for case in batch]
    opening = _prompts.SUBJECT_OPENING
    questions = [Question(sight, _prompts.SUBJECT, opening) for sight in sights]
    questions += [Question(None, _prompts.about(label), opening) for label in labels]
    answers = model.read(questions).generate(1)
    if not all(answer.tokens for answer in answers):
        raise UnghostError(f"{model.name} stops after {opening!r}: use an instruction-tuned model.")
    guided = [Question(s, _prompts.guided("P1", n)) for s, n in zip(sights, labels, strict=True)]
    return [
        {
            "text": answers[len(batch) + i].residuals[0],
            "image": answers[i].residuals[0],
            "combined": residuals.mean(0),
        }
        for i, (_, _, residuals) in enumerate(judge(model, guided, labels))
    ]


def _attribute(
    stored: Stored, case: Case, residuals: dict[str, Tensor], draw: float, targets: set[str]
) -> Iterator[dict[str, Any]]:
    picks = {"random": int(draw * len(stored.vectors))}
    picks |= {mode: int((stored.vectors @ each).argmax()) for mode, each in residuals.items()}
    label = case.label.casefold()
    for mode, pick in picks.items():
        concept = stored.content["concepts"][pick]
        yield {
            "image": case.id,
            "label": case.label,
            "mode": mode,
            "concept": concept["name"],
            "words": concept["words"],
            "top1": float(concept["label"].casefold() == label) if label in targets else None,
            "clip_score": None,
            "bert_score": None,
        }
