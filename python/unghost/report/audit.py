"""An audit's report: the most doubtful statements, and the things that are most often doubted."""

import posixpath
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from unghost._utils.storage import Location, Storage
from unghost._utils.text import printable
from unghost.data.lexicon import lexicon
from unghost.report.assembly import FINDINGS_SHARE, MOST_SKIPPED, Lists, page_html, rounded
from unghost.report.findings import Findings, require_known, write_findings
from unghost.report.readers import Overlay, ResultsReader
from unghost.report.tally import OVERALL_PER_TOP, Groups, Leaders, ResultRow, numbers
from unghost.runs import files
from unghost.runs.audit_folder import ROW_KEY, Audit

_DOUBTFUL_PER_TOP = 40
_CONTEXT = 1500  # characters on each side of a phrase
_COUNTS = ("rows", "doubted")
_COLUMNS = ("image", "thing", "phrase", "claim", "grounding", "question", "answer", "start", "end")


class AuditReader(ResultsReader):
    kind, report_name, scale = "audit", files.REPORT_FILE, "calibrated"

    def __init__(self, storage: Storage, images: Location | None) -> None:
        self._audit = Audit(storage, images)
        manifest, summary = self._audit.manifest, self._audit.summary
        self.settings, kept = manifest["settings"], manifest["keep_maps"]
        self.model, self.subject = manifest["model"]["name"], posixpath.basename(storage.root)
        self.images, self.method = summary["images"], self.settings["method"]
        self.skipped = [(each.item, each.reason) for each in self._audit.skipped]
        self.arms, self.removed, self.texts = ["plain"], {}, {}
        self.facts = {
            "model": {**manifest["model"], "behaviour": None},
            "questions": manifest["questions"] or "each image's own",
            **self.settings,
            "keep_maps": "all" if kept is None else kept,
            "rows": summary["rows"],
            "shards": summary["shards"],
        }
        self.notes = []
        if remaining := summary["remaining"]:
            self.notes.append(f"The audit is not finished. Images still to do: {remaining:,}.")
        if kept is not None:
            self.notes.append(f"The audit kept {kept:,} of each image's maps.")

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (batch for rows in self._audit.shards() for batch in rows.to_batches())

    def maps(self, rows: Sequence[ResultRow]) -> list[list[Overlay | None]]:
        return [[self._map(row)] for row in rows]

    def _map(self, row: ResultRow) -> Overlay | None:
        if row["map"] is None:
            return None
        return Overlay(self._audit.grid(row), row["grounding"], None, self.scale)

    def photo(self, image: str) -> Image.Image:
        return self._audit.image(image)


class _Doubts(Groups):
    """One pass over the rows. A group is a thing: "bus", for "a red bus" and "the Buses"."""

    def __init__(self, top: int, findings: Findings) -> None:
        super().__init__(len(_COUNTS))
        self.findings = findings
        self.per_thing = {"doubted": Leaders(top), "grounded": Leaders(top)}
        self.overall = {
            "doubted": Leaders(_DOUBTFUL_PER_TOP * top),
            "grounded": Leaders(OVERALL_PER_TOP * top),
        }
        self.unjudged: dict[str, Any] = {"count": 0, "first": []}

    def add(self, batch: pa.RecordBatch) -> None:
        self._add_unjudged(pa.table(batch.filter(batch["grounding"].is_null())))
        if not len(rows := _phrases(batch)):
            return
        self.findings.add(_doubtful(rows))
        score, doubted = rows["grounding"].to_numpy().astype(float), rows["doubtful"].to_numpy()
        things = self.count(rows["thing"].combine_chunks(), (np.ones_like(doubted), doubted), score)
        keys = {
            "doubted": _once(rows, np.where(doubted, -score, -np.inf)),
            "grounded": _once(rows, np.where(doubted, -np.inf, score)),
        }
        for name, key in keys.items():
            self.per_thing[name].add(rows, things, key)
            self.overall[name].add(rows, np.zeros_like(things), key)

    def _add_unjudged(self, rows: pa.Table) -> None:
        self.unjudged["count"] += len(rows)
        for row in rows.slice(0, MOST_SKIPPED - len(self.unjudged["first"])).to_pylist():
            said = printable(row["question"] if row["answer"] is None else row["answer"], 200)
            self.unjudged["first"].append([row["image"], f"“{said}” {row['unjudged']}"])


def _phrases(batch: pa.RecordBatch) -> pa.Table:
    """The rows that were judged, each with its thing."""
    batch = batch.filter(batch["grounding"].is_valid())
    subjects = batch["subject"].dictionary_encode()
    singular = pa.array(map(lexicon().singular, subjects.dictionary.to_pylist()), pa.string())
    return pa.table(batch).append_column("thing", singular.take(subjects.indices))


def _doubtful(phrases: pa.Table) -> pa.Table:
    return phrases.filter(phrases["doubtful"]).select(_COLUMNS)


def write_doubts(path: Path, results: AuditReader, things: Sequence[str]) -> None:
    def tables() -> Iterator[pa.Table]:
        known: set[str] = set()
        for phrases in map(_phrases, results.batches()):
            known.update(phrases["thing"].unique().to_pylist())
            yield _doubtful(phrases)
        require_known(things, known)

    write_findings(path, tables(), _COLUMNS, things)


def _once(rows: pa.Table, key: np.ndarray) -> np.ndarray:
    """Rules out the repeats of a claim in an answer: a model that loops would fill a list."""
    same, order = ["image", "question", "answer", "claim"], np.argsort(-key, kind="stable")
    ranked = rows.select(same).take(order).append_column("row", pa.array(order))
    best = ranked.group_by(same, use_threads=False).aggregate([("row", "first")])["row_first"]
    return np.where(np.isin(np.arange(len(key)), best.to_numpy()), key, -np.inf)


def audit_html(results: AuditReader, top: int, budget: int, most_things: int) -> str:
    doubts = _Doubts(top, Findings(budget // FINDINGS_SHARE))
    for batch in results.batches():
        doubts.add(batch)
    names, (said, doubted) = list(doubts.prompts), doubts.counts.T
    listed = list(map(int, np.lexsort((-said, -doubted))[:most_things]))
    totals = dict(zip(_COUNTS, doubts.counts.sum(0).tolist(), strict=True))
    content = {
        "score": "grounding",
        "cut": results.settings["doubtful_below"],
        "given": results.settings["given_answers"],
        "totals": {"images": results.images, "prompts": len(names), **totals},
        "histogram": doubts.histograms.sum(0).tolist(),
        "unjudged": doubts.unjudged,
        "doubted_things": int(np.count_nonzero(doubted)),
        "prompts": [
            {
                "name": names[thing],
                **dict(zip(_COUNTS, doubts.counts[thing].tolist(), strict=True)),
                "histogram": doubts.histograms[thing].tolist(),
            }
            for thing in listed
        ],
    }
    notes = []
    if len(names) > most_things:
        notes.append(f"The table holds the {most_things:,} most doubted of {len(names):,} things.")
    lists = Lists(
        doubts.overall,
        doubts.per_thing,
        listed,
        doubts.findings,
        itemgetter(*ROW_KEY),
        _record,
        lambda images: (
            _phrases(batch.filter(pc.is_in(batch["image"], images))) for batch in results.batches()
        ),
        lambda rows: 1 - numbers(rows["grounding"]),
    )
    return page_html(results, content, notes, lists, top, budget)


def _record(row: ResultRow) -> list[Any]:
    """The answer is parted here, since JavaScript counts characters in another way."""
    before, after = row["answer"][: row["start"]], row["answer"][row["end"] :]
    before = "…" * (len(before) > _CONTEXT) + before[-_CONTEXT:]
    after = after[:_CONTEXT] + "…" * (len(after) > _CONTEXT or row["cut_short"])
    question = printable(row["question"], _CONTEXT)
    said = [before, row["phrase"], after]
    return [row["thing"], row["claim"], rounded(row["grounding"]), row["doubtful"], question, said]
