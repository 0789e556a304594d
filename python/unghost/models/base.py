"""The protocols: all that the rest of unghost knows of a model.

images -> `preprocess` -> uint8 pixels -> `encoder` -> `Features`, with a view along the first axis
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial, wraps
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models.identity import Identity
from unghost.models.probing import Probe, Stamp, observe
from unghost.models.state import require_loaded

Grid = tuple[int, int]  # rows, columns
_SAMPLES = 16  # of each weight of a model that only unghost holds


class UnreadableError(UnghostError):
    """A vision tower cannot be read in one way. The message is the reason alone."""


class Model(ABC):
    """What caches, runs and Ray's workers need of any model."""

    name: str
    revision: str | None = None  # the hub's commit that the weights came from, if that is known
    # Loads it again, and takes `device`. `None` for a model that the user loaded.
    reload: "partial[Any] | None" = None

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the weights. Stored results hold it, so its definition cannot change."""

    @abstractmethod
    def _layers(self) -> Sequence[nn.Module]:
        """All that its results pass through, children included."""

    @abstractmethod
    def _probe(self) -> Sequence[Tensor]:
        """The outputs of each of its parts for a small fixed input."""

    def _exact_weights(self) -> str | None:
        """A hash of every bit, unless the fingerprint is one."""
        return None

    def identity(self) -> Identity:
        """What it computes now, for results that are stored or made elsewhere."""
        modules = self._layers()
        require_loaded(self.name, (w for module in modules for w in module.parameters(False)))
        behaviour = observe(modules, self._probe, self.device, self._exact_weights)
        return Identity(self.fingerprint(), behaviour)

    def stamp(self) -> Stamp:
        """What it computes now, for results that are kept in memory."""
        return self._stamp_of(self._layers(), self._probe)

    def guard(self) -> Callable[[], None]:
        """For a job of many steps: a check that the model still computes what it does now."""
        first = self.stamp()

        def check() -> None:
            if not self.stamp().matches(first):
                raise UnghostError(
                    f"{self.name} was changed in the middle of a job, whose results would mix two "
                    "models: finish the job first, or start it again."
                )

        return check

    def _stamp_of(self, modules: Sequence[nn.Module], probe: Probe) -> Stamp:
        # The user's own model is read whole: only that shows every edit through `.data`.
        return Stamp(modules, probe, None if self.reload is None else _SAMPLES)


class Capability(Enum):
    """What a model can do."""

    DENSE_FEATURES = auto()  # its features are `DenseFeatures`, which give presence
    FEATURE_GRADIENTS = auto()  # its features are `DifferentiableFeatures`
    ATTENTION_GRADIENTS = auto()  # its features are a `Trace`
    HEAD_SHARES = auto()  # its features are a `Trace`, whose cosine splits over heads
    KEY_PROJECTION = auto()  # its features are `Latents`, with OSP on the keys
    CLASSES = auto()  # it is a `Classifier`, and reads no text


class Footprint(NamedTuple):
    """Estimates of the memory that one view takes, in bytes."""

    forward: int  # during the forward pass
    method: int  # for what a method works out once, whatever the prompts
    prompt: int  # for each prompt


class Features(ABC):
    """What the forward pass leaves of a batch of views."""

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self.grid, self.device = grid, device
        self.memo: dict[Hashable, Any] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, views: slice | list[int]) -> Self: ...


class DenseFeatures(Features):
    """An embedding for each cell in the text space: all that DenseCAM and presence need."""

    region_layers: int  # how many layers presence averages

    @abstractmethod
    def embedding(self) -> Tensor:
        """The model's own unit embedding of each view."""

    @abstractmethod
    def cells(self, layers: int) -> Tensor:
        """[views, rows, columns, width]: the mean of the last layers. Cells may be averaged."""

    @abstractmethod
    def embed(self, cells: Tensor) -> Tensor:
        """[views, cells, text width], in float32 at least."""


class DifferentiableFeatures(DenseFeatures):
    """All that GradCAM needs."""

    @abstractmethod
    def weighted_channels(self, queries: Tensor, layers: int) -> Tensor:
        """[views, queries, rows, columns]: a layer's mean over channels, each weighted by the
        mean gradient of the query's cosine."""


F = TypeVar("F", bound=Features)
A = ParamSpec("A")
R = TypeVar("R")


def memoised(function: Callable[Concatenate[F, A], R]) -> Callable[Concatenate[F, A], R]:
    """Keep a result with the features that it came from, for the next prompts and plans."""

    @wraps(function)
    def remembering(features: F, /, *args: A.args, **kwargs: A.kwargs) -> R:
        if (key := (function, args, *kwargs.items())) not in features.memo:
            features.memo[key] = function(features, *args, **kwargs)
        return features.memo[key]

    return remembering


class ImageModel(Model):
    """A model whose maps an `Explainer` draws."""

    resample = Image.Resampling.BICUBIC

    @property
    @abstractmethod
    def capabilities(self) -> frozenset[Capability]: ...

    @property
    @abstractmethod
    def family(self) -> str:
        """As the OSP paper's tables and its authors' code tell models apart."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """Of the weights."""

    @abstractmethod
    def grid_for(self, size: tuple[int, int] | None) -> Grid:
        """The grid nearest to an input size in pixels; `None` is the trained size."""

    @abstractmethod
    def input_size(self, grid: Grid) -> tuple[int, int]: ...

    def preprocess(self, image: Image.Image, size: tuple[int, int]) -> np.ndarray:
        """An RGB image as uint8 [height, width, 3]: squashed, never cropped. Any thread may."""
        return np.asarray(image.resize(size[::-1], self.resample))

    @abstractmethod
    def encoder(
        self, grid: Grid, layers: int, half: bool = False, paper: bool = False
    ) -> Callable[[Tensor], Features]:
        """The forward pass of preprocessed views, for methods that read the last `layers`.

        It is for one job, since it holds constants made from the weights as they are now. With
        `half`, the maps can bear products in half precision, if the model cares to use it. With
        `paper`, position embeddings are resized as in the OSP authors' code.
        """

    @abstractmethod
    def footprint(self, grid: Grid, layers: int, needs: Capability) -> Footprint: ...


class LinearHead(NamedTuple):
    """In float32, on the CPU."""

    classes: list[str]
    weight: Tensor
    bias: Tensor
    exclusive: bool  # one softmax over the classes, and not a sigmoid for each


class Classifier(ImageModel):
    """Its logits are a linear head's, at the mean of its last layer's embedded cells."""

    @abstractmethod
    def linear_head(self) -> LinearHead:
        """As it is now."""

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @abstractmethod
    def verify_again(self) -> None:
        """Refuse it if it no longer computes that."""


M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Portable(Generic[M]):
    """How a worker on another machine gets a model."""

    load: Callable[[], M]
    device: str | None  # "cpu" or "cuda", or `None` for the best that the worker has


def portable(model: M) -> Portable[M]:
    """A model with a name is loaded again by that name. The user's own is sent as it is."""
    if model.reload is None:
        if str(model.device) not in ("cpu", "cuda:0"):
            raise UnghostError(
                f"A model on {model.device} cannot be sent to Ray's workers: move it to the CPU "
                "or cuda:0, or give it by name."
            )
        return Portable(partial(_the_same, lambda: model, model.identity()), model.device.type)
    device = None if model.reload.keywords["device"] is None else model.device.type
    load = partial(model.reload, device=device)
    return Portable(partial(_the_same, load, model.identity()), device)


def _the_same(load: Callable[[], M], identity: Identity) -> M:
    model = load()
    if difference := identity.difference(model.identity()):
        raise UnghostError(
            f"A worker's {model.name} has {difference}: give every node the same files and the "
            "same versions of the libraries as this process."
        )
    return model
