"""The default method: ask whether a claim is true, and find the patches that name its subject."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from unghost.attribution.grids import min_max, smooth_to_mean
from unghost.chat.asking import margins
from unghost.chat.phrases import with_article
from unghost.chat.sight import Sight, Statement, Verdict
from unghost.models.lvlm.tiles import EncodedImage
from unghost.ops.matmul import row_products

YES_BIAS = 1.0  # in log-odds: a model that has no evidence leans to yes
CONTRAST = 0.4  # of the faded image
SIGMA = 0.055  # as a share of the photo's side
_QUESTION, _LEAD_IN = "Describe the image.", "The image shows "


def ground(sight: Sight, statements: Sequence[Statement]) -> list[Verdict]:
    mentions = [mention for statement in statements for mention in statement.mentions]
    scores = (margins(sight, mentions) - YES_BIAS).sigmoid().tolist()
    subjects = list(dict.fromkeys(mention.subject for mention in mentions))
    # Cubed, so that the rest of the photo is dark. The order of the cells stays.
    grids = dict(zip(subjects, min_max(locate(sight, subjects), -math.inf) ** 3, strict=True))
    return [Verdict(score, grids[m.subject]) for score, m in zip(scores, mentions, strict=True)]


def locate(sight: Sight, things: Sequence[str]) -> Tensor:
    """[things, rows, columns]: each patch's cosine with what makes the model say the thing."""
    inspection, model = sight.inspection, sight.model
    mean_word, turns = model.mean_unembedding(), []
    for thing in things:
        reply = _LEAD_IN + with_article(thing)
        tokens = inspection.tokens(_QUESTION, reply)
        name = inspection.span(_QUESTION, reply, len(reply) - len(thing), len(reply))
        words = model.unembedding(tokens[name.start : name.stop])
        turns.append((tokens[: name.stop - 1], words - mean_word))
    directions = inspection.patch_gradients(_faded(inspection.encoded), turns)
    # At unit length, or the few long patches that hold the whole scene would be every map's peak.
    patches = F.normalize(inspection.encoded.patches.float(), dim=-1)
    grids = sight.patch_map(row_products(F.normalize(directions, dim=-1), patches))
    return smooth_to_mean(grids, SIGMA * math.sqrt(grids[0].numel()))


def _faded(image: EncodedImage) -> EncodedImage:
    """Its tokens drawn towards their mean. On the sharp image, a few of them rule the gradient."""

    def fade(tokens: Tensor) -> Tensor:
        return tokens.mean(-2, keepdim=True).lerp(tokens, CONTRAST)

    return replace(image, features=fade(image.features), deepstack=fade(image.deepstack))
