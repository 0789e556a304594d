import json

import pytest

from unghost import UnghostError, UnghostWarning
from unghost.data.labels import readable

OBJECTS = {
    "n02012849": ("crane", ["head", "body"]),
    "n02326432": ("hare", ["head", "hare_body", "hind_leg"]),
    "n03126707": ("crane", ["arm", "body"]),
}


@pytest.fixture
def root(tmp_path, save):
    (root := tmp_path / "parts").joinpath("json").mkdir(parents=True)
    for id, (_, parts) in OBJECTS.items():
        names = [f"{id}/{id}_{number}.JPEG" for number in (1, 2)]
        for name in names:
            save(tmp_path / "imagenet/train" / name)
        shapes = [[1, 2, 6, 2, 6, 5, 1, 5]], [[7, 0, 9, 0, 9, 6, 7, 6]]
        document = {
            "images": [
                {"id": i, "file_name": n, "width": 12, "height": 8} for i, n in enumerate(names)
            ],
            "categories": [{"id": i, "name": part} for i, part in enumerate(parts)],
            "annotations": [
                {"id": i, "image_id": 0, "category_id": i, "segmentation": shape}
                for i, shape in enumerate(shapes)
            ],
        }
        (root / f"json/{id}.json").write_text(json.dumps(document))
    table = [{"file name": f"{id}.json", "object name": name} for id, (name, _) in OBJECTS.items()]
    (root / "category_name.json").write_text(json.dumps(table))
    return root


def test_parts_are_named_after_their_object(root, opened, box, check):
    dataset = opened(root, images=root.parent / "imagenet")
    assert (len(dataset), len(set(dataset.classes))) == (6, 7)
    assert [readable(name) for name in dataset.classes] == [
        *("crane head", "crane body", "hare head", "hare body", "hare hind leg"),
        *("crane arm", "crane body"),
    ]
    assert dataset.distractors["hare head"] == ("hare body", "hare hind leg")
    assert dataset.distractors["n03126707 crane body"] == ("crane arm",)
    assert dataset.load(dataset.ids[0]).present == {"n02012849 crane head", "n02012849 crane body"}
    sample = dataset.load("n02326432/n02326432_1.JPEG")
    check(sample, {"hare head": box(1, 2, 5, 3), "hare body": box(7, 0, 2, 6)})


def test_discarded_images_and_broken_files_are_named(root, opened):
    (root / "discarded_data.json").write_text('[{"file_name": "n02326432_2.JPEG"}]')
    (root / "json/n03126707.json").write_text('{"images": [')
    dataset = opened(root, images=root.parent / "imagenet/train")
    assert [s.item for s in dataset.skipped] == ["n02326432/n02326432_2.JPEG", "n03126707.json"]
    assert len(dataset) == 3
    with pytest.raises(UnghostError, match="pass the folder of the images"):
        opened(root)


def test_wordnet_names_an_object_that_the_table_does_not(root, opened, monkeypatch):
    monkeypatch.setattr("unghost.data.labels.lemma_names", {"n02326432": ["jackrabbit"]}.get)
    (root / "category_name.json").write_text("{}")
    with pytest.warns(UnghostWarning, match="category_name.json"):
        dataset = opened(root / "json/n02326432.json", images=root.parent / "imagenet")
    assert (len(dataset), dataset.classes[0]) == (2, "jackrabbit head")


def test_only_the_objects_own_parts_were_looked_for(root, opened):
    dataset = opened(root, images=root.parent / "imagenet")
    assert dataset.load("n02326432/n02326432_1.JPEG").checked == {"hare hind leg"}
