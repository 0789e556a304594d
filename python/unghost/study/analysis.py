"""Accuracy, confidence and trust for each method, with and without OSP."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from unghost._utils.claims import claim_folder
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.plotting import png
from unghost._utils.storage import write_atomically, write_csv, write_json
from unghost._utils.text import markdown_table, markdown_text
from unghost.study.anova import interval, two_way
from unghost.study.answers import NONE, STATUSES, AnswerFile, read_answers
from unghost.study.assignment import ARMS, PROMPTS
from unghost.study.key import read_key

FORMAT, FORMAT_VERSION = "unghost-user-study-results", 1
FILES = tuple(f"user-study-results.{suffix}" for suffix in ("json", "md", "csv", "png"))
MEASURES = {"accuracy": (0, 1), "confidence": (1, 5), "trust": (1, 5)}
_TITLES = {"plain": "plain", "osp": "OSP", "difference": "OSP - plain"}
_Rows = Sequence[dict[str, Any]]


class UserStudyResults:
    """What `analyse` found. It prints as a table, and draws itself in a notebook."""

    def __init__(self, content: dict[str, Any], rows: _Rows) -> None:
        self._content, self._rows = content, rows

    def to_dict(self) -> dict[str, Any]:
        """The means under "results", the tests under "anova", and each file's status."""
        return deepcopy(self._content)

    def rows(self) -> Iterator[dict[str, Any]]:
        """One for each answer that counts."""
        return (dict(row) for row in self._rows)

    def table(self) -> str:
        """In Markdown, with every file that was left out."""
        return "\n".join(_lines(self._content)) + "\n"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write user-study-results.json, .md, .csv and .png, in place of any earlier ones."""
        with claim_folder(folder, FILES, "ours") as path:
            content, table, rows, figure = (path / name for name in FILES)
            write_json(content, self._content)
            write_atomically(table, self.table().encode(errors="backslashreplace"))
            write_csv(rows, self._rows)
            write_atomically(figure, self._repr_png_())

    def _repr_png_(self) -> bytes:
        return png(lambda: _figure(self._content))

    def _repr_markdown_(self) -> str:
        return self.table()

    def __str__(self) -> str:
        return self.table()


def analyse(answers: str | os.PathLike[str], key: str | os.PathLike[str]) -> UserStudyResults:
    """Analyse the files that a study's participants saved. It needs no model.

    Args:
        answers: Their folder. Each file that is left out is named, with the reason.
        key: The study's user-study-key.json, or the folder that holds it.
    """
    design = read_key(key)
    files = read_answers(answers, design)
    used = sorted((f for f in files if f.status == "used"), key=lambda f: f.participant or 0)
    counts = {status: sum(file.status == status for file in files) for status in STATUSES}
    if not used:
        first = f" ({_counted(counts)}). {files[0].name}: {files[0].reason}" if files else ""
        raise UnghostError(f"No file in {os.fspath(answers)} can be used{first.rstrip('.')}.")
    if faulty := [f for f in files if f.status not in ("used", "failed_check", "copy")]:
        message = f"Left out {len(faulty)} of {len(files)} files, such as {faulty[0].name}"
        warnings.warn(f"{message}: {faulty[0].reason}", UnghostWarning, stacklevel=2)
    rows, methods = [row for file in used for row in _rows(file, design)], design["methods"]
    by_participant, by_photo = (_means(rows, unit, methods) for unit in ("participant", "image"))
    views = Counter((row["image"], row["prompt"], row["method"], row["arm"]) for row in rows)
    maps = sum(each["method"] is not None for each in design["maps"])
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        **{name: design[name] for name in ("study", "model", "dataset", "methods", "round")},
        "counts": counts,
        "photos": {
            "in_study": maps // (PROMPTS * len(ARMS) * len(methods)),
            "in_every_condition": len(by_photo["accuracy"]),
        },
        "views": [min(views.values()) if len(views) == maps else 0, max(views.values())],
        "results": list(_results(by_participant, methods)),
        "anova": [
            {"measure": measure, "unit": unit, "effect": effect, **test}
            for unit, means in (("participant", by_participant), ("photo", by_photo))
            for measure in MEASURES
            if len(means[measure])
            for effect, test in two_way(means[measure]).items()
        ],
        "files": [
            {"file": f.name, "participant": f.participant, "status": f.status, "reason": f.reason}
            for f in files
        ],
    }
    return UserStudyResults(content, rows)


def _rows(file: AnswerFile, key: dict[str, Any]) -> Iterator[dict[str, Any]]:
    listed = key["lists"][(file.participant or 0) - 1]
    for trial, (answer, entry) in enumerate(zip(file.answers, listed, strict=True), 1):
        if answer["map"] == key["check"]:
            continue
        shown = key["maps"][answer["map"]]
        photo = key["photos"][shown["photo"]]
        yield {
            "participant": file.participant,
            "trial": trial,
            "image": photo["image"],
            "prompt": photo["prompts"][shown["prompt"]],
            "present": shown["prompt"] != NONE,
            "method": shown["method"],
            "arm": shown["arm"],
            "first_option": photo["prompts"][entry % 2],
            "choice": None if answer["choice"] == NONE else photo["prompts"][answer["choice"]],
            "accuracy": int(answer["choice"] == shown["prompt"]),
            **{name: answer[name] for name in ("confidence", "trust", "seconds")},
        }


def _means(rows: _Rows, unit: str, methods: list[str]) -> dict[str, np.ndarray]:
    """Each measure as [units, methods, arms], of the units that have every condition."""
    numbers = {name: n for n, name in enumerate(dict.fromkeys(row[unit] for row in rows))}
    totals = np.zeros((len(numbers), len(methods), len(ARMS), 1 + len(MEASURES)))
    for row in rows:
        cell = numbers[row[unit]], methods.index(row["method"]), ARMS.index(row["arm"])
        totals[cell] += [1, *(row[measure] for measure in MEASURES)]
    counts, *sums = np.moveaxis(totals[totals[..., 0].all((1, 2))], -1, 0)
    return {measure: total / counts for measure, total in zip(MEASURES, sums, strict=True)}


def _results(means: dict[str, np.ndarray], methods: list[str]) -> Iterator[dict[str, Any]]:
    groups = {method: [n] for n, method in enumerate(methods)}
    if len(methods) > 1:
        groups["all"] = list(range(len(methods)))
    for method, columns in groups.items():
        found: dict[str, dict[str, Any]] = {arm: {} for arm in _TITLES}
        for measure, (least, most) in MEASURES.items():
            plain, osp = means[measure][:, columns].mean(1).T
            found["plain"][measure] = interval(plain, least, most)
            found["osp"][measure] = interval(osp, least, most)
            found["difference"][measure] = interval(osp - plain, least - most, most - least)
        yield from ({"method": method, "arm": arm, **each} for arm, each in found.items())


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{n} {status.replace('_', ' ')}" for status, n in counts.items() if n)


def _lines(content: dict[str, Any]) -> Iterator[str]:
    rows = [
        [each["method"], _TITLES[each["arm"]], *(_cell(each, measure) for measure in MEASURES)]
        for each in content["results"]
    ]
    yield from markdown_table(["method", "maps", "accuracy (%)", "confidence", "trust"], rows)
    yield from ("", "Means with 95% intervals over participants. A guess is right 33% of the time.")
    by_participant, by_photo = (
        {(t["measure"], t["effect"]): t for t in content["anova"] if t["unit"] == unit}
        for unit in ("participant", "photo")
    )
    rows = [
        [name, _TITLES.get(effect, effect), *_test(test), *_test(by_photo.get((name, effect)))]
        for (name, effect), test in by_participant.items()
    ]
    yield ""
    yield from markdown_table(["measure", "effect", "by participant", "p", "by photo", "p"], rows)
    yield ""
    yield "Repeated-measures ANOVA, with Greenhouse-Geisser p-values."
    some, photos = (content["photos"][name] for name in ("in_every_condition", "in_study"))
    yield f"By photo, it takes the {some} of {photos} photos that were seen in every condition."
    yield "A claim about photos in general needs both tests."
    fewest, most = content["views"]
    yield (
        f"Views of each map: {most}."
        if fewest == most
        else f"Views of each map: {fewest} to {most}. Only whole rounds, of {content['round']} "
        "participants, are balanced."
    )
    yield f"Files: {_counted(content['counts'])}."
    if left_out := [file for file in content["files"] if file["status"] != "used"]:
        yield from ("", "Left out:", "")
        yield from (f"- {markdown_text(f['file'])}: {markdown_text(f['reason'])}" for f in left_out)


def _cell(result: dict[str, Any], measure: str) -> str:
    factor, digits = (100, 1) if measure == "accuracy" else (1, 2)
    style = f"{'+' if result['arm'] == 'difference' else ''}z.{digits}f"
    value, *ends = (format(factor * v, style) for v in result[measure].values() if v is not None)
    return f"{value} ({' to '.join(ends)})" if ends else value


def _test(test: dict[str, Any] | None) -> list[str]:
    if test is None or test["F"] is None:
        return ["n/a", "n/a"]
    return ["F({}, {}) = {F:.2f}".format(*test["df"], **test), f"{test['p']:.2g}"]


def _figure(content: dict[str, Any]) -> Figure:
    methods = list(dict.fromkeys(each["method"] for each in content["results"]))
    figure = Figure(figsize=(9, 1.5 + 0.4 * len(methods)), layout="constrained")
    panels = figure.subplots(1, len(MEASURES), sharey=True)
    for axes, (measure, (least, most)) in zip(panels, MEASURES.items(), strict=True):
        for arm, shift, colour, mark in zip(ARMS, (-0.15, 0.15), ("0.35", "C0"), "so", strict=True):
            found = [each[measure] for each in content["results"] if each["arm"] == arm]
            value, low, high = np.array([list(each.values()) for each in found], float).T
            y, errors = np.arange(len(methods)) + shift, [value - low, high - value]
            axes.errorbar(value, y, xerr=errors, fmt=mark, color=colour, ms=4, label=_TITLES[arm])
        margin = 0.03 * (most - least)
        axes.set(title=measure.capitalize(), xlim=(least - margin, most + margin))
        axes.grid(axis="x", alpha=0.3)
    panels[0].axvline(1 / PROMPTS, color="0.6", linestyle=":", label="chance")
    panels[0].set(yticks=range(len(methods)), yticklabels=methods, ylim=(len(methods) - 0.5, -0.5))
    title = f"Means and 95% intervals. Participants: {content['counts']['used']}"
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=3, frameon=False, title=title)
    return figure
