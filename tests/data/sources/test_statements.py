"""The texts that a table gives each image."""

import json

import pandas as pd
import pytest

from unghost import UnghostError
from unghost.data.sources import TextColumns, open_source

CAPTION = TextColumns(answer="caption")
TEXTS = ['A dog; a cat | a "bus", too.', "Two lines:\nof text.", "#1 is a café."]
RECORDS = [{"image": "a.png", "caption": text} for text in TEXTS]
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "excel.csv": lambda frame, path: frame.rename(columns=str.title).to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records"),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


def answers(source):
    return {item.id: [answer for _, answer in item.statements] for item in source.items}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("records", [RECORDS, [{"image": "a.png", "caption": TEXTS}]])
def test_a_cell_is_one_whole_text_or_a_list_of_them(tmp_path, suffix, records):
    WRITERS[suffix](pd.DataFrame(records), path := tmp_path / f"said.{suffix}")
    source = open_source(path, texts=CAPTION)
    assert (answers(source), source.skipped) == ({"a.png": TEXTS}, [])
    with pytest.raises(UnghostError, match=r"no (column|key) 'text'.*'[Cc]aption'"):
        open_source(path, texts=TextColumns(answer="text"))


def test_a_no_break_space_is_a_space(tmp_path):
    (path := tmp_path / "said.csv").write_text("image,caption\na.png,A hot\xa0dog.\n", "utf-8")
    assert answers(open_source(path, texts=CAPTION)) == {"a.png": ["A hot dog."]}


def test_cocos_captions(tmp_path):
    images = [{"id": i, "file_name": f"{i}.png", "width": 4, "height": 4} for i in (1, 2)]
    said = [{"id": i, "image_id": 1, "caption": f"{text} \n"} for i, text in enumerate(TEXTS)]
    said.append({"id": 9, "image_id": 7, "caption": "A stray."})
    (path := tmp_path / "captions.json").write_text(
        json.dumps({"images": images, "annotations": said})
    )
    for image in images:
        (tmp_path / image["file_name"]).touch()
    source = open_source(path, texts=CAPTION)
    assert answers(source) == {"1.png": TEXTS}
    assert [each.reason for each in source.skipped] == [
        "its image_id is not a usable image's",
        "no annotation has a text for it",
    ]
    with pytest.raises(UnghostError, match=r"no key 'text' among .*'caption'"):
        open_source(path, texts=TextColumns(answer="text"))


def test_what_is_unclear_is_not_guessed(tmp_path):
    (path := tmp_path / "said.csv").write_text("image,caption\na.png,None\n")
    with pytest.raises(UnghostError, match="line 2: 'None' may be a word or a missing value"):
        open_source(path, texts=CAPTION)
    path.write_text("image,caption\na.png,A dog, and a cat.\nb.png,A bus.\n")
    source = open_source(path, texts=CAPTION)
    assert answers(source) == {"b.png": ["A bus."]}
    assert "quote a cell that holds the delimiter" in source.skipped[0].reason
    both = {"image": "b.png", "q": ["Who?", "Where?"], "caption": ["A dog.", "Here."]}
    (path := tmp_path / "said.json").write_text(json.dumps([RECORDS[0] | {"q": "What?"}, both]))
    source = open_source(path, texts=TextColumns("q", "caption"))
    assert [item.statements for item in source.items] == [(("What?", TEXTS[0]),)]
    assert "give each pair a row" in source.skipped[0].reason
