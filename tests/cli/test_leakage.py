import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import unghost
from support.tiny_datasets import write_coco
from unghost import Explainer, evaluation
from unghost._utils.storage import Storage
from unghost.evaluation import sources

IMAGE = "data/images/0000.png"
TEXT, SOURCES, STUDY = ["-p", "a", "-p", "b"], ["--image", IMAGE, "-p", "a"], ["--dataset", "data"]
# Matplotlib fails on the third if it is read as mathematics.
NAMES = ["=cmd", "<script>", "$\\bad{$", "猫\x1b[2J"]


@pytest.fixture
def leakage(run_cli, model_folder):
    write_coco("data", images=3)
    return lambda *flags: run_cli("leakage", "--model", model_folder, *flags)


@pytest.fixture
def explainer(model_folder):
    """Loaded as the command loads it, so that both read the same cached embeddings."""
    return Explainer.from_pretrained(model_folder)


def written(name):
    return json.loads(Path("unghost-leakage", name).read_text("utf-8"))


def test_labels_alone(leakage, explainer):
    done = leakage(*(part for name in NAMES for part in ("-p", name)), "-d", "road")
    expected = evaluation.leakage(explainer, NAMES, osp=unghost.OSP(["road"])).to_dict()
    assert written("leakage.json") == expected
    assert Image.open("unghost-leakage/leakage.png").width > 600
    lines = done.out.splitlines()
    assert (len(lines), lines[-1].endswith("read as “猫[2J”")) == (1 + 6 + 1, True)
    closest = expected["pairs"][0]
    assert lines[1].split()[-3:] == [f"{v:.2f}" for v in (closest["cosine"], *closest["after_osp"])]
    assert "\x1b" not in done.out + done.err


def test_one_image(leakage, explainer, monkeypatch):
    monkeypatch.setattr(sources, "default_vocabulary", tuple)
    monkeypatch.setattr(sources, "SEEN", 0)
    flags = ["-p", NAMES[2], "-d", "$\\worse{$ road", "-d", "tree", "--method", "cam"]
    done = leakage("--image", IMAGE, *flags)
    osp = unghost.OSP(["$\\worse{$ road", "tree"])
    expected = evaluation.ghost_sources(explainer, IMAGE, NAMES[2], method="cam", osp=osp)
    assert written("sources.json") == expected.to_dict()
    arrays = np.load("unghost-leakage/sources.npz", allow_pickle=False)
    for name in ("total", "sources", "remainder", "common"):
        np.testing.assert_allclose(arrays[name], getattr(expected, name), atol=1e-6)
    assert Image.open("unghost-leakage/sources.png").width > 600
    assert "$\\worse{$ road" in done.out


def test_a_dataset(leakage, explainer):
    document = json.loads(Path("data/instances.json").read_text())
    document["categories"][0]["name"] = "=cmd"
    Path("data/instances.json").write_text(json.dumps(document))
    Path("data/images/0002.png").unlink()
    done = leakage(*STUDY, "--method", "cam", "--method", "legrad", "--negatives", 2)
    expected = evaluation.leakage_study(explainer, "data", methods=["cam", "legrad"], negatives=2)
    assert written("study.json")["correlations"] == expected.to_dict()["correlations"]
    rows = list(csv.DictReader(Path("unghost-leakage/study.csv").read_text("utf-8").splitlines()))
    assert [float(row["ghost"]) for row in rows] == [row["ghost"] for row in expected.rows]
    assert {row["positive"] for row in rows} == {"'=cmd", "dog", "bus"}
    assert Image.open("unghost-leakage/study.png").width > 600
    assert "1 unreadable" in done.out
    assert "0002.png" in done.out


def test_json_is_all_that_is_printed(leakage):
    assert json.loads(leakage(*TEXT, "--json").out) == written("leakage.json")


@pytest.mark.parametrize(
    ("flags", "earlier"),
    [
        (TEXT, "leakage.json"),
        (TEXT, "leakage.png"),
        (SOURCES, "sources.json"),
        (SOURCES, "sources.npz"),
        (STUDY, "study.json"),
        (STUDY, "study.csv"),
    ],
)
def test_nothing_is_overwritten(leakage, flags, earlier):
    Path(earlier).write_text("mine")
    done = leakage(*flags, "--out", ".")
    assert (done.status, Path(earlier).read_text()) == (2, "mine")
    assert "already exists" in done.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no prompts"),
        (["-p", "cat", "-p", "cat"], "not 1"),
        ([*TEXT, "--size", 64], "does not depend on size"),
        ([*TEXT, "--limit", 3], "need --dataset"),
        ([*TEXT, "--method", "cam", "--method", "legrad"], "need --dataset"),
        ([*SOURCES, "-p", "b"], "give -p once"),
        ([*SOURCES, "--scale", "minmax"], "always raw"),
        (["--image", "nowhere.png", "-p", "cat"], "nowhere.png"),
        ([*STUDY, "-p", "cat"], "its own images and labels"),
        (["--dataset", "nowhere"], "nowhere"),
        ([*STUDY, "--negatives", 0], "negatives"),
        ([*STUDY, "--method", "cam", "--method", "legard"], "legrad"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_loads(leakage, flags, message):
    done = leakage(*flags, "--model", "./absent")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert done.err.startswith("error: ")
    assert message in done.err


def test_a_url_is_not_taken_for_a_folder(leakage, tmp_path):
    url = f"memory://{tmp_path.name}"
    printed = json.loads(leakage(*TEXT, "--out", url, "--json").out)
    assert json.loads(Storage(url).read("leakage.json")) == printed
    assert [path.name for path in Path().iterdir()] == ["data"]
