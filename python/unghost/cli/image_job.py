"""The loop of the commands that write files for each image of a source."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from unghost._utils.errors import UnghostError
from unghost._utils.loops import batched_until_error
from unghost.cli.printing import note, print_json

if TYPE_CHECKING:
    from PIL import Image

    from unghost.data.sources import NamedImage

_MOST_PIXELS_IN_A_BATCH = 16_000_000  # a larger image goes alone, to spare memory
BatchSizeFlag = Annotated[int, typer.Option(min=1, help="Images in a forward pass.")]


class Loaded(NamedTuple):
    name: str
    image: "Image.Image"
    prompts: list[str]


class ImageJob:
    """A bad image is reported and passed over, and makes the exit status 2 at the end."""

    def __init__(self, images: Iterable["NamedImage"], as_json: bool) -> None:
        self._images, self._as_json, self._failed = images, as_json, False
        self._summaries: list[dict[str, Any]] = []

    @classmethod
    def open(cls, source: list[str], image_root: str | None, as_json: bool) -> "ImageJob":
        from unghost.data.sources import open_images

        listed = open_images(source, image_root=image_root)
        job = cls(listed, as_json)
        for each in listed.skipped:
            job._fail(f"Skipped {each.item}: {each.reason}")
        return job

    def read(
        self, shared: list[str], check: Callable[[Loaded], object], own_prompts: bool = True
    ) -> Iterator[Loaded]:
        """Each image that loads and passes `check`, with the shared prompts and then its own."""
        from unghost.data.query import require_own_names

        for named in self._images:
            require_own_names([*shared, *(named.prompts if own_prompts else ())])
            prompts = shared + [own for own in named.prompts if own_prompts and own not in shared]
            if not prompts:
                raise UnghostError("There are no prompts: give -p cat, or --prompts-file FILE.")
            try:
                check(loaded := Loaded(named.name, named.load(), prompts))
            except UnghostError as error:
                self._fail(str(error))
                continue
            yield loaded

    def batches(
        self,
        shared: list[str],
        check: Callable[[Loaded], object],
        size: int,
        own_prompts: bool = True,
    ) -> Iterator[list[Loaded]]:
        """As `read`, in runs of up to `size` images that have the same prompts."""
        loaded = self.read(shared, check, own_prompts)

        def group(each: Loaded) -> object:
            is_large = each.image.width * each.image.height > _MOST_PIXELS_IN_A_BATCH
            return each.prompts, is_large and each.name

        return batched_until_error(loaded, size, group)

    @contextmanager
    def passing_over(self) -> Iterator[None]:
        try:
            yield
        except UnghostError as error:
            self._fail(str(error))

    def report(self, summary: dict[str, Any], show: Callable[[dict[str, Any]], None]) -> None:
        if self._as_json:
            self._summaries.append(summary)
        else:
            show(summary)

    def finish(self) -> None:
        if self._as_json:
            print_json(self._summaries)
        if self._failed:
            raise typer.Exit(2)

    def _fail(self, message: str) -> None:
        note(f"error: {message}")
        self._failed = True
