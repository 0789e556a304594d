"""`unghost decompose`."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unghost._utils.claims import require_writable
from unghost._utils.text import with_text
from unghost.cli.export import OutFlag
from unghost.cli.image_job import BatchSizeFlag, ImageJob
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
    from unghost.attribution.decomposition import Decomposer


@without_flags("scale", "threshold", "tiles", "layers", "beta", "mode")
@with_flag_groups
def decompose(
    source: SourceArgument,
    prompts: PromptFlags,
    model: ModelFlags,
    maps: MapFlags,
    osp: Annotated[
        bool | None, Option("--osp", help="Split the cosine of what OSP leaves of each prompt.")
    ] = None,
    images: ImageRootFlag = None,
    batch_size: BatchSizeFlag = 8,
    out: OutFlag = Path("unghost-decompositions"),
    as_json: JsonFlag = False,
) -> None:
    """Split the model's cosine by layer and head, and into CHILI's object and context maps."""
    from unghost.attribution.explainer import DeferredExplainer
    from unghost.attribution.plan import as_prompts

    given, options = prompts.given() or [], maps.options("chili", osp)
    explainer = DeferredExplainer(model.load)

    @lru_cache(1)
    def decomposer(*listed: str) -> "Decomposer":
        return explainer.decomposer(listed, options)

    job = ImageJob.open(source, images, as_json)
    for batch in job.batches(given, lambda each: as_prompts(each.prompts), batch_size):
        require_writable(out)
        results = decomposer(*batch[0].prompts)([each.image for each in batch])
        for each, result in zip(batch, results, strict=True):
            job.report(result.save(out, name=each.name), _print_summary)
    job.finish()


def _print_summary(summary: dict[str, Any]) -> None:
    print_line(summary["image"])
    rows = [
        [with_text(p["prompt"], p["text"]), "yes" if p["seen"] else "no"]
        + [f"{share:+.4f}" for share in (p["cosine"], *p["totals"].values())]
        for p in summary["prompts"]
    ]
    print_table(["prompt", "seen", "cosine", *summary["prompts"][0]["totals"]], rows)
    print_files(summary["files"])
