"""Two runs' rows side by side: those of the same photo and the same prompt.

Memory grows with the images and the prompts, never with the rows.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from unghost._utils.errors import UnghostError
from unghost.report.readers import RunReader

# If B is in another order, all of it is read for each block. So a block is large.
_BLOCK_ROWS = 250_000


class Matches(NamedTuple):
    same: dict[str, str]
    """From an image's name in A to its name in B."""
    changed: list[str]
    """In both by name, but with other bytes."""
    only_a: list[str]
    only_b: list[str]


def match_images(a: Mapping[str, str], b: Mapping[str, str]) -> Matches:
    """Each has its images' checksums. Copies keep their names, and the rest pair off in order."""
    same = {name: name for name, checksum in a.items() if b.get(name) == checksum}
    free: defaultdict[str, deque[str]] = defaultdict(deque)
    for name in sorted(b.keys() - same.keys()):
        free[b[name]].append(name)
    for name in sorted(a.keys() - same.keys()):
        if copies := free.get(a[name]):
            same[name] = copies.popleft()
    left_a, left_b = a.keys() - same.keys(), b.keys() - set(same.values())
    return Matches(same, sorted(left_a & left_b), sorted(left_a - left_b), sorted(left_b - left_a))


class Pairing:
    def __init__(self, a: RunReader, b: RunReader) -> None:
        self._a, self._b = a, b
        self.images = match_images(a.checksums(), b.checksums())
        if not self.images.same:
            changed = self.images.changed
            why = f" ({changed[0]!r} is in both, but is another file)" if changed else ""
            raise UnghostError(f"The runs have no photo in common{why}: run both on the same ones.")
        self._rows_a = _rows_per_prompt(a, set(self.images.same))
        self._rows_b = _rows_per_prompt(b, set(self.images.same.values()))
        self.only_a = [prompt for prompt in self._rows_a if prompt not in self._rows_b]
        self.only_b = [prompt for prompt in self._rows_b if prompt not in self._rows_a]
        self.prompts = [prompt for prompt in self._rows_a if prompt in self._rows_b]
        if not self.prompts:
            raise UnghostError(
                f"The runs have no prompt in common (A has {self.only_a[0]!r:.60}, and B has "
                f"{self.only_b[0]!r:.60}): give both the same prompts, spelt alike."
            )

    def unpaired(self, paired: int) -> tuple[int, int]:
        """The rows of A and of B whose photo and prompt are in both runs, but not together."""
        a, b = (sum(rows[p] for p in self.prompts) for rows in (self._rows_a, self._rows_b))
        return a - paired, b - paired

    def rows(self, images: pa.Array | None = None) -> Iterator[pa.Table]:
        """In A's order. `image` is A's name, and other columns but `prompt` end in _a or _b."""
        wanted = self.images.same if images is None else set(images.to_pylist())
        prompts, block = pa.array(self.prompts, pa.string()), []
        for number in self._a.shards:
            rows = self._a.shard(number)
            names = [name for name in rows["image"].unique().to_pylist() if name in wanted]
            block.append(_among(rows, pa.array(names, pa.string()), prompts))
            if sum(map(len, block)) >= _BLOCK_ROWS or number == self._a.shards[-1]:
                if len(joined := pa.concat_tables(block)):
                    yield self._join(joined, prompts)
                block = []

    def _join(self, a: pa.Table, prompts: pa.Array) -> pa.Table:
        names_a = a["image"].unique()
        names = [self.images.same[name] for name in names_a.to_pylist()]
        names_b, numbers = pa.array(names, pa.string()), {self._b.shard_of[n] for n in names}
        b = pa.concat_tables(_among(self._b.shard(n), names_b, prompts) for n in sorted(numbers))
        _, in_a, in_b = np.intersect1d(
            _keys(a, names_a, prompts), _keys(b, names_b, prompts), return_indices=True
        )
        order = np.argsort(in_a)
        a, b = a.take(in_a[order]), b.take(in_b[order])
        columns = {"image": a["image"], "prompt": a["prompt"]}
        for side, rows in (("a", a), ("b", b)):
            columns |= {f"{n}_{side}": rows[n] for n in rows.column_names if n != "prompt"}
        return pa.table(columns)


def _rows_per_prompt(run: RunReader, images: set[str]) -> Counter[str]:
    """On these images. A prompt that only others have is there too, with 0."""
    found: Counter[str] = Counter()
    for number in run.shards:
        rows = run.shard(number, ["image", "prompt"])
        names = [name for name in rows["image"].unique().to_pylist() if name in images]
        found.update(dict.fromkeys(rows["prompt"].unique().to_pylist(), 0))
        counted = rows["prompt"].filter(pc.is_in(rows["image"], pa.array(names, pa.string())))
        found.update({c["values"]: c["counts"] for c in counted.value_counts().to_pylist()})
    return found


def _among(rows: pa.Table, images: pa.Array, prompts: pa.Array) -> pa.Table:
    return rows.filter(pc.and_(pc.is_in(rows["image"], images), pc.is_in(rows["prompt"], prompts)))


def _keys(rows: pa.Table, images: pa.Array, prompts: pa.Array) -> np.ndarray:
    image = pc.index_in(rows["image"], images).to_numpy().astype(np.int64)
    return np.asarray(image * len(prompts) + pc.index_in(rows["prompt"], prompts).to_numpy())
