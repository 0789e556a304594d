"""A result's place is claimed before the work, and no file but our own is ever replaced.

A claim locks the place, checks it, and yields a scratch place to write to. Its files are moved in
when the block ends. A file is ours while it matches the checksum that we left: in the file itself
if it stands alone, and otherwise in a hidden record beside it.
"""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Literal

import xxhash

from unghost._utils.errors import UnghostError
from unghost._utils.lock import exclusive
from unghost._utils.storage import (
    Location,
    Storage,
    folder_on_trial,
    json_bytes,
    link_new,
    local_path,
    make_folder,
    replacing,
    writing,
)

UNSEALED = "0" * 16
_SEAL = re.compile(rb'checksum(?:": |=)"([0-9a-f]{16})"')
_SEAL_WITHIN = 512  # bytes from the start
_LONGEST_STEM_BYTES = 200
Writers = Mapping[str, tuple[str, Callable[[BinaryIO], object]]]
Replace = Literal["nothing", "ours", "anything"]


def seal(content: bytes, kind: str) -> bytes:
    """Fill in the `checksum` of `UNSEALED` that the content has near its start."""
    checksum = xxhash.xxh3_64_hexdigest(kind.encode() + content)
    return content.replace(UNSEALED.encode(), checksum.encode(), 1)


def is_sealed(path: Path, kind: str) -> bool:
    """Whether the file is of this kind, and just as `seal` left it."""
    with path.open("rb") as stream:
        if not (found := _SEAL.search(start := stream.read(_SEAL_WITHIN))):
            return False
        content = start + stream.read()
    return seal(content.replace(found[1], UNSEALED.encode(), 1), kind) == content


def remove_report(storage: Storage, name: str) -> None:
    """Of results that have changed, since it shows the old ones. One that was edited stays."""
    if storage.folder and (path := storage.folder / name).is_file() and not path.is_symlink():
        with writing(path):
            if is_sealed(path, "report"):
                path.unlink(missing_ok=True)


@contextmanager
def claim_file(
    path: Location, is_ours: Callable[[Path], bool] | None = None, flag: str = "--out"
) -> Iterator[Path]:
    """For one file on this machine. One that is there is refused, unless it `is_ours`."""
    target = local_path(path)
    if target.is_dir():
        raise UnghostError(f"{target} is a folder: name a file.")
    storage = Storage(target.parent)

    def is_there() -> bool:
        if not os.path.lexists(target):
            return False
        if is_ours is None:
            raise _exists(target, flag)
        with writing(target):
            if target.is_symlink() or not target.is_file() or not is_ours(target):
                raise _not_ours(target)
        return True

    def publish(scratch: Path) -> None:
        if is_there():
            with writing(target):
                (scratch / target.name).replace(target)
        elif not storage.add(target.name, scratch / target.name):
            raise _exists(target, flag)

    with _claim(storage, target.name, is_there, publish) as scratch:
        yield scratch / target.name


@contextmanager
def claim_folder(
    folder: Location, names: Sequence[str], replace: Replace = "nothing", *, record: bool = True
) -> Iterator[Path]:
    """For files in a folder or at a URL. The first of `names` marks the result as whole.

    With `record`, a later claim can tell that these files are ours.
    """
    result = _Result(Storage(folder), names, replace, record)
    with _claim(result.storage, names[0], result.earlier, result.publish) as scratch:
        yield scratch


@contextmanager
def _claim(
    storage: Storage, name: str, check: Callable[[], object], publish: Callable[[Path], None]
) -> Iterator[Path]:
    with exclusive(storage, _hidden(name, "lock"), _hidden(name, "lease")) as check_lock:
        check()
        if storage.folder is None:
            scratch = Path(tempfile.mkdtemp(prefix="unghost-"))
        else:
            scratch = storage.folder / _hidden(name, "partial")
            shutil.rmtree(scratch, ignore_errors=True)  # a killed writer's
            make_folder(scratch)
        try:
            yield scratch
            try:
                check_lock()
                publish(scratch)
            except UnghostError as error:
                kept = _keep(scratch, storage)
                raise UnghostError(f"{error} The finished result is in {kept}.") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _keep(scratch: Path, storage: Storage) -> str:
    """Beside its place or, if that cannot be reached, in this machine's temporary folder."""
    name = f"unghost-kept-{uuid.uuid4().hex[:8]}"
    if storage.folder is None:
        with suppress(UnghostError):
            if all(storage.add(f"{name}/{n}", file) for n, file in _files(scratch).items()):
                return f"{storage}/{name}"
    with writing(scratch):
        return str(scratch.rename(scratch.with_name(name)))


class _Result:
    """The record is written first, so the next claim knows what a killed writer left."""

    def __init__(
        self, storage: Storage, names: Sequence[str], replace: Replace, record: bool
    ) -> None:
        self.storage, self._names, self._replaces = storage, names, replace
        self._record, self._keeps_record = _hidden(names[0], "checksums"), record

    def earlier(self) -> list[str]:
        """The files that this result will replace, the first name first. Any other is refused."""
        finished, checksums = self._read_record()
        same_kind = set(checksums) <= set(self._names)
        may_go = not finished or (self._replaces == "ours" and same_kind)
        ours = self._unchanged(checksums) if may_go else []
        there = [name for name in self._names if self.storage.exists(name)]
        for name in there if self._replaces != "anything" else ():
            if not any(f"{each}/".startswith(f"{name}/") for each in ours):
                shown = f"{self.storage}/{name}"
                raise _not_ours(shown) if self._replaces == "ours" else _exists(shown)
        replaced = there if self._replaces == "anything" else ours
        return sorted(replaced, key=lambda name: name != self._names[0])

    def publish(self, scratch: Path) -> None:
        earlier, files, local = self.earlier(), _files(scratch), Storage(scratch)
        checksums = {name: local.checksum(name) for name in files}
        for name in earlier:
            self.storage.remove(name)
        self._write_record(False, checksums)
        for name in sorted(files, key=lambda name: name == self._names[0]):
            if not self.storage.add(name, files[name]):
                for each in (*self._unchanged(checksums), self._record):
                    if each != name:
                        self.storage.remove(each)
                raise _exists(f"{self.storage}/{name}")
        if self._keeps_record:
            self._write_record(True, checksums)
        else:
            self.storage.remove(self._record)

    def _unchanged(self, checksums: Mapping[str, str]) -> list[str]:
        # A record is only a file, and may name anything.
        own = (n for n in checksums if n.split("/")[0] in self._names and ".." not in n.split("/"))
        there = filter(self.storage.is_file, own)
        return [name for name in there if self.storage.checksum(name) == checksums[name]]

    def _write_record(self, finished: bool, checksums: Mapping[str, str]) -> None:
        self.storage.write(self._record, json_bytes({"finished": finished, "files": checksums}))

    def _read_record(self) -> tuple[bool, dict[str, str]]:
        """A damaged one vouches for nothing."""
        if self.storage.exists(self._record):
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(self.storage.read(self._record))
                return record["finished"], dict(record["files"])
        return True, {}


def require_writable(folder: Location) -> None:
    """Before the work whose results go to `write_numbered`, which needs no lock."""
    with folder_on_trial(local_path(folder)):
        pass


def write_numbered(
    folder: Location,
    stem: str,
    files: Writers,
    summary: Mapping[str, Any],
    *,
    ascii_only: bool = False,
) -> dict[str, Any]:
    """Write all or none, under the first of stem, stem-2, ... that nothing has taken.

    `files` gives each kind a suffix and a writer. The summary gains their paths, is written last
    as JSON, and is returned.
    """
    place, suffixes = local_path(folder), {k: end for k, (end, _) in files.items()}
    suffixes["json"] = ".json"
    with (
        folder_on_trial(place),
        writing(place / _shortened(stem)),
        tempfile.TemporaryDirectory(".unghost-partial", ".", place) as scratch,
    ):
        for kind, (_, write) in files.items():
            with replacing(Path(scratch, kind)) as path, path.open("wb") as stream:
                write(stream)
        for number in count(1):
            name = _shortened(stem) + (f"-{number}" if number > 1 else "")
            paths = {kind: place / (name + end) for kind, end in suffixes.items()}
            if any(map(os.path.lexists, paths.values())):
                continue
            content = {**summary, "files": {kind: str(path) for kind, path in paths.items()}}
            with replacing(Path(scratch, "json")) as path:
                path.write_bytes(json_bytes(content, ascii_only))
            if _link_all({Path(scratch, kind): path for kind, path in paths.items()}):
                break
    return content


def _link_all(paths: Mapping[Path, Path]) -> bool:
    linked: list[Path] = []
    try:
        for source, path in paths.items():
            if not link_new(source, path):
                return False
            linked.append(path)
        linked.clear()
        return True
    finally:
        for path in linked:
            path.unlink()


def _files(scratch: Path) -> dict[str, Path]:
    found = sorted(p for p in scratch.rglob("[!.]*") if p.is_file())
    return {path.relative_to(scratch).as_posix(): path for path in found}


def _shortened(name: str) -> str:
    return name.encode(errors="replace")[:_LONGEST_STEM_BYTES].decode(errors="ignore")


def _hidden(name: str, role: str) -> str:
    return f".{_shortened(name)}.unghost-{role}"


def _exists(path: object, flag: str = "--out") -> UnghostError:
    return UnghostError(f"{path} already exists: delete it, or choose another {flag}.")


def _not_ours(path: object) -> UnghostError:
    return UnghostError(
        f"{path} already exists, and unghost did not write it as it is now: delete it, or choose "
        "another place."
    )
