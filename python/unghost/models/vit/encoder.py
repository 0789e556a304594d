"""The adapter protocol for dual encoders. A new family or library subclasses `DualEncoder`."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models.base import Capability, Footprint, Grid, ImageModel
from unghost.models.probing import Stamp
from unghost.models.runtime import (
    evaluating,
    fast_linear_layers,
    plain_computation,
    require_finite,
    upload,
)
from unghost.models.state import State, hash_of, require_loaded
from unghost.models.vit.tower import ForwardPass, VisionTower
from unghost.models.vit.trace import REGION_LAYERS, Trace

MAX_PATCHES = 64 * 64
_QUICK_GRID = (3, 3)
_PROBE_TEXT = "a photo of a quick brown fox, and 2 lazy dogs in the snow. " * 8  # fills the window
# Well above half precision's drift, well below what a misread architecture gives.
_LARGEST_EMBEDDING_ERROR = {torch.float16: 0.03, torch.bfloat16: 0.1}
_LARGEST_FULL_PRECISION_ERROR = 5e-3


@dataclass(frozen=True)
class PixelFormat:
    mean: Sequence[float]
    std: Sequence[float]
    resample: Image.Resampling = Image.Resampling.BICUBIC


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...]
    kept_text: str | None = None  # set only when the text window cut the rest


class DualEncoder(ImageModel):
    """An image tower and a text tower that embed into one space."""

    capabilities = frozenset({Capability.DENSE_FEATURES, Capability.ATTENTION_GRADIENTS})
    takes_any_size = False  # whether `_embed_pixels` does, or only the trained one
    vision_parts: tuple[str, ...]  # the model's children that no text passes through

    def __init__(self, model: nn.Module, name: str, pixel_format: PixelFormat) -> None:
        self.model, self.name, self.pixel_format = model, name, pixel_format
        self.resample = pixel_format.resample
        self.may_use_half = False  # for the products of its forward pass, whatever the weights are
        self._verified: Stamp | None = None

    @abstractmethod
    def tower(self) -> VisionTower:
        """A view of the vision weights as they are now."""

    @abstractmethod
    def tokenize(self, text: str) -> Tokens: ...

    @abstractmethod
    def _embed_tokens(self, batch: Sequence[tuple[int, ...]]) -> Tensor: ...

    @abstractmethod
    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        """The library's own forward pass."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def family(self) -> str:
        return self.tower().head.family

    @property
    def depth(self) -> int:
        return len(self.tower().blocks)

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
            pixels = self._noise(self.input_size(_QUICK_GRID))
            return [self._probe_text(), self.encoder(_QUICK_GRID, 0)(pixels).embedding()]

    def _probe_text(self) -> Tensor:
        with plain_computation(self.device), evaluating(self.model):
            return self._embed_tokens([self.tokenize(_PROBE_TEXT).ids])

    def fingerprint(self) -> str:
        """Changes with any weight, with the precision, and with how pixels are prepared."""
        form = self.pixel_format
        pixels = [*map(float, form.mean), *map(float, form.std), int(form.resample)]
        return hash_of(self.model.parameters(), str(pixels))

    @property
    def dtype(self) -> torch.dtype:
        return self.tower().stem.kernel.dtype

    def with_random_vision(self, seed: int) -> "DualEncoder":
        """A copy whose vision matrices are noise of the trained ones' spread: a control."""
        other = copy.copy(self)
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
        stem = self.tower().stem
        if size is None:
            return stem.trained_grid
        sides = zip(size, stem.patch, strict=True)
        rows, columns = (max(1, round(Fraction(s, p))) for s, p in sides)  # s / p can overflow
        if rows * columns > MAX_PATCHES:
            raise UnghostError(
                f"Size {size[0]} x {size[1]} makes {rows * columns:,} patches, and the limit is "
                f"{MAX_PATCHES:,}: choose a smaller size."
            )
        return rows, columns

    def input_size(self, grid: Grid) -> tuple[int, int]:
        patch = self.tower().stem.patch
        return grid[0] * patch[0], grid[1] * patch[1]

    def encoder(
        self, grid: Grid, layers: int, half: bool = False, paper: bool = False
    ) -> Callable[[Tensor], Trace]:
        with plain_computation(self.device):
            tower = self.tower()
            precision = torch.float16 if half and self.may_use_half else self.dtype
            forward = self._forward_pass(tower, grid, precision, paper)
        keep = max(layers, REGION_LAYERS) + 1  # a block's input, and its output
        return lambda pixels: Trace(tower, forward(pixels, keep), grid, precision)

    def footprint(self, grid: Grid, layers: int, needs: Capability) -> Footprint:
        tower = self.tower()
        (hidden, width), heads = tower.blocks[-1].mlp.up.weight.shape, tower.blocks[-1].heads
        tokens = len(tower.stem.prefix) + grid[0] * grid[1]
        forward = 4 * tokens * (2 * hidden + (layers + 8) * width)
        if needs is Capability.DENSE_FEATURES:
            return Footprint(forward, method=4 * tokens * (2 * hidden + 3 * width), prompt=0)
        method = 4 * tokens * (layers + 1) * (hidden + 4 * width + heads * tokens)
        return Footprint(forward, method, prompt=4 * 2 * (hidden + width))

    def embed_images(self, images: Sequence[Image.Image]) -> Tensor:
        """The model's own unit embeddings, at its trained size: float32 on the CPU."""
        size = self.input_size(grid := self.grid_for(None))
        with plain_computation(self.device):
            pixels = upload([self.preprocess(image, size) for image in images], self.device)
            embeddings = self.encoder(grid, 0)(pixels).embedding().float().cpu()
        require_finite(embeddings, f"The vision tower of {self.name}")
        return embeddings

    def verify(self, *, stock: bool = False) -> None:
        """Refuse a model that our tower would misread, rather than explain another model.

        A `stock` model is the library's own. Any other may have a hook that acts only on many
        patches, as token pruning does, and so it is compared at its trained size.
        """
        require_loaded(self.name, self.model.parameters())
        if len(devices := {str(weight.device) for weight in self.model.parameters()}) > 1:
            raise UnghostError(
                f"{self.name} is spread over {' and '.join(sorted(devices))}: load it on one "
                "device, without device_map."
            )
        with plain_computation(self.device), evaluating(self.model):
            try:
                tower = self.tower()
            except AttributeError as error:
                raise self._unsupported(f"{error}") from error
            # A few patches go through every layer as well, in a tenth of the time.
            quick = [self.input_size(_QUICK_GRID)] if stock and self.takes_any_size else []
            if not any(self._agrees(tower, size) for size in (*quick, self._trained_size())):
                raise self._unsupported("its own forward pass gives another image embedding")
        self._verified = self._vision_stamp()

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
        grid, self.may_use_half = self.grid_for(None), True
        with plain_computation(self.device):
            pixels = self._noise(self.input_size(grid))
            full, half = (self.encoder(grid, 0, h)(pixels).embedding() for h in (False, True))
            self.may_use_half = bool((full - half).norm() <= _LARGEST_FULL_PRECISION_ERROR)

    def _noise(self, size: tuple[int, int]) -> Tensor:
        return upload(
            [np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)], self.device
        )

    def _agrees(self, tower: VisionTower, size: tuple[int, int]) -> bool:
        grid = (size[0] // tower.stem.patch[0], size[1] // tower.stem.patch[1])
        pixels, forward = self._noise(size), self._forward_pass(tower, grid, self.dtype)
        ours = Trace(tower, forward(pixels, 1), grid, self.dtype).embedding()
        require_finite(ours, f"The vision tower of {self.name}")
        standard = forward.standardise(pixels).permute(0, 3, 1, 2)
        theirs = F.normalize(self._embed_pixels(standard).to(ours), dim=-1)
        allowed = _LARGEST_EMBEDDING_ERROR.get(self.dtype, _LARGEST_FULL_PRECISION_ERROR)
        return ours.shape == theirs.shape and bool((ours - theirs).norm() <= allowed)

    def _forward_pass(
        self, tower: VisionTower, grid: Grid, precision: torch.dtype, antialias: bool = False
    ) -> ForwardPass:
        form = self.pixel_format
        return ForwardPass(tower, grid, precision, form.mean, form.std, antialias)

    def _trained_size(self) -> tuple[int, int]:
        return self.input_size(self.tower().stem.trained_grid)

    def _unsupported(self, reason: str) -> UnghostError:
        return UnghostError(
            f"The vision tower of {self.name} is not supported ({reason}): use a plain CLIP or "
            "SigLIP ViT, without hooks or adapters that change its output."
        )
