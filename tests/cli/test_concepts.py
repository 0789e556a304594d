import csv
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import fsspec
import numpy as np
import pytest
from PIL import Image

import unghost
from support import pickling_pool
from support.scripted_lvlm import (
    NAMES,
    PAIRS,
    SOURCES,
    ScriptedLVLM,
    scene,
    write_classes,
    write_scenes,
    write_sources,
)
from support.tiny_lvlms import BUILDERS
from support.tiny_scorers import save_tiny_bert
from unghost._utils.storage import Storage
from unghost.concepts import discovery, metrics
from unghost.models.lvlm import load_lvlm, loading

DISCOVER = ("discover", "images", "--model", "scripted", "--out", "out")
HOSTILE = ("=cmd|x", "../../<script>b", r"$\nope{$ *c*")
any_cluster = pickling_pool.any_cluster


@pytest.fixture
def run(run_cli, monkeypatch):
    def load(name, **_):
        return ScriptedLVLM(name, names=HOSTILE if name == "hostile" else NAMES)

    monkeypatch.setattr(loading, "load_lvlm", load)
    write_scenes("images")
    return lambda *arguments: run_cli("concepts", *arguments)


@pytest.fixture(scope="module")
def judges(model_folder, tmp_path_factory):
    bert = save_tiny_bert(tmp_path_factory.mktemp("bert"))
    return "--clip-model", model_folder, "--bert-model", bert


def files(folder="."):
    return {path.as_posix(): path.read_bytes() for path in Path(folder).rglob("*.*")}


def test_discover_explain_and_distractors(run):
    Path("names.csv").write_bytes(b"\xef\xbb\xbfdog\r\n\r\nzebra\r\n")
    done = run(*DISCOVER, "-c", "cat", "--concepts-file", "names.csv")
    rows = [line.split()[:5] for line in done.out.splitlines()[1:]]
    assert rows[:2] == [["cat", "9", "33", "cat,", "kitten,"], ["dog", "9", "33", "dog,", "puppy,"]]
    assert "none of 42 crops" in done.out.splitlines()[3]
    written = {"atlas.html", "concepts.json", "concepts.safetensors", "work-v1.sqlite"}
    assert {path.name for path in Path("out").iterdir()} == written

    content = json.loads(run("explain", "out", "images/3.png", "--json").out)
    assert content["ranking"][0]["name"] == content["tokens"][0]["ranking"][0]["name"] == "dog"
    lines = run("explain", "out", "--text", "What is a cat?").out.splitlines()
    assert (lines[0], lines[3].split()[0]) == ("cat.", "cat")

    lines = run("explain", "out", "images/3.png", "--answer", "a cat").out.splitlines()
    assert (lines[2], lines[5].split(maxsplit=1)) == (
        "No concept fits.",
        ["cat", "no concept fits"],
    )

    assert run("distractors", "out").status == 0
    assert unghost.dictionary.load("distractors.json")["cat"] == ("dog",)


@pytest.mark.parametrize("kind", SOURCES)
def test_discover_and_explain_take_every_source(run, kind):
    write_sources()
    paths, root, first = SOURCES[kind]
    source = [*paths, *(["--images", root] if root else [])]
    done = run(
        "discover",
        *source,
        "--model",
        "scripted",
        "--out",
        "out",
        "-c",
        "cat",
        "-c",
        "dog",
        "-c",
        "bus",
    )
    counts = [line.split()[:3] for line in done.out.splitlines()[1:]]
    assert counts == [["cat", "9", "33"], ["dog", "9", "33"], ["bus", "6", "36"]]
    listed = json.loads(run("explain", "out", *source, "--json").out)
    assert [each["ranking"][0]["name"] for each in listed] == [subject for subject, _ in PAIRS]
    assert listed[0]["image"] == first
    rows = run("explain", "out", *source).out.splitlines()[1:]
    assert (len(rows), rows[0].split()[0]) == (len(PAIRS), first)


def test_evaluate_takes_a_manifest_and_trains_on_a_glob(run, judges):
    write_classes("classes", each=1)
    Path("labels.csv").write_text("image,label\ncat/0.png,cat\ndog/0.png,dog\nbus/0.png,cat")
    flags = ("--model", "scripted", "--pipeline", "cgdl", "--decomposer", "semi-nmf", "--json")
    done = run(
        "evaluate", "labels.csv", "--images", "classes", "--train", "images/*.png", *flags, *judges
    )
    (result,) = json.loads(done.out)["results"]
    assert (result["concepts"], result["top1"]["image"]["images"]) == (2, 3)


def test_no_contrast_keeps_the_papers_bases(run):
    content = json.loads(run(*DISCOVER, "-c", "cat", "--no-contrast", "--json").out)
    (cat,) = content["concepts"]
    assert (content["settings"]["contrast"], cat["positives"], cat["negatives"]) == (False, 6, 30)


def test_discover_prints_only_json(run):
    content = json.loads(run(*DISCOVER, "--json", "--pipeline", "cox-lmm", "--atoms", 3).out)
    assert sorted(concept["name"] for concept in content["concepts"]) == sorted(NAMES)


def test_a_url_holds_the_dictionary_and_the_work_stays_here(run, tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/found"
    discover = ("discover", "images", "--model", "scripted", "--out", url, "--json")
    assert "has no concepts.json" in run("distractors", url).err
    content = json.loads(run(*discover).out)
    assert unghost.concepts.load(f"{url}/concepts.json").to_dict() == content
    assert run("explain", url, "--text", "What is a cat?").out.startswith("cat.")
    assert [path.name for path in Path().iterdir()] == ["images"]
    assert f"{url}/concepts.json already exists" in run(*discover).err
    with pytest.raises(unghost.UnghostError, match=f"{url} already has"):
        unghost.concepts.load(url).save(url)

    memory = fsspec.filesystem("memory")
    written = {"atlas.html", "concepts.json", "concepts.safetensors"}
    assert {Path(name).name for name in memory.find(url)} == written
    memory.rm(url, recursive=True)
    monkeypatch.setattr(loading, "load_lvlm", lambda name, **_: ScriptedLVLM(name, dies_at=1))
    assert json.loads(run(*discover).out) == content


def test_discover_on_ray(run, any_cluster, monkeypatch):
    monkeypatch.setattr(loading, "load_lvlm", load_lvlm)
    BUILDERS["smolvlm"](Path("model"))
    flags = ("discover", "images", "--model", "model", "-c", "cat", "--crops-per-image", 1)
    # Random weights find no concept, but leave their residuals in the work file.
    alone = run(*flags, "--batch-size", 2, "--out", "alone")
    spread = run(*flags, "--batch-size", 2, "--out", "ray", "--ray", any_cluster.address)
    assert (spread.status, spread.out) == (alone.status, alone.out)
    residuals = []
    for name in ("alone", "ray"):
        with closing(sqlite3.connect(f"{name}/work-v1.sqlite")) as work:
            rows = work.execute("SELECT data FROM results WHERE length(data) ORDER BY key")
            residuals.append(np.array([np.frombuffer(data, "<f4") for (data,) in rows]))
    assert len(residuals[0]) == 12 + 13  # verdicts, and subjects with the grey picture's
    np.testing.assert_allclose(*residuals, atol=1e-5)


@pytest.mark.parametrize("out", ["out", "memory://compared"])
def test_evaluate_compares_and_keeps_the_dictionaries(run, judges, out):
    write_classes("classes")
    flags = ("--model", "scripted", "--decomposer", "semi-nmf", "--out", out, "--json")
    content, place = json.loads(run("evaluate", "classes", *flags, *judges).out), Storage(out)
    assert content == json.loads(place.read("evaluation.json"))
    assert [each["top1"]["image"]["mean"] for each in content["results"]] == [1, 1]
    kept = place.names("dictionaries")
    assert kept == ["cgdl_semi-nmf_yes-no", "cox-lmm_semi-nmf"]
    assert all(place.exists(f"dictionaries/{name}/concepts.json") for name in kept)


def test_hostile_names_stay_text(run, judges):
    names = [part for name in (*HOSTILE, "<b>|\x1b[2J") for part in ("-c", name)]
    done = run("discover", "images", "--model", "hostile", "--out", "out", *names)
    assert (done.status, "\x1b" in done.out + done.err) == (0, False)
    assert "<script>b" not in Path("out/atlas.html").read_text()
    assert run("explain", "out", "images/4.png", "--figure", "out/figure.png").status == 0
    assert Image.open("out/figure.png").format == "PNG"

    Path("classes", HOSTILE[0]).mkdir(parents=True)
    scene(50, "cat").save(Path("classes", HOSTILE[0], "0.png"))
    assert run("evaluate", "classes", "--dictionary", "out", "--out", "out", *judges).status == 0
    rows = list(csv.DictReader(Path("out/rows.csv").read_text().splitlines()))
    assert {(r["label"], r["concept"]) for r in rows if r["mode"] == "image"} == {("'=cmd|x",) * 2}
    assert r"\<b\>\|" in Path("out/table.md").read_text()
    assert {path.name for path in Path().iterdir()} == {"images", "classes", "out"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (DISCOVER, "concepts.json already exists"),
        (("discover", "images", "--out", "mine"), "atlas.html already exists"),
        (("discover", "nowhere"), "nowhere"),
        (("discover", "images", "--crops", "gird"), "gird"),
        (("discover", "images", "--batch-size", 0), "batch_size"),
        (("discover", "images", "--workers", 2), "add --ray"),
        (("discover", "images", "--work", "memory://work"), "cannot be at a URL"),
        (("explain", "images", "images/0.png"), "has no concepts.json"),
        (("explain", "out"), "nothing to explain"),
        (("explain", "out", "mine/table.md"), "table.md"),
        (("explain", "out", "images/0.png", "--model", "other"), "scripted, and other"),
        (("explain", "out", "images/0.png", "--figure", "images/1.png"), "already exists"),
        (("explain", "out", "images", "--figure", "new.png"), "draws one image"),
        (("explain", "out", "--text", "a", "--images", "images"), "There are no images"),
        (("evaluate", "classes", "--out", "mine"), "table.md already exists"),
        (("evaluate", "classes", "--dictionary", "out", "-c", "cat"), "discovers nothing"),
        (("distractors", "out", "--out", "mine/table.md"), "already exists"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_no_file(run, arguments, cause):
    run(*DISCOVER)
    write_classes("classes", each=1)
    Path("mine").mkdir()
    for name in ("atlas.html", "table.md"):
        Path("mine", name).write_text("mine")
    before = files()
    done = run(*arguments)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
    assert files() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("discover", "images", "--crops", "sam", "--dtype", "half"), "half"),
        (("explain", "out", "nowhere.png"), "nowhere.png"),
        (("explain", "out", "--text", "a", "--max-tokens", 0), "max_tokens"),
        (("evaluate", "classes", "--dictionary", "out", "--limit", 0), "limit"),
        (("evaluate", "classes", "--dictionary", "out", "--dtype", "half"), "half"),
        (("evaluate", "classes", "--batch-size", 0), "batch_size"),
        (("evaluate", "classes", "--dtype", "half"), "half"),
        (("evaluate", "classes", "--work", "memory://work"), "cannot be at a URL"),
    ],
)
def test_mistakes_are_named_before_any_model_loads(run, arguments, cause, monkeypatch):
    run(*DISCOVER)
    write_classes("classes")
    monkeypatch.delattr(loading, "load_lvlm")
    monkeypatch.delattr(metrics, "load_encoder")
    monkeypatch.delattr(discovery, "load_segmenter")
    done = run(*arguments, "--model", "scripted")
    assert (done.status, cause in done.err) == (2, True)


def test_help_does_not_import_torch():
    script = (
        "import sys; from unghost.cli import main; "
        "commands = 'discover', 'explain', 'evaluate', 'distractors'; "
        "status = sum(main(['concepts', command, '--help']) for command in commands); "
        "sys.exit(status or 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"--concepts-file" in done.stdout
