"""A report as one HTML page."""

import json
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from unghost._utils.plotting import finite, render
from unghost._utils.text import printable
from unghost.report.examples import Examples, key
from unghost.report.source import Row, Source
from unghost.report.tally import COUNTS, Tally

PAGE_BYTES = 40_000_000
MOST_PROMPTS = 20_000
MOST_SKIPPED = 1000
_MOST_REMOVED = 8
_PRESENCE_CUT = 0.5
_TEMPLATE_BYTES = 40_000
Galleries = dict[str, list[Row]]


def report_html(source: Source, top: int, budget: int = PAGE_BYTES) -> str:
    score = "peak" if source.method == "daam" else "presence"
    cut = source.threshold if score == "peak" else _PRESENCE_CUT
    tally = Tally(top, score=score, cut=cut, ghosts=source.evaluation is not None)
    for batch in source.batches():
        tally.add(batch)
    totals = dict(zip(COUNTS, tally.counts.sum(0).tolist(), strict=True))
    listed = _listed(tally)
    overall = {name: leaders.by_group([0])[0] for name, leaders in tally.overall.items()}
    found = {name: leaders.by_group(listed) for name, leaders in tally.per_prompt.items()}
    per_prompt = [{name: rows[number] for name, rows in found.items()} for number in listed]

    content: dict[str, Any] = {
        "kind": source.kind,
        "score": score,
        "cut": cut,
        "totals": {"images": source.images, "prompts": len(tally.prompts), **totals},
        "facts": list(_flat(source.facts)),
        "skipped": {"count": len(source.skipped), "first": source.skipped[:MOST_SKIPPED]},
        "method": source.method,
        "scale": source.scale,
        "arms": source.arms,
        "evaluation": source.evaluation,
        "prompts": list(_prompts(source, tally, listed)),
    }
    rows = [*_by_rank([overall]), *_by_rank(per_prompt)]
    # Each place in a gallery is a number in a list.
    spent = _TEMPLATE_BYTES + len(json.dumps(content)) + 6 * len(rows)
    examples = Examples(source, rows, budget - spent)
    for prompt, galleries in zip(content["prompts"], per_prompt, strict=True):
        prompt["galleries"] = _numbered(galleries, examples)
    content |= {
        "galleries": _numbered(overall, examples),
        "photos": examples.photos,
        "examples": examples.records,
        "notes": [*source.notes, *_notes(source, content, examples, budget)],
    }
    folder = Path(__file__).parent
    return render(
        folder / "report.html.j2",
        title=f"{source.kind.capitalize()} report",
        model=printable(source.model),
        subject=printable(source.subject),
        content=finite(content),
        thumbnails=" ".join(examples.thumbnails),
        grids=" ".join(examples.grids),
    )


def _listed(tally: Tally) -> list[int]:
    """The prompts with the most hallucinations first, and then those seen most often."""
    seen, wrong = (tally.counts[:, COUNTS.index(name)] for name in ("seen", "hallucinations"))
    return list(map(int, np.lexsort((-seen, -wrong))[:MOST_PROMPTS]))


def _prompts(source: Source, tally: Tally, listed: list[int]) -> Iterator[dict[str, Any]]:
    names = list(tally.prompts)
    for number in listed:
        removed = [word for word, _ in source.removed.get(names[number], [])]
        yield {
            "name": names[number],
            **dict(zip(COUNTS, tally.counts[number].tolist(), strict=True)),
            "histogram": tally.histograms[number].tolist(),
            "removed": removed[:_MOST_REMOVED] + ["…"] * (len(removed) > _MOST_REMOVED),
            "galleries": {name: [0, []] for name in tally.overall},
        }


def _by_rank(groups: list[Galleries]) -> Iterator[Row]:
    """Every gallery's first row before any second, so that a tight budget is shared fairly."""
    names = groups[0] if groups else ()
    ranks = zip_longest(*(galleries[name] for name in names for galleries in groups))
    return filter(None, chain.from_iterable(ranks))


def _numbered(galleries: Galleries, examples: Examples) -> dict[str, Any]:
    """Each gallery's full length, and its examples up to the first that did not fit."""
    numbered = {}
    for name, rows in galleries.items():
        numbers = [*(examples.numbers.get(key(row)) for row in rows), None]
        numbered[name] = [len(rows), numbers[: numbers.index(None)]]
    return numbered


def _notes(
    source: Source, content: dict[str, Any], examples: Examples, budget: int
) -> Iterator[str]:
    if content["score"] == "peak" and content["prompts"]:
        yield (
            "DAAM gives no presence, so images are ranked by the map's peak, and a prompt counts "
            f"as seen where that reaches {content['cut']:g}. On the {source.scale} scale this says "
            "little of whether it is there: read the maps, not the counts. Equal peaks go by area."
        )
    if source.scale == "raw":
        yield "Raw maps are each drawn up to their own peak: compare their numbers, not colours."
    if content["totals"]["prompts"] > MOST_PROMPTS:
        yield (
            f"The table holds {MOST_PROMPTS:,} of {content['totals']['prompts']:,} prompts: those "
            "with the most hallucinations, and then those seen most often."
        )
    if len(examples.records) < examples.wanted:
        yield (
            f"To stay within {budget / 1e6:g} MB, this page holds {len(examples.records):,} of "
            f"{examples.wanted:,} examples, those at the head of each list. The counts cover "
            "every row."
        )
    if examples.problems:
        yield (
            f"{len(examples.problems):,} of {len(examples.photos):,} photos could not be read. If "
            f"they have moved, name their folder with --images. The first: {examples.problems[0]}"
        )


def _flat(facts: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in facts.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name} ")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{name}".replace("_", " "), printable(text, 400)
