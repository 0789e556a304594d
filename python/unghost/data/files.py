"""Opening a path that a user gave, with a one-line error for each way it can be wrong."""

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import Storage, is_url
from unghost.data.remote import Remote, Virtual, is_store, public

Place = str | os.PathLike[str]


def describe(path: str | os.PathLike[str]) -> str:
    """Return the path as messages show it: quoted, on one line and of bounded length."""
    name = public(os.fsdecode(path))
    name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name[:400])
    return f"'{name}'"


def warn(message: str) -> None:
    warnings.warn(message, UnghostWarning, stacklevel=2)


def suffix_of(name: str) -> str:
    """The last suffix in lower case, or "", without the cost of a `Path`."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


def located(path: Place) -> str | Remote:
    """What a user named: a path, or a place in a store. Other URLs stay text, and do not open."""
    if isinstance(path, Remote):
        return path
    if (name := os.fsdecode(path)).lower().startswith("file://"):
        return Storage(name).root
    return Remote.at(name) if is_store(name) else os.path.expanduser(name)


def address(path: Place, shown: bool = False) -> str:
    """The text that `located` reads again. Unless it is to be `shown`, with any credentials."""
    name = path.url if isinstance(path, Remote) else os.fsdecode(path)
    return public(name) if shown else name


def existing_path(path: Place) -> Path:
    """For a URL it is a `Remote`, which the `os` module does not take."""
    if isinstance(place := located(path), str) and is_url(place):
        raise UnghostError(f"{describe(path)} is a URL of the web; download it, and pass its path.")
    # Absolute, so that the dataset survives a change of the working folder.
    location = place if isinstance(place, Remote) else Path(os.path.abspath(place))
    if not (location.exists() if isinstance(location, Remote) else os.path.exists(location)):
        raise UnghostError(f"{describe(path)} does not exist; check the path.")
    return cast(Path, location)


def is_file(path: Place) -> bool:
    return path.is_file() if isinstance(path, Remote) else os.path.isfile(path)


def is_folder(path: Place) -> bool:
    return path.is_dir() if isinstance(path, Remote) else os.path.isdir(path)


def size_of(path: Place) -> int:
    return path.size() if isinstance(path, Remote) else os.path.getsize(path)


def existing_folder(path: str | os.PathLike[str]) -> Path:
    if not (folder := existing_path(path)).is_dir():
        raise UnghostError(f"{describe(path)} is a file; pass the folder of the images.")
    return folder


def on_disk(folder: Place, name: str) -> str | Remote:
    """Join a listed name to its folder. Lists compose the accents that a Mac's names keep apart."""
    path = joined(folder, name)
    if name.isascii() or _exists(path):
        return path
    forms = (unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next(filter(_exists, (joined(folder, form) for form in forms)), path)


def joined(folder: Place, name: str) -> str | Remote:
    """A listed URL opens only in the folder's own store: no file decides whom unghost contacts."""
    start = located(folder) if is_url(folder) else os.fspath(folder)
    if is_url(name):
        if isinstance(start, Remote) and name.startswith(store := public(start.store) + "/"):
            return start / name[len(store) - 1 :]
        return located(name) if name.lower().startswith("file://") else name
    if isinstance(start, Remote):
        return name if os.path.isabs(name) else start / name
    return os.path.join(start, name)


def _exists(path: str | Remote) -> bool:
    return path.exists() if isinstance(path, Remote) else os.path.exists(path)


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Explain whatever the system raises for the path, or for a file under it."""
    try:
        yield
    except OSError as error:
        raise UnghostError(
            f"{describe(error.filename or path)} cannot be read ({error.strerror or error}); "
            "check the path and its permissions."
        ) from error


def open_file(path: str | os.PathLike[str], *, regular: bool = False) -> BinaryIO:
    """Open a file for reading bytes. A leading ``~`` is the home folder.

    `regular` refuses pipes and devices, on which a read could wait for ever.
    """
    if isinstance(path, Virtual):
        return path.open()
    name, shown = os.path.expanduser(os.fsdecode(path)), describe(path)
    if is_url(name):
        raise UnghostError(f"{shown} is a URL; download it first and pass the file's path.")
    if os.path.isdir(name):
        raise UnghostError(f"{shown} is a folder; pass the path of a file in it.")
    if regular and not os.path.isfile(name) and os.path.exists(name):
        raise UnghostError(f"{shown} is a pipe or a device; pass a regular file.")
    try:
        return open(name, "rb")
    except FileNotFoundError:
        raise UnghostError(f"{shown} does not exist; check the path.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnghostError(
            f"{shown} cannot be opened ({reason}); check the path and its permissions."
        ) from error


def scan(
    folder: str,
    prefix: str = "",
    on_error: Callable[[str, OSError], None] | None = None,
    above: tuple[str, ...] = (),
) -> Iterator[str]:
    """Yield `prefix` and the name of each file at any depth, in order, without hidden ones.

    `on_error` is told of each folder that cannot be listed; without it, that raises.
    """
    if is_url(folder):
        yield from (prefix + name for name in Remote.at(folder).files())
        return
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
    for name, has_more in entries:
        if has_more:
            below = os.path.join(folder, name)
            yield from scan(below, f"{prefix}{name}/", on_error, (*above, real))
        else:
            yield prefix + name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # Unlike the entry's own method, isdir does not raise for a link to itself.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
