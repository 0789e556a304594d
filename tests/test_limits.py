"""Past each limit in docs/inputs.md, the refusal is one line, and comes before a model loads."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from PIL import Image

import unghost
from support.tiny_models import photo
from unghost import OSP, UnghostError, UnghostWarning
from unghost.attribution import explanation
from unghost.attribution.plan import as_prompts
from unghost.attribution.presets import Preset
from unghost.attribution.settings import Settings
from unghost.cli.options import ModelFlags
from unghost.data.sources import open_source
from unghost.runs import job

TOO_LONG = "a, " * 33_333 + "ab"


def lines(count):
    return "\n".join(f"w{number}" for number in range(count))


def sparse(name, size):
    Path(name).touch()
    os.truncate(name, size)
    return name


def written(name, text):
    Path(name).write_text(text)
    return name


@pytest.fixture
def refusal(run_cli, monkeypatch):
    monkeypatch.setattr(ModelFlags, "load", lambda self: pytest.fail("the model was loaded"))
    photo().save("a.png")

    def refusal(*arguments):
        done = run_cli(*arguments)
        (line,) = done.err.splitlines()
        assert (done.status, done.out) == (2, "")
        assert len(line) < 300
        return line

    return refusal


@pytest.mark.parametrize("command", ["explain", "run"])
@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (lambda: ["--prompts-file", written("p.txt", lines(100_000))], "100,000 at a time"),
        (lambda: ["-p", TOO_LONG], "100,001 characters, over the limit of 100,000"),
        (lambda: ["-d", TOO_LONG], "over the limit of 100,000"),
        (lambda: ["--template", TOO_LONG + "{}"], "over the limit of 100,000"),
        (lambda: ["--prompts-file", sparse("p.txt", 2**26 + 1)], "64 MiB"),
        (lambda: ["--dictionary", sparse("d.json", 2**26 + 1)], "64 MiB"),
        (lambda: ["--preset", sparse("p.json", 2**26 + 1)], "64 MiB"),
        (lambda: ["--prompts-file", written("p.csv", "a" * 131_073)], "131072"),
    ],
)
def test_text(refusal, command, flags, limit):
    assert limit in refusal(command, "a.png", "-p", "cat", *flags())


@pytest.mark.parametrize("kind", ["dictionary", "preset"])
def test_what_could_not_be_opened_is_not_saved(kind, tmp_path):
    words = unghost.dictionary.Dictionary({}, shared=[f"{n}" + "a" * 99_000 for n in range(680)])
    large = words if kind == "dictionary" else Preset(Settings(osp=OSP(words)))
    path = written(tmp_path / "saved.json", "earlier")
    with pytest.raises(UnghostError, match="64 MiB"):
        large.save(path)
    assert path.read_text() == "earlier"


def test_pixels(refusal):
    header = written("big.pgm", "P5 8000 10001 255 ")
    assert "80,000,000 pixels" in refusal("explain", header, "-p", "cat")


def test_a_runs_source(refusal):
    assert "1024 MiB" in refusal("run", sparse("list.csv", 2**30 + 1), "-p", "cat")
    assert "1,000,000 names" in refusal("run", "shard-{0..1000000}.tar", "-p", "cat")


def test_endless_prompts_and_distractors(tiny):
    with pytest.raises(UnghostError, match="limit of 100,000"):
        tiny("transformers-siglip").explainer.explain(photo(), itertools.repeat("cat"))
    with pytest.raises(UnghostError, match="limit of 1,000,000"):
        OSP(itertools.repeat("dog"))
    with pytest.raises(UnghostError, match="limit of 1,000,000"):
        unghost.dictionary.from_classes(itertools.repeat("dog"))


def test_the_limits_themselves_are_allowed(tiny):
    assert len(as_prompts(["cat"] * 100_000)) == 100_000
    with pytest.warns(UnghostWarning, match="was cut"):
        tiny("transformers-siglip").explainer.explain(photo(), TOO_LONG[1:])


def test_a_runs_own_prompts_have_a_higher_limit(refusal, monkeypatch):
    rows = ({"image": f"{n}.png", "prompts": [f"{n} {i}" for i in range(60_000)]} for n in (0, 1))
    manifest = written("list.jsonl", "\n".join(map(json.dumps, rows)))
    with pytest.raises(pytest.fail.Exception, match="the model was loaded"):
        refusal("run", manifest)
    monkeypatch.setattr(job, "MAX_RUN_PROMPTS", 119_999)
    assert "limit of 119,999" in refusal("run", manifest)


def test_a_caption_or_an_image_file_over_the_limit_costs_only_itself(tiny, tmp_path):
    photo().save(tmp_path / "a.png")
    sparse(tmp_path / "big.png", 2**29 + 1)
    rows = f'image,prompt\na.png,cat\nbig.png,cat\nlong.png,"{TOO_LONG}"'
    manifest = written(tmp_path / "list.csv", rows)
    assert [item.id for item in open_source(manifest).items] == ["a.png", "big.png"]
    run = unghost.run(tiny("transformers-siglip").explainer, manifest, out=tmp_path / "out")
    reasons = {each.item: each.reason for each in run.skipped}
    assert "limit of 100,000" in reasons["list.csv, line 4"]
    assert "limit of 512 MiB" in reasons["big.png"]
    assert run.summary["images"] == 1


def test_the_command_refuses_maps_too_large_to_hold(refusal):
    Image.new("1", (4000, 3000)).save("big.png")
    line = refusal(
        "explain", "big.png", "--prompts-file", written("p.txt", lines(179)), "--full-maps"
    )
    assert "limit of 8 GiB" in line


def test_grids_remain_where_maps_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(explanation, "MAX_MAP_VALUES", 2 * 48 * 36)
    explainer = tiny("transformers-siglip").explainer
    fits = explainer.explain(photo(), ["cat", "dog"], scale="raw")
    result = explainer.explain(photo(), ["cat", "dog", "bus"], scale="raw")
    assert fits.maps.shape == (2, 36, 48)
    for name in ("maps", "masks"):
        with pytest.raises(UnghostError, match=r"3 prompts .*\.grids"):
            getattr(result, name)
    torch.testing.assert_close(result.grids[:2], fits.grids)
