"""Everything, besides the model, the image and the prompt, that decides a map."""

import re
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, cast

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost.attribution.head_weights import HeadWeights
from unghost.attribution.methods import METHODS, SCALES
from unghost.attribution.presence import DEFINITION
from unghost.attribution.views import MOST_TILES
from unghost.data.labels import check_prompt
from unghost.data.text import visible
from unghost.dictionary import DictionaryLike, Distractors, as_distractors
from unghost.models.base import Capability

KEY_SPACE = ("beta", "mode")


@dataclass(frozen=True, repr=False)
class OSP:
    """How Orthogonal Semantic Projection chooses the distractors to take out of a prompt.

    What is left at its default comes from the preset, if the preset sets it.

    Args:
        dictionary: Words, a mapping from each prompt to its own words, or a file of either.
            By default, the general vocabulary that ships with unghost. Your own words are also
            rivals: a prompt is not seen where the model prefers one of them.
        max_atoms: The most distractors to remove from one prompt. "auto" is 8.
        max_cosine: Distractors at least this similar to the prompt are left in, since they
            carry its meaning. `None` filters nothing. "auto" takes the limit from the model; for
            a list or a mapping of your own, it spares only the prompt itself, as it does for DAAM.
        beta: For DAAM only: how much of the projection to subtract, 0 to 1. "auto" is 0.1.
        mode: For DAAM only: "omp", or "sequential" as in the OSP authors' code.
    """

    dictionary: DictionaryLike | Distractors | None = None
    _: KW_ONLY
    max_atoms: int | Literal["auto"] = "auto"
    max_cosine: float | Literal["auto"] | None = "auto"
    beta: float | Literal["auto"] = "auto"
    mode: str = "auto"

    def __post_init__(self) -> None:
        if self.max_atoms != "auto":
            atoms = checks.whole_number(self.max_atoms, "max_atoms", 0)
            object.__setattr__(self, "max_atoms", atoms)
        if self.max_cosine is not None and self.max_cosine != "auto":
            object.__setattr__(self, "max_cosine", checks.fraction(self.max_cosine, "max_cosine"))
            if self.max_cosine == 0:
                raise UnghostError("max_cosine=0 would drop every distractor: raise it.")
        if self.beta != "auto":
            object.__setattr__(self, "beta", checks.fraction(self.beta, "beta"))
        checks.one_of(self.mode, ("auto", "omp", "sequential"), "mode")
        if self.dictionary is not None:
            object.__setattr__(self, "dictionary", as_distractors(self.dictionary))

    @property
    def distractors(self) -> Distractors | None:
        """The dictionary, in one of the two forms that it was read into."""
        return cast(Distractors | None, self.dictionary)

    def over(self, base: "OSP") -> "OSP":
        words = base.dictionary if self.dictionary is None else self.dictionary
        return replace(base, dictionary=words, **self.chosen("max_atoms", "max_cosine", *KEY_SPACE))

    def chosen(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) != "auto"}

    def __repr__(self) -> str:
        words = repr(self.dictionary)
        words = words if len(words) <= 60 else words[:57] + "..."
        more = "".join(f", {name}={value!r}" for name, value in self.chosen(*KEY_SPACE).items())
        return f"OSP({words}, max_atoms={self.max_atoms!r}, max_cosine={self.max_cosine!r}{more})"


@dataclass(frozen=True)
class Settings:
    """`None` leaves a choice to the method or the model, except that `osp=None` is off."""

    method: str = "densecam"
    osp: OSP | None = field(default_factory=OSP)
    scale: str = "calibrated"
    size: tuple[int, int] | None = None
    tiles: int | None = None
    layers: int | None = None
    template: str = "a photo of a {}."
    threshold: float | None = None
    paper: bool = False
    head_weights: HeadWeights | None = None

    def __post_init__(self) -> None:
        checks.one_of(self.method, METHODS, "method")
        checks.one_of(self.scale, SCALES, "scale")
        if self.osp is not None and not isinstance(self.osp, OSP):
            raise UnghostError(f"osp must be True, False or unghost.OSP(...), not {self.osp!r}.")
        object.__setattr__(self, "template", _template(self.template))
        if not isinstance(self.paper, bool):
            raise UnghostError(f"paper must be true or false, not {self.paper!r}.")
        if self.paper and self.method == "densecam":
            raise UnghostError("densecam is not in the paper: choose another method or preset.")
        parsers = {
            "size": _height_and_width,
            "tiles": checks.whole_number,
            "layers": checks.whole_number,
            "threshold": checks.fraction,
        }
        for name, check in parsers.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(value, name))  # type: ignore[operator]
        if (self.tiles or 1) > MOST_TILES:
            raise UnghostError(f"tiles is {self.tiles}, and the limit is {MOST_TILES}.")
        if self.head_weights and not METHODS[self.method].fitted:
            raise UnghostError(f"head_weights are for chili, not {self.method}: leave them out.")
        if METHODS[self.method].fitted and self.layers is not None:
            raise UnghostError("chili weighs the heads of all layers: leave out layers.")
        if METHODS[self.method].needs is Capability.KEY_PROJECTION:
            if self.scale == "calibrated":
                raise UnghostError(
                    "DAAM has no presence score to calibrate with: use minmax or raw."
                )
            if self.layers is not None or (self.tiles or 1) > 1:
                raise UnghostError("DAAM reads all layers of one view: leave out layers and tiles.")
        elif self.layers is not None and METHODS[self.method].default_layers is None:
            raise UnghostError(f"{self.method} reads the last layer only: leave out layers.")

    @property
    def cut(self) -> float:
        return METHODS[self.method].threshold if self.threshold is None else self.threshold

    def describe(self) -> dict[str, Any]:
        """As JSON, without the dictionary's words, and with a checksum for any head weights."""
        described = vars(self) | {"size": self.size and list(self.size), "presence": DEFINITION}
        del described["head_weights"]
        if self.head_weights:
            described["head_weights"] = self.head_weights.checksum
        if self.osp is not None:
            described["osp"] = {
                "dictionary": "default" if self.osp.dictionary is None else "custom",
                "max_atoms": self.osp.max_atoms,
                "max_cosine": self.osp.max_cosine,
                **self.osp.chosen(*KEY_SPACE),
            }
        return described


def _template(template: object) -> str:
    if not isinstance(template, str) or template.count("{}") != 1:
        raise UnghostError(
            f"The template needs one {{}} for the prompt, as in 'a photo of a {{}}.'; "
            f"it is {template!r:.200}."
        )
    check_prompt(template)
    # Some tokenizers take a no-break space or a NUL for a word.
    return re.sub(r"\s", " ", visible(template))


def _height_and_width(size: object, name: str) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise UnghostError(f"{name} must be one number or (height, width), not {size!r}.")
    return checks.whole_number(sides[0], name), checks.whole_number(sides[1], name)
