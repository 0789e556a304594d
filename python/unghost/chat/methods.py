"""The ways to judge a phrase, by name."""

from unghost.chat.asking import ask
from unghost.chat.baselines import lens, probability, tam
from unghost.chat.grounding import ground
from unghost.chat.sight import Method

DEFAULT_METHOD = "probe"
METHODS = {
    "probe": Method(ground, has_maps=True),
    "ask": Method(ask, has_maps=False),
    "probability": Method(probability, has_maps=False),
    "lens": Method(lens, has_maps=True),
    "tam": Method(tam, has_maps=True),
}
