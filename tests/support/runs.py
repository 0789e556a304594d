"""Comparing the folders of runs, and breaking a run."""

import io
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq

import unghost
from unghost._utils.storage import Storage
from unghost.runs import driver

_OF_THE_SHARDS = ("shards", "first_free", "skipped_checksum")


def results(folder):
    """The bytes of every shard's rows and maps."""
    folder = Path(folder)
    files = {str(p.relative_to(folder)): p.read_bytes() for p in sorted(folder.rglob("part-*"))}
    assert files
    return files


def stamps(folder):
    """What changes when a finished shard is written again."""
    files = list(Path(folder).glob("part-*.parquet"))
    files += [file.parent / "_maps" / f"{file.stem}.npy" for file in files]
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def start_doomed_actor(marker, shard, *arguments):
    """From this shard on, the second node's actor hangs in its task, and says so in `marker`."""
    import ray

    worker, here = driver._start_worker(*arguments), ray.get_runtime_context().get_node_id()
    (resources,) = [node["Resources"] for node in ray.nodes() if node["NodeID"] == here]

    def work(parcel):
        task, _ = parcel
        if task.number >= shard and "node:__internal_head__" not in resources:
            marker.touch()
            time.sleep(600)
        while task.number >= shard and not marker.exists():
            time.sleep(0.05)
        return worker(parcel)

    return work


def snapshot(out):
    """The bytes of every file but the lock's."""
    place = Storage(out)
    paths = place.filesystem.find(place.root)
    return {p: place.filesystem.cat_file(p) for p in paths if not p.endswith(".lock")}


def stored_rows(out):
    """Each row with its map, as a program without unghost reads them."""
    place = Storage(out)
    for name in place.names():
        if name.endswith(".parquet"):
            for row in pq.read_table(io.BytesIO(place.read(name))).to_pylist():
                maps = np.load(io.BytesIO(place.read(f"_maps/part-{row['shard']:06}.npy")))
                yield row, None if row["map"] is None else maps[row["map"]] * row["map_scale"]


def outcome(out):
    """All that a run says, but for shard numbers and order. Runs of `batch_size=1` agree in it."""
    run, place, stored = unghost.load_run(out), Storage(out), list(stored_rows(out))
    assert run.table.to_pylist() == [row for row, _ in stored]
    assert run.dataset.to_table().to_pylist() == [row for row, _ in stored]
    images = {}
    for row, grid in stored:
        if grid is not None:
            np.testing.assert_allclose(run.map(row["image"], row["prompt"]), grid, rtol=1e-3)
        facts = row | {"shard": None, "map": None if grid is None else grid.tolist()}
        images.setdefault(row["image"], []).append(facts)
    for image, facts in images.items():
        facts.append(run.image(image).tobytes())
        if run.manifest["segment"]:
            labels, prompts = run.label_map(image)
            facts += [labels.tolist(), prompts]
    listed = place.read("_skipped.csv").splitlines() if place.exists("_skipped.csv") else []
    arrays = (f"{folder}/{n}" for folder in ("_maps", "_label_maps") for n in place.names(folder))
    return {
        "images": images,
        "arrays": sum(len(np.load(io.BytesIO(place.read(name)))) for name in arrays),
        "skipped": (sorted((each.item, each.reason) for each in run.skipped), sorted(listed)),
        "summary": run.summary | {"shards": None},
        "manifest": {k: v for k, v in run.manifest.items() if k not in _OF_THE_SHARDS},
    }


class Killed(BaseException):
    pass


@contextmanager
def killed_after(changes):
    """From then on nothing is written or deleted, as after `kill -9`. Yields the changes left."""
    left = [changes]

    def mortal(change):
        def call(place, name, *content):
            if "lease" not in name:  # a dead process's is taken over
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
            change(place, name, *content)

        return call

    with (
        patch.object(Storage, "write", mortal(Storage.write)),
        patch.object(Storage, "remove", mortal(Storage.remove)),
        suppress(Killed),
    ):
        yield left


def assert_rows_have_their_own_maps(out):
    """Of a run that was killed, with calibrated maps. It may refuse to be read."""
    stored = [(row, grid) for row, grid in stored_rows(out) if grid is not None]
    for row, grid in stored:
        np.testing.assert_allclose(
            [grid.max(), grid.mean()], [row["peak"], row["mean"]], 2e-3, 1e-7
        )
    try:
        run = unghost.load_run(out)
        rows = run.table.to_pylist()
    except unghost.UnghostError as error:
        if "half way" not in str(error):
            raise
        return
    assert len({(row["image"], row["prompt"]) for row in rows}) == len(rows)
    for row in (row for row in rows if row["map"] is not None):
        np.testing.assert_allclose(
            run.map(row["image"], row["prompt"]).mean(), row["mean"], 2e-3, 1e-7
        )
