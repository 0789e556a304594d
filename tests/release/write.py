"""Writes this folder's expected values. It must run with the release, not with today's code:

    git worktree add /tmp/unghost-0.1.0 cd78baf
    python -m venv /tmp/unghost-0.1.0/.venv && . /tmp/unghost-0.1.0/.venv/bin/activate
    pip install "/tmp/unghost-0.1.0[test]"
    PYTHONPATH=tests python -m release.write /tmp/unghost-0.1.0 [PART...]

The parts are listed at the end. By default it writes them all.
"""

import filecmp
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import unghost
from release import maps
from support import tiny_diffusion, tiny_models
from unghost.dictionary import default_vocabulary

COMMIT = "cd78baf"
METHODS = ("densecam", "cam", "gradcam", "legrad", "chefercam", "attentioncam")
LAYERS = {"densecam": 2, "gradcam": 3, "legrad": 3, "chefercam": 2}
WORDS = ["dog", "sofa", "hot dog", "tree"]


def encoder_cases(model):
    yield {"method": "densecam"}  # the defaults
    for method in METHODS:
        plain = {"method": method, "tiles": 1}
        yield plain | {"scale": "raw", "osp": False}
        yield plain | {"scale": "minmax"}
        yield plain | {"scale": "calibrated", "tiles": 2, "osp": False}
        yield plain | {"scale": "raw", "size": [24, 40]}
        if method != "densecam":
            yield {"method": method, "preset": "paper", "size": 32}
        # DenseCAM reads only CLIP's last block.
        if method in LAYERS and (method != "densecam" or "siglip" in model):
            yield plain | {"scale": "raw", "layers": LAYERS[method]}
    yield {"method": "densecam", "tiles": 3, "size": [40, 24], "scale": "minmax"}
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
    presence = maps.explain(explainer, words, {"method": "densecam", "osp": False})["presence"]
    return [words[index] for index in np.abs(presence - 0.8).argmin(1)]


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


def check_release(checkout):
    head = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    source, installed = checkout / "python/unghost", Path(unghost.__file__).parent
    names = [path.relative_to(source) for path in source.rglob("*.py")]
    if not head.startswith(COMMIT) or any(filecmp.cmpfiles(source, installed, names, False)[1:]):
        sys.exit(f"Check out {COMMIT} in {checkout}, and run this with that unghost installed.")


PARTS = {"maps": write_maps}

if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    check_release(checkout)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["UNGHOST_CACHE_DIR"] = cache
        for part in sys.argv[2:] or PARTS:
            PARTS[part](checkout)
