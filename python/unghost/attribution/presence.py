"""Whether the model sees a prompt: it stands out somewhere, and no rival beats it there.

Scores are standard scores against the vocabulary, so one set of constants serves every model.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost.attribution.cells import cell_embeddings, region_embeddings, view_embeddings
from unghost.attribution.views import Layout
from unghost.dictionary.relatives import Role
from unghost.models.base import DenseFeatures, memoised
from unghost.ops.matmul import linear

# Runs and presets record this name. Whatever changes a presence, even the lexicon, needs a new one.
DEFINITION = "rivals-v2"
SEEN = 0.5  # the least presence that counts as seen

FROM_VOCABULARY = 24  # rivals, whose scores are at hand
CUT = 2.52  # the standing at which presence is one half
CROWD_WEIGHT, CROWD_SHARPNESS = 0.7, 1.5
BODY_FROM = 2.0  # a body's score beyond this is credited to its parts, up to 1
VIEW_HANDICAP = 0.6  # a view also scores what only goes with its subject
VIEW_SAY = 0.7  # the most that views add to a rival's lead: it may be elsewhere in them
_SLOPE, _VETO_SLOPE, _SUBJECT_SLOPE, _FOCUS = 4.0, 2.0, 3.0, 2.0
_GHOST, _THERE = 2.0, 3.0  # the scores of a prompt and of its rival from which that is named
_PLAIN = 0.5  # a head start in being named: "cow" says more than "beef cattle"
_NEARLY_MAX = 16  # the sharpness of a soft maximum that a matrix product can take
_FARTHEST, _LEAST_NORMAL = -80, 1e-37  # of a logit, and of a float32


class Contest(NamedTuple):
    """The text side. All but `words` has a row for each prompt. Vectors are centred."""

    words: Tensor  # [words, width]: the vocabulary, then all other rivals
    targets: Tensor
    roles: Tensor  # the `Role` of each word of the vocabulary
    rivals: Tensor  # indices into `words`; in the first FROM_VOCABULARY columns, into its start
    tolerances: Tensor  # the lead that each rival needs; infinite for padding

    def of(self, index: Any) -> "Contest":
        return Contest(self.words, *(part[index] for part in self[1:]))

    def like(self, other: Tensor) -> "Contest":
        return Contest(*(t.to(other if t.is_floating_point() else other.device) for t in self))

    def without_rivals(self, vectors: Tensor) -> "Contest":
        roles, rivals = (t.new_zeros(len(vectors), t.shape[1]) for t in (self.roles, self.rivals))
        return Contest(self.words, vectors, roles, rivals, rivals + torch.inf)

    @property
    def working_bytes(self) -> int:
        vectors = self.rivals.shape[1] - FROM_VOCABULARY + 4
        return 4 * (vectors * self.words.shape[1] + 6 * self.roles.shape[1])


class _Places(NamedTuple):
    """Embeddings, with the vocabulary's scores z on them: [images, ..., places]."""

    embeddings: Tensor
    scores: Tensor
    best: Tensor  # the greatest z
    near_best: Tensor  # exp(_NEARLY_MAX * (z - best))
    crowd: Tensor  # each word's share of the crowd's score, beyond an average word's


def presence_from(evidence: Tensor) -> Tensor:
    return torch.sigmoid(_SLOPE * evidence)


def evidence_from(log_odds: Tensor) -> Tensor:
    """For a model that has a probability of its own, which is then the presence."""
    return log_odds / _SLOPE


def judge(
    features: DenseFeatures, layout: Layout, vocabulary: Tensor, contest: Contest
) -> tuple[Tensor, Tensor]:
    """[images, prompts]: the evidence, positive if seen; and the rival ahead of it, or -1.

    Regions find small things. The views' own embeddings are the better judges of fine differences.
    """
    places, views = _regions_and_views(features, layout, vocabulary), len(layout.boxes)
    scores, standing = _score(places, contest)
    peaks, own, focuses = [], [], []
    for some in (slice(None, -views), slice(-views, None)):
        focuses.append(
            (_FOCUS * standing[..., some]).softmax(-1)
        )  # where the prompt is at its best
        peaks.append(standing[..., some].amax(-1, keepdim=True))
        own.append((focuses[-1] * scores[..., some]).sum(-1, keepdim=True))
    in_regions, in_views = _rival_scores(places, contest, *focuses) - torch.stack(own)

    by_region, by_view = peaks[0], peaks[1] - VIEW_HANDICAP
    is_subject = torch.sigmoid(_SUBJECT_SLOPE * (by_view - by_region))
    in_both = in_regions + ((in_views - in_regions) / 2).clamp_max(VIEW_SAY)
    leads = in_both.lerp(in_views, is_subject)
    margin = by_region.maximum(by_view) - CUT
    evidence = margin.minimum(_VETO_SLOPE * (contest.tolerances - leads).amin(-1, keepdim=True))

    # Where the prompt itself is faint, a rival that is ahead of it is only less absent.
    score = own[0].maximum(own[1])
    is_there = (margin > 0) | (score >= _GHOST) & (score + leads >= _THERE)
    named = is_there & (leads > 0) & contest.tolerances.isfinite()
    ranks = leads.add(contest.rivals < len(vocabulary), alpha=_PLAIN).masked_fill_(~named, 0)
    rank, column = ranks.max(-1, keepdim=True)
    rival = contest.rivals.expand_as(leads).gather(-1, column).masked_fill_(rank == 0, -1)
    return evidence[..., 0], rival[..., 0]


def cell_standing(
    features: DenseFeatures, layout: Layout, layers: int, vocabulary: Tensor, contest: Contest
) -> Tensor:
    """[images, prompts, rows, columns]. Unlike raw maps, these compare across prompts."""
    places = _cells(features, layout, layers, vocabulary)
    return _score(places, contest)[1].unflatten(-1, layout.merged)


def _rival_scores(places: _Places, contest: Contest, regions: Tensor, views: Tensor) -> Tensor:
    """[2, images, prompts, rivals]: the mean under each prompt's weights for regions, and views."""
    counts = [regions.shape[-1], views.shape[-1]]
    scores, embeddings = places.scores.split(counts, -1), places.embeddings.split(counts, -1)
    everyday = contest.rivals[..., :FROM_VOCABULARY].expand(len(views), -1, -1)
    others = contest.words[contest.rivals[..., FROM_VOCABULARY:]]
    # Regions are many, so they are averaged before they are scored. Views are few.
    in_regions = (
        (regions @ scores[0].mT).gather(-1, everyday),
        torch.einsum("ipw,iprw->ipr", regions @ embeddings[0].mT, others),
    )
    in_each_view = (
        scores[1]
        .take_along_dim(everyday.flatten(1)[..., None], 1)
        .unflatten(1, everyday.shape[1:]),
        torch.einsum("iprw,iwv->iprv", others, embeddings[1]),
    )
    in_views = (torch.cat(in_each_view, 2) * views[:, :, None]).sum(-1)
    return torch.stack([torch.cat(in_regions, -1), in_views])


def _score(places: _Places, contest: Contest) -> tuple[Tensor, Tensor]:
    """[images, prompts, places]: the best score of a prompt and its kinds; and its standing.

    Its standing is that score, less a share of the crowd's: a soft maximum over unrelated words.
    """

    def having(role: Role) -> Tensor:
        return (contest.roles == role).to(places.best.dtype)

    def best(role: Role) -> Tensor:
        # Most sums are zero, whose logarithm a CPU is slow at.
        logs = _product(having(role), places.near_best).clamp_min_(_LEAST_NORMAL).log_()
        return places.best.add(
            torch.threshold_(logs, _FARTHEST - 1, -torch.inf), alpha=1 / _NEARLY_MAX
        )

    scores = _product(contest.targets, places.embeddings).maximum(best(Role.KIND))
    crowd = _product(having(Role.UNRELATED), places.crowd).log1p_()
    # A model names a body and not its parts, so they seldom stand out on their own.
    on_body = best(Role.BODY).sub_(BODY_FROM).clamp_(0, 1)
    standing = scores.sub(crowd, alpha=CROWD_WEIGHT / CROWD_SHARPNESS)
    return scores, standing.add_(on_body)


def _product(rows: Tensor, places: Tensor) -> Tensor:
    """`rows @ places`, as one large product where the images share their prompts."""
    return linear(places.mT, rows[0]).mT.contiguous() if len(rows) == 1 else rows @ places


@memoised
def _regions_and_views(features: DenseFeatures, layout: Layout, vocabulary: Tensor) -> _Places:
    both = (embed(features, layout, vocabulary) for embed in (region_embeddings, view_embeddings))
    return _places(torch.cat(list(both), -1), vocabulary)


@memoised
def _cells(features: DenseFeatures, layout: Layout, layers: int, vocabulary: Tensor) -> _Places:
    return _places(cell_embeddings(features, layout, layers, vocabulary).flatten(2), vocabulary)


def _places(embeddings: Tensor, vocabulary: Tensor) -> _Places:
    scores = vocabulary @ embeddings
    best = scores.amax(1, keepdim=True)
    # What would be subnormal is dropped: a CPU is slow at it.
    near_best = F.threshold((scores - best).mul_(_NEARLY_MAX), _FARTHEST, -torch.inf).exp_()
    crowd = (scores * CROWD_SHARPNESS).expm1_().div_(len(vocabulary))
    return _Places(embeddings, scores, best, near_best, crowd)
