"""The shards of a run: every prompt on every image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from PIL import Image

from unghost.attribution.plan import Plan, view_encoder, working_memory
from unghost.attribution.presence import SEEN
from unghost.attribution.views import Views
from unghost.data.sources import Item
from unghost.data.truth import Truth
from unghost.models.base import ImageModel
from unghost.runs import shards
from unghost.runs.feeding import ShardMaker
from unghost.runs.measures import Measured, Measurement
from unghost.runs.questions import Questions

_MOST_VIEWS = 512  # enough to keep a large GPU busy
_CPU_BATCH_BYTES = 2**27  # larger batches fall out of cache
_LEAST_RESULT_BYTES = 2**30


@dataclass(frozen=True)
class Orders:
    shared: int  # the plan's first so many prompts are for every image
    most_rows: int  # of any one image
    keep_maps: int | None
    batch_size: int | None
    memory: int | None  # bytes
    segment: bool = False
    parts: Sequence[str] = ()  # if any, the plan's prompts are these as a whole's, then the whole
    truth: Truth | None = None  # of the plan's prompts
    schema: pa.Schema = field(default_factory=lambda: shards.SCHEMA)


class Worker(ShardMaker[Views, Measured]):
    def __init__(self, model: ImageModel, plan: Plan, orders: Orders) -> None:
        self._plan, self._orders = plan, orders
        self._encoder = view_encoder(model, [plan], half=True)
        self._prompts = pa.array(plan.prompts, pa.string())
        self._words = pa.array(plan.words, pa.string())
        truth = orders.truth or Truth((), plan.prompts)
        self._questions = Questions(plan.prompts, orders.shared, truth)
        # A GPU is given its next batch before its last is read. A CPU has finished by then.
        ahead = int(model.device.type == "cuda")
        super().__init__(self._questions, batch_size(plan, model.device, orders), ahead)

    def _prepare(self, image: Image.Image) -> Views:
        return self._encoder.preprocess(image)

    def _measure(self, items: list[Item], images: list[Views]) -> Callable[[], Measured]:
        orders, shared = self._orders, range(self._orders.shared)
        own = list(map(self._questions.own_rows, items))
        rows = [[*shared, *rows] for rows in own] if any(own) else shared
        maps = self._plan.apply(self._encoder.encode(images), rows, orders.memory)
        counts = [len(shared) + len(rows) for rows in own]
        measurement = Measurement(
            maps, counts, orders.keep_maps, orders.segment, bool(orders.parts)
        )
        return measurement.result

    def _pack(
        self, number: int, ledger: shards.Ledger, items: list[Item], results: list[Measured]
    ) -> shards.Shard:
        ledger = replace(ledger, rows=sum(len(each.kept) for each in results))
        columns = self._columns(number, items, results) if results else {}
        maps = [each.maps for each in results]
        label_maps = [each.label_maps for each in results if each.label_maps is not None]
        return shards.pack(number, ledger, columns, maps, label_maps, self._orders.schema)

    def _columns(
        self, number: int, items: list[Item], results: list[Measured]
    ) -> dict[str, pa.Array]:
        rows = list(map(self._questions.rows, items))
        owner = np.repeat(np.arange(len(items)), list(map(len, rows)))
        kept = np.concatenate([each.kept for each in results])
        columns = {
            "image": pa.array([item.id for item in items], pa.string()).take(owner),
            "prompt": self._prompts.take(np.concatenate(rows)),
            **self._questions.label_columns(items),
            **shards.places(number, kept),
        }
        for name in (*shards.MEASURES, "map_scale", "rival"):
            if name in results[0].columns:
                values = np.concatenate([each.columns[name] for each in results])
                columns[name] = pa.array(values, mask=np.isnan(values))
            else:
                columns[name] = pa.nulls(len(owner), pa.float32())
        rival = columns["rival"].cast(pa.int32())
        return columns | {
            "seen": pc.greater_equal(columns["presence"], SEEN),
            "rival": self._words.take(pc.if_else(pc.less(rival, 0), None, rival)),
        }


def batch_size(plan: Plan, device: torch.device, orders: Orders) -> int:
    """The user's, or the largest power of two whose forward pass suits the device's memory."""
    memory, views = working_memory(device), len(plan.layout.boxes)
    # Raw, scaled and half-precision maps of the whole batch are held at once, and any leads.
    results = orders.most_rows * math.prod(plan.layout.merged) * (24 if orders.segment else 16)
    most = max(1, max(memory, _LEAST_RESULT_BYTES) // results)
    if orders.batch_size:
        return min(orders.batch_size, most)
    room = _CPU_BATCH_BYTES if device.type == "cpu" else memory
    fitting = min(room // plan.footprint.forward, _MOST_VIEWS) // views
    return 2 ** int(math.log2(max(1, min(fitting, most))))
