"""The slow stages, in which the model is asked about images. Each result is stored at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unghost._utils.loops import batched, progress
from unghost.concepts import _prompts
from unghost.concepts._crops import Crop, Cropper
from unghost.concepts._errands import Errand, Results, Runner
from unghost.concepts._names import is_repeating, named
from unghost.concepts._photos import Photo
from unghost.concepts.work import Work, key
from unghost.models.lvlm import LVLM, Question, Sight

_NAMING_TOKENS, _CAPTION_TOKENS, _VERDICT_TOKENS = 64, 40, 12
_QUESTIONS_PER_IMAGE = 5
Query = tuple[str, str]  # a guided prompt's name, and a concept


@dataclass(frozen=True)
class Caption:
    pieces: list[str]
    residuals: Tensor
    size: tuple[int, int]


class Asker:
    def __init__(self, model: LVLM, work: Work, batch_size: int, run: Runner) -> None:
        self.model, self._work, self._batch_size, self._run = model, work, batch_size, run

    def describe(self, photos: Sequence[Photo], *, names: bool, captions: bool) -> None:
        """Have the model name what is in whole photos, or caption them, or both."""
        wanted = [p for p, on in ((_prompts.NAMING, names), (_prompts.CAPTION, captions)) if on]
        todo = [
            (photo, new)
            for photo in photos
            if (
                new := {w: k for w in wanted if (k := self._key(w, photo.digest)) not in self._work}
            )
        ]
        errands = (
            partial(_describe, [photo.load() for photo, _ in batch], [new for _, new in batch])
            for batch in batched(todo, self._batch_size)
        )
        self._store("Describing images", errands, len(todo))

    def names(self, photo: Photo) -> list[str]:
        return list(self._work[self._key(_prompts.NAMING, photo.digest)][0])

    def caption(self, photo: Photo) -> Caption:
        (pieces, size), data = self._work[self._key(_prompts.CAPTION, photo.digest)]
        return Caption(pieces, self._unpack(data), tuple(size))

    def question(self, queries: Mapping[Crop, Sequence[Query]], cropper: Cropper) -> None:
        """Encode each crop once, and put all of its guided prompts to the model."""
        todo = [
            (crop, new)
            for crop, asked in queries.items()
            if (new := [q for q in asked if self._verdict_key(crop, q) not in self._work])
        ]
        errands = (
            partial(
                _question,
                [cropper.draw(crop) for crop, _ in batch],
                [[(self._verdict_key(crop, q), q) for q in new] for crop, new in batch],
                self._batch_size * _QUESTIONS_PER_IMAGE,
            )
            for batch in batched(todo, self._batch_size)
        )
        self._store("Asking about crops", errands, len(todo))

    def verdict(self, crop: Crop, query: Query) -> tuple[bool | None, Tensor]:
        """What the model said of a crop, and the mean residual of that answer."""
        (_, present), data = self._work[self._verdict_key(crop, query)]
        return present, self._unpack(data)[0]

    def _store(self, stage: str, errands: Iterable[Errand], total: int) -> None:
        with progress(stage, total, show=bool(total)) as advance:
            for finished, groups in enumerate(self._run(errands)):
                for results in groups:
                    self._work.put(results)
                advance(min(self._batch_size, total - finished * self._batch_size))

    def _verdict_key(self, crop: Crop, query: Query) -> bytes:
        return self._key(_prompts.guided(*query), crop.digest)

    def _key(self, prompt: str, digest: str) -> bytes:
        return key("answer", self.model.fingerprint, prompt, digest)

    def _unpack(self, data: bytes) -> Tensor:
        return torch.from_numpy(np.frombuffer(data, "<f4").reshape(-1, self.model.width).copy())


def _describe(
    images: Sequence[Image.Image], keys: Sequence[Mapping[str, bytes]], model: LVLM
) -> Iterator[Results]:
    """`keys` says, for each image, which prompts it needs and where to file their answers."""
    sights, naming, caption = model.look(images), _prompts.NAMING, _prompts.CAPTION
    if new := [i for i, wanted in enumerate(keys) if naming in wanted]:
        rows = zip(new, _name(model, [sights[i] for i in new]), strict=True)
        yield [(keys[i][naming], listed, b"") for i, listed in rows]
    if new := [i for i, wanted in enumerate(keys) if caption in wanted]:
        answers = model.read([Question(sights[i], caption) for i in new]).generate(_CAPTION_TOKENS)
        yield [
            (keys[i][caption], [answer.pieces, images[i].size], _pack(answer.residuals))
            for i, answer in zip(new, answers, strict=True)
        ]


def _question(
    crops: Sequence[Image.Image],
    queries: Sequence[Sequence[tuple[bytes, Query]]],
    at_once: int,
    model: LVLM,
) -> Iterator[Results]:
    rows = [
        (name, Question(sight, _prompts.guided(prompt, concept)), concept)
        for sight, asked in zip(model.look(crops), queries, strict=True)
        for name, (prompt, concept) in asked
    ]
    results: Results = []
    for some in batched(rows, at_once):
        keys, questions, concepts = zip(*some, strict=True)
        judged = judge(model, questions, concepts)
        for name, (text, present, residuals) in zip(keys, judged, strict=True):
            results.append((name, [text, present], _pack(residuals.mean(0))))
    yield results


def _name(model: LVLM, sights: Sequence[Sight]) -> list[list[str]]:
    """A small model reads "single-word list" as "a single word", and is then asked again."""

    def ask(rows: Sequence[int], prompt: str, opening: str = "") -> Iterator[list[str]]:
        dialogue = model.read([Question(sights[i], prompt, opening) for i in rows])
        for answer in dialogue.generate(_NAMING_TOKENS, lambda _, text: is_repeating(text)):
            cut_short = len(answer.tokens) == _NAMING_TOKENS or is_repeating(answer.text)
            yield named(answer.text, cut_short=cut_short)

    names = list(ask(range(len(sights)), _prompts.NAMING))
    if terse := [i for i, listed in enumerate(names) if len(listed) < 2]:
        for i, more in zip(terse, ask(terse, *_prompts.NAMING_AGAIN), strict=True):
            names[i] += more
    return names


def judge(
    model: LVLM, questions: Sequence[Question], concepts: Sequence[str]
) -> list[tuple[str, bool | None, Tensor]]:
    """The model's own answer and verdict, with the residuals of that verdict in fixed words.

    Models say "Yes." where the prompt asks for the name, and every concept's "Yes." is alike.
    """
    left = [_VERDICT_TOKENS + len(concept) // 2 for concept in concepts]

    def is_done(row: int, text: str) -> bool:
        left[row] -= 1
        return not left[row] or _prompts.is_settled(text, concepts[row])

    dialogue = model.read(questions)
    answers = dialogue.generate(max(left), is_done)
    verdicts = [_prompts.verdict(a.text, c) for a, c in zip(answers, concepts, strict=True)]
    endings = [_prompts.forced(c, bool(v)) for c, v in zip(concepts, verdicts, strict=True)]
    forced = dialogue.force(endings)
    return [(a.text, v, f.residuals) for a, v, f in zip(answers, verdicts, forced, strict=True)]


def _pack(residuals: Tensor) -> bytes:
    return residuals.numpy().astype("<f4").tobytes()
