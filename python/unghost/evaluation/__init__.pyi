from .arms import evaluate
from .ghosts import GhostSources, Leakage, LeakageStudy, ghost_sources, leakage, leakage_study
from .protocols import open_dataset
from .result import Evaluation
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
