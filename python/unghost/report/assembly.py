"""What every report does: it fits its examples into a budget of bytes, and fills the template."""

import io
import json
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from unghost._utils.claims import UNSEALED, claim_file, is_sealed, seal
from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost._utils.plotting import base64_text, finite, render
from unghost._utils.storage import Location, is_url, write_atomically
from unghost._utils.text import printable
from unghost.report.findings import Findings
from unghost.report.readers import Overlay, ResultsReader
from unghost.report.tally import Leaders, Ranking, ResultRow

PAGE_BYTES = 40_000_000
MOST_PROMPTS = 20_000
MOST_SKIPPED = 1000
FINDINGS_SHARE = 4  # they may take a quarter of the page
_FIRST_RELEASE = b'<!doctype html>\n<html lang="en" data-generator="unghost report">'
_TEMPLATE_BYTES = 50_000
# Longest sides, with the base64 bytes that an everyday photo takes at each.
_THUMBNAIL_BYTES = {512: 40_000, 384: 25_000, 256: 12_000, 192: 7_500, 144: 4_500}
_QUALITY = 65
_RECORD_BYTES = 40  # the JSON around a map or a photo
_ROWS_AT_ONCE = 1024
_Galleries = dict[str, Ranking]


@dataclass(frozen=True)
class Lists:
    """What one pass over the rows found, and how the page treats a row."""

    overall: dict[str, Leaders]
    per_prompt: dict[str, Leaders]
    listed: Sequence[int]  # the group of each of the page's prompts
    findings: Findings
    key: Callable[[ResultRow], Hashable]  # tells a row that is in several galleries
    record: Callable[[ResultRow], list[Any]]  # what the page says of a row
    rows_of: Callable[[pa.Array], Iterable[pa.Table]]  # all rows of these images
    badness: Callable[[pa.Table], np.ndarray]  # orders an image's rows in a search


def check_images(images: Location | None) -> None:
    if images is not None and not is_url(images) and not Path(images).expanduser().is_dir():
        raise UnghostError(f"{os.fspath(images)} is not a folder: check --images.")


def page_path(out: Location) -> Path:
    if is_url(out):
        raise UnghostError("--out is a URL: give a file on this machine.")
    return Path(out).expanduser()


@contextmanager
def claim_page(path: Path) -> Iterator[Callable[[str], None]]:
    """Yields the function that takes the page's HTML."""
    with claim_file(path, _is_report) as scratch:
        yield lambda html: write_atomically(scratch, seal(html.encode(), "report"))


@contextmanager
def claim_csv(path: Location | None, prompts: Sequence[str], page: Path) -> Iterator[Path | None]:
    if path is None:
        if prompts:
            raise UnghostError("--prompt chooses the rows of --csv: give --csv FILE too.")
        yield None
    elif os.path.abspath(os.path.expanduser(path)) == os.path.abspath(page):
        raise UnghostError("--csv is the page's own path: choose another.")
    else:
        with claim_file(path, flag="--csv") as scratch:
            yield scratch


def _is_report(path: Path) -> bool:
    """A page of 0.1.0 has no checksum, and is known by its start."""
    with path.open("rb") as stream:
        return stream.read(len(_FIRST_RELEASE)) == _FIRST_RELEASE or is_sealed(path, "report")


def page_html(
    results: ResultsReader,
    content: dict[str, Any],
    notes: Sequence[str],
    lists: Lists,
    top: int,
    budget: int,
) -> str:
    (overall,) = _galleries(lists.overall, [0])
    per_prompt = _galleries(lists.per_prompt, lists.listed)
    content = content | {
        "kind": results.kind,
        "facts": list(_flat(results.facts)),
        "skipped": {"count": len(results.skipped), "first": results.skipped[:MOST_SKIPPED]},
        "method": results.method,
        "scale": results.scale,
        "arms": results.arms,
        "findings": lists.findings.content(),
    }
    for prompt in content["prompts"]:  # so that they are counted
        prompt["galleries"] = {name: [0, []] for name in overall}
    rows = [*_by_rank([overall]), *_by_rank(per_prompt)]
    # Each place in a gallery is a number in a list.
    spent = _TEMPLATE_BYTES + len(json.dumps(content)) + 6 * len(rows)
    examples = _Examples(results, rows, lists, budget - spent)
    has_worst = examples.add_worst(top)
    for prompt, galleries in zip(content["prompts"], per_prompt, strict=True):
        prompt["galleries"] = examples.numbered(galleries)
    content |= {
        "galleries": examples.numbered(overall),
        "photos": examples.photos,
        "worst_per_photo": top if has_worst else None,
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
        lists: Lists,
        budget: int,
    ) -> None:
        self._results, self._lists, self._key, self._left = results, lists, lists.key, budget
        self.photos: list[list[Any]] = []
        self.thumbnails: list[str] = []
        self.records: list[list[Any]] = []
        self.grids: list[str] = []
        self._numbers: dict[Hashable, int] = {}
        self._problems: list[str] = []
        self._photo_numbers: dict[str, int] = {}
        rows = list({lists.key(row): row for row in rows}.values())
        self._wanted = len(rows)
        allowance = 0.7 * budget / max(1, len({row["image"] for row in rows}))
        fitting = (side for side, size in _THUMBNAIL_BYTES.items() if size <= allowance)
        self._side = next(fitting, min(_THUMBNAIL_BYTES))
        self._take(rows)

    def add_worst(self, most: int) -> bool:
        """Each photo gains its worst rows, for a search, and its number of rows. Did all fit?"""
        images, leaders = pa.array(list(self._photo_numbers), pa.string()), Leaders(most)
        for rows in filter(len, self._lists.rows_of(images)):
            photos = pc.index_in(rows["image"], images).to_numpy().astype(np.int64)
            leaders.add(rows, photos, np.nan_to_num(self._lists.badness(rows), nan=-1))
        rankings = leaders.rankings(range(len(images)))
        for photo, ranking in zip(self.photos, rankings, strict=True):
            photo.append(ranking.total)
        ranked = _by_rank([{"worst": ranking} for ranking in rankings])
        self._take(new := [row for row in ranked if self._key(row) not in self._numbers])
        return all(self._key(row) in self._numbers for row in new)

    def numbered(self, galleries: _Galleries) -> dict[str, Any]:
        """Each gallery's full length, and its examples up to the first that did not fit."""
        numbered = {}
        for name, (rows, total) in galleries.items():
            numbers = [*(self._numbers.get(self._key(row)) for row in rows), None]
            numbered[name] = [total, numbers[: numbers.index(None)]]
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
                if self._left <= 0:
                    return
                some = rows[start : start + _ROWS_AT_ONCE]
                for row, maps in zip(some, self._results.maps(some), strict=True):
                    if self._left <= 0:
                        return
                    self._add(row, maps)
                advance(len(some))

    def _add(self, row: ResultRow, maps: Sequence[Overlay | None]) -> None:
        self._numbers[self._key(row)] = len(self.records)
        record = [self._photo(row["image"]), *self._lists.record(row)]
        self._left -= len(json.dumps(record))
        self.records.append([*record, [None if map is None else self._grid(map) for map in maps]])

    def _grid(self, map: Overlay) -> list[Any]:
        self.grids.append(base64_text(map.cells))
        self._left -= _RECORD_BYTES + len(self.grids[-1])
        return [len(self.grids) - 1, map.width, map.height, rounded(map.peak), rounded(map.area)]

    def _photo(self, name: str) -> int:
        if name not in self._photo_numbers:
            self._photo_numbers[name] = len(self.photos)
            size, encoded = (0, 0), ""
            try:
                photo = self._results.photo(name)
            except UnghostError as error:
                self._problems.append(str(error))
            else:
                size, encoded = thumbnail(photo, self._side)
            self.photos.append([name, *size])
            self.thumbnails.append(encoded)
            self._left -= _RECORD_BYTES + len(name) + len(self.thumbnails[-1])
        return self._photo_numbers[name]


def thumbnail(photo: Image.Image, side: int) -> tuple[tuple[int, int], str]:
    """Shrinks the photo in place, and gives its size and its WebP in base64."""
    photo.thumbnail((side, side), Image.Resampling.BICUBIC)
    photo.save(buffer := io.BytesIO(), "webp", quality=_QUALITY, method=2)
    return photo.size, base64_text(buffer.getvalue())


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _galleries(lists: dict[str, Leaders], groups: Sequence[int]) -> list[_Galleries]:
    found = {name: leaders.rankings(groups) for name, leaders in lists.items()}
    return [{name: found[name][place] for name in found} for place in range(len(groups))]


def _by_rank(groups: list[_Galleries]) -> Iterator[ResultRow]:
    """Every gallery's first row before any second, so that a tight budget is shared fairly."""
    names = groups[0] if groups else ()
    ranks = zip_longest(*(galleries[name].rows for name in names for galleries in groups))
    return filter(None, chain.from_iterable(ranks))


def _flat(facts: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name} ")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{name}".replace("_", " "), printable(text, 400)
