"""BERTScore (Zhang et al. 2020), without idf weights or rescaling."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched
from unghost.models import hub
from unghost.models.checkpoints import load_checkpoint, load_tokenizer
from unghost.models.runtime import choose_device

# The layers that its authors found to agree best with people.
_LAYERS = {
    "bert-base-uncased": 9,
    "bert-large-uncased": 18,
    "bert-base-multilingual-cased": 9,
    "distilbert-base-uncased": 5,
    "distilroberta-base": 5,
    "roberta-base": 10,
    "roberta-large": 17,
    "roberta-large-mnli": 19,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
}
_BATCH = 32


class BertScorer:
    def __init__(self, model: Any, tokenizer: Any, name: str) -> None:
        self._model, self._tokenizer, self.name = model, tokenizer, name
        last = model.config.num_hidden_layers
        self.layer: int = min(last, _LAYERS.get(os.path.basename(os.path.normpath(name)), last))
        # RoBERTa's positions start at 2.
        positions = getattr(model.config, "max_position_embeddings", 514)
        limit = tokenizer.model_max_length
        self._window = limit if limit <= positions else positions - 2

    def f1(self, candidates: Sequence[str], references: Sequence[str]) -> list[float]:
        """One score per pair. An empty text scores 0, and a long one is cut to the window."""
        if isinstance(candidates, str) or isinstance(references, str):
            raise UnghostError("BERTScore takes lists of texts: put each text in a list.")
        if len(candidates) != len(references):
            raise UnghostError(
                f"BERTScore got {len(candidates)} candidates and {len(references)} references: "
                "give one reference for each."
            )
        # By length, so that a batch holds little padding.
        texts = sorted(dict.fromkeys([*candidates, *references]), key=len)
        tokens: dict[str, tuple[Tensor, Tensor]] = {}
        for batch in batched(texts, _BATCH):
            tokens.update(zip(batch, self._encode(batch), strict=True))
        return [_f1(*tokens[c], *tokens[r]) for c, r in zip(candidates, references, strict=True)]

    @torch.no_grad()
    def _encode(self, texts: list[str]) -> list[tuple[Tensor, Tensor]]:
        """Each text's unit token vectors, and which of them are not start or end marks."""
        # After a space, RoBERTa reads the first word as it reads the others.
        inputs = self._tokenizer(
            [f" {text.strip()}".rstrip() for text in texts],
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=self._window,
            return_special_tokens_mask=True,
            return_tensors="pt",
        )
        words, real = inputs.pop("special_tokens_mask") == 0, inputs["attention_mask"] == 1
        output = self._model(**inputs.to(self._model.device), output_hidden_states=True)
        vectors = functional.normalize(output.hidden_states[self.layer], dim=-1).cpu()
        return [(v[kept], w[kept]) for v, w, kept in zip(vectors, words, real, strict=True)]


def _f1(candidate: Tensor, its_words: Tensor, reference: Tensor, true_words: Tensor) -> float:
    if not (its_words.any() and true_words.any()):
        return 0.0
    # As in the authors' package, a word may match a mark, but a mark needs no match.
    cosines = candidate @ reference.T
    precision = float(cosines[its_words].amax(1).mean())
    recall = float(cosines[:, true_words].amax(0).mean())
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def load_bert_scorer(
    name: str | os.PathLike[str] = "FacebookAI/roberta-base",
    *,
    device: str | torch.device | None = None,
    allow_pickle: bool = False,
) -> BertScorer:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    target, name = choose_device(device), os.path.expanduser(name)
    config = hub.read_json(name, "config.json")
    kind = config.get("model_type")
    if kind not in MODEL_FOR_MASKED_LM_MAPPING_NAMES or config.get("is_encoder_decoder"):
        raise UnghostError(
            f"{name} is of type {kind!r}: use a text encoder, such as FacebookAI/roberta-base."
        )
    tokenizer = load_tokenizer(name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UnghostError(f"{name} has no tokenizer files: save its tokenizer beside it.")
    # Masked language models are saved without the pooler, which no score reads.
    model = load_checkpoint(
        transformers.AutoModel,
        name,
        torch.float32,
        allow_pickle,
        device=target,
        unused=("pooler.",),
    )
    return BertScorer(model, tokenizer, name)
