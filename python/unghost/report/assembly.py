"""What every report does: it fits its examples into a budget of bytes, and fills the template."""

import io
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from PIL import Image

from unghost._utils.claims import UNSEALED
from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost._utils.plotting import base64_text, finite, render
from unghost._utils.text import printable
from unghost.report.readers import Overlay, ResultsReader
from unghost.report.tally import ResultRow

MOST_SKIPPED = 1000
_TEMPLATE_BYTES = 40_000
# Longest sides, with the base64 bytes that an everyday photo takes at each.
_THUMBNAIL_BYTES = {512: 40_000, 384: 25_000, 256: 12_000, 192: 7_500, 144: 4_500}
_QUALITY = 65
_RECORD_BYTES = 40  # the JSON around a map or a photo
_ROWS_AT_ONCE = 1024
_Galleries = dict[str, list[ResultRow]]
_Key = Callable[[ResultRow], Hashable]  # tells a row that is in several galleries
_Record = Callable[[ResultRow], list[Any]]  # what the page says of a row


def page_html(
    results: ResultsReader,
    content: dict[str, Any],
    notes: Sequence[str],
    overall: _Galleries,
    per_prompt: list[_Galleries],
    key: _Key,
    record: _Record,
    budget: int,
) -> str:
    """`per_prompt` has the galleries of each of `content["prompts"]`."""
    content = content | {
        "kind": results.kind,
        "facts": list(_flat(results.facts)),
        "skipped": {"count": len(results.skipped), "first": results.skipped[:MOST_SKIPPED]},
        "method": results.method,
        "scale": results.scale,
        "arms": results.arms,
    }
    for prompt in content["prompts"]:  # so that they are counted
        prompt["galleries"] = {name: [0, []] for name in overall}
    rows = [*_by_rank([overall]), *_by_rank(per_prompt)]
    # Each place in a gallery is a number in a list.
    spent = _TEMPLATE_BYTES + len(json.dumps(content)) + 6 * len(rows)
    examples = _Examples(results, rows, key, record, budget - spent)
    for prompt, galleries in zip(content["prompts"], per_prompt, strict=True):
        prompt["galleries"] = examples.numbered(galleries)
    content |= {
        "galleries": examples.numbered(overall),
        "photos": examples.photos,
        "examples": examples.records,
        "notes": [*results.notes, *notes, *examples.notes(budget)],
    }
    return render(
        Path(__file__).parent / "report.html.j2",
        checksum=UNSEALED,
        kind=results.kind,
        title=f"{results.kind.capitalize()} report",
        model=printable(results.model),
        subject=printable(results.subject),
        content=finite(content),
        thumbnails=" ".join(examples.thumbnails),
        grids=" ".join(examples.grids),
    )


class _Examples:
    """The photos and maps of `rows`, the most important first, until the budget is spent."""

    def __init__(
        self,
        results: ResultsReader,
        rows: Sequence[ResultRow],
        key: _Key,
        record: _Record,
        budget: int,
    ) -> None:
        self._results, self._key, self._record, self._left = results, key, record, budget
        self.photos: list[list[Any]] = []
        self.thumbnails: list[str] = []
        self.records: list[list[Any]] = []
        self.grids: list[str] = []
        self._numbers: dict[Hashable, int] = {}
        self._problems: list[str] = []
        self._photo_numbers: dict[str, int] = {}
        rows = list({key(row): row for row in rows}.values())
        self._wanted = len(rows)
        allowance = 0.7 * budget / max(1, len({row["image"] for row in rows}))
        fitting = (side for side, size in _THUMBNAIL_BYTES.items() if size <= allowance)
        self._side = next(fitting, min(_THUMBNAIL_BYTES))
        self._take(rows)

    def numbered(self, galleries: _Galleries) -> dict[str, Any]:
        """Each gallery's full length, and its examples up to the first that did not fit."""
        numbered = {}
        for name, rows in galleries.items():
            numbers = [*(self._numbers.get(self._key(row)) for row in rows), None]
            numbered[name] = [len(rows), numbers[: numbers.index(None)]]
        return numbered

    def notes(self, budget: int) -> Iterator[str]:
        if len(self.records) < self._wanted:
            yield (
                f"To stay within {budget / 1e6:g} MB, this page holds {len(self.records):,} of "
                f"{self._wanted:,} examples, those at the head of each list. The counts cover "
                "every row."
            )
        if self._problems:
            yield (
                f"{len(self._problems):,} of {len(self.photos):,} photos could not be read. If "
                f"they have moved, name their folder with --images. The first: {self._problems[0]}"
            )

    def _take(self, rows: Sequence[ResultRow]) -> None:
        with progress("Examples", len(rows), show=len(rows) > _ROWS_AT_ONCE) as advance:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                for row, maps in zip(some, self._results.maps(some), strict=True):
                    if self._left <= 0:
                        return
                    self._add(row, maps)
                advance(len(some))

    def _add(self, row: ResultRow, maps: Sequence[Overlay | None]) -> None:
        self._numbers[self._key(row)] = len(self.records)
        record = [self._photo(row["image"]), *self._record(row)]
        self._left -= len(json.dumps(record))
        self.records.append([*record, [None if map is None else self._grid(map) for map in maps]])

    def _grid(self, map: Overlay) -> list[Any]:
        self.grids.append(base64_text(map.cells))
        self._left -= _RECORD_BYTES + len(self.grids[-1])
        return [len(self.grids) - 1, map.width, map.height, rounded(map.peak), rounded(map.area)]

    def _photo(self, name: str) -> int:
        if name not in self._photo_numbers:
            self._photo_numbers[name] = len(self.photos)
            size, buffer = (0, 0), io.BytesIO()
            try:
                photo = self._results.photo(name)
            except UnghostError as error:
                self._problems.append(str(error))
            else:
                photo.thumbnail((self._side, self._side), Image.Resampling.BICUBIC)
                photo.save(buffer, "webp", quality=_QUALITY, method=2)
                size = photo.size
            self.photos.append([name, *size])
            self.thumbnails.append(base64_text(buffer.getvalue()))
            self._left -= _RECORD_BYTES + len(name) + len(self.thumbnails[-1])
        return self._photo_numbers[name]


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _by_rank(groups: list[_Galleries]) -> Iterator[ResultRow]:
    """Every gallery's first row before any second, so that a tight budget is shared fairly."""
    names = groups[0] if groups else ()
    ranks = zip_longest(*(galleries[name] for name in names for galleries in groups))
    return filter(None, chain.from_iterable(ranks))


def _flat(facts: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name} ")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{name}".replace("_", " "), printable(text, 400)
