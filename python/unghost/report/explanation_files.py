"""The figure, arrays and JSON that `unghost explain` writes for an image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unghost._utils.claims import Writers, write_numbered
from unghost.attribution.array_files import Stack, stores_full_maps, write_npz
from unghost.attribution.explanation import Explanation
from unghost.attribution.figure import draw_png
from unghost.attribution.settings import Settings

FORMAT_VERSION = 2


def figure_columns(settings: Settings) -> list[Settings]:
    """Plain first, the chosen settings last, and one change at a time between them.

    Plain beside OSP on one scale shows what the projection does; the calibrated column shows
    what calibration adds, so that neither is credited with the other's work.
    """
    uncalibrated = replace(settings, scale="raw" if settings.scale == "raw" else "minmax")
    columns = [replace(uncalibrated, osp=None)]
    for step in (uncalibrated, settings):
        if step != columns[-1]:
            columns.append(step)
    return columns


def write_explanation(
    columns: Sequence[Explanation], image_name: str, folder: Path, full_maps: bool | None = None
) -> dict[str, Any]:
    """Write the files under a name that is not yet taken, and return the JSON."""
    result = columns[-1]
    count = len(result.prompts)
    arrays: dict[str, np.ndarray | Stack] = {
        "prompts": np.array(result.prompts),
        "grids": result.grids.numpy(),
        "plain_grids": columns[0].grids.numpy(),
    }
    if result.scores is not None:
        arrays["presence"] = result.presence.numpy()
    if full_maps := stores_full_maps(full_maps, count, result.image):
        grids = result.grids.split(1)
        arrays["maps"] = Stack(count, (replace(result, grids=g).maps[0].numpy() for g in grids))
        arrays["masks"] = Stack(count, (replace(result, grids=g).masks[0].numpy() for g in grids))
    figure = draw_png(columns)
    files: Writers = {
        "figure": (".png", lambda stream: stream.write(figure)),
        "arrays": (".npz", lambda stream: write_npz(stream, arrays)),
    }
    summary = {
        "format": "unghost-explanation",
        "format_version": FORMAT_VERSION,
        "image": image_name,
        **result.to_dict(),
        "full_maps": full_maps,
    }
    return write_numbered(folder, Path(image_name).stem, files, summary)
