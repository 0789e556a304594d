"""DAAM's view of a pipeline: an image becomes a noisy latent, and a word its attention."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unghost import ops
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.text import printable
from unghost.models.base import hash_of, hub_revision
from unghost.models.diffusion import families
from unghost.models.diffusion.heat import HeatMean
from unghost.models.diffusion.processor import Layer, cross_attention_layers, installed
from unghost.models.diffusion.queries import KeyProjection, Query
from unghost.models.diffusion.text import Text, mean_state
from unghost.models.runtime import evaluating, plain_computation

TIMESTEP = 21
MAX_LATENT_CELLS = 256 * 256  # 2,048 px square
_CELLS_PER_PASS = 4 * 64 * 64
_MOST_PROMPTS_PER_PASS = 16


@dataclass(frozen=True)
class Latent:
    noisy: Tensor  # float32 [1, 4, h, w]
    size: tuple[int, int]  # of the encoded image, in pixels

    @property
    def grid(self) -> tuple[int, int]:
        return self.noisy.shape[-2], self.noisy.shape[-1]


class _LastLayerDone(Exception):
    """Ends a UNet pass once nothing is left to read."""


class Diffusion:
    family = "diffusion"

    def __init__(self, pipeline: Any, name: str, xl: bool) -> None:
        self.pipeline, self.name, self.xl = pipeline, name, xl
        self._text = Text(pipeline, xl)

    @property
    def device(self) -> torch.device:
        return torch.device(self.pipeline._execution_device)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.pipeline.unet.parameters()).dtype

    @property
    def revision(self) -> str | None:
        return hub_revision(self.name)

    def fingerprint(self) -> str:
        """Changes with any weight that DAAM reads, and with the precision."""
        names = ("unet", "vae", "text_encoder", *(["text_encoder_2"] if self.xl else []))
        return hash_of((w for n in names for w in getattr(self.pipeline, n).parameters()), "")

    def size_for(self, size: tuple[int, int] | None) -> tuple[int, int]:
        """The size in pixels nearest to `size` that the model takes; `None` is the trained one."""
        config, factor = self.pipeline.unet.config, self.pipeline.vae_scale_factor
        if size is None:
            trained = config.sample_size
            rows, columns = (trained, trained) if isinstance(trained, int) else trained
            return rows * factor, columns * factor
        least = 2 ** len(config.block_out_channels)  # two cells a side at the coarsest level
        rows, columns = (max(least, round(Fraction(side, factor))) for side in size)
        if rows * columns > MAX_LATENT_CELLS:
            raise UnghostError(
                f"Size {size[0]} x {size[1]} is beyond the limit of "
                f"{MAX_LATENT_CELLS * factor**2:,} pixels: choose a smaller size."
            )
        return rows * factor, columns * factor

    def check(self, queries: Sequence[Query], projection: KeyProjection | None) -> None:
        for query in queries:
            self._spans(query, projection)
            prompt = query.in_prompt(projection)[0].prompt
            if (excess := self._text.length(prompt) - self._text.window) > 0:
                message = (
                    f"The text window cuts the last {excess} tokens of the prompt for "
                    f"{printable(query.word, 60)!r}, which ends {printable(prompt[-30:])!r}."
                )
                warnings.warn(message, UnghostWarning, stacklevel=3)

    @staticmethod
    def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """The image is squashed to the size, never cropped."""
        return image.convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC)

    def encode(self, image: Image.Image, size: tuple[int, int] | None, seed: int = 0) -> Latent:
        size, vae, scheduler = self.size_for(size), self.pipeline.vae, self.pipeline.scheduler
        if not hasattr(scheduler, "alphas_cumprod"):
            raise families.unsupported(self.name, f"its scheduler is {type(scheduler).__name__}")
        if not hasattr(vae, "quant_conv"):
            raise families.unsupported(self.name, f"its vae is {type(vae).__name__}")
        with plain_computation(self.device), evaluating(vae):
            pixels = torch.from_numpy(np.asarray(self.fit(image, size), np.float32) / 127.5 - 1)
            clean = self._vae_mean(pixels.permute(2, 0, 1)[None]) * vae.config.scaling_factor
            self._require_finite(clean, "VAE")
            generator = torch.Generator().manual_seed(seed)
            noise = torch.randn(clean.shape, generator=generator, device="cpu").to(clean)
            # Not add_noise: some schedulers scale it their own way, or only know their last steps.
            signal = float(scheduler.alphas_cumprod[TIMESTEP])
            return Latent(signal**0.5 * clean + (1 - signal) ** 0.5 * noise, size)

    def heat(
        self, latent: Latent, queries: Sequence[Query], projection: KeyProjection | None
    ) -> Tensor:
        """Float32 [queries, latent height, latent width], on the CPU."""
        rows, columns = latent.grid
        step = min(_MOST_PROMPTS_PER_PASS, max(1, _CELLS_PER_PASS // (rows * columns)))
        with plain_computation(self.device), evaluating(self.pipeline.unet):
            maps = torch.empty(len(queries), rows, columns, dtype=torch.float32, device="cpu")
            for start in range(0, len(queries), step):
                chunk = slice(start, start + step)
                maps[chunk] = self._one_pass(latent, queries[chunk], projection)
        self._require_finite(maps, "UNet")
        return maps

    def _vae_mean(self, pixels: Tensor) -> Tensor:
        vae = self.pipeline.vae
        if not (vae.dtype == torch.float16 and vae.config.force_upcast):
            return vae.encode(pixels.to(self.device, vae.dtype)).latent_dist.mean.float()
        # SDXL's VAE overflows in float16. Casting copies leaves the user's weights alone.
        values = pixels.to(self.device)
        for part in filter(None, (vae.encoder, vae.quant_conv)):
            weights = {key: w.to(values) for key, w in part.named_parameters()}
            values = torch.func.functional_call(part, weights, (values,))
        return values.chunk(2, dim=1)[0]

    def _spans(self, query: Query, projection: KeyProjection | None) -> list[range]:
        target, *appended = query.in_prompt(projection)
        spans = [self._text.visible_span(target), *map(self._text.span, appended)]
        if (fitting := sum(map(self._text.fits, spans[1:]))) < len(appended):
            raise UnghostError(
                f"Only {fitting} of the {len(appended)} distractors of "
                f"{printable(query.word, 60)!r} fit in the text window: lower max_atoms, or use "
                "the omp mode."
            )
        return [span for span in spans if span]

    def _distractor_states(
        self, query: Query, projection: KeyProjection | None, states: Tensor, spans: list[range]
    ) -> Tensor:
        if phrases := query.on_their_own(projection):
            return self._text.word_states(phrases).to(states)
        if spans:
            return torch.stack([mean_state(states, span) for span in spans]).to(states)
        return states[:0]

    def _one_pass(
        self, latent: Latent, queries: Sequence[Query], projection: KeyProjection | None
    ) -> Tensor:
        unet, count = self.pipeline.unet, len(queries)
        spans = [self._spans(query, projection) for query in queries]
        states, pooled = self._text.encode([q.in_prompt(projection)[0].prompt for q in queries])
        states = states.to(unet.dtype)
        targets = torch.zeros(states.shape[:2], dtype=torch.bool, device=states.device)
        own = []
        for row, (target, *appended) in enumerate(spans):
            targets[row, target.start : target.stop] = True
            own.append(self._distractor_states(queries[row], projection, states[row], appended))
        # Keys have no bias, so a row of padding gives the zero key that the op skips.
        distractors = pad_sequence(own, batch_first=True)
        most = distractors.shape[1]
        options = projection.among(most) if projection and most else {}
        layers, mean = cross_attention_layers(unet), HeatMean(latent.grid)
        left = sum(layer.mapped for layer in layers)

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            nonlocal left
            keys = layer.keys(distractors) if options else None
            result = ops.cross_attention(q, k, v, targets, keys, **options)
            if layer.mapped:
                mean.add(result.heat, q.shape[1])
                if not (left := left - 1):
                    raise _LastLayerDone
            return result.output

        extra = None
        if pooled is not None:  # SDXL is also told the original size, the crop and the target size
            sizes = states.new_tensor([[*latent.size, 0, 0, *latent.size]] * count)
            extra = {"text_embeds": pooled.to(states), "time_ids": sizes}
        sample = latent.noisy.to(states).repeat(count, 1, 1, 1)
        with installed(layers, attend), suppress(_LastLayerDone):
            getattr(unet, "_orig_mod", unet)(sample, TIMESTEP, states, added_cond_kwargs=extra)
        return mean.maps()

    def _require_finite(self, values: Tensor, part: str) -> None:
        if not values.isfinite().all():
            raise UnghostError(
                f"The {part} of {self.name} gave NaN or infinity: check its weights, or load it "
                "in float32."
            )
