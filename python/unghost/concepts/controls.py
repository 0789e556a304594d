"""How much of an attribution comes from the images, and how much from the names alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unghost._utils.loops import batched
from unghost.concepts import prompts
from unghost.concepts.attribution import PHRASE_CUT, SUBJECT_CUT, Attributor
from unghost.concepts.contrast import Starts, grey, name_vectors, without
from unghost.models.lvlm import LVLM, Answer, ImagePrefix, Question

_BINS = 1 << 16  # of the scores from -1 to 1, so that memory does not grow with the pairs
_NAMES_AT_ONCE = 32
_DARK = 64  # a grey other than the one that attribution compares with


def control_vectors(model: LVLM, names: Sequence[str]) -> dict[str, Tensor]:
    """Unit vectors that are made from the names, with no image."""
    forced, described = [], []
    for some in batched(names, _NAMES_AT_ONCE):
        forced.append(prompts.unseen(model, prompts.DEFAULT_PROMPT, some))
        questions = [Question(None, prompts.about(n), prompts.SUBJECT_OPENING) for n in some]
        described.append(model.read(questions).next_residuals())
    atoms = F.normalize(torch.cat(forced), dim=1)
    return {
        "no image": Starts(model)(names, atoms),
        "no image, no-contrast": atoms,
        "no image, described": F.normalize(torch.cat(described), dim=1),
        "unembedding": name_vectors(model, names),
    }


class _Tally:
    """How well some vectors tell each image's subject from the other subjects."""

    def __init__(self, vectors: Tensor, subjects: Sequence[int], count: int) -> None:
        self._vectors, self._subjects, self._count = vectors, torch.tensor(subjects), count
        self._hits: list[list[bool]] = []
        self._own: list[int] = []
        self._others = torch.zeros(_BINS + 1, dtype=torch.float64)

    def add(self, residual: Tensor, added: Tensor, subject: int) -> None:
        scores, plain = self._vectors @ added, self._vectors @ residual
        self._hits.append([bool(self._subjects[s.argmax()] == subject) for s in (scores, plain)])
        best = torch.full((self._count,), -1.0).scatter_reduce(0, self._subjects, scores, "amax")
        bins = ((best + 1) / 2 * _BINS).round().long()
        self._own.append(int(bins[subject]))
        self._others += bins[torch.arange(self._count) != subject].bincount(minlength=_BINS + 1)

    def per_image(self) -> dict[str, Tensor]:
        """For AUROC, the share of all wrong pairs' scores that the image's own score is above."""
        top1, plain = torch.tensor(self._hits, dtype=torch.float64).T
        if not self._others.any():
            return {"top1": top1, "plain_top1": plain}
        below = (self._others.cumsum(0) - self._others / 2) / self._others.sum()
        return {"top1": top1, "plain_top1": plain, "auroc": below[self._own]}


class Controls:
    """Follows an evaluation, and measures the controls and each dictionary on its images."""

    def __init__(
        self,
        model: LVLM,
        dictionaries: Sequence[tuple[Tensor, Sequence[str]]],
        subjects: Mapping[str, str],
    ) -> None:
        """A dictionary is its vectors and their labels. `subjects` gives each label's class."""
        self._model, self._targets = model, sorted(set(subjects.values()))
        self._grey, self._dark = model.look([grey(), grey(_DARK)])
        self.on_grey, on_dark = prompts.subjects(model, [self._grey, self._dark])
        self._dark_adds = without(on_dark, self.on_grey)
        self._blind: dict[str, list[Answer]] = {}

        def tally(vectors: Tensor, labels: Sequence[str]) -> _Tally:
            own = [self._targets.index(subjects[label]) for label in labels]
            return _Tally(vectors, own, len(self._targets))

        names = list(subjects)
        self._controls = {n: tally(v, names) for n, v in control_vectors(model, names).items()}
        self._tallies = [tally(*each) for each in dictionaries]
        self._attributors = [Attributor(model, vectors) for vectors, _ in dictionaries]
        self._vectors = [vectors for vectors, _ in dictionaries]
        self._subjects = [[subjects[label] for label in labels] for _, labels in dictionaries]
        self._fits: list[list[dict[str, bool]]] = [[] for _ in dictionaries]

    def add(self, prefix: ImagePrefix, residual: Tensor, subject: str, draw: float) -> None:
        """`residual` predicts the image's subject, and `draw` in [0, 1) picks a wrong name."""
        if subject not in self._targets:
            return
        added = without(residual, self.on_grey)
        for tally in (*self._controls.values(), *self._tallies):
            tally.add(residual, added, self._targets.index(subject))
        others = [name for name in self._targets if name != subject]
        names = [subject, others[int(draw * len(others))]] if others else [subject]
        said = self._say([prefix] * len(names), names)
        for name in names:
            if name not in self._blind:
                self._blind[name] = self._say([self._grey, self._dark], [name] * 2)
        on_grey, on_dark = self._blind[subject]
        trials = {
            "own_name": (said[0], on_grey, added),
            "on_grey": (on_dark, on_grey, self._dark_adds),
        }
        if others:
            trials["other_name"] = said[1], self._blind[names[1]][0], added
        for i, attributor in enumerate(self._attributors):
            scores = {
                kind: attributor.of_image(answer, blind, self._vectors[i] @ adds).amax(0)
                for kind, (answer, blind, adds) in trials.items()
            }
            fits = {kind: bool(own.max() >= PHRASE_CUT) for kind, own in scores.items()}
            fits["own_name"] &= self._subjects[i][int(scores["own_name"].argmax())] == subject
            active = (self._vectors[i] @ added >= SUBJECT_CUT).tolist()
            fitting = {name for name, on in zip(self._subjects[i], active, strict=True) if on}
            fits |= {"subject": subject in fitting, "other_subject": bool(fitting - {subject})}
            self._fits[i].append(fits)

    def summary(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The controls' figures, and each dictionary's. Empty if no image showed a concept."""
        if not self._fits[0]:
            return [], [{} for _ in self._fits]
        controls = {title: tally.per_image() for title, tally in self._controls.items()}
        results = []
        for tally, fits in zip(self._tallies, self._fits, strict=True):
            own = tally.per_image()
            leads = {
                name: _lead(own[name], max((c[name] for c in controls.values()), key=torch.mean))
                for name in own
            }
            shares = {kind: sum(each[kind] for each in fits) / len(fits) for kind in fits[0]}
            results.append(_means(own) | {"lead": leads, "fits": shares})
        return [{"title": title} | _means(each) for title, each in controls.items()], results

    def _say(self, prefixes: Sequence[ImagePrefix], names: Sequence[str]) -> list[Answer]:
        dialogue = self._model.read([Question(prefix, prompts.SUBJECT) for prefix in prefixes])
        return dialogue.force([("a", name) for name in names])


def _means(values: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: float(each.mean()) for name, each in values.items()}


def _lead(own: Tensor, control: Tensor) -> dict[str, float | None]:
    """The mean difference over images, and half of its normal 95% interval."""
    margin = 1.96 * float((own - control).std()) / len(own) ** 0.5 if len(own) > 1 else None
    return {"mean": float((own - control).mean()), "margin": margin}
