"""The slow stages, in which the model is asked about images, here or on Ray.

Each answer is stored at once, with its residuals.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unghost._utils import cluster
from unghost._utils.loops import batched, progress
from unghost.concepts import prompts
from unghost.concepts.crops import Crop, Cropper, Original
from unghost.concepts.work import Work, author, key
from unghost.models.base import portable
from unghost.models.lvlm import LVLM, Question

_CAPTION_TOKENS = 40
_QUESTIONS_PER_IMAGE = 5
Guided = tuple[str, str]  # a guided prompt's name, and a concept
_Records = list[tuple[bytes, object, bytes]]  # what `Work.put` stores together
# A task carries its own pixels, so that a worker needs no shared disk.
_Task = Callable[[LVLM], Iterable[_Records]]
_Runner = Callable[[Iterable[_Task]], Iterable[Iterable[_Records]]]


@contextmanager
def task_runner(model: LVLM, ray: cluster.RayLike, workers: int | None) -> Iterator[_Runner]:
    """On Ray, the same workers serve every stage."""
    if ray is False:
        yield lambda tasks: (task(model) for task in tasks)
        return
    sent = portable(model)
    start = partial(_start_worker, sent.load)
    with cluster.Pool(start, ray=ray, workers=workers, device=sent.device) as pool:
        yield partial(pool.map, ordered=False)


def _start_worker(load: Callable[[], LVLM]) -> Callable[[_Task], list[_Records]]:
    model = load()
    return lambda task: list(task(model))


@dataclass(frozen=True)
class Caption:
    pieces: list[str]
    residuals: Tensor
    size: tuple[int, int]


class Asker:
    def __init__(self, model: LVLM, work: Work, batch_size: int, run: _Runner) -> None:
        self.model, self._work, self._batch_size, self._run = model, work, batch_size, run
        self.identity = model.identity()
        self._author, self.check_model = author(work, self.identity), model.guard()

    def describe(self, originals: Sequence[Original], *, names: bool, captions: bool) -> None:
        """Have the model name what is in whole images, or caption them, or both."""
        wanted = [p for p, on in ((prompts.NAMING, names), (prompts.CAPTION, captions)) if on]
        todo = []
        for original in originals:
            keys = {prompt: self._key(prompt, original.digest) for prompt in wanted}
            if new := {prompt: k for prompt, k in keys.items() if k not in self._work}:
                todo.append((original, new))
        rows = ((original.load(), new) for original, new in todo)
        self._store("Describing images", _describe, rows, len(todo))

    def names(self, original: Original) -> list[str]:
        return list(self._work[self._key(prompts.NAMING, original.digest)][0])

    def caption(self, original: Original) -> Caption:
        (pieces, size), data = self._work[self._key(prompts.CAPTION, original.digest)]
        return Caption(pieces, self._unpack(data), tuple(size))

    def question(
        self, queries: Mapping[Crop, Sequence[Guided]], cropper: Cropper, *, subjects: bool = False
    ) -> None:
        """Encode each crop once, put all of its guided prompts, and maybe ask for its subject."""
        todo = []
        for crop, asked in queries.items():
            new = [query for query in asked if self._verdict_key(crop, query) not in self._work]
            lacks_subject = subjects and self._subject_key(crop) not in self._work
            if new or lacks_subject:
                todo.append((crop, new, self._subject_key(crop) if lacks_subject else None))
        rows = (
            (cropper.draw(crop), [(self._verdict_key(crop, q), q) for q in new], subject)
            for crop, new, subject in todo
        )
        ask = partial(_question, at_once=self._batch_size * _QUESTIONS_PER_IMAGE)
        self._store("Asking about crops", ask, rows, len(todo))

    def verdict(self, crop: Crop, query: Guided) -> tuple[bool | None, Tensor]:
        """What the model said of a crop, and the mean residual of that answer."""
        (_, present), data = self._work[self._verdict_key(crop, query)]
        return present, self._unpack(data)[0]

    def subject(self, crop: Crop) -> Tensor:
        """The residual that predicts what a crop shows."""
        return self._unpack(self._work[self._subject_key(crop)][1])[0]

    def _store(
        self, stage: str, ask: Callable[..., Iterable[_Records]], rows: Iterable[object], total: int
    ) -> None:
        tasks = (partial(ask, batch) for batch in batched(rows, self._batch_size))
        with progress(stage, total, show=bool(total)) as advance:
            for finished, groups in enumerate(self._run(tasks)):
                for results in groups:
                    self.check_model()
                    self._work.put(results)
                advance(min(self._batch_size, total - finished * self._batch_size))

    def _verdict_key(self, crop: Crop, query: Guided) -> bytes:
        return self._key(prompts.guided(*query), crop.digest)

    def _subject_key(self, crop: Crop) -> bytes:
        return self._key(f"{prompts.SUBJECT} {prompts.SUBJECT_OPENING}", crop.digest)

    def _key(self, prompt: str, digest: str) -> bytes:
        return key("answer", self._author, prompt, digest)

    def _unpack(self, data: bytes) -> Tensor:
        return torch.from_numpy(np.frombuffer(data, "<f4").reshape(-1, self.model.width).copy())


def _describe(
    batch: Sequence[tuple[Image.Image, Mapping[str, bytes]]], model: LVLM
) -> Iterator[_Records]:
    """Each image comes with the prompts that it needs, and the keys to file their answers under."""
    images, keys = zip(*batch, strict=True)
    prefixes, naming, caption = model.look(images), prompts.NAMING, prompts.CAPTION
    if new := [i for i, wanted in enumerate(keys) if naming in wanted]:
        rows = zip(new, prompts.list_names(model, [prefixes[i] for i in new]), strict=True)
        yield [(keys[i][naming], listed, b"") for i, listed in rows]
    if new := [i for i, wanted in enumerate(keys) if caption in wanted]:
        answers = model.read([Question(prefixes[i], caption) for i in new]).generate(
            _CAPTION_TOKENS
        )
        yield [
            (keys[i][caption], [answer.pieces, images[i].size], _pack(answer.residuals))
            for i, answer in zip(new, answers, strict=True)
        ]


def _question(
    batch: Sequence[tuple[Image.Image, Sequence[tuple[bytes, Guided]], bytes | None]],
    model: LVLM,
    at_once: int,
) -> Iterator[_Records]:
    """Each crop comes with its guided prompts' keys, and that of its subject if it is wanted."""
    crops, queries, subjects = zip(*batch, strict=True)
    prefixes = model.look(crops)
    rows = [
        (name, Question(prefix, prompts.guided(prompt, concept)), concept)
        for prefix, asked in zip(prefixes, queries, strict=True)
        for name, (prompt, concept) in asked
    ]
    results: _Records = []
    for some in batched(rows, at_once):
        keys, questions, concepts = zip(*some, strict=True)
        judged = prompts.judge(model, questions, concepts)
        for name, (text, present, residuals) in zip(keys, judged, strict=True):
            results.append((name, [text, present], _pack(residuals.mean(0))))
    yield results
    if wanted := {name: prefix for name, prefix in zip(subjects, prefixes, strict=True) if name}:
        said = prompts.subjects(model, list(wanted.values()))
        yield [(name, None, _pack(row)) for name, row in zip(wanted, said, strict=True)]


def _pack(residuals: Tensor) -> bytes:
    return residuals.numpy().astype("<f4").tobytes()
