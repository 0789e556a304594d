"""Which pixels favour one prompt over another."""

import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from unghost._utils.claims import Writers, write_numbered
from unghost._utils.errors import UnghostError
from unghost.attribution.array_files import stores_full_maps, write_npz
from unghost.attribution.explanation import named
from unghost.attribution.grids import resize
from unghost.attribution.picture_files import as_png, require_folder
from unghost.attribution.plan import as_prompts, view_encoder
from unghost.attribution.presence import SEEN
from unghost.attribution.queries import EmbeddingPlan
from unghost.data.labels import prompt_text
from unghost.data.query import Query
from unghost.models.base import ImageModel

FORMAT, FORMAT_VERSION = "unghost-comparison", 1
_REFERENCE_PAIRS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """A signed map. Tensors are float32 and on the CPU, wherever the model ran."""

    image: Image.Image
    """The photo as it was read: upright and RGB."""
    first: str
    second: str
    texts: list[str]
    """What went into the template for the two, as far as the text window holds it."""
    grid: Tensor
    """[h, w], at the model's resolution and in the method's raw units."""
    margin: float
    """The model's own image-text cosine for the first prompt, less that for the second."""
    reference: float
    """How far from zero the map of two unrelated words gets in this image, on average."""
    presence: Tensor
    """[2] in 0..1: whether the model sees each in the image at all."""
    model: str
    method: str
    _described: dict[str, Any]

    @cached_property
    def map(self) -> Tensor:
        """[H, W], at the image's own size: positive where the pixels favour the first prompt."""
        return resize(self.grid, (self.image.height, self.image.width))

    @property
    def seen(self) -> Tensor:
        """[2] bool: whether `presence` is at least one half."""
        return self.presence >= SEEN

    @property
    def preferred(self) -> str | None:
        """The prompt with the higher cosine, or `None` in a tie."""
        return self.first if self.margin > 0 else self.second if self.margin < 0 else None

    @property
    def unit(self) -> str:
        """Of `margin`: "cosine", or "logits" for a classifier."""
        return "logits" if "probability" in self._described else "cosine"

    @property
    def limit(self) -> float:
        """The value that pictures draw in full colour.

        The map's own peak alone would make two synonyms look as far apart as any two words.
        """
        return max(self.reference, float(self.grid.abs().max()))

    def overlay(self, *, label: bool = True) -> Image.Image:
        """The photo at its own size, in grey: red for the first prompt, blue for the second.

        Args:
            label: Write the prompts, their verdicts and the margin in a corner.
        """
        from unghost.attribution.comparison_figure import overlay  # matplotlib is slow to import

        return overlay(self, self.image, label)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the map, as JSON."""
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "width": self.image.width,
            "height": self.image.height,
            "settings": deepcopy(self._described),
            "first": self.first,
            "second": self.second,
            "texts": list(self.texts),
            "margin": self.margin,
            "preferred": self.preferred,
            "presence": self.presence.tolist(),
            "seen": self.seen.tolist(),
            "highest": float(self.grid.max()),
            "lowest": float(self.grid.min()),
            "reference": self.reference,
        }

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str | os.PathLike[str] = "comparison",
        overlays: bool = True,
        full_maps: bool | None = None,
    ) -> dict[str, Any]:
        """Write the overlay, a figure, the arrays, and JSON, which is returned.

        `name` is the image's, and gives the files their stem. One that is taken gets -2, -3, ...
        `overlays` says whether the overlay is written, at the photo's size.
        `full_maps` says whether `map` is stored beside `grid`: by default, if it is small.
        """
        from unghost.attribution.comparison_figure import draw_png

        require_folder(folder)
        arrays = {"grid": self.grid.numpy()}
        if full_maps := stores_full_maps(full_maps, 1, self.image):
            arrays["map"] = self.map.numpy()
        figure = draw_png(self, dpi=150)
        files: Writers = {
            "figure": (".png", lambda stream: stream.write(figure)),
            "arrays": (".npz", lambda stream: write_npz(stream, arrays)),
        }
        if overlays:
            files = {**files, "overlay": (".overlay.png", as_png(self.overlay))}
        summary = self.to_dict() | {"image": os.fspath(name), "full_maps": full_maps}
        return write_numbered(folder, Path(name).stem, files, summary)

    def _repr_png_(self) -> bytes:
        from unghost.attribution.comparison_figure import draw_png

        return draw_png(self, dpi=100)

    def __repr__(self) -> str:
        names = ", ".join(map(named, (self.first, self.second), self.texts))
        return f"Comparison({names}, margin={self.margin:+.4f})"


def as_pair(prompts: Sequence[str]) -> list[str]:
    """The prompts, checked as far as they can be without a model."""
    if len(prompts) != 2:
        raise UnghostError(
            f"compare takes two prompts, the first and the second, not {len(prompts):,}."
        )
    first, second = as_prompts(prompts)
    if prompt_text(first) == prompt_text(second):
        raise _same_text(first, second)
    return [first, second]


def _same_text(first: str, second: str) -> UnghostError:
    same = "vector" if isinstance(first, Query) or isinstance(second, Query) else "text"
    return UnghostError(
        f"The model reads {first!r:.60} and {second!r:.60} as the same {same}: "
        "give two that differ."
    )


class Comparer:
    """The text side of `compare`, worked out once for any number of images."""

    def __init__(self, model: ImageModel, pair: EmbeddingPlan) -> None:
        (self._first, self._second), self._texts = pair.prompts, pair.texts
        (difference, self._offset), vocabulary = pair.difference(), pair.vocabulary
        if not difference.any():
            raise _same_text(*pair.prompts)
        step = max(1, len(vocabulary) // (2 * _REFERENCE_PAIRS))
        words = vocabulary[[i * step % len(vocabulary) for i in range(2 * _REFERENCE_PAIRS)]]
        vectors = torch.cat([difference, words[:_REFERENCE_PAIRS] - words[_REFERENCE_PAIRS:]])
        names = ["difference", *["reference"] * _REFERENCE_PAIRS]
        self._plan = pair.for_vectors(names, vectors)
        self._opposite = None if pair.method.signed else pair.for_vectors(names, -vectors)
        self._pair, self._encode = pair, view_encoder(model, [self._plan, pair])

    def __call__(self, images: Sequence[Image.Image]) -> Iterator[Comparison]:
        """From one forward pass. Each result is a copy, so it does not keep the batch alive."""
        plan, activations = self._plan, self._encode(images)
        maps = plan.apply(activations).cpu()
        scores = self._pair.apply(activations).cpu().scores
        assert maps.scores is not None
        assert scores is not None
        signed = maps.raw
        if self._opposite:  # ReLU(x) - ReLU(-x) = x
            signed = signed - self._opposite.apply(activations).cpu().raw
        unused = "osp", "scale", "threshold", "presence"
        described = {name: value for name, value in plan.describe().items() if name not in unused}
        rows = zip(images, signed, maps.scores.similarity, scores.presence, strict=True)
        for image, grids, cosines, presence in rows:
            yield Comparison(
                image,
                self._first,
                self._second,
                list(self._texts),
                grids[0].clone(),
                float(cosines[0]) + self._offset,
                float(grids[1:].abs().amax((1, 2)).mean()),
                presence.clone(),
                plan.model_name,
                plan.settings.method,
                described,
            )
