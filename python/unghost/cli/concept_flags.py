"""The flags that the commands of `unghost concepts` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unghost._utils.storage import Storage

if TYPE_CHECKING:
    from unghost.concepts import ConceptDictionary


@dataclass
class ChatModelFlags:
    model: Annotated[
        str | None,
        Option(
            help="A hub name or a folder. By default the dictionary's, or Qwen2-VL-2B-Instruct."
        ),
    ] = None
    device: Annotated[str | None, Option(help="The device, if not the best: cpu or cuda.")] = None
    dtype: Annotated[str | None, Option(help="By default, half on CUDA, else float32.")] = None
    allow_pickle: Annotated[bool, Option("--allow-pickle", help="Trust pickled weights.")] = False

    def open(self, folder: str) -> "ConceptDictionary":
        """Unlike `concepts.load`, this leaves even a given model until it is needed."""
        from unghost.concepts.dictionary import ConceptDictionary, read_stored
        from unghost.models.lvlm import Loader

        loader = Loader(self.device, self.dtype, self.allow_pickle)
        return ConceptDictionary(read_stored(folder), loader, self.model)


@dataclass
class DiscoveryFlags:
    concept: Annotated[
        list[str] | None, Option("--concept", "-c", help="A concept to look for. Repeat for more.")
    ] = None
    concepts_file: Annotated[Path | None, Option(help="Concepts as text, CSV or JSON.")] = None
    max_concepts: Annotated[int | None, Option(help="Keep this many, if none are given.")] = None
    crops: Annotated[str | None, Option(help="grid (the default) or sam.")] = None
    sam: Annotated[str | None, Option(help="A SAM name, folder or checkpoint file.")] = None
    crops_per_image: Annotated[int | None, Option(help="At most: 12, or 6 with SAM.")] = None
    max_crops: Annotated[int | None, Option(help="The most in a concept's bag (1600).")] = None
    no_contrast: Annotated[
        bool, Option("--no-contrast", help="Keep the paper's bases as CGDL's vectors.")
    ] = False
    l1: Annotated[float | None, Option(help="The penalty, as a share of the norm (0.1).")] = None
    work: Annotated[str | None, Option(help="Keep the stages here, and not in --out.")] = None

    def arguments(self, out: Storage) -> dict[str, Any]:
        from unghost.concepts.work import work_folder_for
        from unghost.data.words import read_words

        given = only_given(vars(self) | dict.fromkeys(("concept", "concepts_file", "no_contrast")))
        given["contrast"] = not self.no_contrast
        if self.concept or self.concepts_file:
            listed = read_words(self.concepts_file) if self.concepts_file else []
            given["concepts"] = (self.concept or []) + listed
        return {"work": work_folder_for(out)} | given


@dataclass
class RunFlags:
    batch_size: Annotated[int | None, Option(help="Images or crops at a time (8).")] = None
    seed: Annotated[int | None, Option(help="For every random draw.")] = None


def only_given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
