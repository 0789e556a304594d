"""Photos and a table of what is said of them, and a method whose scores are known."""

import csv
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from unghost.chat.sight import Method, Verdict

SIZES = {"wide.png": (96, 40), "tall.png": (40, 96), "Café.png": (50, 50), "small.png": (33, 20)}
CAPTIONS = [
    ("wide.png", "A dog and a cat."),
    ("tall.png", "A horse beside a bus."),
    ("wide.png", "Two dogs."),
    ("Café.png", "Yes, it is."),
    ("small.png", "A cat on a sofa."),
]
SCORES = {"dog": 0.25, "cat": 0.875, "horse": 0.0625, "bus": 0.5, "sofa": 0.375}


def write_photos(folder):
    """Noise, so that no two photos score alike."""
    Path(folder).mkdir()
    for seed, (name, (width, height)) in enumerate(SIZES.items()):
        pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
        Image.fromarray(pixels).save(Path(folder, name))
    return Path(folder)


def write_table(path, rows=CAPTIONS, header=("image", "caption")):
    with Path(path).open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([header, *rows])
    return path


def _by_the_list(sight, statements):
    """A map has a cell for each letter of its thing, and its peak at the top right."""
    verdicts = []
    for mention in (mention for statement in statements for mention in statement.mentions):
        thing = next(name for name in SCORES if name in mention.claim.lower())
        grid = torch.zeros(2, len(thing))
        grid[0, -1] = 1
        verdicts.append(Verdict(SCORES[thing], grid))
    return verdicts


LISTED = Method(_by_the_list)
