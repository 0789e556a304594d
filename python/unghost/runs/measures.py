"""One image's maps, boiled down to a row for each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unghost.attribution.daam import DaamPlan
from unghost.attribution.plan import Plan, Rows
from unghost.attribution.presence import presence
from unghost.attribution.views import Scene


@dataclass(frozen=True)
class Measured:
    columns: dict[str, np.ndarray]  # DAAM's have no presence and no similarity
    kept: np.ndarray  # bool: the rows whose maps are in `maps`
    maps: np.ndarray  # float16 [kept, h, w]


def measure(
    plan: Plan | DaamPlan, scene: Scene, chunks: Sequence[Rows], keep_maps: int | None
) -> Measured:
    parts = [_measure_chunk(plan, scene, rows) for rows in chunks]
    columns = {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
    maps, rank = columns.pop("maps"), columns.pop("rank")
    kept = np.zeros(len(maps), bool)
    kept[np.argsort(-rank, kind="stable")[:keep_maps]] = True
    return Measured(columns, kept, maps[kept])


def _measure_chunk(plan: Plan | DaamPlan, scene: Scene, rows: Rows) -> dict[str, Tensor]:
    raw, settings, columns = plan.maps(scene, rows), plan.settings, {}
    if isinstance(plan, Plan):
        # Evidence ranks as presence does, but does not saturate.
        columns["rank"] = plan.evidence(scene, rows)
        columns["presence"] = presence(columns["rank"])
        columns["similarity"] = plan.similarity(scene, rows)
    else:
        columns["rank"] = raw.amax((1, 2))
    grids = plan.method.rescale(raw, settings.scale, columns.get("presence"))
    masked, scale = grids, torch.ones(len(grids))
    if settings.scale == "raw":
        masked = plan.method.rescale(raw, "minmax", None)
        # Gradients can be too small for half precision.
        scale = grids.abs().amax((1, 2)).clamp_min(torch.finfo(torch.float32).tiny)
    (height, width), (peak, cell) = grids.shape[1:], grids.flatten(1).max(1)
    flat = peak == grids.amin((1, 2))  # such a map has no peak to place
    return columns | {
        "peak": peak,
        "mean": grids.mean((1, 2)),
        "area": (masked > settings.cut).float().mean((1, 2)),
        "peak_x": ((cell % width + 0.5) / width).masked_fill(flat, torch.nan),
        "peak_y": ((cell // width + 0.5) / height).masked_fill(flat, torch.nan),
        "map_scale": scale,
        "maps": (grids / scale[:, None, None]).half(),
    }
