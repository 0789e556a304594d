"""The parts of the page that hold users' text, as HTML in which it is escaped."""

import base64
import io
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image
from torch import Tensor

from unghost._utils.text import printable, read_as
from unghost.app.workbench import Findings, MethodMaps, Photo
from unghost.attribution.figure import overlay
from unghost.attribution.grids import resize
from unghost.attribution.methods import METHODS


def header(model: str) -> str:
    return str(_macros().header(model))


def messages(texts: Iterable[str], kind: str) -> str:
    return str(_macros().messages(texts, kind))


def photo_card(photo: Photo, name: str) -> str:
    return str(_macros().photo(_data_url(photo.preview), name, photo.size, photo.notes))


def results(photo: Photo, findings: Findings) -> str:
    columns = [_column(photo.preview, pair, findings.controls.scale) for pair in findings.pairs]
    return str(_macros().results(findings, columns, _data_url(photo.preview)))


def _column(preview: Image.Image, pair: MethodMaps, scale: str) -> dict[str, Any]:
    """A method's maps share one colour range, so that prompts and OSP can be compared."""
    low, high = 0.0, 1.0
    if scale == "raw":
        low = min(0.0, float(pair.plain.min()), float(pair.with_osp.min()))
        high = max(float(pair.plain.max()), float(pair.with_osp.max()))
        high = high if high > low else low + 1
    plain, with_osp = (
        [_panel(preview, (grid - low) / (high - low)) for grid in grids]
        for grids in (pair.plain, pair.with_osp)
    )
    title = METHODS[pair.method].title
    return {"title": title, "plain": plain, "with_osp": with_osp, "low": low, "high": high}


def _panel(preview: Image.Image, grid: Tensor) -> str:
    heat = resize(grid[None], (preview.height, preview.width))[0].numpy()
    return _data_url(Image.fromarray((overlay(preview, heat) * 255).round().astype(np.uint8)))


def _data_url(image: Image.Image) -> str:
    """In the page itself, so that nothing of the photo is written to disk."""
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()


@cache
def _macros() -> Any:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"printable": printable, "read_as": read_as}
    template = Path(__file__).with_name("markup.html.j2").read_text("utf-8")
    return environment.from_string(template).module
