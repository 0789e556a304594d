"""An explanation says whether each prompt is seen, and what the model prefers to it."""

import json
from dataclasses import replace

import pytest

from support.tiny_models import photo
from support.verdicts import VERDICTS, impose_verdicts
from unghost import OSP
from unghost.attribution import figure


@pytest.fixture
def explain(tiny, monkeypatch):
    impose_verdicts(monkeypatch)
    explainer = tiny("transformers-siglip").explainer
    return lambda **options: explainer.explain(photo(), list(VERDICTS), **options)


def texts(result, monkeypatch):
    monkeypatch.setattr(figure, "png", lambda draw, dpi: draw())
    return [" ".join(each.get_text().split()) for each in figure.draw_png([result]).texts]


def test_the_json_and_the_repr(explain):
    result = explain()
    prompts = json.loads(json.dumps(result.to_dict()))["prompts"]
    said = [(each["seen"], each["rival"]) for each in prompts]
    assert said == [(True, None), (False, "dog"), (False, None)]
    assert repr(result) == (
        "Explanation(densecam, presence={'cat': 0.50 (seen), "
        "'sheep': 0.25 (not seen; the model prefers dog), 'bus': 0.12 (not seen)})"
    )


def test_the_figure_lists_removed_words_only_if_they_are_the_users(explain, monkeypatch):
    drawn = texts(explain(), monkeypatch)
    said = [text for text in drawn if "seen" in text or "prefers" in text]
    assert said == ["seen", "not seen", "the model prefers dog", "not seen"]
    assert "Removed" not in drawn
    assert {"Removed", "sofa"} <= set(texts(explain(osp=OSP(["sofa"])), monkeypatch))


def test_a_rival_stays_text(explain):
    result = explain()
    result = replace(result, _words=["$\\bad{$\x1b[2J"] * len(result._words))
    assert "prefers $\\bad{$ [2J" in repr(result)
    assert result._repr_png_().startswith(b"\x89PNG")
