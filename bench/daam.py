"""DAAM with key-space OSP on Stable Diffusion 2 base: one 512 px image, one prompt.

    python bench/daam.py

The architecture is the true one and the weights are random, so this shows cost and agreement
with diffusers, and nothing about the quality of maps. It takes about 7 GB of memory.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import skimage.data
import torch
from PIL import Image
from torch import Tensor

from subjects import sd2_base
from timing import machine
from unghost import ops
from unghost.models.diffusion.adapter import TIMESTEP
from unghost.models.diffusion.attention import Layer, cross_attention_layers, installed
from unghost.models.diffusion.loading import wrap_pipeline
from unghost.models.diffusion.prompts import KeyProjection, WordQuery

DISTRACTORS = ("dog", "sofa", "fox", "rabbit", "blanket", "tiger", "pillow", "floor")
QUERY = WordQuery("cat", "a photo of a {}.", DISTRACTORS)
TOLERANCE = 1e-4


@contextmanager
def timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    print(f"{label}: {time.perf_counter() - start:.2f} s", flush=True)


def attend_with_beta_zero(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    targets = torch.arange(k.shape[2], device=k.device)[None] < 4
    return ops.cross_attention(q, k, v, targets, k[:, :, 4:12], beta=0.0).output


@torch.no_grad()
def main() -> None:
    print(machine())
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # its rounding is coarser than the tolerance
    pipeline = sd2_base().to("cuda" if torch.cuda.is_available() else "cpu")
    model, unet = wrap_pipeline(pipeline), pipeline.unet
    print(f"UNet of {unet.num_parameters():,} parameters, float32 on {model.device}; single runs")
    with timed("Encode the image"):
        pixels = model.preprocess(Image.fromarray(skimage.data.chelsea()), (512, 512))
        latent = model.encode(torch.tensor(pixels))
    with timed(f"One map, encoding its prompt and {len(DISTRACTORS)} distractors"):
        heat = model.heat(latent, [QUERY], KeyProjection("omp", 1.0, 8, None))
    print(f"Map {list(heat.shape)}, from {heat.min():.4f} to {heat.max():.4f}")

    states = pipeline.encode_prompt(QUERY.template.format(QUERY.word), model.device, 1, False)[0]
    with timed("Whole UNet pass, stock processor"):
        stock = unet(latent.noisy, TIMESTEP, states).sample
    ours_installed = installed(cross_attention_layers(unet), attend_with_beta_zero)
    with ours_installed, timed("Whole UNet pass, our processor"):
        ours = unet(latent.noisy, TIMESTEP, states).sample
    error = (ours - stock).abs().max() / stock.abs().max()
    print(f"Largest difference at beta = 0, relative to the largest output: {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(f"The outputs differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
