"""Gathering the images in folders, globs and tar shards."""

import glob
import os
from collections.abc import Iterator

from unghost.data.datasets.base import Skipped
from unghost.data.datasets.paths import scan
from unghost.data.files import suffix_of
from unghost.data.images import image_suffixes
from unghost.data.sources.base import Item, Source, escaped, tidy
from unghost.data.sources.patterns import expand_braces, has_wildcard, matches
from unghost.data.sources.tars import is_tar, list_tar

_UNREAD_IMAGES = ".heic .heif .avif .jxl .svg .dcm .exr .dng .cr2 .cr3 .nef .arw .raf .orf .rw2"
# Files that are left out, though they may well be images or hold some.
_DOUBTFUL = {
    **dict.fromkeys(_UNREAD_IMAGES.split(), "Pillow does not read its format; convert it"),
    **dict.fromkeys((".zip", ".7z", ".rar", ".zst"), "it is an archive; unpack it, or use tar"),
    "": "it has no suffix; if it is an image, give it one or list it in a manifest",
}
_NOTES = {
    "readme",
    "license",
    "licence",
    "copying",
    "makefile",
    "md5sums",
    "sha256sums",
    "_success",
}


class Listing:
    """Images by their path from `root`. One that is added twice is listed once."""

    def __init__(self, root: str) -> None:
        self.root = os.path.abspath(root)
        self.skipped: list[Skipped] = []
        self._items: dict[str, Item] = {}
        self._suffixes = image_suffixes()

    def __len__(self) -> int:
        return len(self._items)

    def source(self) -> Source:
        return Source(self.root, list(self._items.values()), (), list(dict.fromkeys(self.skipped)))

    def add_path(self, name: str) -> None:
        """Add what the user named: a file is taken for an image, whatever its suffix."""
        if self._is_folder(name):
            for file in self._scan(name):
                self._add_found(file)
        elif is_tar(name):
            self._add_tar(name)
        else:
            self._add_image(name)

    def add_pattern(self, folder: str, pattern: str) -> None:
        """Add what matches in `folder`, which is empty or ends in a slash."""
        for expanded in expand_braces(pattern):
            if not has_wildcard(expanded):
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
                yield from (f for f in self._scan(name) if matches(f.split("/")[depth:], tail))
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
        if is_tar(name):
            self._add_tar(name)
        elif self._is_image(name):
            self._add_image(name)

    def _is_image(self, name: str) -> bool:
        """Judge by the suffix, and report a file that is left out in doubt."""
        suffix = suffix_of(name)
        if suffix in self._suffixes:
            return True
        if is_tar(name):
            self.skipped.append(Skipped(escaped(name), "it is a tar in a tar; unpack the outer"))
        elif suffix in _DOUBTFUL and name.rpartition("/")[2].lower() not in _NOTES:
            self.skipped.append(Skipped(escaped(name), _DOUBTFUL[suffix]))
        return False

    def _add_image(self, name: str) -> None:
        id = escaped(name)
        self._items[id] = Item(id, name)

    def _add_tar(self, name: str) -> None:
        for item in list_tar(self.root, name, self._is_image, self.skipped):
            self._items[item.id] = item
