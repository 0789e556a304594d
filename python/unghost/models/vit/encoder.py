"""The adapter protocol for dual encoders. A new family or library subclasses `DualEncoder`."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models.adapters import is_adapter, is_plain_lora
from unghost.models.base import (
    Capability,
    DenseFeatures,
    Footprint,
    Grid,
    ImageModel,
    UnreadableError,
)
from unghost.models.general.vision import Findings, RecordedVision
from unghost.models.probing import Stamp
from unghost.models.runtime import (
    evaluating,
    fast_linear_layers,
    plain_computation,
    require_finite,
)
from unghost.models.state import State, hash_of, require_loaded
from unghost.models.vision import LARGEST_FULL_PRECISION_ERROR, LibraryPass, PixelFormat, Vision
from unghost.models.vit.described import DescribedVit
from unghost.models.vit.tower import VisionTower

_PROBE_TEXT = "a photo of a quick brown fox, and 2 lazy dogs in the snow. " * 8  # fills the window


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...]
    kept_text: str | None = None  # set only when the text window cut the rest


class DualEncoder(ImageModel):
    """An image tower and a text tower that embed into one space.

    The image tower is a `DescribedVit` if `tower` gives the library's embedding, and otherwise a
    `RecordedVision`. `verify` decides which.
    """

    takes_any_size = False  # whether `_embed_pixels` does, or only the trained one
    vision_parts: tuple[str, ...]  # the model's children that no text passes through

    def __init__(self, model: nn.Module, name: str, pixel_format: PixelFormat) -> None:
        self.model, self.name, self.pixel_format = model, name, pixel_format
        self.resample = pixel_format.resample
        self.may_use_half = False  # for the products of its forward pass, whatever the weights are
        self._verified: Stamp | None = None
        self._findings: Findings | None = None  # of a tower that is not described

    @abstractmethod
    def tower(self) -> VisionTower:
        """A view of the vision weights as they are now, or an `UnreadableError`."""

    @abstractmethod
    def tokenize(self, text: str) -> Tokens: ...

    @abstractmethod
    def _embed_tokens(self, batch: Sequence[tuple[int, ...]]) -> Tensor: ...

    @abstractmethod
    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        """The library's own forward pass."""

    def _trained_size(self) -> tuple[int, int]:
        """The height and width of the library's input."""
        rows, columns = (stem := self.tower().stem).trained_grid
        return rows * stem.patch[0], columns * stem.patch[1]

    @property
    def vision(self) -> Vision:
        if self._findings is None:
            return DescribedVit(self._library(), self.tower())
        return RecordedVision(self._library(), self._findings)

    def _library(self) -> LibraryPass:
        return LibraryPass(
            self.name,
            self.model,
            self._embed_pixels,
            self.pixel_format,
            self._trained_size(),
            self.dtype,
            self.device,
            lambda: self._stamp_of(self._towers()[1], list),
        )

    @property
    def capabilities(self) -> frozenset[Capability]:
        return (DescribedVit if self._findings is None else RecordedVision).capabilities

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def family(self) -> str:
        return self._checked_vision().family

    @property
    def depth(self) -> int:
        return self.vision.depth

    def _checked_vision(self) -> Vision:
        """For what is asked before a plan, which is when a changed model is checked again."""
        try:
            return self.vision
        except (AttributeError, UnreadableError):
            self.verify()
            return self.vision

    def embed_tokens(self, batch: Sequence[tuple[int, ...]]) -> Tensor:
        """Unit float32 embeddings, on the CPU."""
        device = self.device
        with plain_computation(device), evaluating(self.model), fast_linear_layers(device):
            embeddings = self._embed_tokens(batch).float().cpu()
        require_finite(embeddings, f"The text tower of {self.name}")
        return F.normalize(embeddings, dim=-1)

    def text_fingerprint(self) -> str | None:
        """Of all that decides an embedding. `None` if the user's own code has a say in that."""
        state = State(self._towers()[0])
        tensors = state.weights + state.buffers + state.constants
        return None if state.runs_own_code else hash_of(tensors, state.settings + self._padding())

    def _padding(self) -> str:
        """Whatever `_embed_tokens` adds to the tokens."""
        return ""

    def text_stamp(self) -> Stamp:
        return self._stamp_of(self._towers()[0], lambda: [self._probe_text()])

    def _layers(self) -> list[nn.Module]:
        return list(self.model.modules())

    def _towers(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """The modules of the text side, and those of the vision side."""
        text, vision = list[nn.Module](), list[nn.Module]()
        for path, module in self.model.named_modules():
            is_vision = any(part in self.vision_parts for part in path.split("."))
            (vision if is_vision else text).append(module)
        return text, vision

    def _probe(self) -> list[Tensor]:
        with plain_computation(self.device), evaluating(self.model):
            vision = self._checked_vision()
            return [self._probe_text(), vision.embed(self._library().noise(vision.probe_size))]

    def _probe_text(self) -> Tensor:
        with plain_computation(self.device), evaluating(self.model):
            return self._embed_tokens([self.tokenize(_PROBE_TEXT).ids])

    def fingerprint(self) -> str:
        """Changes with any weight, with the precision, and with how pixels are prepared."""
        form = self.pixel_format
        pixels = [*map(float, form.mean), *map(float, form.std), int(form.resample)]
        statistics = [b for name, b in self.model.named_buffers() if ".running_" in name]
        return hash_of([*self.model.parameters(), *statistics], str(pixels))

    @property
    def dtype(self) -> torch.dtype:
        """Of the first convolution, or else of a matrix: norms may be kept in float32."""
        matrix = torch.float32
        for weight in self.model.parameters():
            if weight.ndim == 4 and weight.is_floating_point():
                return weight.dtype
            if weight.ndim == 2 and weight.dtype in (torch.float16, torch.bfloat16, torch.float64):
                matrix = weight.dtype
        return matrix

    def with_random_vision(self, seed: int) -> "DualEncoder":
        """A copy whose vision matrices are noise of the trained ones' spread: a control."""
        other = copy.copy(self)
        other._findings = copy.copy(self._findings)
        generator = torch.Generator().manual_seed(seed)
        with plain_computation(self.device):
            text = {id(w): w for module in self._towers()[0] for w in module.parameters(False)}
            other.model = copy.deepcopy(self.model, dict(text))
            for weight in other.model.parameters():
                if weight.ndim > 1 and id(weight) not in text:
                    noise = torch.randn(weight.shape, generator=generator)
                    weight.copy_(noise * weight.float().std().item())
        return other

    def grid_for(self, size: tuple[int, int] | None) -> Grid:
        return self._checked_vision().grid_for(size)

    def input_size(self, grid: Grid) -> tuple[int, int]:
        return self.vision.input_size(grid)

    def encoder(
        self, grid: Grid, layers: int, half: bool = False, paper: bool = False
    ) -> Callable[[Tensor], DenseFeatures]:
        with plain_computation(self.device):
            return self.vision.encoder(grid, layers, half and self.may_use_half, paper)

    def footprint(self, grid: Grid, layers: int, needs: Capability) -> Footprint:
        return self.vision.footprint(grid, layers, needs)

    def embed_images(self, images: Sequence[Image.Image]) -> Tensor:
        """The model's own unit embeddings, at its trained size: float32 on the CPU."""
        size = self.input_size(self.grid_for(None))
        with plain_computation(self.device):
            pixels = self._library().upload([self.preprocess(image, size) for image in images])
            embeddings = self.vision.embed(pixels).float().cpu()
        require_finite(embeddings, f"The vision tower of {self.name}")
        return embeddings

    def verify(self, *, stock: bool = False) -> None:
        """Choose how to read the vision tower. Refuse it rather than explain another model.

        A `stock` model is the library's own. Any other may have a hook that acts only on many
        patches, as token pruning does, and so it is compared at its trained size.
        """
        require_loaded(self.name, self.model.parameters())
        if len(devices := {str(weight.device) for weight in self.model.parameters()}) > 1:
            raise UnghostError(
                f"{self.name} is spread over {' and '.join(sorted(devices))}: load it on one "
                "device, without device_map."
            )
        findings = None if self._is_described(stock) else Findings()
        if findings is not None:
            try:
                RecordedVision(self._library(), findings).verify()
            except UnreadableError as error:
                raise UnghostError(
                    f"The vision tower of {self.name} is not supported ({error}): load the model "
                    "as its library makes it, uncompiled and unquantised."
                ) from error
        self._findings, self._verified = findings, self._vision_stamp()

    def _is_described(self, stock: bool) -> bool:
        if not all(map(is_plain_lora, filter(is_adapter, self._towers()[1]))):
            return False
        with plain_computation(self.device), evaluating(self.model):
            try:
                tower = self.tower()
            except (AttributeError, UnreadableError):
                return False
            vit = DescribedVit(self._library(), tower)
            # A few patches go through every layer as well, in a tenth of the time.
            quick = [vit.probe_size] if stock and self.takes_any_size else []
            return any(map(vit.agrees, (*quick, self._trained_size())))

    def verify_again(self) -> None:
        """If its layers may have changed since. Other weights are no matter: they are borrowed."""
        require_loaded(self.name, self.model.parameters())
        now = self._vision_stamp()
        if now.runs_own_code or not now.matches(self._verified):
            self.verify()

    def _vision_stamp(self) -> Stamp:
        return Stamp(self._towers()[1], list, samples=0)

    def allow_half(self) -> None:
        """Unless float16 moves this model's embedding, as it does where activations overflow."""
        if self._findings is not None:
            return  # the library's own pass runs as it is
        grid, self.may_use_half = self.grid_for(None), True
        with plain_computation(self.device):
            pixels = self._library().noise(self.input_size(grid))
            full, half = (self.encoder(grid, 0, h)(pixels).embedding() for h in (False, True))
            self.may_use_half = bool((full - half).norm() <= LARGEST_FULL_PRECISION_ERROR)
