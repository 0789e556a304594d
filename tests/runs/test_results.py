"""What a run's folder holds."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import unghost
from support.tiny_datasets import CLASSES
from support.verdicts import impose_verdicts
from unghost import UnghostError, UnghostWarning, ops
from unghost.attribution.queries import TextPlan
from unghost.attribution.views import Layout, ViewEncoder

PROMPTS = ["cat", "sheep", "bus"]


def rows_of(run, image):
    return [row for row in run.table.to_pylist() if row["image"] == image]


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "legrad", "scale": "minmax"}, {"method": "gradcam", "osp": False, "tiles": 2}],
)
def test_rows_and_maps_are_those_of_explain(start, explainer, photos, options):
    run = start(**options)
    assert run.table.num_rows == 11 * 3
    for name in ("0000.png", "0007.png", "0010.png"):
        alone = explainer.explain(photos / name, PROMPTS, **options)
        cut = alone.to_dict()["settings"]["threshold"]
        for i, row in enumerate(rows_of(run, name)):
            grid = alone.grids[i].numpy()
            assert row["prompt"] == PROMPTS[i]
            assert (row["seen"], row["rival"]) == (alone.seen[i].item(), alone.rivals[i])
            expected = {
                "presence": alone.presence[i].item(),
                "similarity": alone.similarity[i].item(),
                "peak": grid.max(),
                "mean": grid.mean(),
                "area": (grid > cut).mean(),
            }
            assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-4)
            y, x = np.unravel_index(grid.argmax(), grid.shape)
            peak = ((x + 0.5) / grid.shape[1], (y + 0.5) / grid.shape[0])
            assert (row["peak_x"], row["peak_y"]) == pytest.approx(peak)
            np.testing.assert_allclose(run.map(name, PROMPTS[i]), grid, atol=6e-4)


def test_rows_say_what_is_seen_and_what_the_model_prefers(start, monkeypatch):
    impose_verdicts(monkeypatch)
    table = start(keep_maps=1).table
    assert table["seen"].to_pylist() == [True, False, False] * 11
    assert table["rival"].to_pylist() == [None, "dog", None] * 11


def test_raw_maps_keep_their_precision_however_small(start, explainer, photos, monkeypatch):
    merge = Layout.merge
    monkeypatch.setattr(Layout, "merge", lambda *arguments: merge(*arguments) * 1e-9)
    run, alone = start(scale="raw"), explainer.explain(photos / "0004.png", "bus", scale="raw")
    grid = alone.grids[0].numpy()
    np.testing.assert_allclose(run.map("0004.png", "bus"), grid, atol=1e-3 * abs(grid).max())


def test_pandas_and_duckdb_read_the_folder_as_it_is(start, photos, tmp_path):
    (photos / "0003.png").write_text("not an image")
    run, out = start(), tmp_path / "out"
    pd.testing.assert_frame_equal(pd.read_parquet(out), run.table.to_pandas())
    query = f"SELECT count(*), count(DISTINCT image), max(presence) FROM '{out}/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(30, 10, max(run.table["presence"].to_pylist()))]
    row = rows_of(run, "0008.png")[1]
    stored = np.load(out / "_maps" / f"part-{row['shard']:06}.npy")
    assert stored.dtype == np.float16
    np.testing.assert_array_equal(stored[row["map"]], run.map("0008.png", "sheep"))


def test_only_the_most_present_maps_are_kept(start):
    every, top = start("every"), start("top", keep_maps=2)
    assert every.table.drop_columns("map") == top.table.drop_columns("map")
    for name in ("0000.png", "0005.png"):
        least, *others = sorted(rows_of(top, name), key=lambda row: row["presence"])
        for row in others:
            assert (top.map(name, row["prompt"]) == every.map(name, row["prompt"])).all()
        with pytest.raises(UnghostError, match="not among the 2 kept"):
            top.map(name, least["prompt"])
    assert start("none", keep_maps=0).table["map"].null_count == 33


def test_one_map_is_read_without_the_others(start, tmp_path):
    expected = start().map("0003.png", "sheep")  # the second in its file
    maps = tmp_path / "out" / "_maps"
    for other in ("part-000000.npy", "part-000002.npy"):
        (maps / other).unlink()
    own = maps / "part-000001.npy"
    own.write_bytes(own.read_bytes()[: -7 * expected.size * 2])
    run = unghost.load_run(tmp_path / "out")
    np.testing.assert_array_equal(run.map("0003.png", "sheep"), expected)
    with pytest.raises(UnghostError, match=r"part-000001\.npy is damaged"):
        run.map("0003.png", "bus")
    with pytest.raises(UnghostError, match="no row for 'dog'"):
        run.map("0003.png", "dog")
    with pytest.raises(UnghostError, match="no image 'x'"):
        run.map("x", "cat")


def test_coco_gives_the_prompts_and_the_labels(start, coco):
    run = start(images=coco / "instances.json", prompts=None)
    document = json.loads((coco / "instances.json").read_text())
    expected = {
        (f"{each['image_id'] - 1:04}.png", CLASSES[each["category_id"] - 1])
        for each in document["annotations"]
    }
    rows = run.table.to_pylist()
    assert len(rows) == 11 * len(CLASSES)
    assert {(row["image"], row["prompt"]) for row in rows if row["labelled"]} == expected
    assert start("plain").table["labelled"].null_count == 33


def test_a_prompt_that_is_no_class_is_not_absent(start, coco):
    with pytest.warns(UnghostWarning) as caught:
        run = start(images=coco / "instances.json", prompts=["a cat", "couch", "Bus"])
    (warning,) = (str(each.message) for each in caught)
    assert "'a cat' (nearest class: 'cat'), 'couch' (nearest class: 'sofa'), so" in warning
    labelled = run.table["labelled"].to_pylist()
    assert [set(labelled[i::3]) for i in range(3)] == [{None}, {None}, {True, False}]
    assert run.manifest["classes"] == list(CLASSES)


@pytest.mark.filterwarnings("ignore:No single class")
def test_a_manifest_gives_each_image_its_own_prompts(start, explainer, coco):
    lines = [
        {"image": "images/0000.png", "prompts": ["a red box", "cat"], "labels": ["A_red_box"]},
        {"image": "images/0001.png", "prompts": ["=1+1", "a red box"]},
    ]
    (manifest := coco / "list.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run = start(images=manifest, prompts=["cat"])
    rows = run.table.to_pylist()
    assert [(row["image"][-5], row["prompt"], row["labelled"]) for row in rows] == [
        ("0", "cat", None),
        ("0", "a red box", True),
        ("1", "cat", None),
        ("1", "=1+1", None),
        ("1", "a red box", None),
    ]
    alone = explainer.explain(coco / "images/0001.png", "=1+1")
    np.testing.assert_allclose(run.map("images/0001.png", "=1+1"), alone.grids[0], atol=6e-4)
    assert start("own", images=manifest, prompts=None).table.num_rows == 4


def test_a_bad_image_is_listed_apart_and_gets_no_row(start, photos, tmp_path):
    (photos / "0004.png").write_bytes((photos / "0004.png").read_bytes()[:200])
    (photos / "=cmd.jpg").write_text("not an image")
    Image.new("RGB", (9, 7), "grey").save(photos / "flat.png")
    run = start()
    assert run.summary == {"images": 11, "rows": 33, "skipped": 2, "shards": 5, "remaining": 0}
    assert [each.item for each in run.skipped] == ["0004.png", "=cmd.jpg"]
    assert "truncated" in run.skipped[0].reason
    assert not rows_of(run, "0004.png")
    assert list(pd.read_csv(tmp_path / "out/_skipped.csv")["image"]) == ["0004.png", "'=cmd.jpg"]
    assert [(row["peak"], row["peak_x"]) for row in rows_of(run, "flat.png")] == [(0, None)] * 3


def test_a_run_of_nothing_but_bad_images_is_an_error(start, photos):
    for file in photos.iterdir():
        file.write_text("not an image")
    with pytest.raises(UnghostError, match=r"No image could be read.*0000\.png"):
        start()


def test_prompts_go_in_chunks_and_osp_is_solved_once(start, monkeypatch):
    prompts = [f"cat {number}" for number in range(1000)]
    whole = start("whole", prompts=prompts)
    solved, chunks, omp, compute = [], [], ops.omp, TextPlan._compute
    monkeypatch.setattr(ops, "omp", lambda t, *a, **k: solved.append(len(t)) or omp(t, *a, **k))
    monkeypatch.setattr(TextPlan, "_compute", lambda *a: chunks.append(len(a[2])) or compute(*a))
    chunked = start("chunked", prompts=prompts, memory_mb=1)
    assert solved == [1000]
    assert sum(chunks) == 11 * 1000
    assert max(chunks) < 1000
    assert chunked.table["prompt"] == whole.table["prompt"]
    np.testing.assert_allclose(chunked.table["mean"], whole.table["mean"], atol=1e-5)


def test_the_next_batch_is_decoded_while_the_model_runs(start, monkeypatch):
    decoded, batches = threading.Semaphore(0), []
    preprocess, encode = ViewEncoder.preprocess, ViewEncoder.encode

    def encode_once_the_next_is_ready(encoder, batch):
        if not batches:
            assert all(decoded.acquire(timeout=30) for _ in range(4))
        batches.append(len(batch))
        return encode(encoder, batch)

    monkeypatch.setattr(
        ViewEncoder, "preprocess", lambda *a: (preprocess(*a), decoded.release())[0]
    )
    monkeypatch.setattr(ViewEncoder, "encode", encode_once_the_next_is_ready)
    start(shard_size=11)
    assert batches == [2, 2, 2, 2, 2, 1]


def test_the_manifest_holds_every_setting(start, explainer, photos):
    options = {"method": "legrad", "osp": unghost.OSP(["dog", "sofa"], max_atoms=1)}
    manifest = start(**options).manifest
    alone = explainer.explain(photos / "0000.png", PROMPTS, **options)
    assert (manifest["format"], manifest["format_version"]) == ("unghost-run", 2)
    assert manifest["settings"] == alone.to_dict()["settings"]
    assert manifest["distractors"] == ["dog", "sofa"]
    assert manifest["removed"]["sheep"] == [list(each) for each in alone.removed[1]]


def test_a_changed_photo_is_not_passed_off_as_the_one_measured(start, photos):
    run = start()
    assert run.image("0002.png").tobytes() == Image.open(photos / "0002.png").tobytes()
    (photos / "0001.png").replace(photos / "0002.png")
    with pytest.raises(UnghostError, match="has changed since the run"):
        run.image("0002.png")


def test_daam_has_maps_but_no_presence(photos, tmp_path):
    from support.tiny_diffusion import BUILDERS

    explainer = unghost.Explainer.from_model(BUILDERS["sd1"](tmp_path / "model"))
    options = {"osp": unghost.OSP(["dog"])}
    run = unghost.run(explainer, f"{photos}/000[01].png", "cat", out=tmp_path / "out", **options)
    assert run.table.num_rows == 2
    assert [run.table[name].null_count for name in ("presence", "seen", "rival")] == [2] * 3
    alone = explainer.explain(photos / "0001.png", "cat", **options)
    np.testing.assert_allclose(run.map("0001.png", "cat"), alone.grids[0], atol=6e-4)


def test_a_run_opens_without_torch():
    script = """
import sys, unghost
run = unghost.load_run(sys.argv[1])
row = run.table.to_pylist()[0]
assert abs(run.map(row["image"], row["prompt"]).mean() - row["mean"]) < 1e-3
assert "torch" not in sys.modules
"""
    folder = Path(__file__).parents[1] / "release/stored/run"
    subprocess.run([sys.executable, "-c", script, folder], check=True)
