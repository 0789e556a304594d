"""Checks of users' options, each with a message that names the option."""

import difflib
from collections.abc import Collection, Iterable
from numbers import Integral, Real

from unghost._utils.errors import UnghostError


def one_of(value: object, choices: Collection[str], name: str) -> None:
    if not isinstance(value, str) or value not in choices:
        near = difflib.get_close_matches(str(value).lower(), choices, 1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise UnghostError(f"Unknown {name} {value!r}: use one of {', '.join(choices)}.{hint}")


def whole_number(value: object, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UnghostError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def whole_number_or_none(value: object, name: str, least: int = 1) -> int | None:
    return None if value is None else whole_number(value, name, least)


def flag(value: object, name: str) -> None:
    if not isinstance(value, bool):
        raise UnghostError(f"{name} must be True or False, not {value!r}.")


def fraction(value: object, name: str) -> float:
    # Compared as it is: float() overflows on a long enough integer.
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value <= 1:
        raise UnghostError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def some_of(values: str | Iterable[str], choices: Collection[str], name: str) -> list[str]:
    """One or more of the choices, in order and without repeats."""
    listed = [values] if isinstance(values, str) else list(dict.fromkeys(values))
    for value in listed or [None]:  # type: ignore[list-item]
        one_of(value, choices, name)
    return listed
