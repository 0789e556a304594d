"""The photos and maps that go into the page, within its budget of bytes."""

import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost._utils.plotting import base64_text
from unghost.report.source import Map, Row, Source

# Longest sides, with the base64 bytes that an everyday photo takes at each.
_THUMBNAIL_BYTES = {512: 40_000, 384: 25_000, 256: 12_000, 192: 7_500, 144: 4_500}
_QUALITY = 65
_RECORD_BYTES = 40  # the JSON around a map, a photo or an example
_ROWS_AT_ONCE = 1024


class Examples:
    """`rows` come most important first, and are taken until the budget is spent."""

    def __init__(self, source: Source, rows: Sequence[Row], budget: int) -> None:
        self._source, self._left = source, budget
        self.photos: list[list[Any]] = []
        self.thumbnails: list[str] = []
        self.records: list[list[Any]] = []
        self.grids: list[str] = []
        self.numbers: dict[tuple[str, str], int] = {}
        self.problems: list[str] = []
        self._photo_numbers: dict[str, int] = {}
        rows = list({key(row): row for row in rows}.values())
        self.wanted = len(rows)
        allowance = 0.7 * budget / max(1, len({row["image"] for row in rows}))
        fitting = (side for side, size in _THUMBNAIL_BYTES.items() if size <= allowance)
        self._side = next(fitting, min(_THUMBNAIL_BYTES))
        self._take(rows)

    def _take(self, rows: Sequence[Row]) -> None:
        with progress("Examples", len(rows), show=len(rows) > _ROWS_AT_ONCE) as advance:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                for row, maps in zip(some, self._source.maps(some), strict=True):
                    if self._left <= 0:
                        return
                    self._add(row, maps)
                advance(len(some))

    def _add(self, row: Row, maps: Sequence[Map | None]) -> None:
        self.numbers[key(row)] = len(self.records)
        self._left -= _RECORD_BYTES + len(row["prompt"])
        shown = [None if map is None else self._grid(map) for map in maps]
        figures = [_rounded(row[name]) for name in ("presence", "peak", "area")]
        photo = self._photo(row["image"])
        self.records.append([photo, row["prompt"], row["labelled"], *figures, shown])

    def _grid(self, map: Map) -> list[Any]:
        self.grids.append(base64_text(map.cells))
        self._left -= _RECORD_BYTES + len(self.grids[-1])
        return [len(self.grids) - 1, map.width, map.height, _rounded(map.peak), _rounded(map.area)]

    def _photo(self, name: str) -> int:
        if name not in self._photo_numbers:
            self._photo_numbers[name] = len(self.photos)
            size, buffer = (0, 0), io.BytesIO()
            try:
                photo = self._source.photo(name)
            except UnghostError as error:
                self.problems.append(str(error))
            else:
                photo.thumbnail((self._side, self._side), Image.Resampling.BICUBIC)
                photo.save(buffer, "webp", quality=_QUALITY, method=2)
                size = photo.size
            self.photos.append([name, *size])
            self.thumbnails.append(base64_text(buffer.getvalue()))
            self._left -= _RECORD_BYTES + len(name) + len(self.thumbnails[-1])
        return self._photo_numbers[name]


def key(row: Row) -> tuple[str, str]:
    return row["image"], row["prompt"]


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
