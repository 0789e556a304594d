"""`unghost report`."""

from typing import Annotated, Any

from typer import Argument, Option

from unghost._utils.errors import UnghostError
from unghost._utils.text import printable
from unghost.cli.options import JsonFlag
from unghost.cli.printing import print_json, print_line, print_table

_MOST_LINES = 20


def report(
    folder: Annotated[str, Argument(help="The folder or URL of a run, an audit or an evaluation.")],
    other: Annotated[
        str | None, Argument(help="A second run, to show what changed from the first to it.")
    ] = None,
    out: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="By default _report.html in a run's or an audit's folder, report.html in an "
            "evaluation's, or here unghost-report.html for a URL and unghost-changes.html for two "
            "runs.",
        ),
    ] = None,
    top: Annotated[int, Option(metavar="N", help="The images in each of a prompt's lists.")] = 6,
    images: Annotated[
        str | None, Option(metavar="DIR", help="The folder of the photos, if they have moved.")
    ] = None,
    csv: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Also write every hallucination and miss, doubtful phrase or flip to this file.",
        ),
    ] = None,
    prompts: Annotated[
        list[str] | None,
        Option("--prompt", "-p", help="Only this prompt goes into --csv. Repeat for more."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Write one HTML page of where a model errs, or of what changed between two runs."""
    if other is None:
        from unghost.report.page import write_report

        if json:
            raise UnghostError("--json is for comparing two runs. For one run's rows, use --csv.")
        path = write_report(folder, out=out, top=top, images=images, csv=csv, prompts=prompts or ())
        print_line(str(path))
        return
    from unghost.report.changes import PAGE_FILE, compare_runs

    changes = compare_runs(folder, other, image_root=images)
    path = changes.save(PAGE_FILE if out is None else out, top=top, csv=csv, prompts=prompts or ())
    if json:
        print_json(changes.to_dict() | {"files": {"html": str(path), "csv": csv}})
    else:
        _print_changes(changes.to_dict())
        print_line(str(path))


def _print_changes(changes: dict[str, Any]) -> None:
    from unghost.report.differences import in_words

    found, totals, prompts = changes["differences"], changes["totals"], changes["prompts"]
    if found:
        rows = [[printable(in_words(cell), 50) for cell in each.values()] for each in found]
        _print_head(["differs", "A", "B"], rows, "differences")
    else:
        print_line("The runs record the same model and the same settings.")
    print_line("")
    counts, pairs = ["rows"], {}
    if totals["flipped"] is not None:
        counts, pairs = ["rows", "flipped"], {"seen": "seen"}
        if totals["absent"] + totals["present"]:
            counts += ["broken", "fixed"]
            pairs |= {"hallucinated": "hallucinations", "missed": "misses"}
    rows = [
        [
            printable(each["prompt"], 40),
            *(f"{each[name]:,}" for name in counts),
            *(f"{each[f'{name}_a']:,} -> {each[f'{name}_b']:,}" for name in pairs.values()),
            " -> ".join(
                "n/a" if a is None else f"{a:.1%}" for a in (each["area_a"], each["area_b"])
            ),
        ]
        for each in [*prompts, {"prompt": "(all)", **totals}]
    ]
    _print_head(["prompt", *counts, *pairs, "mean area"], rows[:-1], "prompts", rows[-1])
    print_line("")
    print_line(f"Images compared: {changes['images']['compared']:,}.")
    for note in changes["notes"]:
        print_line(note)


def _print_head(header: list[str], rows: list[list[str]], noun: str, *footer: list[str]) -> None:
    print_table(header, [*rows[:_MOST_LINES], *footer])
    if len(rows) > _MOST_LINES:
        print_line(f"{_MOST_LINES} of {len(rows):,} {noun} are listed. --json has all.")
