"""`unghost chat`, with a small model."""

import json
from pathlib import Path

import pytest
import skimage.data
from PIL import Image

from support.tiny_lvlms import smolvlm
from unghost import ChatExplainer
from unghost.chat.methods import METHODS
from unghost.chat.sight import Method, Verdict


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    smolvlm(folder := tmp_path_factory.mktemp("chat"))
    return folder


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(skimage.data.astronaut()[:40, :60]).save(tmp_path / "photo.png")
    return "photo.png"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--max-tokens", 3], {"max_tokens": 3}),
        (
            ["Who?", "--answer", "A dog and a cat.", "--phrase", "cat", "--split", "--method=lens"],
            {"question": "Who?", "answer": "A dog and a cat.", "phrases": "cat"}
            | {"split": True, "method": "lens"},
        ),
    ],
)
def test_it_gives_what_the_library_does(run_cli, folder, photo, flags, options):
    ran = run_cli("chat", photo, *flags, "--model", folder, "--json")
    assert ran.status == 0, ran.err
    printed = json.loads(ran.out)
    assert printed == json.loads(Path("unghost-chats/photo.json").read_text("utf-8"))
    assert all(Path(path).stat().st_size for path in printed.pop("files").values())
    expected = ChatExplainer.from_pretrained(folder).explain(photo, **options)
    assert printed == expected.to_dict() | {"image": photo}


def test_the_answer_is_marked_and_cannot_drive_the_terminal(run_cli, folder, photo, monkeypatch):
    scripted = Method(lambda sight, statements: [Verdict(0.9), Verdict(0.1)])
    monkeypatch.setitem(METHODS, "ask", scripted)
    flags = ["--answer", "A dog\x1b[2J\nand a red cat.", "--phrase", "dog", "--phrase", "red cat"]
    ran = run_cli("chat", photo, *flags, "--method", "ask", "--model", folder, "--out", "to")
    assert ran.out.splitlines() == [
        "A dog[1] [2J",
        "and a [[red cat]][2?].",
        "",
        "phrase  claim    grounding  verdict",
        "1       dog      0.90       grounded",
        "2?      red cat  0.10       doubtful",
        "Doubtful phrases: 1 of 2.",
        "The method “ask” says whether, not where: it has no maps.",
        "Wrote to/photo.png, to/photo.html, to/photo.json",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "missing.png"),
        (["photo.png", "photo.png"], "is a file: give one image"),
        (["photo.png", " "], "The question is empty"),
        (["photo.png", "What", "is", "it"], "unexpected extra argument"),
        (["photo.png", "--answer", ""], "The answer is empty"),
        (["photo.png", "--answer", "A dog.", "--phrase", "cat"], "does not say 'cat'"),
        (["photo.png", "--method", "lense"], "Did you mean 'lens'?"),
        (["photo.png", "--max-tokens", "0"], "--max-tokens"),
        (["photo.png", "--out", "photo.png"], "photo.png"),
        (["photo.png", "--dtype", "int3"], "int3"),
    ],
)
def test_mistakes_come_before_the_model(run_cli, photo, tmp_path, arguments, message):
    ran = run_cli("chat", *arguments, "--model", "./no-such-model")
    (line,) = ran.err.splitlines()
    assert (ran.status, ran.out) == (2, "")
    assert line.startswith("error: ")
    assert message in line
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [photo]
