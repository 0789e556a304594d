"""Everything, besides the model and the images, that decides a concept dictionary."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost.concepts._decomposers import DECOMPOSERS
from unghost.concepts._prompts import DEFAULT_PROMPT, GUIDED
from unghost.dictionary.names import as_words

PIPELINES = ("cgdl", "cox-lmm")
CROPS = ("grid", "sam")


class SharedOptions(TypedDict, total=False):
    """What the variants of a comparison have in common."""

    concepts: Iterable[str] | None
    crops: str
    sam: str | None
    max_concepts: int
    max_crops: int
    crops_per_image: int | None
    l1: float
    seed: int


class Options(SharedOptions, total=False):
    """The keyword arguments of `discover` that are stored with the dictionary."""

    pipeline: str
    decomposer: str
    prompt: str
    atoms: int | None


@dataclass(frozen=True)
class Settings:
    concepts: tuple[str, ...] | None = None
    pipeline: str = "cgdl"
    decomposer: str = "semi-nmf"
    prompt: str = DEFAULT_PROMPT
    crops: str = "grid"
    sam: str | None = None
    max_concepts: int = 100
    max_crops: int = 1600
    crops_per_image: int | None = None
    atoms: int | None = None
    l1: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        checks.one_of(self.pipeline, PIPELINES, "pipeline")
        checks.one_of(self.decomposer, DECOMPOSERS, "decomposer")
        checks.one_of(self.prompt, GUIDED, "prompt")
        checks.one_of(self.crops, CROPS, "kind of crops")
        if self.sam is not None and self.crops != "sam":
            raise UnghostError("A SAM model is only used with crops='sam': set that too.")
        if self.atoms is not None and self.pipeline == "cgdl":
            raise UnghostError("atoms is for the cox-lmm pipeline: CGDL has one per concept.")
        checked: dict[str, Any] = {
            "l1": checks.fraction(self.l1, "l1"),
            "seed": checks.whole_number(self.seed, "seed", 0),
            "sam": self.sam and str(self.sam),
        }
        for name in ("max_concepts", "max_crops", "crops_per_image", "atoms"):
            if getattr(self, name) is not None or name.startswith("max"):
                checked[name] = checks.whole_number(getattr(self, name), name)
        if self.concepts is not None:
            checked["concepts"] = _distinct(as_words(self.concepts, "concepts"))
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def of(cls, options: Options) -> "Settings":
        for name in options:
            checks.one_of(name, Options.__annotations__, "option")
        return cls(**options)  # type: ignore[arg-type]

    def describe(self) -> dict[str, Any]:
        return vars(self) | {"concepts": self.concepts and list(self.concepts)}


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        raise UnghostError("The list of concepts is empty: give some, or let the model name them.")
    spellings: dict[str, str] = {}
    for name in names:
        if not any(map(str.isalnum, name)):
            raise UnghostError(f"The concept {name!r} has no letter or digit: give a name.")
        spellings.setdefault(name.casefold(), name)
    return tuple(spellings.values())
