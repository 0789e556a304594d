"""bench/paper.py shares and stores its maps. Its figures must be those of a plain evaluation."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import tiny_diffusion
from support.tiny_datasets import CLASSES, write_coco
from support.tiny_wordnet import write_wordnet
from unghost import OSP, Explainer, UnghostError
from unghost.dictionary import default_vocabulary
from unghost.evaluation import evaluate, leakage_study, open_dataset, tune
from unghost.evaluation.scorer import Perturber

BENCH = Path(__file__).parents[2] / "bench"
WORDS = {name: list(default_vocabulary()[number:300:5]) for number, name in enumerate(CLASSES)}
pytestmark = pytest.mark.filterwarnings("ignore:OSP left")


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "coco", images=3)


@pytest.fixture(scope="module")
def model_folder(tiny, tmp_path_factory):
    """The small SigLIP's texts are so alike that the paper's limits would leave OSP nothing."""
    folder = tmp_path_factory.mktemp("clip")
    tiny("transformers-clip").model.save_pretrained(folder)
    tiny("transformers-clip").processor.save_pretrained(folder)
    return folder


@pytest.fixture
def paper(tmp_path, monkeypatch, model_folder, coco):
    """Runs the script, and returns a function that looks up one of its figures."""
    write_wordnet(tmp_path / "wordnet", [("animal", 5, None), *((c, 5, "animal") for c in CLASSES)])
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path / "wordnet"))
    monkeypatch.syspath_prepend(BENCH)
    for name in ("gemini", "gpt-oss"):
        (tmp_path / f"{name}-coco.json").write_text(json.dumps(WORDS))

    def run(*more, model=model_folder, data=("--coco", coco)):
        words = [*data, "--model", model, "--dictionaries", tmp_path, "--out", tmp_path / "out"]
        runpy.run_path(BENCH / "paper.py")["main"](list(map(str, [*words, "--size", 32, *more])))
        with (tmp_path / "out/figures.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))

        def figure(column, **where):
            (row,) = (row for row in rows if where.items() <= row.items())
            return float(row[column])

        return figure

    return run


@pytest.fixture
def explainer(tiny):
    return tiny("transformers-clip").explainer


@pytest.mark.parametrize(("cuts", "rule"), [("authors'", "paper"), ("equal", "cross-validated")])
def test_the_coco_tables_are_evaluations(paper, explainer, coco, cuts, rule, capsys):
    figure, methods = paper("--only", "A.13"), ["legrad", "gradcam", "chefercam", "attentioncam"]
    options = {"preset": "coco-gemini", "osp": OSP(WORDS), "size": 32, "cut": rule}
    result = evaluate(explainer, coco, methods=methods, protocols="other-object", **options)
    for metric in ("auroc", "miou", "negative_accuracy"):
        for arm in ("plain", "osp"):
            expected = [result.metric(metric, arm=arm, method=method) for method in methods]
            where = {"arm": "gemini", "metric": metric, "cuts": cuts}
            found = [figure(arm, table="A.16", method=method, **where) for method in methods]
            assert found == pytest.approx(expected, abs=0.02)
            assert figure(arm, table="A.13", **where) == pytest.approx(np.mean(expected), abs=0.02)
    where = {"method": "chefercam", "arm": "gemini", "metric": "auroc", "cuts": cuts}
    assert figure("change", **where) != 0
    assert (figure("paper_plain", **where), figure("paper_osp", **where)) == (83.16, 85.79)
    assert "83.2, +2.6" in capsys.readouterr().out


def test_correlation_and_atoms(paper, explainer, coco):
    figure = paper("--only", "A.3", "A.8")
    options = {"method": "legrad", "size": 32}
    study = leakage_study(explainer, coco, negatives=1, preset="paper", osp=False, **options)
    for name in ("pearson", "spearman"):
        found = figure("plain", method="legrad", metric=f"{name}_mean_heat")
        assert found == pytest.approx(study.to_dict()["correlations"][0][name], abs=1e-4)

    options |= {"preset": "imagenet-seg-gemini", "protocols": "absent"}
    result = evaluate(explainer, coco, osp=OSP(WORDS, max_atoms=10, max_cosine=0.9), **options)
    assert figure("change", table="A.8", arm="loose 10") != 0
    found = figure("osp", table="A.8", arm="loose 10")
    assert found == pytest.approx(result.metric("auroc"), abs=0.02)


def test_faithfulness_is_that_of_each_photos_largest_class(paper, explainer, coco, tmp_path):
    few = {name: words[:6] for name, words in WORDS.items()}  # 27 would leave nothing of a prompt
    (tmp_path / "gemini-coco.json").write_text(json.dumps(few))
    # A coarser map has tied pixels at its edges, which rounding puts in any order.
    figure = paper("--only", "A.9", "--steps", 3, "--size", 128)
    options = {"preset": "imagenet-seg-gemini", "osp": OSP(few, max_cosine=0.9), "size": 128}
    dataset, differences = open_dataset(coco), []
    for sample in map(dataset.load, dataset.ids):
        largest = max(sample.masks, key=lambda name: sample.masks[name].sum())
        (grid,) = explainer.explain(sample.image, largest, **options).grids
        (target,) = explainer.text_space("a photo of a {}.").embed([largest])
        insertion, deletion = Perturber(explainer.adapter, sample.image, 3).areas(grid, target)
        differences.append(100 * (insertion - deletion))
    where = {"table": "A.9", "method": "legrad", "arm": "loose", "metric": "difference"}
    assert figure("osp", **where) == pytest.approx(np.mean(differences), abs=1e-3)
    assert abs(figure("change", **where)) > 0.1


def test_it_resumes_and_redoes_only_what_changed(paper, coco, encoded, tmp_path):
    where = {"arm": "loose 3", "metric": "auroc"}
    paper("--only", "A.8", "--limit", 2)
    whole = paper("--only", "A.8")("osp", **where)
    assert len(encoded) == 3
    Image.open(coco / "images/0000.png").rotate(180).save(coco / "images/0000.png")
    resumed = paper("--only", "A.8")("osp", **where)
    assert len(encoded) == 4
    shutil.rmtree(tmp_path / "out")
    assert whole != resumed == paper("--only", "A.8")("osp", **where)


def test_parts_are_reported_on_photos_that_chili_was_not_fitted_on(paper, explainer, tmp_path):
    folder = write_coco(tmp_path / "parts", images=6)
    figure = paper("--only", "A.11", data=("--parts", folder))
    probes, reported = open_dataset(folder), open_dataset(folder)
    probes.ids, reported.ids = probes.ids[1::2], reported.ids[::2]
    options = {"scale": "minmax", "osp": OSP(CLASSES, max_atoms=4, max_cosine=0.9)}
    preset = tune(explainer, probes, method="chili", limit=3, **options).preset
    for method, arm, chosen in (
        ("chili", "loose", {"preset": preset}),
        ("densecam", "default", {}),
    ):
        result = evaluate(explainer, reported, protocols="other-object", **chosen)
        for side in ("plain", "osp"):
            found = figure(side, method=method, arm=arm, metric="auroc", cuts="equal")
            assert found == pytest.approx(result.metric("auroc", arm=side), abs=0.02)


def test_stable_diffusion_gives_the_daam_rows(paper, coco, tmp_path):
    tiny_diffusion.BUILDERS["sd2"](folder := tmp_path / "sd")
    figure = paper("--only", "A.13", model=folder)
    options = {"preset": "coco-gemini", "method": "daam", "osp": OSP(WORDS), "size": 32}
    result = evaluate(Explainer.from_pretrained(folder), coco, protocols="other-object", **options)
    where = {"method": "daam", "arm": "gemini", "metric": "auroc", "cuts": "equal"}
    assert figure("osp", **where) == pytest.approx(result.metric("auroc"), abs=0.02)
    assert figure("paper_osp", **where) == 86.24


def test_a_photo_that_cannot_be_read_stops_it(paper, coco):
    (coco / "images/0001.png").write_text("no picture")
    with pytest.raises(UnghostError, match=r"0001\.png"):
        paper("--only", "A.8")
