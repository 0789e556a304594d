"""Which labelled images an evaluation of concepts looks at."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost.concepts._storage import Stored
from unghost.data.collections import Labelled, open_labelled
from unghost.data.images import digest
from unghost.data.labels import readable

LabelledLike = str | os.PathLike[str] | Labelled
LEAST_SHARE = 0.1  # of an image, for a class to be its main subject


@dataclass(frozen=True)
class Case:
    id: str
    image: Image.Image
    label: str


def opened(dataset: LabelledLike, **layout: Any) -> Labelled:
    if isinstance(dataset, str | os.PathLike):
        return open_labelled(dataset, least_share=LEAST_SHARE, **layout)
    if not isinstance(dataset, Labelled):
        raise UnghostError("dataset must be the path of class folders, or of a dataset with masks.")
    return dataset


class Cases:
    """The usable images, and an account of all the others."""

    def __init__(
        self, stored: Sequence[Stored], dataset: Labelled, ids: Sequence[str], limit: int | None
    ) -> None:
        self._dataset, self._ids, self._limit = dataset, ids, limit
        self._seen = frozenset().union(*(each.digests for each in stored))
        # A concept that got no vector is still asked for, and its images count as wrong.
        self.targets = {
            name.casefold()
            for content in (each.content for each in stored)
            for name in (*content["missing"], *(c["label"] for c in content["concepts"]))
        }
        self._only_targets = all(each.content["settings"]["concepts"] for each in stored)
        self.skipped = [vars(each) for each in dataset.skipped]
        self.counts = Counter(used=0, unreadable=0, discovered_on=0, with_another_subject=0)

    def __iter__(self) -> Iterator[Case]:
        with progress("Images", min(len(self._ids), self._limit or len(self._ids))) as advance:
            for image_id in self._ids:
                if self.counts["used"] == self._limit:
                    break
                if case := self._load(image_id):
                    self.counts["used"] += 1
                    yield case
                advance(int(bool(case) or self._limit is None))
        if not self.counts["used"]:
            counts = ", ".join(f"{n} {k.replace('_', ' ')}" for k, n in self.counts.items() if n)
            raise UnghostError(
                f"No image of {self._dataset.name} is left to measure on ({counts}): give new "
                "images whose main subject is one of the concepts."
            )

    def _load(self, image_id: str) -> Case | None:
        try:
            image, label = self._dataset.load(image_id)
        except UnghostError as error:
            self.skipped.append({"item": image_id, "reason": str(error)})
            self.counts["unreadable"] += 1
            return None
        name = label and readable(label)
        if digest(image) in self._seen:
            self.counts["discovered_on"] += 1
        elif name and (name.casefold() in self.targets or not self._only_targets):
            return Case(image_id, image, name)
        else:
            self.counts["with_another_subject"] += 1
        return None
