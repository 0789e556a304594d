"""The shards of an audit: a row for each phrase, or for an answer that has none."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.chat.explainer import ChatExplainer, View, answers
from unghost.chat.explanation import Phrase
from unghost.chat.phrases import mentions
from unghost.chat.sight import Statement
from unghost.data.sources import Item
from unghost.models.lvlm import LVLM
from unghost.runs import shards
from unghost.runs.feeding import ShardMaker
from unghost.runs.questions import Asking

NOTHING_VISIBLE = "It claims nothing visible, or is not in English."


class Interview(Asking):
    noun = "questions or answers"

    def __init__(self, questions: Sequence[str]) -> None:
        """Those for every image."""
        self.questions = questions

    def turns(self, item: Item) -> list[tuple[str, str | None]]:
        """Each question, with its answer if that is given. A table's order does not count."""
        return [
            (question, answer)
            for own, answer in sorted(item.statements) or [(None, None)]
            for question in ([own] if own else self.questions)
        ]

    def asked(self, item: Item) -> str:
        own = json.dumps(sorted(item.statements)).encode()
        return f"{shards.checksum(own) if item.statements else ''}-"


@dataclass(frozen=True)
class Orders:
    interview: Interview
    method: str
    max_tokens: int
    split: bool
    keep_maps: int | None
    batch_size: int


@dataclass
class _Turn:
    view: View
    question: str
    answer: str | None
    cut_short: bool = False
    refusal: str | None = None

    def check(self) -> None:
        """One text that the model cannot read must not end the audit of all the others."""
        try:
            self.view.sight.inspection.tokens(self.question, self.answer or "")
        except UnghostError as error:
            self.refusal = str(error)

    def statement(self) -> Statement:
        answer = self.answer or ""
        found = [] if self.refusal else mentions(answer, self.question)
        return Statement(self.question, answer, found)


class _Row(NamedTuple):
    cells: dict[str, Any]
    grid: np.ndarray | None = None  # float32


class Auditor(ShardMaker[Image.Image, list[_Row]]):
    def __init__(self, model: LVLM, orders: Orders) -> None:
        super().__init__(orders.interview, orders.batch_size)
        self._explainer, self._orders = ChatExplainer(model), orders

    def _prepare(self, image: Image.Image) -> Image.Image:
        return image

    def _measure(self, items: list[Item], images: list[Image.Image]) -> Callable[[], list[_Row]]:
        orders = self._orders
        views = [self._explainer.view(image, split=orders.split) for image in images]
        turns = [
            [_Turn(view, *turn) for turn in orders.interview.turns(item)]
            for item, view in zip(items, views, strict=True)
        ]
        self._answer([turn for own in turns for turn in own])
        rows = [row for each in zip(items, turns, strict=True) for row in self._judge(*each)]
        return lambda: rows

    def _answer(self, turns: list[_Turn]) -> None:
        for turn in turns:
            turn.check()
        waiting = [turn for turn in turns if turn.answer is None and not turn.refusal]
        for batch in batched(waiting, self._orders.batch_size):
            views, questions = [turn.view for turn in batch], [turn.question for turn in batch]
            said = answers(views, questions, self._orders.max_tokens)
            for turn, answer in zip(batch, said, strict=True):
                turn.answer, turn.cut_short = answer
                turn.check()

    def _judge(self, item: Item, turns: list[_Turn]) -> list[_Row]:
        judged = turns[0].view.judge([turn.statement() for turn in turns], self._orders.method)
        rows = [row for each in zip(turns, judged, strict=True) for row in _rows(item, *each)]
        mapped = [i for i, row in enumerate(rows) if row.grid is not None]
        mapped.sort(key=lambda i: rows[i].cells["grounding"])
        kept = set(mapped[: self._orders.keep_maps])
        return [row if i in kept else _Row(row.cells) for i, row in enumerate(rows)]

    def _pack(
        self, number: int, ledger: shards.Ledger, items: list[Item], results: list[list[_Row]]
    ) -> shards.Shard:
        rows = [row for batch in results for row in batch]
        grids = [row.grid for row in rows if row.grid is not None]
        # A grid has its photo's shape, so each lies in the corner of one that holds them all.
        largest = np.max([(0, 0), *(grid.shape for grid in grids)], 0)
        maps, records = np.zeros((len(grids), *largest), "<f2"), []
        places = iter(maps)
        for cells, grid in rows:
            if grid is not None:
                # A doubtful phrase's map can be too dark for half precision.
                scale, (height, width) = float(grid.max()) or 1.0, grid.shape
                next(places)[:height, :width] = grid / scale
                cells = cells | {"map_scale": scale, "map_height": height, "map_width": width}
            records.append(cells)
        table = pa.Table.from_pylist(records, shards.AUDIT_SCHEMA)
        kept = np.array([row.grid is not None for row in rows], bool)
        columns = {name: table[name] for name in table.column_names} | shards.places(number, kept)
        ledger = replace(ledger, rows=len(rows))
        return shards.pack(number, ledger, columns, [maps], schema=shards.AUDIT_SCHEMA)


def _rows(item: Item, turn: _Turn, phrases: list[Phrase]) -> Iterator[_Row]:
    said = {
        "image": item.id,
        "question": turn.question,
        "answer": turn.answer,
        "cut_short": turn.cut_short,
        "width": turn.view.image.width,
        "height": turn.view.image.height,
    }
    if not phrases:
        yield _Row(said | {"unjudged": turn.refusal or NOTHING_VISIBLE})
    for phrase in phrases:
        names = ("grounding", "doubtful", "claim", "subject", "start", "end")
        cells = said | {"phrase": phrase.text} | {name: getattr(phrase, name) for name in names}
        grid = None if phrase.grid is None else phrase.grid.numpy()
        if grid is not None and grid.any():
            y, x = (np.array(np.unravel_index(grid.argmax(), grid.shape)) + 0.5) / grid.shape
            cells |= {"peak_x": x, "peak_y": y}
        yield _Row(cells, grid)
