import json
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.slow_metrics import InMemory, samples_of
from support.tiny_datasets import write_coco
from unghost import UnghostError
from unghost.evaluation import evaluate, open_dataset, spool

QUICK = {"protocols": "absent", "scale": "minmax", "tiles": 1}


@pytest.mark.parametrize("scale", ["calibrated", "minmax"])
def test_saved_maps_are_those_of_explain(explainer, coco, tmp_path, monkeypatch, scale):
    arguments = {"methods": ["legrad", "cam"], "controls": "random-atoms", "limit": 2}
    result = evaluate(explainer, coco, protocols="nearest", threshold=0.3, scale=scale, **arguments)
    monkeypatch.setattr(spool, "_GROUP_BYTES", 1)
    result.save(tmp_path)
    file = pq.ParquetFile(tmp_path / "maps.parquet")
    assert file.num_row_groups == 2
    rows = file.read().to_pylist()
    asked = {(r["image"], r[side]) for r in result.rows() for side in ("positive", "negative")}
    assert sorted((r["image"], r["prompt"], r["arm"]) for r in rows) == sorted(
        (*each, arm) for each in asked for arm in ("plain", "osp")
    )
    for row in rows:
        sample, osp = coco.load(row["image"]), row["arm"] == "osp"
        expected = explainer.explain(
            sample.image, row["prompt"], method="legrad", scale=scale, osp=osp
        )
        grid = np.frombuffer(row["grid"], "<f2").reshape(row["height"], row["width"])
        np.testing.assert_allclose(grid, expected.grids[0], atol=1e-3)
        assert (row["method"], row["scale"]) == ("legrad", scale)
        assert row["labelled"] == (row["prompt"] in sample.masks)
        assert [row["rival"]] == expected.rivals
        heat = expected.grids.numpy()
        assert [row["presence"], row["peak"], row["area"]] == pytest.approx(
            [expected.presence.item(), heat.max(), (heat > 0.3).mean()], rel=1e-2
        )


def test_the_source_opens_the_dataset_from_anywhere(explainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_coco("set", images=2)
    Path("set/images").rename("photos")
    evaluate(explainer, open_dataset("set", images="photos"), **QUICK).save("out")
    source = json.loads(Path("out/evaluation.json").read_text())["source"]
    places = {"path": str(tmp_path / "set"), "images": str(tmp_path / "photos")}
    assert source == {**places, "format": "coco", "split": None}
    monkeypatch.chdir("out")
    assert open_dataset(**source).load("0001.png").image.size == (48, 36)


def test_a_users_own_dataset_with_ids_that_are_not_utf8(explainer, coco, tmp_path):
    samples = [replace(s, id=f"caf\udce9 {i}") for i, s in enumerate(samples_of(coco)[:2])]
    result = evaluate(explainer, InMemory(samples, coco.classes), osp=False, **QUICK)
    result.save(tmp_path)
    assert result.to_dict()["source"] is None
    rows = pq.read_table(tmp_path / "maps.parquet").to_pylist()
    assert {(r["image"], r["arm"]) for r in rows} == {(f"caf\\udce9 {i}", "plain") for i in (0, 1)}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_temporary_disk_is_one_line(explainer, coco, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "wb"))
    with pytest.raises(UnghostError, match=r"No space left.*TMPDIR"):
        evaluate(explainer, coco, **QUICK)
