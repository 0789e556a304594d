"""The entry point for heatmaps."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Unpack

import torch
from PIL import Image

from unghost._utils import checks
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.attribution.daam import DaamPlan
from unghost.attribution.explanation import Explanation
from unghost.attribution.options import Options, resolve
from unghost.attribution.plan import Plan, as_prompts
from unghost.attribution.presets import open_preset
from unghost.attribution.settings import Settings
from unghost.attribution.text_space import TextSpace
from unghost.attribution.views import encode
from unghost.data.images import ImageLike, load_image
from unghost.dictionary.embedder import TextEmbedder
from unghost.models.diffusion import Diffusion, is_diffusion, load_diffusion, wrap_pipeline
from unghost.models.vit.encoder import DualEncoder
from unghost.models.vit.loading import load_encoder, wrap_model

DEFAULT_MODEL = "google/siglip-base-patch16-224"


class Explainer:
    """Shows where a CLIP, SigLIP or Stable Diffusion model sees a prompt.

    Make one with `from_pretrained` or `from_model`.
    """

    def __init__(self, encoder: DualEncoder | Diffusion) -> None:
        if not isinstance(encoder, DualEncoder | Diffusion):
            raise UnghostError("Make an Explainer with from_pretrained(name) or from_model(...).")
        self._encoder = encoder
        self._load: partial[Any] | None = None  # loads the model again
        self._embedder: tuple[object, TextEmbedder] | None = None
        self._spaces: dict[str, TextSpace] = {}

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype = "float32",
        allow_pickle: bool = False,
    ) -> "Explainer":
        """Load a model.

        Args:
            name: A Hugging Face name or a folder, in the layout of transformers, open_clip or
                diffusers, or "open_clip:ARCHITECTURE/TAG".
            device: By default CUDA, else MPS, else the CPU.
            dtype: float32, float16 or bfloat16.
            allow_pickle: Accept weights that are not safetensors.
        """
        load = load_diffusion if is_diffusion(os.path.expanduser(name)) else load_encoder
        loader = partial(load, name, device=device, dtype=dtype, allow_pickle=allow_pickle)
        explainer = cls(loader())
        # A worker elsewhere has another working folder.
        path = os.path.abspath(os.path.expanduser(name))
        explainer._load = partial(load, path if os.path.isdir(path) else name, **loader.keywords)
        return explainer

    @classmethod
    def from_model(cls, model: Any, processor: Any = None) -> "Explainer":
        """Explain a model you have loaded, where it is. It is neither copied nor changed.

        Args:
            model: A transformers `CLIPModel` or `SiglipModel`, an open_clip model, or a
                Stable Diffusion pipeline.
            processor: The transformers processor, or the open_clip tokenizer.
        """
        if hasattr(model, "components"):
            if processor is not None:
                raise UnghostError("A pipeline has its own tokenizer: leave out processor.")
            return cls(wrap_pipeline(model))
        return cls(wrap_model(model, processor))

    def explain(
        self, image: ImageLike, prompts: str | Iterable[str], **options: Unpack[Options]
    ) -> Explanation:
        """One map per prompt. The model's forward passes are shared by all prompts.

        Args:
            image: A path, a PIL image, an array or a tensor.
            prompts: What to look for, such as ["cat", "sheep"].
            preset: Defaults for the options below: a name, such as "paper", or a file.
            method: "densecam", "cam", "gradcam", "legrad", "chefercam" or "attentioncam"; for
                Stable Diffusion, "daam".
            osp: False for plain maps, or an `OSP` to choose the distractors.
            scale: "calibrated" (dark when absent), "minmax" or "raw".
            size: The model's input in pixels: one number, or (height, width).
            tiles: Also show the model this many overlapping tiles along each side; 1 is none.
            layers: How far back from the last block the method reads.
            template: Wraps prompts and distractors; "{}" uses them as they are.
            threshold: Where `masks` cuts the maps.
        """
        return self._compare(image, prompts, [self._settings(options)])[0]

    def explain_many(
        self,
        images: Iterable[ImageLike],
        prompts: str | Iterable[str],
        *,
        batch_size: int = 8,
        **options: Unpack[Options],
    ) -> Iterator[Explanation]:
        """`explain` for each image in turn, read lazily and encoded in batches."""
        if isinstance(images, str | bytes) or not isinstance(images, Iterable):
            raise UnghostError("explain_many takes a list of images: for one, use explain.")
        batches = _batches(images, checks.whole_number(batch_size, "batch_size"))
        plan = self._plan(as_prompts(prompts), self._settings(options))
        return (
            plan.explain(image, scene)
            for batch in batches
            for image, scene in zip(batch, encode(self._encoder, batch, [plan.layout]), strict=True)
        )

    def _compare(
        self, image: ImageLike, prompts: str | Iterable[str], variants: Sequence[Settings]
    ) -> list[Explanation]:
        """An explanation per variant, sharing the forward passes."""
        listed, picture = as_prompts(prompts), load_image(image)
        plans = [self._plan(listed, settings) for settings in variants]
        (scene,) = encode(self._encoder, [picture], [plan.layout for plan in plans])
        return [plan.explain(picture, scene) for plan in plans]

    def _settings(self, options: Options) -> Settings:
        preset = open_preset(options.get("preset") or "default")
        if preset.tuned_model not in (None, self._encoder.name):
            message = f"The preset was tuned for {preset.tuned_model}, not {self._encoder.name}."
            warnings.warn(message, UnghostWarning, stacklevel=3)
        return resolve(options | {"preset": preset}, self._encoder.family)

    def _plan(self, prompts: list[str], settings: Settings) -> Plan | DaamPlan:
        if isinstance(self._encoder, Diffusion):
            return DaamPlan(self._encoder, prompts, settings)
        return self._text_plan(prompts, settings)

    def _text_plan(self, prompts: list[str], settings: Settings) -> Plan:
        return Plan(self._dual(), self._space(settings.template), prompts, settings)

    def _dual(self, what: str = "This") -> DualEncoder:
        if isinstance(self._encoder, Diffusion):
            raise UnghostError(f"{what} needs CLIP or SigLIP: it is not defined for DAAM.")
        return self._encoder

    def _space(self, template: str) -> TextSpace:
        version = self._dual().text_version()
        if self._embedder is None or self._embedder[0] != version:
            self._embedder, self._spaces = (version, TextEmbedder(self._dual())), {}
        if template not in self._spaces:
            self._spaces[template] = TextSpace(self._embedder[1], template)
        return self._spaces[template]

    def __repr__(self) -> str:
        return f"Explainer({self._encoder.name!r}, device={str(self._encoder.device)!r})"


def _batches(images: Iterable[ImageLike], size: int) -> Iterator[list[Image.Image]]:
    batch: list[Image.Image] = []
    for image in images:
        try:
            batch.append(load_image(image))
        except UnghostError:
            if batch:
                yield batch  # the images before a bad one still get their results
            raise
        if len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield batch
