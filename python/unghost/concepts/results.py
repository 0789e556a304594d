"""The outcome of an evaluation of concepts, and its files."""

import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from unghost._utils.claims import claim_folder
from unghost._utils.storage import write_atomically
from unghost._utils.text import markdown_table, markdown_text, printable
from unghost.concepts.dictionary import ConceptDictionary
from unghost.concepts.metrics import FRACTIONS
from unghost.data import accounts
from unghost.data.accounts import account

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVES = "curves.png"
FILES = (*accounts.FILES, _CURVES)
_DRAWN_DICTIONARIES = 8
_MODES = ("random", "text", "image", "combined")
_SCORES = {"top1": "Top-1 attribution", "clip_score": "CLIPScore", "bert_score": "BERTScore"}
_CONTROLLED = {"top1": "Top-1", "plain_top1": "Top-1 by plain cosine", "auroc": "AUROC"}
_FITS = {
    "own_name": "Its own name",
    "other_name": "Another name (lower)",
    "on_grey": "Its name on grey (lower)",
    "subject": "Its subject",
    "other_subject": "Another subject (lower)",
}
_Rows = Sequence[dict[str, Any]]


class ConceptEvaluation(accounts.Tabled):
    """Each dictionary's own metrics, its attribution scores and its faithfulness curves."""

    def __init__(
        self, content: dict[str, Any], rows: Sequence[_Rows], dictionaries: list[ConceptDictionary]
    ) -> None:
        header = {"format": "unghost-concept-evaluation", "format_version": 1}
        self._content: dict[str, Any] = header | content
        self._rows = rows
        self.dictionaries = dictionaries
        """In the order of the results."""
        titles = [result["title"] for result in content["results"]]
        for i, result in enumerate(content["results"]):
            if titles.count(titles[i]) > 1:
                result["title"] += f" #{i + 1}"

    def to_dict(self) -> dict[str, Any]:
        """The judges, what was left out, and under "results" each dictionary's figures."""
        return deepcopy(self._content)

    def rows(self) -> Iterator[dict[str, Any]]:
        """A row per dictionary, image and input mode."""
        for result, rows in zip(self._content["results"], self._rows, strict=True):
            for row in rows:
                yield {"dictionary": result["title"]} | row | {"words": " ".join(row["words"][:5])}

    def table(self) -> str:
        """Markdown."""
        return "\n".join(_markdown(self._content)) + "\n"

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write evaluation.json, table.md, rows.csv and curves.png.

        `folder` may be any URL that fsspec or pyarrow can write. An earlier evaluation there is
        replaced, unless one of its files was changed.
        """
        from unghost._utils.plotting import png

        with claim_folder(folder, FILES, "ours") as path:
            self._write_tables(path)
            write_atomically(path / _CURVES, png(lambda: _curves(self._content["results"])))


def title(settings: dict[str, Any]) -> str:
    prompt = [settings["prompt"]] if settings["pipeline"] == "cgdl" else []
    if prompt and settings.get("contrast") is False:
        prompt.append("no-contrast")
    return ", ".join([settings["pipeline"], settings["decomposer"], *prompt])


def summarise(dictionary: dict[str, Any], rows: _Rows, curves: Tensor) -> dict[str, Any]:
    concepts = dictionary["concepts"]
    return {
        "title": title(dictionary["settings"]),
        "settings": dictionary["settings"],
        "concepts": len(concepts),
        "missing": dictionary["missing"],
        "named_in_top_five": sum(c["label"].casefold() in c["words"][:5] for c in concepts),
        **dictionary["metrics"],
        **{
            name: {mode: _spread([r[name] for r in rows if r["mode"] == mode]) for mode in _MODES}
            for name in _SCORES
        },
        "deletion": curves[0].tolist(),
        "insertion": curves[1].tolist(),
    }


def _spread(values: Sequence[float | None]) -> dict[str, float] | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return {"mean": float(np.mean(known)), "std": float(np.std(known)), "images": len(known)}


def _markdown(content: dict[str, Any]) -> Iterator[str]:
    yield f"# Concepts of {markdown_text(content['model'])} on {markdown_text(content['dataset'])}"
    clip, bert = markdown_text(content["clip_model"]), markdown_text(content["bert_model"])
    yield from ("", f"CLIPScore is by {clip}, and BERTScore by {bert}.", *account(content))
    results = content["results"]
    header = ["Concepts", "Name in top five", "Sparsity", "Stability (lower)", "Overlap (lower)"]
    yield from _section("Dictionaries", header, results, map(_own_cells, results))
    for name, heading in _SCORES.items():
        cells = ([_score_cell(result[name][m], name) for m in _MODES] for result in results)
        yield from _section(heading, _MODES, results, cells)
    if content["controls"]:
        yield from _against_controls(results, content["controls"])
    areas = ([_areas(result[curve]) for curve in ("deletion", "insertion")] for result in results)
    heading = "Mean probability along the curves, for the top 1, 2 and 3 concepts"
    yield from _section(heading, ("C-Deletion", "C-Insertion"), results, areas)
    problems = list(content["failures"])
    for result in results:
        problems += [f"{result['title']}: {n}: {why}" for n, why in result["missing"].items()]
        problems += [f"{result['title']}: {n} has no words." for n in result["without_words"]]
    if problems:
        yield from ("", "## Missing", "", *(f"- {markdown_text(line)}" for line in problems))


def _against_controls(results: _Rows, controls: _Rows) -> Iterator[str]:
    figures = [result["controlled"] for result in results]
    names = [name for name in _CONTROLLED if name in figures[0]]
    cells = [[f"{own[n]:.1%} ({_lead_cell(own['lead'][n])})" for n in names] for own in figures]
    cells += [[f"{control[name]:.1%}" for name in names] for control in controls]
    titled = [*results, *({"title": f"control: {each['title']}"} for each in controls)]
    heading = "Against vectors made with no image, with the lead over the best of them"
    yield from _section(heading, [_CONTROLLED[name] for name in names], titled, cells)
    kinds = [kind for kind in _FITS if kind in figures[0]["fits"]]
    shares = ([f"{own['fits'][kind]:.0%}" for kind in kinds] for own in figures)
    yield from _section("How often a concept fits", [_FITS[k] for k in kinds], results, shares)


def _lead_cell(lead: dict[str, Any]) -> str:
    margin = "" if lead["margin"] is None else f" ± {100 * lead['margin']:.1f}"
    return f"{100 * lead['mean']:+.1f}{margin}"


def _section(heading: str, header: Sequence[str], results: _Rows, cells: Any) -> list[str]:
    rows = [[markdown_text(r["title"]), *own] for r, own in zip(results, cells, strict=True)]
    return ["", f"## {heading}", "", *markdown_table(["Dictionary", *header], rows)]


def _own_cells(result: dict[str, Any]) -> list[str]:
    metrics = (result[name] for name in ("sparsity", "stability", "overlap"))
    counts = [str(result["concepts"]), str(result["named_in_top_five"])]
    return counts + ["n/a" if value is None else f"{value:.3f}" for value in metrics]


def _score_cell(spread: dict[str, float] | None, name: str) -> str:
    if spread is None:
        return "n/a"
    if name == "top1":
        return f"{spread['mean']:.0%} of {spread['images']}"
    return f"{spread['mean']:.3f} ± {spread['std']:.3f}"


def _areas(curves: Sequence[Sequence[float]]) -> str:
    return ", ".join(f"{np.mean(np.add(curve[1:], curve[:-1])) / 2:.3f}" for curve in curves)


def _curves(results: _Rows) -> "Figure":
    """C-Deletion above C-Insertion, a column per dictionary."""
    from matplotlib.figure import Figure

    shown = results[:_DRAWN_DICTIONARIES]
    figure = Figure(figsize=(1.2 + 2.3 * len(shown), 4.6), layout="constrained")
    panels = figure.subplots(2, len(shown), sharex=True, sharey=True, squeeze=False)
    for row, curve in zip(panels, ("deletion", "insertion"), strict=True):
        for axes, result in zip(row, shown, strict=True):
            for rank, values in enumerate(result[curve], 1):
                axes.plot(FRACTIONS, values, label=f"top {rank}")
            axes.grid(alpha=0.3)
        row[0].set_ylabel(f"probability under {curve}")
    for axes, result in zip(panels[0], shown, strict=True):
        axes.set_title(printable(result["title"], 30))
    panels[0, 0].legend(frameon=False)
    figure.supxlabel("share of the concept's coordinates", size=9)
    if len(shown) < len(results):
        figure.suptitle(f"The first {len(shown)} of {len(results)} dictionaries")
    return figure
