"""`unghost compare`."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unghost._utils.claims import require_writable
from unghost._utils.errors import UnghostError
from unghost.cli.explain import FullMapsFlag
from unghost.cli.export import OutFlag, OverlaysFlag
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
from unghost.cli.printing import print_files, print_line, print_texts

if TYPE_CHECKING:
    from unghost.attribution.comparison import Comparer

_OSP_FLAGS = "distractor", "dictionary", "max_atoms", "max_cosine", "beta", "mode"


@without_flags("scale", "threshold", *_OSP_FLAGS)
@with_flag_groups
def compare(
    source: SourceArgument,
    prompts: PromptFlags,
    model: ModelFlags,
    maps: MapFlags,
    method: Annotated[str | None, Option(help="As for explain, but not daam.")] = None,
    images: ImageRootFlag = None,
    batch_size: BatchSizeFlag = 8,
    overlays: OverlaysFlag = False,
    full_maps: FullMapsFlag = None,
    out: OutFlag = Path("unghost-comparisons"),
    as_json: JsonFlag = False,
) -> None:
    """Draw which pixels favour the first of two prompts over the second."""
    from unghost.attribution.comparison import as_pair
    from unghost.attribution.explainer import DeferredExplainer

    given, options = prompts.given() or [], maps.options(method, osp=False)
    explainer = DeferredExplainer(model.load)
    if given:
        as_pair(given)

    def check(each: Loaded) -> None:
        try:
            as_pair(each.prompts)
        except UnghostError as error:
            raise UnghostError(f"{each.name}: {error}") from error

    @lru_cache(1)
    def comparer(*pair: str) -> "Comparer":
        return explainer.comparer(pair, options)

    job = ImageJob.open(source, images, as_json)
    for batch in job.batches(given, check, batch_size, own_prompts=not given):
        require_writable(out)
        results = comparer(*batch[0].prompts)([each.image for each in batch])
        for each, result in zip(batch, results, strict=True):
            summary = result.save(out, name=each.name, overlays=overlays, full_maps=full_maps)
            job.report(summary, _print_summary)
    job.finish()


def _print_summary(summary: dict[str, Any]) -> None:
    preferred = summary["preferred"] or "neither"
    print_line(f"{summary['image']}: prefers {preferred} (margin {summary['margin']:+.4f})")
    print_texts(dict(zip((summary["first"], summary["second"]), summary["texts"], strict=True)))
    prompts = zip((summary["first"], summary["second"]), summary["seen"], strict=True)
    if absent := [prompt for prompt, seen in prompts if not seen]:
        print_line(f"Not seen: {', '.join(absent)}")
    print_files(summary["files"])
