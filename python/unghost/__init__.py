"""Heatmaps for vision-language models that stay dark when the thing is not there."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unghost._utils.errors import UnghostError, UnghostWarning

if TYPE_CHECKING:
    from unghost.attribution.coco_results import CocoResults
    from unghost.attribution.comparison import Comparison
    from unghost.attribution.decomposition import Decomposition
    from unghost.attribution.explainer import Explainer
    from unghost.attribution.explanation import Explanation
    from unghost.attribution.generation import trace_generation
    from unghost.attribution.segmentation import Segmentation
    from unghost.attribution.settings import OSP
    from unghost.chat.explainer import ChatExplainer
    from unghost.chat.explanation import ChatExplanation
    from unghost.data.query import Query
    from unghost.report.changes import RunChanges, compare_runs
    from unghost.report.page import write_report
    from unghost.runs.audit import audit
    from unghost.runs.audit_folder import Audit, load_audit
    from unghost.runs.folder import Run, load_run
    from unghost.runs.job import run

__all__ = [
    "OSP",
    "Audit",
    "ChatExplainer",
    "ChatExplanation",
    "CocoResults",
    "Comparison",
    "Decomposition",
    "Explainer",
    "Explanation",
    "Query",
    "Run",
    "RunChanges",
    "Segmentation",
    "UnghostError",
    "UnghostWarning",
    "audit",
    "compare_runs",
    "load_audit",
    "load_run",
    "run",
    "trace_generation",
    "write_report",
]

# Imported on first use, so that `unghost --help` does not wait for torch.
_LAZY_NAMES = {
    "Audit": "unghost.runs.audit_folder",
    "ChatExplainer": "unghost.chat.explainer",
    "ChatExplanation": "unghost.chat.explanation",
    "CocoResults": "unghost.attribution.coco_results",
    "Comparison": "unghost.attribution.comparison",
    "Decomposition": "unghost.attribution.decomposition",
    "Explainer": "unghost.attribution.explainer",
    "Explanation": "unghost.attribution.explanation",
    "OSP": "unghost.attribution.settings",
    "Query": "unghost.data.query",
    "Run": "unghost.runs.folder",
    "RunChanges": "unghost.report.changes",
    "Segmentation": "unghost.attribution.segmentation",
    "audit": "unghost.runs.audit",
    "compare_runs": "unghost.report.changes",
    "load_audit": "unghost.runs.audit_folder",
    "load_run": "unghost.runs.folder",
    "run": "unghost.runs.job",
    "trace_generation": "unghost.attribution.generation",
    "write_report": "unghost.report.page",
}
_LAZY_MODULES = ("concepts", "dictionary", "evaluation", "ops", "study")


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        return getattr(import_module(_LAZY_NAMES[name]), name)
    if name in _LAZY_MODULES:
        return import_module(f"unghost.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("unghost")
    raise AttributeError(f"module 'unghost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_LAZY_MODULES, "__version__"])
