"""The files that `unghost explain` and `Explanation.save` write for an image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unghost._utils.claims import Writers, write_numbered
from unghost._utils.storage import Location
from unghost.attribution.array_files import Stack, stores_full_maps, write_npz
from unghost.attribution.explanation import Explanation, check_map_size
from unghost.attribution.figure import draw_png
from unghost.attribution.picture_files import for_each_prompt, mask_image, require_folder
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
    columns: Sequence[Explanation],
    image_name: str,
    folder: Location,
    full_maps: bool | None = None,
    *,
    overlays: bool = False,
    masks: bool = False,
    boxes: bool = False,
) -> dict[str, Any]:
    """Write the files under a name that is not yet taken, and return the JSON."""
    require_folder(folder)
    result = columns[-1]
    count = len(result.prompts)

    def alone(index: int) -> Explanation:
        """Which makes only that one map."""
        return replace(result, grids=result.grids[index : index + 1])

    arrays: dict[str, np.ndarray | Stack] = {
        "prompts": np.array(result.prompts),
        "grids": result.grids.numpy(),
    }
    if not columns[0].settings.osp:
        arrays["plain_grids"] = columns[0].grids.numpy()
    if result.scores is not None:
        arrays["presence"] = result.presence.numpy()
    if full_maps := stores_full_maps(full_maps, count, result.image):
        check_map_size(count, result.image)
        arrays["maps"] = Stack(count, (alone(i).maps[0].numpy() for i in range(count)))
        arrays["masks"] = Stack(count, (alone(i).masks[0].numpy() for i in range(count)))
    figure = draw_png(columns)
    files: Writers = {
        "figure": (".png", lambda stream: stream.write(figure)),
        "arrays": (".npz", lambda stream: write_npz(stream, arrays)),
    }
    if overlays:
        drawn = for_each_prompt("overlay", result.prompts, lambda i: result.overlay(i, boxes=boxes))
        files = {**files, **drawn}
    if masks:
        cut = for_each_prompt(
            "mask", result.prompts, lambda i: mask_image(alone(i).masks[0].numpy())
        )
        files = {**files, **cut}
    summary = {
        "format": "unghost-explanation",
        "format_version": FORMAT_VERSION,
        "image": image_name,
        **result.to_dict(),
        "full_maps": full_maps,
    }
    if boxes:
        summary["boxes"] = [region.to_dict() for region in result.boxes]
    return write_numbered(folder, Path(image_name).stem, files, summary)
