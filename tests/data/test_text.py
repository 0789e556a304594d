import pytest

from unghost._utils.errors import UnghostError
from unghost.data import text as text_module
from unghost.data.text import parse_json, read_text

TEXT = "café\ncrème brûlée\n€5 note\n"


def read(tmp_path, data):
    (tmp_path / "list.txt").write_bytes(data)
    return read_text(tmp_path / "list.txt")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    assert read(tmp_path, TEXT.replace("\n", newline).encode(encoding)) == TEXT


def test_composes_accents_and_drops_invisible_marks(tmp_path):
    assert read(tmp_path, "cafe\u0301\u200b\n\ufeff猫\x1a".encode()) == "café\n猫"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (bytes(100), "binary"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"{\\rtf1 cat}", "plain text"),
        ("кошка".encode("cp1251"), "save it as UTF-8"),
        ("żółw".encode("cp1250"), "save it as UTF-8"),
        ("café".encode("cp1252"), "save it as UTF-8"),
        ("café".encode("mac-roman"), "save it as UTF-8"),
        ("猫\n犬".encode("shift-jis"), "save it as UTF-8"),
        ("貓\n狗".encode("big5"), "save it as UTF-8"),
        ("café\n".encode() + "crème\n".encode("cp1252"), "mixed"),
        ("\u4e00\n".encode("utf-16-le"), "saved as UTF-8"),
        ("cat".encode("utf-16")[:-1], "encoding"),
    ],
)
def test_refusals_name_the_file(tmp_path, data, message):
    with pytest.raises(UnghostError, match=rf"list\.txt.*{message}"):
        read(tmp_path, data)


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "MAX_TEXT_BYTES", 3)
    assert read(tmp_path, b"cat") == "cat"
    with pytest.raises(UnghostError, match="limit"):
        read(tmp_path, b"cats")


@pytest.mark.parametrize(
    "wrapper",
    [
        "%s",
        "\ufeff%s",
        "```json\n%s\n```",
        "Here are [2] words:\n\n```\n%s\n```\nEnjoy {them}!",
    ],
)
def test_json_in_a_code_fence(wrapper):
    assert parse_json(wrapper % '{"a": [\n["b```", "]"]]}', "reply") == {"a": [["b```", "]"]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Here:\n```json\n["a"\n "b"]\n```', "reply, line 4"),
        ('{"a": ["b"],\n "c": ["d"', "reply, line 2"),
        ('Here: {"a":\n["b"],\n', "reply, line 1"),
        ('["a"]\n["b"]', "line 2.*Extra data"),
        ('```json\n["a"]\n```\nor\n```json\n["b"]\n```', "line 6.*Extra data"),
        ("I cannot help with that.", "not valid JSON"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_broken_json_is_never_read_in_part(text, message):
    with pytest.raises(UnghostError, match=message):
        parse_json(text, "reply")


@pytest.mark.parametrize("wrapper", ["%s", "Here:\n```json\n%s\n```"])
def test_a_repeated_key_is_merged_or_refused(wrapper):
    text = '{"cat": {"a": ["dog"]}, "n": 1, "cat": {"a": ["fox"], "b": ["rug"]}, "n": 1}'
    assert parse_json(wrapper % text, "d") == {"cat": {"a": ["dog", "fox"], "b": ["rug"]}, "n": 1}
    for clash in ('{"size": [1, 2], "size": [3, 4]}', '{"size": ["a"], "size": {"b": ["c"]}}'):
        with pytest.raises(UnghostError, match="d: the key 'size' occurs twice"):
            parse_json(wrapper % clash, "d")
