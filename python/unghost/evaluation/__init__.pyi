from .arms import evaluate
from .ghosts import Leakage, LeakageStudy, leakage, leakage_study
from .protocols import open_dataset
from .result import Evaluation
from .sources import GhostSources, ghost_sources
from .tuning import Tuning, ablate, tune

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
