"""Flags that several commands share, and their translation to the library's options."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from unghost._utils.errors import UnghostError

if TYPE_CHECKING:
    from unghost.attribution.explainer import Explainer
    from unghost.attribution.presets import Options
    from unghost.data.datasets import Dataset

METHOD_HELP = (
    "densecam (the default), cam, gradcam, legrad, chefercam, attentioncam, chili or daam."
)
MethodsFlag = Annotated[list[str] | None, Option(help=METHOD_HELP + " Repeat for more.")]
SourceArgument = Annotated[
    list[str],
    Argument(
        metavar="IMAGES...",
        help="Image files, a folder, a glob, a CSV, JSONL or Parquet manifest, a COCO file, "
        "Parquet that holds images, or WebDataset tar shards.",
    ),
]
ImageRootFlag = Annotated[
    str | None,
    Option("--images", help="Where a manifest's or a COCO file's images are, if elsewhere."),
]
ImageColumnFlag = Annotated[
    str | None, Option(metavar="NAME", help="Parquet: the column of images, if several could be.")
]
LabelColumnFlag = Annotated[
    str | None, Option(metavar="NAME", help="Parquet: the column of labels, if several could be.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of flags as one parameter; typer sees each field."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation) and isinstance(parameter.annotation, type):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flat(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in fields(group)})
        command(**flags)

    keywords = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
    flat.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    flat.__annotations__ = {p.name: p.annotation for p in keywords}
    return flat


def without_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Leave out those flags of a group that mean nothing to a command. They keep their defaults."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = inspect.signature(command).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.name in names}

        @functools.wraps(command)
        def fewer(**flags: Any) -> None:
            command(**flags, **defaults)

        kept = [p for p in parameters if p.name not in names]
        fewer.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
        return fewer

    return decorate


@dataclass
class ModelFlags:
    model: Annotated[
        str | None,
        Option(
            help="A hub name, a folder, or open_clip:ARCHITECTURE/TAG. "
            "By default, google/siglip-base-patch16-224."
        ),
    ] = None
    device: Annotated[str | None, Option(help="cpu, cuda or mps. By default, the best.")] = None
    dtype: Annotated[
        str | None, Option(help="float32, float16 or bfloat16. By default float32, mixed on CUDA.")
    ] = None
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Accept weights that are not safetensors.")
    ] = False

    def load(self) -> "Explainer":
        from unghost.attribution.explainer import DEFAULT_MODEL, Explainer

        return Explainer.from_pretrained(
            DEFAULT_MODEL if self.model is None else self.model,
            device=self.device,
            dtype=self.dtype,
            allow_pickle=self.allow_pickle,
        )


@dataclass
class RayFlags:
    ray: Annotated[
        str | None,
        Option(
            metavar="[ADDRESS]",
            help="Spread the work over a Ray cluster: the one at HOST:PORT or, with no address, "
            "the one that is running, or else a new one on this machine.",
        ),
    ] = None
    workers: Annotated[
        int | None, Option(help="Ray's actors. By default one for each GPU, or else each node.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        return {"ray": self.ray is not None and (self.ray or True), "workers": self.workers}


def with_ray_address(arguments: Sequence[str]) -> list[str]:
    """typer has no flag whose value may be left out, so a bare --ray is given an empty one."""
    address = re.compile(r"auto|local|ray://\S+|[\w.\[\]:-]+:\d+")
    return [
        "--ray=" if this == "--ray" and not address.fullmatch(following) else this
        for this, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


@dataclass
class PromptFlags:
    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", help="What to look for. Repeat for more.")
    ] = None
    prompts_file: Annotated[Path | None, Option(help="A list of prompts: text, CSV or JSON.")] = (
        None
    )
    query: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]FILE", help="A picture or a .npy vector to look for. Repeatable."),
    ] = None

    def given(self) -> list[str] | None:
        return self.read() if self.prompt or self.prompts_file or self.query else None

    def read(self) -> list[str]:
        from unghost.attribution.plan import as_prompts
        from unghost.data.query import read_query
        from unghost.data.words import read_words

        prompts = (self.prompt or []) + (read_words(self.prompts_file) if self.prompts_file else [])
        prompts += map(read_query, self.query or [])
        if not prompts:
            raise UnghostError("There are no prompts: give -p cat, or --prompts-file FILE.")
        return as_prompts(prompts)


@dataclass
class MapFlags:
    preset: Annotated[str | None, Option(help="A name, such as paper, or a tuned file.")] = None
    scale: Annotated[str | None, Option(help="calibrated (the default), minmax or raw.")] = None
    size: Annotated[str | None, Option(help="Input size in pixels: 448, or HEIGHTxWIDTH.")] = None
    tiles: Annotated[int | None, Option(help="Overlapping tiles along each side; 1 is none.")] = (
        None
    )
    layers: Annotated[int | None, Option(help="How far back from the last block to read.")] = None
    template: Annotated[str | None, Option(help="By default, 'a photo of a {}.'")] = None
    threshold: Annotated[float | None, Option(help="Where masks cut the maps.")] = None
    distractor: Annotated[
        list[str] | None,
        Option("--distractor", "-d", help="A word for OSP to remove. Repeat for more."),
    ] = None
    dictionary: Annotated[Path | None, Option(help="A file of distractors.")] = None
    max_atoms: Annotated[int | None, Option(help="The most distractors to remove.")] = None
    max_cosine: Annotated[
        str | None, Option(help="Spare distractors this similar: a number, auto or none.")
    ] = None
    beta: Annotated[float | None, Option(help="DAAM: the projection's strength, 0 to 1.")] = None
    mode: Annotated[str | None, Option(help="DAAM: omp or sequential.")] = None

    def options(self, method: str | None = None, osp: bool | None = None) -> "Options":
        """The library's keyword arguments, checked as far as they can be without a model."""
        from unghost.attribution.presets import open_preset, resolve
        from unghost.attribution.settings import OSP

        changes = self._osp_changes()
        if changes and osp is False:
            raise UnghostError("--no-osp leaves the other OSP flags nothing to do: drop one.")
        options: Options = {
            "preset": self.preset,
            "method": method,
            "osp": OSP(**changes) if changes else osp,
            "scale": self.scale,
            "size": self._size(),
            "tiles": self.tiles,
            "layers": self.layers,
            "template": self.template,
            "threshold": self.threshold,
        }
        chosen = method or open_preset(self.preset or "default").settings.method
        resolve(options, "diffusion" if chosen == "daam" else "siglip")
        return options

    def _size(self) -> tuple[int, int] | None:
        if self.size is None:
            return None
        if not (match := re.fullmatch(r"(\d+)(?:x(\d+))?", self.size.lower())):
            raise UnghostError(f"--size is {self.size!r}: give pixels, as in 448 or 336x448.")
        return int(match[1]), int(match[2] or match[1])

    def _osp_changes(self) -> dict[str, Any]:
        if self.distractor and self.dictionary:
            raise UnghostError("Give --distractor or --dictionary, not both.")
        given: dict[str, Any] = {
            "dictionary": self.distractor or self.dictionary,
            "max_atoms": self.max_atoms,
        }
        given |= {"beta": self.beta, "mode": self.mode}
        changes: dict[str, Any] = {name: v for name, v in given.items() if v is not None}
        if self.max_cosine is not None:
            changes["max_cosine"] = _cosine_limit(self.max_cosine)
        return changes


@dataclass
class DatasetFlags:
    format: Annotated[
        str | None, Option(help="coco, imagenet-seg, partimagenet, voc, folder or parquet.")
    ] = None
    images: Annotated[str | None, Option(help="The dataset's images, if kept elsewhere.")] = None
    split: Annotated[str | None, Option(help="The dataset's split, such as val.")] = None
    image_column: ImageColumnFlag = None
    mask_column: Annotated[
        str | None,
        Option(metavar="NAME", help="Parquet: the column of masks, if several could be."),
    ] = None
    label_column: LabelColumnFlag = None
    classes: Annotated[
        str | None, Option(metavar="FILE", help="Parquet: the names of the numbers in its masks.")
    ] = None

    def open(self, path: str) -> "Dataset":
        from unghost.data.datasets import open_dataset

        return open_dataset(path, **vars(self))


@dataclass
class PairFlags:
    negatives: Annotated[int | None, Option(help="Negative prompts for each positive.")] = None
    coverage: Annotated[
        str | None, Option(help="The share of an image that a positive covers: 0.02,0.98.")
    ] = None
    limit: Annotated[int | None, Option(help="Use this many images, drawn at random.")] = None
    seed: Annotated[int | None, Option(help="For every random draw.")] = None

    def arguments(self) -> dict[str, Any]:
        given = vars(self) | {"coverage": numbers(self.coverage, float, "--coverage")}
        return {name: value for name, value in given.items() if value is not None}


def numbers(text: str | None, kind: type, flag: str) -> list[Any] | None:
    try:
        return None if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        raise UnghostError(f"{flag} is {text!r}: give numbers with commas between.") from None


def _cosine_limit(text: str) -> float | str | None:
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    try:
        return float(text)
    except ValueError:
        raise UnghostError(f"--max-cosine is {text!r}: give a number, auto or none.") from None
