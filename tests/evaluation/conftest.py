import pytest

from support.tiny_datasets import write_coco
from unghost.evaluation import open_dataset
from unghost.models.encoder import DualEncoder


@pytest.fixture(scope="session")
def explainer(tiny):
    return tiny("transformers-siglip").explainer


@pytest.fixture(scope="session")
def coco(tmp_path_factory):
    """Six images, each with two of five classes."""
    return open_dataset(write_coco(tmp_path_factory.mktemp("coco"), images=6))


@pytest.fixture
def encoded(monkeypatch):
    """The number of views in each forward pass of the vision tower."""
    passes, trace = [], DualEncoder.trace_pixels

    def counting(self, images, grid):
        passes.append(len(images))
        return trace(self, images, grid)

    monkeypatch.setattr(DualEncoder, "trace_pixels", counting)
    return passes
