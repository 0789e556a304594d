"""What an image adds to a residual, and concept vectors that are fitted to it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unghost.data.spans import WORD
from unghost.models.lvlm import LVLM

# Both were chosen with SmolVLM-256M, on the photos that bench/concepts.py discovers in.
_RIDGE = 1.0  # about how many crops the starting vector is worth
_LEAST_TARGET = 0.3
_SAMPLED_TOKENS = 4096


def grey(level: int = 128) -> Image.Image:
    return Image.new("RGB", (384, 384), (level,) * 3)


def without(vectors: Tensor, others: Tensor) -> Tensor:
    """The part of each unit vector that is orthogonal to its other.

    With residuals, and those of the same words on a grey image, it is what the image adds.
    """
    vectors, others = F.normalize(vectors, dim=-1), F.normalize(others, dim=-1)
    return vectors - (vectors * others).sum(-1, keepdim=True) * others


def name_vectors(model: LVLM, names: Sequence[str]) -> Tensor:
    """For each name, the unit mean of the unembedding of its words' first tokens."""
    firsts = ([model.first_token(word) for word in WORD.findall(name)] for name in names)
    rows = [F.normalize(model.unembedding(tokens).cpu(), dim=1).mean(0) for tokens in firsts]
    return F.normalize(torch.stack(rows), dim=1)


class Starts:
    """Halfway between unit atoms and their names, less what all tokens have in common."""

    def __init__(self, model: LVLM) -> None:
        size = len(model.logits(torch.zeros(model.width)))
        sample = model.unembedding(range(0, size, size // _SAMPLED_TOKENS | 1))
        self._model, self._common = model, sample.mean(0).cpu()

    def __call__(self, names: Sequence[str], atoms: Tensor) -> Tensor:
        named = F.normalize(without(name_vectors(self._model, names), self._common), dim=1)
        return F.normalize(atoms + named, dim=1)


def contrasted(start: Tensor, added: Tensor, present: Tensor) -> Tensor:
    """The unit vector near `start` that scores positive crops alike, and negative ones 0.

    It is a ridge regression on what each crop adds to the same words, which name no concept.
    """
    rows, vector = added.double(), start.double()
    scores = rows @ vector
    errors = present * scores[present].mean().clamp_min(_LEAST_TARGET) - scores
    # Either form gives the same step: the smaller system is solved.
    wide = len(rows) <= len(vector)
    gram = rows @ rows.T if wide else rows.T @ rows
    gram.diagonal().add_(_RIDGE)
    solved = torch.linalg.solve(gram, errors if wide else errors @ rows)
    return F.normalize(vector + (solved @ rows if wide else solved), dim=0).float()
