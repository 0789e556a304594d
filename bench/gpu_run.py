"""A whole default run beside bare forward passes: SigLIP B/16's architecture, on made-up JPEGs."""

import os
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import unghost
from subjects import FEW_PROMPTS, save_siglip
from timing import medians

AIM = 1000  # images/s, on an H100
DISTINCT, BARE_BATCH = 64, 256


def write_jpegs(folder: Path, images: int) -> None:
    """640 x 480, with detail at every scale, so that they are as slow to decode as photos."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(min(images, DISTINCT)):
        octaves = [
            Image.fromarray(rng.integers(0, 256, (3 * n, 4 * n, 3), np.uint8)).resize((640, 480))
            for n in (2, 8, 32, 128)
        ]
        mean = np.mean(octaves, axis=0).astype(np.uint8)
        Image.fromarray(mean).save(folder / f"{number:05}.jpg", quality=95)
    for number in range(DISTINCT, images):
        os.link(folder / f"{number % DISTINCT:05}.jpg", folder / f"{number:05}.jpg")


def print_table(on_gpu: bool) -> bool:
    """Return whether the run's maps are those of float32 on the CPU."""
    images, layers = (6144, 12) if on_gpu else (2, 1)
    with tempfile.TemporaryDirectory() as temporary:
        scratch, numbers, runs = Path(temporary), count(), []
        os.environ["UNGHOST_CACHE_DIR"] = str(scratch / "cache")
        save_siglip(scratch / "model", num_hidden_layers=layers)
        write_jpegs(photos := scratch / "photos", images)
        explainer = unghost.Explainer.from_pretrained(scratch / "model")
        reference = unghost.Explainer.from_pretrained(scratch / "model", device="cpu")
        adapter = reference.dual_encoder()
        dtype = torch.float16 if on_gpu else torch.float32
        device = explainer.adapter.device
        pixels = torch.randn(BARE_BATCH if on_gpu else 1, 3, 224, 224, dtype=dtype, device=device)
        # Text first, so that the CPU finds the vocabulary cached.
        explainer.explain(photos / "00001.jpg", FEW_PROMPTS)
        expected = reference.explain(photos / "00001.jpg", FEW_PROMPTS)
        model = adapter.model.to(device, dtype)

        def bare() -> None:
            with torch.inference_mode():
                for _ in range(images // len(pixels)):
                    model.get_image_features(pixel_values=pixels)

        def run() -> None:
            runs.append(
                unghost.run(explainer, photos, FEW_PROMPTS, out=scratch / f"{next(numbers)}")
            )

        seconds = medians({"bare": bare, "run": run}, rounds=2 if on_gpu else 1)
        # Its copies lie in every batch, where a race between streams would show.
        names = [f"{number:05}.jpg" for number in range(1, images, DISTINCT)]
        presence = runs[-1].table["presence"].to_numpy().reshape(images, -1)[1::DISTINCT]
        best = expected.presence.topk(8).indices
        maps = np.array([[runs[-1].map(name, FEW_PROMPTS[i]) for i in best] for name in names])
        errors = (presence - expected.presence.numpy(), maps - expected.grids[best].numpy())
        # As a share of the brightest, or dark maps would agree whatever went wrong.
        error = max(np.abs(each).max() for each in errors) / expected.grids.max().item()
        whole = all(each.summary["rows"] == images * len(FEW_PROMPTS) for each in runs)

    rate, bare_rate = images / seconds["run"], images / seconds["bare"]
    cells = [f"{rate:,.0f} images/s", f"{bare_rate:,.0f} images/s", f"{rate / bare_rate:.1%}"]
    verdict = "yes" if rate >= AIM else "NO"
    if not on_gpu:
        cells, verdict = ["unmeasured", "", ""], ""
    print("| Work | Measured | Bare passes | Of bare | Aim | Met |\n" + "| --- " * 6 + "|")
    work = f"The default on {images:,} JPEGs, 80 prompts, {os.cpu_count()} cores"
    print("|", " | ".join([work, *cells, f"{AIM:,} images/s", verdict]), "|")
    products = "float16" if explainer.dual_encoder().may_use_half else "float32"
    print(f"\nWith products in {products}, it is within {error:.2%} of the CPU's brightest map.")
    return whole and error <= 0.03
