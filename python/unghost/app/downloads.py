"""What can be taken from the page: the library's own figures and numbers, made in memory."""

import io
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost._utils.storage import csv_bytes, json_bytes
from unghost.app.markup import Panel
from unghost.app.workbench import Findings
from unghost.attribution import comparison_figure, figure, segmentation_figure
from unghost.attribution.comparison import Comparison
from unghost.attribution.segmentation import Segmentation
from unghost.chat import figure as chat_figure
from unghost.chat.explanation import ChatExplanation

_DPI = 150


def _png(image: Image.Image) -> bytes:
    image.save(stream := io.BytesIO(), "PNG", compress_level=3)
    return stream.getvalue()


def _npz(grids: Mapping[str, Tensor]) -> bytes:
    arrays: dict[str, Any] = {name: grid.numpy() for name, grid in grids.items()}
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def _json(result: Segmentation | Comparison | ChatExplanation) -> bytes:
    return json_bytes(result.to_dict())


def _sheets(findings: Findings) -> bytes:
    """One under the other, since each method has its own presence and its own raw units."""
    sheets = [Image.open(io.BytesIO(figure.draw_png(pair, _DPI))) for pair in findings.pairs]
    return _png(Image.fromarray(np.concatenate([np.asarray(sheet) for sheet in sheets])))


def _prompt_rows(findings: Findings) -> Iterator[dict[str, Any]]:
    for result in chain(*findings.pairs):
        settings = result.settings
        how = {"method": settings.method, "osp": bool(settings.osp), "scale": settings.scale}
        for row in result.to_dict()["prompts"]:
            del row["removed"], row["stop"]
            yield row | how | {"model": result.model}


def _grids(findings: Findings) -> bytes:
    grids: dict[str, Tensor] = {}
    for plain, with_osp in findings.pairs:
        method = plain.settings.method
        grids |= {method: plain.grids, f"{method}_osp": with_osp.grids}
    return _npz(grids)


def _comparison_row(result: Comparison) -> bytes:
    names = "first", "second", "preferred", "margin", "highest", "lowest", "reference"
    summary, how = result.to_dict(), {"method": result.method, "model": result.model}
    return csv_bytes([{name: summary[name] for name in names} | how])


def _phrase_rows(result: ChatExplanation) -> bytes:
    if not result.phrases:
        raise UnghostError("No phrase of this answer was judged, so there are no numbers.")
    how = {"method": result.method, "model": result.model}
    return csv_bytes(phrase.to_dict() | how for phrase in result.phrases)


def _phrase_grids(result: ChatExplanation) -> bytes:
    if not (grids := [phrase.grid for phrase in result.phrases if phrase.grid is not None]):
        raise UnghostError("This answer has no maps.")
    return _npz({"grids": torch.stack(grids)})


OF_FINDINGS: dict[str, Callable[[Findings], bytes]] = {
    "png": _sheets,
    "csv": lambda findings: csv_bytes(_prompt_rows(findings)),
    "json": lambda findings: json_bytes([each.to_dict() for each in chain(*findings.pairs)]),
    "npz": _grids,
}
OF_PANEL: dict[str, Callable[[Panel], bytes]] = {
    "png": lambda panel: _png(panel.result.overlay(panel.row)),
}
OF_SEGMENTATION: dict[str, Callable[[Segmentation], bytes]] = {
    "png": segmentation_figure.draw_png,
    "csv": lambda result: csv_bytes(
        row | {"model": result.model} for row in result.to_dict()["prompts"]
    ),
    "json": _json,
    "labels.png": lambda result: _png(segmentation_figure.label_image(result)),
}
OF_COMPARISON: dict[str, Callable[[Comparison], bytes]] = {
    "png": lambda result: comparison_figure.draw_png(result, _DPI),
    "csv": _comparison_row,
    "json": _json,
    "npz": lambda result: _npz({"grid": result.grid}),
}
OF_ANSWER: dict[str, Callable[[ChatExplanation], bytes]] = {
    "png": lambda result: chat_figure.draw_png(result, _DPI),
    "csv": _phrase_rows,
    "json": _json,
    "npz": _phrase_grids,
}
