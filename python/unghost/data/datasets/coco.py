"""COCO instances: where the annotations and the images are."""

import re
from pathlib import Path

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Dataset, Sample
from unghost.data.datasets.instances import Instances
from unghost.data.datasets.paths import folder_holding
from unghost.data.files import describe


class Coco(Dataset):
    """An image's id is its ``file_name``."""

    def __init__(self, path: Path, images: Path | None = None, split: str | None = None) -> None:
        if path.is_file() and split is not None:
            raise UnghostError(
                f"{describe(path)} is one split already; drop the split, or pass its folder."
            )
        self._instances = Instances(path if path.is_file() else _choose(path, split))
        file = self._instances.path
        root, part = _root_of(file), _split_of(file)
        self.name = root.name if part in ("instances", "annotations") else f"{root.name}/{part}"
        self.classes = self._instances.classes
        self.ids = tuple(self._instances.entries)
        self.skipped = tuple(self._instances.skipped)
        self._images = image_folder(file, self.ids, images)

    @staticmethod
    def matches(path: Path) -> bool:
        return bool(annotation_files(path)) if path.is_dir() else path.suffix.lower() == ".json"

    def load(self, id: str) -> Sample:
        if id not in self._instances.entries:
            raise self._unknown(id)
        return self._instances.load(id, self._images)


def image_folder(file: Path, names: tuple[str, ...], images: Path | None) -> Path:
    """Find the folder that holds a COCO file's images: at `images`, or in the usual places."""
    root = _root_of(file)
    # test-dev2017 is a part of test2017, and has no folder of its own.
    part = re.sub("^(image_info|captions|person_keypoints)_|-dev(?=20)", "", _split_of(file))
    places = [root / part, root / "images" / part, root / "images", root]
    return folder_holding(names, [images, images / part] if images else places)


def _root_of(file: Path) -> Path:
    return file.parent.parent if file.parent.name == "annotations" else file.parent


def _split_of(file: Path) -> str:
    return file.stem.removeprefix("instances_")


def annotation_files(folder: Path) -> list[Path]:
    files = sorted([*folder.glob("*.json"), *folder.glob("annotations/*.json")])
    files = [file for file in files if not file.name.startswith("._")]
    # The official folder also holds captions and key points.
    return [file for file in files if file.name.startswith("instances")] or files


def _choose(folder: Path, split: str | None) -> Path:
    files = annotation_files(folder)
    if split is None and len(files) == 1:
        return files[0]
    wanted = split or "val"
    chosen = [file for file in files if _split_of(file) == wanted] or [
        file for file in files if _split_of(file).rstrip("0123456789") == wanted
    ]
    if len(chosen) == 1:
        return chosen[0]
    raise UnghostError(
        f"{describe(folder)} has no single COCO file for the split {wanted!r}; pass the JSON file"
        + (f", or one of the splits {', '.join(map(_split_of, files[:10]))}." if files else ".")
    )
