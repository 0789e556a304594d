from functools import cache, partial
from itertools import count

import pytest

import unghost
from support.runs import outcome
from support.tiny_datasets import write_coco
from unghost.attribution.views import ViewEncoder
from unghost.runs import measures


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


@pytest.fixture
def encoded(monkeypatch):
    """The number of images in each forward pass."""
    counts, encode = [], ViewEncoder.encode
    monkeypatch.setattr(ViewEncoder, "encode", lambda c, s: counts.append(len(s)) or encode(c, s))
    return counts


@cache
def _plan(explainer, prompts, settings):
    return type(explainer).embedding_plan(explainer, list(prompts), settings)


@pytest.fixture
def again(start, explainer, encoded, tmp_path, monkeypatch):
    """Run in `out`, and compare that with a fresh run. Gives the number of images measured."""
    # A random model may see nothing, and its label maps would all be alike.
    monkeypatch.setattr(measures, "leads", lambda maps, within: maps.scaled("minmax") - 0.6)
    # Most of a small run's time would go on its plan.
    plan = partial(_plan, explainer)
    monkeypatch.setattr(explainer, "embedding_plan", lambda p, settings: plan(tuple(p), settings))
    numbers = count()

    def again(out="out", compare=True, **options):
        options = {"batch_size": 1, "segment": True, "tiles": 1, "scale": "minmax"} | options
        encoded.clear()
        start(out, **options)
        measured = sum(encoded)
        if compare:
            start(fresh := f"fresh {next(numbers)}", **options | {"prune": False})
            assert outcome(out if "://" in out else tmp_path / out) == outcome(tmp_path / fresh)
        return measured

    return again
