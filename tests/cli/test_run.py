import json
import tarfile

import pytest

import unghost
from support.tiny_datasets import write_coco


@pytest.fixture
def photos(tmp_path):
    return write_coco(tmp_path / "data", images=4) / "images"


def test_the_summary_counts_bad_images_and_progress_gives_the_rate(run_cli, model_folder, photos):
    (photos / "bad.jpg").write_text("not an image")
    command = ["run", photos, "-p", "cat", "-p", "sheep", "--model", model_folder, "--out", "out"]
    first = run_cli(*command, "--shard-size", 2)
    assert first.status == 0
    assert first.out.startswith("Images: 4. Rows: 8. Skipped: 1. Shards: 3.\nSkipped bad.jpg: ")
    assert "images/s" in first.err
    summary = json.loads(run_cli(*command, "--json").out)
    assert (summary["rows"], summary["skipped_images"][0]["item"]) == (8, "bad.jpg")


def test_every_kind_of_input_gives_the_same_rows(run_cli, model_folder, photos, tmp_path):
    files = sorted(photos.iterdir())
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for file in files:
            archive.add(file, file.name)
    (tmp_path / "list.csv").write_text("path\n" + "\n".join(file.name for file in files))
    inputs = [
        [photos],
        [f"{photos}/*.png"],
        files,
        [photos.parent / "instances.json"],
        ["shard.tar"],
        ["list.csv", "--images", photos],
    ]
    columns = []
    for i, source in enumerate(inputs):
        assert run_cli("run", *source, "-p", "cat", "--model", model_folder, "--out", i).status == 0
        run = unghost.load_run(str(i))
        columns.append(run.table["presence"].to_pylist())
        assert run.image(run.table["image"][3].as_py()).size == (48, 36)
    assert len(set(columns[0])) == 4
    assert columns == [columns[0]] * len(inputs)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "no prompts"),
        (["-p", "cat", "--shard-size", 0], "shard_size"),
        (["-p", "cat", "--method", "legard"], "legrad"),
        (["-p", "cat", "--workers", 2], "ray"),
        (["-p", "cat", "--out", "nosuch://user:secret@bucket/run"], "nosuch://bucket/run"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(run_cli, photos, flags, named):
    result = run_cli("run", photos, "--model", "./absent", *flags)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert named in result.err
    assert "secret" not in result.err
