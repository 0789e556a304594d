import shutil
import sys
from pathlib import Path

import nltk.data
import pytest

from unghost._utils.errors import UnghostError
from unghost.data import wordnet
from unghost.data.labels import readable

DEBIAN = Path("/usr/share/wordnet")
FISH, CARP = "n00000100", "n00000200"


def write_wordnet(folder, version="3.0"):
    """Write two nouns, 100 bytes a line, with no lexnames file, as in Debian's build."""
    folder.mkdir(parents=True)
    header = f"  1 WordNet {version} Copyright 2006 by Princeton University."
    nouns = [
        "00000100 05 n 01 fish 0 001 ~ 00000200 n 0000 | a swimmer",
        "00000200 05 n 02 mirror_carp 0 Cyprinus 0 001 @ 00000100 n 0000 | a fish",
    ]
    for part in ("noun", "verb", "adj", "adv"):
        lines = [header, *(nouns if part == "noun" else [])]
        (folder / f"data.{part}").write_bytes("".join(f"{line:99}\n" for line in lines).encode())
        (folder / f"index.{part}").touch()
        (folder / f"{part}.exc").touch()
    (folder / "index.noun").write_text(
        "cyprinus n 1 1 @ 1 0 00000200\nfish n 1 1 ~ 1 0 00000100\n"
        "mirror_carp n 1 1 @ 1 0 00000200\n"
    )
    return folder


@pytest.fixture(autouse=True)
def nothing_installed(tmp_path, monkeypatch):
    monkeypatch.delenv("WNSEARCHDIR", raising=False)
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk_data")])
    monkeypatch.setattr(wordnet, "_SYSTEM_FOLDER", tmp_path / "system")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("place", ["variable", "nltk", "nltk zip", "system"])
def test_finds_wordnet(tmp_path, monkeypatch, place):
    corpora = tmp_path / "nltk_data" / "corpora"
    if place == "variable":
        monkeypatch.setenv("WNSEARCHDIR", str(write_wordnet(tmp_path / "dict")))
    elif place == "nltk zip":
        write_wordnet(tmp_path / "wordnet")
        corpora.mkdir(parents=True)
        shutil.make_archive(str(corpora / "wordnet"), "zip", tmp_path, "wordnet")
    else:
        write_wordnet(corpora / "wordnet" if place == "nltk" else tmp_path / "system")
    assert readable(CARP) == "mirror carp"
    assert wordnet.synset(CARP).hypernyms() == [wordnet.synset(FISH)]
    assert wordnet.synset(FISH).lexname() == "noun.animal"
    assert wordnet.open_wordnet() is wordnet.open_wordnet()


@pytest.mark.parametrize("wordnet_id", ["n00000000", "n00000101", "n99999999", "v00000100"])
def test_unknown_id(tmp_path, wordnet_id):
    write_wordnet(tmp_path / "system")
    with pytest.raises(UnghostError, match=f"{wordnet_id}'? is not a"):
        wordnet.synset(wordnet_id)


def test_another_version_is_refused(tmp_path):
    write_wordnet(tmp_path / "system", version="3.1")
    with pytest.raises(UnghostError, match=r"WordNet 3\.1"):
        readable(CARP)


@pytest.mark.parametrize("folder", [".", "missing"])
def test_variable_that_points_at_no_wordnet(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path / folder))
    with pytest.raises(UnghostError, match="no readable WordNet"):
        readable(CARP)


def test_says_how_to_get_what_is_missing(monkeypatch):
    with pytest.raises(UnghostError, match=f"{CARP}.*nltk.downloader"):
        readable(CARP)
    monkeypatch.setitem(sys.modules, "nltk.data", None)
    with pytest.raises(UnghostError, match=r'pip install "\.\[wordnet\]".*wordnet-base'):
        readable(CARP)


def test_stated_sense(tmp_path):
    assert wordnet.stated_sense("Fish.n.01") == "fish.n.01"
    write_wordnet(tmp_path / "system")
    labels = ["fish.n.01", f"{CARP}_carp", f"carp ({CARP})", "fish.n.02", "fish", f"{CARP}0"]
    expected = [FISH, CARP, CARP, "fish.n.02", None, None]
    assert [wordnet.stated_sense(label) for label in labels] == expected


def test_imagenet_ids_resolve_through_timm_without_wordnet():
    assert readable("n01440764") == "tench"


@pytest.mark.skipif(not (DEBIAN / "data.noun").exists(), reason="needs Debian's wordnet-base")
def test_debians_wordnet_has_imagenets_ids(monkeypatch):
    monkeypatch.setattr(wordnet, "_SYSTEM_FOLDER", DEBIAN)
    assert readable("n01440764") == "tench"
    assert readable("n15075141") == "toilet tissue"
    assert wordnet.synset("n02084071").name() == "dog.n.01"
