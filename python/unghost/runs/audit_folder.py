"""Reading an audit's folder. It needs neither the model nor torch."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost.runs import manifest
from unghost.runs.folder import SHARDS_KEPT_OPEN, Folder

Row = Mapping[str, Any]
ROW_KEY = ("image", "question", "answer", "start", "end", "claim")
# Ties are broken by what is said, so that the order owes nothing to the shards.
_DOUBTFUL_FIRST = [(name, "ascending") for name in ("grounding", *ROW_KEY)]


def load_audit(folder: Location, *, image_root: Location | None = None) -> "Audit":
    """Open the shards of an audit that are finished now. The audit may still be going.

    Args:
        folder: A path, or a URL that fsspec or pyarrow reads.
        image_root: Where the images are, if they have moved. Only `Audit.image` reads them.
    """
    return Audit(Storage(folder), image_root)


class Audit(Folder):
    """The results of `unghost audit`: a row for each image and phrase. Open one with `load_audit`.

    `table` has the most doubtful phrases first, and last the answers of which none was judged.
    """

    def __init__(self, storage: Storage, image_root: Location | None = None) -> None:
        super().__init__(storage, image_root)
        if not manifest.is_audit(self._manifest):
            raise UnghostError(f"{storage} holds a run: open it with load_run.")
        self._rows = lru_cache(SHARDS_KEPT_OPEN)(self._shelf.rows)

    def most_doubtful(self, count: int = 20) -> list[dict[str, Any]]:
        """The first phrases of `table`, found with one shard in memory at a time."""
        count, first = checks.whole_number(count, "count"), self._shelf.schema.empty_table()
        for rows in self.shards():
            judged = rows.filter(rows["grounding"].is_valid())
            first = self._arranged(pa.concat_tables([first, judged])).slice(0, count)
        return first.to_pylist()

    def grid(self, row: Row) -> np.ndarray:
        """A row's map as it is stored: float32 [h, w], over the whole photo. No other is read."""
        found = self._find(row)
        if found["map"] is None:
            raise UnghostError(
                f"{found['phrase']!r} on {found['image']!r} has no map: {self._why()}"
            )
        padded = self._shelf.padded_map(found["shard"], found["map"])
        grid = padded[: found["map_height"], : found["map_width"]]
        return grid.astype(np.float32) * np.float32(found["map_scale"])

    def map(self, row: Row) -> np.ndarray:
        """A row's map at the photo's size: float32 [H, W]. The photo is not needed."""
        grid, found = Image.fromarray(self.grid(row)), self._find(row)
        return np.array(grid.resize((found["width"], found["height"]), Image.Resampling.BILINEAR))

    def shards(self) -> Iterator[pa.Table]:
        """The rows, a shard at a time and in their stored order."""
        return map(self._shelf.rows, self._whole.numbers)

    def _arranged(self, table: pa.Table) -> pa.Table:
        return table.sort_by(_DOUBTFUL_FIRST)

    def _find(self, row: Row) -> dict[str, Any]:
        """By what it says, since its shard may have been written again after it was read."""
        try:
            wanted = {name: row[name] for name in ROW_KEY}
        except (KeyError, IndexError, TypeError, ValueError):
            raise UnghostError(
                "Give a whole row of the audit, such as audit.most_doubtful()[0]."
            ) from None
        if not isinstance(wanted["claim"], str):
            raise UnghostError(
                f"That row of {wanted['image']!r} has no phrase, and so no map: see `unjudged`."
            )
        rows = self._rows(self._shard_of(wanted["image"]))
        for each in rows.filter(pc.equal(rows["image"], wanted["image"])).to_pylist():
            if all(each[name] == value for name, value in wanted.items()):
                return each
        raise UnghostError(f"{wanted['image']!r} has no such row: take one from this audit.")

    def _why(self) -> str:
        kept, method = self._manifest["keep_maps"], self._manifest["settings"]["method"]
        if kept is None:
            return f"the method {method} says whether, not where."
        return f"at most {kept} were kept for each image. Draw it with `ChatExplainer.explain`."
