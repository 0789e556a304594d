"""`unghost run`, and what `unghost audit` shares with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from unghost.cli.options import (
    METHOD_HELP,
    ImageColumnFlag,
    ImageRootFlag,
    JsonFlag,
    LabelColumnFlag,
    MapFlags,
    ModelFlags,
    PromptFlags,
    RayFlags,
    SourceArgument,
    with_flag_groups,
)
from unghost.cli.printing import note, print_json, print_line, print_texts

if TYPE_CHECKING:
    from unghost._utils.storage import Storage
    from unghost.runs.folder import Folder

OutFlag = Annotated[str, Option(help="A folder or a URL. What was stopped there resumes.")]
PruneFlag = Annotated[
    bool, Option("--prune", help="Drop the rows of finished images that are no longer given.")
]
_MOST_SKIPPED_SHOWN = 10
_INTERRUPTED = 130


@with_flag_groups
def run(
    source: SourceArgument,
    prompts: PromptFlags,
    model: ModelFlags,
    maps: MapFlags,
    cluster: RayFlags,
    method: Annotated[str | None, Option(help=METHOD_HELP)] = None,
    osp: Annotated[bool | None, Option(help="Project distractors out of each prompt.")] = None,
    out: OutFlag = "unghost-run",
    images: ImageRootFlag = None,
    image_column: ImageColumnFlag = None,
    label_column: LabelColumnFlag = None,
    folder_labels: Annotated[
        bool, Option("--folder-labels", help="Label each image with its top folder's name.")
    ] = False,
    prune: PruneFlag = False,
    keep_maps: Annotated[
        int | None, Option(help="Store only this many maps an image: the most present prompts'.")
    ] = None,
    segment: Annotated[
        bool, Option("--segment", help="Also store a label map of each image's prompts.")
    ] = False,
    within: Annotated[
        str | None,
        Option(metavar="WHOLE", help="Store label maps of the prompts as parts of this whole."),
    ] = None,
    shard_size: Annotated[int | None, Option(help="Images in a shard (up to 256).")] = None,
    batch_size: Annotated[
        int | None, Option(help="Images in a forward pass. By default, what suits the device.")
    ] = None,
    memory_mb: Annotated[
        int | None, Option(help="Working memory. By default 1024, or 1/8 of a GPU's.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure every prompt on every image of a dataset, into Parquet shards."""
    from unghost._utils.storage import Storage
    from unghost.attribution.explainer import DeferredExplainer
    from unghost.runs import job

    options, storage = maps.options(method, osp), Storage(out)
    given = prompts.given()
    with resumable(storage):
        result = job.run(
            DeferredExplainer(model.load),
            source,
            given,
            out=out,
            image_root=images,
            image_column=image_column,
            label_column=label_column,
            folder_labels=folder_labels,
            prune=prune,
            keep_maps=keep_maps,
            segment=segment,
            within=within,
            shard_size=shard_size,
            batch_size=batch_size,
            memory_mb=memory_mb,
            **cluster.arguments(),
            **options,
        )
    print_outcome(result, storage, as_json, lambda: print_texts(result.manifest["texts"]))


@contextmanager
def resumable(storage: "Storage") -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note(f"Stopped. Finished shards are safe in {storage}: the same command resumes.")
        raise typer.Exit(_INTERRUPTED) from None


def print_outcome(
    result: "Folder", storage: "Storage", as_json: bool, print_more: Callable[[], None]
) -> None:
    from unghost.runs.files import SKIPPED_FILE

    summary, skipped = result.summary, result.skipped
    if as_json:
        print_json({"out": str(storage), **summary, "skipped_images": list(map(vars, skipped))})
        return
    print_line(
        "Images: {images:,}. Rows: {rows:,}. Skipped: {skipped:,}. Shards: {shards:,}.".format(
            **summary
        )
    )
    print_more()
    for each in skipped[:_MOST_SKIPPED_SHOWN]:
        print_line(f"Skipped {each.item}: {each.reason}")
    if len(skipped) > _MOST_SKIPPED_SHOWN:
        print_line(f"All are listed in {storage}/{SKIPPED_FILE}")
    note(f"The results are in {storage}. Browse them: unghost report {storage}")
