"""PartImageNet++: one COCO-style file of parts for each ImageNet class."""

from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath

from unghost._utils.errors import UnghostError
from unghost.data.datasets.base import Dataset, Sample, Skipped, folder_holding, look_up
from unghost.data.datasets.coco import Instances
from unghost.data.datasets.places import ImageFolder
from unghost.data.files import describe, warn
from unghost.data.labels import readable
from unghost.data.text import read_json
from unghost.data.wordnet import NOUN_ID


class PartImageNet(Dataset):
    """An image's id is its ``file_name``. Only one object's annotations are held at a time."""

    name = "partimagenet++"

    def __init__(self, path: Path, images: Path | None = None) -> None:
        files = _files(path)
        root = files[0].parent.parent if files[0].parent.name == "json" else files[0].parent
        objects = _object_names(root, files)
        records = _records(root / "discarded_data.json", "file_name")
        discarded = {PurePosixPath(record["file_name"].strip()).name for record in records}
        shared = Counter(name.lower() for name in objects.values())
        self._sources: dict[str, Path] = {}
        self._names: dict[Path, dict[str, str]] = {}
        self._current: Instances | None = None
        skipped = []
        for file in files:
            try:
                instances = Instances(file)
            except UnghostError as error:
                skipped.append(Skipped(file.name, str(error)))
                continue
            skipped += instances.skipped
            # ImageNet has two cranes. `readable` drops the id that keeps them apart.
            prefix = f"{file.stem} " if shared[objects[file.stem].lower()] > 1 else ""
            self._names[file] = {
                part: prefix + _part_name(objects[file.stem], part) for part in instances.classes
            }
            for id in instances.entries:
                if PurePosixPath(id).name in discarded:
                    skipped.append(Skipped(id, "discarded_data.json lists it"))
                elif self._sources.setdefault(id, file) != file:
                    reason = f"{self._sources[id].name} lists it already"
                    skipped.append(Skipped(f"{file.name}, image {id}", reason))

        groups = [dict.fromkeys(names.values()) for names in self._names.values()]
        self.distractors = {
            name: tuple(readable(other) for other in group if other != name)
            for group in groups
            for name in group
        }
        self.classes = tuple(self.distractors)
        self.ids = tuple(self._sources)
        self.skipped = tuple(skipped)
        places = [images, images / "train"] if images else [root / "train", root / "images", root]
        self._images = ImageFolder(folder_holding(self.ids, places, given=images is not None))

    @staticmethod
    def matches(path: Path) -> bool:
        return bool(_files(path))

    def load(self, id: str) -> Sample:
        file, instances = look_up(id, self._sources, self.name), self._current
        if instances is None or instances.path != file:
            instances = self._current = Instances(file)
        sample = instances.load(id, self._images, self._names[file])
        # Only the parts of the image's own object were looked for.
        own = frozenset(self._names[file].values()) - sample.present
        return replace(sample, checked=own) if sample.checked is None else sample


def _files(path: Path) -> list[Path]:
    found = [path] if path.is_file() else [*path.glob("json/*.json")] or [*path.glob("*.json")]
    return sorted(file for file in found if file.suffix == ".json" and NOUN_ID.fullmatch(file.stem))


def _part_name(whole: str, part: str) -> str:
    part = " ".join(part.replace("_", " ").split())
    return part if f"{part} ".lower().startswith(f"{whole} ".lower()) else f"{whole} {part}"


def _object_names(root: Path, files: list[Path]) -> dict[str, str]:
    """Name each WordNet id as category_name.json does, or else as WordNet does."""
    records = _records(root / "category_name.json", "file name", "object name")
    names = {Path(r["file name"]).stem: r["object name"].split(",")[0].strip() for r in records}
    return {file.stem: readable(names.get(file.stem) or file.stem) for file in files}


def _records(path: Path, *keys: str) -> list[dict[str, str]]:
    document = read_json(path) if path.is_file() else []
    records = [
        record
        for record in (document if isinstance(document, list) else [])
        if isinstance(record, dict) and all(isinstance(record.get(key), str) for key in keys)
    ]
    if not isinstance(document, list) or len(records) < len(document):
        wanted = " and ".join(map(repr, keys))
        warn(f"{describe(path)} should list records with {wanted}; the rest of it is not used.")
    return records
