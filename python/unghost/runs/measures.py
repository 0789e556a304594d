"""A batch's maps, boiled down on the device to a row for each image and prompt."""

from typing import NamedTuple

import numpy as np
import torch

from unghost.attribution.competition import label_map, leads
from unghost.attribution.plan import Maps
from unghost.models.runtime import Download, not_finite, upload


class Measured(NamedTuple):
    """Rows, image by image."""

    columns: dict[str, np.ndarray]  # DAAM's have no presence, similarity or rival
    kept: np.ndarray  # bool: the rows whose maps are in `maps`
    maps: np.ndarray  # float16 [kept, h, w]
    label_maps: np.ndarray | None  # [images, h, w]: one of the image's rows, or -1


class Measurement:
    """Started on the device when it is made. Only `result` waits for it."""

    def __init__(
        self,
        maps: Maps,
        counts: list[int],
        keep_maps: int | None,
        segment: bool = False,
        within: bool = False,
    ) -> None:
        """`counts` are the images' numbers of prompts: what is beyond them is padding."""
        self._real = np.arange(max(counts)) < np.array(counts)[:, None]
        self._model_name, settings = maps.plan.model_name, maps.plan.settings
        grids = maps.scaled()
        masked, scale = grids, grids.new_ones(grids.shape[:2])
        if settings.scale == "raw":
            masked = maps.scaled("minmax")
            # Gradients can be too small for half precision.
            scale = grids.abs().amax((2, 3)).clamp_min(torch.finfo(torch.float32).tiny)
        (height, width), (peak, cell) = grids.shape[2:], grids.flatten(2).max(2)
        flat = peak == grids.amin((2, 3))  # such a map has no peak to place
        columns = {
            "peak": peak,
            "mean": grids.mean((2, 3)),
            "area": (masked > settings.cut).sum((2, 3)) / (height * width),
            "peak_x": ((cell % width + 0.5) / width).masked_fill(flat, torch.nan),
            "peak_y": ((cell // width + 0.5) / height).masked_fill(flat, torch.nan),
            "map_scale": scale,
        }
        if maps.scores:
            columns |= {"presence": maps.scores.presence, "similarity": maps.scores.similarity}
            columns["rival"] = maps.scores.rival.float()  # so that it comes down with the rest
        self._names = list(columns)
        results = {"finite": maps.finite, "columns": torch.stack(list(columns.values())).float()}
        padding = None
        if (segment or keep_maps is not None) and not self._real.all():
            padding = upload(list(~self._real), grids.device)
        if segment:
            ahead = leads(maps, within=within)
            if padding is not None:
                ahead = ahead.masked_fill(padding[..., None, None], -torch.inf)
            results["label_maps"] = label_map(ahead)
        if keep_maps is not None:
            rank = maps.scores.evidence if maps.scores else maps.raw.amax((2, 3))
            if padding is not None:
                rank = rank.masked_fill(padding, -torch.inf)
            best = rank.argsort(dim=1, descending=True, stable=True)[:, :keep_maps]
            kept = results["kept"] = best.sort().values
            grids = grids.gather(1, kept[..., None, None].expand(-1, -1, height, width))
            scale = scale.gather(1, kept)
        self._download = Download(results | {"maps": (grids / scale[..., None, None]).half()})

    def result(self) -> Measured:
        results, real = self._download.wait(), self._real
        if not results["finite"]:
            raise not_finite(self._model_name)
        chosen = results.get("kept", np.broadcast_to(np.arange(real.shape[1]), real.shape))
        kept = np.zeros_like(real)
        np.put_along_axis(kept, chosen, True, 1)
        columns = dict(zip(self._names, results["columns"][:, real], strict=True))
        maps = results["maps"][np.take_along_axis(real, chosen, 1)]
        return Measured(columns, kept[real], maps, results.get("label_maps"))
