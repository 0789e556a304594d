"""The tiny COCO dataset as rows of a table, and folders copied to a URL."""

import io
import json
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from support.tiny_datasets import CLASSES
from unghost.data.datasets import open_dataset


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def rows_of(coco):
    """Each with its `image`, its classes' numbers as `labels`, its `mask` and its `objects`."""
    document, dataset = json.loads((coco / "instances.json").read_text()), open_dataset(coco)
    rows = []
    for record in document["images"]:
        name = record["file_name"]
        own = [each for each in document["annotations"] if each["image_id"] == record["id"]]
        labels = [each["category_id"] - 1 for each in own]
        masks = dataset.load(name).masks
        values = sum(mask * (CLASSES.index(label) + 1) for label, mask in masks.items())
        rows.append(
            {
                "image": {"bytes": (coco / "images" / name).read_bytes(), "path": name},
                "labels": labels,
                "mask": {"bytes": png(values.astype(np.uint8)), "path": None},
                "objects": {"category": labels, "segmentation": [a["segmentation"] for a in own]},
            }
        )
    return rows


def only(rows, *columns):
    return [{name: row[name] for name in columns} for row in rows]


def write_parquet(path, rows, **options):
    """With the classes' names as the hub has them."""
    label = {"_type": "ClassLabel", "names": list(CLASSES)}
    features = {
        "label": label,
        "labels": {"_type": "List", "feature": label},
        "objects": {"_type": "Sequence", "feature": {"category": label}},
    }
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows).replace_schema_metadata(about)
    pq.write_table(table, path, **{"row_group_size": 2} | options)
    return path


def as_object(rows):
    import datasets

    datasets.disable_progress_bars()
    label = datasets.ClassLabel(names=list(CLASSES))
    shapes = datasets.List(datasets.List(datasets.List(datasets.Value("float32"))))
    known = {
        "image": datasets.Image(),
        "mask": datasets.Image(),
        "labels": datasets.List(label),
        "objects": {"category": datasets.List(label), "segmentation": shapes},
    }
    features = datasets.Features({name: known[name] for name in rows[0]})
    return datasets.Dataset.from_list(rows, features)


def saved(dataset, folder):
    """As `load_dataset` gives one: in Arrow files."""
    import datasets

    dataset.save_to_disk(str(folder), num_shards=2)
    return datasets.load_from_disk(str(folder))


def upload(folder):
    url = f"memory://{uuid.uuid4().hex}/{Path(folder).name}"
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        with fsspec.open(f"{url}/{file.relative_to(folder).as_posix()}", "wb") as stream:
            stream.write(file.read_bytes())
    return url
