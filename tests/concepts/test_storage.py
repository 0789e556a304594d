import io
import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash
from PIL import Image

from support.scripted_lvlm import DIRECTIONS, ScriptedLVLM, scene
from unghost import UnghostError, concepts

VERSION_1 = """{
"format": "unghost-concepts", "format_version": 1, "checksum": "CHECKSUM",
"model": "scripted", "model_fingerprint": "weights of scripted",
"settings": {"concepts": null, "pipeline": "cgdl", "decomposer": "semi-nmf", "prompt": "yes-no"},
"images": 1, "skipped": [{"item": "a.png", "reason": "Cut."}], "missing": {"bus": "Unseen."},
"notes": [], "metrics": {"sparsity": 0.5, "stability": null, "overlap": 0, "without_words": []},
"concepts": [
 {"name": "dog", "label": "dog", "words": ["puppy"], "positives": 1, "negatives": 2, "crops": [],
  "companions": [{"name": "cat", "images": 1}], "nearest": [{"name": "cat", "cosine": 0.0}]},
 {"name": "cat", "label": "cat", "words": ["kitten"], "positives": 1, "negatives": 2,
  "crops": [{"image": "b.png", "box": [0, 0, 8, 8], "activation": 1.5, "thumbnail": 0}],
  "companions": [], "nearest": []}
]}"""


@pytest.fixture
def stored(tmp_path):
    """As format version 1 wrote it. Users have such files, so this must never change."""
    Image.new("RGB", (8, 8)).save(jpeg := io.BytesIO(), "JPEG")
    tensors = safetensors.numpy.save(
        {
            "vectors": np.stack([DIRECTIONS["dog"].numpy(), DIRECTIONS["cat"].numpy()]).copy(),
            "thumbnails": np.frombuffer(jpeg.getvalue(), np.uint8),
            "thumbnail_starts": np.array([0, len(jpeg.getvalue())], np.int64),
            "image_digests": np.array([2**63 + 1], np.uint64),
        }
    )
    (tmp_path / "concepts.safetensors").write_bytes(tensors)
    text = VERSION_1.replace("CHECKSUM", xxhash.xxh3_64_hexdigest(tensors))
    (tmp_path / "concepts.json").write_text(text)
    return tmp_path


def test_format_version_1_keeps_opening(stored):
    opened = concepts.load(stored, model=ScriptedLVLM())
    assert (opened.names, opened.words) == (["dog", "cat"], [["puppy"], ["kitten"]])
    assert opened.missing == {"bus": "Unseen."}
    assert opened.explain(scene(0, "cat")).ranking[0][0] == "cat"
    assert dict(opened.distractors()) == {"dog": ("cat",)}


def test_a_round_trip_loses_nothing(found, tmp_path):
    found.save(tmp_path / "a")
    opened = concepts.load(tmp_path / "a" / "concepts.json")
    assert opened.to_dict() == found.to_dict()
    assert torch.equal(opened.vectors, found.vectors)
    opened.save(tmp_path / "b")
    for name in ("concepts.json", "concepts.safetensors", "atlas.html"):
        assert (tmp_path / "b" / name).read_bytes() == (tmp_path / "a" / name).read_bytes()


@pytest.mark.parametrize("name", ["concepts.json", "concepts.safetensors", "atlas.html"])
def test_nothing_is_overwritten_unasked(found, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UnghostError, match=name):
        found.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    found.save(tmp_path, overwrite=True)
    assert concepts.load(tmp_path).names == found.names


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(format_version=2), "format version 2: upgrade"),
        (lambda c: c.update(format="other"), "is not a concept dictionary"),
        (lambda c: c["metrics"].update(sparsity=np.nan), "holds NaN"),
        (lambda c: c.pop("model"), 'has no "model"'),
        (lambda c: c["concepts"][0].update(words="puppy"), "\"words\" is 'puppy'"),
        (lambda c: c["concepts"].pop(), "does not go with"),
        (lambda c: c["concepts"][1]["crops"][0].update(thumbnail=1), "does not go with"),
        (lambda c: c["concepts"][1]["crops"][0].update(thumbnail=-1), "does not go with"),
    ],
)
def test_edited_json_is_refused_with_the_cause(stored, edit, message):
    content = json.loads((stored / "concepts.json").read_text())
    edit(content)
    (stored / "concepts.json").write_text(json.dumps(content))
    with pytest.raises(UnghostError, match=message):
        concepts.load(stored)


@pytest.mark.parametrize("name", ["concepts.json", "concepts.safetensors"])
def test_a_cut_or_missing_file_is_named(stored, name):
    (stored / name).write_bytes((stored / name).read_bytes()[:-9])
    with pytest.raises(UnghostError, match=name):
        concepts.load(stored)
    (stored / name).unlink()
    with pytest.raises(UnghostError, match=name):
        concepts.load(stored)


def test_another_model_is_refused_with_both_names(stored):
    with pytest.raises(UnghostError, match="found in scripted, and another has"):
        concepts.load(stored, model=ScriptedLVLM("another"))
