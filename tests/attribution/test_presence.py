"""Presence is a named setting, so that a new definition never changes what was stored."""

import json
from dataclasses import replace

import pytest

import unghost
from support.tiny_models import photo
from unghost.attribution import presence, presets
from unghost.attribution.settings import Settings

FIRST = "standard-score-v1"


@pytest.fixture
def explainer(tiny, monkeypatch):
    """As in a release whose default is a second, far more lenient definition."""
    lenient = replace(presence.PRESENCES[FIRST], midpoint=-100)
    monkeypatch.setitem(presence.PRESENCES, "lenient-v2", lenient)
    default = presets.Preset(Settings(presence="lenient-v2"))
    monkeypatch.setitem(presets._built_in(), "default", default)
    return tiny("transformers-siglip").explainer


def without_presence(file):
    content = json.loads(file.read_text())
    del content["settings"]["presence"]
    file.write_text(json.dumps(content))


def test_a_preset_keeps_its_definition(explainer, tmp_path):
    presets.open_preset("default").save(file := tmp_path / "preset.json")
    assert explainer.explain(photo(), "cat", preset=file).presence == 1
    without_presence(file)
    result = explainer.explain(photo(), "cat", preset=file)
    assert result.to_dict()["settings"]["presence"] == FIRST
    assert result.presence < 0.99


def test_a_run_resumes_only_with_its_own_definition(explainer, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    photo(0).save(photos / "a.png")
    unghost.run(explainer, photos, "cat", out=(out := tmp_path / "out"), presence=FIRST)
    without_presence(out / "_manifest.json")
    assert unghost.load_run(out).manifest["settings"]["presence"] == FIRST
    photo(1).save(photos / "b.png")
    with pytest.raises(unghost.UnghostError, match=f"presence was '{FIRST}', and is now 'lenient"):
        unghost.run(explainer, photos, "cat", out=out)
    assert unghost.run(explainer, photos, "cat", out=out, presence=FIRST).summary["images"] == 2


def test_an_unknown_definition_is_refused(explainer):
    with pytest.raises(unghost.UnghostError, match="Unknown presence 'v9'"):
        explainer.explain(photo(), "cat", presence="v9")
