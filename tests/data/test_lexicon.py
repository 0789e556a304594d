"""The shipped table of kinds and parts."""

from graphlib import TopologicalSorter
from importlib.resources import files
from itertools import product

import pytest

from unghost.data.lexicon import lexicon

TABLE = files("unghost.data").joinpath("lexicon.tsv").read_text(encoding="utf-8")


def meant(name):
    return lexicon().senses(name)[0]


def is_kind(name, broader):
    return any(b in lexicon().broader(a) for a, b in product(meant(name), meant(broader)))


def test_the_table_carries_wordnets_licence():
    header = " ".join(line[2:] for line in TABLE.splitlines() if line.startswith("#"))
    assert "WordNet 3.0 Copyright 2006 by Princeton University" in header
    assert "Permission to use, copy, modify and distribute this software" in header
    assert 'PROVIDED "AS IS"' in header
    assert header.endswith("LICENSEE agrees to preserve same.")


def test_every_link_is_to_a_sense_and_nothing_is_a_kind_of_itself():
    rows = [line.split("\t") for line in TABLE.splitlines() if not line.startswith("#")]
    assert {len(row) for row in rows} == {5}
    assert {int(i) for row in rows for i in f"{row[2]} {row[3]}".split()} <= set(range(len(rows)))
    parents = {sense: lexicon().parents(sense) for sense in range(len(rows))}
    assert len(list(TopologicalSorter(parents).static_order())) == len(rows) > 30_000


@pytest.mark.parametrize(
    ("name", "broader"),
    [("man", "person"), ("beagle", "dog"), ("dog", "animal"), ("bus", "vehicle"), ("owl", "bird")],
)
def test_kinds(name, broader):
    assert is_kind(name, broader)
    assert not is_kind(broader, name)


@pytest.mark.parametrize(
    ("name", "other"), [("poster", "horse"), ("hot dog", "dog"), ("person", "animal")]
)
def test_a_rare_sense_makes_no_kind(name, other):
    assert meant(name)
    assert not is_kind(name, other)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("Wine-Glass", "wineglass"),
        ("dogs", "dog"),
        ("puppies", "puppy"),
        ("knives", "knife"),
        ("wolves", "wolf"),
        ("women", "woman"),
        ("geese", "goose"),
    ],
)
def test_spellings_and_plurals(form, name):
    assert meant(form) == meant(name) != []
