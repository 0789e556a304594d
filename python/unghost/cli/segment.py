"""`unghost segment`."""

from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unghost._utils.claims import require_writable
from unghost._utils.text import with_text
from unghost.cli.export import ExportFlags, OutFlag
from unghost.cli.image_job import BatchSizeFlag, ImageJob, Loaded
from unghost.cli.options import (
    ImageRootFlag,
    JsonFlag,
    MapFlags,
    ModelFlags,
    PromptFlags,
    SourceArgument,
    with_flag_groups,
    without_flags,
)
from unghost.cli.printing import print_files, print_line, print_table

if TYPE_CHECKING:
    from unghost.attribution.segmentation import Segmenter


@without_flags("scale", "threshold", "beta", "mode")
@with_flag_groups
def segment(
    source: SourceArgument,
    prompts: PromptFlags,
    model: ModelFlags,
    maps: MapFlags,
    exports: ExportFlags,
    within: Annotated[
        str | None, Option(help="The whole that the prompts are parts of, such as person.")
    ] = None,
    images: ImageRootFlag = None,
    batch_size: BatchSizeFlag = 8,
    out: OutFlag = Path("unghost-segments"),
    as_json: JsonFlag = False,
) -> None:
    """Give each pixel to one of the prompts, or to none."""
    from unghost.attribution.explainer import DeferredExplainer
    from unghost.attribution.segmentation import as_contenders

    given, options, explainer = prompts.given() or [], maps.options(), DeferredExplainer(model.load)
    if given:
        as_contenders(given, within)

    @lru_cache(1)
    def segmenter(*asked: str) -> "Segmenter":
        return explainer.segmenter(asked, within, options)

    job = ImageJob.open(source, images, as_json)
    with exports.collecting(source, given, within, out) as coco:

        def check(each: Loaded) -> None:
            as_contenders(each.prompts, within)
            if coco:
                coco.check_prompts(each.prompts, within)
                coco.check_image(each.name, each.image)

        for batch in job.batches(given, check, batch_size):
            require_writable(out)
            results = segmenter(*batch[0].prompts)([each.image for each in batch])
            for each, result in zip(batch, results, strict=True):
                job.report(result.save(out, name=each.name, **exports.pictures), _print_summary)
                if coco:
                    with job.passing_over():  # its namesake may have been in the same batch
                        coco.add(result, each.name)
    job.finish()


def _print_summary(summary: dict[str, Any]) -> None:
    from unghost.attribution.explanation import verdict

    pixels, boxes = summary["width"] * summary["height"], summary["boxes"]
    counts = Counter(box["index"] for box in boxes)
    rows = [
        (
            with_text(p["prompt"], p["text"]),
            f"{p['area'] / pixels:.1%}",
            str(counts[i]),
            f"{p['presence']:.2f}",
            verdict(p["seen"], p["rival"]),
        )
        for i, p in enumerate(summary["prompts"])
    ]
    print_line(summary["image"])
    print_table(("prompt", "area", "boxes", "presence", "verdict"), rows)
    print_files(summary["files"])
