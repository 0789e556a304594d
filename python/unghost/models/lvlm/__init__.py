"""Vision-language chat models from transformers: their answers, and the residuals behind them."""

from unghost.models.lvlm.dialogue import Answer, ImagePrefix, Question
from unghost.models.lvlm.loading import DEFAULT_MODEL, Loader, ModelLike, load_lvlm, wrap_lvlm
from unghost.models.lvlm.model import LVLM

__all__ = [
    "DEFAULT_MODEL",
    "LVLM",
    "Answer",
    "ImagePrefix",
    "Loader",
    "ModelLike",
    "Question",
    "load_lvlm",
    "wrap_lvlm",
]
