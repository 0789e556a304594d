"""CGDL beside CoX-LMM and the no-image controls, and the cost of 1,000 concepts.

    python bench/concepts.py ../shared/data concept-bench

Everything slow is kept in the second folder, so the same command resumes. Times are CPU seconds.
"""

import argparse
import csv
import io
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from PIL import Image

from timing import machine
from unghost import concepts
from unghost._utils.storage import write_atomically
from unghost.concepts import prompts
from unghost.data.images import digest, load_image
from unghost.data.lexicon import lexicon
from unghost.data.sources import open_labelled
from unghost.models.lvlm import LVLM, ImagePrefix, load_lvlm
from unghost.models.lvlm.tiles import EncodedImage, Tile

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONCEPTS = [
    *("person", "dog", "cat", "bird", "fish", "bear", "elephant", "monkey", "lizard", "turtle"),
    *("snake", "insect", "car", "boat", "motorcycle", "bed", "chair", "dining table", "toilet"),
    *("bottle", "musical instrument", "tool", "building"),
]
MOST_TO_DISCOVER, MOST_TO_TEST = 8, 12  # photos of a concept
CROPS_PER_IMAGE, NAMED_PHOTOS = 2, 8
VARIANTS: list[dict[str, Any]] = [
    {},
    {"contrast": False},
    {"decomposer": "sae"},
    {"decomposer": "simple"},
    *({"pipeline": "cox-lmm", "decomposer": name} for name in ("semi-nmf", "sae", "simple")),
]
PAPER_CONCEPTS, PAPER_BAG, PAPER_PHOTOS = 1000, 1600, 300_000  # its Section 5.1


def coco(folder: Path) -> list[tuple[Path, str | None]]:
    """By file name, with each photo's main subject."""
    dataset = open_labelled(folder / "instances.json", least_share=0.1)
    return [(folder / "images" / id, dataset.load(id)[1]) for id in sorted(dataset.ids)]


def kinds(folder: Path, concept: str) -> Iterator[Path]:
    """The ImageNet photos whose class is a kind of the concept."""
    words = lexicon()
    meant = set(words.senses(concept)[0])
    for row in csv.DictReader((folder / "pairs.csv").read_text().splitlines()):
        if any(meant & words.broader(sense) for sense in words.senses(row["shown"])[0]):
            yield folder / "images" / row["image"]


def split(data: Path) -> tuple[dict[Path, str], dict[Path, str]]:
    """The photos to discover in and those to test on: every other one, the first for the test."""
    more, dev = coco(data / "coco-more"), coco(data / "coco-dev")
    cars = sorted((data / "car-parts" / "images").iterdir())
    train: dict[Path, str] = {}
    test: dict[Path, str] = {}
    for concept in CONCEPTS:
        others = [*kinds(data / "lookalikes", concept), *(cars if concept == "car" else ())]
        for chosen, labelled, rest, most in (
            (test, more[::2], others[::2], MOST_TO_TEST),
            (train, more[1::2] + dev, others[1::2], MOST_TO_DISCOVER),
        ):
            own = [path for path, subject in labelled if subject == concept] + rest
            chosen |= dict.fromkeys(own[:most], concept)
    return train, test


def remembering(folder: Path) -> LVLM:
    """The model, with each picture's encoding kept on disk beside the CPU seconds that it took."""
    model = load_lvlm(MODEL, device="cpu")
    folder.mkdir(parents=True, exist_ok=True)

    def look(image: Image.Image) -> ImagePrefix:
        if not (path := folder / f"{digest(image)}.pt").exists():
            start = time.process_time()
            encoded = model.encode(image)
            seconds, buffer = time.process_time() - start, io.BytesIO()
            torch.save((replace(encoded, patches=torch.empty(0)), seconds), buffer)
            write_atomically(path, buffer.getvalue())
        return model.prefix(recalled(path)[0])

    model.look = lambda images: list(map(look, images))  # type: ignore[method-assign]
    return model


def recalled(path: Path) -> tuple[EncodedImage, float]:
    with torch.serialization.safe_globals([EncodedImage, Tile]):
        return torch.load(path)


class Ledger:
    """The CPU seconds of each kind of work, over this run and those that it resumes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def watch(self, owner: Any, name: str, count: Callable[..., int]) -> None:
        function = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            start, result = time.process_time(), function(*arguments)
            with self._path.open("a") as file:
                print(name, count(*arguments), time.process_time() - start, file=file)
            return result

        setattr(owner, name, timed)

    def each(self, name: str) -> float:
        rows = [row for row in map(str.split, self._path.read_text().splitlines()) if name in row]
        return sum(float(row[2]) for row in rows) / sum(int(row[1]) for row in rows)


def print_cost(ledger: Ledger, encodings: Path) -> None:
    look = mean(recalled(path)[1] for path in encodings.glob("*.pt")) + ledger.each("prefix")
    crop, photo = look + ledger.each("subjects"), look + ledger.each("list_names")
    question, questions = ledger.each("judge"), PAPER_CONCEPTS * PAPER_BAG
    print(f"{machine()}\nA crop {crop:.2f} s, a question {question:.3f} s, naming {photo:.2f} s")
    for what, seconds in {
        f"{questions:,} questions": questions * question,
        f"{PAPER_BAG:,} crops, which every bag shares": PAPER_BAG * crop,
        f"{questions:,} crops, of which no two bags share one": questions * crop,
        f"Naming {PAPER_PHOTOS:,} photos": PAPER_PHOTOS * photo,
    }.items():
        print(f"{what}: {seconds / 3600:,.1f} core-hours")


def main(data: Path, folder: Path) -> None:
    train, test = split(data)
    model, ledger = remembering(folder / "encodings"), Ledger(folder / "seconds.txt")
    ledger.watch(model, "prefix", lambda _: 1)
    for name in ("judge", "subjects", "list_names"):
        ledger.watch(prompts, name, lambda _, rows, *__: len(rows))
    shared: dict[str, Any] = {"concepts": CONCEPTS, "crops_per_image": CROPS_PER_IMAGE}
    found = [
        concepts.discover(list(train), model, work=folder, **shared, **each) for each in VARIANTS
    ]
    found[0].save(folder / "found", overwrite=True)
    prompts.list_names(model, model.look([load_image(p) for p in list(train)[:NAMED_PHOTOS]]))

    rows = [f"{path.relative_to(data).as_posix()},{label}" for path, label in test.items()]
    (manifest := folder / "test.csv").write_text("\n".join(["image,label", *rows]))
    result = concepts.evaluate(found, manifest, images=data)
    result.save(folder / "evaluation")
    print(f"{len(CONCEPTS)} concepts, found in {len(train)} photos\n\n{result.table()}")
    print_cost(ledger, folder / "encodings")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Holds coco-more, coco-dev, lookalikes, car-parts.")
    parser.add_argument("folder", type=Path, help="For the work and the results.")
    main(**vars(parser.parse_args()))
