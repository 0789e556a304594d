"""How much of an answer's tokens each concept accounts for."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.concepts.contrast import without
from unghost.models.lvlm import LVLM, Answer

# Chosen with SmolVLM-256M, on the photos that bench/concepts.py discovers in.
PHRASE_CUT, SUBJECT_CUT = 0.08, 0.12  # the least score of a concept that fits
_UNRELATED, _RELATED = 0.25, 0.6  # of the way from a vector's mean logit to its largest
_RIVAL = 0.8  # of the best concept's share: "cat" is related to a dog, but belongs to a cat
_VECTORS_AT_ONCE = 64  # each has a logit for the whole vocabulary


class Attributor:
    def __init__(self, model: LVLM, vectors: Tensor) -> None:
        self._model, self._vectors = model, vectors
        chunks = map(model.logits, vectors.split(_VECTORS_AT_ONCE))
        ends = [torch.stack([logits.mean(1), logits.amax(1)]) for logits in chunks]
        self._mean, self._peak = torch.cat(ends, 1)

    def of_text(self, answer: Answer) -> Tensor:
        """Scores, [tokens, concepts], where there is no image."""
        activations = F.normalize(answer.residuals, dim=1) @ self._vectors.T
        return activations.relu() * self._relevance(answer.tokens)

    def of_image(self, answer: Answer, on_grey: Answer, subject: Tensor) -> Tensor:
        """Likewise. `subject` is each concept's activation where the image's subject is predicted.

        It counts at every token, since an image adds little to a word that was said before.
        """
        activations = without(answer.residuals, on_grey.residuals) @ self._vectors.T
        return activations.maximum(subject).relu() * self._relevance(answer.tokens)

    def _relevance(self, tokens: Sequence[int]) -> Tensor:
        """1 for the tokens that a vector predicts, and 0 for those that it does not."""
        logits = self._model.unembedding(tokens).cpu() @ self._vectors.T
        share = (logits - self._mean) / (self._peak - self._mean).clamp_min(1e-12)
        related = ((share - _UNRELATED) / (_RELATED - _UNRELATED)).clamp(0, 1)
        return related * (share >= _RIVAL * share.amax(1, keepdim=True))
