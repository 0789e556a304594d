"""Where a COCO file's images are, though their names may keep a labelling server's path."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.datasets.base import no_images
from unghost.data.files import Place, describe, is_file, is_folder, joined, on_disk, size_of

# All of a path up to its last step out of a folder: a root, a drive, a host or "..".
_OUTSIDE = re.compile(r"(.*/)?\.\./|[A-Za-z][\w+.-]*://[^/]*/|([A-Za-z]:|~)?/+")


@dataclass
class ImageFolder:
    """One folder, out of which no listed name leads."""

    path: Path
    moved: dict[str, str | None] = field(default_factory=dict)
    """For each name that was another machine's, the end of it that is in the folder, if any."""
    doubts: dict[str, str] = field(default_factory=dict)
    """Why a name's file may be another image's."""

    def file(self, name: str) -> str:
        """Relative to `path`."""
        if name in self.doubts:
            raise UnghostError(self.doubts[name])
        if (file := self.moved.get(name, name)) is None:
            raise UnghostError(
                f"{describe(name)} is a path of another folder or machine, and its file is not in "
                f"{describe(self.path)}; put it there, or correct the name."
            )
        return file

    @property
    def depth(self) -> int:
        """How many files and folders of the moved names it has."""
        return sum(1 + end.count("/") for end in self.moved.values() if end)


def find_images(
    names: Mapping[str, str | None], places: list[Path], listed_in: Path | None
) -> ImageFolder:
    """`names` has any URL that says more of a name.

    `listed_in` is the file of the names, if the places are guessed from its own.
    """
    if not names:
        return ImageFolder(places[0])
    tried = []
    for place in filter(is_folder, dict.fromkeys(places)):
        foreign, taken = dict[str, str](), set[str]()
        for name, url in names.items():
            if _OUTSIDE.match(name):
                foreign[name] = name
            elif url and not is_file(on_disk(place, name)):
                foreign[name] = url
            else:
                taken.add(name)
        folder = _resolve(place, foreign, taken, listed_in and listed_in.parent)
        if any(is_file(on_disk(place, name)) for name in taken):
            return folder
        tried.append(folder)
    if (best := max(tried, key=lambda each: each.depth, default=None)) and best.depth:
        return best
    if doubt := next((doubt for each in tried for doubt in each.doubts.values()), None):
        raise UnghostError(doubt)
    raise no_images([*names], places, listed_in is None)


def _resolve(
    place: Path, foreign: Mapping[str, str], taken: set[str], start: Path | None
) -> ImageFolder:
    """`taken` are the names that need no search, and `start` is where the others may be real."""
    folder, claims = ImageFolder(place), defaultdict[str, list[str]](list)
    for name, end in _ends(place, foreign).items():
        if end is None:
            folder.moved[name] = None
        elif start and _differ(joined(start, foreign[name]), on_disk(place, end)):
            folder.doubts[name] = (
                f"{describe(name)} and {describe(place / end)} are different files; "
                "pass the folder of the images that were labelled."
            )
        else:
            claims[end].append(name)
    for end, names in claims.items():
        if len(names) == 1 and end not in taken:
            folder.moved[names[0]] = end
            continue
        first, second = [*names, end][:2]
        folder.doubts |= dict.fromkeys(
            names,
            f"The names {describe(first)} and {describe(second)} both fit {describe(place / end)}; "
            "give each image its own path in that folder, and its name to match.",
        )
    return folder


def _ends(place: Path, foreign: Mapping[str, str]) -> dict[str, str | None]:
    """The end of each path that is a file in the place.

    A path that is found shows which of the server's folders the place is a copy of. That then
    holds for the paths round it, so that a missing photo is never replaced by its namesake.
    """
    has_folder = cache(lambda name: is_folder(on_disk(place, name)))

    def exists(end: str) -> bool:
        return has_folder(end.rpartition("/")[0]) and is_file(on_disk(place, end))

    cuts = {name: _cuts(path) for name, path in foreign.items()}
    found = (next((head for head, end in own if exists(end)), None) for own in cuts.values())
    copied = {place.as_posix() + "/", *filter(None, found)}
    # If the place is the server's val/, it has nothing of the train/ beside that.
    own_name = f"/{place.name}/"
    beside = {head.removesuffix(own_name) + "/" for head in copied if head.endswith(own_name)}
    beside.discard(place.parent.as_posix() + "/")
    ends: dict[str, str | None] = {}
    for name, own in cuts.items():
        head, end = next(((head, end) for head, end in own if head in copied), ("", None))
        sibling = not head.endswith(own_name) and head[:-1].rpartition("/")[0] + "/" in beside
        ends[name] = end if end and not sibling and exists(end) else None
    return ends


def _cuts(path: str) -> list[tuple[str, str]]:
    """Each way to split a path into a head and an end that stays in a folder, longest end first."""
    if is_url(path):
        path = unquote(path.partition("?")[0]).replace("\\", "/")
    start = outside.end() if (outside := _OUTSIDE.match(path)) else 0
    places = (i for i in range(start, len(path)) if path[i - 1] == "/" != path[i])
    return [(path[:i], path[i:]) for i in places]


def _differ(named: Place, found: Place) -> bool:
    return is_file(named) and size_of(named) != size_of(found)
