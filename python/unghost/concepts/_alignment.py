"""Whether a concept's words fit an image (CLIPScore) and its label (BERTScore)."""

from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from unghost.concepts._model import Loader
from unghost.dictionary.embedder import TextEmbedder
from unghost.models.auxiliary.bert import load_bert_scorer
from unghost.models.vit.loading import load_encoder

DEFAULT_CLIP, DEFAULT_BERT = "google/siglip-base-patch16-224", "FacebookAI/roberta-base"
_WORDS = 5


class Judges:
    def __init__(self, clip: str, bert: str, loader: Loader) -> None:
        self._clip = load_encoder(clip, device=loader.device, allow_pickle=loader.allow_pickle)
        self._bert = load_bert_scorer(bert, device=loader.device, allow_pickle=loader.allow_pickle)
        self._embed_text = TextEmbedder(self._clip)
        self.names = {"clip_model": self._clip.name, "bert_model": self._bert.name}

    def embed(self, images: Sequence[Image.Image]) -> list[Tensor]:
        return list(self._clip.embed_images(images))

    def clip_score(self, words: Sequence[str], image: Tensor) -> float:
        (text,) = self._embed_text([f"a photo of {', '.join(words[:_WORDS])}."])
        return 2.5 * max(0.0, float(text @ image))

    def bert_scores(self, words: Sequence[Sequence[str]], labels: Sequence[str]) -> list[float]:
        return self._bert.f1([" ".join(each[:_WORDS]) for each in words], labels) if words else []
