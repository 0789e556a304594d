"""`unghost study`: build and analyse."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from unghost._utils.claims import claim_folder
from unghost._utils.storage import Storage, local_path
from unghost.cli.concept_flags import only_given
from unghost.cli.evaluate import DatasetArgument, options_for_each
from unghost.cli.options import (
    DatasetFlags,
    JsonFlag,
    MapFlags,
    MethodsFlag,
    ModelFlags,
    PairFlags,
    with_flag_groups,
    without_flags,
)
from unghost.cli.printing import note, print_json, print_line
from unghost.data.accounts import account

app = typer.Typer(rich_markup_mode=None, help="Ask people whether OSP makes maps easier to read.")
_STUDY = "unghost-study"


@dataclass
class StudyMapFlags(MapFlags):
    scale: Annotated[str | None, Option(help="minmax (the default) or calibrated.")] = None


@app.command()
@without_flags("negatives", "limit", "threshold")
@with_flag_groups
def build(
    dataset: DatasetArgument,
    layout: DatasetFlags,
    pairs: PairFlags,
    model: ModelFlags,
    maps: StudyMapFlags,
    method: MethodsFlag = None,
    photos: Annotated[int | None, Option(help="The most photos to draw (50).")] = None,
    trials: Annotated[
        int | None, Option(help="The maps that a participant judges: about 30.")
    ] = None,
    participants: Annotated[
        int | None, Option(help="How many participant numbers the page takes (200).")
    ] = None,
    minimal_dictionary: Annotated[
        bool,
        Option("--minimal-dictionary", help="A prompt's distractors are its photo's other two."),
    ] = False,
    own_words: Annotated[
        str,
        Option("--note", help="Your own words to the participants, on the first and last page."),
    ] = "",
    out: Annotated[str, Option(help="The folder to write the page and its key to.")] = _STUDY,
) -> None:
    """Make a self-contained page that shows people maps with and without OSP."""
    from unghost import study
    from unghost.attribution.explainer import DeferredExplainer
    from unghost.study.key import FILES, KEY_FILE, PAGE_FILE

    options, opened = options_for_each(maps, method), layout.open(dataset)
    sizes = only_given({"photos": photos, "trials": trials, "participants": participants})
    with claim_folder(local_path(out), FILES, record=False) as scratch:
        built = study.build(
            DeferredExplainer(model.load),
            opened,
            methods=method,
            minimal_dictionary=minimal_dictionary,
            note=own_words,
            **sizes,
            **pairs.arguments(),
            **options,
        )
        built.save(scratch)
    key = built.key
    print_line(
        f"A participant judges {key['trials']} maps and an attention check. Hand out the numbers "
        f"1 to {len(key['lists'])} in order: each round of {key['round']} sees every map "
        "equally often."
    )
    for line in account(key):
        print_line(line)
    note(
        f"Wrote {Path(out, PAGE_FILE)}, to hand out, and {Path(out, KEY_FILE)}, to keep to yourself"
    )


@app.command()
def analyse(
    answers: Annotated[Path, Argument(help="The folder of the files that participants saved.")],
    key: Annotated[Path, Option(help="The study's key, or the folder that holds it.")] = Path(
        _STUDY
    ),
    out: Annotated[str, Option(help="The folder or URL to write to.")] = "unghost-study-results",
    as_json: JsonFlag = False,
) -> None:
    """Give accuracy, confidence and trust per method, with and without OSP, and their ANOVA."""
    from unghost.study import analysis

    with claim_folder(out, analysis.FILES, "ours") as scratch:
        results = analysis.analyse(answers, key)
        results.save(scratch)
    if as_json:
        print_json(results.to_dict())
    else:
        for line in results.table().splitlines():
            print_line(line)
    note(f"Wrote the table, JSON, rows and figure to {Storage(out)}")
