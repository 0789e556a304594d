"""A report as one HTML page, within a budget of bytes."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unghost._utils import checks
from unghost._utils.claims import UNSEALED, claim_file, is_sealed, seal
from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost._utils.plotting import base64_text, finite, render
from unghost._utils.storage import Location, Storage, is_url, write_atomically
from unghost._utils.text import printable
from unghost.report.readers import Overlay, ResultsReader, open_results
from unghost.report.tally import COUNTS, ResultRow, Tally, named_counts, unlabelled

PAGE_BYTES = 40_000_000
MOST_PROMPTS = 20_000
MOST_SKIPPED = 1000
_MOST_REMOVED, _MOST_RIVALS = 8, 3
_PRESENCE_CUT = 0.5
_TEMPLATE_BYTES = 40_000
# Longest sides, with the base64 bytes that an everyday photo takes at each.
_THUMBNAIL_BYTES = {512: 40_000, 384: 25_000, 256: 12_000, 192: 7_500, 144: 4_500}
_QUALITY = 65
_RECORD_BYTES = 40  # the JSON around a map, a photo or an example
_ROWS_AT_ONCE = 1024
_FIRST_RELEASE = b'<!doctype html>\n<html lang="en" data-generator="unghost report">'
_Galleries = dict[str, list[ResultRow]]


def write_report(
    folder: Location, *, out: Location | None = None, top: int = 6, images: Location | None = None
) -> Path:
    """Write the report of a run or an evaluation, and return its path."""
    top = checks.whole_number(top, "--top")
    if images is not None and not is_url(images) and not Path(images).expanduser().is_dir():
        raise UnghostError(f"{os.fspath(images)} is not a folder: check --images.")
    storage = Storage(folder)
    results = open_results(storage, images)
    path = _destination(storage, results, out)
    with claim_file(path, _is_report) as scratch:
        write_atomically(scratch, seal(report_html(results, top).encode(), "report"))
    return path


def _destination(storage: Storage, results: ResultsReader, out: Location | None) -> Path:
    if out is not None and is_url(out):
        raise UnghostError("--out is a URL: give a file on this machine.")
    if out is not None:
        return Path(out).expanduser()
    return storage.folder / results.report_name if storage.folder else Path("unghost-report.html")


def _is_report(path: Path) -> bool:
    with path.open("rb") as stream:  # those had no checksum
        return stream.read(len(_FIRST_RELEASE)) == _FIRST_RELEASE or is_sealed(path, "report")


def report_html(results: ResultsReader, top: int, budget: int = PAGE_BYTES) -> str:
    score, cut = ("peak", None) if results.method == "daam" else ("presence", _PRESENCE_CUT)
    tally = Tally(top, score=score, cut=cut, ghosts=results.evaluation is not None)
    for batch in results.batches():
        tally.add(unlabelled(batch, results.doubted))
    totals = named_counts(tally.counts.sum(0))
    listed = _listed(tally)
    overall = {name: leaders.by_group([0])[0] for name, leaders in tally.overall.items()}
    found = {name: leaders.by_group(listed) for name, leaders in tally.per_prompt.items()}
    per_prompt = [{name: rows[number] for name, rows in found.items()} for number in listed]

    content: dict[str, Any] = {
        "kind": results.kind,
        "score": score,
        "cut": cut,
        "labelled": results.has_labels or totals["unknown"] < totals["rows"],
        "totals": {"images": results.images, "prompts": len(tally.prompts), **totals},
        "facts": list(_flat(results.facts)),
        "skipped": {"count": len(results.skipped), "first": results.skipped[:MOST_SKIPPED]},
        "method": results.method,
        "scale": results.scale,
        "arms": results.arms,
        "evaluation": results.evaluation,
        "prompts": list(_prompts(results, tally, listed)),
    }
    rows = [*_by_rank([overall]), *_by_rank(per_prompt)]
    # Each place in a gallery is a number in a list.
    spent = _TEMPLATE_BYTES + len(json.dumps(content)) + 6 * len(rows)
    examples = _Examples(results, rows, budget - spent)
    for prompt, galleries in zip(content["prompts"], per_prompt, strict=True):
        prompt["galleries"] = _numbered(galleries, examples)
    content |= {
        "galleries": _numbered(overall, examples),
        "photos": examples.photos,
        "examples": examples.records,
        "notes": [*results.notes, *_notes(results, content, examples, budget)],
    }
    folder = Path(__file__).parent
    return render(
        folder / "report.html.j2",
        checksum=UNSEALED,
        title=f"{results.kind.capitalize()} report",
        model=printable(results.model),
        subject=printable(results.subject),
        content=finite(content),
        thumbnails=" ".join(examples.thumbnails),
        grids=" ".join(examples.grids),
    )


class _Examples:
    """The photos and maps of `rows`, the most important first, until the budget is spent."""

    def __init__(self, results: ResultsReader, rows: Sequence[ResultRow], budget: int) -> None:
        self._results, self._left = results, budget
        self.photos: list[list[Any]] = []
        self.thumbnails: list[str] = []
        self.records: list[list[Any]] = []
        self.grids: list[str] = []
        self.numbers: dict[tuple[str, str], int] = {}
        self.problems: list[str] = []
        self._photo_numbers: dict[str, int] = {}
        rows = list({_key(row): row for row in rows}.values())
        self.wanted = len(rows)
        allowance = 0.7 * budget / max(1, len({row["image"] for row in rows}))
        fitting = (side for side, size in _THUMBNAIL_BYTES.items() if size <= allowance)
        self._side = next(fitting, min(_THUMBNAIL_BYTES))
        self._take(rows)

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
        self.numbers[_key(row)] = len(self.records)
        rival = row.get("rival")
        self._left -= _RECORD_BYTES + len(row["prompt"]) + len(json.dumps(rival))
        shown = [None if map is None else self._grid(map) for map in maps]
        figures = [_rounded(row[name]) for name in ("presence", "peak", "area")]
        photo = self._photo(row["image"])
        self.records.append([photo, row["prompt"], row["labelled"], *figures, rival, shown])

    def _grid(self, map: Overlay) -> list[Any]:
        self.grids.append(base64_text(map.cells))
        self._left -= _RECORD_BYTES + len(self.grids[-1])
        return [len(self.grids) - 1, map.width, map.height, _rounded(map.peak), _rounded(map.area)]

    def _photo(self, name: str) -> int:
        if name not in self._photo_numbers:
            self._photo_numbers[name] = len(self.photos)
            size, buffer = (0, 0), io.BytesIO()
            try:
                photo = self._results.photo(name)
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


def _key(row: ResultRow) -> tuple[str, str]:
    return row["image"], row["prompt"]


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _listed(tally: Tally) -> list[int]:
    """The prompts with the most hallucinations first, and then those seen most often."""
    seen, wrong = (tally.counts[:, COUNTS.index(name)] for name in ("seen", "hallucinations"))
    return list(map(int, np.lexsort((-seen, -wrong))[:MOST_PROMPTS]))


def _prompts(results: ResultsReader, tally: Tally, listed: list[int]) -> Iterator[dict[str, Any]]:
    names = list(tally.prompts)
    for number in listed:
        removed = [word for word, _ in results.removed.get(names[number], [])]
        yield {
            "name": names[number],
            "text": results.texts.get(names[number]),
            **named_counts(tally.counts[number]),
            "histogram": tally.histograms[number].tolist(),
            "rivals": tally.rivals[number].most_common(_MOST_RIVALS),
            "removed": removed[:_MOST_REMOVED] + ["…"] * (len(removed) > _MOST_REMOVED),
            "galleries": {name: [0, []] for name in tally.overall},
        }


def _by_rank(groups: list[_Galleries]) -> Iterator[ResultRow]:
    """Every gallery's first row before any second, so that a tight budget is shared fairly."""
    names = groups[0] if groups else ()
    ranks = zip_longest(*(galleries[name] for name in names for galleries in groups))
    return filter(None, chain.from_iterable(ranks))


def _numbered(galleries: _Galleries, examples: _Examples) -> dict[str, Any]:
    """Each gallery's full length, and its examples up to the first that did not fit."""
    numbered = {}
    for name, rows in galleries.items():
        numbers = [*(examples.numbers.get(_key(row)) for row in rows), None]
        numbered[name] = [len(rows), numbers[: numbers.index(None)]]
    return numbered


def _notes(
    results: ResultsReader, content: dict[str, Any], examples: _Examples, budget: int
) -> Iterator[str]:
    if content["score"] == "peak" and content["prompts"]:
        yield (
            "DAAM says where a prompt would be drawn, and not whether it is seen. Images are "
            "ranked by the map's peak, and equal peaks by area."
        )
    if results.scale == "raw":
        yield "Raw maps are each drawn up to their own peak: compare their numbers, not colours."
    if content["totals"]["prompts"] > MOST_PROMPTS:
        yield (
            f"The table holds {MOST_PROMPTS:,} of {content['totals']['prompts']:,} prompts: those "
            "with the most hallucinations, and then those seen most often."
        )
    if len(examples.records) < examples.wanted:
        yield (
            f"To stay within {budget / 1e6:g} MB, this page holds {len(examples.records):,} of "
            f"{examples.wanted:,} examples, those at the head of each list. The counts cover "
            "every row."
        )
    if examples.problems:
        yield (
            f"{len(examples.problems):,} of {len(examples.photos):,} photos could not be read. If "
            f"they have moved, name their folder with --images. The first: {examples.problems[0]}"
        )


def _flat(facts: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name} ")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{name}".replace("_", " "), printable(text, 400)
