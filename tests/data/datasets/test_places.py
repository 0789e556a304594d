"""Names that keep a labelling server's path, in an evaluation and in a run alike."""

import json

import numpy as np
import pytest

from unghost import UnghostError
from unghost.data.datasets import open_dataset
from unghost.data.images import decode
from unghost.data.sources import open_source, readers


@pytest.fixture
def paired(tmp_path, save):
    """The file that each name gets, or why none. Each file is a grey of its own."""

    def pair(names, files, images="images", **own):
        for number, file in enumerate(files):
            save(tmp_path / file, np.full((8 + number, 12), number, np.uint8))
        records = [{"id": i, "file_name": name, **own} for i, name in enumerate(names)]
        notes = [{"image_id": i, "category_id": 1} for i in range(len(names))]
        content = {"images": records, "annotations": notes, "categories": [{"id": 1, "name": "a"}]}
        (path := tmp_path / "labels.json").write_text(json.dumps(content))
        folder = images and tmp_path / images
        dataset, source = open_dataset(path, images=folder), open_source(path, image_root=folder)
        found = {}
        for id in dataset.ids:
            try:
                found[id] = files[dataset.load(id).image.getpixel((0, 0))[0]]
            except UnghostError as error:
                found[id] = str(error)
        in_a_run = {each.item: each.reason for each in source.skipped}
        for item, read in zip(source.items, readers(source.root, source.items), strict=True):
            in_a_run[item.id] = files[decode(read(), item.id).getpixel((0, 0))[0]]
        assert in_a_run == found
        return list(found.values())

    return pair


@pytest.mark.parametrize("images", ["images", None])
@pytest.mark.parametrize(
    "start",
    [
        *("..\\..\\server\\uploads\\", "/data/upload/3/", "/", "C:\\Users\\me\\", "../images/"),
        *("\\\\nas\\share\\", "a/../../b/", "https://labels.invalid/media/", "~/photos/"),
    ],
)
def test_the_end_of_a_servers_path_is_found(paired, start, images):
    files = ["images/0.png", "images/x/0.png", "images/1.png"]
    names = [f"{start}0.png", f"{start}x/0.png", "1.png"]
    assert paired(names, files, images) == files
    assert paired(names[:2], files, images) == files[:2]


def test_a_flat_folder_holds_the_files_of_several_uploads(paired):
    files = ["images/a.png", "images/b c.png"]
    assert paired(["/up/3/a.png", "http://host.invalid/4/b%20c.png?key=1/2"], files) == files


@pytest.mark.parametrize("other", ["/up/4/a.png", "C:\\a.png"])
def test_two_names_never_share_a_file(paired, other):
    files = ["images/a.png", "images/b.png"]
    first, second, third = paired(["/up/3/a.png", other, "/up/3/b.png"], files)
    assert ("both fit" in first, second, third) == (True, first, files[1])
    with pytest.raises(UnghostError, match=r"'/up/3/a\.png' and .* both fit"):
        paired(["/up/3/a.png", other], files)
    first, second = paired(["/up/3/a.png", "a.png"], files)
    assert ("both fit" in first, second) == (True, files[0])


@pytest.mark.parametrize(
    ("names", "files"),
    [
        (["/up/a/0.png", "/up/a/1.png"], ["val/a/0.png", "val/1.png"]),
        (["/up/a/0.png", "/up/b/1.png"], ["val/a/0.png", "val/1.png"]),
        (["/up/val/0.png", "/up/train/1.png"], ["val/0.png", "val/1.png"]),
        (["../val/0.png", "../train/1.png"], ["val/0.png", "val/1.png"]),
        (["0.png", "../other/1.png"], ["val/0.png", "other/1.png"]),
        (["0.png", "{}/other/1.png"], ["val/0.png", "other/1.png"]),
        (["0.png", "{}/val/a/1.png"], ["val/0.png", "val/1.png"]),
    ],
)
def test_neither_a_namesake_nor_a_file_outside_stands_in(paired, tmp_path, names, files):
    first, second = paired([name.format(tmp_path) for name in names], files, "val")
    assert (first, "its file is not in" in second) == (files[0], True)


def test_a_folder_that_was_only_guessed_gives_way_to_the_named_file(paired, tmp_path_factory, save):
    save(named := tmp_path_factory.mktemp("elsewhere") / "0.png")
    with pytest.raises(UnghostError, match="are different files"):
        paired([str(named)], ["images/0.png"], None)
    assert paired([str(named)], ["images/0.png"]) == ["images/0.png"]


@pytest.mark.parametrize("name", ["server/uploads/0.png", "/data/1.png"])
def test_with_the_folder_given_the_names_are_blamed(paired, name):
    with pytest.raises(UnghostError, match=f"'{name}', is in .*; make the listed names relative"):
        paired([name], ["images/0.png"])
