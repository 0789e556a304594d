"""The usual ways to judge a chat model's words, to compare the default with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost._utils.loops import batched
from unghost.chat.sight import Sight, Statement, Verdict

_STATES_AT_ONCE = 256  # each has as many logits as the vocabulary has tokens


@dataclass(frozen=True, eq=False)
class _Turn:
    tokens: list[int]
    final: Tensor  # [tokens, width]
    spans: list[range]  # of each mention


def probability(sight: Sight, statements: Sequence[Statement]) -> list[Verdict]:
    """How likely the model is to say the phrase, after the words before it."""
    verdicts = []
    for turn in _turns(sight, statements):
        for span in turn.spans:
            logits = sight.model.logits(turn.final[span.start - 1 : span.stop - 1])
            own = logits.log_softmax(-1)[range(len(span)), turn.tokens[span.start : span.stop]]
            verdicts.append(Verdict(float(own.sum().cpu().double().exp())))
    return verdicts


def lens(sight: Sight, statements: Sequence[Statement]) -> list[Verdict]:
    """The logit lens: the phrase's standard score among all words, read at each image token."""
    inspection, model = sight.inspection, sight.model
    phrases = [
        inspection.tokens(s.question, s.answer)[span.start : span.stop]
        for s in statements
        for span in (inspection.span(s.question, s.answer, m.start, m.end) for m in s.mentions)
    ]
    parts = []
    for states in inspection.image_states.split(_STATES_AT_ONCE):
        logits = model.logits(states)
        spread, mean = torch.std_mean(logits, -1)
        parts.append((torch.stack([logits[:, p].mean(-1) for p in phrases]) - mean) / spread)
    scores = torch.cat(parts, -1)
    return _by_peak(scores.amax(-1), sight.token_map(scores))


def tam(sight: Sight, statements: Sequence[Statement]) -> list[Verdict]:
    """Token Activation Maps, of Li et al. (ICCV 2025), averaged over the phrase's tokens."""
    maps = []
    for turn in _turns(sight, statements):
        words = sight.model.unembedding(turn.tokens)
        on_image = (words @ sight.inspection.image_states.T).relu()
        on_text, ids = (words @ turn.final.T).relu(), torch.tensor(turn.tokens)
        for span in turn.spans:
            own = [
                _without_context(on_image, on_text[i] * (ids != ids[i]).to(words), i) for i in span
            ]
            maps.append(sight.token_map(torch.stack(own), rank_gaussian).mean(0))
    grids = torch.stack(maps)
    return _by_peak(grids.amax((-2, -1)), grids)


def _without_context(on_image: Tensor, relevance: Tensor, token: int) -> Tensor:
    """A token's map, less its least-squares share of the maps of the tokens before it."""
    context = F.normalize(relevance[:token] @ on_image[:token], dim=0)
    return (on_image[token] - (on_image[token] @ context) * context).relu()


def rank_gaussian(grids: Tensor) -> Tensor:
    """TAM's 3 x 3 filter: a Gaussian over ranks, nearer the median the more alike values are."""
    mode = "reflect" if min(grids.shape[-2:]) > 1 else "replicate"
    windows = F.unfold(F.pad(grids[:, None], (1, 1, 1, 1), mode), 3).sort(1).values
    spread, mean = torch.std_mean(windows, 1, correction=0, keepdim=True)
    sigma = (spread / mean).nan_to_num(0).clamp_min(1e-3)
    ranks = torch.arange(-4, 5, device=grids.device)[:, None]
    return (windows * (-0.5 * (ranks / sigma) ** 2).softmax(1)).sum(1).view_as(grids)


def _by_peak(peaks: Tensor, grids: Tensor) -> list[Verdict]:
    """Squashed into 0..1, in their order. Neither method has a threshold of its own."""
    squashed = (1 + F.softsign(peaks.cpu().double())) / 2
    return [Verdict(*verdict) for verdict in zip(squashed.tolist(), grids, strict=True)]


def _turns(sight: Sight, statements: Sequence[Statement]) -> Iterator[_Turn]:
    inspection = sight.inspection
    for batch in batched(statements, sight.rows_at_once):
        rows = [inspection.tokens(s.question, s.answer) for s in batch]
        for s, row, states in zip(batch, rows, inspection.read(rows), strict=True):
            spans = [inspection.span(s.question, s.answer, m.start, m.end) for m in s.mentions]
            yield _Turn(row, states, spans)
