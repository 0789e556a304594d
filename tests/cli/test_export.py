import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import unghost
from support.tiny_models import photo
from unghost.attribution import comparison_figure, competition, explanation_files
from unghost.cli.options import ModelFlags
from unghost.runs import measures

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools"),
    pytest.mark.filterwarnings("ignore::unghost.UnghostWarning"),
]
IDS, CATEGORIES = {"a.png": 31, "b.png": 7, "side.png": 12}, {"cat": 17, "bus": 6}
PAIR = ["-p", "cat", "-p", "bus"]


@pytest.fixture(autouse=True)
def explainer(tiny, run_cli, monkeypatch):
    """Beside a COCO file, one of whose photos was labelled on its side."""

    def centred(maps, within):  # so that a random model gives every label
        return (maps.raw - maps.raw.mean((2, 3), keepdim=True))[:, : -1 if within else None]

    explainer = tiny("transformers-siglip").explainer
    monkeypatch.setattr(ModelFlags, "load", lambda self: explainer)
    monkeypatch.setattr(competition, "leads", centred)
    monkeypatch.setattr(measures, "leads", centred)
    monkeypatch.setattr(explanation_files, "draw_png", lambda columns: b"")
    monkeypatch.setattr(comparison_figure, "draw_png", lambda result, dpi: b"")
    Path("images").mkdir()
    for seed, name in enumerate(IDS):
        exif = Image.Exif()
        exif[0x0112] = 6 if name == "side.png" else 1
        photo(seed).save(f"images/{name}", exif=exif)
    document = {
        "info": {},
        "images": [{"id": id, "file_name": n, "width": 48, "height": 36} for n, id in IDS.items()],
        "categories": [{"id": id, "name": name} for name, id in CATEGORIES.items()],
        "annotations": [],
    }
    Path("instances.json").write_text(json.dumps(document))
    return explainer


def exported(folder, name, prompt):
    """The mask that pycocotools reads, on the upright photo."""
    results = COCO("instances.json").loadRes(f"{folder}/coco.results.json")
    own = results.loadAnns(results.getAnnIds(IDS[name], CATEGORIES[prompt]))
    mask = sum(map(results.annToMask, own), np.zeros((36, 48)))
    return np.rot90(mask, -1) if name == "side.png" else mask


def library(explainer, command, name):
    options = {"scale": "minmax"} if command == "explain" else {}
    return getattr(explainer, command)(f"images/{name}", list(CATEGORIES), **options)


@pytest.mark.parametrize("command", [["explain", "--scale", "minmax"], ["segment"]])
def test_a_coco_source_gives_its_ids_to_pictures_and_results(run_cli, explainer, command):
    flags = ["--coco", "--masks", "--overlays", "--out", "out", "--json"]
    done = run_cli(*command, "instances.json", *PAIR, *flags)
    assert (done.status, "coco.results.json" in done.err) == (0, True)
    for name, summary in zip(IDS, json.loads(done.out), strict=True):
        expected, files = library(explainer, command[0], name), summary["files"]
        assert Image.open(files.get("overlay") or files["overlay-2"]).size == expected.image.size
        for i, prompt in enumerate(CATEGORIES):
            mask = np.asarray(Image.open(files[f"mask-{i + 1}"])) == 255
            assert np.array_equal(exported("out", name, prompt), mask)
            assert (mask == expected.masks[i].numpy()).mean() > 0.995 > mask.mean() > 0


@pytest.mark.parametrize("command", ["explain", "segment"])
def test_a_stranger_is_named_and_the_rest_is_exported(run_cli, command):
    photo().save("new.png")
    photo().save("a.png")
    images = ["new.png", "images/a.png", "a.png", "images/b.png"]
    flags = ["--annotations", "instances.json", "--category", "kitten=cat", "--out", "out"]
    done = run_cli(command, *images, "-p", "kitten", *flags)
    assert (done.status, "is not among the images" in done.err, "are both" in done.err) == (2, 1, 1)
    dataset = COCO("out/coco.json")
    assert (dataset.getImgIds(), dataset.getCatIds()) == ([31, 7], [17])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--annotations", "instances.json"], "'dog' is no category"),
        (["--annotations", "nowhere.json"], "no file"),
        (["--annotations", "images/a.png"], "a.png"),
        (["--category", "dog"], "sofa=couch"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_loads(run_cli, monkeypatch, flags, message):
    monkeypatch.setattr(ModelFlags, "load", lambda self: pytest.fail("the model was loaded"))
    done = run_cli("explain", "images", "-p", "dog", *flags)
    (line,) = done.err.splitlines()
    assert (done.status, message in line, Path("unghost-out").exists()) == (2, True, False)


def test_compare_writes_its_overlay_when_asked(run_cli, explainer):
    plain, asked = (
        json.loads(run_cli("compare", "images/a.png", *PAIR, "--json", *flags).out)[0]["files"]
        for flags in ([], ["--overlay"])
    )
    assert set(asked) - set(plain) == {"overlay"}
    expected = explainer.compare("images/a.png", "cat", "bus").overlay()
    assert np.array_equal(Image.open(asked["overlay"]), expected)


@pytest.mark.parametrize("scale", ["minmax", "raw"])
def test_a_run_exports_the_masks_of_explain(run_cli, explainer, scale):
    unghost.run(explainer, "images", list(CATEGORIES), out="run", scale=scale, shard_size=2)
    Path("images").rename("moved")
    assert "No image could be exported" in run_cli("export", "run").err
    flags = ["--annotations", "instances.json", "--images", "moved", "--boxes", "--out", "out"]
    assert run_cli("export", "run", *flags).status == 0
    Path("moved").rename("images")
    for name in IDS:
        expected = library(explainer, "explain", name)
        for mask, prompt in zip(expected.masks.numpy(), CATEGORIES, strict=True):
            assert (exported("out", name, prompt) == mask).mean() > 0.995 > mask.mean() > 0
        stored = json.loads(Path("out", name).with_suffix(".json").read_text())["prompts"]
        assert [p["presence"] for p in stored] == pytest.approx(expected.presence.tolist(), 1e-3)
        assert [p["rival"] for p in stored] == expected.rivals
    assert Image.open("out/side.2-bus.overlay.png").size == (36, 48)


@pytest.mark.parametrize("within", [None, "toy"])
def test_a_runs_label_maps_export_cell_for_cell(run_cli, explainer, within):
    options = {"segment": True, "within": within, "keep_maps": 0, "scale": "minmax", "tiles": 1}
    run = unghost.run(explainer, "images", list(CATEGORIES), out="run", **options)
    assert "--segment for its label maps" in run_cli("export", "run").err
    run.export("out", annotations="instances.json", segment=True)
    run.export("bus", annotations="instances.json", segment=True, prompts="bus")
    for name in IDS:
        labels = run.label_map(name).labels
        for i, prompt in enumerate(CATEGORIES):
            mask = exported("out", name, prompt)
            sides = zip(mask.shape, labels.shape, strict=True)
            centres = np.ix_(*(np.int64((np.arange(n) + 0.5) * side / n) for side, n in sides))
            assert np.array_equal(mask[centres], labels == i)
        assert np.array_equal(exported("bus", name, "bus"), mask)
        assert not exported("bus", name, "cat").any()


def test_what_a_run_cannot_give_is_said(run_cli, explainer):
    unghost.run(explainer, "images", list(CATEGORIES), out="run", scale="minmax", keep_maps=1)
    for flags, message in [
        ([], "3 masks are not stored"),
        (["--segment"], "no label maps"),
        (["-p", "dog"], "no prompt 'dog'"),
    ]:
        done = run_cli("export", "run", *flags)
        assert (done.status, message in done.err, Path("unghost-export").exists()) == (2, 1, 0)
    photo(9).save("images/b.png")
    done = run_cli("export", "run", "--kept-only", "--json")
    summary = json.loads(done.out)
    assert (done.status, summary["images"], summary["failed"][0]["item"]) == (2, 2, "b.png")
    assert "has changed since the run" in done.err


def test_a_labelled_run_says_when_the_ids_are_not_its_files(explainer):
    run = unghost.run(explainer, "instances.json", "cat", out="run", scale="minmax")
    with pytest.warns(unghost.UnghostWarning, match="numbered from 1"):
        assert COCO(run.export("out")["files"]["json"]).getImgIds() == [1, 2, 3]
