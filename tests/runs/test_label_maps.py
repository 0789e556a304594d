"""A run's label maps. A random model may see nothing, so most tests choose the leads."""

import json

import numpy as np
import pytest
import torch

import unghost
from support.runs import results
from unghost import UnghostError
from unghost.attribution import competition
from unghost.runs import measures, shards

PROMPTS = ["cat", "sheep", "bus"]
CUT = 0.6


@pytest.fixture
def brightest_leads(monkeypatch):
    def leads(maps, within):
        return maps.scaled("minmax")[:, : -1 if within else None] - CUT

    monkeypatch.setattr(measures, "leads", leads)


def brightest(explainer, photo, prompts):
    grids = explainer.explain(photo, prompts, scale="minmax").grids.numpy()
    return np.where(grids.max(0) > CUT, grids.argmax(0), -1)


@pytest.mark.usefixtures("brightest_leads")
def test_each_image_has_its_own_whatever_maps_are_kept(start, explainer, photos, tmp_path):
    (photos / "0003.png").write_text("not an image")  # the first of its shard
    run = start(segment=True, keep_maps=0)
    for name in ("0000.png", "0005.png", "0010.png"):
        labels, prompts = run.label_map(name)
        assert (prompts, labels.dtype) == (PROMPTS, np.int64)
        np.testing.assert_array_equal(labels, brightest(explainer, photos / name, PROMPTS))
    stored = np.load(tmp_path / "out/_label_maps/part-000001.npy")
    assert (stored.dtype, stored.shape) == (np.int8, (2, *labels.shape))
    assert set(stored.ravel()) == {-1, 0, 1, 2}
    with pytest.raises(UnghostError, match="it was skipped"):
        run.label_map("0003.png")


@pytest.mark.parametrize("within", [None, "soft_toy"])
def test_they_come_from_the_leads_of_segment(start, explainer, photos, monkeypatch, within):
    leads = []
    monkeypatch.setattr(
        measures, "label_map", lambda a: leads.append(a) or competition.label_map(a)
    )
    run = start(images=[photos / "0002.png"], segment=True, within=within)
    alone = explainer.segment(photos / "0002.png", PROMPTS, within=within).leads
    torch.testing.assert_close(leads[0][0], alone)
    labels, _ = run.label_map(run.table["image"][0].as_py())
    np.testing.assert_array_equal(labels, competition.label_map(alone))


def test_padding_never_wins_and_late_rows_keep_their_number(start, coco, monkeypatch):
    def last_leads(maps, within):
        return torch.ones_like(maps.raw).cumsum(1)

    monkeypatch.setattr(measures, "leads", last_leads)
    own = [["dog"], [f"thing {number}" for number in range(128)], []]
    lines = [{"image": f"images/000{i}.png", "prompts": each} for i, each in enumerate(own)]
    (manifest := coco / "list.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run = start(images=manifest, prompts="cat", segment=True, batch_size=3)
    for line in lines:
        labels, prompts = run.label_map(line["image"])
        assert prompts == ["cat", *line["prompts"]]
        assert set(labels.ravel()) == {len(prompts) - 1}
    with pytest.raises(UnghostError, match=r"0000\.png' has prompts of its own"):
        start("parts", images=manifest, prompts="arm", within="person")


@pytest.mark.usefixtures("brightest_leads")
def test_parts_compete_and_their_whole_does_not(run_cli, model_folder, explainer, photos):
    (manifest := photos / "list.csv").write_text("image,label\n0001.png,left arm\n")
    flags = ["-p", "head", "-p", "left_arm", "--within", "person", "--model", model_folder]
    assert run_cli("run", manifest, *flags, "--out", "out").status == 0
    run = unghost.load_run("out")
    labels, prompts = run.label_map(run.table["image"][0].as_py())
    assert prompts == ["person head", "person left arm", "person"]
    assert run.table["labelled"].to_pylist() == [None, True, None]
    np.testing.assert_array_equal(labels, brightest(explainer, photos / "0001.png", prompts[:2]))


@pytest.mark.usefixtures("brightest_leads")
def test_they_resume_and_another_choice_is_refused(start, tmp_path):
    out = tmp_path / "out"
    start(segment=True)
    expected = results(out)
    (out / shards.rows_name(1)).unlink()
    (out / "_label_maps/part-000009.npy").write_text("left by a kill")
    with pytest.raises(UnghostError, match="segment was True, and is now False"):
        start()
    with pytest.raises(UnghostError, match="within was None, and is now 'toy'"):
        start(within="toy")
    start(segment=True)
    assert results(out) == expected


def test_a_run_without_them_says_so(start, photos, tmp_path):
    run = start(images=[photos / "0000.png"])
    assert not (tmp_path / "out/_label_maps").exists()
    with pytest.raises(UnghostError, match="stored no label maps"):
        run.label_map("0000.png")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"segment": True, "method": "legrad"}, "need densecam"),
        ({"segment": "person"}, "True or False"),
        ({"within": " "}, "one whole"),
        ({"within": "Cat"}, "a part of itself"),
    ],
)
def test_mistakes(start, tmp_path, options, message):
    with pytest.raises(UnghostError, match=message):
        start(**options)
    assert not (tmp_path / "out/_manifest.json").exists()
