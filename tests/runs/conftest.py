import pytest

import unghost
from support.tiny_datasets import write_coco


@pytest.fixture
def explainer(tiny):
    return tiny("transformers-siglip").explainer


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "data", images=11)


@pytest.fixture
def photos(coco):
    return coco / "images"


@pytest.fixture
def start(explainer, photos, tmp_path):
    """The same run, of four shards, in a named folder."""

    def start(name="out", images=photos, prompts=("cat", "sheep", "bus"), **options):
        out = name if "://" in name else tmp_path / name
        options = {"shard_size": 3, "batch_size": 2} | options
        return unghost.run(explainer, images, prompts, out=out, **options)

    return start
