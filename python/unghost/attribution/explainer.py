"""The entry point for heatmaps."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack, cast

import torch

from unghost._utils import checks
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.loops import batched_until_error
from unghost.attribution.classes import ClassPlan
from unghost.attribution.comparison import Comparer, Comparison, as_pair
from unghost.attribution.decomposition import Decomposer, Decomposition
from unghost.attribution.explanation import Explanation, explanations
from unghost.attribution.head_weights import HOW_TO_FIT
from unghost.attribution.methods import METHODS
from unghost.attribution.osp import TextSpace
from unghost.attribution.plan import Plan, as_prompts, view_encoder
from unghost.attribution.presets import Options, open_preset, resolve
from unghost.attribution.queries import EmbeddingPlan, TextPlan, WordPlan
from unghost.attribution.segmentation import Segmentation, Segmenter, as_contenders
from unghost.attribution.settings import Settings
from unghost.data.images import ImageLike, load_image
from unghost.dictionary.embedder import TextEmbedder
from unghost.models.base import Capability, Classifier, ImageModel
from unghost.models.diffusion.adapter import Diffusion
from unghost.models.identity import Identity
from unghost.models.loading import load_model, wrap_model
from unghost.models.probing import Stamp
from unghost.models.vit.encoder import DualEncoder
from unghost.models.vit.shares import layers_and_heads

DEFAULT_MODEL = "google/siglip-base-patch16-224"


class Explainer:
    """Shows where an image-text model or Stable Diffusion sees a prompt.

    Make one with `from_pretrained` or `from_model`.
    """

    _text_stamp: Stamp | None = None
    _identity_stamp: Stamp | None = None

    def __init__(self, adapter: ImageModel) -> None:
        if not isinstance(adapter, ImageModel):
            raise UnghostError("Make an Explainer with from_pretrained(name) or from_model(...).")
        self.adapter = adapter

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        allow_pickle: bool = False,
    ) -> "Explainer":
        """Load a model.

        Args:
            name: A Hugging Face name or a folder, in the layout of transformers, open_clip,
                sentence-transformers, peft or diffusers, or "open_clip:ARCHITECTURE/TAG".
            device: By default CUDA, else MPS, else the CPU.
            dtype: float32, float16 or bfloat16. By default float32, but on CUDA the default maps
                take the vision tower's products in float16.
            allow_pickle: Accept weights that are not safetensors.
        """
        return cls(load_model(name, device=device, dtype=dtype, allow_pickle=allow_pickle))

    @classmethod
    def from_model(cls, model: Any, processor: Any = None) -> "Explainer":
        """Explain a model you have loaded, where it is. It is neither copied nor changed.

        Args:
            model: An image-text model of transformers, open_clip, sentence-transformers or
                OpenAI's clip, with or without peft's adapters, or a Stable Diffusion pipeline.
            processor: The transformers processor, or the open_clip tokenizer.
        """
        return cls(wrap_model(model, processor))

    def explain(
        self, image: ImageLike, prompts: str | Iterable[str], **options: Unpack[Options]
    ) -> Explanation:
        """One map per prompt. The model's forward passes are shared by all prompts.

        Args:
            image: A path, a PIL image, an array or a tensor.
            prompts: What to look for, such as ["cat", "sheep"]. A `Query` is a picture or a vector.
            preset: Defaults for the options below: a name, such as "paper", or a file.
            method: "densecam", "cam", "gradcam", "legrad", "chefercam" or "attentioncam";
                "chili", with a preset from `tune`; for Stable Diffusion, "daam".
            osp: False for plain maps, or an `OSP` to choose the distractors.
            scale: "calibrated" (dark when absent), "minmax" or "raw".
            size: The model's input in pixels: one number, or (height, width).
            tiles: Also show the model this many overlapping tiles along each side; 1 is none.
            layers: How far back from the last block the method reads.
            template: Wraps prompts and distractors; "{}" uses them as they are.
            threshold: Where `masks` cuts the maps.
        """
        return self.explain_variants(image, prompts, [self.settings(options)])[0]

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
        size = checks.whole_number(batch_size, "batch_size")
        batches = batched_until_error(map(load_image, images), size)
        plan = self.plan(as_prompts(prompts), self.settings(options))
        encode, check_model = view_encoder(self.adapter, [plan], half=True), self.adapter.guard()

        def results() -> Iterator[Explanation]:
            for batch in batches:
                check_model()  # the caller's code has run since the last batch
                yield from explanations(batch, plan.apply(encode(batch)))

        return results()

    def segment(
        self,
        image: ImageLike,
        prompts: str | Iterable[str],
        *,
        within: str | None = None,
        **options: Unpack[Options],
    ) -> Segmentation:
        """Give each pixel to one of the prompts, or to none. Unlike in `explain`, they compete.

        Args:
            image: A path, a PIL image, an array or a tensor.
            prompts: What to look for, such as ["dog", "sheep", "grass"].
            within: A whole, such as "person", that the prompts are parts of.
            options: `preset`, `osp`, `size`, `tiles`, `layers` and `template`, as for `explain`.
        """
        batch = [load_image(image)]
        return next(self.segmenter(prompts, within, options)(batch))

    def compare(
        self, image: ImageLike, first: str, second: str, **options: Unpack[Options]
    ) -> Comparison:
        """Which pixels favour the first prompt over the second, and which one the model prefers.

        Args:
            image: A path, a PIL image, an array or a tensor.
            first: A prompt, such as "white stork". The map is positive where it is favoured.
            second: The other, such as "black stork".
            options: `preset`, `method`, `size`, `tiles`, `layers` and `template`, as for `explain`.
        """
        batch = [load_image(image)]
        return next(self.comparer([first, second], options)(batch))

    def decompose(
        self, image: ImageLike, prompts: str | Iterable[str], **options: Unpack[Options]
    ) -> Decomposition:
        """Split the model's cosine exactly: by layer and head, and into CHILI's maps.

        Args:
            image: A path, a PIL image, an array or a tensor.
            prompts: Whose cosines to split, such as ["cat", "sheep"].
            options: `preset`, `osp`, `size` and `template`, as for `explain`, but OSP is off unless
                it is asked for. Only the object and context maps need a preset with head weights.
        """
        batch = [load_image(image)]
        return next(self.decomposer(prompts, options)(batch))

    # The rest serves unghost's own jobs, and may change.

    def segmenter(
        self, prompts: str | Iterable[str], within: str | None, options: Options
    ) -> Segmenter:
        listed = as_contenders(prompts, within)
        if within is not None:
            self.dual_encoder("segment within a whole")  # parts are asked for in words
        _refuse(
            options, ("scale", "threshold"), "segment gives each pixel to the prompt that leads"
        )
        model = self.dense_model("segment")
        # A preset's scale must not decide the precision, and with it the labels.
        settings = self.settings(options | {"scale": "calibrated"})
        if settings.method != "densecam":
            raise UnghostError(
                f"segment is defined for densecam, not {settings.method}: leave out the method, or "
                "the preset that chooses it."
            )
        return Segmenter(model, partial(self.embedding_plan, settings=settings), listed, within)

    def comparer(self, prompts: Sequence[str], options: Options) -> Comparer:
        pair = as_pair(prompts)
        _refuse(options, ("osp", "scale", "threshold"), "compare gives the plain prompts' raw map")
        model = self.dense_model("compare")
        settings = self.settings(options | {"osp": False, "scale": "raw"})
        return Comparer(model, self.embedding_plan(pair, settings))

    def decomposer(self, prompts: str | Iterable[str], options: Options) -> Decomposer:
        listed, reason = as_prompts(prompts), "decompose splits the whole image's own cosine"
        _refuse(options, ("scale", "threshold", "tiles", "layers"), reason)
        if options.get("method") not in (None, "chili"):
            raise UnghostError("decompose is defined for chili: leave out the method.")
        osp = False if options.get("osp") is None else options["osp"]
        settings = self.settings(options | {"method": "chili", "osp": osp, "tiles": 1})
        # The cheapest plan with the same queries and the same presence.
        plan = self.embedding_plan(listed, replace(settings, method="cam", head_weights=None))
        if settings.head_weights:
            self.require_head_weights(settings)
        return Decomposer(self.dual_encoder(), plan, settings.head_weights)

    def explain_variants(
        self, image: ImageLike, prompts: str | Iterable[str], variants: Sequence[Settings]
    ) -> list[Explanation]:
        """An explanation for each of the settings, from one forward pass."""
        listed, batch = as_prompts(prompts), [load_image(image)]
        plans = [self.plan(listed, settings) for settings in variants]
        activations = view_encoder(self.adapter, plans, half=True)(batch)
        return [each for plan in plans for each in explanations(batch, plan.apply(activations))]

    def can(self, capability: Capability) -> bool:
        return capability in self.adapter.capabilities

    @property
    def methods(self) -> list[str]:
        """Those that fit the model, and need no preset."""
        return [name for name, each in METHODS.items() if self.can(each.needs) and not each.fitted]

    def settings(self, options: Options) -> Settings:
        preset, name = open_preset(options.get("preset") or "default"), self.adapter.name
        method, fitting = options.get("method"), self.methods
        if method is None:
            method = preset.settings.method
            # With only one method there is nothing to choose, whatever the preset's is.
            method = fitting[0] if len(fitting) == 1 else method
        checks.one_of(method, METHODS, "method")
        # Head weights are checked against the model itself, whatever its name is now.
        by_name = not (preset.settings.head_weights and method == preset.settings.method)
        if by_name and preset.tuned_model not in (None, name):
            message = f"The preset was tuned for {preset.tuned_model}, not {name}."
            warnings.warn(message, UnghostWarning, stacklevel=3)
        self._require_method(method)
        return resolve(options | {"preset": preset, "method": method}, self.adapter.family)

    def _require_method(self, method: str, paper: bool = False) -> None:
        if (needs := METHODS[method].needs) is Capability.FEATURE_GRADIENTS and paper:
            method, needs = f"The paper's {method}", Capability.ATTENTION_GRADIENTS
        is_classifier = self.can(Capability.CLASSES)
        if not self.can(needs) and self.can(Capability.DENSE_FEATURES) and not is_classifier:
            self.dual_encoder().verify_again()  # it may have become a plain ViT again
        if not self.can(needs):
            kind = "Stable Diffusion" if needs is Capability.KEY_PROJECTION else "CLIP and SigLIP"
            if needs in (Capability.ATTENTION_GRADIENTS, Capability.HEAD_SHARES):
                kind = f"the plain ViTs of {kind}" + ", with their text towers" * is_classifier
            without = ", without that preset" if paper else ""
            raise UnghostError(
                f"{method} does not fit this model: use {', '.join(self.methods)}{without}. It is "
                f"for {kind}."
            )

    def require_head_weights(self, settings: Settings) -> None:
        model = self.dual_encoder()
        if settings.head_weights is None:
            raise UnghostError(
                f"chili needs head weights that were fitted on this model: {HOW_TO_FIT}"
            )
        shape = layers_and_heads(model.tower())
        settings.head_weights.require_fitted_on(model.name, self.identity(), shape)

    def identity(self) -> Identity:
        """Kept until the model changes, since it reads every weight."""
        if not (stamp := self.adapter.stamp()).matches(self._identity_stamp):
            self._identity, self._identity_stamp = self.adapter.identity(), stamp
        return self._identity

    def plan(self, prompts: list[str], settings: Settings) -> Plan:
        if self.can(Capability.KEY_PROJECTION):
            return WordPlan(cast(Diffusion, self.adapter), prompts, settings)
        return self.embedding_plan(prompts, settings)

    def embedding_plan(
        self, prompts: list[str], settings: Settings, *, neighbours: bool = True
    ) -> EmbeddingPlan:
        """Without `neighbours`, no rival that the user did not name costs a text embedding."""
        if self.can(Capability.CLASSES):
            (classifier := cast(Classifier, self.adapter)).verify_again()
            return ClassPlan(classifier, prompts, settings)
        (model := self.dual_encoder()).verify_again()
        self._require_method(settings.method, settings.paper)  # as the model is now
        if METHODS[settings.method].fitted:
            self.require_head_weights(settings)
        space = self.text_space(settings.template)
        return TextPlan(model, space, prompts, settings, neighbours)

    def dense_model(self, what: str) -> ImageModel:
        if not self.can(Capability.DENSE_FEATURES):
            raise UnghostError(f"{what} needs CLIP or SigLIP: it is not defined for DAAM.")
        return self.adapter

    def dual_encoder(self, what: str = "This") -> DualEncoder:
        if self.can(Capability.CLASSES):
            raise UnghostError(f"{what} needs a model that reads text, and not a classifier.")
        return cast(DualEncoder, self.dense_model(what))

    def text_space(self, template: str) -> TextSpace:
        """Kept until the text tower changes."""
        model = self.dual_encoder()
        if not (stamp := model.text_stamp()).matches(self._text_stamp):
            self._embedder, self._spaces = TextEmbedder(model), dict[str, TextSpace]()
            self._text_stamp = stamp
        if template not in self._spaces:
            self._spaces[template] = TextSpace(self._embedder, template)
        return self._spaces[template]

    def __repr__(self) -> str:
        return f"Explainer({self.adapter.name!r}, device={str(self.adapter.device)!r})"


class DeferredExplainer(Explainer):
    """Loads on first use, so that a command reports a mistake in its flags without waiting."""

    def __init__(self, load: Callable[[], Explainer]) -> None:
        self._load = load

    @cached_property
    def adapter(self) -> ImageModel:  # type: ignore[override]
        return self._load().adapter


def _refuse(options: Options, names: Sequence[str], reason: str) -> None:
    for name in names:
        value = options.get(name)
        if value is not None and value is not False:
            raise UnghostError(f"{reason}: leave out {name}.")
