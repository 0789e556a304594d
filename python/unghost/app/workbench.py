"""The app's logic: each method with and without OSP from one forward pass, segment and compare."""

import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar, cast

from PIL import Image

from unghost._utils import checks
from unghost._utils.errors import UnghostWarning
from unghost.app.controls import MOST_PROMPTS, Controls, check_limits
from unghost.attribution.comparison import Comparison
from unghost.attribution.explainer import Explainer
from unghost.attribution.explanation import Explanation, explanations
from unghost.attribution.methods import SCALES
from unghost.attribution.plan import Maps, Plan, view_encoder
from unghost.attribution.segmentation import Segmentation
from unghost.attribution.settings import OSP, Settings
from unghost.attribution.views import Activations, Views
from unghost.data.images import ImageLike, decode, digest, load_image, shrunk
from unghost.models.base import Capability, Classifier

_PREVIEW = 512
_MOST_COLUMNS = 128
T = TypeVar("T")


@dataclass(frozen=True)
class Photo:
    name: str
    key: str
    image: Image.Image
    preview: Image.Image
    views: Views
    notes: list[str]


@dataclass(frozen=True)
class Findings:
    controls: Controls
    pairs: list[tuple[Explanation, Explanation]]  # for each method: plain, and with OSP


class Workbench:
    """Safe to share between tabs: it keeps nothing of one but caches, and takes calls in turn."""

    def __init__(self, explainer: Explainer, *, most_photos: int = 3) -> None:
        self._explainer, self.model, self.methods = (
            explainer,
            explainer.adapter.name,
            explainer.methods,
        )
        self.has_presence = explainer.can(Capability.DENSE_FEATURES)
        self.scales = [scale for scale in SCALES if self.has_presence or scale != "calibrated"]
        self.classes = _classes(explainer)
        # This encodes the vocabulary now, where its progress shows, and not behind a waiting page.
        plans = [
            self._plan(self.classes[:1] or ["photo"], method, False) for method in self.methods
        ]
        self._encoder = view_encoder(explainer.adapter, plans)
        self._activations: Recent[Activations] = Recent(most_photos)
        self._columns: Recent[tuple[Maps, list[str]]] = Recent(_MOST_COLUMNS)
        # Only so that a download needs no second pass: each holds its photo.
        self._segmented: Recent[tuple[Segmentation, list[str]]] = Recent(1)
        self._compared: Recent[tuple[Comparison, list[str]]] = Recent(1)
        self.lock = threading.Lock()

    def open(self, source: ImageLike, name: str = "photo") -> Photo:
        with self.lock:
            image, notes = with_notes(
                lambda: decode(source, name) if isinstance(source, bytes) else load_image(source)
            )
        views = self._encoder.preprocess(image)
        return Photo(name, digest(image), image, shrunk(image, _PREVIEW), views, notes)

    def explain(self, photo: Photo, controls: Controls) -> tuple[Findings, list[str]]:
        """With any warnings, as `segment` and `compare` are."""
        checks.one_of(controls.scale, self.scales, "scale")
        methods = checks.some_of(controls.methods, self.methods, "method")
        notes: list[str] = []

        def explained(method: str, osp: OSP | bool) -> Explanation:
            maps, said = self._column(photo, controls.prompts, method, osp)
            notes.extend(said)
            plan = copy(maps.plan)  # the kept maps are raw, and serve every scale
            plan.settings = self._settings(method, osp, controls.scale)
            return next(explanations([photo.image], replace(maps, plan=plan)))

        with self.lock:
            pairs = [(explained(each, False), explained(each, controls.osp)) for each in methods]
        return Findings(controls, pairs), list(dict.fromkeys(notes))

    def segment(
        self, photo: Photo, prompts: tuple[str, ...], within: str | None
    ) -> tuple[Segmentation, list[str]]:
        check_limits(prompts, "prompts", MOST_PROMPTS, "segment")
        check_limits((within or "",), "wholes", 1)
        work = partial(self._explainer.segment, photo.image, prompts, within=within)
        with self.lock:
            return self._segmented.get((photo.key, prompts, within), partial(with_notes, work))

    def compare(
        self, photo: Photo, first: str, second: str, method: str
    ) -> tuple[Comparison, list[str]]:
        check_limits((first, second), "prompts", 2)
        work = partial(self._explainer.compare, photo.image, first, second, method=method)
        with self.lock:
            return self._compared.get((photo.key, first, second, method), partial(with_notes, work))

    def _column(
        self, photo: Photo, prompts: tuple[str, ...], method: str, osp: OSP | bool
    ) -> tuple[Maps, list[str]]:
        def compute() -> tuple[Maps, list[str]]:
            plan, notes = with_notes(partial(self._plan, list(prompts), method, osp))
            activations = self._activations.get(
                photo.key, partial(self._encoder.encode, [photo.views])
            )
            return plan.apply(activations).cpu(), notes

        return self._columns.get((photo.key, prompts, method, osp), compute)

    def _plan(self, prompts: list[str], method: str, osp: OSP | bool) -> Plan:
        return self._explainer.plan(prompts, self._settings(method, osp, "raw"))

    def _settings(self, method: str, osp: OSP | bool, scale: str) -> Settings:
        return self._explainer.settings({"method": method, "osp": osp, "scale": scale})


def _classes(explainer: Explainer) -> list[str]:
    """The only prompts that a classifier takes. A name that two classes have is refused."""
    if not explainer.can(Capability.CLASSES):
        return []
    counts = Counter(cast(Classifier, explainer.adapter).linear_head().classes)
    return [name for name, count in counts.items() if count == 1]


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


def with_notes(work: Callable[[], T]) -> tuple[T, list[str]]:
    """And unghost's warnings. Python's filters are process-wide, so hold the lock."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UnghostWarning)
        result = work()
    notes = []
    for each in caught:
        if issubclass(each.category, UnghostWarning):
            notes.append(str(each.message))
        else:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
    return result, list(dict.fromkeys(notes))
