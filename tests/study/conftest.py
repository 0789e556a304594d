import json

import pytest

from support.tiny_datasets import write_coco
from unghost.study import build


@pytest.fixture(scope="session")
def coco(tmp_path_factory):
    """Six photos, each with two of five classes, whose names are markup."""
    folder = write_coco(tmp_path_factory.mktemp("coco"), images=6)
    content = json.loads((folder / "instances.json").read_text())
    for each in content["categories"]:
        each["name"] += " </script><b>&amp;{{ 7 }}"
    (folder / "instances.json").write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="session")
def built(explainer, coco):
    note = "Write to <i>us</i>."
    return build(explainer, coco, methods=["densecam", "legrad"], participants=4, note=note)
