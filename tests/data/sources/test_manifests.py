import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from unghost import UnghostError, UnghostWarning
from unghost.data.sources import manifest, open_source

pytestmark = pytest.mark.usefixtures("files")

EXPECTED = [("a/é  1.jpg", ("cat", "red, shiny car"), ("cat",)), ("#2.png", ("dog",), None)]
CSV = 'image,prompts,labels\na/é  1.jpg,"cat; red, shiny car",cat\n#2.png,dog,\n'
ROW_A_PROMPT = "path\tprompt\tclass\na/é  1.jpg\tcat\n#2.png\tdog\na/é  1.jpg\tred, shiny car\tcat"
RECORDS = [
    {"file_name": "a/é  1.jpg", "prompts": ["cat", "red, shiny car"], "labels": ["cat"]},
    {"file_name": "#2.png", "prompts": ["dog"], "labels": None},
]
JSONL = "\n".join(map(json.dumps, RECORDS))


def opened(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_source(name, **options)


def rows(source):
    return [(item.id, item.prompts, item.labels) for item in source.items]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", CSV),
        ("m.CSV", CSV.replace("\n", "\r\n\r\n").replace("a/", ".\\a\\").encode("utf-8-sig")),
        ("m.csv", CSV.replace("é", "e\u0301")),
        ("m.csv", CSV + "Total,3,1\n"),
        ("m.csv", CSV + ',Grand Total:,"1,200.50 €"\n'),
        ("m.csv", 'Images,,\n5" prints\n,,\n' + CSV),
        ("m.csv", f"```csv\n{CSV}{CSV}```"),
        ("m.csv", CSV.replace("cat; red, shiny car", '[""cat"", ""red, shiny car""]')),
        ("m.csv", CSV.replace("cat; red, shiny car", "['cat' 'red, shiny car']")),
        (
            "m.csv",
            "sep=;\n;Label;File Name;Prompts\n0;cat;a/é  1.jpg;cat|red, shiny car\n1;;#2.png;dog",
        ),
        (
            "m.txt",
            ROW_A_PROMPT.encode("utf-16"),
        ),
        ("m.jsonl", JSONL),
        ("m.jsonl", "```json\n" + JSONL.replace('"dog"', r'"\u001b[32mdog\u0000"') + "\n```"),
        ("m.json", JSONL),
        ("m.jsonl", json.dumps(RECORDS, indent=1)),
        ("m.json", json.dumps({"version": 1, "images": RECORDS})),
    ],
)
def test_every_spelling_reads_the_same(name, content):
    source = opened(name, content)
    assert (rows(source), source.classes, source.skipped) == (EXPECTED, ("cat",), [])


def test_parquet():
    pq.write_table(pa.Table.from_pylist([{"n": 1, **row} for row in RECORDS]), "m.parquet")
    assert rows(open_source("m.parquet")) == EXPECTED
    pq.write_table(pa.Table.from_pylist([{"hash": b"1", **row} for row in RECORDS]), "m.parquet")
    assert rows(open_source("m.parquet")) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.txt", '# mine\na, b.jpg\n\n"d\\c.jpg"\n'),
        ("m.csv", "a, b.jpg\nd/c.jpg"),
        ("m.csv", "Images\nimage\na, b.jpg\nd/c.jpg"),
        ("m.json", '["a, b.jpg", "d/c.jpg"]'),
    ],
)
def test_paths_alone(name, content):
    assert rows(opened(name, content)) == [("a, b.jpg", (), None), ("d/c.jpg", (), None)]


def test_where_paths_start(files, contents, tmp_path):
    files("d/a.jpg", "d/e\u0301.jpg", "other/a.jpg")
    absolute = str(tmp_path / "other/a.jpg")
    text = f"a.jpg\né.jpg\n{absolute}\ns3://bucket/a.jpg\ngone.jpg"
    found = list(contents(opened("d/m.txt", text)).values())
    assert found[:3] == ["d/a.jpg", "d/e\u0301.jpg", "other/a.jpg"]
    assert "is a URL" in found[3]
    assert "does not exist" in found[4]
    assert contents(open_source("d/m.txt", image_root="other"))["a.jpg"] == "other/a.jpg"
    with pytest.raises(UnghostError, match="no relative paths"):
        opened("m.txt", absolute, image_root="d")


def test_bad_rows_are_reported():
    source = opened("m.csv", 'image,label\n,cat\na.jpg,x,y\nb.jpg,"[cat, dog]"\nc.jpg,[]')
    assert rows(source) == [("c.jpg", (), ())]
    assert [skipped.item for skipped in source.skipped] == [f"m.csv, line {n}" for n in (2, 3, 4)]
    bad = ['{"image": 3}', '{"x": 1}', '{"image": "a", "label": {}}']
    source = opened("m.jsonl", "\n".join([r'{"image": "\ud800.jpg"}', *bad]))
    assert (source.items[0].id, len(source.items), len(source.skipped)) == (r"\ud800.jpg", 1, 3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "", "gives no images"),
        ("m.csv", "image,prompt\n", "gives no images"),
        ("m.csv", "pic,prompt\na.jpg,cat", r"no column of images among \['pic', 'prompt'\]"),
        ("m.csv", "a.jpg,cat", "add a header"),
        ("m.txt", "a.jpg 3", "add a header"),
        ("m.csv", "image,img\na.jpg,b.jpg", "could each hold the images"),
        ("m.csv", 'image,prompt\na.jpg,"cat\nb.jpg,dog', "line 2: not valid CSV"),
        ("m.json", '{"a.jpg": 1}', "exactly one list of images"),
        ("m.jsonl", '{"pic": "a.jpg"}', "no key 'image'"),
        ("m.jsonl", '{"image": "a.jpg", "image": "b.jpg"}', "'image' occurs twice"),
        ("m.csv", "image\nżółw.jpg".encode("cp1250"), "save it as UTF-8"),
        ("m.csv", "image,label\na.jpg,cat\nb.jpg,None", "line 3: 'None' may be a word or a miss"),
        ("m.csv", "image,prompt\na.jpg,nan", "'nan' may be a word"),
        ("m.jsonl", '{"image": "a.jpg"}\n{"image": "b.jpg",}', "line 2, column .*not valid JSON"),
        ("m.parquet", "text", "not a readable Parquet"),
        ("m.txt", "a.jpg\n" * 50, "limit of .* for a manifest"),
    ],
)
def test_mistakes(monkeypatch, name, content, message):
    monkeypatch.setattr(manifest, "MAX_MANIFEST_BYTES", 200)
    with pytest.raises(UnghostError, match=message):
        opened(name, content)


def test_labels_that_are_numbers_warn():
    with pytest.warns(UnghostWarning, match="are numbers"):
        opened("m.csv", "image,label\na.jpg,0\nb.jpg,1")


@pytest.mark.parametrize("prompt", ["stop; look | listen", '["stop"] sign', "bird, Canada goose"])
def test_a_prompt_column_holds_one_prompt_whole(prompt):
    table = opened("m.tsv", f"image\tprompt\na.jpg\t{prompt}")
    lines = opened("m.jsonl", json.dumps({"image": "a.jpg", "prompt": prompt}))
    assert rows(table) == rows(lines) == [("a.jpg", (prompt,), None)]


def test_none_is_a_label_where_it_cannot_be_a_missing_value():
    table = opened("m.csv", 'image,label\na.jpg,["None"]')
    lines = opened("m.jsonl", '{"image": "a.jpg", "label": "None"}')
    assert rows(table) == rows(lines) == [("a.jpg", (), ("None",))]


def test_a_comment_that_names_an_image_is_reported():
    source = opened("m.csv", "image,label\n# to do\n# 1.jpg,dog\n./# 2.jpg,cat")
    assert rows(source) == [("# 2.jpg", (), ("cat",))]
    assert [each.item for each in source.skipped] == ["m.csv, line 3"]


def test_coco(files, contents):
    files("val2017/1.jpg", "val2017/2.jpg", "annotations/x", "elsewhere/1.jpg")
    info = {
        "images": [{"id": i, "file_name": f"{i}.jpg"} for i in (1, 2)],
        "categories": [{"id": i, "name": n} for i, n in enumerate(["dog", "cat", "cow"])],
    }
    annotations = [{"image_id": 1, "category_id": i} for i in (0, 1, 0, 9)]
    name = "annotations/instances_val2017.json"
    source = opened(name, json.dumps({**info, "annotations": annotations}))
    assert rows(source) == [("1.jpg", (), ("cat", "dog")), ("2.jpg", (), ())]
    assert (source.classes, len(source.skipped)) == (("dog", "cat", "cow"), 1)
    assert contents(source)["2.jpg"] == "val2017/2.jpg"
    assert contents(open_source(name, image_root="elsewhere"))["1.jpg"] == "elsewhere/1.jpg"

    source = opened("annotations/image_info_val2017.json", json.dumps(info))
    assert rows(source) == [("1.jpg", (), None), ("2.jpg", (), None)]
    assert contents(source)["1.jpg"] == "val2017/1.jpg"


def test_a_file_named_by_its_relative_and_absolute_path_is_one_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.csv").write_text(f"image,label\na.jpg,cat\n{tmp_path}/a.jpg,dog\n")
    assert [(i.id, i.labels) for i in open_source("m.csv").items] == [("a.jpg", ("cat", "dog"))]
    assert [i.id for i in open_source(["a.jpg", tmp_path / "a.jpg"]).items] == ["a.jpg"]
