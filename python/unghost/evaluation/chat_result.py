"""The outcome of a chat model's evaluation: its rows, the figures made of them, and its files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from unghost._utils.claims import Replace, claim_folder
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost._utils.text import markdown_table, markdown_text
from unghost.chat.explanation import GROUNDED
from unghost.data.accounts import FILES, JSON_FILE, Tabled, account
from unghost.evaluation import bootstrap
from unghost.evaluation.metrics import percent, weighted_auroc

FORMAT, FORMAT_VERSION = "unghost-chat-evaluation", 1
FORCED, OWN = PROTOCOLS = ("forced", "own")
CENTRE = "centre"
_TITLES = {
    "auroc": "AUROC",
    "auroc_near": "Near alone",
    "auroc_far": "Far alone",
    "present_grounded": "Present grounded",
    "absent_marked": "Absent marked",
    "pointing": "Pointing",
    "pixel_ap": "Pixel AP",
}
Record = dict[str, Any]


def claim(folder: Location, replace: Replace = "nothing") -> AbstractContextManager[Path]:
    return claim_folder(folder, FILES, replace)


class ChatEvaluation(Tabled):
    """Metrics, in percent, for each protocol and method. Make one with `evaluate_chat`."""

    def __init__(self, settings: Record, photos: Iterable[Record]) -> None:
        # By name, so that the intervals do not depend on the order of the work.
        ordered = sorted(photos, key=lambda photo: photo["image"])
        times = np.stack(list(bootstrap.weights(len(ordered), settings["seed"])))
        self._content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            **settings,
            "results": [
                _results(ordered, protocol, settings["methods"], times)
                for protocol in settings["protocols"]
            ],
            "photos": ordered,
        }

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "ChatEvaluation":
        """Open what `save` or `unghost evaluate --chat` wrote. It needs no model."""
        storage = Storage(folder)
        if not storage.exists(JSON_FILE):
            raise UnghostError(f"{storage} has no {JSON_FILE}: name a finished evaluation.")
        content = storage.read_record(JSON_FILE, FORMAT, FORMAT_VERSION, "a chat evaluation")
        try:
            return cls(content, content["photos"])
        except (KeyError, TypeError, ValueError) as error:
            raise UnghostError(
                f"{storage}/{JSON_FILE} is incomplete ({error}): evaluate again."
            ) from error

    def subset(self, photos: Iterable[str]) -> "ChatEvaluation":
        """The figures that these photos alone give. They are named by their ids."""
        known = {photo["image"]: photo for photo in self._content["photos"]}
        kept = [known[name] for name in among(photos, list(known))]
        images = {"in_dataset": self._content["images"]["in_dataset"], "used": len(kept)}
        return ChatEvaluation(self._content | {"images": images, "labels": {}, "skipped": []}, kept)

    @property
    def captions(self) -> dict[str, str]:
        """What the model said of each photo, by its id. Empty without the "own" protocol."""
        photos = self._content["photos"]
        return {p["image"]: p["caption"] for p in photos if p["caption"] is not None}

    def metric(self, name: str, *, method: str | None = None, protocol: str | None = None) -> float:
        """One figure. What is left out is the first method, and the first protocol."""
        method = self._content["methods"][0] if method is None else method
        protocol = self._content["protocols"][0] if protocol is None else protocol
        for result in self._content["results"]:
            if result["protocol"] == protocol and name in result["metrics"].get(method, ()):
                return float(result["metrics"][method][name]["value"])
        raise UnghostError(
            f"This evaluation has no {name!r} for {method!r} under {protocol!r}: see its table()."
        )

    def rows(self) -> Iterator[Record]:
        """A row per photo, protocol and class, with each method's grounding, hit and pixel AP."""
        for photo in self._content["photos"]:
            for row in photo["rows"]:
                flat = {name: v for name, v in row.items() if name not in ("methods", CENTRE)}
                for method, scores in _by_method(row).items():
                    names = ("grounding", "hit", "pixel_ap")[method == CENTRE :]
                    flat |= {f"{method}_{name}": scores.get(name) for name in names}
                yield {"image": photo["image"], **flat}

    def to_dict(self) -> Record:
        """The settings, the metrics under "results", and the captions and rows under "photos"."""
        return deepcopy(self._content)

    def table(self) -> str:
        """Markdown: a table for each protocol, with 95% intervals."""
        content = self._content
        lines = [f"# {markdown_text(content['model'])} on {markdown_text(content['dataset'])}", ""]
        lines += ["Figures are percentages, with 95% intervals.", *account(content)]
        for result in content["results"]:
            lines += ["", *_block(result, content["methods"][0])]
        return "\n".join(lines) + "\n"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write evaluation.json, table.md and rows.csv, to a folder or a URL.

        An earlier evaluation there is replaced, unless one of its files was changed.
        """
        with claim(folder, "ours") as path:
            self._write_tables(path)


def among(photos: Iterable[str], known: Sequence[str]) -> list[str]:
    """In order, and without repeats."""
    listed, ids = [photos] if isinstance(photos, str) else list(dict.fromkeys(photos)), set(known)
    if not listed:
        raise UnghostError(f"photos is empty: name some, such as {known[0]!r}.")
    for photo in listed:
        if photo not in ids:
            raise UnghostError(f"There is no photo {photo!r}: give ids, such as {known[0]!r}.")
    return listed


def _by_method(row: Record) -> dict[str, Record]:
    return {**row["methods"], CENTRE: row[CENTRE] or {}}


def _results(photos: list[Record], protocol: str, methods: list[str], times: np.ndarray) -> Record:
    """`times` is [photos, 1 + resamples]. Methods share them, so their differences are paired."""
    owned = [(i, r) for i, p in enumerate(photos) for r in p["rows"] if r["protocol"] == protocol]
    rows, weights = [row for _, row in owned], times[[i for i, _ in owned]]
    samples = {method: _samples(rows, method, weights) for method in (*methods, CENTRE)}
    first = samples[methods[0]]
    return {
        "protocol": protocol,
        "photos": len(photos),
        "present": sum(row["present"] for row in rows),
        "absent": sum(not row["present"] for row in rows),
        "near": sum(bool(row["near"]) for row in rows),
        "metrics": {method: bootstrap.intervals(own) for method, own in samples.items()},
        "change": {
            method: bootstrap.intervals({name: v - first[name] for name, v in own.items()})
            for method, own in samples.items()
            if own is not first
        },
    }


def _samples(rows: list[Record], method: str, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric's [1 + resamples]. It is NaN where there is nothing to count."""
    scores, hits, precisions = (
        np.array([_by_method(row)[method].get(name, np.nan) for row in rows], float)
        for name in ("grounding", "hit", "pixel_ap")
    )
    judged, present = ~np.isnan(scores), np.array([row["present"] for row in rows], bool)
    near, far = (np.array([row["near"] is side for row in rows], bool) for side in (True, False))

    def mean(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
        return percent(values[counted].astype(float) @ weights[counted], weights[counted].sum(0))

    def auroc(absent: np.ndarray) -> np.ndarray:
        real, invented = present & judged, absent & judged
        return weighted_auroc(scores[real], scores[invented], weights[real].T, weights[invented].T)

    return {
        "auroc": auroc(~present),
        "auroc_near": auroc(near),
        "auroc_far": auroc(far),
        "present_grounded": mean(scores >= GROUNDED, present & judged),
        "absent_marked": mean(scores < GROUNDED, ~present & judged),
        "pointing": mean(hits, ~np.isnan(hits)),
        "pixel_ap": mean(precisions, ~np.isnan(precisions)),
    }


def _block(result: Record, first: str) -> list[str]:
    titles = dict(_TITLES)
    if result["protocol"] == FORCED:
        heading = "## Forced names: {present} present and {absent} absent"
        heading += ", {near} of them near," if result["near"] else ""
        lacking = "absent name" if result["present"] else "present name"
    else:
        heading = "## Own captions: {present} real and {absent} invented mentions"
        lacking = "invented mention" if result["present"] else "real mention"
        titles |= {"present_grounded": "Real grounded", "absent_marked": "Invented marked"}
    lines = [f"{heading} on {{photos}} photos".format(**result)]
    if not (result["present"] and result["absent"]):
        lines += ["", f"There is no {lacking}, and so no AUROC."]
    figures = {method: own for method, own in result["metrics"].items() if own}
    columns = {
        title: [_cell(own.get(name), "") for own in figures.values()]
        for name, title in titles.items()
    }
    change = [_cell(result["change"].get(method, {}).get("auroc"), "+") for method in figures]
    columns = {"AUROC": [], f"Less {first}'s": change} | columns
    shown = {"Method": list(figures)} | {title: c for title, c in columns.items() if any(c)}
    table = markdown_table(list(shown), list(zip(*shown.values(), strict=True)))
    return [*lines, "", *table] if figures else lines


def _cell(figure: Record | None, sign: str) -> str:
    if figure is None:
        return ""
    return "{} [{}, {}]".format(*(f"{figure[part]:{sign}.1f}" for part in ("value", "low", "high")))
