"""CHILI's weights: how well each head of one model finds objects."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any

import xxhash

from unghost._utils import checks
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.models.identity import Identity

HOW_TO_FIT = (
    "run `unghost tune DATASET --method chili --out chili.json` on images with masks, with the "
    "same --model, and then give `--preset chili.json`. In Python, give "
    'preset=unghost.evaluation.tune(explainer, dataset, method="chili").preset.'
)
_KEYS = ("values", "probes", "model", "fingerprint", "behaviour")


@dataclass(frozen=True, repr=False)
class HeadWeights:
    values: tuple[tuple[float, ...], ...]  # [layers, heads], in 0..1
    probes: int  # how many masks they were fitted on
    model: str
    identity: Identity = field(hash=False)

    @property
    def checksum(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(self.values).encode())

    def require_fitted_on(self, name: str, identity: Identity, shape: tuple[int, int]) -> None:
        """A model's name says nothing: a folder may move, and its files may change."""
        rounded = self.identity.may_be_rounded(identity)
        if not rounded and (difference := self.identity.difference(identity)):
            raise UnghostError(
                f"The head weights were fitted on {self.model}, and this {name} has {difference}: "
                f"{HOW_TO_FIT}"
            )
        if (own := (len(self.values), len(self.values[0]))) != shape:
            raise UnghostError(
                f"The head weights are for {own[0]} x {own[1]} heads, and {name} has "
                f"{shape[0]} x {shape[1]}: {HOW_TO_FIT}"
            )
        if rounded:
            message = (
                f"The head weights were fitted on {self.model} in another precision. {name} gives "
                "the same outputs within rounding: if it is not that model, tune again."
            )
            warnings.warn(message, UnghostWarning, stacklevel=2)

    def to_json(self) -> dict[str, Any]:
        return {
            "values": list(map(list, self.values)),
            "probes": self.probes,
            "model": self.model,
            "fingerprint": self.identity.fingerprint,
            "behaviour": self.identity.record(),
        }

    @classmethod
    def from_json(cls, content: Any) -> "HeadWeights":
        if not isinstance(content, dict) or any(content.get(key) is None for key in _KEYS):
            raise UnghostError(f'"head_weights" must have {", ".join(_KEYS)}; tune again.')
        rows = content["values"]
        is_table = isinstance(rows, list) and all(isinstance(row, list) and row for row in rows)
        if not is_table or len(set(map(len, rows))) != 1:
            raise UnghostError("The head weights must be a list for each layer, all as long.")
        return cls(
            tuple(tuple(checks.fraction(each, "A head weight") for each in row) for row in rows),
            checks.whole_number(content["probes"], '"probes"'),
            str(content["model"]),
            Identity.read(str(content["fingerprint"]), content["behaviour"]),
        )

    def __repr__(self) -> str:
        return f"HeadWeights({self.model!r}, probes={self.probes}, checksum={self.checksum!r})"
