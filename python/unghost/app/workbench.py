"""The app's logic: each method with and without OSP, with no view of a photo encoded twice."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from PIL import Image
from torch import Tensor

from unghost._utils import checks
from unghost._utils.errors import UnghostWarning
from unghost.app.controls import Controls
from unghost.attribution.explainer import Explainer
from unghost.attribution.explanation import explanations, verdict
from unghost.attribution.methods import SCALES
from unghost.attribution.osp import Projection
from unghost.attribution.plan import Maps, Plan, view_encoder
from unghost.attribution.settings import OSP
from unghost.attribution.views import Activations, Views
from unghost.data.images import ImageLike, digest, load_image
from unghost.models.base import Capability

_PREVIEW = (512, 512)
_MOST_COLUMNS = 128
T = TypeVar("T")


@dataclass(frozen=True)
class Photo:
    """All that a browser tab keeps of an image: a few megabytes, however large it was."""

    key: str
    size: tuple[int, int]
    preview: Image.Image
    views: Views
    notes: list[str]


@dataclass(frozen=True)
class MethodMaps:
    """A method's maps, [prompts, h, w]."""

    method: str
    plain: Tensor
    with_osp: Tensor


@dataclass(frozen=True)
class Findings:
    controls: Controls
    texts: list[str]
    pairs: list[MethodMaps]
    presence: Tensor | None  # the first method's; DAAM has none
    verdicts: list[str]  # that presence in words, with any rival
    projection: Projection | None  # DAAM has no one list of removed words
    notes: list[str]


class Workbench:
    """Safe to share between tabs: it keeps nothing of one but caches, and takes calls in turn."""

    def __init__(self, explainer: Explainer, *, most_photos: int = 3) -> None:
        self._explainer, self.model, self.methods = (
            explainer,
            explainer.adapter.name,
            explainer.methods,
        )
        has_presence = explainer.can(Capability.DENSE_FEATURES)
        self.scales = [scale for scale in SCALES if has_presence or scale != "calibrated"]
        # This encodes the vocabulary now, where its progress shows, and not behind a waiting page.
        plans = [self._plan(["photo"], method, False) for method in self.methods]
        self._encoder = view_encoder(explainer.adapter, plans)
        self._activations: Recent[Activations] = Recent(most_photos)
        self._columns: Recent[tuple[Maps, list[str]]] = Recent(_MOST_COLUMNS)
        self.lock = threading.Lock()

    def open(self, source: ImageLike) -> Photo:
        with self.lock, noted() as notes:
            image = load_image(source)
        key, size, views = digest(image), image.size, self._encoder.preprocess(image)
        image.thumbnail(_PREVIEW)
        return Photo(key, size, image, views, notes)

    def compare(self, photo: Photo, controls: Controls) -> Findings:
        checks.one_of(scale := controls.scale, self.scales, "scale")
        methods = checks.some_of(controls.methods, self.methods, "method")
        pairs, notes, with_osp = [], [], []
        with self.lock:
            for method in methods:
                plain, plain_notes = self._column(photo, controls.prompts, method, False)
                maps, osp_notes = self._column(photo, controls.prompts, method, controls.osp)
                pairs.append(MethodMaps(method, plain.scaled(scale)[0], maps.scaled(scale)[0]))
                notes += plain_notes + osp_notes
                with_osp.append(maps)
        (first,) = explanations([photo.preview], with_osp[0])
        presence = first.presence if first.scores else None
        verdicts = list(map(verdict, first.seen.tolist(), first.rivals)) if first.scores else []
        notes = list(dict.fromkeys(notes))
        return Findings(controls, first.texts, pairs, presence, verdicts, first.projection, notes)

    def _column(
        self, photo: Photo, prompts: tuple[str, ...], method: str, osp: OSP | bool
    ) -> tuple[Maps, list[str]]:
        def compute() -> tuple[Maps, list[str]]:
            with noted() as notes:
                plan = self._plan(list(prompts), method, osp)
            activations = self._activations.get(
                photo.key, partial(self._encoder.encode, [photo.views])
            )
            return plan.apply(activations).cpu(), notes

        return self._columns.get((photo.key, prompts, method, osp), compute)

    def _plan(self, prompts: list[str], method: str, osp: OSP | bool) -> Plan:
        settings = self._explainer.settings({"method": method, "osp": osp, "scale": "raw"})
        return self._explainer.plan(prompts, settings)


class Recent(Generic[T]):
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
def noted() -> Iterator[list[str]]:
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
