"""A COCO or LVIS file as a list of images, with what it says of each."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from unghost._utils.errors import UnghostError
from unghost.data import tables
from unghost.data.datasets.base import Skipped
from unghost.data.datasets.coco import UNKNOWN_CATEGORY, Instances, image_folder
from unghost.data.files import address
from unghost.data.sources.items import Item, Source, escaped
from unghost.data.sources.statements import TextColumns


def is_coco(document: Any) -> bool:
    if not (isinstance(document, dict) and isinstance(document.get("images"), list)):
        return False
    if "annotations" in document or "categories" in document:
        return True
    records = (record for record in document["images"][:1] if isinstance(record, dict))
    return any({"id", "file_name", "width", "height"} <= record.keys() for record in records)


def open_coco(
    path: Path, document: dict[str, Any], image_root: str | None, texts: TextColumns | None = None
) -> Source:
    annotations = document.get("annotations") or []
    if isinstance(annotations, list) and not any(
        isinstance(record, dict) and "category_id" in record for record in annotations
    ):
        # An image-info or a caption file, which may have no categories either.
        document = {**document, "annotations": [], "categories": document.get("categories") or []}
    instances = Instances(path, document, masks=False)
    folder = image_folder(instances, Path(image_root) if image_root else None)
    instances.warn_if_mostly_empty()
    items, skipped = [], list(instances.skipped)
    said = _statements(instances, annotations, texts, skipped) if texts and texts.roles else None
    for name, entry in instances.entries.items():
        try:
            item = Item(escaped(name), folder.file(name))
        except UnghostError as error:
            skipped.append(Skipped(name, str(error)))
            continue
        if said is not None:
            if name not in said:
                skipped.append(Skipped(name, "no annotation has a text for it"))
                continue
            item = replace(item, statements=tuple(dict.fromkeys(said[name])))
        strays = (stray for stray, category, _ in entry.annotations if category is None)
        skipped += (Skipped(f"{stray} ({name})", UNKNOWN_CATEGORY) for stray in strays)
        if instances.labelled:
            present, checked, unknown = instances.known(name)
            checked = checked and _escaped(checked)
            item = replace(
                item, labels=_escaped(present), checked=checked, unknown=_escaped(unknown)
            )
        items.append(item)
    skipped = [Skipped(escaped(each.item), each.reason) for each in skipped]
    return Source(address(folder.path), items, _escaped(instances.classes), skipped)


def _statements(
    instances: Instances, annotations: Any, texts: TextColumns, skipped: list[Skipped]
) -> dict[str, list[tuple[str | None, str | None]]]:
    """By the images' file names."""
    names = {id(entry): name for name, entry in instances.entries.items()}
    found: dict[str, list[tuple[str | None, str | None]]] = defaultdict(list)
    owner, file = tables.named("image_id"), instances.path.name
    for record in tables.json_records(annotations, (owner, *texts.roles), file):
        try:
            if not (entry := instances.entry_of(record.cells.get(owner))):
                raise UnghostError(record.problem or "its image_id is not a usable image's")
            statements = texts.statements(record.cells)
        except UnghostError as error:
            skipped.append(Skipped(f"{file}, annotations, {record.place}", str(error)))
        else:
            found[names[id(entry)]] += statements
    return found


def _escaped(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(escaped, names))
