import pytest

from unghost._utils.errors import UnghostError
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
        ("", "\ufeff# pets\r\n cat \r\n\r\n@\r\nhot\xa0 dog\r\ncat\r\n"),
        (".txt", "Sure!\n```text\ncat\n@\nhot dog\n```\nEnjoy."),
        (".txt", "n02121620\tcat\nn01440764\t@\nn07697537\thot dog\n"),
        (".txt", 'Here you are:\n```json\n["cat", "@", "hot dog"]\n```'),
        (".csv", 'cat\n"@"\nhot dog\n'),
        (".csv", 'cat,"@",hot dog\n'),
        (".csv", "# pets\nLABEL\ncat\n@\nhot dog\n"),
        (".csv", "Prompts\n\nprompt\ncat\n@\nhot dog\n"),
        (".csv", "Word\ncat\n@\nhot dog\n"),
        (".csv", 'My list\n\nprompt\ncat\n"@"\nhot dog\n'),
        (".CSV", 'id,name\n1,cat\n2,"@"\n,\n3,"hot\ndog"\n'),
        (".csv", '#,Class Name\n# a "note\n1, cat\n2, "@" \n3, hot dog\n'),
        (".csv", "My list;;\n;;\nid;word;weight\n1;cat;0,5\n2;@;1,5\n3;hot dog;2\n;;\n"),
        (".csv", 'id,word,n\n1,cat,1\n2,"@",2\n3,hot dog,3\nTotal,,6\n'),
        (".csv", "sep=;\n1;cat\n2;@\n3;hot dog\n"),
        (".csv", ',word\n0,cat\n1,"@"\n2,hot dog\n'),
        (".csv", ',,\n,cat,\n,"@",\n,hot dog,\n'),
        (".csv", 'label,name,category\n0,cat,animal\n1,"@",animal\n2,hot dog,food\n'),
        (".csv", 'id,word\n1,cat\nid,word\n2,"@"\n3,hot dog\n'),
        (".csv", 'Sure:\n```csv\nword\ncat\n"@"\nhot dog\n```\n'),
        (".tsv", "0\tcat\n1\t@\n2\thot dog\n"),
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
        ["1 person", "2 people", "3 people"],
        ["737-800", "320", "1984"],
        ['sign that says: ["stop"]', "cat"],
        ['["stop"] sign', "cat"],
        ["red car, blue car, green car"],
        ["label", "cat"],
        ["text, printed", "cat"],
        ["- cat", "- dog"],
        ["1. FC Köln", "2. Bundesliga"],
        ["0 cats", "1 dog"],
        ["jersey # 7", "cat"],
        ["#metoo", "cat"],
        ['"cat",', '"dog"'],
    ],
)
def test_a_line_is_an_entry_as_it_stands(read, words):
    assert read(".txt", "\n".join(words)) == words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("cat,dog,747,911", ["cat", "dog", "747", "911"]),
        ("label,maker\n737-800,Boeing\n320,Airbus", ["737-800", "320"]),
        ("word\n747\nname, tag\ncat", ["747", "name, tag", "cat"]),
        ("word\nterm\nlabel", ["term", "label"]),
        ("cat\n747\ndog", ["cat", "747", "dog"]),
        ("word,maker\n747,Boeing\n320,Airbus", ["747", "320"]),
        ("word\ncat\n\nterm\ndog", ["cat", "term", "dog"]),
        ('word,n\n"sign\n# 7",1', ["sign # 7"]),
    ],
)
def test_no_cell_is_dropped_and_no_column_changed(read, text, words):
    assert read(".csv", text) == words


@pytest.mark.parametrize(
    "top",
    [
        "bottle\nlabel",
        "Person\nObject",
        "object",
        "Pets\nMay 2024\nclass",
        "Pets\nWord",
        "Prompts\nprompt",
        "bottle\n\nlabel",
        "a\nb\nc\nd\n\nword",
    ],
)
def test_a_header_that_may_be_an_entry_is_not_guessed(read, top):
    with pytest.raises(UnghostError, match="is a header or an entry"):
        read(".csv", f"{top}\ncat\ndog")


def test_a_repeated_key_loses_no_words(read):
    assert read(".json", '{"words": ["cat"], "words": ["dog", "cat"]}') == ["cat", "dog"]


@pytest.mark.parametrize("table", ["word\ncat\nTotal", "1,cat\n2,Total", "word,n\ncat,1\ntotal,2"])
def test_total_is_also_a_word(read, table):
    assert [word.lower() for word in read(".csv", table)] == ["cat", "total"]


def test_an_entry_that_is_also_a_column_name(read):
    assert read(".csv", "1,cat\n2,label\n3,dog") == ["cat", "label", "dog"]


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        (".txt", "", "no words"),
        (".txt", "# cat\n\n", "no words"),
        (".csv", "word\n", "no words"),
        (".csv", "cat,dog,label", "cannot tell which cells"),
        (".csv", "id,word\n1,\n2,", "no words below the header"),
        (".json", "[]", "no words"),
        (".txt", "cat\nd\0og\nsofa\nhorse", "control character.*line 2"),
        (".json", 'Here:\n```json\n["a"\n "b"]\n```', "line 4"),
        (".csv", "cat,animal\nsofa,furniture", "line 1: cannot tell which cells"),
        (".csv", "cat\n@\ndog", "line 2: cannot tell which cells"),
        (".csv", ",cat\n2,dog\n3,sofa", "line 2: cannot tell which cells"),
        (".csv", "cat,animal\nlabel,thing\ndog,animal", "cannot tell which cells"),
        (".json", '{"0": "cat", "0": "dog"}', "key '0' occurs twice"),
        (".txt", "Distractors:\ncat", "header or an entry"),
        (".txt", "id,word\n1,cat", "header or an entry"),
        (".txt", "hot\tdog", "cannot tell which cells"),
        (".txt", "cat\nhot\tdog\nfox", "line 2: cannot tell which cells"),
        (".tsv", "red car, blue car", "cannot tell which cells"),
        (".csv", "salt; pepper,cat,dog", "more than one kind of delimiter"),
        (".csv", "text, printed\ncat", "cannot tell which cells"),
        (".csv", "747,Boeing\n320,Airbus", "cannot tell which cells"),
        (".csv", "Nr;Tier\n1;cat\n2;dog", "cannot tell which cells"),
        (".csv", "name,maker\n747,Boeing\n320,Airbus", "'name' holds numbers"),
        (".csv", "word,count\ncat,1\nTotal,6", "line 3: 'Total' may be an entry"),
        (".csv", "word\ncat\n# of people", "line 3: '# of people' may be an entry"),
        (".csv", "word\ncat\nword\ndog", "line 3: 'word' may be an entry"),
        (".csv", "target,distractor\ncat,dog\nbus,car", "pairs 'distractor' with 'target'"),
        (".json", '[{"class": "cat", "distractor": "dog"}]', "pairs 'distractor' with 'class'"),
        (".txt", 'Here you are:\n[\n"cat"\n]', "both lines of text and JSON"),
        (".csv", "prompt,distractor\ncat,dog", "'prompt' and 'distractor'"),
        (".csv", "id,word\n1,cat\n2,@", "line 3: it has more cells"),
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
