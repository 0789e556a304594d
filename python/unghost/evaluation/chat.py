"""A chat model's grounding scores and maps, on labelled images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.chat.explainer import DEFAULT_QUESTION, ChatExplainer, View, answers
from unghost.chat.explanation import Phrase
from unghost.chat.methods import DEFAULT_METHOD, METHODS
from unghost.chat.sight import Statement
from unghost.concepts.work import Work, author, key, open_work
from unghost.data.datasets import Sample
from unghost.data.images import digest
from unghost.evaluation.chat_protocols import ChatWalk, Claim
from unghost.evaluation.chat_result import CENTRE, FORCED, OWN, PROTOCOLS, ChatEvaluation
from unghost.evaluation.metrics import RankedMap
from unghost.evaluation.protocols import DatasetLike, Visit

MAX_TOKENS = 128
_CAPTIONS_AT_ONCE = 8


def evaluate_chat(
    explainer: ChatExplainer,
    dataset: DatasetLike,
    *,
    methods: str | Sequence[str] | None = None,
    protocols: str | Sequence[str] | None = None,
    question: str = DEFAULT_QUESTION,
    max_tokens: int = MAX_TOKENS,
    split: bool = False,
    photos: Iterable[str] | None = None,
    coverage: tuple[float, float] = (0.02, 0.98),
    limit: int | None = None,
    seed: int = 0,
    work: str | os.PathLike[str] | None = None,
) -> ChatEvaluation:
    """Measure whether grounding tells real things from invented ones, and where the maps point.

    Each photo is encoded once, for both protocols and all methods.

    Args:
        explainer: The chat model.
        dataset: A path, a URL, an object of the datasets library, or the result of `open_dataset`.
        methods: By default all. The others are compared with the default or, without it, the first.
        protocols: "forced" names, the model's "own" captions, or by default both.
        question: What the model is asked, in both protocols.
        max_tokens: Where its captions are cut off.
        split: Show the model each photo in parts too. It is slower.
        photos: Only these ids of the dataset, in this order.
        coverage: The least and the greatest share of a photo that a forced present name covers.
        limit: Stop after this many photos, drawn at random unless `photos` is given.
        seed: For the absent names and the bootstrap.
        work: A folder that keeps what is finished, so that a stopped job goes on from there.
            Several processes may share it.
    """
    if not isinstance(explainer, ChatExplainer):
        raise UnghostError("evaluate_chat takes a ChatExplainer: for an Explainer, use evaluate.")
    job = ChatJob(
        dataset, methods, protocols, question, max_tokens, split, photos, coverage, limit, seed
    )
    return job.run(explainer, work)


class ChatJob:
    """The options of `evaluate_chat`, checked before a model is loaded."""

    def __init__(
        self,
        dataset: DatasetLike,
        methods: str | Sequence[str] | None,
        protocols: str | Sequence[str] | None,
        question: str = DEFAULT_QUESTION,
        max_tokens: int = MAX_TOKENS,
        split: bool = False,
        photos: Iterable[str] | None = None,
        coverage: tuple[float, float] = (0.02, 0.98),
        limit: int | None = None,
        seed: int = 0,
    ) -> None:
        names = checks.some_of(METHODS if methods is None else methods, METHODS, "method")
        protocols = PROTOCOLS if protocols is None else protocols
        if not isinstance(question, str) or not question.strip():
            raise UnghostError(f"The question must be some text, not {question!r}.")
        self._settings = {
            "methods": sorted(names, key=lambda name: name != DEFAULT_METHOD),
            "revisions": {name: METHODS[name].revision for name in names},
            "protocols": checks.some_of(protocols, PROTOCOLS, "protocol"),
            "question": question,
            "max_tokens": checks.whole_number(max_tokens, "max_tokens"),
            "split": split,
        }
        self._walk = ChatWalk(dataset, photos, coverage, limit, seed)

    def run(self, explainer: ChatExplainer, work: str | os.PathLike[str] | None) -> ChatEvaluation:
        walk = self._walk
        with open_work(work) as kept:
            scorer = _Scorer(explainer, walk, kept, self._settings)
            batches = batched(walk.samples(), _CAPTIONS_AT_ONCE)
            scored = list(walk.tally(visit for batch in batches for visit in scorer(batch)))
        described = {**walk.describe(), "source": walk.dataset.origin}
        del described["negatives"]
        return ChatEvaluation(
            {"model": explainer.adapter.name, **self._settings, **described}, scored
        )


class _Photo:
    def __init__(self, explainer: ChatExplainer, sample: Sample, split: bool) -> None:
        self._explainer, self.sample, self._split = explainer, sample, split
        self.causes = digest(sample.image), split

    @cached_property
    def view(self) -> View:
        """Not made for a photo whose work is all kept."""
        return self._explainer.view(self.sample.image, split=self._split)


class _Scorer:
    """Each caption, and each method's verdicts on a photo, are kept under all that decides them."""

    def __init__(
        self, explainer: ChatExplainer, walk: ChatWalk, work: Work, settings: dict[str, Any]
    ) -> None:
        self._explainer, self._walk, self._work, self._settings = explainer, walk, work, settings
        self._question: str = settings["question"]
        self._author = author(work, explainer.adapter.identity())
        self._check_model = explainer.adapter.guard()

    def __call__(self, visits: Sequence[Visit[Sample]]) -> Iterator[Visit[Any]]:
        """The same visits, each with its photo's caption and rows as its result."""
        self._check_model()
        split, protocols = self._settings["split"], self._settings["protocols"]
        photos = {v.id: _Photo(self._explainer, v.result, split) for v in visits if v.result}
        captions = self._captions([*photos.values()]) if OWN in protocols else {}
        for visit in visits:
            if (photo := photos.pop(visit.id, None)) is None:
                yield visit
                continue
            sample, rows = photo.sample, list[dict[str, Any]]()
            caption, cut_short = captions.get(visit.id, (None, None))
            if FORCED in protocols:
                rows += self._rows(photo, FORCED, [*self._walk.forced(sample)])
            if caption:
                rows += self._rows(photo, OWN, [*self._walk.own(sample, self._question, caption)])
            result = {"image": sample.id, "caption": caption, "cut_short": cut_short, "rows": rows}
            yield Visit(visit.id, visit.outcome, visit.skipped, result, visit.labels)

    def _captions(self, photos: Sequence[_Photo]) -> dict[str, Any]:
        asked = self._question, self._settings["max_tokens"]
        keys = [key("caption", self._author, photo.causes, asked) for photo in photos]
        if new := {k: photo for k, photo in zip(keys, photos, strict=True) if k not in self._work}:
            said = answers([photo.view for photo in new.values()], *asked)
            self._work.put((k, caption, b"") for k, caption in zip(new, said, strict=True))
        return {p.sample.id: self._work[k][0] for k, p in zip(keys, photos, strict=True)}

    def _rows(self, photo: _Photo, protocol: str, claims: list[Claim]) -> Iterator[dict[str, Any]]:
        if not claims:
            return
        masks = [_Mask.of(photo.sample, claim) for claim in claims]
        judged = {m: self._judge(photo, m, claims, masks) for m in self._settings["methods"]}
        for i, (claim, mask) in enumerate(zip(claims, masks, strict=True)):
            yield {
                "protocol": protocol,
                "class": claim.name,
                "phrase": claim.answer[claim.phrase.start : claim.phrase.end],
                "name": claim.answer[claim.bare.start : claim.bare.end],
                "present": claim.present,
                "near": claim.near,
                "methods": {method: each[i] for method, each in judged.items()},
                CENTRE: mask and mask.score(_centre(*mask.shape)),
            }

    def _judge(
        self, photo: _Photo, method: str, claims: list[Claim], masks: list["_Mask | None"]
    ) -> Any:
        # Adjectives would lower a baseline's score for words that no label speaks of.
        spans = [claim.phrase if method == DEFAULT_METHOD else claim.bare for claim in claims]
        by_answer: dict[str, list[int]] = {}
        for i, claim in enumerate(claims):
            by_answer.setdefault(claim.answer, []).append(i)
        asked = self._question, [*by_answer.items()], [astuple(span) for span in spans]
        how = method, METHODS[method].revision, [mask and mask.digest for mask in masks]
        place = key("grounding", self._author, photo.causes, asked, how)
        if place not in self._work:
            statements = [
                Statement(self._question, answer, [spans[i] for i in own])
                for answer, own in by_answer.items()
            ]
            judged = zip(by_answer.values(), photo.view.judge(statements, method), strict=True)
            phrases = {i: p for own, each in judged for i, p in zip(own, each, strict=True)}
            scores = [_scores(phrases[i], mask) for i, mask in enumerate(masks)]
            self._work.put([(place, scores, b"")])
        return self._work[place][0]


class _Mask:
    """A class's pixels, without the ignored ones."""

    def __init__(self, mask: np.ndarray, counted: np.ndarray) -> None:
        self.shape, self._counted, self._inside = mask.shape, counted, mask[counted]
        self.digest = xxhash.xxh3_64_hexdigest(np.packbits([mask, counted]).tobytes())

    @classmethod
    def of(cls, sample: Sample, claim: Claim) -> "_Mask | None":
        if not claim.present or (mask := sample.masks.get(claim.name)) is None:
            return None
        counted = np.ones_like(mask) if sample.ignore is None else ~sample.ignore
        return cls(mask, counted) if mask[counted].any() else None

    def score(self, heat: np.ndarray) -> dict[str, Any]:
        ranked = RankedMap(heat[self._counted], self._inside)
        return {"hit": ranked.points_inside, "pixel_ap": ranked.pixel_ap}


def _scores(phrase: Phrase, mask: _Mask | None) -> dict[str, Any]:
    where = mask.score(phrase.map.numpy()) if mask and phrase.grid is not None else {}
    return {"grounding": phrase.grounding, **where}


def _centre(height: int, width: int) -> np.ndarray:
    """The control: a map that falls from the middle of any photo."""
    y, x = np.ogrid[:height, :width]
    distance = np.hypot((y - height // 2) / height, (x - width // 2) / width)
    return np.asarray(1 - distance, np.float32)
