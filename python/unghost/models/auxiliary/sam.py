"""Object-like regions of an image, from Segment Anything (Kirillov et al. 2023)."""

import os
import pickle
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from unghost._utils.checks import whole_number
from unghost._utils.errors import UnghostError, import_extra
from unghost.data.files import describe
from unghost.models import hub
from unghost.models.checkpoints import load_checkpoint
from unghost.models.runtime import choose_device
from unghost.models.state import State, hash_of

_POINTS = 36  # SAM's usual 1,024 would cost several times the image encoder
_POINTS_PER_PASS = 4
_LEAST_IOU = 0.8
_LEAST_STABILITY = 0.85
_LEAST_SHARE, _MOST_SHARE = 0.01, 0.9  # of the image
_MOST_SHARED = 0.5  # of a region, with the regions chosen before it
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_SIZES = {768: "vit_b", 1024: "vit_l", 1280: "vit_h"}  # by the encoder's width
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".safetensors")


class Segmenter(ABC):
    def __init__(self, model: Any, side: int, name: str) -> None:
        self._model, self._side = model.eval(), side
        state = State(list(model.modules()))  # which stays, since only unghost holds the model
        self.name, self.fingerprint = name, hash_of(state.weights + state.buffers, state.settings)

    @torch.no_grad()
    def masks(self, image: Image.Image, most: int) -> list[np.ndarray]:
        """Up to `most` bool [H, W] regions, best first. An image may have none."""
        most = whole_number(most, "The number of regions")
        device = next(self._model.parameters()).device
        scale = self._side / max(image.size)
        width, height = (max(1, int(length * scale + 0.5)) for length in image.size)
        resized = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        pixels = (torch.from_numpy(np.array(resized)) - torch.tensor(_MEAN)) / torch.tensor(_STD)
        padding = (0, self._side - width, 0, self._side - height)
        embedding = self._encode(functional.pad(pixels.permute(2, 0, 1), padding)[None].to(device))

        points = _grid(width, height).to(device)
        passes = [self._decode(embedding, some) for some in points.split(_POINTS_PER_PASS)]
        logits, ious = (torch.cat(part).flatten(0, 1).cpu() for part in zip(*passes, strict=True))
        # Choose at the decoder's resolution, and enlarge only what is chosen.
        rows, columns = (-(-n * logits.shape[-1] // self._side) for n in (height, width))
        masks = []
        for index in _choose(logits[:, :rows, :columns], ious)[:most]:
            padded = _resize(logits[index], self._side, self._side)
            mask = _resize(padded[:height, :width], image.height, image.width) > 0
            if mask.any() and not mask.all():  # an image of a few pixels may lose the region
                masks.append(mask.numpy())
        return masks

    @abstractmethod
    def _encode(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def _decode(self, embedding: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """From [P, 2] points (x, y) to [P, 3, h, w] logits and their predicted IoU."""


def _grid(width: int, height: int) -> Tensor:
    across = min(_POINTS, max(1, round((_POINTS * width / height) ** 0.5)))
    counts = ((across, width), (round(_POINTS / across), height))
    return torch.cartesian_prod(*((torch.arange(n) + 0.5) * length / n for n, length in counts))


def _resize(logits: Tensor, height: int, width: int) -> Tensor:
    return functional.interpolate(logits[None, None], (height, width), mode="bilinear")[0, 0]


def _choose(logits: Tensor, ious: Tensor) -> list[int]:
    """The indices of the regions worth keeping, best first."""
    masks = logits > 0
    shares = masks.float().mean((1, 2))
    stability = (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp(min=1)
    good = (ious >= _LEAST_IOU) & (stability >= _LEAST_STABILITY)
    good &= (shares >= _LEAST_SHARE) & (shares <= _MOST_SHARE)
    # Sky, walls and floors run along the frame, and objects seldom do.
    frame = torch.cat([masks[:, 0], masks[:, -1], masks[:, :, 0], masks[:, :, -1]], dim=1)
    inward = (1 - frame.float().mean(1)) ** 6
    # Size counts, so that a whole object comes before its parts and suppresses them.
    scores = ious * stability * inward * shares.sqrt()
    chosen: list[int] = []
    covered = torch.zeros_like(masks[0])
    for index in scores.argsort(descending=True, stable=True).tolist():
        mask = masks[index]
        if good[index] and (mask & covered).sum() <= _MOST_SHARED * mask.sum():
            chosen.append(index)
            covered |= mask
    return chosen


class _TransformersSegmenter(Segmenter):
    def _encode(self, pixels: Tensor) -> Tensor:
        return self._model.get_image_embeddings(pixels)

    def _decode(self, embedding: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        output = self._model(image_embeddings=embedding, input_points=points[None, :, None])
        return output.pred_masks[0], output.iou_scores[0]


class _OriginalSegmenter(Segmenter):
    def _encode(self, pixels: Tensor) -> Tensor:
        return self._model.image_encoder(pixels)

    def _decode(self, embedding: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        prompts = self._model.prompt_encoder
        foreground = points.new_ones(len(points), 1)
        sparse, dense = prompts(points=(points[:, None], foreground), boxes=None, masks=None)
        return self._model.mask_decoder(
            embedding, prompts.get_dense_pe(), sparse, dense, multimask_output=True
        )


def load_segmenter(
    name: str | os.PathLike[str] = "facebook/sam-vit-base",
    *,
    device: str | torch.device | None = None,
    allow_pickle: bool = False,
) -> Segmenter:
    """Load SAM from a transformers name or folder, or from a segment-anything checkpoint."""
    target, source = choose_device(device), os.path.expanduser(name)
    if os.path.isfile(source):
        return _load_checkpoint(source, target, allow_pickle)
    if source.endswith(_CHECKPOINT_SUFFIXES) and not os.path.isdir(source):
        raise UnghostError(f"{describe(source)} does not exist; check the path.")
    return _load_transformers(source, target, allow_pickle)


def _load_transformers(name: str, device: torch.device, allow_pickle: bool) -> Segmenter:
    import transformers

    if hub.find(name, "config.json") is None:
        raise UnghostError(f"{name} has no config.json: give a SAM model or a checkpoint file.")
    if (kind := hub.read_json(name, "config.json").get("model_type")) != "sam":
        raise UnghostError(f"{name} is of type {kind!r}: use SAM, such as facebook/sam-vit-base.")
    model = load_checkpoint(transformers.SamModel, name, torch.float32, allow_pickle, device=device)
    side = model.config.vision_config.image_size
    return _TransformersSegmenter(model, side, name)


def _load_checkpoint(name: str, device: torch.device, allow_pickle: bool) -> Segmenter:
    shown = describe(name)
    weights = _read_weights(name, allow_pickle)
    positions = weights.get("image_encoder.pos_embed") if isinstance(weights, dict) else None
    if not isinstance(positions, Tensor) or positions.ndim != 4 or positions.size(3) not in _SIZES:
        raise UnghostError(
            f"{shown} is not a segment-anything checkpoint of ViT-B, L or H; "
            "for a transformers model, pass its folder."
        )
    size = _SIZES[positions.size(3)]
    model = import_extra("segment_anything", "sam").sam_model_registry[size]()
    for key, wanted in model.state_dict().items():
        if getattr(weights.get(key), "shape", None) != wanted.shape:
            raise UnghostError(f"{shown} has no {key} that fits SAM {size}; download it again.")
    # Extra weights mean another architecture, such as SAM-HQ.
    if extra := model.load_state_dict(weights, strict=False).unexpected_keys:
        raise UnghostError(f"{shown} has weights that SAM lacks, such as {extra[0]!r}; use SAM's.")
    with hub.explained(name):
        model.to(device)
    return _OriginalSegmenter(model, model.image_encoder.img_size, name)


def _read_weights(name: str, allow_pickle: bool) -> Any:
    if name.lower().endswith(".safetensors"):
        with hub.explained(name):
            return load_file(name)
    if not allow_pickle:
        raise UnghostError(
            f"{describe(name)} is taken for a pickle. If you trust it, "
            "pass allow_pickle=True (--allow-pickle)."
        )
    with hub.explained(name):
        try:
            return torch.load(name, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, EOFError, LookupError) as error:
            raise UnghostError(
                f"{describe(name)} is damaged or holds more than weights; download it again."
            ) from error
