"""The page and its results, as HTML in which users' text is escaped."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image
from torch import Tensor

from unghost._utils.plotting import data_url
from unghost._utils.text import printable, read_as
from unghost.app import glossary
from unghost.app.chat_bench import MOST_TOKENS
from unghost.app.controls import MOST_PROMPTS
from unghost.app.workbench import Findings, Photo, Workbench
from unghost.attribution import comparison_figure, segmentation_figure
from unghost.attribution.comparison import Comparison
from unghost.attribution.explanation import Explanation, verdict
from unghost.attribution.figure import overlaid
from unghost.attribution.methods import METHODS
from unghost.attribution.osp import DEFAULT_ATOMS
from unghost.attribution.segmentation import Segmentation
from unghost.chat import methods as chat_methods
from unghost.chat.explainer import DEFAULT_QUESTION, MAX_TOKENS
from unghost.chat.explanation import ChatExplanation
from unghost.chat.page import draw_html
from unghost.data.images import shrunk

LARGE = 1400  # pixels, at most, of a picture that may fill the window
_FIRST_METHODS = ("densecam", "legrad")


@dataclass(frozen=True)
class Panel:
    """A prompt's map from one method, with OSP or without."""

    result: Explanation
    row: int
    low: float
    high: float

    @property
    def key(self) -> str:
        return f"{self.result.settings.method}-{bool(self.result.settings.osp):d}-{self.row}"

    @property
    def title(self) -> str:
        return METHODS[self.result.settings.method].title

    @property
    def heat(self) -> Tensor:
        return (self.result.grids[self.row] - self.low) / (self.high - self.low)

    def url(self, photo: Image.Image) -> str:
        return data_url(overlaid(photo, self.heat))


def panels(found: Findings) -> Iterator[Panel]:
    """A method's maps share one colour range, so that prompts and OSP can be compared."""
    for pair in found.pairs:
        low, high = 0.0, 1.0
        if found.controls.scale == "raw":
            low = min(0.0, *(float(each.grids.min()) for each in pair))
            high = max(float(each.grids.max()) for each in pair)
            high = high if high > low else low + 1
        for row in range(len(found.controls.prompts)):
            yield from (Panel(result, row, low, high) for result in pair)


def page(bench: Workbench, chat_model: str, tabs: list[str], edition: str) -> str:
    methods = [(name, METHODS[name].title, glossary.METHODS[name]) for name in bench.methods]
    return (
        _environment()
        .get_template("page.html.j2")
        .render(
            edition=edition,
            tabs=tabs,
            bench=bench,
            methods=methods,
            ticked=[name for name in bench.methods if name in _FIRST_METHODS] or bench.methods[:1],
            scales=[(name, name, glossary.SCALES[name]) for name in bench.scales],
            most_prompts=MOST_PROMPTS,
            atoms=DEFAULT_ATOMS,
            chat_model=chat_model,
            chat_methods=[(n, n, glossary.CHAT_METHODS[n]) for n in chat_methods.METHODS],
            chat_method=chat_methods.DEFAULT_METHOD,
            question=DEFAULT_QUESTION,
            tokens=MAX_TOKENS,
            most_tokens=MOST_TOKENS,
        )
    )


def warnings(texts: Iterable[str]) -> str:
    return str(_macros().warnings(texts))


def photo_card(photo: Photo) -> str:
    return str(_macros().photo(photo))


def findings(photo: Photo, found: Findings) -> str:
    return str(_macros().findings(found, list(panels(found)), photo.preview))


def enlarged(photo: Photo, panel: Panel) -> str:
    return str(_macros().enlarged(panel.url(shrunk(photo.image, LARGE))))


def segments(_: Photo, result: Segmentation) -> str:
    picture = segmentation_figure.overlay(result, LARGE)
    colours = [f"#{each.tobytes().hex()}" for each in segmentation_figure.palette(result)[1:]]
    return str(_macros().segments(result.to_dict(), picture, colours))


def comparison(photo: Photo, result: Comparison) -> str:
    picture = comparison_figure.overlay(result, shrunk(photo.image, LARGE))
    return str(_macros().comparison(result, picture, METHODS[result.method].title))


def answer(_: Photo, result: ChatExplanation) -> str:
    has_maps = any(phrase.grid is not None for phrase in result.phrases)
    return str(_macros().answer_files(bool(result.phrases), has_maps)) + draw_html(result)


def _macros() -> Any:
    return _environment().get_template("markup.html.j2").module


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"printable": printable, "read_as": read_as, "data_url": data_url}
    environment.globals["verdict"] = verdict
    return environment
