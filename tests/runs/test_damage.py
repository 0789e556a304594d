"""A damaged shard is never read as real, and the next run makes it again."""

import random
import re
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import unghost
from support.runs import results, snapshot
from unghost import UnghostError, UnghostWarning
from unghost._utils.storage import Storage
from unghost.report.page import write_report
from unghost.runs.shelf import Shelf

STORED = Path(__file__).parents[1] / "release/stored"


def zero(file, start, end=None):
    content = bytearray(file.read_bytes())
    content[start:end] = bytes(len(content[start:end]))
    file.write_bytes(content)


DAMAGE = {
    "deleted": Path.unlink,
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:140]),
    "zeroed": lambda file: zero(file, 0),
    "zeroed after its start": lambda file: zero(file, 128, 1024),
    "another shard's": lambda file: shutil.copy(str(file).replace("01.", "02."), file),
}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *product(["_maps/part-000001.npy", "part-000001.parquet"], DAMAGE),
        *product(["_label_maps/part-000001.npy"], ["deleted", "zeroed after its start"]),
    ],
)
def test_damage_is_named_and_mended(again, tmp_path, name, damage):
    out = tmp_path / "out"
    again(compare=False)
    expected = results(out)
    DAMAGE[damage](out / name)
    run = unghost.load_run(out)
    uses = [lambda: run.label_map("0004.png")]
    if not name.startswith("_label"):
        uses = [lambda: run.map("0004.png", "cat"), lambda: write_report(out)]
    if name.endswith("parquet"):
        uses += [lambda: run.table, lambda: run.dataset]
    for use in uses:
        with pytest.raises(UnghostError, match=f"{name} is (missing|damaged).*repeat the run's"):
            use()
    assert run.map("0000.png", "cat").max() == 1
    with pytest.warns(UnghostWarning, match=f"out: {name}. Their images"):
        assert again(compare=False) == 3
    assert results(out) == expected


def test_any_changed_bit_of_a_parquet_file_is_found(start, tmp_path):
    start(shard_size=11)
    file, rng = tmp_path / "out/part-000000.parquet", random.Random(0)
    content = file.read_bytes()
    for place in [*rng.sample(range(len(content)), 150), *range(-12, 4)]:
        changed = bytearray(content)
        changed[place] ^= 1 << rng.randrange(8)
        file.write_bytes(changed)
        with pytest.raises(UnghostError, match=r"part-000000\.parquet is damaged"):
            _ = unghost.load_run(tmp_path / "out").table


def test_a_shard_that_the_user_has_annotated_is_not_deleted(start, tmp_path):
    start()
    file = tmp_path / "out/part-000001.parquet"
    pd.read_parquet(file).assign(note="mine").to_parquet(file)
    before = snapshot(tmp_path / "out")
    with pytest.raises(UnghostError, match=r"000001\.parquet was not written by the run"):
        start()
    assert snapshot(tmp_path / "out") == before


def test_damage_after_a_check_is_found(again, tmp_path, monkeypatch):
    monkeypatch.setattr("unghost.runs.stamps._TICK_NS", 0)
    again(compare=False)
    again(compare=False)
    zero(tmp_path / "out/_maps/part-000000.npy", -20)
    with pytest.warns(UnghostWarning, match="_maps/part-000000"):
        assert again() == 3


def test_a_storage_that_fails_is_not_taken_for_damage(start, tmp_path, monkeypatch):
    start()
    before, filesystem = snapshot(tmp_path / "out"), type(Storage(tmp_path).filesystem)
    real = filesystem.open

    def flaky(self, path, *how):
        if path.endswith("part-000001.npy"):
            raise TimeoutError("timed out")
        return real(self, path, *how)

    with monkeypatch.context() as patch:
        patch.setattr(filesystem, "open", flaky)
        with pytest.raises(UnghostError, match=r"Cannot read .*timed out"):
            start()
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["run", "run-raw", "run-daam"])
def test_zeroed_maps_of_the_first_release_are_told_by_their_rows(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    rows = unghost.load_run(folder).table.to_pylist()
    row = max((r for r in rows if r["map"] is not None), key=lambda row: row["peak"])
    for number in {each["shard"] for each in rows}:
        Shelf(Storage(folder), unghost.load_run(folder).manifest).array(number, "_maps")
    zero(folder / (file := f"_maps/part-{row['shard']:06}.npy"), 128)
    assert not np.load(folder / file).any()
    with pytest.raises(UnghostError, match=re.escape(f"{file} is damaged")):
        unghost.load_run(folder).map(row["image"], row["prompt"])
