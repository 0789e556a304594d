"""The adapter protocol for dual encoders. A new family or library subclasses `DualEncoder`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models.base import hash_of, hub_revision
from unghost.models.runtime import evaluating, fast_linear_layers, plain_computation
from unghost.models.vit.heads import AttentionPoolHead
from unghost.models.vit.tower import VisionTower
from unghost.models.vit.trace import Trace

MAX_PATCHES = 64 * 64
_QUICK_GRID = (3, 3)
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


class DualEncoder(ABC):
    """An image tower and a text tower that embed into one space."""

    takes_any_size = False  # whether `_embed_pixels` does, or only the trained one

    def __init__(self, model: nn.Module, name: str, pixel_format: PixelFormat) -> None:
        self.model, self.name, self.pixel_format = model, name, pixel_format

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

    @abstractmethod
    def _text_weights(self) -> Iterable[Tensor]: ...

    @abstractmethod
    def _text_architecture(self) -> str:
        """Whatever, besides the weights and the tokens, decides a text's embedding."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def family(self) -> str:
        return "siglip" if isinstance(self.tower().head, AttentionPoolHead) else "clip"

    def embed_tokens(self, batch: Sequence[tuple[int, ...]]) -> Tensor:
        """Unit float32 embeddings, on the CPU."""
        device = self.device
        with plain_computation(device), evaluating(self.model), fast_linear_layers(device):
            embeddings = self._embed_tokens(batch).float().cpu()
        self._require_finite(embeddings, "text")
        return F.normalize(embeddings, dim=-1)

    def text_fingerprint(self) -> str:
        return hash_of(self._text_weights(), self._text_architecture())

    def fingerprint(self) -> str:
        """Changes with any weight, with the precision, and with how pixels are prepared."""
        form = self.pixel_format
        pixels = [*map(float, form.mean), *map(float, form.std), int(form.resample)]
        return hash_of(self.model.parameters(), str(pixels))

    @property
    def dtype(self) -> torch.dtype:
        return self.tower().stem.kernel.dtype

    @property
    def revision(self) -> str | None:
        loaded_at = getattr(getattr(self.model, "config", None), "_commit_hash", None)
        return loaded_at or hub_revision(self.name)

    def text_version(self) -> tuple[tuple[int, int], ...]:
        """Cheap, and changes when the text tower is trained, cast, moved or reloaded."""
        return tuple(
            (w.data_ptr(), 0 if w.is_inference() else w._version) for w in self._text_weights()
        )

    def with_random_vision(self, seed: int) -> "DualEncoder":
        """A copy whose vision matrices are noise of the trained ones' spread: a control."""
        other = copy.copy(self)
        generator = torch.Generator().manual_seed(seed)
        with plain_computation(self.device):
            other.model = copy.deepcopy(self.model, {id(w): w for w in self._text_weights()})
            text = {id(weight) for weight in self._text_weights()}
            for weight in other.model.parameters():
                if weight.ndim > 1 and id(weight) not in text:
                    noise = torch.randn(weight.shape, generator=generator)
                    weight.copy_(noise * weight.float().std().item())
        return other

    def grid_for(self, size: tuple[int, int] | None) -> tuple[int, int]:
        """The patch grid nearest to an input size in pixels; `None` is the trained size."""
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

    def trace(self, images: Sequence[Image.Image], grid: tuple[int, int]) -> list[Trace]:
        """One batched forward pass. Each RGB image is squashed to the grid, never cropped."""
        size = self.input_size(grid)
        return self.trace_pixels([self.pixels(image, size) for image in images], grid)

    def embed_images(self, images: Sequence[Image.Image]) -> Tensor:
        """The model's own unit embeddings, at its trained size: float32 on the CPU."""
        with plain_computation(self.device):
            traces = self.trace(images, self.grid_for(None))
            return torch.stack([trace.embedding for trace in traces]).float().cpu()

    def trace_pixels(self, pixels: Sequence[Tensor], grid: tuple[int, int]) -> list[Trace]:
        tower = self.tower()
        states = tower.states(torch.stack(list(pixels)))
        self._require_finite(states[-1], "vision")
        return [Trace(tower, [s[i] for s in states], grid) for i in range(len(pixels))]

    def input_size(self, grid: tuple[int, int]) -> tuple[int, int]:
        patch = self.tower().stem.patch
        return grid[0] * patch[0], grid[1] * patch[1]

    def pixels(self, image: Image.Image, size: tuple[int, int]) -> Tensor:
        form = self.pixel_format
        resized = np.asarray(image.resize(size[::-1], form.resample), dtype=np.float32) / 255
        standard = (resized - np.asarray(form.mean, np.float32)) / np.asarray(form.std, np.float32)
        return torch.from_numpy(standard).permute(2, 0, 1)

    def verify(self, *, stock: bool = False) -> None:
        """Refuse a model that our tower would misread, rather than explain another model.

        A `stock` model is the library's own. Any other may have a hook that acts only on many
        patches, as token pruning does, and so it is compared at its trained size.
        """
        with plain_computation(self.device), evaluating(self.model):
            try:
                tower = self.tower()
            except AttributeError as error:
                raise self._unsupported(f"{error}") from error
            # A few patches go through every layer as well, in a tenth of the time.
            quick = [self.input_size(_QUICK_GRID)] if stock and self.takes_any_size else []
            if not any(self._agrees(tower, size) for size in (*quick, self._trained_size())):
                raise self._unsupported("its own forward pass gives another image embedding")

    def _agrees(self, tower: VisionTower, size: tuple[int, int]) -> bool:
        noise = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
        pixels = noise.to(tower.stem.kernel)
        states = [state[0] for state in tower.states(pixels)]
        self._require_finite(states[-1], "vision")
        grid = (size[0] // tower.stem.patch[0], size[1] // tower.stem.patch[1])
        ours = Trace(tower, states, grid).embedding
        theirs = F.normalize(self._embed_pixels(pixels)[0].to(ours.dtype), dim=-1)
        allowed = _LARGEST_EMBEDDING_ERROR.get(pixels.dtype, _LARGEST_FULL_PRECISION_ERROR)
        return ours.shape == theirs.shape and bool((ours - theirs).norm() <= allowed)

    def _trained_size(self) -> tuple[int, int]:
        return self.input_size(self.tower().stem.trained_grid)

    def _unsupported(self, reason: str) -> UnghostError:
        return UnghostError(
            f"The vision tower of {self.name} is not supported ({reason}): use a plain CLIP or "
            "SigLIP ViT, without hooks or adapters that change its output."
        )

    def _require_finite(self, values: Tensor, tower: str) -> None:
        if not values.isfinite().all():
            raise UnghostError(
                f"The {tower} tower of {self.name} gave NaN or infinity: check its weights, "
                "or load it in float32."
            )
