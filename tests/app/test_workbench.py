"""The app's logic, without a page."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from support import other_models
from support.tiny_diffusion import BUILDERS
from support.verdicts import VERDICTS, impose_verdicts
from unghost import OSP, Explainer, UnghostError
from unghost.app import glossary, markup
from unghost.app.controls import Controls, entries
from unghost.app.workbench import Workbench
from unghost.attribution.explanation import Explanation
from unghost.attribution.methods import METHODS, SCALES
from unghost.chat.methods import METHODS as CHAT_METHODS
from unghost.models.diffusion.adapter import Diffusion

CONTROLS = Controls(("cat", "sheep"), ("legrad",), "minmax")


def picture(seed, shape=(30, 44, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


@pytest.fixture
def bench(explainer):
    return Workbench(explainer, most_photos=2)


def explained(bench, photo, controls):
    return bench.explain(photo, controls)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("scale", "words", "cosine"),
    [("calibrated", None, "auto"), ("minmax", ("dog", "sofa"), "auto"), ("raw", None, 0.99)],
)
def test_maps_are_those_of_explain(bench, explainer, scale, words, cosine):
    image = picture(0, (600, 700, 3))  # larger than the preview
    controls = Controls(("cat", "sheep"), tuple(bench.methods), scale, words or (), 3, cosine)
    findings = explained(bench, bench.open(image), controls)
    assert len(findings.pairs) == 6
    osp = OSP(words, max_atoms=3, max_cosine=cosine)
    for method, pair in zip(bench.methods, findings.pairs, strict=True):
        for result, choice in zip(pair, (False, osp), strict=True):
            options = {"method": method, "osp": choice, "scale": scale}
            expected = explainer.explain(image, controls.prompts, **options)
            assert_close(result.grids, expected.grids)
            assert_close(result.presence, expected.presence)
            assert result.removed == expected.removed
            assert result.to_dict()["settings"] == expected.to_dict()["settings"]


def test_cards_give_verdicts_and_only_the_users_own_distractors(bench, monkeypatch):
    impose_verdicts(monkeypatch)
    photo, controls = bench.open(picture(0)), replace(CONTROLS, prompts=tuple(VERDICTS))
    findings = explained(bench, photo, controls)
    html = markup.findings(photo, findings)
    said = re.findall('ug-verdict">(.*?)<', html)
    assert said == ["seen", "not seen; the model prefers dog", "not seen"]
    assert "OSP removed" not in html
    own = explained(bench, photo, replace(controls, distractors=("sofa",)))
    assert markup.findings(photo, own).count("<span>sofa</span>") == 3
    monkeypatch.setattr(Explanation, "rivals", ["<i>"] * 3)
    assert "the model prefers &lt;i&gt;" in markup.findings(photo, findings)


def test_a_photo_is_encoded_once(bench, encoded):
    photo = bench.open(picture(0))
    for change in (
        {},
        {"prompts": ("sofa",)},
        {"distractors": ("dog",)},
        {"scale": "raw"},
        {"max_atoms": 2, "max_cosine": 0.99},
        {"methods": ("legrad", "gradcam")},
    ):
        explained(bench, photo, replace(CONTROLS, **change))
    explained(bench, photo, replace(CONTROLS, methods=("densecam",)))
    assert encoded == [5]  # the whole image and DenseCAM's 2 x 2 tiles


def test_the_cache_is_keyed_by_pixels_and_bounded(bench, encoded, tmp_path):
    Image.fromarray(picture(0)).save(tmp_path / "same.png")
    counts = []
    sources = [picture(0), picture(1), tmp_path / "same.png", picture(2), picture(0), picture(1)]
    for number, source in enumerate(sources):
        explained(bench, bench.open(source), replace(CONTROLS, prompts=(f"cat {number}",)))
        counts.append(len(encoded))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_tabs_get_their_own_maps_and_warnings(bench, explainer):
    def tab(seed):
        prompt = "cat " * 45 if seed % 2 else "cat"
        controls = replace(CONTROLS, prompts=(prompt,))
        return bench.explain(bench.open(picture(seed)), controls)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(tab, [0, 1, 2, 3, 4, 1]))
    assert [len(notes) for _, notes in answers] == [0, 1, 0, 1, 0, 1]
    assert "text window" in answers[-1][1][0]
    for seed in (0, 2, 4):
        alone = explainer.explain(picture(seed), "cat", method="legrad", scale="minmax")
        assert_close(answers[seed][0].pairs[0][1].grids, alone.grids)


def test_a_flat_image_draws_on_the_raw_scale(bench):
    photo = bench.open(Image.new("RGB", (2000, 1), "red"))
    findings = explained(bench, photo, replace(CONTROLS, scale="raw"))
    assert not findings.pairs[0][0].grids.any()
    assert "LeGrad: 0 to 1." in markup.findings(photo, findings)


def test_stable_diffusion(tmp_path, monkeypatch):
    BUILDERS["sd2"](tmp_path)
    explainer = Explainer.from_pretrained(tmp_path)
    expected = explainer.explain(picture(0), ["cat"], osp=OSP(["dog", "sofa"])).grids
    encoded, encode = [], Diffusion.encode
    monkeypatch.setattr(Diffusion, "encode", lambda *a: encoded.append(1) or encode(*a))
    bench = Workbench(explainer)
    assert (bench.methods, bench.scales) == (["daam"], ["minmax", "raw"])
    photo, controls = bench.open(picture(0)), Controls(("cat",), ("daam",), "minmax")
    explained(bench, photo, replace(controls, prompts=("sofa",), scale="raw"))
    findings = explained(bench, photo, replace(controls, distractors=("dog", "sofa")))
    assert encoded == [1]
    assert_close(findings.pairs[0][1].grids, expected)
    html = markup.findings(photo, findings)
    assert html.count("<img") == 2
    assert "presence" not in html.lower()


@pytest.mark.parametrize("kind", ["resnet", "naflex"])
def test_a_model_with_only_some_methods(kind):
    explainer = Explainer.from_model(*other_models.BUILDERS[kind]())
    bench, image = Workbench(explainer), picture(0)
    offered = re.findall(r'id="explain-method-(\w+)"', markup.page(bench, "", ["explain"], ""))
    assert offered == ["densecam", "gradcam"]
    photo = bench.open(image)
    findings = explained(bench, photo, Controls(("cat",), tuple(offered), "raw"))
    for method, (_, result) in zip(offered, findings.pairs, strict=True):
        expected = explainer.explain(image, "cat", method=method, scale="raw")
        assert_close(result.grids, expected.grids)
    assert markup.findings(photo, findings).count("<img") == 4


def test_every_choice_is_explained():
    assert set(glossary.METHODS) == {name for name, each in METHODS.items() if not each.fitted}
    assert set(glossary.SCALES) == set(SCALES)
    assert set(glossary.CHAT_METHODS) == set(CHAT_METHODS)


def test_entries():
    assert entries(" cat\r\n\n \nred, shiny car\ncat") == ("cat", "red, shiny car")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": ()}, "no prompts"),
        ({"prompts": tuple("abcdefghijklm")}, "13 prompts, and the page takes 12"),
        ({"prompts": ("a" * 201,)}, "201 characters"),
        ({"distractors": tuple(map(str, range(1001)))}, "1,001 distractors"),
        ({"methods": ()}, "tick at least one"),
        ({"methods": ("daam",)}, "Unknown method"),
        ({"scale": "log"}, "Unknown scale"),
        ({"max_cosine": 0}, "drop every distractor"),
    ],
)
def test_bad_questions(bench, change, message):
    with pytest.raises(UnghostError, match=message):
        explained(bench, bench.open(picture(0)), replace(CONTROLS, **change))
