"""The rows that an image gets, and what its labels say of each."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unghost.data.sources import Item
from unghost.data.truth import ABSENT, PRESENT, UNKNOWN, Truth
from unghost.runs import manifest, shards


class Asking(ABC):
    """What a job asks of each image, as far as resuming needs to know it."""

    noun: str  # for what an image may have of its own

    @abstractmethod
    def asked(self, item: Item) -> str:
        """A hash of the image's own texts, a dash, and a hash of its `label_columns`."""

    def entry(self, item: Item, checksum: str) -> shards.ImageEntry:
        return shards.ImageEntry(item.id, item.file, item.span, checksum, self.asked(item))

    def label_columns(self, items: Iterable[Item]) -> dict[str, pa.Array]:
        """The columns that follow from the input alone, and are rewritten with no model."""
        return {}

    def recover(self, ledger: shards.Ledger, rows: pa.Table) -> shards.Ledger:
        """Work `asked` out for a shard of 0.1.0 from its rows."""
        return ledger


class Questions(Asking):
    noun = "prompts"

    def __init__(self, prompts: Sequence[str], shared: int, truth: Truth) -> None:
        """The first `shared` prompts are for every image."""
        self._prompts, self._shared, self._truth = prompts, shared, truth
        self._row = {prompt: i for i, prompt in enumerate(prompts)}
        self._asked: dict[object, str] = {}

    def own_rows(self, item: Item) -> list[int]:
        rows = dict.fromkeys(self._row[prompt] for prompt in item.prompts)
        return [row for row in rows if row >= self._shared]

    def rows(self, item: Item) -> np.ndarray:
        return np.append(np.arange(self._shared), np.array(self.own_rows(item), int))

    def label_columns(self, items: Iterable[Item]) -> dict[str, pa.Array]:
        states = np.concatenate([self._truth.of(item, self.rows(item)) for item in items])
        return {"labelled": pa.array(states == PRESENT, mask=states == UNKNOWN)}

    def asked(self, item: Item) -> str:
        key = (item.prompts, item.labels, item.checked, item.unknown)
        if key not in self._asked:
            own = [self._prompts[row] for row in self.own_rows(item)]
            self._asked[key] = _asked(own, self._truth.of(item, self.rows(item)))
        return self._asked[key]

    def recover(self, ledger: shards.Ledger, rows: pa.Table) -> shards.Ledger:
        states = pc.if_else(rows["labelled"], PRESENT, ABSENT).fill_null(UNKNOWN).to_numpy()
        entries, start = [], 0
        for entry, count in zip(ledger.entries, rows_per_image(ledger, rows), strict=True):
            own = rows["prompt"][start + self._shared : start + count].to_pylist()
            # The model may have been given other texts for these, so they match no prompts.
            own = ["?" + each if manifest.may_have_been_cut(each) else each for each in own]
            asked = _asked(own, states[start : start + count])
            entries.append(entry._replace(asked=asked))
            start += count
        return replace(ledger, entries=entries)


def own_prompts(asked: str) -> str:
    return asked.partition("-")[0]


def rows_per_image(ledger: shards.Ledger, rows: pa.Table) -> np.ndarray:
    ids = pa.array([entry.id for entry in ledger.entries], pa.string())
    return np.bincount(pc.index_in(rows["image"], ids).to_numpy(), minlength=len(ids))


def _asked(own: list[str], states: np.ndarray) -> str:
    prompts = shards.checksum(json.dumps(own).encode()) if own else ""
    known = (states != UNKNOWN).any()
    return f"{prompts}-{shards.checksum(states.astype(np.int8).tobytes()) if known else ''}"
