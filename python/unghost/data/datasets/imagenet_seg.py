"""ImageNet-Segmentation's gtsegs_ijcv.mat, a MATLAB v7.3 file and so HDF5 with reversed axes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from unghost._utils.errors import UnghostError, import_extra
from unghost.data.datasets.base import Dataset, Sample, Skipped, look_up
from unghost.data.files import describe, open_file
from unghost.data.images import load_image
from unghost.data.wordnet import NOUN_ID

_FILE = "gtsegs_ijcv.mat"
# What h5py and numpy raise for a missing key, a null reference or a wrong type.
_DAMAGE = (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError, OverflowError)


class ImageNetSeg(Dataset):
    """An image's id is its row, counted from 0. The file is open only during a call."""

    name = "imagenet-seg"

    def __init__(self, path: Path) -> None:
        self._path = path / _FILE if path.is_dir() else path
        self._targets: dict[str, str] = {}
        skipped = []
        with self._open("it is not a MATLAB v7.3 file with value/img, gt and target") as file:
            columns = [file[f"value/{key}"][()].ravel() for key in ("img", "gt", "target")]
            if len({len(column) for column in columns}) > 1:
                raise ValueError("their lengths differ")
            for row, reference in enumerate(columns[2]):
                try:
                    target = "".join(chr(int(code)) for code in file[reference][()].ravel())
                except _DAMAGE:
                    target = ""
                if NOUN_ID.fullmatch(target):
                    self._targets[f"{row:04}"] = target
                else:
                    reason = f"its target {target[:40]!r} is not a WordNet id"
                    skipped.append(Skipped(f"{self._path.name}, image {row:04}", reason))
        self.ids = tuple(self._targets)
        self.classes = tuple(sorted(set(self._targets.values())))
        self.skipped = tuple(skipped)

    @staticmethod
    def matches(path: Path) -> bool:
        return (path / _FILE).is_file() if path.is_dir() else path.suffix.lower() == ".mat"

    def load(self, id: str) -> Sample:
        target = look_up(id, self._targets, self.name)
        with self._open(f"image {id} or its mask cannot be read") as file:
            image = load_image(file[file["value/img"][()].ravel()[int(id)]][()].T)
            cell = file[file["value/gt"][()].ravel()[int(id)]][()].ravel()
            mask = np.asarray(file[cell[0]][()].T > 0)
        if mask.shape != (image.height, image.width):
            raise UnghostError(
                f"{describe(self._path)}: image {id} is {image.width} x {image.height}, but its "
                f"mask is {' x '.join(map(str, mask.shape[::-1]))}; download the file again."
            )
        item, reason = f"{self._path.name}, image {id}, mask", "the benchmark uses only the first"
        unused = tuple(Skipped(f"{item} {number}", reason) for number in range(2, len(cell) + 1))
        return Sample(id, image, {target: mask}, frozenset([target]), skipped=unused)

    @contextmanager
    def _open(self, problem: str) -> Iterator[Any]:
        h5py = import_extra("h5py", "imagenet-seg")
        try:
            # From a stream it takes no lock, which fails on many network folders.
            with open_file(self._path) as stream, h5py.File(stream, "r") as file:
                yield file
        except _DAMAGE as error:
            raise UnghostError(
                f"{describe(self._path)}: {problem} ({' '.join(str(error).split())}); "
                f"download {_FILE} again."
            ) from error
