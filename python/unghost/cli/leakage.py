"""`unghost leakage`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unghost._utils.claims import claim_folder
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Storage
from unghost.cli.evaluate import options_for_each
from unghost.cli.options import (
    DatasetFlags,
    JsonFlag,
    MapFlags,
    MethodsFlag,
    ModelFlags,
    PairFlags,
    PromptFlags,
    with_flag_groups,
    without_flags,
)
from unghost.cli.printing import note, print_json, print_line, print_table, print_texts
from unghost.data.accounts import account

if TYPE_CHECKING:
    from unghost.evaluation import GhostSources, Leakage, LeakageStudy


@without_flags("query")
@with_flag_groups
def leakage(
    prompts: PromptFlags,
    layout: DatasetFlags,
    pairs: PairFlags,
    model: ModelFlags,
    maps: MapFlags,
    dataset: Annotated[str | None, Option(help="Correlate cosines with measured ghosts.")] = None,
    image: Annotated[
        Path | None, Option(help="Split one prompt's map over what this image shows.")
    ] = None,
    method: MethodsFlag = None,
    out: Annotated[str, Option(help="The folder or URL to write to.")] = "unghost-leakage",
    as_json: JsonFlag = False,
) -> None:
    """Show which labels ghost onto which: from text alone, on a dataset, or in one image."""
    from unghost import evaluation
    from unghost.attribution.explainer import DeferredExplainer
    from unghost.evaluation import ghosts, sources

    explainer = DeferredExplainer(model.load)
    work: Callable[[], Leakage | LeakageStudy | GhostSources]
    files: tuple[str, ...]
    if dataset is not None:
        if image is not None or prompts != PromptFlags():
            raise UnghostError("--dataset brings its own images and labels: drop --image and -p.")
        options, opened = options_for_each(maps, method), layout.open(dataset)
        work = partial(
            evaluation.leakage_study,
            explainer,
            opened,
            methods=method,
            **pairs.arguments(),
            **options,
        )
        files, show = ghosts.STUDY_FILES, _print_study
    elif layout != DatasetFlags() or pairs != PairFlags() or len(method or ()) > 1:
        raise UnghostError("Dataset flags, and several methods, need --dataset.")
    elif image is not None:
        options, labels = maps.options(method[0] if method else None), prompts.read()
        if len(labels) > 1:
            raise UnghostError("--image splits the map of one prompt: give -p once.")
        work = partial(evaluation.ghost_sources, explainer, image, labels[0], **options)
        files, show = sources.FILES, _print_sources
    else:
        options, labels = maps.options(method[0] if method else None), prompts.read()
        work = partial(evaluation.leakage, explainer, labels, **options)
        files, show = ghosts.LEAKAGE_FILES, _print_pairs
    with claim_folder(out, files) as folder:
        result = work()
        result.save(folder)
    (print_json if as_json else show)(result.to_dict())
    note(f"Wrote the JSON and the plot to {Storage(out)}")


def _print_pairs(content: dict[str, Any]) -> None:
    rows = [
        (*pair["labels"], *(f"{value:.2f}" for value in (pair["cosine"], *pair["after_osp"])))
        for pair in content["pairs"][:20]
    ]
    print_table(("A", "B", "cosine", "A on B after OSP", "B on A after OSP"), rows)
    print_texts(content["texts"])


def _print_study(content: dict[str, Any]) -> None:
    columns = ("method", "arm", "pairs", "pearson", "pearson_p", "spearman", "spearman_p")
    rows = [
        [f"{each[c]:.2g}" if isinstance(each[c], float) else str(each[c]) for c in columns]
        for each in content["correlations"]
    ]
    print_table(columns, rows)
    for line in account(content):
        print_line(line)


def _print_sources(content: dict[str, Any]) -> None:
    rows = [
        (s["word"], f"{s['coefficient']:+.2f}", f"{s['share']:.0%}") for s in content["sources"]
    ]
    common = content["common"]
    rows.append(
        ("(common to all words)", f"{common['coefficient']:+.2f}", f"{common['share']:.0%}")
    )
    rows.append(("(the prompt's own)", "", f"{content['remainder_share'] - common['share']:.0%}"))
    print_table(("seen in the image", "coefficient", "share of the plain map"), rows)
    print_texts({content["prompt"]: content["text"]})
