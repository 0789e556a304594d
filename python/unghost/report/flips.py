"""One pass over two runs' paired rows: each prompt's counts, and the rows that changed most."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unghost.report.findings import Findings
from unghost.report.tally import OVERALL_PER_TOP, PRESENCE_CUT, Groups, Leaders, numbers, truth

FLIPS = ("broken", "fixed", "appeared", "vanished")
COUNTS = (
    *("rows", "absent", "present", "relabelled", "flipped", *FLIPS),
    *(f"{name}_{side}" for name in ("seen", "hallucinations", "misses") for side in "ab"),
)
_MEANS = ("presence_a", "presence_b", "area_a", "area_b")
COLUMNS = ("image", "prompt", "outcome", "labelled", *_MEANS, "rival_a", "rival_b", "image_b")


def judged(pairs: pa.Table) -> pa.Table:
    """With one `labelled` for both runs, and each flip's `outcome`, which is null for no flip.

    A label is a fact about the photo, so either run's will do. Where they disagree there is none.
    """
    a, b = pairs["labelled_a"], pairs["labelled_b"]
    relabelled = pc.not_equal(a, b).fill_null(False)
    labelled = pc.if_else(relabelled, None, pc.coalesce(a, b))
    before, after = (pc.greater_equal(pairs[f"presence_{side}"], PRESENCE_CUT) for side in "ab")
    by_label = pc.if_else(pc.equal(after, labelled), "fixed", "broken")
    outcome = pc.coalesce(by_label, pc.if_else(after, "appeared", "vanished"))
    flipped = pc.and_(pc.not_equal(before, after), pa.array(np.isfinite(_shift(pairs, "presence"))))
    added = {"labelled": labelled, "relabelled": relabelled, "seen_a": before, "seen_b": after}
    for name, column in (added | {"outcome": pc.if_else(flipped, outcome, None)}).items():
        pairs = pairs.append_column(name, column)
    return pairs


def flipped_rows(rows: pa.Table) -> pa.Table:
    return rows.select(COLUMNS).filter(rows["outcome"].is_valid())


def badness(rows: pa.Table) -> np.ndarray:
    """Flips in the order of `FLIPS`, the largest first; then the rest, by how far they moved."""
    kind = np.nan_to_num(len(FLIPS) - numbers(pc.index_in(rows["outcome"], pa.array(FLIPS))))
    presence = _shift(rows, "presence")
    return np.asarray(2 * kind + np.where(np.isnan(presence), _shift(rows, "area"), presence))


def _shift(rows: pa.Table, name: str) -> np.ndarray:
    return np.asarray(abs(numbers(rows[f"{name}_b"]) - numbers(rows[f"{name}_a"])))


class FlipTally(Groups):
    def __init__(self, top: int, findings: Findings) -> None:
        super().__init__(len(COUNTS))
        self.findings, self._sums = findings, np.zeros((0, len(_MEANS)))
        self.per_prompt = {name: Leaders(top) for name in (*FLIPS, "redrawn")}
        self.overall = {name: Leaders(OVERALL_PER_TOP * top) for name in self.per_prompt}

    def add(self, rows: pa.Table) -> None:
        if not len(rows):
            return
        present, absent = truth(rows["labelled"])
        outcome = numbers(pc.index_in(rows["outcome"], pa.array(FLIPS)))
        flags = {name: outcome == place for place, name in enumerate(FLIPS)}
        flags |= {"rows": np.ones_like(absent), "absent": absent, "present": present}
        flags |= {"flipped": outcome >= 0, "relabelled": truth(rows["relabelled"])[0]}
        for side in "ab":
            score = numbers(rows[f"presence_{side}"])
            flags[f"seen_{side}"] = score >= PRESENCE_CUT
            flags[f"hallucinations_{side}"] = absent & (score >= PRESENCE_CUT)
            flags[f"misses_{side}"] = present & (score < PRESENCE_CUT)
        prompts = self.count(rows["prompt"].combine_chunks(), [flags[n] for n in COUNTS], score)
        self._sums = np.pad(self._sums, ((0, len(self.prompts) - len(self._sums)), (0, 0)))
        for column, name in enumerate(_MEANS):
            self._sums[:, column] += np.bincount(prompts, numbers(rows[name]), len(self.prompts))

        presence, area = _shift(rows, "presence"), _shift(rows, "area")
        keys = {name: np.where(flags[name], presence, -np.inf) for name in FLIPS}
        keys["redrawn"] = np.where(area > 0, area, -np.inf)
        for name, key in keys.items():
            self.per_prompt[name].add(rows, prompts, key)
            self.overall[name].add(rows, np.zeros_like(prompts), key)
        self.findings.add(flipped_rows(rows))

    def figures(self, group: int | None, has_presence: bool) -> dict[str, Any]:
        """Of one prompt, or of all. What needs a presence is None without one."""
        rows = slice(None) if group is None else slice(group, group + 1)
        found = dict(zip(COUNTS, self.counts[rows].sum(0).tolist(), strict=True))
        if not has_presence:
            found |= dict.fromkeys(COUNTS[COUNTS.index("flipped") :])
        means = (self._sums[rows].sum(0) / found["rows"]).tolist()
        return found | {
            name: mean if np.isfinite(mean) else None
            for name, mean in zip(_MEANS, means, strict=True)
        }
