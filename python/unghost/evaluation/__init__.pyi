from .arms import evaluate
from .chat import evaluate_chat
from .chat_result import ChatEvaluation
from .ghosts import Leakage, LeakageStudy, leakage, leakage_study
from .protocols import open_dataset
from .result import Evaluation
from .sources import GhostSources, ghost_sources
from .tuning import Tuning, ablate, tune

__all__ = [
    "ChatEvaluation",
    "Evaluation",
    "GhostSources",
    "Leakage",
    "LeakageStudy",
    "Tuning",
    "ablate",
    "evaluate",
    "evaluate_chat",
    "ghost_sources",
    "leakage",
    "leakage_study",
    "open_dataset",
    "tune",
]
