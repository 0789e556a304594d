"""Telling which kind of source a user gave, and opening it."""

import os
from collections.abc import Iterable
from dataclasses import replace

from unghost._utils.errors import UnghostError
from unghost._utils.storage import is_url
from unghost.data.datasets import Skipped
from unghost.data.files import describe, existing_path, suffix_of
from unghost.data.sources.base import Source, distinct_labels, escaped, tidy
from unghost.data.sources.listing import Listing
from unghost.data.sources.manifest import SUFFIXES, open_manifest
from unghost.data.sources.patterns import is_pattern, split_pattern
from unghost.data.sources.tars import is_tar

PathLike = str | os.PathLike[str]


def open_source(
    images: PathLike | Iterable[PathLike],
    *,
    image_root: PathLike | None = None,
    folder_labels: bool = False,
) -> Source:
    """List a folder, a glob, an image, a tar, a manifest, a COCO file, or several paths.

    `image_root` is where the paths in a manifest or COCO file start. `folder_labels` labels each
    image of a folder or glob with its top folder.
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
    is_manifest = single and not is_tree and suffix_of(first) in SUFFIXES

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
    if is_manifest:
        source = open_manifest(first, None if image_root is None else _folder(image_root))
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
    many = os.path.isdir(name) or is_tar(name) or suffix_of(name) in SUFFIXES or is_pattern(name)
    return is_url(name) or not many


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


def _folder(path: PathLike) -> str:
    if not (folder := existing_path(path)).is_dir():
        raise UnghostError(f"{describe(path)} is a file; pass the folder of the images.")
    return str(folder)


def _open_one(path: str) -> Source:
    if is_pattern(path):
        folder, pattern = split_pattern(path)
        listing = Listing(_folder(folder or "."))
        listing.add_pattern("", pattern)
    else:
        folder, name = (path, ".") if os.path.isdir(path) else os.path.split(path)
        listing = Listing(folder)
        listing.add_path(name)
    return listing.source()


def open_several(paths: Iterable[PathLike]) -> Source:
    """List images, tars, folders and globs, each under its name as given."""
    listing = Listing(".")
    for path in map(_path, paths):
        before = len(listing)
        if suffix_of(path) in SUFFIXES and not os.path.isdir(path):
            reason = "it is not an image; if it is a manifest, pass it alone"
            listing.skipped.append(Skipped(escaped(path), reason))
        elif is_pattern(path) and not is_url(path):
            listing.add_pattern(*split_pattern(path))
            if len(listing) == before:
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
