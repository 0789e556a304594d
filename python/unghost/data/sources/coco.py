"""A COCO file as a source: each image is labelled with the classes annotated in it."""

from pathlib import Path
from typing import Any

from unghost.data.datasets.base import Skipped
from unghost.data.datasets.coco import image_folder
from unghost.data.datasets.instances import Instances
from unghost.data.sources.base import Item, Source, escaped


def is_coco(document: Any) -> bool:
    if not (isinstance(document, dict) and isinstance(document.get("images"), list)):
        return False
    if "annotations" in document or "categories" in document:
        return True
    records = (record for record in document["images"][:1] if isinstance(record, dict))
    return any({"id", "file_name", "width", "height"} <= record.keys() for record in records)


def open_coco(path: Path, document: dict[str, Any], image_root: str | None) -> Source:
    annotations = document.get("annotations") or []
    # Image-info and caption files do not say what is absent.
    labelled = not isinstance(annotations, list) or any(
        isinstance(record, dict) and "category_id" in record for record in annotations
    )
    if not labelled:
        document = {**document, "annotations": [], "categories": document.get("categories") or []}
    instances = Instances(path, document, masks=False)
    skipped = [Skipped(escaped(s.item), s.reason) for s in instances.skipped]
    items = []
    for file, entry in instances.entries.items():
        labels = set()
        for annotation, name, _ in entry.annotations:
            if name is None:
                reason = "its category_id is not among the categories"
                skipped.append(Skipped(escaped(f"{annotation} ({file})"), reason))
            else:
                labels.add(escaped(name))
        items.append(Item(escaped(file), file, labels=tuple(sorted(labels)) if labelled else None))
    root = image_folder(path, tuple(instances.entries), Path(image_root) if image_root else None)
    return Source(str(root), items, tuple(map(escaped, instances.classes)), skipped)
