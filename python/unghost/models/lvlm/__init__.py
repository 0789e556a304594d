"""Vision-language chat models from transformers: their answers, and the residuals behind them."""

from unghost.models.lvlm.dialogue import Answer, ImagePrefix, Question
from unghost.models.lvlm.loading import DEFAULT_MODEL, Loader, ModelLike, load_lvlm, wrap_lvlm
from unghost.models.lvlm.model import LVLM
from unghost.models.lvlm.tiles import EncodedImage, Tile

__all__ = [
    "DEFAULT_MODEL",
    "LVLM",
    "Answer",
    "EncodedImage",
    "ImagePrefix",
    "Loader",
    "ModelLike",
    "Question",
    "Tile",
    "load_lvlm",
    "wrap_lvlm",
]
