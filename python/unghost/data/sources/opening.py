"""Telling which kind of source a user gave, and listing its folders, globs and tars."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from math import prod

from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.datasets.base import Skipped
from unghost.data.files import describe, existing_folder, existing_path, scan, suffix_of
from unghost.data.images import image_suffixes
from unghost.data.sources.items import (
    Item,
    Source,
    distinct_labels,
    escaped,
    is_tar,
    list_tar,
    tidy,
)
from unghost.data.sources.manifest import MANIFEST_SUFFIXES, open_manifest
from unghost.data.sources.statements import TextColumns

PathLike = str | os.PathLike[str]
_UNREAD_IMAGES = ".heic .heif .avif .jxl .svg .dcm .exr .dng .cr2 .cr3 .nef .arw .raf .orf .rw2"
# Files that are left out, though they may well be images or hold some.
_DOUBTFUL = {
    **dict.fromkeys(_UNREAD_IMAGES.split(), "Pillow does not read its format; convert it"),
    **dict.fromkeys((".zip", ".7z", ".rar", ".zst"), "it is an archive; unpack it, or use tar"),
    "": "it has no suffix; if it is an image, give it one or list it in a manifest",
}
_NOTES = re.compile("readme|licen[cs]e|copying|makefile|(md5|sha256)sums|_success", re.IGNORECASE)
_MAX_EXPANSIONS = 1_000_000
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{[^/]*(,|\.\.)[^/]*\}")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


def open_source(
    images: PathLike | Iterable[PathLike],
    *,
    image_root: PathLike | None = None,
    folder_labels: bool = False,
    texts: TextColumns | None = None,
) -> Source:
    """List a folder, a glob, an image, a tar, a manifest, a COCO file, or several paths.

    `image_root` is where the paths in a manifest or COCO file start. `folder_labels` labels each
    image of a folder or glob with its top folder. With `texts`, a manifest's prompts and labels are
    not read.
    """
    alone = isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable)
    paths = [_path(path) for path in ([images] if alone else images)]  # type: ignore[union-attr]
    if not paths:
        raise UnghostError("No images were given; pass a folder, a glob, a manifest or paths.")
    first, single = paths[0], len(paths) == 1
    shown = describe(first) if single else f"The list of {len(paths):,} paths"
    if single and is_url(first):
        raise UnghostError(f"{shown} is a URL; download or mount it, and pass the local path.")
    is_tree = single and (is_pattern(first) or existing_path(first).is_dir())
    is_manifest = single and not is_tree and suffix_of(first) in MANIFEST_SUFFIXES

    if image_root is not None and not is_manifest:
        raise UnghostError(
            f"{shown} is not a manifest or a COCO file, so it has no use for a folder of images "
            "(image_root, --images); leave that out."
        )
    if texts and texts.roles and not is_manifest:
        raise UnghostError(
            f"{shown} is not a manifest or a COCO file, so it has no column "
            f"{texts.answer or texts.question!r}; pass a table that lists the images and the texts."
        )
    if folder_labels and not is_tree:
        raise UnghostError(
            f"{shown} has no top folders to take labels from; pass one folder of class folders, "
            "or a glob in quotes, or leave out folder_labels (--folder-labels)."
        )
    if is_manifest:
        root = None if image_root is None else str(existing_folder(image_root))
        source = open_manifest(first, root, texts)
    elif is_tree or alone:
        source = _open_one(first)
    else:
        # Even for one file: a shell's glob that matches one today may match two tomorrow.
        source = open_several(paths)
    if not source.items:
        cause = "".join(f" ({s.item}: {s.reason.rstrip('.')})" for s in source.skipped[:1])
        raise UnghostError(
            f"{shown} gives no images{' '.join(cause.splitlines())}; pass a folder, glob or "
            "manifest of image files, or tar shards."
        )
    if folder_labels and not (source := labelled_by_folder(source)).classes:
        raise UnghostError(
            f"{describe(source.root)} has no images in folders to take labels from; put each in a "
            "folder named after its class, or leave out folder_labels (--folder-labels)."
        )
    return source


def names_one_image(path: PathLike) -> bool:
    """Tell an image's path, which need not exist, from one that may stand for many."""
    name = _path(path)
    is_list = is_tar(name) or suffix_of(name) in MANIFEST_SUFFIXES
    return is_url(name) or not (is_list or os.path.isdir(name) or is_pattern(name))


def _path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UnghostError(
            f"A {type(path).__name__} is not a path; save the images, and pass their paths."
        )
    if not (name := os.fsdecode(path)):
        raise UnghostError("The path of the images is empty; pass a folder, a glob or a manifest.")
    if is_url(name):
        return name
    name = os.path.expanduser(name).replace(os.sep, "/")
    return tidy(name + "**" if name.endswith("/") and is_pattern(name) else name)  # folders only


def _open_one(path: str) -> Source:
    if is_pattern(path):
        folder, pattern = _split_pattern(path)
        listing = _Listing(existing_folder(folder or "."))
        listing.add_pattern("", pattern)
    else:
        folder, name = (path, ".") if os.path.isdir(path) else os.path.split(path)
        listing = _Listing(folder)
        listing.add_path(name)
    return listing.source()


def open_several(paths: Iterable[PathLike]) -> Source:
    """List images, tars, folders and globs, each under its name as given."""
    listing = _Listing(".")
    for path in map(_path, paths):
        before = len(listing.items)
        if suffix_of(path) in MANIFEST_SUFFIXES and os.path.isfile(path):
            reason = "it is not an image; if it is a manifest, pass it alone"
            listing.skipped.append(Skipped(escaped(path), reason))
        elif is_pattern(path) and not is_url(path):
            listing.add_pattern(*_split_pattern(path))
            if len(listing.items) == before:
                listing.skipped.append(Skipped(escaped(path), "it matches no further image"))
        else:
            listing.add_path(path)
    return listing.source()


def labelled_by_folder(source: Source) -> Source:
    """An image outside any folder stays unlabelled."""
    labels: dict[str, tuple[str]] = {}
    items = []
    for item in source.items:
        top, slash, _ = item.file.partition("/")
        label = labels.setdefault(top, (escaped(top),)) if slash else None
        items.append(replace(item, labels=label))
    return replace(source, items=items, classes=distinct_labels(items))


class _Listing:
    """Images by their path from `root`. One that is added twice is listed once."""

    def __init__(self, root: PathLike) -> None:
        self.root = os.path.abspath(root)
        self.skipped: list[Skipped] = []
        self.items: dict[str, Item] = {}
        self._suffixes, self._names = image_suffixes(), dict[str, str]()

    def source(self) -> Source:
        return Source(self.root, list(self.items.values()), (), list(dict.fromkeys(self.skipped)))

    def add_path(self, name: str) -> None:
        """Add what the user named: a file is taken for an image, whatever its suffix."""
        if self._is_folder(name):
            for file in self._scan(name):
                self._add_found(file)
        else:
            self._add_file(name)

    def add_pattern(self, folder: str, pattern: str) -> None:
        """Add what matches in `folder`, which is empty or ends in a slash."""
        for expanded in _expand_braces(pattern):
            if not _WILDCARD.search(expanded):
                self.add_path(tidy(folder + expanded))
                continue
            for file in self._matching(folder, expanded):
                self._add_found(file)

    def _matching(self, folder: str, pattern: str) -> Iterator[str]:
        parts = pattern.split("/")
        # glob's own ** goes round a loop of links, and passes over unreadable folders in silence.
        cut = parts.index("**") if "**" in parts else len(parts)
        head, tail = "/".join(parts[:cut]), [part for part in parts[cut:] if part]
        found = glob.glob(head, root_dir=os.path.join(self.root, folder)) if head else ["."]
        for name in sorted(tidy(folder + name.replace(os.sep, "/")) for name in found):
            if self._is_folder(name):
                depth = 0 if name == "." else len(name.rstrip("/").split("/"))
                yield from (f for f in self._scan(name) if _matches(f.split("/")[depth:], tail))
            elif not tail:
                yield name

    def _is_folder(self, name: str) -> bool:
        """The suffix spares a system call for each image."""
        is_image = suffix_of(name) in self._suffixes
        return not is_image and os.path.isdir(os.path.join(self.root, name))

    def _scan(self, folder: str) -> Iterator[str]:
        prefix = "" if folder == "." else folder.rstrip("/") + "/"
        return scan(os.path.join(self.root, folder), prefix, self._skip_folder)

    def _skip_folder(self, name: str, error: OSError) -> None:
        reason = f"the folder cannot be read ({error.strerror}); check its permissions"
        self.skipped.append(Skipped(escaped(name), reason))

    def _add_found(self, name: str) -> None:
        if is_tar(name) or self._is_image(name):
            self._add_file(name)

    def _is_image(self, name: str) -> bool:
        """Judge by the suffix, and report a file that is left out in doubt."""
        suffix = suffix_of(name)
        if suffix in self._suffixes:
            return True
        if is_tar(name):
            self.skipped.append(Skipped(escaped(name), "it is a tar in a tar; unpack the outer"))
        elif suffix in _DOUBTFUL and not _NOTES.fullmatch(name.rpartition("/")[2]):
            self.skipped.append(Skipped(escaped(name), _DOUBTFUL[suffix]))
        return False

    def _add_file(self, name: str) -> None:
        if self._names.setdefault(os.path.join(self.root, name), name) != name:
            return  # it was given by both its relative and its absolute path
        found = [Item(escaped(name), name)]
        if is_tar(name):
            found = list_tar(self.root, name, self._is_image, self.skipped)
        self.items.update((item.id, item) for item in found)


def is_pattern(path: str) -> bool:
    """A path that exists is never one, whatever its name holds."""
    return bool(_WILDCARD.search(path) or _BRACES.search(path)) and not os.path.lexists(path)


def _split_pattern(pattern: str) -> tuple[str, str]:
    """The fixed folder, which is empty or ends in a slash, and the rest."""
    folder, rest = "", pattern
    while "/" in rest and not is_pattern(longer := folder + rest.partition("/")[0]):
        folder, rest = longer + "/", rest.partition("/")[2]
    return folder, rest


def _expand_braces(pattern: str) -> list[str]:
    """Expand ``{000..009}`` and ``{a,b}`` as a shell does."""
    # Counted first, since braceexpand holds each range in memory.
    count = prod(abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(pattern))
    try:
        if count <= _MAX_EXPANSIONS:
            names = list(islice(braceexpand(pattern, escape=False), _MAX_EXPANSIONS + 1))
            if len(names) <= _MAX_EXPANSIONS:
                return names
    except UnbalancedBracesError:
        return [pattern]
    raise UnghostError(
        f"{describe(pattern)} stands for over {_MAX_EXPANSIONS:,} names; check its braces."
    )


def _matches(parts: list[str], patterns: list[str]) -> bool:
    """Tell whether a file's path, or a folder on it, fits a pattern. Both are split at slashes."""
    if not (parts and patterns):
        return not patterns
    if patterns[0] == "**":
        return any(_matches(parts[start:], patterns[1:]) for start in range(len(parts)))
    return fnmatchcase(parts[0], patterns[0]) and _matches(parts[1:], patterns[1:])
