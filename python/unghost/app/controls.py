"""What the page's controls ask about a photo, checked."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from unghost._utils.errors import UnghostError
from unghost.attribution.osp import DEFAULT_ATOMS
from unghost.attribution.settings import OSP

MOST_PROMPTS = 12
MOST_DISTRACTORS = 1000
LONGEST_ENTRY = 200


@dataclass(frozen=True)
class Controls:
    prompts: tuple[str, ...]
    methods: tuple[str, ...]
    scale: str
    distractors: tuple[str, ...] = ()  # none: the default vocabulary
    max_atoms: int = DEFAULT_ATOMS
    max_cosine: float | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if not self.prompts:
            raise UnghostError("There are no prompts: type what to look for, such as cat.")
        if not self.methods:
            raise UnghostError("There are no methods: tick at least one.")
        check_limits(self.prompts, "prompts", MOST_PROMPTS)
        check_limits(self.distractors, "distractors", MOST_DISTRACTORS)

    @property
    def osp(self) -> OSP:
        return OSP(self.distractors or None, max_atoms=self.max_atoms, max_cosine=self.max_cosine)


def entries(text: str) -> tuple[str, ...]:
    """One a line, without blanks and repeats."""
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))


def number(text: str) -> Any:
    """What is no number stays text, for the check that knows what was expected."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def check_limits(listed: tuple[str, ...], what: str, most: int, command: str = "explain") -> None:
    if len(listed) > most:
        raise UnghostError(
            f"There are {len(listed):,} {what}, and the page takes {most:,}: "
            f"remove some, or use unghost {command}."
        )
    if (longest := max(map(len, listed), default=0)) > LONGEST_ENTRY:
        raise UnghostError(
            f"One of the {what} has {longest:,} characters, and the page takes {LONGEST_ENTRY}: "
            "shorten it, or put each entry on its own line."
        )
