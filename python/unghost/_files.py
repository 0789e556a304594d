"""Writing results so that a crash or a full disk never leaves half a file."""

import csv
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from unghost._errors import UnghostError


def make_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UnghostError(
            f"Cannot make the folder {path} ({error.strerror}): choose another."
        ) from error
    return path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path, which takes `path`'s place once the block has succeeded."""
    path = Path(path).expanduser()
    partial = make_folder(path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        yield partial
        # Or a power cut could leave the new name on an empty file.
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise UnghostError(
            f"Cannot write {path} ({error.strerror}): make room or choose another place."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()


def write_json(path: str | os.PathLike[str], content: object) -> None:
    write_atomically(path, json_bytes(content))


def json_bytes(content: object) -> bytes:
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    # File names that are not UTF-8 reach us as lone surrogates, which JSON can only escape.
    return text.encode(errors="backslashreplace")


def write_csv(path: str | os.PathLike[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Stream rows that share their keys. Text that a spreadsheet would run gets a leading '."""
    with (
        replacing(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as stream,
    ):
        _write_rows(stream, rows)


def csv_bytes(rows: Iterable[Mapping[str, object]]) -> bytes:
    _write_rows(stream := io.StringIO(), rows)
    return stream.getvalue().encode(errors="backslashreplace")


def _write_rows(stream: TextIO, rows: Iterable[Mapping[str, object]]) -> None:
    writer = csv.writer(stream)
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(row)
        writer.writerow(map(_inert, row.values()))


def _inert(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def require_new(*paths: Path) -> None:
    """Called before the work starts, so that earlier results are never written over."""
    for path in paths:
        if path.expanduser().exists():
            raise UnghostError(f"{path} already exists: delete it, or choose another --out.")
