from ._evaluate import evaluate
from ._ghost_sources import GhostSources, ghost_sources
from ._leakage import Leakage, leakage
from ._leakage_study import LeakageStudy, leakage_study
from ._protocols import open_dataset
from ._result import Evaluation
from ._tune import Tuning, ablate, tune

__all__ = [
    "Evaluation",
    "GhostSources",
    "Leakage",
    "LeakageStudy",
    "Tuning",
    "ablate",
    "evaluate",
    "ghost_sources",
    "leakage",
    "leakage_study",
    "open_dataset",
    "tune",
]
