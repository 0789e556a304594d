"""`unghost export`, and the flags with which other commands write pictures and COCO results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from unghost._utils.errors import UnghostError
from unghost.cli.options import JsonFlag, with_flag_groups, without_flags
from unghost.cli.printing import note, print_json, print_line

if TYPE_CHECKING:
    from unghost.attribution.coco_results import CocoResults

OutFlag = Annotated[Path, Option(help="The folder to write to. Nothing in it is overwritten.")]
OverlaysFlag = Annotated[
    bool, Option("--overlays", "--overlay", help="Write labelled pictures at the photo's size.")
]


@dataclass
class ExportFlags:
    overlays: OverlaysFlag = False
    masks: Annotated[bool, Option("--masks", help="Write each prompt's mask as a PNG.")] = False
    boxes: Annotated[bool, Option("--boxes", help="Write overlays with boxes on them.")] = False
    coco: Annotated[
        bool, Option("--coco", help="Write all images' masks and boxes as COCO results.")
    ] = False
    annotations: Annotated[
        Path | None, Option(metavar="FILE", help="Write COCO results with this COCO file's ids.")
    ] = None
    category: Annotated[
        list[str] | None,
        Option(metavar="PROMPT=NAME", help="A prompt's category, if spelt otherwise. Repeatable."),
    ] = None

    @property
    def pictures(self) -> dict[str, bool]:
        """As `save` takes them."""
        return {"overlays": self.overlays or self.boxes, "masks": self.masks, "boxes": self.boxes}

    @property
    def categories(self) -> dict[str, str]:
        pairs = [text.rpartition("=") for text in self.category or ()]
        if not all(prompt.strip() and name.strip() for prompt, _, name in pairs):
            raise UnghostError("--category takes a prompt and a name, as in sofa=couch.")
        return {prompt.strip(): name.strip() for prompt, _, name in pairs}

    @contextmanager
    def collecting(
        self, source: list[str], prompts: list[str], within: str | None, out: Path
    ) -> Iterator["CocoResults | None"]:
        """Written even if the command stops early, as the files of the finished images are."""
        if not (self.coco or self.annotations or self.category):
            yield None
            return
        from unghost.attribution.coco_results import CocoResults

        coco = CocoResults(self.annotations or _coco_file(source), categories=self.categories)
        coco.check_prompts(prompts, within)
        try:
            yield coco
        finally:
            if count := len(coco.image_ids):
                files = ", ".join(coco.save(out).values())
                note(f"Wrote {files}, for {count:,} image{'s' * (count != 1)}")


def _coco_file(source: list[str]) -> Path | None:
    """The source of the images, if it is one."""
    from unghost.data.sources.coco import is_coco
    from unghost.data.text import read_json

    path = Path(source[0]).expanduser()
    is_json = len(source) == 1 and path.suffix.lower() == ".json" and path.is_file()
    try:
        return path if is_json and is_coco(read_json(path)) else None
    except UnghostError:  # it was listed, so it is a manifest with a record on each line
        return None


@without_flags("coco")
@with_flag_groups
def export(
    folder: Annotated[str, Argument(help="The folder or URL of a run.")],
    exports: ExportFlags,
    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", help="Only this prompt. Repeat for more.")
    ] = None,
    segment: Annotated[
        bool, Option("--segment", help="Take the masks from the run's label maps.")
    ] = False,
    kept_only: Annotated[
        bool, Option("--kept-only", help="Do without the maps that --keep-maps did not store.")
    ] = False,
    images: Annotated[
        str | None, Option(metavar="DIR", help="The folder of the photos, if they have moved.")
    ] = None,
    out: OutFlag = Path("unghost-export"),
    as_json: JsonFlag = False,
) -> None:
    """Write a run's masks and boxes as COCO results, and as pictures. It needs no model."""
    from unghost.runs.folder import load_run

    summary = load_run(folder, image_root=images).export(
        out,
        prompts=prompt or None,
        annotations=exports.annotations,
        categories=exports.categories,
        segment=segment,
        kept_only=kept_only,
        overlays=exports.pictures["overlays"],
        masks=exports.masks,
        boxes=exports.boxes,
    )
    for each in summary["failed"]:
        note(f"error: {each['reason']}")
    if as_json:
        print_json(summary)
    else:
        count, files = summary["images"], ", ".join(summary["files"].values())
        print_line(f"Wrote {files}, for {count:,} image{'s' * (count != 1)}")
    if summary["failed"]:
        raise typer.Exit(2)
