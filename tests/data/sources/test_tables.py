"""Parquet that holds its images, and objects of the datasets library."""

import io
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from support.tables import as_object, png, saved, upload, write_parquet
from support.tiny_datasets import CLASSES
from unghost import UnghostError
from unghost.data.sources import Columns, TextColumns, open_images, open_source, readers
from unghost.data.sources.hugging_face import copies_folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def cell(content, path=None):
    return {"bytes": content, "path": path}


def read(source):
    reads = readers(source.root, source.items)
    return {item.id: each() for item, each in zip(source.items, reads, strict=True)}


def test_a_row_is_called_by_its_name_unless_that_is_missing_or_shared(tmp_path):
    (tmp_path / "beside.png").write_bytes(b"5")
    cells = [cell(b"0", "a.png"), cell(b"1"), cell(b"2", "b.png"), cell(b"3", "b.png"), None]
    rows = [{"image": each} for each in [*cells, cell(None, "beside.png")]]
    for statistics in (True, False):
        source = open_source(write_parquet("t.parquet", rows, write_statistics=statistics))
        unnamed = {f"t.parquet/{row}": b"%d" % row for row in (1, 2, 3)}
        assert read(source) == {"a.png": b"0", **unnamed, "beside.png": b"5"}
        assert [(s.item, s.reason) for s in source.skipped] == [
            ("t.parquet/4", "it has no 'image'")
        ]


def test_plain_bytes_with_names_labels_prompts_and_texts():
    rows = [
        {"hash": b"", "jpg": b"%d" % n, "file_name": f"{n}.jpg", "label": n, "prompt": "a; b"}
        for n in (1, -1, 99)
    ]
    source = open_source(write_parquet("t.parquet", rows))
    assert read(source) == {"1.jpg": b"1", "-1.jpg": b"-1"}
    assert [(i.labels, i.prompts) for i in source.items] == [
        ((CLASSES[1],), ("a; b",)),
        (None, ("a; b",)),
    ]
    assert source.classes == tuple(CLASSES)
    assert "99 is no class's number" in source.skipped[0].reason
    said = open_source("t.parquet", texts=TextColumns(answer="prompt"))
    assert [item.statements for item in said.items] == [((None, "a; b"),)] * 3
    with pytest.raises(UnghostError, match="no column 'caption'"):
        open_source("t.parquet", texts=TextColumns(answer="caption"))


def test_a_folder_of_the_hub_is_one_split_at_a_time():
    names = ["test-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"]
    for name in names:
        write_parquet(f"hub/data/{name}.parquet", [{"image": cell(name.encode())}])
    write_parquet("hub/results.parquet", [{"image": "a.png", "presence": 1.0}])
    with pytest.raises(UnghostError, match=r"splits test, train; .* 'data/test\*'"):
        open_source("hub")
    expected = {f"{name}.parquet/0": name.encode() for name in names[1:]}
    assert read(open_source("hub/data/train*")) == expected
    listed = open_source([f"hub/data/{name}.parquet" for name in names[1:]])
    assert list(read(listed).values()) == list(expected.values())


@pytest.mark.parametrize(
    ("row", "message", "columns"),
    [
        ({"left": cell(b"0"), "right": cell(b"1")}, "'left' and 'right'", Columns("right")),
        ({"blob": b"1", "n": 1}, "no column of images", Columns("blob")),
        (
            {"img": b"1", "label": 0, "labels": [1]},
            "could each hold the labels",
            Columns(None, "label"),
        ),
    ],
)
def test_a_doubtful_column_must_be_named(row, message, columns):
    with pytest.raises(UnghostError, match=message):
        open_source(write_parquet("t.parquet", [row]))
    assert list(read(open_source("t.parquet", columns=columns)).values()) == [b"1"]
    with pytest.raises(UnghostError, match="no column of images called 'other'"):
        open_source("t.parquet", columns=Columns("other"))


def test_damage_costs_only_its_row_group(tmp_path):
    rows = [{"image": bytes([n]) * 50} for n in range(65, 71)]
    options = {"compression": "none", "write_page_checksum": True}
    file = write_parquet(tmp_path / "t.parquet", rows, **options)
    file.write_bytes(file.read_bytes().replace(b"C" * 50, b"?" * 50))
    source = open_source(file)
    reads = list(readers(source.root, source.items))
    assert [reads[n]() for n in (0, 1, 4, 5)] == [rows[n]["image"] for n in (0, 1, 4, 5)]
    for n in (2, 3):
        with pytest.raises(UnghostError, match="not a readable Parquet file"):
            reads[n]()


def test_rows_in_any_order():
    rows = [{"image": png(np.full((2, 2), n, np.uint8))} for n in range(7)]
    images, order = open_images(write_parquet("t.parquet", rows)), [5, 0, 4, 6, 1, 5, 3]
    assert [images[n].load().getpixel((0, 0))[0] for n in order] == order


@pytest.mark.parametrize("form", ["parquet", "arrow", "stream"])
def test_images_are_never_all_in_memory(form, tmp_path):
    size, count = 2**16, 200
    rows = [{"image": cell(np.random.default_rng(n).bytes(size))} for n in range(count)]
    if form == "parquet":  # of one row group
        data = write_parquet("t.parquet", rows, row_group_size=count, write_batch_size=4)
    else:
        data = saved(as_object(rows), tmp_path / "saved").shuffle(0)
        data = data.to_iterable_dataset() if form == "stream" else data
    open_source(data)  # imports
    before, most = pa.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        source = open_source(data)
        for each in readers(source.root, source.items):
            assert len(each()) == size
            most = max(most, pa.total_allocated_bytes() - before)
        most += tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(source.items) == count
    assert most < size * count / 2
    assert copies_folder().exists() == (form == "stream")


def test_views_of_an_object(tmp_path):
    import datasets

    rows = [{"image": cell(b"photo %d" % n, f"{n}.png"), "labels": [n % 3]} for n in range(6)]
    whole = saved(as_object(rows), tmp_path / "saved")
    undecoded = whole.cast_column("image", datasets.Image(decode=False))
    views = [
        (whole.select(range(2, 5)), [2, 3, 4]),
        (whole.select([5, 0, 3]).with_format("numpy"), [5, 0, 3]),
        (undecoded.filter(lambda row: row["labels"] == [1]), [1, 4]),
        (whole.add_column("n", list(range(6))).select(range(5, -1, -1)), [5, 4, 3, 2, 1, 0]),
        (whole.rename_column("image", "scan"), range(6)),
        (datasets.concatenate_datasets([whole.select([4]), as_object(rows[:1])]), [4, 0]),
        (whole.to_iterable_dataset().skip(4), [4, 5]),
    ]
    for view, numbers in views:
        source = open_source(view)
        assert list(read(source).items()) == [(f"{n}.png", b"photo %d" % n) for n in numbers]
        assert [item.labels for item in source.items] == [(CLASSES[n % 3],) for n in numbers]
        assert source.classes == tuple(CLASSES)
    # The library keeps a deleted file mapped.
    for file in (tmp_path / "saved").glob("data-*.arrow"):
        file.unlink()
    assert list(read(open_source(whole)).values()) == [b"photo %d" % n for n in range(6)]


def test_a_stream_that_decodes_its_photos_loses_no_pixel():
    pixels = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=95)
    stream = as_object([{"image": cell(content.getvalue())}]).to_iterable_dataset()
    for view in (
        stream.filter(lambda row: row["image"].width > 0),
        stream.map(lambda row: {"n": 1}),
    ):
        assert open_images(view)[0].load().tobytes() == Image.open(content).tobytes()


def test_an_object_of_paths_is_read_in_place(files, tmp_path):
    files("a.png")
    source = open_source(as_object([{"image": str(tmp_path / "a.png")}]))
    assert read(source) == {str(tmp_path / "a.png"): b"a.png"}
    assert not copies_folder().exists()


def test_only_an_image_feature_has_its_urls_fetched(files):
    import datasets

    files("d/a.png")
    url = f"{upload('d')}/a.png"
    assert read(open_source(as_object([{"image": url}]))) == {url: b"d/a.png"}
    with pytest.raises(UnghostError, match="outside the input's own store"):
        read(open_source(datasets.Dataset.from_dict({"url": [url]})))


def test_objects_that_are_refused():
    import datasets

    one = as_object([{"image": cell(b"0")}])
    for data, message in [
        (datasets.DatasetDict(train=one, test=one), r"splits train, test; .* dataset\['train'\]"),
        (one.with_transform(lambda batch: batch), "has a transform"),
        (one.cast_column("image", datasets.Image(mode="L")), "to mode 'L'"),
        (one.select([]), "gives no images"),
        (datasets.Dataset.from_dict({"text": ["a"]}), "no column of images among"),
    ]:
        with pytest.raises(UnghostError, match=message):
            open_source(data)
