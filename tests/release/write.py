"""Writes this folder's expected values. It must run with the release, not with today's code:

    git worktree add /tmp/unghost-0.1.0 cd78baf
    python -m venv /tmp/unghost-0.1.0/.venv && . /tmp/unghost-0.1.0/.venv/bin/activate
    pip install "/tmp/unghost-0.1.0[test]"
    PYTHONPATH=$PWD/tests python -m release.write /tmp/unghost-0.1.0 [maps] [formats] [examples]

These are maps.npz, stored/ and examples.md, and by default it writes all three. If a test here
fails, the code has changed: do not write them again to make it pass.
"""

import contextlib
import filecmp
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
from markdown_it import MarkdownIt

import unghost
from release import formats, maps
from support import tiny_datasets, tiny_diffusion, tiny_models
from unghost.dictionary import default_vocabulary

COMMIT = "cd78baf"
METHODS = ("cam", "gradcam", "legrad", "chefercam", "attentioncam")
LAYERS = {"gradcam": 3, "legrad": 3, "chefercam": 2}
WORDS = ["dog", "sofa", "hot dog", "tree"]


def encoder_cases(model):
    for method in METHODS:
        plain = {"method": method, "tiles": 1}
        yield plain | {"scale": "raw", "osp": False}
        yield plain | {"scale": "minmax"}
        yield plain | {"scale": "calibrated", "tiles": 2, "osp": False}
        yield plain | {"scale": "raw", "size": [24, 40]}
        yield {"method": method, "preset": "paper", "size": 32}
        if method in LAYERS:
            yield plain | {"scale": "raw", "layers": LAYERS[method]}
    yield {"method": "cam", "tiles": 3, "size": [40, 24], "scale": "minmax"}
    osp = {"dictionary": WORDS, "max_atoms": 2}
    yield {"method": "legrad", "template": "{}", "osp": osp, "scale": "raw"}
    yield {"method": "legrad", "preset": "paper", "osp": False, "size": 32, "scale": "raw"}
    if model.startswith("transformers"):
        yield {"method": "legrad", "preset": "paper"}  # at 224 px, the grids are large


def daam_cases():
    osp = {"dictionary": WORDS, "beta": 0.8}
    yield {"method": "daam", "osp": False, "scale": "raw"}
    yield {"method": "daam", "osp": osp | {"max_atoms": 2}}
    yield {"method": "daam", "osp": osp, "preset": "paper", "size": 16}
    yield {"method": "daam", "osp": {"dictionary": WORDS}, "size": [16, 24], "scale": "raw"}


def seen_prompts(explainer):
    """For each photo a word that the random model half sees, so that calibrated maps are lit."""
    words = [word for word in default_vocabulary() if word not in WORDS]
    options = {"method": "densecam", "osp": False, "scale": "calibrated"}
    presence = maps.explain(explainer, words, options)["presence"]
    first, second = np.abs(presence - 0.8).argsort(1)
    return [words[first[0]], words[next(index for index in second if index != first[0])]]


def write_maps(_):
    arrays, index = {}, {}
    for model in (*tiny_models.BUILDERS, *tiny_diffusion.BUILDERS):
        with tempfile.TemporaryDirectory() as folder:
            if model in tiny_diffusion.BUILDERS:
                explainer = maps.pipeline_explainer(model, Path(folder))
                prompts, cases = ["cat", "fire truck"], daam_cases()
            else:
                explainer = unghost.Explainer.from_model(*tiny_models.BUILDERS[model](Path(folder)))
                prompts, cases = seen_prompts(explainer), encoder_cases(model)
            found = [(options, maps.explain(explainer, prompts, options)) for options in cases]
        # One array a model, since a zip entry costs more than a small grid.
        arrays[model] = np.concatenate([a.ravel() for _, each in found for a in each.values()])
        index[model] = {
            "prompts": prompts,
            "cases": [
                {"options": options, "shapes": {name: a.shape for name, a in each.items()}}
                for options, each in found
            ],
        }
    np.savez_compressed(maps.FILE, index=json.dumps(index).encode(), **arrays)


# Dies as a second shard is about to be renamed into place.
KILLED = """
import os, sys
from unghost.cli import main

def die(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("part-000001.parquet"):
        os.kill(os.getpid(), 9)

sys.addaudithook(die)
main(sys.argv[1:])
"""


class LanguageModel(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        sizes = {"visual_confusers": 15, "co_occurring_context": 15, "semantic_hierarchy": 10}
        words = iter(default_vocabulary())
        groups = {group: [next(words) for _ in range(size)] for group, size in sizes.items()}
        self.send_response(200)
        self.end_headers()
        reply = {"choices": [{"message": {"content": json.dumps(groups)}}]}
        self.wfile.write(json.dumps(reply).encode())


def command(name, line):
    words = [sys.executable, "-m", "unghost", *shlex.split(line)]
    printed = subprocess.check_output(words)
    if "--json" in words:
        Path(f"printed/{name}.json").write_bytes(printed)


def write_inputs():
    """These are committed, since a run knows them by hashes of their bytes."""
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3}
    model, processor = tiny_models.transformers_clip(**small)
    model.half().save_pretrained("clip")
    processor.save_pretrained("clip")
    coco = tiny_datasets.write_coco("coco", images=7)
    document = json.loads((coco / "instances.json").read_text())
    for category, name in zip(document["categories"], formats.CLASSES, strict=True):
        category["name"] = name
    # An enlarged map is level in the outer half of its edge cells, so rounding picks the peak
    # there. With no mask ending in that margin, the pointing game is the same on every CPU.
    for each in document["annotations"]:
        x, y, w, h = each["bbox"]
        left, top = x * (x >= 6), y * (y >= 5)
        right, bottom = 48 if x + w > 42 else x + w, 36 if y + h > 31 else y + h
        each["segmentation"] = [[left, top, right, top, right, bottom, left, bottom]]
        each["bbox"] = [left, top, right - left, bottom - top]
        each["area"] = (right - left) * (bottom - top)
    (coco / "instances.json").write_text(json.dumps(document))
    os.truncate(coco / "images/0006.png", 100)  # so that every command skips an image


def write_formats(_):
    work = Path(formats.WRITTEN_IN)
    work.mkdir()
    (work / "printed").mkdir()
    with contextlib.chdir(work):
        write_inputs()
        formats.add_inputs(work)
        os.environ["WNSEARCHDIR"] = str(work / "nouns")
        for name, line in formats.COMMANDS.items():
            command(name, line)
        for name in formats.RESUMED:
            words = shlex.split(formats.COMMANDS[name].replace("--out ", "--out killed-"))
            assert subprocess.run([sys.executable, "-c", KILLED, *words]).returncode == -9

        with HTTPServer(("127.0.0.1", 0), LanguageModel) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            url = f"http://127.0.0.1:{server.server_port}/v1"
            unghost.dictionary.from_llm(["mud"], url=url, model="mock").save("llm/words.json")
            server.shutdown()

        # The doctor's values describe the machine, so only those of one finding are kept.
        command("doctor", "doctor --json")
        report = json.loads(Path("printed/doctor.json").read_text())
        report["findings"] = [each for each in report["findings"] if each["name"] == "unghost"]
        Path("printed/doctor.json").write_text(json.dumps(report, indent=2))

    names = {name: formats.files(work / name) for name in formats.COMMANDS}
    shutil.rmtree(formats.STORED, ignore_errors=True)
    killed = [f"killed-{name}" for name in formats.RESUMED]
    for name in ("clip", "coco", "llm", "printed", *killed, *filter(names.get, names)):
        # Figures are large, and only an evaluation's are read again, by its report.
        figures = [] if name in ("coco", "evaluation") else ["*.png", "*.html"]
        ignore = shutil.ignore_patterns("*.sqlite", *figures)
        shutil.copytree(work / name, formats.STORED / name, ignore=ignore)
    (formats.STORED / "files.json").write_text(json.dumps(names, indent=1))
    shutil.rmtree(work)


def write_examples(checkout):
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    parts = []
    for page in pages:
        tokens = MarkdownIt("commonmark").parse(page.read_text("utf-8"))
        if blocks := [f"```{t.info}\n{t.content}```" for t in tokens if t.type == "fence"]:
            parts += [f"# {page.relative_to(checkout)}", *blocks]
    Path(__file__).with_name("examples.md").write_text("\n\n".join(parts) + "\n", "utf-8")


def check_release(checkout):
    head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    source, installed = checkout / "python/unghost", Path(unghost.__file__).parent
    names = [path.relative_to(source) for path in source.rglob("*.py")]
    if not head.startswith(COMMIT) or any(filecmp.cmpfiles(source, installed, names, False)[1:]):
        sys.exit(f"Check out {COMMIT} in {checkout}, and run this with that unghost installed.")


PARTS = {"maps": write_maps, "formats": write_formats, "examples": write_examples}

if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    check_release(checkout)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["UNGHOST_CACHE_DIR"] = cache
        for part in sys.argv[2:] or PARTS:
            PARTS[part](checkout)
