"""The `.npz` of a result, with maps at the image's size only if they are small or asked for."""

import zipfile
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

SMALL_MAP_VALUES = 2_500_000  # eight maps of 640 x 480


class Stack(NamedTuple):
    """An array that is made one entry at a time, so that it need not fit in memory."""

    length: int
    entries: Iterable[np.ndarray]


def stores_full_maps(asked: bool | None, count: int, image: Image.Image) -> bool:
    """They are never stored smaller, since a reader would take them for the image's pixels."""
    return count * image.width * image.height <= SMALL_MAP_VALUES if asked is None else asked


def write_npz(stream: BinaryIO, arrays: Mapping[str, np.ndarray | Stack]) -> None:
    npy: Any = np.lib.format
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if not isinstance(array, Stack):
                    npy.write_array(member, array, allow_pickle=False)
                    continue
                entries = map(np.ascontiguousarray, array.entries)
                first = next(entries)
                shape = {"shape": (array.length, *first.shape)}
                npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(first) | shape)
                for entry in chain([first], entries):
                    member.write(entry.data)
