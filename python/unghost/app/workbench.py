"""The app's logic: each method with and without OSP, with no view of a photo encoded twice."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from PIL import Image
from torch import Tensor

from unghost._utils import checks
from unghost._utils.errors import UnghostWarning
from unghost.app.question import Question
from unghost.attribution.explainer import Explainer
from unghost.attribution.methods import METHODS, SCALINGS
from unghost.attribution.projection import Projection
from unghost.attribution.scales import SCALES
from unghost.attribution.settings import OSP
from unghost.attribution.views import Camera, Layout, Scene, Shot
from unghost.data.images import ImageLike, digest, load_image
from unghost.models.diffusion import Diffusion

_PREVIEW = (512, 512)
_MOST_COLUMNS = 128
T = TypeVar("T")


@dataclass(frozen=True)
class Photo:
    """All that a browser tab keeps of an image: a few megabytes, however large it was."""

    key: str
    size: tuple[int, int]
    preview: Image.Image
    shot: Shot
    notes: list[str]


@dataclass(frozen=True)
class Pair:
    """A method's maps, [prompts, h, w]."""

    method: str
    plain: Tensor
    with_osp: Tensor


@dataclass(frozen=True)
class Comparison:
    question: Question
    pairs: list[Pair]
    presence: Tensor | None  # the first method's; DAAM has none
    projection: Projection | None  # DAAM has no one list of removed words
    notes: list[str]


@dataclass(frozen=True)
class _Column:
    grids: Tensor
    presence: Tensor | None
    projection: Projection | None
    notes: list[str]


class Workbench:
    """Safe to share between tabs: it keeps nothing of one but caches, and takes calls in turn."""

    def __init__(self, explainer: Explainer, *, most_photos: int = 3) -> None:
        self._explainer, self._encoder = explainer, explainer._encoder
        self.model = self._encoder.name
        if isinstance(self._encoder, Diffusion):
            self.methods, self.scales = ["daam"], ["minmax", "raw"]
            layouts = [Layout(self._encoder.size_for(None))]
        else:
            self.methods, self.scales = list(METHODS), list(SCALES)
            layouts = [Layout(self._encoder.grid_for(None), m.tiles) for m in METHODS.values()]
        self._camera = Camera(self._encoder, layouts)
        self._scenes: _Recent[Scene] = _Recent(most_photos)
        self._columns: _Recent[_Column] = _Recent(_MOST_COLUMNS)
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        """Encode the vocabulary now, where its progress shows, and not behind a waiting page."""
        with self._lock:
            self._explainer._plan(["photo"], self._explainer._settings({}))

    def open(self, source: ImageLike) -> Photo:
        with self._lock, _noted() as notes:
            image = load_image(source)
            key, size, shot = digest(image), image.size, self._camera.shoot(image)
        preview = image.copy()  # the shot may hold the image itself
        preview.thumbnail(_PREVIEW)
        return Photo(key, size, preview, shot, notes)

    def compare(self, photo: Photo, question: Question) -> Comparison:
        checks.one_of(question.scale, self.scales, "scale")
        methods = checks.some_of(question.methods, self.methods, "method")
        with self._lock:
            plain, with_osp = (
                [self._column(photo, question, method, osp) for method in methods]
                for osp in (False, question.osp)
            )
        return Comparison(
            question,
            [Pair(m, p.grids, o.grids) for m, p, o in zip(methods, plain, with_osp, strict=True)],
            with_osp[0].presence,
            with_osp[0].projection,
            list(dict.fromkeys(note for column in plain + with_osp for note in column.notes)),
        )

    def _column(self, photo: Photo, question: Question, method: str, osp: OSP | bool) -> _Column:
        compute = partial(self._raw_column, photo, question, method, osp)
        raw = self._columns.get((photo.key, question.prompts, method, osp), compute)
        return replace(raw, grids=SCALINGS[method].rescale(raw.grids, question.scale, raw.presence))

    def _raw_column(
        self, photo: Photo, question: Question, method: str, osp: OSP | bool
    ) -> _Column:
        with _noted() as notes:
            settings = self._explainer._settings({"method": method, "osp": osp, "scale": "raw"})
            plan = self._explainer._plan(list(question.prompts), settings)
            scene = self._scenes.get(photo.key, lambda: Scene(photo.shot.blank, {}))
            self._camera.complete(scene, photo.shot, plan.layout)
            result = plan.explain(photo.preview, scene)
        return _Column(result.grids, result._presence, result._projection, notes)


class _Recent(Generic[T]):
    """The values that were used last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = make()
            if len(self._values) > self._most:
                self._values.popitem(last=False)
        self._values.move_to_end(key)
        return self._values[key]


@contextmanager
def _noted() -> Iterator[list[str]]:
    """Collect unghost's warnings. Python's filters are process-wide, so hold the lock."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UnghostWarning)
        yield notes
    for each in caught:
        if issubclass(each.category, UnghostWarning):
            notes.append(str(each.message))
        else:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
