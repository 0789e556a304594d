"""What every command and `save` method does with its place, and how much it writes."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import unghost
from support.tiny_datasets import write_coco
from support.tiny_models import photo
from unghost import UnghostError, evaluation
from unghost._utils import lock
from unghost._utils.storage import Storage
from unghost.attribution import (
    array_files,
    comparison_figure,
    decomposition_figure,
    explanation_files,
    segmentation,
)
from unghost.attribution.presets import open_preset
from unghost.cli.concept_flags import ChatModelFlags
from unghost.cli.options import ModelFlags
from unghost.dictionary import Dictionary
from unghost.evaluation import plots
from unghost.report.page import write_report

PAIR = "-p cat -p bus"
# Each with the first file that it writes.
IN_A_FOLDER = {
    "evaluate coco --out": "evaluation.json",
    "tune coco --ablation --out": "evaluation.json",
    f"leakage {PAIR} --out": "leakage.json",
    "leakage --dataset coco --out": "study.json",
    "leakage --image a.png -p cat --out": "sources.json",
    "concepts discover coco/images --out": "concepts.json",
    "concepts evaluate coco --out": "evaluation.json",
}
ONE_FILE = (
    "tune coco --out",
    f"dictionary {PAIR} --out",
    "concepts distractors found --out",
    "concepts explain found a.png --figure",
)
PER_IMAGE = (
    "demo --out",
    *(f"{c} a.png {PAIR} --out" for c in ("explain", "segment", "compare", "decompose")),
)


@pytest.fixture
def run(run_cli, monkeypatch):
    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    write_coco("coco", images=3)
    photo().save("a.png")
    return lambda line: run_cli(*line.split())


@pytest.fixture
def at_work(monkeypatch):
    """Calls a function where any command would begin its work."""

    def patch(function):
        monkeypatch.setattr(ModelFlags, "load", function)
        monkeypatch.setattr(ChatModelFlags, "open", function)
        monkeypatch.setattr(unghost.dictionary, "from_classes", function)
        for name in ("discover", "compare"):
            monkeypatch.setattr(unghost.concepts, name, function)

    return patch


@pytest.fixture
def explainer(tiny, monkeypatch):
    explainer = tiny("transformers-siglip").explainer
    monkeypatch.setattr(ModelFlags, "load", lambda self: explainer)
    return explainer


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(explanation_files, "draw_png", lambda columns: b"figure")
    for module in (comparison_figure, decomposition_figure):
        monkeypatch.setattr(module, "draw_png", lambda result, dpi: b"figure")
    for name in ("metric_plot", "threshold_plot", "matrix_plot", "scatter_plot", "signed_maps"):
        monkeypatch.setattr(plots, name, lambda *_: b"plot")


# Root may write anywhere whatever the permissions say, but not here.
@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("line", [*IN_A_FOLDER, *ONE_FILE, *PER_IMAGE, f"run a.png {PAIR} --out"])
def test_a_read_only_place_fails_before_the_work(run, at_work, line):
    at_work(lambda *_, **__: pytest.fail("the work began"))
    done = run(f"{line} /proc" + "/a.json" * (line in ONE_FILE))
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert "Cannot write in /proc" in done.err


@pytest.mark.parametrize("line", [*ONE_FILE, *PER_IMAGE])
def test_a_url_makes_no_local_folder(run, at_work, line):
    at_work(lambda *_, **__: pytest.fail("the work began"))
    assert "not a URL" in run(f"{line} s3://bucket/out").err
    assert sorted(os.listdir()) == ["a.png", "coco"]


@pytest.mark.parametrize(
    ("line", "scheme"),
    [*((c, "") for c in (*IN_A_FOLDER, *ONE_FILE)), *((c, "memory://") for c in IN_A_FOLDER)],
)
def test_a_second_command_is_refused_and_a_failed_one_leaves_nothing(
    run, at_work, tmp_path, line, scheme
):
    out, refusals = f"{scheme}{tmp_path}/new/out", []

    def work(*_, **__):
        at_work(lambda *_, **__: pytest.fail("both are at work"))
        refusals.append(run(f"{line} {out}"))
        raise UnghostError("The model failed.")

    at_work(work)
    assert "The model failed" in run(f"{line} {out}").err
    assert [(each.status, "Another process" in each.err) for each in refusals] == [(2, True)]
    assert (Storage(out).names(), sorted(os.listdir())) == ([], ["a.png", "coco"])


@pytest.mark.parametrize("line", [*IN_A_FOLDER, *ONE_FILE])
def test_a_users_file_stops_a_command_before_the_work(run, at_work, line):
    at_work(lambda *_, **__: pytest.fail("the work began"))
    Storage("out").write(name := IN_A_FOLDER.get(line, "mine"), b"mine")
    assert f"{name} already exists" in run(f"{line} out" + "/mine" * (line in ONE_FILE)).err
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


@pytest.mark.usefixtures("no_figures")
def test_a_preset_that_appears_during_tuning_costs_neither(run, at_work, explainer):
    at_work(lambda _: Path("p.json").write_text("mine") and explainer)
    done = run("tune coco --atom-counts 2 --cosine-limits 0.9 --tiles 1 --out p.json")
    assert (done.status, Path("p.json").read_text()) == (2, "mine")
    (kept,) = Path().glob("*/p.json")
    assert str(kept.parent) in done.err
    assert open_preset(kept).settings.osp.max_atoms == 2


@pytest.mark.usefixtures("no_figures", "run")
@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_results_replace_only_their_unchanged_selves(explainer, tmp_path, scheme):
    place, quick = Storage(f"{scheme}{tmp_path}/out"), {"tiles": 1, "scale": "minmax"}
    evaluation.evaluate(explainer, "coco", protocols="absent", **quick).save(place.location)
    report = None if scheme else write_report(place.location, top=1)
    results = {
        "table.md": evaluation.evaluate(explainer, "coco", protocols="other-object", **quick),
        "leakage.png": evaluation.leakage(explainer, ["cat", "bus"]),
        "study.csv": evaluation.leakage_study(explainer, "coco", **quick),
        "sources.json": evaluation.ghost_sources(explainer, "a.png", "cat"),
    }
    for name, result in results.items():
        for _ in range(2):
            result.save(place.location)
        place.write(name, edited := place.read(name) + b" ")
        with pytest.raises(UnghostError, match=f"{name} already exists"):
            result.save(place.location)
        assert place.read(name) == edited
    assert [n for n in place.names() if n.startswith("metrics")] == ["metrics-other-object.png"]
    assert report is None or not report.exists()


def test_a_dictionary_or_preset_replaces_only_its_unedited_like(run):
    words, preset, path = Dictionary({"cat": ["dog"]}), open_preset("default"), Path("a.json")
    for saved, other in ((words, preset), (preset, words)):
        for _ in range(2):
            saved.save(path)
        with pytest.raises(UnghostError, match="did not write"):
            other.save(path)
        edited = path.read_text().replace("dog", "fox").replace("densecam", "legrad")
        for text in (edited, '{"cat": ["fox"]}', ""):
            path.write_text(text)
            with pytest.raises(UnghostError, match="did not write"):
                saved.save(path)
            assert run(f"dictionary {PAIR} --out a.json").status == 2
            assert path.read_text() == text
        path.write_text(edited)  # which still opens
        if saved is words:
            assert unghost.dictionary.load(path)["cat"] == ("fox",)
        else:
            assert open_preset(path).settings.method == "legrad"
        path.unlink()


@pytest.mark.usefixtures("explainer")
@pytest.mark.parametrize("size", [(1100, 1), (1, 1100)])
def test_a_thin_image(run, size):
    photo().resize(size).save("thin.png")
    for command in ("explain", "segment", "compare", "run"):
        assert run(f"{command} thin.png {PAIR} --out {command}").status == 0
    assert np.load("explain/thin.npz")["maps"].shape == (2, *size[::-1])
    assert np.load("compare/thin.npz")["map"].shape == size[::-1]
    assert Image.open("segment/thin.labels.png").size == size
    assert run("report run").status == 0
    assert "could not be read" not in Path("run/_report.html").read_text("utf-8")


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("flag", "small", "stored"),
    [
        ("", True, True),
        ("", False, False),
        ("--full-maps", False, True),
        ("--no-full-maps", True, False),
    ],
)
def test_maps_are_stored_at_full_size_or_not_at_all(
    run, explainer, monkeypatch, flag, small, stored
):
    monkeypatch.setattr(array_files, "SMALL_MAP_VALUES", 2 * 48 * 36 if small else 48 * 36 - 1)
    expected = explainer.explain("a.png", ["cat", "bus"], scale="raw")
    (summary,) = json.loads(run(f"explain a.png {PAIR} --scale raw --json {flag}").out)
    arrays = np.load(summary["files"]["arrays"])
    assert (summary["full_maps"], "maps" in arrays, "masks" in arrays) == (stored,) * 3
    for name in ("grids", "maps", "masks") if stored else ("grids",):
        np.testing.assert_array_equal(arrays[name], getattr(expected, name).numpy(), strict=True)
    (summary,) = json.loads(run(f"compare a.png {PAIR} --json {flag}").out)
    assert (summary["full_maps"], "map" in np.load(summary["files"]["arrays"])) == (stored,) * 2


@pytest.mark.usefixtures("explainer", "no_figures")
def test_a_large_photo_with_many_prompts_writes_little(run):
    Image.new("1", (4000, 3000)).save("big.png")
    Path("many.txt").write_text("\n".join(f"thing {i}" for i in range(200)))
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(getattr(result, "nbytes", 0))
            return result

    with Sizes():
        assert run("explain big.png --prompts-file many.txt --tiles 1 --out out").status == 0
    assert 0 < max(sizes) < 4 * 4000 * 3000  # less than one map at the photo's size
    assert Path("out/big.npz").stat().st_size < 200_000


def test_only_the_overlay_of_a_large_segmentation_is_shrunk(explainer, tmp_path, monkeypatch):
    monkeypatch.setattr(segmentation, "SAVED_SIDE", 24)
    files = explainer.segment(photo(), ["cat", "bus"]).save(tmp_path, overlays=False)["files"]
    assert [Image.open(files[kind]).size for kind in ("labels", "overlay")] == [(48, 36), (24, 18)]


@pytest.mark.filterwarnings("default::unghost.UnghostWarning")
@pytest.mark.usefixtures("explainer")
def test_a_run_names_each_image_that_would_be_blank(run):
    Path("odd").mkdir()
    for name in ("first", "second"):
        tifffile.imwrite(f"odd/{name}.tif", np.asarray(photo()).astype(np.uint16))
    logo = np.full((8, 8, 4), 255, np.uint8)
    logo[4:, :, 3] = 0
    Image.fromarray(logo).save("odd/logo.png")
    warned = [line for line in run(f"run odd {PAIR}").err.splitlines() if "warning" in line]
    assert sorted(line.split("'")[1] for line in warned) == ["first.tif", "logo.png", "second.tif"]
