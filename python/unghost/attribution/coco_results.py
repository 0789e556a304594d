"""Masks and boxes in COCO's format for results, which pycocotools loads and evaluates."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unghost._utils.claims import Writers, write_numbered
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.storage import Location
from unghost.attribution.explanation import Explanation
from unghost.attribution.segmentation import Segmentation
from unghost.data.datasets.coco_ids import CocoIds, Frame

FORMAT, FORMAT_VERSION = "unghost-coco", 1
Record = dict[str, Any]


class CocoResults:
    """Collects the masks of any number of images: a record for each connected region.

    Args:
        annotations: Your COCO file, whose image and category ids the records then have. Without
            one, images and prompts are numbered from 1 as they come.
        categories: For a prompt that is not spelt as its category, the category's name.
    """

    def __init__(
        self, annotations: Location | None = None, *, categories: Mapping[str, str] | None = None
    ) -> None:
        self._ids = None if annotations is None else CocoIds(annotations)
        self._renamed = dict(categories or {})
        self._images: dict[Any, Record] = {}
        self._added_as: dict[Any, str] = {}
        self._names: set[str] = set()
        self._categories: dict[str, Any] = {}
        self._records: list[Record] = []

    @property
    def results(self) -> list[Record]:
        """What `COCO.loadRes` takes. They are copies, since it changes them."""
        return [record | {"segmentation": dict(record["segmentation"])} for record in self._records]

    @property
    def image_ids(self) -> list[Any]:
        """For `COCOeval.params.imgIds`: of every image that was added, with a mask or not."""
        return list(self._images)

    @property
    def category_ids(self) -> list[Any]:
        """For `COCOeval.params.catIds`: of every prompt, with a mask or not."""
        return list(self._categories.values())

    def add(self, result: Explanation | Segmentation, name: Location) -> None:
        """Add one image's masks, or nothing if there is an error.

        Args:
            result: From `explain`, `explain_many` or `segment`.
            name: The image's path, or its `file_name` in the COCO file.
        """
        if not isinstance(result, Explanation | Segmentation):
            raise UnghostError(
                f"A {type(result).__name__} has no masks: add a result of explain or segment."
            )
        if not isinstance(name, str | os.PathLike):
            raise UnghostError(f"name is the image's path or file name, not {type(name).__name__}.")
        name, prompts = os.fspath(name), result.prompts
        frame = self._frame(name, result.image)
        within = result.within if isinstance(result, Segmentation) else None
        categories = [self._category(prompt, within) for prompt in prompts]
        ids = dict(self._categories)
        for category, own in categories:
            ids.setdefault(category, len(ids) + 1 if own is None else own)
        records = []
        for region, pixels in result.regions():
            if prompts.index(region.prompt) == region.index:  # a repeat would count as a mistake
                left, top, right, bottom = region.box
                mask = np.zeros(result.image.size[::-1], np.uint8, "F")
                mask[top:bottom, left:right] = pixels
                owner = {"image_id": frame.id, "category_id": ids[categories[region.index][0]]}
                records.append(owner | _shape(frame.labelled(mask)) | {"score": region.score})
        self._records += sorted(records, key=lambda record: -record["score"])
        self._categories, self._added_as[frame.id] = ids, name
        self._names.add(name)
        width, height = frame.size
        listed = {"file_name": frame.file_name, "width": width, "height": height}
        self._images[frame.id] = {"id": frame.id, **listed}

    def check_prompts(self, prompts: Iterable[str], within: str | None = None) -> None:
        """Raise now what `add` would raise of these prompts after the work."""
        for prompt in prompts:
            self._category(prompt, within)

    def check_image(self, name: str, image: Image.Image) -> None:
        """Likewise for an image, as `load_image` gives it."""
        self._frame(name, image)

    def save(self, folder: Location, *, name: str = "coco") -> dict[str, str]:
        """Write `coco.results.json` and `coco.json`, and return their paths.

        The second is a dataset of the images and categories that were added, with the results as
        its annotations. A name that is taken gets -2, -3, ...
        """
        if Path(folder).suffix.lower() == ".json" and not os.path.isdir(folder):
            raise UnghostError(
                f"save takes a folder, not {Path(folder).name!r}: it writes two files."
            )
        if not self._records:
            message = "No prompt has a mask in any image, and pycocotools loads no empty results."
            warnings.warn(message, UnghostWarning, stacklevel=2)
        dataset = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "info": {"description": "A model's masks, made by unghost"},
            "images": list(self._images.values()),
            "categories": [{"id": id, "name": name} for name, id in self._categories.items()],
            "annotations": [{"id": n, "iscrowd": 0, **r} for n, r in enumerate(self._records, 1)],
        }
        files: Writers = {
            "results": (".results.json", lambda out: out.write(json.dumps(self._records).encode()))
        }
        # pycocotools reads in the locale's encoding.
        written = write_numbered(folder, Path(name).name, files, dataset, ascii_only=True)
        return dict(written["files"])

    def _frame(self, name: str, image: Image.Image) -> Frame:
        if name in self._names:
            raise UnghostError(f"{name!r} was added already: give each image once.")
        if self._ids is None:
            return Frame(len(self._images) + 1, name, image.size, None)
        if (frame := self._ids.image(name, image)).id in self._added_as:
            raise UnghostError(
                f"{name!r} and {self._added_as[frame.id]!r} are both {frame.file_name!r} in the "
                "COCO file: give only the one that was labelled."
            )
        return frame

    def _category(self, prompt: str, within: str | None) -> tuple[str, Any]:
        """Its name, and any id that the COCO file gives it."""
        if prompt in self._renamed:
            prompt, within = self._renamed[prompt], None
        return (str(prompt), None) if self._ids is None else self._ids.category(prompt, within)

    def __repr__(self) -> str:
        return f"CocoResults({len(self._records):,} regions in {len(self._images):,} images)"


def _shape(mask: np.ndarray) -> Record:
    from pycocotools import mask as rle

    encoded = rle.encode(np.asfortranarray(mask))
    return {
        "bbox": rle.toBbox(encoded).tolist(),
        "area": int(rle.area(encoded)),
        "segmentation": {"size": list(mask.shape), "counts": encoded["counts"].decode()},
    }
