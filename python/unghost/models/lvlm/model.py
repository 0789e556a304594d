"""A vision-language chat model: it looks at an image once, and answers any questions on it."""

from collections.abc import Sequence
from typing import Any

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
from unghost.models.lvlm.families import Family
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
        self._template = ChatTemplate(name, family.processor, family.after_image)

    @property
    def device(self) -> torch.device:
        return self._family.device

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
            return [ImagePrefix(cache, self) for chunk in chunks for cache in self._see(chunk)]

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
        # Detached, so that a caller's backward pass leaves no gradient on the model.
        weights = {name: weight.detach() for name, weight in head.named_parameters()}
        inputs = residuals.to(head.weight.device, self._model.dtype)
        logits = torch.func.functional_call(head, weights, inputs).float()
        if cap := getattr(self._family.decoder.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits.to(residuals.device)

    def token_text(self, token: int) -> str:
        """As it reads in running text, with any leading space; empty for a special token."""
        return self._template.decode([int(token)])

    def _see(self, images: Sequence[Image.Image]) -> list[KVCache]:
        family, image_id = self._family, self._template.image_id
        prompts = [self._process(image) for image in images]
        rows, positions = [], []
        for prompt in prompts:
            ids = prompt["input_ids"][0]
            end = int((ids == image_id).nonzero()[-1]) + 1
            rows.append(ids[:end].tolist())
            positions.append(family.positions(prompt)[..., :end])
        keys = [key for key in family.vision_inputs if key in prompts[0]]
        pixels = {key: torch.cat([p[key] for p in prompts]).to(self.device) for key in keys}
        pixels["pixel_values"] = pixels["pixel_values"].to(self._model.dtype)
        features = family.features(pixels)
        if len(features) != (slots := sum(row.count(image_id) for row in rows)):
            raise UnghostError(
                f"{self.name} makes {len(features)} image tokens, but its processor expects "
                f"{slots}: use the processor that was saved with the model."
            )
        batch = DecoderBatch(family, [KVCache()] * len(rows))
        batch.see(rows, positions, image_id, features)
        return batch.caches([len(row) for row in rows])

    def _process(self, image: Image.Image) -> Any:
        image = load_image(image)
        if min(image.size) * _MAX_ASPECT < max(image.size):
            long, short = min(max(image.size), 32 * _MAX_ASPECT), 32
            image = image.resize((long, short) if image.width > image.height else (short, long))
        prompt = self._template.prompt("", image=True)
        return self._family.processor(
            images=[self._family.fit(image)],
            text=[prompt],
            add_special_tokens=self._template.lacks_start(prompt),
            return_tensors="pt",
            **self._family.image_options,
        )


def _images_at_once(device: torch.device) -> int:
    return 1 if device.type == "cpu" else 16  # one image fills a CPU


def _signs(weight: Tensor) -> bytes:
    sample = weight.detach().flatten()[:: weight.numel() // _SAMPLED_WEIGHTS | 1]
    return sample.signbit().cpu().numpy().tobytes()
