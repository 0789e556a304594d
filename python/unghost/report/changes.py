"""What changed between two runs, as figures, as a table of flips and as a page."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost._utils.text import printable
from unghost.data.accounts import JSON_FILE
from unghost.report import assembly
from unghost.report.assembly import MOST_PROMPTS, MOST_SKIPPED, rounded
from unghost.report.differences import differences, in_words
from unghost.report.findings import Findings, require_known, write_findings
from unghost.report.flips import COLUMNS, COUNTS, FlipTally, badness, flipped_rows, judged
from unghost.report.pairing import Pairing
from unghost.report.readers import Overlay, ResultsReader, RunReader
from unghost.report.tally import PRESENCE_CUT, ResultRow
from unghost.runs import manifest
from unghost.runs.folder import is_run

FORMAT, FORMAT_VERSION = "unghost-run-changes", 1
PAGE_FILE = "unghost-changes.html"


def compare_runs(a: Location, b: Location, *, image_root: Location | None = None) -> "RunChanges":
    """What changed from run `a` to run `b`, on the photos and prompts that both have.

    Args:
        a: The folder or URL of the earlier run, or of the baseline.
        b: That of the other.
        image_root: Where the photos are, if they have moved. Only `save` reads them.
    """
    assembly.check_images(image_root)
    first, second = _open(Storage(a), image_root), _open(Storage(b), image_root)
    if (first.method == "daam") != (second.method == "daam"):
        raise UnghostError(
            f"{first.location if first.method == 'daam' else second.location} is a run of DAAM, "
            "which has no presence to set against the other's: compare it with another of DAAM."
        )
    return RunChanges(first, second)


def _open(storage: Storage, images: Location | None) -> RunReader:
    if not is_run(storage) or manifest.is_audit(manifest.read(storage)):
        other = "an evaluation" if storage.exists(JSON_FILE) else "no run"
        raise UnghostError(
            f"{storage} holds {'an audit' if is_run(storage) else other}, and only runs can be "
            "compared: give two --out folders of `unghost run`."
        )
    run = RunReader(storage, images)
    if not run.images:
        raise UnghostError(f"{storage} has no finished image yet: wait for the run, or repeat it.")
    return run


class RunChanges:
    """What changed from run A to run B. Get one from `compare_runs`."""

    def __init__(self, a: RunReader, b: RunReader) -> None:
        self._a, self._b, self._pairing = a, b, Pairing(a, b)
        self._has_presence = a.method != "daam"
        self._counted: FlipTally | None = None

    @property
    def differences(self) -> list[dict[str, Any]]:
        """Each setting, or part of the model, that differs: its `name`, and its `a` and `b`."""
        found = differences(self._a.manifest, self._b.manifest, self._pairing.prompts)
        return [each._asdict() for each in found]

    @property
    def totals(self) -> dict[str, Any]:
        """Counts over all compared rows, such as `fixed` and `broken`."""
        return self._tally().figures(None, self._has_presence)

    @property
    def prompts(self) -> list[dict[str, Any]]:
        """The same for each `prompt`, those with the most flips first."""
        tally = self._tally()
        names = list(tally.prompts)
        return [{"prompt": names[n], **tally.figures(n, self._has_presence)} for n in _order(tally)]

    @property
    def notes(self) -> list[str]:
        """What was left out of the comparison, and what else to know of it."""
        return list(self._notes())

    def flips(self) -> Iterator[dict[str, Any]]:
        """Every row that is seen in one run and not in the other, in A's order."""
        for rows in self._rows():
            yield from flipped_rows(rows).to_pylist()

    def to_dict(self) -> dict[str, Any]:
        """All but the flips, as `unghost report A B --json` prints it."""
        images, totals = self._pairing.images, self.totals
        unpaired = self._pairing.unpaired(totals["rows"])
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **{
                side: {"folder": run.location, "model": run.model, "images": run.images}
                for side, run in (("a", self._a), ("b", self._b))
            },
            "differences": self.differences,
            "images": {
                "compared": len(images.same),
                "renamed": self._renamed(),
                "changed": list(images.changed),
                "only_a": list(images.only_a),
                "only_b": list(images.only_b),
            },
            "prompts_only_a": list(self._pairing.only_a),
            "prompts_only_b": list(self._pairing.only_b),
            "unpaired_a": unpaired[0],
            "unpaired_b": unpaired[1],
            "totals": totals,
            "prompts": self.prompts,
            "notes": self.notes,
        }

    def save(
        self,
        out: Location = PAGE_FILE,
        *,
        top: int = 6,
        csv: Location | None = None,
        prompts: str | Sequence[str] = (),
    ) -> Path:
        """Write one HTML page with the flipped images side by side, and return its path.

        Args:
            out: The page. Only an earlier, unedited report is replaced.
            top: The images in each of a prompt's lists.
            csv: A new file for every flip.
            prompts: Only these go into `csv`.
        """
        top, path = checks.whole_number(top, "--top"), assembly.page_path(out)
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        require_known(prompts, self._pairing.prompts)
        if csv is not None and not self._has_presence:
            raise UnghostError("DAAM has no presence, so nothing flips: leave out --csv.")
        with assembly.claim_csv(csv, prompts, path) as table, assembly.claim_page(path) as write:
            if table:
                write_findings(table, map(flipped_rows, self._rows()), COLUMNS, prompts)
            write(self._html(top))
        return path

    def __repr__(self) -> str:
        return f"RunChanges({self._a.location!r}, {self._b.location!r})"

    def _rows(self, images: pa.Array | None = None) -> Iterator[pa.Table]:
        return map(judged, self._pairing.rows(images))

    def _tally(self) -> FlipTally:
        return self._counted or self._count(1, 0)

    def _count(self, top: int, budget: int) -> FlipTally:
        tally = FlipTally(top, Findings(budget))
        for rows in self._rows():
            tally.add(rows)
        if not tally.prompts:
            raise UnghostError(
                "No photo has the same prompt in both runs: give both the same prompts."
            )
        self._counted = tally
        return tally

    def _renamed(self) -> dict[str, str]:
        return {a: b for a, b in self._pairing.images.same.items() if a != b}

    def _left_out(self) -> dict[str, list[str]]:
        images = self._pairing.images
        return {
            "Images only in A": images.only_a,
            "Images only in B": images.only_b,
            "Images whose file changed between the runs": images.changed,
            "Prompts only in A": self._pairing.only_a,
            "Prompts only in B": self._pairing.only_b,
        }

    def _notes(self) -> Iterator[str]:
        totals, differing = self.totals, {each["name"] for each in self.differences}
        for title, names in self._left_out().items():
            if names:
                yield f"{title}, and so not compared: {len(names):,}, such as {names[0]!r:.60}."
        for side, rows in zip("AB", self._pairing.unpaired(totals["rows"]), strict=True):
            if rows:
                yield f"Rows left out since only {side} gave that prompt to that image: {rows:,}."
        if renamed := self._renamed():
            yield f"Images that B has under another name, matched by content: {len(renamed):,}."
        if totals["relabelled"]:
            yield (
                f"Rows whose labels disagree between the runs: {totals['relabelled']:,}. They "
                "count as unlabelled, so none is fixed or broken."
            )
        if "presence" in differing:
            yield "The runs define presence differently, which flips rows even for one model."
        if differing & {"threshold", "scale"}:
            yield "The runs' thresholds or scales differ, which changes areas even for one map."
        if not self._has_presence:
            yield "DAAM has no presence, so nothing flips. Only the maps' areas are compared."
        for side, run in (("A", self._a), ("B", self._b)):
            yield from (f"{side}: {note}" for note in run.notes)

    def _html(self, top: int) -> str:
        tally = self._count(top, assembly.PAGE_BYTES // assembly.FINDINGS_SHARE)
        pair, prompts = _Pair(self._a, self._b, self._pairing), self.prompts
        found = [[d["name"], in_words(d["a"]), in_words(d["b"])] for d in self.differences]
        why = {"Images only in A": dict(self._b.skipped), "Images only in B": dict(self._a.skipped)}
        lists = {
            title: [(name, why.get(title, {}).get(name, "")) for name in names]
            for title, names in self._left_out().items()
        }
        lists["Images renamed in B"] = list(self._renamed().items())
        content = {
            "score": "presence",
            "cut": PRESENCE_CUT if self._has_presence else None,
            "totals": {"images": pair.images, "prompts": len(prompts), **self.totals},
            "differences": _head([[printable(cell, 300) for cell in row] for row in found]),
            "left_out": [[title, _head(rows)] for title, rows in lists.items()],
            "prompts": [{"name": each.pop("prompt"), **each} for each in prompts[:MOST_PROMPTS]],
        }
        held = assembly.Lists(
            tally.overall,
            tally.per_prompt,
            _order(tally)[:MOST_PROMPTS],
            tally.findings,
            itemgetter("image", "prompt"),
            _record,
            self._rows,
            badness,
        )
        return assembly.page_html(pair, content, self.notes, held, top, assembly.PAGE_BYTES)


def _order(tally: FlipTally) -> list[int]:
    flipped, broken = (tally.counts[:, COUNTS.index(name)] for name in ("flipped", "broken"))
    return list(map(int, np.lexsort((-broken, -flipped))))


def _short_names(*folders: str) -> list[str]:
    """A shared page needs only the ends that tell them apart: step-100/run and step-200/run."""
    a, b = (Path(folder).parts for folder in folders)
    depth = next((n for n in range(1, max(len(a), len(b)) + 1) if a[-n:] != b[-n:]), 1)
    return [Path(*parts[-depth:]).as_posix() for parts in (a, b)]


def _head(rows: Sequence[object]) -> dict[str, Any]:
    return {"count": len(rows), "first": rows[:MOST_SKIPPED]}


def _record(row: ResultRow) -> list[Any]:
    sides = [
        [
            rounded(row[f"presence_{s}"]),
            row[f"seen_{s}"],
            rounded(row[f"area_{s}"]),
            row[f"rival_{s}"],
        ]
        for s in "ab"
    ]
    return [row["prompt"], row["labelled"], row["outcome"], sides]


class _Pair(ResultsReader):
    """Two runs as a page reads them: a row has a map from each."""

    kind, report_name = "changes", PAGE_FILE

    def __init__(self, a: RunReader, b: RunReader, pairing: Pairing) -> None:
        self._a, self._b, self._pairing = a, b, pairing
        self.model = a.model if a.model == b.model else f"{a.model} → {b.model}"
        self.subject = "A is {}, B is {}".format(*_short_names(a.location, b.location))
        self.images, self.method = len(pairing.images.same), a.method
        self.scale = "raw" if "raw" in (a.scale, b.scale) else a.scale
        self.arms, self.facts, self.skipped = ["A", "B"], {"A:": a.facts, "B:": b.facts}, []
        raw = "Raw maps are each drawn up to their own peak: compare their areas, not colours."
        self.notes = [raw] * (self.scale == "raw")

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (batch for rows in self._pairing.rows() for batch in rows.to_batches())

    def maps(self, rows: Sequence[ResultRow]) -> list[list[Overlay | None]]:
        a, b = (
            run.maps([{n[:-2]: v for n, v in row.items() if n.endswith(side)} for row in rows])
            for run, side in ((self._a, "_a"), (self._b, "_b"))
        )
        return [first + second for first, second in zip(a, b, strict=True)]

    def photo(self, image: str) -> Image.Image:
        try:
            return self._a.photo(image)
        except UnghostError:  # B's is the same file, and may still be in its place
            return self._b.photo(self._pairing.images.same[image])
