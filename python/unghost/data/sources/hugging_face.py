"""An object of the datasets library as a table whose images are all in files.

A run may end in another process than it began, and its report is made in a third. So a row points
at its bytes in the library's own Arrow file. What is in no file, being streamed or in memory, is
copied to the cache as it passes: a stream need not give the same rows twice.
"""

import io
import os
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import xxhash
from PIL import Image

from unghost._utils import cache
from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost._utils.storage import is_url
from unghost.data.images import load_image
from unghost.data.remote import public
from unghost.data.sources.columns import Kind, Picture, Table

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_AT_ONCE = 256


class HuggingFaceDataset(Protocol):
    """A ``datasets.Dataset`` or ``datasets.IterableDataset``."""

    @property
    def features(self) -> Any: ...


def is_hugging_face(data: object) -> "TypeGuard[HuggingFaceDataset]":
    # A caller who holds one has imported the library. A project may have its own of that name.
    names = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    library = sys.modules.get("datasets")
    is_the_library = hasattr(library, "IterableDatasetDict")
    return is_the_library and isinstance(data, tuple(getattr(library, name) for name in names))


def open_object(data: Any, image_root: str | None = None) -> "ObjectTable":
    if isinstance(data, Mapping):
        first = next(iter(data), "train")
        raise UnghostError(
            f"A {type(data).__name__} holds the splits {', '.join(map(str, data))}; pass one of "
            f"them, as in dataset[{str(first)!r}]."
        )
    is_stream = isinstance(data, sys.modules["datasets"].IterableDataset)
    return (_Stream if is_stream else _Arrow)(data, image_root)


def copies_folder() -> Path:
    return cache.default_folder().absolute() / "images"


def keep(content: bytes) -> str:
    """The path of a copy in the cache. Equal bytes are kept once."""
    name = xxhash.xxh3_128_hexdigest(content)
    path = copies_folder() / name[:2] / name
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        if not (path.is_file() and path.read_bytes() == content):
            copies_folder().mkdir(0o700, parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            try:
                partial.write_bytes(content)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise UnghostError(
            f"The dataset's images are in no file, and cannot be copied to {copies_folder()} "
            f"({error.strerror}); point UNGHOST_CACHE_DIR at a disk with room, or pass the "
            "dataset's Parquet files, which are read in place."
        ) from error
    return str(path)


class ObjectTable(Table):
    def __init__(self, data: Any, image_root: str | None) -> None:
        self._data = data
        self.shown = f"The {type(data).__name__}"
        self.name = "/".join(map(str, filter(None, (data.info.dataset_name, data.split))))
        self.root = image_root or os.getcwd()
        self.features = data.features.to_dict() if data.features else {}
        if data.features:
            self.describe_schema(data.features.arrow_schema)

    def place(self, row: int) -> str:
        return f"row {row}"

    def _require_stored_colours(self, column: str) -> None:
        if (mode := self.features.get(column, {}).get("mode")) not in (None, "RGB", "RGBA"):
            raise UnghostError(
                f"{self.shown} converts {column!r} to mode {mode!r} when it is read, but images "
                "are taken as they are stored; convert them with map(), or drop the mode."
            )

    def _by_path(self, column: str, path: str | None) -> Picture | None:
        if not path:
            return None
        # A column of plain text may hold anybody's URLs, which the library would not fetch either.
        if not is_url(path) or self.features.get(column, {}).get("_type") != "Image":
            return Picture(path, None, path)
        from datasets.utils.file_utils import xopen

        # As the library would on reading the row: streamed folders and archives give such paths.
        try:
            with xopen(path, "rb") as stream:
                content = stream.read()
        except (OSError, ValueError, ImportError) as error:
            raise UnghostError(
                f"{self.shown} has an image at {public(path)!r} that cannot be read "
                f"({type(error).__name__}); check your access to it, or filter its row out."
            ) from error
        return Picture(keep(content), None, path)


class _Arrow(ObjectTable):
    def __init__(self, data: Any, image_root: str | None) -> None:
        super().__init__(data, image_root)
        if data.format["type"] == "custom":
            raise UnghostError(
                f"{self.shown} has a transform, but images are taken as they are stored; apply it "
                "with map(), or pass dataset.with_format(None)."
            )
        self._mapped: dict[int, str] = {}
        self._confirmed: dict[int, bool] = {}
        for block in chain.from_iterable(getattr(data.data, "blocks", [[data.data]])):
            chunks = (c for column in block.table.columns for c in column.chunks[:1])
            for buffer in filter(None, chain.from_iterable(chunk.buffers() for chunk in chunks)):
                if path := getattr(block, "path", None):
                    self._mapped[_whole(buffer).address] = os.path.abspath(path)

    def rows(self, pictures: Sequence[str], others: Sequence[str]) -> Iterator[dict[str, Any]]:
        self._require_stored_colours(pictures[0])
        # Arrow's batches are views of the files, in the order of any filter, shuffle or selection.
        for batch in self._data.with_format("arrow").iter(_ROWS_AT_ONCE):
            cells = {name: batch[name].to_pylist() for name in others}
            for name in pictures:
                cells[name] = [
                    p for chunk in batch[name].chunks for p in self._pictures(name, chunk)
                ]
            for values in zip(*cells.values(), strict=True):
                yield dict(zip(cells, values, strict=True))

    def _pictures(self, column: str, cells: "pa.Array") -> Iterator[Picture | None]:
        import pyarrow as pa

        if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            yield from (self._by_path(column, path) for path in cells.to_pylist())
            return
        fields = {"bytes": cells}
        if pa.types.is_struct(cells.type):
            fields = dict(zip((field.name for field in cells.type), cells.flatten(), strict=True))
        paths = fields["path"].to_pylist() if "path" in fields else [None] * len(cells)
        contents = fields["bytes"]
        for row, (path, filled) in enumerate(
            zip(paths, contents.is_valid().to_pylist(), strict=True)
        ):
            if not filled:
                yield self._by_path(column, path)
            else:
                in_file = self._in_file(contents, row)
                file, span = in_file or (keep(contents[row].as_py()), None)
                yield Picture(file, span, path)

    def _in_file(self, contents: "pa.Array", row: int) -> tuple[str, tuple[int, int]] | None:
        """Found by address, so that the image is not paged in."""
        import pyarrow as pa

        if not (width := {pa.binary(): "i", pa.large_binary(): "q"}.get(contents.type)):
            return None
        _, offsets, values = contents.buffers()
        if not values or not (path := self._mapped.get((whole := _whole(values)).address)):
            return None
        place = contents.offset + row
        start, end = memoryview(offsets).cast("B").cast(width)[place : place + 2]  # type: ignore[call-overload]
        offset = values.address - whole.address + start
        if whole.address not in self._confirmed:  # the file may be gone or new since it was mapped
            self._confirmed[whole.address] = _holds(path, whole.size, offset, contents[row].as_py())
        return (path, (offset, end - start)) if self._confirmed[whole.address] else None


def _whole(buffer: "pa.Buffer") -> "pa.Buffer":
    return buffer if buffer.parent is None else _whole(buffer.parent)


def _holds(path: str, size: int, offset: int, content: bytes) -> bool:
    if not (os.path.isfile(path) and os.path.getsize(path) == size):
        return False
    with open(path, "rb") as stream:
        stream.seek(offset)
        return stream.read(len(content)) == content


class _Stream(ObjectTable):
    def __init__(self, data: Any, image_root: str | None) -> None:
        from datasets import Image as Feature

        super().__init__(data, image_root)
        data = data.with_format(None)
        for name, feature in (data.features or {}).items():
            if isinstance(feature, Feature):
                data = data.cast_column(name, Feature(decode=False))
        self._rows: Iterator[dict[str, Any]] = iter(data)
        if not data.features:  # as after map(): the first row has to tell
            if (first := next(self._rows, None)) is None:
                raise UnghostError(f"{self.shown} has no rows; check its filters.")
            self._rows = chain([first], self._rows)
            self.kinds = {name: _kind(cell) for name, cell in first.items()}
            self.objects = {name: _keys(cell) for name, cell in first.items()}

    def rows(self, pictures: Sequence[str], others: Sequence[str]) -> Iterator[dict[str, Any]]:
        self._require_stored_colours(pictures[0])
        with progress("Copying the stream", None, unit="images") as advance:
            for row in self._rows:
                yield {name: row.get(name) for name in others} | {
                    name: self._picture(name, row.get(name), name != pictures[0])
                    for name in pictures
                }
                advance(1)

    def _picture(self, column: str, cell: Any, is_mask: bool) -> Picture | None:
        if isinstance(cell, Image.Image):  # filter() and map() leave images decoded
            content = io.BytesIO()
            pixels = cell.convert("I;16") if cell.mode == "I" else cell
            (pixels if is_mask else load_image(cell)).save(content, "PNG", compress_level=1)
            cell = {"bytes": content.getvalue(), "path": getattr(cell, "filename", None)}
        if not isinstance(cell, dict):
            cell = {"path" if isinstance(cell, str) else "bytes": cell}
        if not isinstance(cell.get("bytes"), bytes | bytearray):
            return self._by_path(column, cell.get("path"))
        return Picture(keep(bytes(cell["bytes"])), None, cell.get("path"))


def _kind(cell: Any) -> Kind:
    if isinstance(cell, Image.Image) or (isinstance(cell, dict) and "bytes" in cell):
        return "image"
    return "bytes" if isinstance(cell, bytes) else "text" if isinstance(cell, str) else "other"


def _keys(cell: Any) -> list[str]:
    record = cell[0] if isinstance(cell, list) and cell else cell
    return list(record) if isinstance(record, dict) else []
