"""Whatever happens between runs, the outcome is a fresh run's, or a refusal that changed nothing.

Set UNGHOST_TEST_SEEDS for more seeds.
"""

import io
import json
import os
import random
import shutil
import tarfile
import uuid
from pathlib import Path

import pytest
from PIL import Image

from support.runs import assert_rows_have_their_own_maps, killed_after, snapshot
from unghost import UnghostError
from unghost._utils import lock
from unghost._utils.storage import Storage
from unghost.runs import stamps

CLASSES = ("cat", "bus", "sheep")
KINDS = ("folder", "manifest", "paths", "tar")


class Dataset:
    """Each change returns how many images it leaves to measure, or None if it may be refused."""

    def __init__(self, folder, kind, rng):
        self.root, self.kind, self.rng, self.names = folder / "data", kind, rng, iter(range(999))
        self.anchor = self.write(self.new_name(), self.photo())  # so that one image always reads
        # By the photo's bytes. The anchor is listed first with all, so the plan stays the same.
        self.own = {(self.root / self.anchor).read_bytes(): ["dog", "tree"]}
        for _ in range(6):
            self.add()

    def photo(self):
        Image.frombytes("RGB", (6, 6), self.rng.randbytes(108)).save(saved := io.BytesIO(), "BMP")
        return saved.getvalue()

    def new_name(self):
        (folder := self.root / self.rng.choice(CLASSES)).mkdir(parents=True, exist_ok=True)
        return folder / f"{next(self.names)}.bmp"

    def write(self, file, content):
        """As `cp -p` of a file of the same age."""
        file.write_bytes(content)
        os.utime(file, (1e9, 1e9))
        return file.relative_to(self.root)

    def files(self):
        return sorted(self.root.rglob("*.bmp"))

    def any(self):
        others = [file for file in self.files() if file != self.root / self.anchor]
        return self.rng.choice(others) if others else self.root / self.write(self.new_name(), b"")

    def add(self):
        self.write(self.new_name(), self.photo())
        return 1

    def add_bad(self):
        self.write(self.new_name(), self.rng.choice([b"", b"not an image", self.photo()[:80]]))
        return 0

    def copy(self):
        self.write(self.new_name(), self.any().read_bytes())
        return 1

    def edit(self):
        self.write(self.any(), self.photo())
        return 1

    def rename(self):
        self.any().rename(self.new_name())
        return 0

    def swap(self):
        first, second = self.any(), self.any()
        contents = first.read_bytes(), second.read_bytes()
        self.write(first, contents[1]), self.write(second, contents[0])
        return 0

    def move(self):
        old, self.root = self.root, self.root.with_name(f"data {next(self.names)}")
        shutil.copytree(old, self.root)
        shutil.rmtree(old)
        return 0

    def delete(self):
        self.any().unlink()

    def spoil(self):
        self.write(self.any(), b"spoilt")

    def ask(self):
        self.own[self.any().read_bytes()] = self.rng.sample(["dog", "tree", "cat"], 2)

    def given(self):
        files = self.files()
        if self.kind == "folder":
            return {"images": self.root, "folder_labels": True}
        self.rng.shuffle(files)
        files.sort(key=lambda file: file != self.root / self.anchor)
        if self.kind == "paths":
            return {"images": files}
        names = [file.relative_to(self.root).as_posix() for file in files]
        if self.kind == "tar":
            with tarfile.open(self.root / "all.tar.gz", "w:gz") as archive:
                for file, name in zip(files, names, strict=True):
                    archive.add(file, name)
            return {"images": self.root / "all.tar.gz"}
        lines = (
            {"image": name, "labels": [f.parent.name], "prompts": self.own.get(f.read_bytes(), [])}
            for f, name in zip(files, names, strict=True)
        )
        (self.root / "list.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return {"images": self.root / "list.jsonl"}


def damage(place, rng):
    paths = sorted(p for p in snapshot(place.location) if Path(p).name.startswith(("part", "_st")))
    content = bytearray(place.filesystem.cat_file(path := rng.choice(paths)))
    place.filesystem.rm_file(path)
    at = rng.randrange(len(content) + 1)
    changed = [content[:at], content[:at] + bytes(len(content) - at), None]
    if (kept := rng.choice(changed)) is not None:
        place.filesystem.pipe_file(path, bytes(kept))


@pytest.mark.filterwarnings("ignore::unghost.UnghostWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("UNGHOST_TEST_SEEDS", "4"))))
def test_the_outcome_is_that_of_a_fresh_run(again, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(lock, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(stamps, "_TICK_NS", 2 * 10**7)  # so that stamps are in use
    rng, remote = random.Random(seed), (seed + seed // len(KINDS)) % 2
    data = Dataset(tmp_path, KINDS[seed % len(KINDS)], rng)
    out = f"memory://{uuid.uuid4().hex}" if remote else "out"
    place, fixed = (
        Storage(out if remote else tmp_path / out),
        {"keep_maps": rng.choice([None, 1, 0])},
    )
    again(out, compare=False, **data.given(), **fixed)
    harmless = [data.add, data.add_bad, data.copy, data.rename, data.swap, data.move]
    lossy = [data.delete, data.spoil, data.ask]
    for _ in range(3):
        # An edited photo is a lost one if it is renamed, swapped or moved too.
        pool = rng.choice([harmless, [data.edit, data.add], [*harmless, *lossy, data.edit]])
        may_refuse, most, is_whole = data.delete in pool, 0, True
        for _ in range(rng.randrange(1, 4)):
            most += sum(rng.choice(pool)() or 0 for _ in range(rng.randrange(1, 4)))
            if rng.random() < 0.25:
                damage(place, rng)
                is_whole = False
            if rng.random() < 0.6:
                with killed_after(rng.randrange(14)):
                    again(out, compare=False, prune=may_refuse, **data.given(), **fixed)
                if is_whole:
                    assert_rows_have_their_own_maps(place.location)
        options, before = (
            data.given() | fixed | {"shard_size": rng.choice([2, 5])},
            snapshot(place.location),
        )
        try:
            measured = again(out, **options)
        except UnghostError as error:
            if not (may_refuse and "--prune" in str(error)):
                raise
            assert snapshot(place.location) == before
            measured = again(out, prune=True, **options)
        assert measured <= most or may_refuse or not is_whole
