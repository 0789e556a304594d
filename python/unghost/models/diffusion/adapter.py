"""DAAM's view of a pipeline: an image becomes a noisy latent, and a word its attention."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from unghost import ops
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.text import printable
from unghost.models.base import (
    Capability,
    Features,
    Footprint,
    Grid,
    ImageModel,
)
from unghost.models.diffusion.attention import HeatMean, Layer, cross_attention_layers, installed
from unghost.models.diffusion.prompts import KeyProjection, Text, WordQuery, mean_state
from unghost.models.runtime import evaluating, plain_computation, require_finite
from unghost.models.state import hash_of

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


def unsupported(name: str, reason: str) -> UnghostError:
    return UnghostError(
        f"{name} is not supported ({reason}): use a text-to-image pipeline of Stable Diffusion "
        "1.x, Stable Diffusion 2 (base or 768) or SDXL base."
    )


class Latents(Features):
    """A latent for each view. Every prompt takes one through the UNet."""

    def __init__(self, model: "Diffusion", latents: list[Latent]) -> None:
        super().__init__(latents[0].grid, model.device)
        self.model, self.latents = model, latents

    def __len__(self) -> int:
        return len(self.latents)

    def __getitem__(self, views: slice | list[int]) -> "Latents":
        return Latents(self.model, [self.latents[i] for i in np.arange(len(self))[views]])


class Diffusion(ImageModel):
    capabilities = frozenset({Capability.KEY_PROJECTION})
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

    def fingerprint(self) -> str:
        """Changes with any weight that DAAM reads, and with the precision."""
        return hash_of((weight for part in self._parts() for weight in part.parameters()), "")

    def _parts(self) -> list[nn.Module]:
        names = ("unet", "vae", "text_encoder", *(["text_encoder_2"] if self.xl else []))
        return [getattr(self.pipeline, name) for name in names]

    def _layers(self) -> list[nn.Module]:
        return [module for part in self._parts() for module in part.modules()]

    def _probe(self) -> list[Tensor]:
        size = self.input_size(self.grid_for((1, 1)))
        pixels = np.random.RandomState(0).randint(0, 256, (*size, 3)).astype(np.uint8)
        latent = self.encode(torch.from_numpy(pixels))
        heat = self.heat(latent, [WordQuery("cat", "a photo of a {}")], None)
        return [*self._text.probe(), latent.noisy, heat]

    def grid_for(self, size: tuple[int, int] | None) -> Grid:
        config, factor = self.pipeline.unet.config, self.pipeline.vae_scale_factor
        if size is None:
            trained = config.sample_size
            rows, columns = (trained, trained) if isinstance(trained, int) else trained
            return rows, columns
        least = 2 ** len(config.block_out_channels)  # two cells a side at the coarsest level
        rows, columns = (max(least, round(Fraction(side, factor))) for side in size)
        if rows * columns > MAX_LATENT_CELLS:
            raise UnghostError(
                f"Size {size[0]} x {size[1]} is beyond the limit of "
                f"{MAX_LATENT_CELLS * factor**2:,} pixels: choose a smaller size."
            )
        return rows, columns

    def input_size(self, grid: Grid) -> tuple[int, int]:
        factor = self.pipeline.vae_scale_factor
        return grid[0] * factor, grid[1] * factor

    def encoder(
        self, grid: Grid, layers: int, half: bool = False, paper: bool = False
    ) -> Callable[[Tensor], Latents]:
        # One view at a time, since the VAE takes gigabytes for each.
        return lambda pixels: Latents(self, [self.encode(view) for view in pixels])

    def footprint(self, grid: Grid, layers: int, needs: Capability) -> Footprint:
        """A batch gains nothing, so a view counts with all that the VAE takes for it."""
        height, width = self.input_size(grid)
        channels = self.pipeline.vae.config.block_out_channels[0]
        return Footprint(forward=4 * 4 * channels * height * width, method=0, prompt=0)

    def check(self, queries: Sequence[WordQuery], projection: KeyProjection | None) -> None:
        for query in queries:
            self._spans(query, projection)
            prompt = query.in_prompt(projection)[0].prompt
            if (excess := self._text.length(prompt) - self._text.window) > 0:
                message = (
                    f"The text window cuts the last {excess} tokens of the prompt for "
                    f"{printable(query.word, 60)!r}, which ends {printable(prompt[-30:])!r}."
                )
                warnings.warn(message, UnghostWarning, stacklevel=3)

    def encode(self, pixels: Tensor, seed: int = 0) -> Latent:
        """One preprocessed view, with seeded noise."""
        (height, width, _), vae, scheduler = (
            pixels.shape,
            self.pipeline.vae,
            self.pipeline.scheduler,
        )
        if not hasattr(scheduler, "alphas_cumprod"):
            raise unsupported(self.name, f"its scheduler is {type(scheduler).__name__}")
        if not hasattr(vae, "quant_conv"):
            raise unsupported(self.name, f"its vae is {type(vae).__name__}")
        with plain_computation(self.device), evaluating(vae):
            standard = pixels.permute(2, 0, 1)[None].float() / 127.5 - 1
            clean = self._vae_mean(standard) * vae.config.scaling_factor
            require_finite(clean, f"The VAE of {self.name}")
            generator = torch.Generator().manual_seed(seed)
            noise = torch.randn(clean.shape, generator=generator, device="cpu").to(clean)
            # Not add_noise: some schedulers scale it their own way, or only know their last steps.
            signal = float(scheduler.alphas_cumprod[TIMESTEP])
            return Latent(signal**0.5 * clean + (1 - signal) ** 0.5 * noise, (height, width))

    def heat(
        self, latent: Latent, queries: Sequence[WordQuery], projection: KeyProjection | None
    ) -> Tensor:
        """Float32 [queries, latent height, latent width], on the CPU."""
        if projection is not None:
            self._text.keep_only_for(self._stamp_of(self._text.modules(), self._text.probe))
        rows, columns = latent.grid
        step = min(_MOST_PROMPTS_PER_PASS, max(1, _CELLS_PER_PASS // (rows * columns)))
        with plain_computation(self.device), evaluating(self.pipeline.unet):
            maps = torch.empty(len(queries), rows, columns, dtype=torch.float32, device="cpu")
            for start in range(0, len(queries), step):
                chunk = slice(start, start + step)
                maps[chunk] = self._one_pass(latent, queries[chunk], projection)
        require_finite(maps, f"The UNet of {self.name}")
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

    def _spans(self, query: WordQuery, projection: KeyProjection | None) -> list[range]:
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
        self, query: WordQuery, projection: KeyProjection | None, states: Tensor, spans: list[range]
    ) -> Tensor:
        if phrases := query.on_their_own(projection):
            return self._text.word_states(phrases).to(states)
        if spans:
            return torch.stack([mean_state(states, span) for span in spans]).to(states)
        return states[:0]

    def _one_pass(
        self, latent: Latent, queries: Sequence[WordQuery], projection: KeyProjection | None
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
