"""Text to unit embeddings, through memory, then the disk cache, then the text tower."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from unghost._utils.cache import Cache
from unghost._utils.errors import UnghostWarning
from unghost._utils.loops import batched, progress
from unghost.models.vit.encoder import DualEncoder, Tokens

_BATCH = 16
_MOST_IN_MEMORY = 30_000  # 2,000 prompts with their rivals


class EmbeddingCache:
    """The embeddings of texts under one model, which `fingerprint` identifies."""

    def __init__(self, fingerprint: str) -> None:
        self._cache = Cache("embeddings", fingerprint, ("text", "vector"))

    def get(self, keys: Sequence[str]) -> dict[str, Tensor]:
        return {
            key: torch.from_numpy(np.frombuffer(blob, "<f4").astype(np.float32))
            for key, blob in self._cache.get(keys).items()
        }

    def put(self, vectors: Mapping[str, Tensor]) -> None:
        """One with NaN or infinity is left out, so that it cannot stick."""
        arrays = {key: v.detach().cpu().float().numpy().astype("<f4") for key, v in vectors.items()}
        self._cache.put({key: a.tobytes() for key, a in arrays.items() if np.isfinite(a).all()})


class TextEmbedder:
    """Valid for as long as the text tower's stamp stays as it was when this was made."""

    def __init__(self, encoder: DualEncoder) -> None:
        self._encoder = encoder
        fingerprint = encoder.text_fingerprint()
        self._disk = EmbeddingCache(fingerprint) if fingerprint else None
        self._memory: dict[str, tuple[Tensor, str | None]] = {}

    def __call__(self, texts: Sequence[str], what: str = "text") -> Tensor:
        """[texts, width], float32 on the CPU. `what` names the texts in the progress bar."""
        known = {text: hit for text in texts if (hit := self._memory.get(text)) is not None}
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            fetched = self._fetch(new, what)
            if len(self._memory) > _MOST_IN_MEMORY:
                self._memory.clear()
            self._memory.update(fetched)
            known.update(fetched)
        for text, (_, kept) in known.items():
            if kept is not None:
                warnings.warn(
                    f"{_shorten(text)!r} is longer than the model's text window. Everything "
                    f"after {'...' + kept[-40:]!r} was cut.",
                    UnghostWarning,
                    stacklevel=2,
                )
        return torch.stack([known[text][0] for text in texts])

    def kept(self, text: str) -> str | None:
        """What the text window holds of a text that it cuts, as the tokenizer spells it."""
        hit = self._memory.get(text)
        return hit[1] if hit else self._encoder.tokenize(text).kept_text

    def _fetch(self, texts: list[str], what: str) -> dict[str, tuple[Tensor, str | None]]:
        # Token ids make a better key than text: they also capture the tokenizer.
        tokens = {text: self._encoder.tokenize(text) for text in texts}
        ids_by_key = {_key(each): each.ids for each in tokens.values()}
        vectors = self._disk.get(list(ids_by_key)) if self._disk else {}
        missing = [key for key in ids_by_key if key not in vectors]
        with progress(f"Encoding {what} (once)", len(missing), show=len(missing) > _BATCH) as step:
            for keys in batched(missing, _BATCH):
                batch = self._encoder.embed_tokens([ids_by_key[key] for key in keys])
                encoded = dict(zip(keys, batch, strict=True))
                if self._disk:
                    self._disk.put(encoded)
                vectors.update(encoded)
                step(len(keys))
        return {text: (vectors[_key(each)], each.kept_text) for text, each in tokens.items()}


def _key(tokens: Tokens) -> str:
    return " ".join(map(str, tokens.ids))


def _shorten(text: str) -> str:
    return text if len(text) <= 50 else text[:47] + "..."
