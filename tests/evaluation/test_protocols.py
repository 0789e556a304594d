import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from support.slow_methods import library_text_embeddings
from support.slow_metrics import InMemory, samples_of, select
from support.tiny_datasets import write_coco
from support.tiny_models import photo
from unghost import UnghostError, UnghostWarning
from unghost.data.datasets import Sample
from unghost.evaluation import ablate, evaluate, leakage_study, tune
from unghost.evaluation.protocols import Walk
from unghost.evaluation.scorer import count_overlaps


def drawn(dataset, protocols=("absent", "other-object"), **arguments):
    return [
        (sample.id, pair.protocol, pair.positive, pair.negative)
        for sample, pairs in Walk(dataset, protocols, **arguments)
        for pair in pairs
    ]


def one_image(areas, others=("ghost",), ignore=None):
    """A 10 x 10 image in which each class covers its first so many pixels."""
    masks = {name: np.arange(100).reshape(10, 10) < area for name, area in areas.items()}
    sample = Sample("only", photo(0, 10, 10), masks, frozenset(masks), ignore)
    return InMemory([sample], [*areas, *others])


def test_negatives_are_the_absent_or_the_other_classes(coco):
    expected = []
    for sample in samples_of(coco):
        for positive in sample.present:
            for name in set(coco.classes) - {positive}:
                protocol = "other-object" if name in sample.present else "absent"
                expected.append((sample.id, protocol, positive, name))
    assert sorted(drawn(coco, negatives=10)) == sorted(expected)
    two = drawn(coco, "absent", negatives=2)
    assert len(set(two)) == len(two) == 6 * 2 * 2
    assert set(two) < set(expected)


def test_nearest_negatives_are_the_absent_classes_of_greatest_cosine(tiny, coco):
    built, options = tiny("transformers-siglip"), {"template": "{} here", "tiles": 1, "limit": 3}
    dataset = InMemory(samples_of(coco), [*coco.classes, "Cat", "hot_dog", "zebra"])
    names = [name.replace("_", " ") for name in dataset.classes]
    text = library_text_embeddings(built.model, built.processor, [f"{n} here" for n in names])
    options |= {"negatives": 2, "scale": "minmax"}
    result = evaluate(built.explainer, dataset, controls="random-weights", **options)
    ablation = ablate(built.explainer, dataset, protocol="nearest", atom_counts=[1], **options)
    for each, arm in ((result, "plain"), (result, "random-weights"), (ablation, "1 atoms")):
        rows = select(each.rows(), protocol="nearest", arm=arm)
        assert len(rows) == 3 * 2 * 2
        for first, second in zip(rows[::2], rows[1::2], strict=True):
            order = (text @ text[names.index(first["positive"])]).argsort(descending=True)
            present = dataset.load(first["image"]).present
            absent = [n for n in np.array(dataset.classes)[order] if n.lower() not in present]
            assert [first["negative"], second["negative"]] == absent[:2]


def test_draws_follow_the_seed_and_nothing_else(coco):
    everything = drawn(coco)
    assert drawn(coco) == everything
    assert set(drawn(coco, seed=1)) != set(everything)
    assert drawn(coco, "absent") == [pair for pair in everything if pair[1] == "absent"]
    assert drawn(coco, limit=2) == everything[: 2 * 2 * 2]
    assert set(drawn(InMemory(samples_of(coco)[3:], coco.classes))) < set(everything)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({}, "cde"), ({"coverage": (0.4, 0.6)}, "d"), ({"coverage": (0, 1)}, "bcdef")],
)
def test_coverage_chooses_positives_but_makes_no_class_absent(arguments, expected):
    dataset = one_image(dict(zip("abcdefg", (0, 1, 2, 50, 98, 99, 100), strict=True)))
    pairs = drawn(dataset, "absent", negatives=10, **arguments)
    assert [pair[2:] for pair in pairs] == [(name, "ghost") for name in expected]


def test_coverage_is_a_share_of_the_counted_pixels():
    ignore = np.arange(100).reshape(10, 10) >= 20
    pairs = drawn(one_image({"speck": 1, "all": 20}, ignore=ignore), "absent")
    assert [pair[2] for pair in pairs] == ["speck"]


def test_a_class_with_the_same_prompt_is_no_negative():
    dataset = one_image({"hot_dog": 30, "Hot dog": 40}, others=("hot dog", "bus"))
    assert {pair[3] for pair in drawn(dataset, negatives=10)} == {"bus"}


def test_broken_data_is_named_skipped_and_counted(explainer, tmp_path):
    folder = write_coco(tmp_path, images=5)
    (folder / "images/0000.png").unlink()
    Image.new("RGB", (20, 20)).save(folder / "images/0001.png")
    document = json.loads((folder / "instances.json").read_text())
    document["annotations"][4]["segmentation"] = "nonsense"  # the bus of 0002.png
    del document["annotations"][6:8]  # all of 0003.png
    (folder / "instances.json").write_text(json.dumps(document))

    result = evaluate(explainer, folder, protocols="absent", negatives=10)
    content = result.to_dict()
    counts = {"in_dataset": 5, "used": 2, "unreadable": 2, "tuned_on": 0, "without_a_pair": 1}
    assert content["images"] == counts
    items = sorted(each["item"] for each in content["skipped"])
    assert items == ["0000.png", "0001.png", "instances.json, annotation 5 (0002.png)"]
    assert all(item in result.table() for item in items)
    rows = [row for row in result.rows() if row["image"] == "0002.png"]
    assert {row["positive"] for row in rows} == {"pizza"}
    assert {row["negative"] for row in rows} == {"cat", "dog", "sofa"}


def test_a_protocol_without_pairs_is_reported(explainer):
    dataset = one_image({"cat": 30})
    with pytest.warns(UnghostWarning, match="other-object"):
        result = evaluate(explainer, dataset, cut="settings")
    assert {each["protocol"] for each in result.to_dict()["results"]} == {"absent", "nearest"}
    with pytest.raises(UnghostError, match="1 without a pair"):
        evaluate(explainer, dataset, protocols="absent", coverage=(0.5, 0.9))


def test_an_empty_mask_is_neither_absent_nor_another_object():
    pairs = drawn(one_image({"cat": 30, "dog": 1, "blank": 0}), negatives=10)
    assert [pair[1::2] for pair in pairs] == [("absent", "ghost"), ("other-object", "dog")]


def test_an_unknown_class_is_in_no_pair_and_is_counted_apart(explainer, coco):
    samples = samples_of(coco)[:4]
    checked = [replace(each, checked=frozenset({"bus", "sofa"})) for each in samples]
    checked[0] = replace(checked[0], unknown=frozenset({"sofa"}))
    absent = {(s.id, name) for s in checked for name in s.checked - s.present - s.unknown}
    dataset, options = InMemory(checked, coco.classes), {"negatives": 9, "tiles": 1}
    result = evaluate(explainer, dataset, **options)
    for protocol in ("absent", "nearest"):
        rows = select(result.rows(), protocol=protocol)
        assert {(row["image"], row["negative"]) for row in rows} == absent
    counts = {"present": 8, "absent": len(absent), "unknown": 4 * 5 - 8 - len(absent)}
    assert result.to_dict()["labels"] == counts
    assert f"and {counts['unknown']} unknown" in result.table()
    study = leakage_study(explainer, dataset, scale="minmax", **options)
    assert {(row["image"], row["negative"]) for row in study.rows} == absent
    tuning = tune(explainer, dataset, limit=4, atom_counts=[1], cosine_limits=[0.9], **options)
    assert tuning.to_dict()["labels"] == counts


def test_segment_is_not_wrong_where_a_class_is_unknown():
    labels, index = np.arange(100).reshape(10, 10) // 25, {"cat": 0, "dog": 1, "bus": 2, "cow": 3}
    sample = one_image({"cat": 30}).load("only")
    sample = replace(sample, checked=frozenset({"dog", "bus"}), unknown=frozenset({"bus"}))
    assert count_overlaps(sample, labels, index).tolist() == [[0, 30, 25, 25], [1, 0, 25, 0]]
