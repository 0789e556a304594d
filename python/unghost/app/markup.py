"""The parts of the page that hold users' text, as HTML in which it is escaped."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from unghost._utils.plotting import data_url
from unghost._utils.text import printable, read_as
from unghost.app.chat_bench import ChatPhoto
from unghost.app.workbench import Findings, MethodMaps, Photo
from unghost.attribution.figure import overlaid
from unghost.attribution.methods import METHODS


def header() -> str:
    return str(_macros().header())


def about(text: str, model: str) -> str:
    return str(_macros().about(text, model))


def messages(texts: Iterable[str], kind: str) -> str:
    return str(_macros().messages(texts, kind))


def photo_card(photo: Photo | ChatPhoto, name: str) -> str:
    return str(_macros().photo(data_url(photo.preview), name, photo.size, photo.notes))


def results(photo: Photo, findings: Findings) -> str:
    columns = [_column(photo.preview, pair, findings.controls.scale) for pair in findings.pairs]
    return str(_macros().results(findings, columns, data_url(photo.preview)))


def _column(preview: Image.Image, pair: MethodMaps, scale: str) -> dict[str, Any]:
    """A method's maps share one colour range, so that prompts and OSP can be compared."""
    low, high = 0.0, 1.0
    if scale == "raw":
        low = min(0.0, float(pair.plain.min()), float(pair.with_osp.min()))
        high = max(float(pair.plain.max()), float(pair.with_osp.max()))
        high = high if high > low else low + 1
    plain, with_osp = (
        [data_url(overlaid(preview, (grid - low) / (high - low))) for grid in grids]
        for grids in (pair.plain, pair.with_osp)
    )
    title = METHODS[pair.method].title
    return {"title": title, "plain": plain, "with_osp": with_osp, "low": low, "high": high}


@cache
def _macros() -> Any:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"printable": printable, "read_as": read_as}
    template = Path(__file__).with_name("markup.html.j2").read_text("utf-8")
    return environment.from_string(template).module
