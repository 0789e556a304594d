"""DAAM through the Explainer, evaluate, tune and the commands."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from support.tiny_datasets import write_coco
from support.tiny_diffusion import BUILDERS
from unghost import OSP, Explainer, UnghostError, UnghostWarning, evaluation
from unghost.models.diffusion.prompts import KeyProjection, WordQuery

WORDS = ["dog", "sofa", "cat"]
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 44, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd")
    return folder, BUILDERS["sd2"](folder)


@pytest.fixture(scope="module")
def explainer(saved):
    return Explainer.from_pretrained(saved[0])


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"), images=4)


def raw(explainer, prompts, **options):
    return explainer.explain(IMAGE, prompts, scale="raw", **options).grids


def test_the_options_reach_the_model(explainer):
    model = explainer.adapter
    latent = model.encode(
        torch.tensor(model.preprocess(IMAGE, model.input_size(model.grid_for(None))))
    )
    query = WordQuery("cat", "a photo of a {}.", ("dog", "sofa"))  # without the prompt itself
    for preset, mode in (("default", "omp"), ("paper", "sequential")):
        expected = model.heat(latent, [query], KeyProjection(mode, 0.7, 2, None))
        actual = raw(explainer, "cat", preset=preset, osp=OSP(WORDS, beta=0.7, max_atoms=2))
        torch.testing.assert_close(actual, expected)


def test_maps_repeat_and_only_a_positive_beta_moves_them(explainer, saved):
    plain = raw(explainer, ["cat", "hot dog"], osp=False)
    own = Explainer.from_model(saved[1])
    torch.testing.assert_close(raw(own, "hot dog", osp=False, method="daam")[0], plain[1])
    torch.testing.assert_close(raw(explainer, ["cat", "hot dog"], osp=OSP(WORDS, beta=0)), plain)
    assert (raw(explainer, "cat", osp=OSP(WORDS, beta=1))[0] - plain[0]).abs().max() > 1e-5


def test_the_result_covers_the_image_and_refuses_what_daam_lacks(explainer):
    result = explainer.explain(IMAGE, ["cat", "bus"], osp=OSP(WORDS))
    assert result.maps.shape == result.masks.shape == (2, 30, 44)
    assert result.grids.amax((1, 2)).tolist() == [1, 1]
    assert {result.to_dict()["prompts"][0][key] for key in ("presence", "seen", "rival")} == {None}
    assert "daam" in repr(result)
    for name in ("presence", "similarity", "removed"):
        with pytest.raises(UnghostError):
            getattr(result, name)
    assert not explainer.explain(Image.new("RGB", (9, 9)), "cat", osp=False).maps.any()
    with pytest.warns(UnghostWarning, match="no entry"):
        explainer.explain(IMAGE, "cat", osp=OSP({"bus": ["car"]}))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": "calibrated"}, "no presence score"),
        ({"method": "legrad"}, "does not fit"),
        ({"tiles": 2}, "leave out layers and tiles"),
        ({"osp": False, "template": "so " * 200 + "{}"}, "window"),
    ],
)
def test_mistakes_are_named(explainer, options, cause):
    with pytest.raises(UnghostError, match=cause):
        explainer.explain(IMAGE, "cat", **options)


def test_a_dual_encoder_refuses_what_is_for_daam(tiny):
    for options in ({"method": "daam"}, {"osp": OSP(beta=0.5)}, {"osp": OSP(mode="omp")}):
        with pytest.raises(UnghostError, match="Stable Diffusion"):
            tiny("transformers-siglip").explainer.explain(IMAGE, "cat", **options)


def test_the_papers_tables_are_presets(explainer):
    result = explainer.explain(IMAGE, "cat", preset="coco-classes", osp=OSP(WORDS))
    settings = result.to_dict()["settings"]
    assert (settings["threshold"], settings["osp"]["max_atoms"]) == (0.25, 2)
    assert (settings["osp"]["beta"], settings["osp"]["mode"]) == (0.5, "sequential")


def test_evaluate_measures_the_explainers_maps(explainer, coco):
    osp, dataset = OSP(WORDS, beta=1), evaluation.open_dataset(coco)
    result = evaluation.evaluate(explainer, dataset, controls="random-atoms", limit=2, osp=osp)
    assert {row["protocol"] for row in result.rows()} == {"absent", "other-object"}
    row = next(row for row in result.rows() if row["arm"] == "osp")
    sample = dataset.load(row["image"])
    maps = explainer.explain(sample.image, [row["positive"], row["negative"]], osp=osp).maps
    mask = sample.masks[row["positive"]].ravel()
    expected = roc_auc_score(np.append(mask, np.zeros_like(mask)), maps.flatten())
    assert row["auroc"] == pytest.approx(100 * expected, abs=0.05)
    assert "presence" not in row
    assert not any(word in result.table() for word in ("Presence", " lit", "Segment"))
    for unfit in (
        {"faithfulness_steps": 2},
        {"controls": "random-weights"},
        {"controls": "vocabulary-mean"},
        {"protocols": "nearest"},
    ):
        with pytest.raises(UnghostError, match="not defined for DAAM"):
            evaluation.evaluate(explainer, dataset, **unfit)
    with pytest.raises(UnghostError, match="not defined for DAAM"):
        evaluation.leakage(explainer, WORDS)


def test_tune_searches_beta_and_explain_takes_its_preset(saved, coco, run_cli, tmp_path):
    model = ("--model", saved[0])
    tuned = run_cli(
        "tune", coco, *model, "-d", "tree", "--atom-counts", "1", "--betas", "0.2,0.9", "--json"
    )
    trials = json.loads(tuned.out)["trials"]
    assert sorted(trial["beta"] for trial in trials) == [0.2, 0.9]
    IMAGE.save(tmp_path / "a.png")
    done = run_cli("explain", "a.png", "-p", "cat", *model, "--preset", "unghost-preset.json")
    assert done.status == 0
    settings = json.loads((tmp_path / "unghost-out/a.json").read_text())["settings"]
    assert (settings["method"], settings["osp"]["beta"]) == ("daam", trials[0]["beta"])
    assert np.load(tmp_path / "unghost-out/a.npz")["maps"].shape == (1, 30, 44)


def test_prompts_cannot_compete(explainer):
    with pytest.raises(UnghostError, match="segment needs CLIP or SigLIP"):
        explainer.segment(IMAGE, WORDS)
    with pytest.raises(UnghostError, match="compare needs CLIP or SigLIP"):
        explainer.compare(IMAGE, "dog", "cat")
