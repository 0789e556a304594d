"""Run folders with chosen numbers in them, written without a model."""

import csv
from pathlib import Path

import numpy as np
import pyarrow as pa

from unghost._utils.storage import Storage
from unghost.runs import manifest, shards


def write_run(
    folder,
    root,
    images,
    prompts,
    scores,
    labelled=None,
    *,
    grid=None,
    kept=True,
    rivals=None,
    distractors=None,
    classes=None,
    **settings,
):
    """`scores`, and any `labelled` and `rivals`, are [images, prompts]. Images are under `root`.

    Each map is `grid` times its score. By default only its top left quarter is lit.
    """
    place, scores = Storage(folder), np.asarray(scores, np.float32)
    grid = np.pad(np.ones((4, 4)), (0, 4)) if grid is None else grid
    settings = {"method": "densecam", "scale": "calibrated", "osp": {"max_atoms": 8}} | settings
    content = {
        "format": manifest.FORMAT,
        "format_version": manifest.FORMAT_VERSION,
        "model": {"name": "a/model", "revision": "abc123", "dtype": "float32", "fingerprint": "f"},
        "settings": {"threshold": 0.3} | settings,
        "prompts": prompts,
        "removed": {prompts[0]: [["sofa", 0.4]]},
        "distractors": distractors,
        "vocabulary": "v",
        "keep_maps": None if kept else 0,
        "root": str(root),
        "listed": len(images),
        "unlisted": [{"item": "<b>torn.jpg", "reason": "It is <i>truncated."}],
    }
    manifest.write(place, content if classes is None else content | {"classes": classes})
    for number, start in enumerate(range(0, len(images), 256)):
        part = slice(start, start + 256)
        flat = scores[part].ravel()
        owner, prompt = np.divmod(np.arange(flat.size), len(prompts))
        columns = {field.name: pa.nulls(flat.size, field.type) for field in shards.SCHEMA} | {
            "image": pa.array(images[part]).take(owner),
            "prompt": pa.array(prompts).take(prompt),
            "peak": pa.array(flat),
            "area": pa.array((flat > 0.3) * np.float32((grid > 0.3).mean())),
            "shard": pa.array(np.full(flat.size, number, np.int32)),
            "map_scale": pa.array(np.ones_like(flat)),
        }
        if settings["method"] != "daam":
            columns |= {"presence": pa.array(flat), "seen": pa.array(flat >= 0.5)}
        if rivals is not None:
            columns["rival"] = pa.array(rivals[part], pa.list_(pa.string())).flatten()
        if labelled is not None:
            columns["labelled"] = pa.array(
                np.asarray(labelled, float)[part].ravel(), from_pandas=True
            ).cast(pa.bool_())
        if kept:
            columns["map"] = pa.array(np.arange(flat.size, dtype=np.int32))
        maps = [flat[:, None, None].astype("<f2") * grid.astype("<f2")] if kept else []
        entries = [
            shards.ImageEntry(name, name, None, shards.checksum(Path(root, name).read_bytes()), "")
            for name in images[part]
        ]
        ledger = shards.Ledger(entries, [], flat.size)
        shards.commit(place, shards.pack(number, ledger, columns, maps))
    return folder


def read_csv(path):
    """A report's CSV, which must be safe in a spreadsheet, with its text as it was given."""
    assert Path(path).read_bytes().startswith(b"\xef\xbb\xbfimage,")
    with open(path, encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@"))] == []
    return [{name: cell.removeprefix("'") for name, cell in row.items()} for row in rows]
