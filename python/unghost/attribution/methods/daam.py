"""DAAM (Tang et al., 2023): Stable Diffusion's cross-attention to a word, with OSP on its keys."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unghost.attribution.methods.base import Method
from unghost.models.base import Capability
from unghost.models.diffusion.adapter import Latents
from unghost.models.diffusion.prompts import KeyProjection, WordQuery


class WordQueries(NamedTuple):
    per_view: Sequence[Sequence[WordQuery]]
    projection: KeyProjection | None


def daam(features: Latents, queries: WordQueries, layers: int) -> Tensor:
    pairs = zip(features.latents, queries.per_view, strict=True)
    maps = [features.model.heat(latent, words, queries.projection) for latent, words in pairs]
    return pad_sequence(maps, batch_first=True)


DAAM = Method("DAAM", daam, needs=Capability.KEY_PROJECTION)
