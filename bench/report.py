"""How long a report takes to build, and to open in Chromium.

    python bench/report.py PHOTOS [IMAGESxPROMPTS ...] [--compare]

The runs are made up: random presences and labels, and 28 x 28 maps. The photos are real, taken in
turn from the folder PHOTOS and each given a name of its own. It needs the `test` extra.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.browser import chromium_page
from support.written_runs import write_run

OPENINGS = 5
# From the start of navigation to the frame after the first overlay is drawn.
FIRST_OVERLAY = """() => new Promise((done) => {
  const look = () => document.querySelector("canvas.drawn")
    ? requestAnimationFrame(() => done(performance.now())) : requestAnimationFrame(look);
  look();
})"""
# A child's own high-water mark; getrusage would count this process's too.
BUILD = """import sys, time, unghost
out, *runs = sys.argv[1:]
unghost.compare_runs(*runs).save(out) if runs[1:] else unghost.write_report(*runs, out=out)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
print(time.process_time())"""


def made_up_runs(
    scratch: Path, photos: list[Path], images: int, prompts: int, kept: bool, runs: int
) -> Iterator[Path]:
    rng, names = np.random.default_rng(0), [f"{number:06}.jpg" for number in range(images)]
    for number, name in enumerate(names):
        os.symlink(photos[number % len(photos)], scratch / name)
    labelled = rng.random((images, prompts), np.float32) < 0.1
    logits = 2 * rng.standard_normal((images, prompts), np.float32)
    words = [f"prompt {number}" for number in range(prompts)]
    grid = np.outer(np.hanning(28), np.hanning(28))
    for run in range(runs):
        scores = 1 / (1 + np.exp(4 - logits - np.float32(6) * labelled))
        folder = scratch / f"run-{run}"
        yield write_run(folder, scratch, names, words, scores, labelled, grid=grid, kept=kept)
        logits += rng.standard_normal((images, prompts), np.float32) / 2


def opening_seconds(report: Path) -> tuple[float, float]:
    """By the clock, and in processor time of the page's own process."""
    with chromium_page(viewport={"width": 1440, "height": 900}) as page:
        page.goto(report.as_uri())
        seconds = page.evaluate(FIRST_OVERLAY) / 1000
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable")
        metrics = {
            m["name"]: m["value"] for m in devtools.send("Performance.getMetrics")["metrics"]
        }
        assert (page.errors, page.outside_requests) == ([], [])
    return seconds, metrics["ProcessTime"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("sizes", nargs="*", default=["100x1000", "10000x10"])
    parser.add_argument("--no-maps", action="store_true", help="Only build, from rows alone.")
    parser.add_argument("--compare", action="store_true", help="Of two runs, a little apart.")
    arguments = parser.parse_args()
    photos = sorted(arguments.photos.resolve().glob("*.jpg"))
    for size in arguments.sizes:
        images, prompts = map(int, size.split("x"))
        with tempfile.TemporaryDirectory() as scratch:
            kept, count = not arguments.no_maps, 1 + arguments.compare
            runs = list(made_up_runs(Path(scratch), photos, images, prompts, kept, count))
            report = Path(scratch, "report.html")
            printed = subprocess.check_output([sys.executable, "-c", BUILD, report, *runs])
            kilobytes, seconds = map(float, printed.split())
            line = f"{size}: built in {seconds:.0f} s of processor time"
            line += f" with {kilobytes / 1e3:.0f} MB; page {report.stat().st_size / 1e6:.1f} MB"
            if not arguments.no_maps:
                clock, busy = np.median([opening_seconds(report) for _ in range(OPENINGS)], 0)
                line += f"; opens in {clock:.2f} s ({busy:.2f} s of processor time)"
            print(line, flush=True)


if __name__ == "__main__":
    main()
