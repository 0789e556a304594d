"""What the release cached is found, and can be added to."""

import shutil
from pathlib import Path

import pytest
import torch

from unghost import UnghostError
from unghost.concepts.work import key, open_work
from unghost.dictionary import from_llm
from unghost.dictionary.embedder import EmbeddingCache
from unghost.dictionary.endpoint import Endpoint

pytestmark = pytest.mark.filterwarnings("error::unghost.UnghostWarning")


@pytest.fixture(autouse=True)
def _caches(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("caches"), tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path))


def test_embeddings():
    cache = EmbeddingCache("model")
    cache.put({"cat": torch.tensor([1.0, 4.0])})
    found = {text: vector.tolist() for text, vector in cache.get(["cat", "1 2 3"]).items()}
    assert found == {"cat": [1, 4], "1 2 3": [0.5, -2, 3]}


def test_work(tmp_path):
    with open_work(tmp_path) as work:
        work.put([(key("new"), None, b"")])
        assert work[key("new")] == (None, b"")
        assert work[key("weights", "pixels", "猫")] == ([["a", "猫"], 2], b"\0\1\2")
        assert key("other") not in work


def test_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(Endpoint, "complete", lambda *_: "")  # so nothing is sent, or answered
    words = from_llm(["hot_dog"], url="http://127.0.0.1:8000/v1", model="m")["hot_dog"]
    assert (len(words), words[0], words[-1]) == (40, "old vi 0", "old se 9")
    next(tmp_path.rglob("*.json")).write_text('{"visual')
    with pytest.raises(UnghostError, match="No class got any words"):
        from_llm(["hot_dog"], url="http://127.0.0.1:8000/v1", model="m")
