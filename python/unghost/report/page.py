"""A report as one HTML page, within a budget of bytes."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unghost._utils import checks
from unghost._utils.claims import claim_file, is_sealed, seal
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage, is_url, write_atomically
from unghost.report.assembly import page_html, rounded
from unghost.report.audit import AuditReader, audit_html
from unghost.report.readers import ResultsReader, open_results
from unghost.report.tally import COUNTS, ResultRow, Tally, named_counts, unlabelled
from unghost.runs import manifest
from unghost.runs.folder import is_run

PAGE_BYTES = 40_000_000
MOST_PROMPTS = 20_000
_MOST_REMOVED, _MOST_RIVALS = 8, 3
_PRESENCE_CUT = 0.5
_FIRST_RELEASE = b'<!doctype html>\n<html lang="en" data-generator="unghost report">'


def write_report(
    folder: Location, *, out: Location | None = None, top: int = 6, images: Location | None = None
) -> Path:
    """Write the report of a run, an audit or an evaluation, and return its path."""
    top = checks.whole_number(top, "--top")
    if images is not None and not is_url(images) and not Path(images).expanduser().is_dir():
        raise UnghostError(f"{os.fspath(images)} is not a folder: check --images.")
    storage = Storage(folder)
    is_audit = is_run(storage) and manifest.is_audit(manifest.read(storage))
    results = AuditReader(storage, images) if is_audit else open_results(storage, images)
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
    if isinstance(results, AuditReader):
        return audit_html(results, top, budget, MOST_PROMPTS)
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
        "score": score,
        "cut": cut,
        "labelled": results.has_labels or totals["unknown"] < totals["rows"],
        "totals": {"images": results.images, "prompts": len(tally.prompts), **totals},
        "evaluation": results.evaluation,
        "prompts": list(_prompts(results, tally, listed)),
    }
    notes = list(_notes(results, content))
    return page_html(results, content, notes, overall, per_prompt, _key, _record, budget)


def _key(row: ResultRow) -> tuple[str, str]:
    return row["image"], row["prompt"]


def _record(row: ResultRow) -> list[Any]:
    figures = [rounded(row[name]) for name in ("presence", "peak", "area")]
    return [row["prompt"], row["labelled"], *figures, row.get("rival")]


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
        }


def _notes(results: ResultsReader, content: dict[str, Any]) -> Iterator[str]:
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
