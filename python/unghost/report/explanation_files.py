"""The figure, arrays and JSON that `unghost explain` writes for an image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from unghost._utils.claims import Writers, write_numbered
from unghost.attribution.explanation import Explanation
from unghost.attribution.figure import draw_png
from unghost.attribution.settings import Settings

FORMAT_VERSION = 1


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
    columns: Sequence[Explanation], image_name: str, folder: Path
) -> dict[str, Any]:
    """Write the files under a name that is not yet taken, and return the JSON."""
    result = columns[-1]
    presence: dict[str, Any] = {} if result.scores is None else {"presence": result.presence}

    def write_arrays(stream: BinaryIO) -> None:
        np.savez(
            stream,
            prompts=np.array(result.prompts),
            grids=result.grids.numpy(),
            plain_grids=columns[0].grids.numpy(),
            maps=result.maps.numpy(),
            masks=result.masks.numpy(),
            **presence,
        )

    files: Writers = {
        "figure": (".png", lambda stream: stream.write(draw_png(columns))),
        "arrays": (".npz", write_arrays),
    }
    summary = {
        "format": "unghost-explanation",
        "format_version": FORMAT_VERSION,
        "image": image_name,
        **result.to_dict(),
    }
    return write_numbered(folder, Path(image_name).stem, files, summary)
