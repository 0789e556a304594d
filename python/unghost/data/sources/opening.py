"""Telling which kind of source a user gave, and listing its folders, globs and tars."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from math import prod
from pathlib import Path
from typing import NamedTuple, TypeAlias

from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.datasets.base import Skipped
from unghost.data.files import (
    address,
    describe,
    existing_folder,
    existing_path,
    is_file,
    is_folder,
    joined,
    located,
    scan,
    suffix_of,
)
from unghost.data.images import image_suffixes
from unghost.data.remote import Remote, is_store, public
from unghost.data.sources.columns import Columns
from unghost.data.sources.hugging_face import HuggingFaceDataset, is_hugging_face, open_object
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
from unghost.data.sources.parquet import is_parquet
from unghost.data.sources.rows import ParquetTable, listed_rows, splits_of
from unghost.data.sources.statements import TextColumns

PathLike = str | os.PathLike[str]
SourceLike: TypeAlias = PathLike | Iterable[PathLike] | HuggingFaceDataset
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


class _Reading(NamedTuple):
    """How the rows of tables are read."""

    columns: Columns = Columns()
    texts: TextColumns | None = None


def open_source(
    images: SourceLike,
    *,
    image_root: PathLike | None = None,
    folder_labels: bool = False,
    texts: TextColumns | None = None,
    columns: Columns | None = None,
) -> Source:
    """List a folder, a glob, an image, a tar, a table, a COCO file, several paths, or an object.

    `image_root` is where the paths in a manifest or COCO file start. `folder_labels` labels each
    image of a folder or glob with its top folder. With `texts`, a manifest's prompts and labels are
    not read. `columns` are for tables that hold their images.
    """
    reading = _Reading(columns or Columns(), texts)
    if is_hugging_face(images):
        if folder_labels:
            raise UnghostError("An object of datasets has no folders; leave out folder_labels.")
        folder = None if image_root is None else address(existing_folder(image_root))
        table = open_object(images, folder)
        source = replace(listed_rows([table], *reading), root=table.root)
        return _with_images(source, table.shown)
    alone = isinstance(images, str | bytes | os.PathLike) or not isinstance(images, Iterable)
    paths = [_path(path) for path in ([images] if alone else images)]  # type: ignore[union-attr]
    if not paths:
        raise UnghostError("No images were given; pass a folder, a glob, a manifest or paths.")
    first, single = paths[0], len(paths) == 1
    shown = describe(first) if single else f"The list of {len(paths):,} paths"
    file = existing_path(first) if single and not is_pattern(first) else None
    is_tree = single and (file is None or file.is_dir())
    is_manifest = file is not None and not is_tree and _is_manifest(file, reading.columns)

    if image_root is not None and not is_manifest:
        raise UnghostError(
            f"{shown} is not a manifest or a COCO file, so it has no use for a folder of images "
            "(image_root, --images); leave that out."
        )
    if folder_labels and not is_tree:
        raise UnghostError(
            f"{shown} has no top folders to take labels from; pass one folder of class folders, "
            "or a glob in quotes, or leave out folder_labels (--folder-labels)."
        )
    if file is not None and is_manifest:
        root = None if image_root is None else address(existing_folder(image_root))
        source = open_manifest(file, root, texts)
    elif is_tree or alone or (file is not None and is_parquet(file.name)):
        source = _open_one(first, reading)
    else:
        # Even for one file: a shell's glob that matches one today may match two tomorrow.
        source = open_several(paths, reading)
    if texts and texts.roles and not (is_manifest or source.in_rows):
        raise UnghostError(
            f"{shown} is not a manifest or a COCO file, so it has no column "
            f"{texts.answer or texts.question!r}; pass a table that lists the images and the texts."
        )
    if columns and not source.in_rows:
        raise UnghostError(
            f"{shown} is not Parquet that holds images, so it has no use for image_column or "
            "label_column; leave that out."
        )
    source = _with_images(source, shown)
    if folder_labels and not (source := labelled_by_folder(source)).classes:
        raise UnghostError(
            f"{describe(source.root)} has no images in folders to take labels from; put each in a "
            "folder named after its class, or leave out folder_labels (--folder-labels)."
        )
    return source


def _with_images(source: Source, shown: str) -> Source:
    if not source.items:
        cause = "".join(f" ({s.item}: {s.reason.rstrip('.')})" for s in source.skipped[:1])
        raise UnghostError(
            f"{shown} gives no images{' '.join(cause.splitlines())}; pass a folder, glob or "
            "manifest of image files, or tar or Parquet shards."
        )
    return source


def _is_manifest(file: Path, columns: Columns) -> bool:
    if is_parquet(file.name):
        table = ParquetTable(address(file.parent), file.name)
        return bool(table.name_column()) and not table.holds_images(columns)
    return suffix_of(file.name) in MANIFEST_SUFFIXES


def names_one_image(path: PathLike) -> bool:
    """Tell an image's path, which need not exist, from one that may stand for many."""
    if is_store(name := _path(path)):  # which only a listing reads
        return False
    is_list = is_tar(name) or suffix_of(name) in MANIFEST_SUFFIXES
    return is_url(name) or not (is_list or os.path.isdir(name) or is_pattern(name))


def _path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UnghostError(
            f"A {type(path).__name__} is not a path; save the images, and pass their paths."
        )
    if not (name := address(path)):
        raise UnghostError("The path of the images is empty; pass a folder, a glob or a manifest.")
    if is_url(name := address(located(name))):
        return name
    name = name.replace(os.sep, "/")
    return tidy(name + "**" if name.endswith("/") and is_pattern(name) else name)  # folders only


def _open_one(path: str, reading: _Reading) -> Source:
    if is_pattern(path):
        place = located(path)
        folder, pattern = _split_pattern(str(place.key) if isinstance(place, Remote) else place)
        start = place / folder if isinstance(place, Remote) else folder or "."
        listing = _Listing(existing_folder(start), reading)
        listing.add_pattern("", pattern)
    elif (found := existing_path(path)).is_dir():
        listing = _Listing(found, reading)
        listing.add_path(".")
        listing.require_one_split()
    else:
        listing = _Listing(found.parent, reading)
        listing.add_path(found.name, alone=True)
    return listing.source()


def open_several(paths: Iterable[PathLike], reading: _Reading | None = None) -> Source:
    """List images, tars, folders and globs, each under its name as given, or in its store."""
    names, root = list(map(_path, paths)), "."
    if all(map(is_store, names)):
        places = list(map(Remote.at, names))
        if len(stores := {(place / "/").url for place in places}) > 1:
            raise UnghostError("The URLs are of several stores; give each store its own run.")
        names, root = [str(place.key)[1:] or "." for place in places], stores.pop()
    listing = _Listing(root, reading or _Reading())
    for path in (public(name) if is_store(name) else name for name in names):
        before = len(listing.items) + len(listing.tables)
        if is_parquet(path) and not is_pattern(path) and listing.add_table(path):
            continue
        if suffix_of(path) in MANIFEST_SUFFIXES and is_file(joined(listing.root, path)):
            reason = "it is not an image; if it is a manifest, pass it alone"
            listing.skipped.append(Skipped(escaped(path), reason))
        elif is_pattern(path) and not is_url(path):
            listing.add_pattern(*_split_pattern(path))
            if len(listing.items) + len(listing.tables) == before:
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

    def __init__(self, root: PathLike, reading: _Reading) -> None:
        self.root = address(root) if is_url(root) else os.path.abspath(root)
        self.tables: dict[str, ParquetTable] = {}
        self._reading = reading
        self.skipped: list[Skipped] = []
        self.items: dict[str, Item] = {}
        self._suffixes, self._names = image_suffixes(), dict[str, str]()

    def source(self) -> Source:
        items, skipped = list(self.items.values()), list(dict.fromkeys(self.skipped))
        if not self.tables:
            return Source(self.root, items, (), skipped)
        rows = listed_rows(list(self.tables.values()), *self._reading, taken=self.items)
        if self._reading.texts and self._reading.texts.roles:
            skipped += (Skipped(item.id, "it is in no table, and has no text") for item in items)
            items = []
        skipped += rows.skipped
        return replace(rows, root=self.root, items=items + rows.items, skipped=skipped)

    def add_path(self, name: str, alone: bool = False) -> None:
        """Add what the user named: a file is taken for an image, whatever its suffix."""
        if self._is_folder(name):
            for file in self._scan(name):
                self._add_found(file)
        elif not is_parquet(name):
            self._add_file(name)
        elif alone:
            self.tables[name] = ParquetTable(self.root, name)
        elif not self.add_table(name):
            self.skipped.append(Skipped(escaped(name), "it holds no images"))

    def add_table(self, name: str) -> bool:
        """Tell whether it was dealt with: other Parquet files are manifests, or results."""
        try:
            table = ParquetTable(self.root, name)
        except UnghostError as error:
            self.skipped.append(Skipped(escaped(name), str(error)))
            return True
        if table.holds_images(self._reading.columns):
            self.tables[name] = table
        return name in self.tables

    def require_one_split(self) -> None:
        splits = splits_of(self.tables)
        splits.pop("", None)
        if len(splits) > 1:
            name, (file, *_) = next(iter(splits.items()))
            raise UnghostError(
                f"{describe(self.root)} holds the splits {', '.join(splits)}; pass a glob of one, "
                f"in quotes, as in '{file[: file.rindex(name) + len(name)]}*' in that folder."
            )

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
        if is_url(self.root):  # one listing costs less than a request for each folder
            names = self._scan(folder or ".")
            matched = (f for f in names if _matches(f[len(folder) :].split("/"), parts))
            yield from matched if "**" in parts else sorted(matched)
            return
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
        return not is_image and is_folder(joined(self.root, name))

    def _scan(self, folder: str) -> Iterator[str]:
        prefix = "" if folder == "." else folder.rstrip("/") + "/"
        return scan(address(joined(self.root, folder)), prefix, self._skip_folder)

    def _skip_folder(self, name: str, error: OSError) -> None:
        reason = f"the folder cannot be read ({error.strerror}); check its permissions"
        self.skipped.append(Skipped(escaped(name), reason))

    def _add_found(self, name: str) -> None:
        if is_parquet(name):
            self.add_table(name)
        elif is_tar(name) or self._is_image(name):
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
    if is_url(path):  # where a question mark starts the options
        return (
            is_store(path) and is_pattern(str(Remote.at(path).key)) and not Remote.at(path).exists()
        )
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
