"""Whether a model computes what it did when a result was stored. Reading this needs no torch.

Weights and adapters are compared exactly. Whatever else there is, such as a hook or an activation,
shows in a probe: the model's outputs for a fixed input. Those depend on the hardware, so they are
compared within a tolerance, and never hashed.
"""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from unghost._utils.errors import UnghostError, UnghostWarning

Sketch = list[list[float]]
DIRECTIONS = 16
# Shares of an output's length. One machine repeats itself, but another rounds in its own way.
_SAME_MACHINE = 1e-4
_ANOTHER_MACHINE, _ANOTHER_IN_HALF = 0.01, {"float16": 0.05, "bfloat16": 0.25}


def close(first: Sketch, second: Sketch, tolerance: float = _SAME_MACHINE) -> bool:
    return len(first) == len(second) and all(
        np.linalg.norm(np.subtract(a, b)) <= tolerance * np.linalg.norm(a)
        for a, b in zip(first, second, strict=True)
    )


@dataclass(frozen=True)
class Behaviour:
    """What tells apart two models of one fingerprint."""

    dtypes: list[str]
    weights: str | None  # a hash of every bit, where the fingerprint is not one
    adapters: str | None
    machine: str  # a hash of what decides the rounding
    probe: Sketch


@dataclass(frozen=True)
class Identity:
    """A model as runs, work folders, concept dictionaries and Ray's workers know it."""

    fingerprint: str
    behaviour: Behaviour | None  # 0.1.0 recorded none

    @classmethod
    def read(cls, fingerprint: str, record: Any) -> "Identity":
        if record is None:
            return cls(fingerprint, None)
        try:
            fields = {name: record[name] for name in Behaviour.__annotations__}
            fields["probe"] = np.array(fields["probe"], float).reshape(-1, DIRECTIONS).tolist()
            fields["dtypes"] = list(map(str, fields["dtypes"]))
        except (KeyError, TypeError, ValueError) as error:
            raise UnghostError("The model's stored behaviour is damaged: restore it.") from error
        return cls(fingerprint, Behaviour(**fields))

    def record(self) -> dict[str, Any] | None:
        """The behaviour, as JSON."""
        return asdict(self.behaviour) if self.behaviour else None

    def adopt(self, now: "Identity", what: str) -> "Identity":
        """For a record without a behaviour: at least the model must not change from here on."""
        if self.behaviour is None and now.behaviour and now.behaviour.adapters:
            message = f"unghost 0.1.0 did not record which adapters were on for {what}: if they "
            warnings.warn(message + "differ now, start again.", UnghostWarning, stacklevel=3)
        return self if self.behaviour else now

    def difference(self, other: "Identity") -> str | None:
        """As in "the model has ...", or `None` for the same model."""
        if self.fingerprint != other.fingerprint:
            return "other weights"
        if not ((old := self.behaviour) and (new := other.behaviour)):
            return None
        if old.adapters != new.adapters:
            return "other adapters switched on, or at another scale"
        if old.dtypes == new.dtypes and old.weights != new.weights:
            return "other weights"
        tolerance = _SAME_MACHINE if old.machine == new.machine else _rounding(old, new)
        if not close(old.probe, new.probe, tolerance):
            return "other outputs from the same weights, as a hook or another configuration gives"
        return None

    def may_be_rounded(self, other: "Identity") -> bool:
        """Whether it could be the same model in another precision, which no hash can tell."""
        if not ((old := self.behaviour) and (new := other.behaviour)) or old.dtypes == new.dtypes:
            return False
        return old.adapters == new.adapters and close(old.probe, new.probe, _rounding(old, new))


def _rounding(old: Behaviour, new: Behaviour) -> float:
    return max(_ANOTHER_IN_HALF.get(d, _ANOTHER_MACHINE) for d in old.dtypes + new.dtypes)
