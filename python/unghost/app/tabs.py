"""The page's tabs: from a form's fields to a result, and from that to markup and files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.datastructures import QueryParams

from unghost._utils.errors import UnghostError
from unghost.app import downloads, markup
from unghost.app.chat_bench import ChatBench
from unghost.app.controls import Controls, entries, number
from unghost.app.workbench import Findings, Photo, Workbench
from unghost.attribution.comparison import Comparison
from unghost.attribution.segmentation import Segmentation
from unghost.chat.explainer import Request
from unghost.chat.explanation import ChatExplanation

T = TypeVar("T")


@dataclass(frozen=True)
class Tab(Generic[T]):
    ask: Callable[[Photo, QueryParams], tuple[T, list[str]]]  # the result, and any warnings
    draw: Callable[[Photo, T], str]
    files: Mapping[str, Callable[[T], bytes]]


def tabs_for(bench: Workbench, chat: ChatBench) -> dict[str, Tab[Any]]:
    """Those that the model can have."""
    tabs: dict[str, Tab[Any]] = {
        "explain": Tab(partial(_explain, bench), markup.findings, downloads.OF_FINDINGS),
        # One of that tab's maps, enlarged.
        "map": Tab(partial(_map, bench), markup.enlarged, downloads.OF_PANEL),
    }
    if bench.has_presence:
        tabs |= {
            "segment": Tab(partial(_segment, bench), markup.segments, downloads.OF_SEGMENTATION),
            "compare": Tab(partial(_compare, bench), markup.comparison, downloads.OF_COMPARISON),
        }
    return tabs | {"chat": Tab(partial(_chat, chat), markup.answer, downloads.OF_ANSWER)}


def _explain(bench: Workbench, photo: Photo, fields: QueryParams) -> tuple[Findings, list[str]]:
    controls = Controls(
        entries(fields.get("prompts", "")),
        tuple(fields.getlist("method")),
        fields.get("scale", ""),
        entries(fields.get("distractors", "")),
        number(fields.get("max_atoms", "")),
        "auto" if "automatic" in fields else number(fields.get("max_cosine", "")),
    )
    return bench.explain(photo, controls)


def _map(bench: Workbench, photo: Photo, fields: QueryParams) -> tuple[markup.Panel, list[str]]:
    findings, _ = _explain(bench, photo, fields)
    panels = {panel.key: panel for panel in markup.panels(findings)}
    if (panel := panels.get(fields.get("panel", ""))) is None:
        raise UnghostError("There is no such map: click another.")
    return panel, []


def _segment(bench: Workbench, photo: Photo, fields: QueryParams) -> tuple[Segmentation, list[str]]:
    within = fields.get("within", "").strip() or None
    return bench.segment(photo, entries(fields.get("prompts", "")), within)


def _compare(bench: Workbench, photo: Photo, fields: QueryParams) -> tuple[Comparison, list[str]]:
    first, second = (fields.get(name, "").strip() for name in ("first", "second"))
    return bench.compare(photo, first, second, fields.get("method", ""))


def _chat(bench: ChatBench, photo: Photo, fields: QueryParams) -> tuple[ChatExplanation, list[str]]:
    request = Request.checked(
        fields.get("question", ""),
        fields.get("answer", "").strip() or None,
        entries(fields.get("phrases", "")) or None,
        fields.get("method", ""),
        number(fields.get("max_tokens", "")),
    )
    return bench.explain(photo.image, request, "split" in fields)
