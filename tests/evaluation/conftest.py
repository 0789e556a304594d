import pytest

from support.tiny_datasets import write_coco
from unghost.evaluation import open_dataset


@pytest.fixture(scope="session")
def coco(tmp_path_factory):
    """Six images, each with two of five classes."""
    return open_dataset(write_coco(tmp_path_factory.mktemp("coco"), images=6))
