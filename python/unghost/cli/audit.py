"""`unghost audit`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from unghost._utils.text import printable
from unghost.cli.chat_flags import ChatFlags, ChatMethodFlag, MaxTokensFlag, SplitFlag
from unghost.cli.concept_flags import only_given
from unghost.cli.options import (
    ImageColumnFlag,
    ImageRootFlag,
    JsonFlag,
    RayFlags,
    SourceArgument,
    with_flag_groups,
)
from unghost.cli.printing import print_table
from unghost.cli.run import OutFlag, PruneFlag, print_outcome, resumable

if TYPE_CHECKING:
    from unghost.runs.audit_folder import Audit

_MOST_SHOWN = 10


@with_flag_groups
def audit(
    source: SourceArgument,
    model: ChatFlags,
    cluster: RayFlags,
    question: Annotated[
        list[str] | None,
        Option("--question", "-q", help="By default, 'Describe this image.' Repeat for more."),
    ] = None,
    answer_column: Annotated[
        str | None,
        Option(metavar="NAME", help="Judge this column's texts, and not the model's own answers."),
    ] = None,
    question_column: Annotated[
        str | None, Option(metavar="NAME", help="Ask each image the questions in this column.")
    ] = None,
    method: ChatMethodFlag = None,
    max_tokens: MaxTokensFlag = None,
    split: SplitFlag = False,
    out: OutFlag = "unghost-audit",
    images: ImageRootFlag = None,
    image_column: ImageColumnFlag = None,
    prune: PruneFlag = False,
    keep_maps: Annotated[
        int | None, Option(help="Store only this many maps an image: the most doubtful phrases'.")
    ] = None,
    shard_size: Annotated[int | None, Option(help="Images in a shard (64).")] = None,
    batch_size: Annotated[int | None, Option(help="Images and answers at a time (8).")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Judge each phrase that a chat model, or a caption, says of every image of a dataset."""
    from unghost._utils.storage import Storage
    from unghost.chat.explainer import DeferredChatExplainer
    from unghost.runs import audit as job

    with resumable(storage := Storage(out)):
        result = job.audit(
            DeferredChatExplainer(model.load),
            source,
            question or None,
            out=out,
            answer_column=answer_column,
            question_column=question_column,
            image_root=images,
            image_column=image_column,
            split=split,
            prune=prune,
            keep_maps=keep_maps,
            shard_size=shard_size,
            batch_size=batch_size,
            **only_given({"method": method, "max_tokens": max_tokens}),
            **cluster.arguments(),
        )
    print_outcome(result, storage, as_json, lambda: _print_most_doubtful(result))


def _print_most_doubtful(result: "Audit") -> None:
    rows = [
        (f"{row['grounding']:.2f}", printable(row["claim"], 60), row["image"])
        for row in result.most_doubtful(_MOST_SHOWN)
        if row["doubtful"]
    ]
    if rows:
        print_table(("grounding", "most doubtful", "image"), rows)
