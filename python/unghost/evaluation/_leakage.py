"""From text alone: which labels will ghost onto which (Section 6.1 of the OSP paper)."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost._utils.storage import make_folder, write_atomically, write_json
from unghost.attribution.explainer import Explainer
from unghost.attribution.options import Options
from unghost.attribution.plan import as_prompts

JSON_FILE = "leakage.json"
FILES = (JSON_FILE, "leakage.png")
MOST_LABELS = 5000


@dataclass(frozen=True, eq=False, repr=False)
class Leakage:
    """By Eq. 11, the map of label i holds `cosines[i, j]` times the map of label j."""

    labels: list[str]
    cosines: Tensor
    """[labels, labels], between the plain embeddings."""
    after_osp: Tensor
    """[labels, labels]: the same, with row i's query purified."""

    def worst(self, count: int = 20) -> list[dict[str, Any]]:
        """The closest pairs: each label ghosts on images of the other. OSP treats the two apart."""
        first, second = torch.triu_indices(len(self.labels), len(self.labels), 1)
        order = self.cosines[first, second].topk(min(count, len(first))).indices
        return [
            {
                "labels": [self.labels[i], self.labels[j]],
                "cosine": float(self.cosines[i, j]),
                "after_osp": [float(self.after_osp[i, j]), float(self.after_osp[j, i])],
            }
            for i, j in zip(first[order].tolist(), second[order].tolist(), strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        """The 100 closest pairs, and each label's closest other label."""
        closest = self.cosines.clone().fill_diagonal_(-1).argmax(1).tolist()
        nearest = [
            {
                "prompt": self.labels[i],
                "ghosts_on": self.labels[j],
                "cosine": float(self.cosines[i, j]),
                "after_osp": float(self.after_osp[i, j]),
            }
            for i, j in enumerate(closest)
        ]
        header = {"format": "unghost-leakage", "format_version": 1}
        return header | {"pairs": self.worst(100), "labels": nearest}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write leakage.json and leakage.png."""
        write_json(make_folder(folder) / JSON_FILE, self.to_dict())
        write_atomically(make_folder(folder) / "leakage.png", self._repr_png_())

    def _repr_png_(self) -> bytes:
        from unghost.evaluation._leakage_plots import matrix_plot

        return matrix_plot(self.labels, self.cosines.numpy(), self.after_osp.numpy())

    def __repr__(self) -> str:
        return f"Leakage({len(self.labels)} labels, closest: {self.worst(1)[0]['labels']})"


def leakage(explainer: Explainer, labels: Iterable[str], **options: Unpack[Options]) -> Leakage:
    """Predict ghosts without an image. Of the options, `preset`, `osp` and `template` matter."""
    listed = list(dict.fromkeys(as_prompts(labels)))
    if not 2 <= len(listed) <= MOST_LABELS:
        raise UnghostError(f"Leakage takes 2 to {MOST_LABELS:,} labels, not {len(listed):,}.")
    for name in ("scale", "size", "tiles", "layers", "threshold"):
        if options.get(name) is not None:
            raise UnghostError(f"Leakage between texts does not depend on {name}: leave it out.")
    plan = explainer._text_plan(listed, explainer._settings(options))
    targets, queries = plan.targets.float().cpu(), plan.queries.float().cpu()
    return Leakage(listed, targets @ targets.T, queries @ targets.T)
