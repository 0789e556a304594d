import pytest

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.data.words import read_words

pytestmark = pytest.mark.filterwarnings("error::unghost._utils.errors.UnghostWarning")

TENCH = "tench, Tinca tinca"


@pytest.fixture
def read(tmp_path):
    def read(suffix, text):
        path = tmp_path / f"list{suffix}"
        path.write_bytes(text.replace("@", TENCH).encode())
        return read_words(path)

    return read


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".txt", "cat\n@\nhot dog"),
        ("", "\ufeff# pets\r\n cat \t# a pet\r\n\r\n@\r\nhot\xa0 dog\r\ncat\r\n"),
        (".txt", "Distractors:\n- cat\n- @\n- hot dog\n"),
        (".txt", "1. cat\n2. @\n3. hot dog\n"),
        (".txt", "0 cat\n1 @\n2 hot dog\n"),
        (".txt", '"cat",\n"@",\n"hot dog"\n'),
        (".txt", "Sure!\n```text\ncat\n@\nhot dog\n```\nEnjoy."),
        (".txt", "n02121620\tcat\nn01440764\t@\nn07697537\thot dog\n"),
        (".txt", 'Here you are:\n```json\n["cat", "@", "hot dog"]\n```'),
        (".csv", 'cat\n"@"\nhot dog\n'),
        (".csv", 'cat,"@",hot dog\n'),
        (".csv", "Word\ncat\n@\nhot dog\n"),
        (".csv", 'My list\n\nprompt\ncat\n"@"\nhot dog\n'),
        (".CSV", 'id,name\n1,cat\n2,"@"\n,\n3,"hot\ndog"\n'),
        (".csv", '#,Class Name\n# a "note\n1, cat\n2, "@" \n3, hot dog\n'),
        (".csv", "My list;;\n;;\nid;word;weight\n1;cat;0,5\n2;@;1,5\n3;hot dog;2\n;;\n"),
        (".csv", 'word,count\ncat,1\n"@",2\nhot dog,3\nTotal,6\n'),
        (".csv", "sep=;\n1;cat\n2;@\n3;hot dog\n"),
        (".csv", "Nr;Tier\n1;cat\n2;@\n3;hot dog\n"),
        (".csv", ',,\n,cat,\n,"@",\n,hot dog,\n'),
        (".csv", 'label,name,category\n0,cat,animal\n1,"@",animal\n2,hot dog,food\n'),
        (".csv", 'id,word\n1,cat\nid,word\n2,"@"\n3,hot dog\n'),
        (".csv", 'Sure:\n```csv\nword\ncat\n"@"\nhot dog\n```\n'),
        (".tsv", "1E+00\tcat\n2E+00\t@\n3E+00\thot dog\n"),
        (".txt", "\x1b[31mcat\x1b[0m\n@\nhot dog\n"),
        (".tsv", "word\tnote\ncat\ta, b\n@\t\nhot dog\tc; d\n"),
        (".json", '["cat", "@", "", "hot dog", "cat"]'),
        (".json", '{"model": "x", "distractors": ["cat", "@", "hot dog"]}'),
        (".json", '{"0": "cat", "1": "@", "2": "hot dog"}'),
        (".json", '[{"id": 1, "name": "cat"}, {"name": "@"}, {"name": "hot dog"}]'),
        (".jsonl", '"cat"\n{"word": "@"}\n\n"hot dog"\n'),
    ],
)
def test_every_form_gives_the_same_list(read, suffix, text):
    assert read(suffix, text) == ["cat", TENCH, "hot dog"]


@pytest.mark.parametrize(
    "words",
    [
        ["3 dogs", "2 cats"],
        ["1 dog", "2 dogs", "3 dogs"],
        ["player #7", '12" pizza', "[MASK] dog", "Cat", "cat"],
        ["cat", "label", "dog"],
    ],
)
def test_entries_that_resemble_markup_are_kept(read, words):
    assert read(".txt", "\n".join(words)) == words


def test_a_first_row_without_an_id_is_not_dropped_silently(read):
    with pytest.warns(UnghostWarning, match="above line 2"):
        assert read(".csv", ",cat\n2,dog\n3,sofa") == ["dog", "sofa"]


@pytest.mark.parametrize("table", ["word\ncat\nTotal", "1,cat\n2,Total", "word,n\ncat,1\ntotal,2"])
def test_total_is_also_a_word(read, table):
    assert [word.lower() for word in read(".csv", table)] == ["cat", "total"]


def test_an_entry_that_is_also_a_column_name(read):
    assert read(".csv", "1,cat\n2,label\n3,dog") == ["cat", "label", "dog"]


@pytest.mark.parametrize(
    ("suffix", "text", "words", "message"),
    [
        (".txt", "cat, dog, sofa", ["cat, dog, sofa"], "one entry"),
        (".txt", "label\ncat", ["label", "cat"], "header"),
        (".csv", "cat\nlabel\ndog", ["cat", "label", "dog"], "line 2"),
        (".csv", "target,distractor\ncat,dog\nbus,car", ["dog", "car"], "'target' is ignored"),
        (".csv", "Animals\ncat\ndog", ["Animals", "cat", "dog"], "line 1"),
    ],
)
def test_a_doubtful_line_is_kept_with_a_warning(read, suffix, text, words, message):
    with pytest.warns(UnghostWarning, match=message):
        assert read(suffix, text) == words


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".txt", "", "no words"),
        (".txt", "# cat\n\n", "no words"),
        (".csv", "id,word\n", "no words"),
        (".csv", "id,word\n1,\n2,", "no words below the header"),
        (".json", "[]", "no words"),
        (".txt", "cat\nd\0og\nsofa\nhorse", "control character.*line 2"),
        (".json", 'Here:\n```json\n["a"\n "b"]\n```', "line 4"),
        (".csv", "cat,animal\nsofa,furniture", "line 1: cannot tell which column"),
        (".csv", "cat\n@\ndog", "line 2: cannot tell which column"),
        (".csv", "prompt,distractor\ncat,dog", "'prompt' and 'distractor'"),
        (".csv", "id,word\n1,cat\n2,@", "line 3 has more cells"),
        (".csv", 'word\n"cat\ndog', "line 2: not valid CSV"),
        (".csv", 'id,word\n1,"cat\n2,dog', "line 2: not valid CSV"),
        (".json", '["cat", 3]', "item 2 is 3"),
        (".json", '{"cat": ["dog"], "sofa": ["bed"]}', "exactly one list"),
        (".txt", "['cat', 'dog']", "line 1.*not valid JSON"),
    ],
)
def test_ambiguous_or_broken_files_name_the_cause(read, suffix, text, message):
    with pytest.raises(UnghostError, match=rf"list\{suffix}.*{message}"):
        read(suffix, text)
