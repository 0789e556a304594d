"""A report as one HTML page, within a budget of bytes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost.data.accounts import JSON_FILE
from unghost.report.assembly import (
    FINDINGS_SHARE,
    MOST_PROMPTS,
    PAGE_BYTES,
    Lists,
    check_images,
    claim_csv,
    claim_page,
    page_html,
    page_path,
    rounded,
)
from unghost.report.audit import AuditReader, audit_html, write_doubts
from unghost.report.evaluation import EvaluationReader
from unghost.report.findings import Findings, require_known, write_findings
from unghost.report.readers import ResultsReader, RunReader, with_rival
from unghost.report.tally import (
    COUNTS,
    PRESENCE_CUT,
    ResultRow,
    Tally,
    named_counts,
    numbers,
    truth,
    unlabelled,
)
from unghost.runs import manifest
from unghost.runs.folder import is_run

_MOST_REMOVED, _MOST_RIVALS = 8, 3
_MISTAKE_COLUMNS = ("image", "prompt", "outcome", "presence", "peak", "area", "rival")


def write_report(
    folder: Location,
    *,
    out: Location | None = None,
    top: int = 6,
    images: Location | None = None,
    csv: Location | None = None,
    prompts: str | Sequence[str] = (),
) -> Path:
    """Write the report of a run, an audit or an evaluation as one HTML page, and return its path.

    Args:
        folder: A path or a URL.
        out: The page. By default it goes into the folder.
        top: The images in each of a prompt's lists.
        images: Where the photos are, if they have moved.
        csv: A new file for every hallucination and miss, or an audit's doubtful phrases.
        prompts: Only these go into `csv`.
    """
    check_images(images)
    top, storage = checks.whole_number(top, "--top"), Storage(folder)
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    results = open_results(storage, images)
    default = storage.folder / results.report_name if storage.folder else "unghost-report.html"
    path = page_path(default if out is None else out)
    with claim_csv(csv, prompts, path) as table, claim_page(path) as write:
        if table and isinstance(results, AuditReader):
            write_doubts(table, results, prompts)
        elif table:
            write_findings(table, _all_mistakes(results, prompts), _MISTAKE_COLUMNS, prompts)
        write(report_html(results, top))
    return path


def open_results(storage: Storage, images: Location | None = None) -> ResultsReader:
    if is_run(storage):
        reader = AuditReader if manifest.is_audit(manifest.read(storage)) else RunReader
        return reader(storage, images)
    if storage.exists(JSON_FILE):
        return EvaluationReader(storage, images)
    raise UnghostError(
        f"{storage} holds no run and no evaluation: give the --out folder of `unghost run`, "
        "`unghost audit` or `unghost evaluate`."
    )


def report_html(results: ResultsReader, top: int, budget: int = PAGE_BYTES) -> str:
    if isinstance(results, AuditReader):
        return audit_html(results, top, budget, MOST_PROMPTS)
    score, cut = ("peak", None) if results.method == "daam" else ("presence", PRESENCE_CUT)
    tally = Tally(top, score=score, cut=cut, ghosts=results.evaluation is not None)
    findings = Findings(budget // FINDINGS_SHARE)
    for batch in _batches(results):
        tally.add(batch)
        findings.add(_mistakes(batch))
    totals = named_counts(tally.counts.sum(0))
    listed = _listed(tally)

    def rows_of(images: pa.Array) -> Iterator[pa.Table]:
        return (pa.table(b.filter(pc.is_in(b["image"], images))) for b in _batches(results))

    def badness(rows: pa.Table) -> np.ndarray:
        hallucinated, missed = _errors(rows)
        strength = numbers(rows[score])
        return np.select([hallucinated, missed], [3 + strength, 3 - strength], strength)

    content: dict[str, Any] = {
        "score": score,
        "cut": cut,
        "labelled": results.has_labels or totals["unknown"] < totals["rows"],
        "totals": {"images": results.images, "prompts": len(tally.prompts), **totals},
        "evaluation": results.evaluation,
        "prompts": list(_prompts(results, tally, listed)),
    }
    lists = Lists(
        tally.overall, tally.per_prompt, listed, findings, _key, _record, rows_of, badness
    )
    return page_html(results, content, list(_notes(results, content)), lists, top, budget)


def _batches(results: ResultsReader) -> Iterator[pa.RecordBatch]:
    return (unlabelled(batch, results.doubted) for batch in results.batches())


def _errors(rows: pa.RecordBatch | pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are hallucinations, and which are misses."""
    presence, (present, absent) = numbers(rows["presence"]), truth(rows["labelled"])
    return absent & (presence >= PRESENCE_CUT), present & (presence < PRESENCE_CUT)


def _mistakes(batch: pa.RecordBatch) -> pa.Table:
    rows = pa.table(batch).filter(np.logical_or(*_errors(batch)))
    rows = rows.append_column("outcome", pc.if_else(rows["labelled"], "missed", "hallucinated"))
    return with_rival(rows).select(_MISTAKE_COLUMNS)


def _all_mistakes(results: ResultsReader, prompts: Sequence[str]) -> Iterator[pa.Table]:
    """An empty file must mean that the model was right, so any other cause is an error."""
    known: set[str] = set()
    is_judged = False
    for batch in _batches(results):
        known.update(batch["prompt"].unique().to_pylist())
        is_judged |= batch.select(["presence", "labelled"]).drop_null().num_rows > 0
        yield _mistakes(batch)
    if not is_judged:
        raise UnghostError(
            f"No row of this {results.kind} has both a label and a presence, so there are no "
            "hallucinations or misses to write: leave out --csv."
        )
    require_known(prompts, known)


def _key(row: ResultRow) -> tuple[str, str]:
    return row["image"], row["prompt"]


def _record(row: ResultRow) -> list[Any]:
    figures = [rounded(row[name]) for name in ("presence", "peak", "area")]
    seen = row["presence"] is not None and row["presence"] >= PRESENCE_CUT  # before rounding
    return [row["prompt"], row["labelled"], *figures, seen, row.get("rival")]


def _listed(tally: Tally) -> list[int]:
    """The prompts with the most hallucinations first, and then those seen most often."""
    seen, wrong = (tally.counts[:, COUNTS.index(name)] for name in ("seen", "hallucinations"))
    return list(map(int, np.lexsort((-seen, -wrong))[:MOST_PROMPTS]))


def _prompts(results: ResultsReader, tally: Tally, listed: list[int]) -> Iterator[dict[str, Any]]:
    names = list(tally.prompts)
    for number in listed:
        removed = [word for word, _ in results.removed.get(names[number], [])]
        rivals = tally.rivals[number]
        yield {
            "name": names[number],
            "text": results.texts.get(names[number]),
            **named_counts(tally.counts[number]),
            "histogram": tally.histograms[number].tolist(),
            "rivals": [len(rivals), rivals.most_common(_MOST_RIVALS)],
            "removed": [len(removed), removed[:_MOST_REMOVED]],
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
