"""A vision-language chat model: it looks at an image once, and answers any questions on it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor, nn

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.data.images import load_image
from unghost.models.base import Model
from unghost.models.lvlm.decoder import DecoderBatch, KVCache
from unghost.models.lvlm.dialogue import ChatTemplate, Dialogue, ImagePrefix, Question
from unghost.models.lvlm.families import Family, Prepared
from unghost.models.lvlm.inspection import Inspection
from unghost.models.lvlm.tiles import EncodedImage
from unghost.models.runtime import fast_linear_layers, plain_computation
from unghost.models.state import has_values, hash_of, require_loaded

_MAX_ASPECT = 100  # Qwen's processor refuses slivers, and others round them to no pixels
_SAMPLED_WEIGHTS = 1024  # of each tensor


class LVLM(Model):
    def __init__(self, name: str, family: Family) -> None:
        require_loaded(name, family.model.parameters())
        self.name = name
        self.width: int = family.decoder.config.hidden_size
        self._family, self._model = family, family.model
        self._template = ChatTemplate(name, family)

    @property
    def device(self) -> torch.device:
        return self._family.device

    @property
    def dtype(self) -> torch.dtype:
        return self._model.dtype

    def fingerprint(self) -> str:
        """A hash of the signs of some weights, which no rounding to half precision changes."""
        digest = xxhash.xxh3_128()
        # Sorted, since the order and the names of the tensors change with the library's version.
        for signs in sorted(map(_signs, self._model.parameters())):
            digest.update(signs)
        return digest.hexdigest()

    def _exact_weights(self) -> str:
        weights = filter(has_values, self._model.parameters())
        return hash_of([], "".join(sorted(hash_of([weight], "") for weight in weights)))

    def _layers(self) -> list[nn.Module]:
        return list(self._model.modules())

    def _probe(self) -> list[Tensor]:
        # Smooth, so that it matters little which library resizes it. And no word is generated,
        # since rounding could choose another.
        coarse = np.random.RandomState(0).randint(0, 256, (4, 4, 3)).astype(np.uint8)
        image = Image.fromarray(coarse).resize((96, 64), Image.Resampling.BICUBIC)
        with plain_computation(self.device):
            dialogue = self.read([Question(self.look([image])[0], "What is this?")])
            residuals = dialogue.force([("", "A picture of some colours")])[0].residuals
            return [residuals, self.logits(residuals[-1])]

    def look(self, images: Sequence[Image.Image]) -> list[ImagePrefix]:
        """Run the vision tower, and the language model up to the end of each image."""
        chunks = batched(images, _images_at_once(self.device))
        with self._family.running(), fast_linear_layers(self.device):
            return [prefix for chunk in chunks for prefix in self._see(self._encode(chunk, False))]

    def encode(self, image: Image.Image, *, split: bool = False) -> EncodedImage:
        """Run the vision tower on one view of the whole photo, or on the processor's own parts."""
        with self._family.running(), fast_linear_layers(self.device):
            return self._encode([image], split)[0]

    def prefix(self, encoded: EncodedImage) -> ImagePrefix:
        """Run the language model up to the end of the image."""
        with self._family.running(), fast_linear_layers(self.device):
            return self._see([encoded])[0]

    def inspect(self, encoded: EncodedImage) -> Inspection:
        """As `prefix`, with the inner states kept."""
        return Inspection(self._family, self._template, encoded, self)

    def read(self, questions: Sequence[Question]) -> Dialogue:
        """Prefill one batch of chat turns."""
        prefixes = (question.prefix for question in questions if question.prefix is not None)
        if any(getattr(prefix, "model", None) is not self for prefix in prefixes):
            raise UnghostError("A question needs a prefix from this model: call its look().")
        return Dialogue(self._family, self._template, questions)

    def logits(self, residuals: Tensor) -> Tensor:
        """The output head: [..., width] to float32 [..., vocabulary], on the input's device."""
        if residuals.shape[-1:] != (self.width,):
            raise UnghostError(
                f"{self.name} has residuals of width {self.width}, not {tuple(residuals.shape)}."
            )
        head = self._model.get_output_embeddings()
        inputs = residuals.to(head.weight.device, self._model.dtype)
        with self._family.lock:  # the head holds these in place of its own, for the call
            # Detached, so that a caller's backward pass leaves no gradient on the model.
            weights = {name: weight.detach() for name, weight in head.named_parameters()}
            logits = torch.func.functional_call(head, weights, inputs).float()
        if cap := getattr(self._family.decoder.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits.to(residuals.device)

    def unembedding(self, tokens: Sequence[int]) -> Tensor:
        """The output head's direction for each token: float32 [tokens, width]."""
        return self._model.get_output_embeddings().weight.detach()[list(tokens)].float()

    def first_token(self, word: str) -> int:
        """The token that a word begins with in running text."""
        return self._template.first_token(word)

    def mean_unembedding(self) -> Tensor:
        """The mean of `unembedding` over the vocabulary."""
        return self._model.get_output_embeddings().weight.detach().mean(0).float()

    def token_text(self, token: int) -> str:
        """As it reads in running text, with any leading space; empty for a special token."""
        return self._template.decode([int(token)])

    @contextmanager
    def halted(self, reason: str) -> Iterator[None]:
        """Meanwhile this model's passes, in any thread, raise at their next layer."""

        def give_up(*_: object) -> None:
            raise UnghostError(reason)

        with ExitStack() as hooks:
            for layer in self._layers():
                hooks.enter_context(layer.register_forward_pre_hook(give_up))
            yield

    def _see(self, images: Sequence[EncodedImage]) -> list[ImagePrefix]:
        batch = DecoderBatch(self._family, [KVCache()] * len(images))
        batch.see(images)
        return [ImagePrefix(cache, self) for cache in batch.caches([len(x.ids) for x in images])]

    def _encode(self, images: Sequence[Image.Image], split: bool) -> list[EncodedImage]:
        prepared = [self._prepare(image, split) for image in images]
        seen = zip(prepared, self._family.look(prepared), strict=True)
        return [self._connect(image, *outputs) for image, outputs in seen]

    def _connect(
        self, image: Prepared, patches: Tensor, deepstack: Sequence[Tensor]
    ) -> EncodedImage:
        family, ids = self._family, image.inputs["input_ids"][0]
        features = family.project(patches.unflatten(0, (image.pictures, -1)), image.size)
        slots = (ids == self._template.image_id).nonzero()[:, 0]
        if len(features) != len(slots):
            raise UnghostError(
                f"{self.name} makes {len(features)} image tokens, but its processor expects "
                f"{len(slots)}: use the processor that was saved with the model."
            )
        end = int(slots[-1]) + 1
        return EncodedImage(
            tiles=family.tiles(image, len(patches), len(features)),
            patches=patches,
            features=features,
            deepstack=torch.stack([*deepstack]) if deepstack else features[None][:0],
            ids=ids[:end].tolist(),
            positions=family.positions(image.inputs)[..., :end],
            slots=slots,
            pictures=image.pictures,
            size=image.size,
        )

    def _prepare(self, image: Image.Image, split: bool) -> Prepared:
        image = load_image(image)
        if min(image.size) * _MAX_ASPECT < max(image.size):
            long, short = min(max(image.size), 32 * _MAX_ASPECT), 32
            image = image.resize((long, short) if image.width > image.height else (short, long))
        prompt = self._template.prompt("", image=True)
        start = self._template.lacks_start(prompt)
        inputs = self._family.process(image, prompt, split, add_special_tokens=start)
        return Prepared(inputs, image.size)


def _images_at_once(device: torch.device) -> int:
    return 1 if device.type == "cpu" else 16  # one image fills a CPU


def _signs(weight: Tensor) -> bytes:
    sample = weight.detach().flatten()[:: weight.numel() // _SAMPLED_WEIGHTS | 1]
    return sample.signbit().cpu().numpy().tobytes()
