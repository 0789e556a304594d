"""The headline figures of docs/results.md, on trained weights and the photos that it describes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import SHARED_DATA
from unghost.evaluation import ghost_sources

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.weights,
    pytest.mark.skipif(
        not (SHARED_DATA / "lookalikes").is_dir(), reason="needs the labelled photos"
    ),
]
# Each leaves room for one photo to go the other way on another CPU.
AT_LEAST = {
    "The class shown is found": 92.5,
    "The class shown is found, the other named": 95,
    "People found": 86,
    "Other objects found": 87.5,
    "Pointing": 83,
    "IoU over classes, coco-more": 30.5,
    "IoU over classes, person-parts": 36,
    "IoU over classes, car-parts": 26.5,
}
AT_MOST = {
    "Its look-alike is lit": 18,
    "Its look-alike is lit, the other named": 9.5,
    "Absent classes lit": 2.5,
    "Those of a present supercategory lit": 10,
}


def test_no_headline_figure_has_dropped():
    command = [sys.executable, ROOT / "bench" / "ghosts.py", SHARED_DATA, "--json"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    figures = {name: each["default"][0] for name, each in json.loads(printed).items()}
    assert figures.keys() == AT_LEAST.keys() | AT_MOST.keys()
    assert {name: figures[name] for name, least in AT_LEAST.items() if figures[name] < least} == {}
    assert {name: figures[name] for name, most in AT_MOST.items() if figures[name] > most} == {}


def test_a_sheep_on_dogs_is_dark_and_is_blamed_on_a_dog(siglip):
    photo = SHARED_DATA / "coco-more" / "images" / "000000524291.jpg"
    result = siglip.explain(photo, ["dog", "sheep"])
    assert result.seen.tolist() == [True, False]
    assert result.rivals == [None, "dog"]
    assert not result.masks[1].any()
    assert set(siglip.segment(photo, ["dog", "sheep"]).labels.unique().tolist()) == {-1, 0}
    assert ghost_sources(siglip, photo, "sheep").removed[0].word == "dog"
