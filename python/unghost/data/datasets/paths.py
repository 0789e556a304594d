"""Finding a dataset's files."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath

from unghost._utils.errors import UnghostError
from unghost.data.files import describe, on_disk


def inside(folder: Path, file_name: str) -> Path:
    """Join a listed name to its folder. Links are followed: they are the user's own."""
    name = PureWindowsPath(file_name)
    if name.anchor or ".." in name.parts:
        raise UnghostError(
            f"{describe(file_name)} points outside {describe(folder)}; "
            "make the name relative to that folder."
        )
    return Path(on_disk(folder, file_name))


def folder_holding(names: tuple[str, ...], places: list[Path]) -> Path:
    """Return the first of the places that holds any of the files."""
    for place in places:
        if not names or any(os.path.isfile(on_disk(place, name)) for name in names):
            return place
    raise UnghostError(
        f"None of the images, such as {describe(names[0])}, is in "
        f"{' or '.join(map(describe, dict.fromkeys(places)))}; pass the folder of the images."
    )


def walk(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, in order of name, without hidden ones."""
    return (folder / name for name in scan(os.fspath(folder)))


def scan(
    folder: str,
    prefix: str = "",
    on_error: Callable[[str, OSError], None] | None = None,
    above: tuple[str, ...] = (),
) -> Iterator[str]:
    """`walk` as relative names after `prefix`, with no system call per file.

    `on_error` is told of each folder that cannot be listed; without it, that raises.
    """
    if (real := os.path.realpath(folder)) in above:  # a link to a folder above it
        return
    try:
        with os.scandir(folder) as found:
            entries = sorted((e.name, _is_folder(e)) for e in found if not e.name.startswith("."))
    except OSError as error:
        if on_error is None:
            raise
        on_error(prefix.rstrip("/") or folder, error)
        return
    for name, is_folder in entries:
        if is_folder:
            below = os.path.join(folder, name)
            yield from scan(below, f"{prefix}{name}/", on_error, (*above, real))
        else:
            yield prefix + name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # Unlike the entry's own method, isdir does not raise for a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
