"""Categories of a COCO file that are the ``supercategory`` of others."""

from collections import defaultdict
from collections.abc import Iterable

from unghost.data.text import visible


def parent_key(supercategory: object) -> str | None:
    key = visible(supercategory).strip().casefold() if isinstance(supercategory, str) else "none"
    return None if key in ("", "none") else key


def descendants(categories: Iterable[tuple[str, object]]) -> dict[str, frozenset[str]]:
    """From each category's name and supercategory, the classes under each one that has any."""
    spellings: dict[str, set[str]] = defaultdict(set)
    above: dict[str, set[str | None]] = defaultdict(set)
    for name, parent in categories:
        spellings[name.casefold()].add(name)
        above[name.casefold()].add(parent_key(parent))
    # Roboflow names the parent after the project, which is often named after one of its classes.
    # That class is then listed twice, once as its own child, and the others are its siblings.
    twice = {key for key, parents in above.items() if {key, None} <= parents}
    children: dict[str, set[str]] = defaultdict(set)
    for key, parents in above.items():
        for each in filter(None, (parents & above.keys()) - twice - {key}):
            children[each].add(key)
    found: dict[str, frozenset[str]] = {}
    for key in children:
        below, waiting = set[str](), [key]
        while waiting:
            waiting += (new := children.get(waiting.pop(), set()) - below - {key})
            below |= new
        names = frozenset(name for each in below for name in spellings[each])
        found |= dict.fromkeys(spellings[key], names)
    return found
