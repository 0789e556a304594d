"""From residuals to concept vectors: CGDL's bags and bases, and the CoX-LMM baseline."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor

from unghost._utils.loops import progress
from unghost.concepts.contrast import Starts, contrasted, without
from unghost.concepts.crops import Crop, Cropper, Original
from unghost.concepts.decomposers import Decomposer, Factors
from unghost.concepts.metrics import instability, zero_codes
from unghost.concepts.residuals import Asker
from unghost.data.spans import find_span, tokens_in

PIPELINES = ("cgdl", "cox-lmm")
_TOP_CROPS, _SPARES = 8, 12
_CHUNK_VALUES = 1 << 26


@dataclass(frozen=True)
class Found:
    name: str
    vector: Tensor
    norm: float  # of the residuals that it stands for
    crops: list[tuple[Crop, float]]
    positives: int
    negatives: int
    originals: set[Original]  # where it was seen


@dataclass
class Fit:
    """What a pipeline found, and what it has to report."""

    found: list[Found] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    zero_codes: int = 0
    codes: int = 0
    stability: float | None = None


@dataclass
class BagPlan:
    """The crops that CGDL asks about for one concept."""

    own: list[Crop] = field(default_factory=list)
    # Crops of other bags, for a bag that turns out to have no negatives. They are asked about
    # along with the rest, since coming back for them would mean encoding them again.
    spare: list[Crop] = field(default_factory=list)


@dataclass(frozen=True)
class Bag:
    concept: str
    crops: list[Crop]
    present: Tensor  # [crops] bool
    residuals: Tensor  # [crops, width]
    unreadable: int
    borrowed: int


class Contrast:
    """Fits a bag's atom to what its crops add to the same words on a grey picture."""

    def __init__(self, asker: Asker, grey: Crop) -> None:
        self._asker, self._grey = asker, asker.subject(grey)
        self._starts = Starts(asker.model)

    def added(self, bag: Bag) -> Tensor:
        return without(torch.stack([self._asker.subject(crop) for crop in bag.crops]), self._grey)

    def vector(self, concept: str, atom: Tensor, added: Tensor, present: Tensor) -> Tensor:
        return contrasted(self._starts([concept], atom[None])[0], added, present)


def plan_bags(
    originals: Sequence[Original],
    members: Mapping[str, Collection[int]],
    cropper: Cropper,
    cap: int,
) -> tuple[list[Crop], dict[str, BagPlan]]:
    """The distinct crops in the images' order, and each concept's share of them."""
    plans = {concept: BagPlan() for concept in members}
    distinct: dict[str, Crop] = {}
    filed: set[tuple[str, str]] = set()
    with progress("Finding crops", len(originals)) as advance:
        for i, original in enumerate(originals):
            wanting = [c for c, plan in plans.items() if len(plan.own) < cap and i in members[c]]
            for crop in cropper.crops(original) if wanting else ():
                for concept in wanting:
                    if len(plans[concept].own) < cap and (concept, crop.digest) not in filed:
                        filed.add((concept, crop.digest))
                        plans[concept].own.append(distinct.setdefault(crop.digest, crop))
            advance(1)
    crops, numbers = list(distinct.values()), {original: i for i, original in enumerate(originals)}
    spread = sorted(crops, key=lambda crop: crop.digest)
    for concept, plan in plans.items():
        others = (crop for crop in spread if numbers[crop.original] not in members[concept])
        plan.spare += islice((c for c in others if (concept, c.digest) not in filed), _SPARES)
    return crops, plans


def fill_bag(concept: str, plan: BagPlan, prompt: str, asker: Asker) -> Bag:
    rows = [(crop, *asker.verdict(crop, (prompt, concept))) for crop in plan.own]
    readable, borrowed = [row for row in rows if row[1] is not None], []
    if all(present for _, present, _ in readable):
        spares = [(crop, *asker.verdict(crop, (prompt, concept))) for crop in plan.spare]
        borrowed = [row for row in spares if row[1] is False]
    kept = readable + borrowed
    return Bag(
        concept,
        [crop for crop, _, _ in kept],
        torch.tensor([present for _, present, _ in kept], dtype=torch.bool),
        torch.stack([row[2] for row in kept]) if kept else torch.empty(0, asker.model.width),
        len(rows) - len(readable),
        len(borrowed),
    )


def fit_cgdl(bags: Iterable[Bag], decompose: Decomposer, contrast: Contrast | None) -> Fit:
    """Two bases for each bag, of which one is the concept, or is where its contrast starts."""
    fit = Fit()
    folds: tuple[list[Tensor], list[Tensor]] = ([], [])
    for chunk in _chunks(bags, fit):
        whole = [(bag.residuals, bag.present) for bag in chunk]
        added = {bag.concept: contrast.added(bag) for bag in chunk} if contrast else {}
        for bag, factors in zip(chunk, _factorise(whole, decompose), strict=True):
            fit.zero_codes += zero_codes(factors.codes)
            fit.codes += factors.codes.numel()
            if not (found := _concept(bag, factors)):
                fit.missing[bag.concept] = "Neither basis is active on its positive crops."
            elif contrast:
                fit.found.append(_contrasted(found, bag, added[bag.concept], contrast))
            else:
                fit.found.append(found)
        splits = [(bag, _first_half(bag.crops)) for bag in chunk]
        splits = [(b, half) for b, half in splits if b.present[half].any() & b.present[~half].any()]
        for side, vectors in enumerate(folds):
            parts = [(b.residuals[half == side], b.present[half == side]) for b, half in splits]
            for (bag, half), each in zip(splits, _factorise(parts, decompose), strict=True):
                present = bag.present[half == side]
                vector = each.atoms[positive_basis(each.codes, present)]
                if contrast:
                    rows = added[bag.concept][half == side]
                    vector = contrast.vector(bag.concept, vector, rows, present)
                vectors.append(vector)
    if folds[0]:
        fit.stability = instability(torch.stack(folds[0]), torch.stack(folds[1]))
    return fit


def positive_basis(codes: Tensor, present: Tensor) -> int:
    """The basis with the most positives among its top crops; in a tie, the more active on them."""
    count = min(_TOP_CROPS, int(present.sum()))
    merits = [
        (int(present[_strongest(column, count)].sum()), float(column[present].sum()))
        for column in codes.T
    ]
    return merits.index(max(merits))


def _factorise(bags: Sequence[tuple[Tensor, Tensor]], decompose: Decomposer) -> list[Factors]:
    """From the labels; a bag with no negatives has nothing to contrast, and gets one basis."""
    results: dict[int, Factors] = {}
    for rank in (1, 2):
        if chosen := [i for i, (_, present) in enumerate(bags) if present.all() == (rank == 1)]:
            rows, labels = [bags[i][0] for i in chosen], [(~bags[i][1]).long() for i in chosen]
            results.update(zip(chosen, decompose(rows, rank, labels), strict=True))
    return [results[i] for i in range(len(bags))]


def _concept(bag: Bag, factors: Factors) -> Found | None:
    basis, positives = positive_basis(factors.codes, bag.present), int(bag.present.sum())
    codes = factors.codes[:, basis]
    if not (codes[bag.present].any() and factors.atoms[basis].any()):
        return None
    return Found(
        bag.concept,
        factors.atoms[basis],
        float(bag.residuals[bag.present].norm(dim=1).mean()),
        [(bag.crops[i], float(codes[i])) for i in _strongest(codes, min(_TOP_CROPS, positives))],
        positives,
        len(bag.crops) - positives,
        {crop.original for crop, present in zip(bag.crops, bag.present, strict=True) if present},
    )


def _contrasted(found: Found, bag: Bag, added: Tensor, contrast: Contrast) -> Found:
    """Its top crops are now the positives that the new vector scores best."""
    vector = contrast.vector(bag.concept, found.vector, added, bag.present)
    scores = added @ vector
    order = scores.argsort(descending=True, stable=True)
    best = order[bag.present[order]][:_TOP_CROPS].tolist()
    return replace(found, vector=vector, crops=[(bag.crops[i], float(scores[i])) for i in best])


def _chunks(bags: Iterable[Bag], fit: Fit) -> Iterator[list[Bag]]:
    """The bags that can give a concept, a few at a time. `fit` is told of what is amiss."""
    chunk: list[Bag] = []
    for bag in bags:
        if bag.unreadable:
            fit.notes.append(f"{bag.concept}: {bag.unreadable} answers said neither yes nor no.")
        if not bag.present.any():
            fit.missing[bag.concept] = _why_no_positives(bag)
            continue
        if bag.borrowed:
            fit.notes.append(f"{bag.concept}: {bag.borrowed} negatives came from other bags.")
        elif bag.present.all():
            fit.notes.append(f"{bag.concept}: the model saw it in every crop, so none contrasts.")
        chunk.append(bag)
        if sum(each.residuals.numel() for each in chunk) >= _CHUNK_VALUES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _why_no_positives(bag: Bag) -> str:
    if readable := len(bag.crops) - bag.borrowed:
        return f"The model saw it in none of {readable + bag.unreadable} crops."
    if bag.unreadable:
        return f"None of {bag.unreadable} answers said yes or no: try another prompt or model."
    return "SAM found no region in its images: use grid crops."


def fit_cox_lmm(
    originals: Sequence[Original],
    words: Sequence[str],
    asker: Asker,
    decompose: Decomposer,
    cap: int,
    size: int | None,
) -> Fit:
    """Parekh et al. (2024): one dictionary of `size` atoms for the words of whole captions."""
    crops, said, rows = _first_mentions(originals, words, asker, cap)
    absent = [word for word in words if word not in set(said)]
    fit = Fit(missing=dict.fromkeys(absent, "No caption has this word."))
    if not rows:
        return fit
    residuals = torch.stack(rows)
    rank = min(size or len(words) - len(absent), len(rows))

    def factorise(part: Tensor) -> Factors:
        return decompose([part], min(rank, len(part)))[0]

    codes, atoms = factorise(residuals)
    fit.zero_codes, fit.codes = zero_codes(codes), codes.numel()
    for i, atom in enumerate(atoms):
        own = codes[:, i] * (codes.argmax(1) == i)
        if not (members := _strongest(own, len(own))) or not atom.any():
            fit.notes.append(f"Atom {i} is no caption's strongest, and was dropped.")
            continue
        # An atom has no name of its own: it takes the commonest word among its rows.
        word, count = Counter(said[row] for row in members).most_common(1)[0]
        top = [(crops[row], float(own[row])) for row in members[:_TOP_CROPS]]
        norm, seen = (
            float(residuals[members].norm(dim=1).mean()),
            {crops[r].original for r in members},
        )
        fit.found.append(Found(word, atom, norm, top, count, len(members) - count, seen))
    for word in words:
        if word not in fit.missing and all(found.name != word for found in fit.found):
            fit.missing[word] = "No atom is mostly about this word."
    if not (half := _first_half(crops)).all():
        fit.stability = instability(*(factorise(residuals[h]).atoms for h in (half, ~half)))
    return fit


def _first_mentions(
    originals: Sequence[Original], words: Sequence[str], asker: Asker, cap: int
) -> tuple[list[Crop], list[str], list[Tensor]]:
    crops, said, rows = [], [], []
    counts: Counter[str] = Counter()
    for original in originals:
        caption = asker.caption(original)
        text = "".join(caption.pieces)
        for word in words:
            if counts[word] < cap and (span := find_span(text, word)):
                counts[word] += 1
                crops.append(Crop(original, (0, 0, *caption.size), original.digest))
                said.append(word)
                rows.append(caption.residuals[tokens_in(caption.pieces, span)[0]].clone())
    return crops, said, rows


def _strongest(codes: Tensor, count: int) -> list[int]:
    """The rows that activate an atom most, of those that activate it at all."""
    order = codes.argsort(descending=True, stable=True)[:count]
    return order[codes[order] > 0].tolist()


def _first_half(crops: Sequence[Crop]) -> Tensor:
    """Splits rows by image, so that overlapping crops never fall on both sides."""
    originals = {
        original: i for i, original in enumerate(dict.fromkeys(crop.original for crop in crops))
    }
    return torch.tensor([originals[crop.original] % 2 == 0 for crop in crops], dtype=torch.bool)
