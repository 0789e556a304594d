import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.tiny_models import photo
from unghost import OSP
from unghost.attribution import comparison_figure, competition
from unghost.cli.options import ModelFlags

PAIR = ["-p", "cat", "-p", "bus"]


@pytest.fixture
def explainer(tiny, run_cli, monkeypatch):
    """The model that the commands load, beside three photos of different shapes."""
    explainer = tiny("transformers-siglip").explainer
    monkeypatch.setattr(ModelFlags, "load", lambda self: explainer)
    for seed, name in enumerate("abc"):
        photo(seed, 40 + 9 * seed).save(f"{name}.png")
    return explainer


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(comparison_figure, "draw_png", lambda result, dpi: b"")


def test_segment_stores_what_the_library_gives(run_cli, explainer, encoded, monkeypatch):
    def centred(maps, within):  # so that a random model gives every label
        return (maps.raw - maps.raw.mean((2, 3), keepdim=True))[:, : -1 if within else None]

    monkeypatch.setattr(competition, "leads", centred)
    Path("bad.png").write_text("no image")
    flags = ["--within", "toy", "--tiles", 1, "-d", "sofa", "--batch-size", 2, "--json"]
    done = run_cli("segment", "a.png", "bad.png", "b.png", "c.png", *PAIR, *flags)
    assert (done.status, "bad.png" in done.err, encoded) == (2, True, [2, 1])
    for name, summary in zip("abc", json.loads(done.out), strict=True):
        assert json.loads(Path(f"unghost-segments/{name}.json").read_text("utf-8")) == summary
        options = {"within": "toy", "tiles": 1, "osp": OSP(["sofa"])}
        expected = explainer.segment(f"{name}.png", ["cat", "bus"], **options)
        stored = np.asarray(Image.open(summary["files"]["labels"])).astype(int) - 1
        assert set(stored.flat) == {-1, 0, 1}
        assert (stored == expected.labels.numpy()).mean() > 0.995
        assert summary["settings"] == expected.to_dict()["settings"]


@pytest.mark.usefixtures("no_figures")
def test_compare_stores_what_the_library_gives(run_cli, explainer, encoded):
    with tarfile.open("shard.tar", "w") as tar:
        for name in "abc":
            tar.add(f"{name}.png")
    done = run_cli("compare", "shard.tar", *PAIR, "--method", "legrad", "--json")
    assert (done.status, encoded) == (0, [3])
    for name, summary in zip("abc", json.loads(done.out), strict=True):
        expected = explainer.compare(f"{name}.png", "cat", "bus", method="legrad")
        assert summary["margin"] == pytest.approx(expected.margin, abs=1e-5)
        stored = np.load(f"unghost-comparisons/{name}.npz")["map"]
        np.testing.assert_allclose(stored, expected.map, atol=1e-3 * expected.limit)


@pytest.mark.usefixtures("explainer", "no_figures")
def test_a_manifests_own_prompts(run_cli):
    Path("list.csv").write_text("image,prompts\na.png,dog; cat\nb.png,bus\nc.png,sofa; bus")

    def asked(*arguments):
        done = run_cli(*arguments, "list.csv", "--json")
        return done, json.loads(done.out)

    _, summaries = asked("segment", "-p", "bus")
    prompts = [[each["prompt"] for each in summary["prompts"]] for summary in summaries]
    assert prompts == [["bus", "dog", "cat"], ["bus"], ["bus", "sofa"]]
    done, summaries = asked("compare")
    assert [(each["first"], each["second"]) for each in summaries] == [
        ("dog", "cat"),
        ("sofa", "bus"),
    ]
    assert (done.status, "b.png: compare takes two prompts" in done.err) == (2, True)
    done, summaries = asked("compare", *PAIR)
    assert [each["first"] for each in summaries] == ["cat"] * 3


@pytest.mark.usefixtures("explainer")
def test_images_before_one_without_prompts_are_still_written(run_cli):
    Path("list.csv").write_text("image,prompts\na.png,dog\nb.png,")
    done = run_cli("segment", "list.csv")
    assert (done.status, "no prompts" in done.err) == (2, True)
    assert Path("unghost-segments/a.json").exists()


@pytest.mark.usefixtures("explainer", "no_figures")
@pytest.mark.parametrize("command", ["segment", "compare"])
def test_nothing_is_overwritten_and_text_stays_text(run_cli, command):
    before = Path("a.png").read_bytes()
    done = run_cli(command, "a.png", "-p", "../x\x1b[2J", "-p", "<script>\x1b", "--out", ".")
    assert (done.status, Path("a.png").read_bytes()) == (0, before)
    assert "a-2.json" in done.out
    assert "\x1b" not in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["segment"], "no prompts"),
        (["segment", *PAIR, "--within", "cat"], "part of itself"),
        (["segment", *PAIR, "--threshold", 0.5], "No such option"),
        (["segment", *PAIR, "--batch-size", 0], "--batch-size"),
        (["compare", "-p", "cat"], "two prompts"),
        (["compare", *PAIR, "-p", "dog"], "two prompts"),
        (["compare", "-p", "cat", "-p", "cat"], "same text"),
        (["compare", *PAIR, "-d", "dog"], "No such option"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_loads(run_cli, monkeypatch, arguments, message):
    monkeypatch.setattr(ModelFlags, "load", lambda self: pytest.fail("the model was loaded"))
    photo().save("a.png")
    done = run_cli(*arguments, "a.png", "a.png")
    (line,) = done.err.splitlines()
    assert (done.status, done.out) == (2, "")
    assert message in line
