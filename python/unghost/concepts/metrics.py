"""The measures of a concept dictionary. The CGDL paper names them; the definitions are ours."""

from collections import Counter
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from unghost.dictionary.embedder import TextEmbedder
from unghost.models.auxiliary.bert import load_bert_scorer
from unghost.models.loading import load_encoder
from unghost.models.lvlm import LVLM, Loader

DEFAULT_CLIP, DEFAULT_BERT = "google/siglip-base-patch16-224", "FacebookAI/roberta-base"
FRACTIONS = [step / 10 for step in range(11)]  # of the coordinates, along a curve
_ZERO_TOLERANCE = 1e-3  # of the largest code in the matrix
_OVERLAP_WORDS, _JUDGED_WORDS = 10, 5
_RANKS = 3


def zero_codes(codes: Tensor) -> int:
    return int((codes <= _ZERO_TOLERANCE * codes.max()).sum())


def instability(first: Tensor, second: Tensor) -> float:
    """Mean 1 - cosine between two sets of unit atoms, under their best one-to-one matching."""
    from scipy.optimize import linear_sum_assignment

    costs = (1 - first @ second.T).clamp_min(0).numpy()
    return float(costs[linear_sum_assignment(costs)].mean())


def overlap(words: Sequence[Sequence[str]]) -> float | None:
    """Over ordered pairs, the share of a concept's top words that the other has too.

    Concepts without words are left out: they would look perfectly distinct.
    """
    tops = [set(each[:_OVERLAP_WORDS]) for each in words if each]
    if len(tops) < 2:
        return None
    holders = Counter(word for top in tops for word in top)
    shares = sum(sum(holders[word] - 1 for word in top) / len(top) for top in tops)
    return shares / (len(tops) * (len(tops) - 1))


class Judges:
    """Whether a concept's words fit an image (CLIPScore) and its label (BERTScore)."""

    def __init__(self, clip: str, bert: str, loader: Loader) -> None:
        self._clip = load_encoder(clip, device=loader.device, allow_pickle=loader.allow_pickle)
        self._bert = load_bert_scorer(bert, device=loader.device, allow_pickle=loader.allow_pickle)
        self._embed_text = TextEmbedder(self._clip)
        self.names = {"clip_model": self._clip.name, "bert_model": self._bert.name}

    def embed(self, images: Sequence[Image.Image]) -> list[Tensor]:
        return list(self._clip.embed_images(images))

    def clip_score(self, words: Sequence[str], image: Tensor) -> float:
        (text,) = self._embed_text([f"a photo of {', '.join(words[:_JUDGED_WORDS])}."])
        return 2.5 * max(0.0, float(text @ image))

    def bert_scores(self, words: Sequence[Sequence[str]], labels: Sequence[str]) -> list[float]:
        return self._bert.f1([" ".join(each[:_JUDGED_WORDS]) for each in words], labels)


def concept_curves(model: LVLM, residual: Tensor, vectors: Tensor) -> Tensor:
    """C-Deletion and C-Insertion (Section 5.3 of the paper): [2, rank, fraction].

    A value is the probability of the residual's likeliest token. Each of the residual's nearest
    concepts stands in for it, at its length. The concept's coordinates are then zeroed, or put
    in, from the largest gradient of that token's logit down.
    """
    with torch.inference_mode(False), torch.enable_grad():
        residual, vectors = residual.clone(), vectors.clone()
        token = int(model.logits(residual).argmax())
        nearest = (vectors @ residual).topk(min(_RANKS, len(vectors))).indices
        concepts = (vectors[nearest] * residual.norm()).requires_grad_()
        (gradient,) = torch.autograd.grad(model.logits(concepts)[:, token].sum(), concepts)
    with torch.no_grad():
        places = gradient.abs().argsort(descending=True, stable=True).argsort()
        counts = (torch.tensor(FRACTIONS) * len(residual)).round()
        chosen = places[:, None] < counts[:, None]
        changed = concepts[:, None] * torch.stack([~chosen, chosen])
        return model.logits(changed).softmax(-1)[..., token].cpu()
