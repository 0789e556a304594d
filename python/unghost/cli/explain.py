"""`unghost explain` and `unghost demo`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from unghost._utils.errors import UnghostError
from unghost._utils.storage import make_folder
from unghost.cli.options import (
    METHOD_HELP,
    JsonFlag,
    MapFlags,
    ModelFlags,
    PromptFlags,
    with_flag_groups,
)
from unghost.cli.printing import note, print_json, print_line, print_table

if TYPE_CHECKING:
    from unghost.attribution.options import Options
    from unghost.data.images import ImageLike

OutFlag = Annotated[Path, Option(help="The folder to write to. Nothing in it is overwritten.")]
_DEMO_PROMPTS = ["helmet", "space shuttle", "dog"]


@with_flag_groups
def explain(
    images: Annotated[list[Path], Argument(help="One or more image files.")],
    prompts: PromptFlags,
    model: ModelFlags,
    maps: MapFlags,
    method: Annotated[str | None, Option(help=METHOD_HELP)] = None,
    osp: Annotated[bool | None, Option(help="Project distractors out of each prompt.")] = None,
    out: OutFlag = Path("unghost-out"),
    as_json: JsonFlag = False,
) -> None:
    """Draw where a model sees each prompt in each image."""
    named = [(str(path), path) for path in images]
    _run(named, prompts.read(), maps.options(method, osp), model, out, as_json)


@with_flag_groups
def demo(model: ModelFlags, out: OutFlag = Path("unghost-demo"), as_json: JsonFlag = False) -> None:
    """Explain a sample photo: two things that are in it, and one that is not."""
    import skimage.data

    photo = ("astronaut", skimage.data.astronaut())
    _run([photo], _DEMO_PROMPTS, {}, model, out, as_json)


def _run(
    images: Sequence[tuple[str, "ImageLike"]],
    prompts: list[str],
    options: "Options",
    model: ModelFlags,
    out: Path,
    as_json: bool,
) -> None:
    from unghost.attribution.explanation import check_map_size
    from unghost.data.images import load_image
    from unghost.report.explanation_files import figure_columns, write_explanation

    explainer, summaries = None, []
    for name, source in images:
        try:
            image = load_image(source)
            check_map_size(len(prompts), image)
        except UnghostError as error:
            note(f"error: {error}")
            continue
        folder = make_folder(out)
        explainer = explainer or model.load()  # only once there is something to explain
        columns = explainer._compare(image, prompts, figure_columns(explainer._settings(options)))
        summaries.append(write_explanation(columns, name, folder))
        if not as_json:
            _print_summary(summaries[-1])
    if as_json:
        print_json(summaries)
    if len(summaries) < len(images):
        raise typer.Exit(2)


def _print_summary(summary: dict[str, Any]) -> None:
    osp = summary["settings"]["osp"]
    if summary["settings"]["method"] == "daam":
        print_line(summary["image"])
    else:
        print_line(summary["image"] + (f" (OMP back end: {osp['backend']})" if osp else ""))
        rows = [
            (p["prompt"], f"{p['presence']:.2f}", ", ".join(r["word"] for r in p["removed"]))
            for p in summary["prompts"]
        ]
        print_table(("prompt", "presence", "removed"), rows)
    print_line("Wrote " + ", ".join(summary["files"].values()))
