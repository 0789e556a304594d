"""CLIP and SigLIP, fine-tuned with a linear head on the mean of their patch tokens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost.models import hub
from unghost.models.base import (
    Capability,
    Classifier,
    Features,
    Footprint,
    Grid,
    LinearHead,
    UnreadableError,
)
from unghost.models.checkpoints import load_checkpoint
from unghost.models.probing import Stamp
from unghost.models.runtime import choose_device, choose_dtype, plain_computation, require_finite
from unghost.models.state import hash_of, require_loaded
from unghost.models.vision import LibraryPass
from unghost.models.vit.described import DescribedVit
from unghost.models.vit.heads import Head, Readout
from unghost.models.vit.layers import Block, Norm
from unghost.models.vit.trace import Trace
from unghost.models.vit.transformers_adapter import describe_tower, image_config_of, pixel_format

_ARCHITECTURES = ("SiglipForImageClassification", "CLIPForImageClassification")
_POOLER = "vision_model.head."  # SigLIP's, which a classifier never reads


def is_saved(name: str) -> bool:
    return _architecture(name) is not None


def _architecture(name: str) -> str | None:
    listed = hub.read_json(name, "config.json").get("architectures") or ()
    return next((each for each in _ARCHITECTURES if each in listed), None)


def is_model(model: Any) -> bool:
    kind = getattr(getattr(model, "config", None), "model_type", None)
    return (
        kind in ("clip", "siglip")
        and hasattr(model, "classifier")
        and not hasattr(model, "text_model")
    )


def load(
    name: str,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    allow_pickle: bool = False,
) -> "VitClassifier":
    import transformers

    target, precision = choose_device(device), choose_dtype(dtype or "float32")
    kind, image_config = getattr(transformers, str(_architecture(name))), image_config_of(name)
    model = load_checkpoint(kind, name, precision, allow_pickle, device=target, unused=(_POOLER,))
    return VitClassifier(model, image_config, name)


def wrap(model: Any, processor: Any) -> "VitClassifier":
    images = getattr(processor, "image_processor", processor)
    if not hasattr(images, "image_mean"):
        raise UnghostError(
            f"A classifier needs its image processor, not {type(processor).__name__}: "
            "pass AutoImageProcessor.from_pretrained(...)."
        )
    return VitClassifier(model, images.to_dict(), model.config.name_or_path or type(model).__name__)


class VitClassifier(Classifier):
    def __init__(self, model: Any, image_config: dict[str, Any], name: str) -> None:
        self.model, self.name, self.pixel_format = model, name, pixel_format(name, image_config)
        self.resample = self.pixel_format.resample
        self.revision = getattr(model.config, "_commit_hash", None)
        self.verify()

    def linear_head(self) -> LinearHead:
        config, layer = self.model.config, self.model.classifier
        if not hasattr(layer, "weight"):
            raise self._unsupported("its head is not one linear layer")
        weight = layer.weight.detach().to("cpu", torch.float32, copy=True)
        bias = weight[:, 0] * 0 if layer.bias is None else layer.bias.detach().to(weight, copy=True)
        exclusive = config.problem_type != "multi_label_classification"
        if config.problem_type == "regression" or (len(weight) == 1 and exclusive):
            raise UnghostError(
                f"{self.name} is a regressor, which has no classes. If it was trained with a "
                "sigmoid, set its config's problem_type to 'multi_label_classification'."
            )
        if sorted(config.id2label) != list(range(len(weight))):
            raise UnghostError(
                f"{self.name} has {len(weight):,} outputs, and its config's id2label does not name "
                "each of them: set it."
            )
        classes = [str(config.id2label[row]) for row in range(len(weight))]
        return LinearHead(classes, weight, bias, exclusive)

    @property
    def _vision(self) -> DescribedVit:
        vision = self.model.vision_model
        try:
            is_siglip = self.model.config.model_type == "siglip"
            # CLIP's classifier leaves out the class token, and the norm that only that one gets.
            head = MeanHead(Norm.of(vision.post_layernorm), 0) if is_siglip else MeanHead(None, 1)
            tower = describe_tower(vision, is_siglip, head)
        except (AttributeError, UnreadableError) as error:
            raise self._unsupported(str(error)) from error
        return DescribedVit(self._library(), tower)

    def _library(self) -> LibraryPass:
        side = self.model.config.vision_config.image_size
        return LibraryPass(
            self.name,
            self.model,
            lambda pixels: self.model(pixel_values=pixels, return_dict=True).logits,
            self.pixel_format,
            (side, side),
            self.dtype,
            self.device,
            self.stamp,
        )

    def verify(self) -> None:
        """Our logits must be the library's."""
        require_loaded(self.name, self.model.parameters())
        if len({weight.device for weight in self.model.parameters()}) > 1:
            raise self._unsupported("it is spread over several devices")
        library, head = self._library(), self.linear_head()
        with library.running():
            pixels = library.noise(library.size)
            features = self._vision.encoder(self.grid_for(None), 1, False, False)(pixels)
            ours = head.weight @ features.readout().embedding[0].float().cpu() + head.bias
            theirs = library.embed(library.standardise(pixels))[0].float().cpu()
        require_finite(theirs, self.name)
        if not (ours - theirs).norm() <= library.tolerance * theirs.norm().clamp_min(1):
            raise self._unsupported("its own forward pass gives other logits")
        self._verified = Stamp(self._layers(), list, samples=0)

    def verify_again(self) -> None:
        now = Stamp(self._layers(), list, samples=0)
        if now.runs_own_code or not now.matches(self._verified):
            self.verify()

    def _unsupported(self, reason: str) -> UnghostError:
        return UnghostError(
            f"The classifier {self.name} is not supported ({reason}): give it as transformers "
            "makes it, on one device, without hooks and with any adapters merged."
        )

    @property
    def capabilities(self) -> frozenset[Capability]:
        return DescribedVit.capabilities - {Capability.HEAD_SHARES} | {Capability.CLASSES}

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.vision_model.embeddings.patch_embedding.weight.dtype

    @property
    def family(self) -> str:
        return self.model.config.model_type

    @property
    def depth(self) -> int:
        return self._vision.depth

    def grid_for(self, size: tuple[int, int] | None) -> Grid:
        return self._vision.grid_for(size)

    def input_size(self, grid: Grid) -> tuple[int, int]:
        return self._vision.input_size(grid)

    def encoder(
        self, grid: Grid, layers: int, half: bool = False, paper: bool = False
    ) -> Callable[[Tensor], Features]:
        with plain_computation(self.device):
            return self._vision.encoder(grid, layers, False, paper)

    def footprint(self, grid: Grid, layers: int, needs: Capability) -> Footprint:
        return self._vision.footprint(grid, layers, needs)

    def fingerprint(self) -> str:
        """Of the weights, how pixels are prepared, and which row each class has."""
        form = self.pixel_format
        pixels = [*map(float, form.mean), *map(float, form.std), int(form.resample)]
        weights = (w for name, w in self.model.named_parameters() if _POOLER not in name)
        return hash_of(weights, str([pixels, self.linear_head().classes]))

    def _layers(self) -> list[nn.Module]:
        return list(self.model.modules())

    def _probe(self) -> list[Tensor]:
        with (library := self._library()).running():
            return [library.embed(library.standardise(library.noise(library.size)))]


@dataclass(frozen=True)
class MeanHead(Head):
    """Its score is a query's product with the mean token, and no cosine: a logit, less its bias."""

    norm: Norm | None
    unread_prefix: int

    family = "classifier"

    def read(self, tokens: Tensor) -> Readout:
        return _MeanReadout(self, tokens)

    def each_token(self, tokens: Tensor) -> Tensor:
        return tokens if self.norm is None else self.norm(tokens)

    def value_inputs(self, trace: Trace, layer: int) -> Tensor:
        return self.each_token(trace.states[layer])

    def through_values(self, last: Block, inputs: Tensor) -> Tensor:
        return inputs


class _MeanReadout:
    def __init__(self, head: MeanHead, tokens: Tensor) -> None:
        self._norm, self._tokens, self.rows = head.norm, tokens, tokens.shape[1]
        read = self.rows - head.unread_prefix
        self._shares = F.pad(tokens.new_full((read,), 1 / read), (head.unread_prefix, 0))
        self.embedding = self._shares @ head.each_token(tokens)

    def token_gradient(self, queries: Tensor) -> Tensor:
        grad = queries[:, :, None].expand(len(self._tokens), -1, -1, -1) * self._shares[:, None]
        return grad if self._norm is None else self._norm.linearise(self._tokens)(grad)

    def relevance(self, queries: Tensor) -> Tensor:
        return self._shares.expand(len(self._tokens), queries.shape[1], -1)

    def attention_gradients(
        self, trace: Trace, layer: int, queries: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        block = trace.block(layer, self.rows)
        for chunk in trace.chunks(queries):
            yield block.attention, block.gradient(self.token_gradient(chunk)).attention
