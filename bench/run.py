"""`unghost run`: its speed beside bare forward passes, the host's share, and its growth.

python bench/run.py speed FOLDER_OF_PHOTOS   # ends with `host`
python bench/run.py host FOLDER_OF_PHOTOS
python bench/run.py growth
python bench/run.py tables
python bench/run.py resume
python bench/run.py tar
"""

import io
import math
import multiprocessing
import os
import resource
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

import unghost
from subjects import FEW_PROMPTS as FEW
from subjects import MANY_PROMPTS as MANY
from subjects import save_siglip
from timing import machine, medians
from unghost.attribution.plan import Plan
from unghost.data.sources import open_images
from unghost.models.runtime import fast_linear_layers
from unghost.models.vit.tower import ForwardPass
from unghost.runs.measures import Measurement

LEGRAD = {"method": "legrad", "scale": "minmax"}
CASES: dict[str, tuple[list[str], dict[str, Any], float]] = {  # with the aim, as a share of bare
    "default, 80 prompts": (FEW, {}, 0.175),
    "default, 1,000 prompts": (MANY, {}, 0.175),
    "min-max LeGrad, 80 prompts": (FEW, LEGRAD, 0.8),
    "min-max LeGrad, 1,000 prompts": (MANY, LEGRAD, 0.75),
    "tiles=1, keep_maps=10, 1,000 prompts": (MANY, {"tiles": 1, "keep_maps": 10}, 0.9),
}
BATCH, IMAGES = 8, 24


def speed(folder: str, scratch: Path) -> None:
    """A run is timed whole: listing, hashing the weights, OSP, decoding and writing."""
    photos = list(open_images(folder))[:IMAGES]
    files = [photo.path for photo in photos]
    explainer = unghost.Explainer.from_pretrained(dtype="float32")
    encoder, numbers, runs = explainer.dual_encoder(), count(), {}
    resized = np.stack([encoder.preprocess(photo.load(), (224, 224)) for photo in photos])
    pixels = (torch.from_numpy(resized).permute(0, 3, 1, 2) / 127.5 - 1).to(encoder.device)

    def bare() -> None:
        # With the same matrix products as a run's, which on some CPUs are faster than torch's own.
        with torch.inference_mode(), fast_linear_layers(encoder.device):
            for batch in pixels.split(BATCH):
                encoder.model.get_image_features(pixel_values=batch)

    def run(name: str) -> None:
        prompts, options, _ = CASES[name]
        runs[name] = scratch / str(next(numbers))
        result = unghost.run(explainer, files, prompts, out=runs[name], **options)
        assert result.summary["rows"] == len(files) * len(prompts)

    print(f"{len(files)} images; medians of turns with the bare passes")
    for name, (_, options, aim) in CASES.items():
        rounds = 5 if options else 3  # with its tiles, the default takes five times as long
        seconds = medians({"bare": bare, name: partial(run, name)}, rounds=rounds)
        out = runs[name]
        rows = sum(file.stat().st_size for file in out.glob("*.parquet")) / len(files)
        maps = sum(file.stat().st_size for file in out.glob("_maps/*")) / len(files)
        print(
            f"{name}: {len(files) / seconds[name]:.2f} images/s, "
            f"{seconds['bare'] / seconds[name]:.1%} of {len(files) / seconds['bare']:.2f} bare "
            f"(aim {aim:.1%}); an image takes {rows:,.0f} B of rows and {maps:,.0f} B of maps",
            flush=True,
        )
    host(folder, scratch)


def host(folder: str, scratch: Path) -> None:
    """The CPU time of a run, less that of the three calls whose work a GPU would take over.

    The model is SigLIP B/16 made narrow, so that pixels, maps and shards have their true sizes.
    """
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    save_siglip(scratch / "narrow", num_hidden_layers=1, **narrow)
    explainer = unghost.Explainer.from_pretrained(scratch / "narrow", device="cpu")
    (photos := scratch / "photos").mkdir()
    for number, photo in zip(range(1024), cycle(open_images(folder))):
        (photos / f"{number}.jpg").symlink_to(Path(photo.path).absolute())
    torch.set_num_threads(1)  # so that all of the device's work is this thread's
    on_the_device = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal on_the_device
            start, result = time.thread_time(), function(*arguments)
            on_the_device += time.thread_time() - start
            return result

        return call

    for name, options in {"default": {}, "tiles=1": {"tiles": 1}}.items():
        explainer.explain(photos / "0.jpg", FEW)
        with (
            patch.object(ForwardPass, "__call__", timed(ForwardPass.__call__)),
            patch.object(Plan, "apply", timed(Plan.apply)),
            patch.object(Measurement, "__init__", timed(Measurement.__init__)),
        ):
            on_the_device, process, thread = 0.0, time.process_time(), time.thread_time()
            run = unghost.run(explainer, photos, FEW, out=scratch / name, batch_size=64, **options)
            process, thread = time.process_time() - process, time.thread_time() - thread
        per_photo = 1000 / run.summary["images"]
        total, serial = (per_photo * (each - on_the_device) for each in (process, thread))
        print(
            f"Host, {name}, 80 prompts: {total:.1f} ms of CPU a photo, of which {serial:.2f} in "
            f"the main thread; 1,000 images/s needs {math.ceil(total)} cores"
        )


def growth(scratch: Path) -> None:
    """Each size runs in a new process, with the tests' small SigLIP and the default settings."""
    model = _save_small_model(scratch)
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


def tables(scratch: Path) -> None:
    """Peak memory at ten times the size. Each form and size runs in a new process."""
    import datasets

    model, peaks = _save_small_model(scratch), {}
    for size in (300, 3_000):
        data = datasets.Dataset.from_generator(
            _noise_rows,
            datasets.Features({"image": datasets.Image()}),
            str(scratch / "made"),
            gen_kwargs={"count": size},
        )
        data.to_parquet(scratch / f"{size}.parquet", batch_size=100)  # as the hub's row groups
        data.save_to_disk(scratch / str(size))
        print(f"{size:,} images take {(scratch / f'{size}.parquet').stat().st_size / 1e6:.0f} MB")
        for form in ("Parquet", "shuffled Dataset", "IterableDataset"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(_measure_table, model, form, size).result()
            growth = peak / peaks.setdefault(form, peak) - 1
            print(f"{form}: {seconds:.1f} s; peak memory {peak:.0f} MB ({growth:+.1%})", flush=True)


def _noise_rows(count: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    for number in range(count):
        noise = Image.fromarray(rng.integers(0, 256, (192, 256, 3), np.uint8))
        noise.save(file := io.BytesIO(), "PNG", compress_level=0)
        yield {"image": {"bytes": file.getvalue(), "path": f"{number}.png"}}


def _measure_table(model: Path, form: str, size: int) -> tuple[float, float]:
    import datasets

    scratch = model.parent
    os.environ["UNGHOST_CACHE_DIR"] = str(scratch / f"cache {form} {size}")
    explainer, data = unghost.Explainer.from_pretrained(model), str(scratch / f"{size}.parquet")
    if form == "shuffled Dataset":
        data = datasets.load_from_disk(scratch / str(size)).shuffle(0)
    elif form == "IterableDataset":
        data = datasets.IterableDataset.from_parquet(data, cache_dir=str(scratch / "made"))
    start = time.perf_counter()
    result = unghost.run(explainer, data, FEW, out=scratch / f"out {form} {size}")
    assert result.summary["images"] == size
    return time.perf_counter() - start, _peak_megabytes()


def _save_small_model(scratch: Path) -> Path:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.tiny_models import transformers_siglip

    (model := scratch / "model").mkdir()
    for part in transformers_siglip(model):
        part.save_pretrained(model)
    return model


def resume(scratch: Path) -> None:
    """Whole runs that find nothing to measure among 100,000 small photos in class folders."""
    explainer = unghost.Explainer.from_pretrained(_save_small_model(scratch))
    photos, size = scratch / "photos", 100_000
    for name in FEW:
        (photos / name).mkdir(parents=True)
    for number, name, content in zip(range(size), cycle(FEW), _small_jpegs()):
        (photos / name / f"{number}.jpg").write_bytes(content)

    def run(case: str) -> None:
        with _timed(case):
            result = unghost.run(
                explainer, photos, out=scratch / "out", folder_labels=True, tiles=1
            )
        assert result.summary["images"] == size

    for case in ("The run itself", "The first resume", "Unchanged"):
        run(case)
    photos = photos.rename(scratch / "moved")
    for case in ("Moved", "Unchanged since the move"):
        run(case)
    for file in list(photos.rglob("*.jpg")):
        file.rename(file.with_suffix(".jpeg"))
    run("Every photo renamed")


def tar(scratch: Path) -> None:
    """A run of one .tar.gz, with the small SigLIP, and the run that then finds it finished."""
    explainer = unghost.Explainer.from_pretrained(_save_small_model(scratch))
    explainer.explain(Image.new("RGB", (32, 32)), "cat")
    for size in (500, 15_000):
        with tarfile.open(path := scratch / f"{size}.tar.gz", "w:gz") as archive:
            for number, content in zip(range(size), _small_jpegs(), strict=False):
                (member := tarfile.TarInfo(f"{number}.jpg")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
        for case in ("run", "resumed"):
            with _timed(f"{size:,} images, {case}"):
                result = unghost.run(explainer, path, "cat", out=scratch / str(size), tiles=1)
            assert result.summary["images"] == size


def _small_jpegs() -> Iterator[bytes]:
    rng = np.random.default_rng(0)
    while True:
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(
            file := io.BytesIO(), "JPEG"
        )
        yield file.getvalue()


@contextmanager
def _timed(case: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{case}: {wall:.2f} s, {cpu:.2f} s of CPU", flush=True)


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
    benchmarks = {"speed": speed, "host": host, "growth": growth, "resume": resume, "tar": tar}
    benchmarks["tables"] = tables
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        benchmarks[sys.argv[1]](*sys.argv[2:], Path(temporary))
