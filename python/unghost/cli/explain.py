"""`unghost explain` and `unghost demo`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unghost._utils.claims import require_writable
from unghost._utils.text import with_text
from unghost.cli.export import ExportFlags, OutFlag
from unghost.cli.image_job import ImageJob, Loaded
from unghost.cli.options import (
    METHOD_HELP,
    ImageRootFlag,
    JsonFlag,
    MapFlags,
    ModelFlags,
    PromptFlags,
    SourceArgument,
    with_flag_groups,
)
from unghost.cli.printing import print_files, print_line, print_table, print_texts

if TYPE_CHECKING:
    from unghost.attribution.coco_results import CocoResults
    from unghost.attribution.presets import Options

FullMapsFlag = Annotated[
    bool | None, Option(help="Store maps at the image's size. By default, only if they are small.")
]
_DEMO_PROMPTS = ["helmet", "space shuttle", "hard hat", "dog"]


@with_flag_groups
def explain(
    source: SourceArgument,
    prompts: PromptFlags,
    model: ModelFlags,
    maps: MapFlags,
    exports: ExportFlags,
    method: Annotated[str | None, Option(help=METHOD_HELP)] = None,
    osp: Annotated[bool | None, Option(help="Project distractors out of each prompt.")] = None,
    images: ImageRootFlag = None,
    full_maps: FullMapsFlag = None,
    out: OutFlag = Path("unghost-out"),
    as_json: JsonFlag = False,
) -> None:
    """Draw where a model sees each prompt in each image."""
    given, options = prompts.given() or [], maps.options(method, osp)
    job = ImageJob.open(source, images, as_json)
    with exports.collecting(source, given, None, out) as coco:
        _run(job, given, options, model, out, exports.pictures, full_maps, coco)


@with_flag_groups
def demo(model: ModelFlags, out: OutFlag = Path("unghost-demo"), as_json: JsonFlag = False) -> None:
    """Explain a sample photo: two things that are in it, a look-alike and an absent one."""
    import skimage.data

    from unghost.data.images import load_image
    from unghost.data.sources import NamedImage

    photo = NamedImage("astronaut", partial(load_image, skimage.data.astronaut()))
    _run(ImageJob([photo], as_json), _DEMO_PROMPTS, {}, model, out, {})


def _run(
    job: ImageJob,
    shared: list[str],
    options: "Options",
    model: ModelFlags,
    out: Path,
    pictures: Mapping[str, bool],
    full_maps: bool | None = None,
    coco: "CocoResults | None" = None,
) -> None:
    from unghost.attribution.explanation import check_map_size
    from unghost.attribution.explanation_files import figure_columns, write_explanation
    from unghost.attribution.plan import as_prompts

    def check(loaded: Loaded) -> None:
        count = len(as_prompts(loaded.prompts))
        if full_maps:
            check_map_size(count, loaded.image)
        if coco:
            coco.check_prompts(loaded.prompts)
            coco.check_image(loaded.name, loaded.image)

    explainer = None
    for name, image, prompts in job.read(shared, check):
        require_writable(out)
        explainer = explainer or model.load()  # only once there is something to explain
        variants = figure_columns(explainer.settings(options))
        columns = explainer.explain_variants(image, prompts, variants)
        job.report(write_explanation(columns, name, out, full_maps, **pictures), _print_summary)
        if coco:
            coco.add(replace(columns[-1], image=image), name)  # which knows its EXIF turn
    job.finish()


def _print_summary(summary: dict[str, Any]) -> None:
    from unghost.attribution.explanation import verdict

    osp = summary["settings"]["osp"]
    if summary["settings"]["presence"] is None:
        print_line(summary["image"])
        print_texts({p["prompt"]: p["text"] for p in summary["prompts"]})
    else:
        print_line(summary["image"] + (f" (OMP back end: {osp['backend']})" if osp else ""))
        prompts = summary["prompts"]
        columns = {
            "prompt": [with_text(p["prompt"], p["text"]) for p in prompts],
            "presence": [f"{p['presence']:.2f}" for p in prompts],
            "verdict": [verdict(p["seen"], p["rival"]) for p in prompts],
        }
        if osp and osp["dictionary"] == "custom":
            columns["removed"] = [", ".join(r["word"] for r in p["removed"]) for p in prompts]
        print_table(list(columns), zip(*columns.values(), strict=True))
    print_files(summary["files"])
