"""One pass over any number of rows: each prompt's counts, and the rows worth showing.

Memory grows with the number of prompts, never with the number of rows.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ResultRow = dict[str, Any]
BINS = 10
PRESENCE_CUT = 0.5  # `presence.SEEN`, which cannot be imported without torch
COUNTS = ("rows", "seen", "absent", "hallucinations", "present", "misses")
OVERALL_PER_TOP = 6
# Saturated scores tie. This is too small a weight to reorder any that differ visibly.
_TIE_WEIGHT = 1e-12


def named_counts(counts: np.ndarray) -> dict[str, int]:
    """A row of `Tally.counts`, and what is left of it: the rows that the labels say nothing of."""
    n = dict(zip(COUNTS, counts.tolist(), strict=True))
    n["unknown"] = n["rows"] - n["absent"] - n["present"]
    n["unknown_seen"] = n["seen"] - n["hallucinations"] - (n["present"] - n["misses"])
    return n


class Ranking(NamedTuple):
    """The head of a list."""

    rows: list[ResultRow]
    total: int


def numbers(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Float64, with NaN for null."""
    return np.asarray(column.cast(pa.float64()).to_numpy(zero_copy_only=False))


def truth(labelled: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Where the prompt is present, and where it is absent."""
    values = numbers(labelled)
    return values == 1, values == 0


def unlabelled(batch: pa.RecordBatch | pa.Table, prompts: Sequence[str]) -> Any:
    """With `labelled` null in the rows of these prompts."""
    doubted = pc.is_in(batch["prompt"], pa.array(prompts, batch["prompt"].type))
    labelled = pc.if_else(doubted, None, batch["labelled"])
    return batch.set_column(batch.schema.get_field_index("labelled"), "labelled", labelled)


class Leaders:
    """The `most` rows with the highest keys in each group. Of equals, the first stays."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._rows: pa.Table | None = None
        self._groups, self._keys = np.zeros(0, np.int64), np.zeros(0)
        self._totals = np.zeros(0, np.int64)

    def add(self, rows: pa.Table, groups: np.ndarray, keys: np.ndarray) -> None:
        """Rows whose key is -inf or NaN are passed over."""
        floors = np.full(max(groups.max() + 1, len(self._totals)), -np.inf)
        self._totals = np.pad(self._totals, (0, len(floors) - len(self._totals)))
        self._totals += np.bincount(groups[keys > -np.inf], minlength=len(floors))
        last = self._ranks(self._groups) == self._most - 1
        floors[self._groups[last]] = self._keys[last]
        rising = np.flatnonzero(keys > floors[groups])
        if not rising.size:
            return
        groups = np.concatenate([self._groups, groups[rising]])
        keys = np.concatenate([self._keys, keys[rising]])
        rows = rows.take(rising)
        if self._rows is not None:
            rows = pa.concat_tables([self._rows, rows])
        order = np.lexsort((-keys, groups))
        kept = order[self._ranks(groups[order]) < self._most]
        self._rows, self._groups, self._keys = rows.take(kept), groups[kept], keys[kept]

    def by_group(self, wanted: Sequence[int]) -> dict[int, list[ResultRow]]:
        found = defaultdict(list)
        if self._rows is not None:
            kept = np.flatnonzero(np.isin(self._groups, wanted))
            rows = self._rows.take(kept).to_pylist()
            for group, row in zip(self._groups[kept].tolist(), rows, strict=True):
                found[group].append(row)
        return found

    def rankings(self, wanted: Sequence[int]) -> list[Ranking]:
        found = self.by_group(wanted)
        return [Ranking(found[g], int(self._totals[g]) if found[g] else 0) for g in wanted]

    @staticmethod
    def _ranks(sorted_groups: np.ndarray) -> np.ndarray:
        return np.arange(len(sorted_groups)) - sorted_groups.searchsorted(sorted_groups)


class Groups:
    """Each group's counts of some flags, and its histogram of a score from 0 to 1."""

    def __init__(self, flags: int) -> None:
        self.prompts: dict[str, int] = {}
        self.counts = np.zeros((0, flags), np.int64)
        self.histograms = np.zeros((0, BINS), np.int64)

    def count(self, names: pa.Array, flags: Sequence[np.ndarray], score: np.ndarray) -> np.ndarray:
        """Returns the number of each row's group."""
        groups = self._numbers(names)
        for column, flag in enumerate(flags):
            self.counts[:, column] += np.bincount(groups[flag], minlength=len(self.prompts))
        bins = (np.nan_to_num(score) * BINS).clip(0, BINS - 1).astype(np.int64)
        binned = np.bincount(groups * BINS + bins, minlength=self.histograms.size)
        self.histograms += binned.reshape(-1, BINS)
        return groups

    def _numbers(self, prompts: pa.Array) -> np.ndarray:
        encoded = prompts.dictionary_encode()
        names = encoded.dictionary.to_pylist()
        known = np.array([self.prompts.setdefault(name, len(self.prompts)) for name in names])
        if new := len(self.prompts) - len(self.counts):
            self.counts = np.pad(self.counts, ((0, new), (0, 0)))
            self.histograms = np.pad(self.histograms, ((0, new), (0, 0)))
        return known[encoded.indices.to_numpy()]


class Tally(Groups):
    def __init__(self, top: int, *, score: str, cut: float | None, ghosts: bool = False) -> None:
        """A prompt is seen where the column `score` reaches `cut`. With none, nothing is judged."""
        self._score, self._cut = score, cut
        super().__init__(len(COUNTS))
        self.rivals: defaultdict[int, Counter[str]] = defaultdict(Counter)
        names = ["hallucinations", *["ghosts"] * ghosts, "misses", "strongest", "doubtful"]
        if cut is None:
            names = [name for name in names if name in ("ghosts", "strongest")]
        self.per_prompt = {name: Leaders(top) for name in names}
        self.overall = {name: Leaders(OVERALL_PER_TOP * top) for name in names}

    def add(self, batch: pa.RecordBatch) -> None:
        if not batch.num_rows:
            return
        rows = pa.Table.from_batches([batch])
        score, peak, area = (numbers(batch[name]) for name in (self._score, "peak", "area"))
        present, absent = truth(batch["labelled"])
        cut = np.nan if self._cut is None else self._cut
        seen, unseen = score >= cut, score < cut
        flags = (np.ones_like(seen), seen, absent, absent & seen, present, present & unseen)
        prompts = self.count(batch["prompt"], flags, score)
        if "rival" in batch.schema.names:
            self._count_rivals(prompts, batch["rival"])

        tie = np.nan_to_num(peak if self._score == "presence" else area).clip(0, 1)
        strength = score + _TIE_WEIGHT * tie
        keys = {
            "hallucinations": np.where(absent & seen, strength, -np.inf),
            "ghosts": np.where(absent & (area > 0), area, -np.inf),
            "misses": np.where(present & unseen, -strength, -np.inf),
            "strongest": strength,
            "doubtful": -abs(score - cut),
        }
        for name in self.overall:
            self.per_prompt[name].add(rows, prompts, keys[name])
            self.overall[name].add(rows, np.zeros_like(prompts), keys[name])

    def _count_rivals(self, prompts: np.ndarray, rivals: pa.Array) -> None:
        pairs = pa.table({"prompt": prompts, "rival": rivals}).drop_null()
        counted = pairs.group_by(["prompt", "rival"], use_threads=False).aggregate(
            [([], "count_all")]
        )
        for pair in counted.to_pylist():
            self.rivals[pair["prompt"]][pair["rival"]] += pair["count_all"]
