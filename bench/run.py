"""`unghost run`: its speed beside bare forward passes, and its growth with the dataset.

python bench/run.py speed FOLDER_OF_PHOTOS
python bench/run.py growth
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import unghost
from subjects import FEW_PROMPTS as FEW
from subjects import MANY_PROMPTS as MANY
from timing import machine, medians
from unghost.data.images import load_image
from unghost.data.sources import open_images
from unghost.models.runtime import fast_linear_layers

LEGRAD = {"method": "legrad", "scale": "minmax"}
CASES: dict[str, tuple[list[str], dict[str, Any]]] = {
    "min-max LeGrad, 80 prompts": (FEW, LEGRAD),
    "min-max LeGrad, 1,000 prompts": (MANY, LEGRAD),
    "default, 80 prompts": (FEW, {}),
    "default, 1,000 prompts": (MANY, {}),
    "default, 1,000 prompts, tiles=1, keep_maps=10": (MANY, {"tiles": 1, "keep_maps": 10}),
}
BATCH, IMAGES = 8, 24


def speed(folder: str, scratch: Path) -> None:
    """A run is timed whole: listing, hashing the weights, OSP, decoding and writing."""
    files = [image.path for image in open_images(folder)][:IMAGES]
    explainer = unghost.Explainer.from_pretrained()
    encoder, numbers = explainer.adapter, count()
    pixels = torch.stack([encoder.pixels(load_image(file), (224, 224)) for file in files])
    pixels, runs = pixels.to(encoder.device), {}

    def bare() -> None:
        # With the same matrix products as a run's, which on some CPUs are faster than torch's own.
        with torch.inference_mode(), fast_linear_layers(encoder.device):
            for batch in pixels.split(BATCH):
                encoder.model.get_image_features(pixel_values=batch)

    def run(name: str) -> None:
        (prompts, options), out = CASES[name], scratch / str(next(numbers))
        runs[name] = out
        result = unghost.run(explainer, files, prompts, out=out, batch_size=BATCH, **options)
        assert result.summary["rows"] == len(files) * len(prompts)

    print(f"{len(files)} images; medians of turns with the bare passes")
    for name, (_, options) in CASES.items():
        rounds = 5 if options else 2  # with its tiles, the default takes five times as long
        seconds = medians({"bare": bare, name: partial(run, name)}, rounds=rounds)
        out = runs[name]
        rows = sum(file.stat().st_size for file in out.glob("*.parquet")) / len(files)
        maps = sum(file.stat().st_size for file in out.glob("_maps/*")) / len(files)
        print(
            f"{name}: {len(files) / seconds[name]:.2f} images/s, "
            f"{seconds['bare'] / seconds[name]:.0%} of {len(files) / seconds['bare']:.2f} bare; "
            f"an image takes {rows:,.0f} B of rows and {maps:,.0f} B of maps"
        )


def growth(scratch: Path) -> None:
    """Each size runs in a new process, with the tests' small SigLIP and the default settings."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.tiny_models import transformers_siglip

    (model := scratch / "model").mkdir()
    for part in transformers_siglip(model):
        part.save_pretrained(model)
    rng, measured = np.random.default_rng(0), {}
    for size in (1_000, 3_000, 10_000):
        (folder := scratch / f"{size} images").mkdir()
        for number in range(size):
            noise = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
            noise.resize((160, 120)).save(folder / f"{number:05}.jpg")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measured[size] = process.submit(_measure_run, model, folder).result()
    first = measured[1_000]
    for size, (seconds, megabytes) in measured.items():
        print(
            f"{size:,} images: {seconds:.1f} s, {1000 * seconds / size:.2f} ms an image; "
            f"peak memory {megabytes:.0f} MB ({megabytes / first[1] - 1:+.1%})"
        )


def _measure_run(model: Path, folder: Path) -> tuple[float, float]:
    explainer = unghost.Explainer.from_pretrained(model)
    explainer.explain(
        folder / "00000.jpg", FEW
    )  # encodes the text, which a later size finds cached
    start = time.perf_counter()
    result = unghost.run(explainer, folder, FEW, out=f"{folder} out")
    seconds = time.perf_counter() - start
    assert result.summary["images"] == len(list(folder.iterdir()))
    return seconds, _peak_megabytes()


def _peak_megabytes() -> float:
    # Linux carries ru_maxrss over from the parent process, but not this.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    benchmarks = {"speed": speed, "growth": growth}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        benchmarks[sys.argv[1]](*sys.argv[2:], Path(temporary))
