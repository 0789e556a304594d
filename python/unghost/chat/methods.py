"""The ways to judge a phrase, by name."""

from unghost.chat.asking import ask
from unghost.chat.baselines import lens, probability, tam
from unghost.chat.grounding import ground
from unghost.chat.sight import Method

DEFAULT_METHOD = "probe"
METHODS = {
    "probe": Method(ground),
    "ask": Method(ask),
    "probability": Method(probability),
    "lens": Method(lens),
    "tam": Method(tam),
}
