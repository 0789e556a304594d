"""The result for one image."""

import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost._utils.text import printable, read_as
from unghost.attribution.grids import resize
from unghost.attribution.methods import METHODS
from unghost.attribution.osp import Projection, Removed
from unghost.attribution.plan import Maps, Scores
from unghost.attribution.presence import SEEN
from unghost.attribution.regions import Region, ranked, regions
from unghost.attribution.settings import Settings

MAX_MAP_VALUES = 2**31  # 8 GiB of float32


def check_map_size(prompts: int, image: Image.Image) -> None:
    if (values := prompts * image.width * image.height) > MAX_MAP_VALUES:
        raise UnghostError(
            f"Maps of {image.width} x {image.height} for {prompts:,} prompts would take "
            f"{values / 2**28:,.1f} GiB, over the limit of {MAX_MAP_VALUES >> 28} GiB: use fewer "
            "prompts or a smaller image, or keep to .grids and leave out --full-maps."
        )


def verdict(seen: bool, rival: str | None) -> str:
    """For people: "seen", "not seen", or "not seen; the model prefers dog"."""
    said = "seen" if seen else "not seen"
    return said if rival is None else f"{said}; the model prefers {printable(rival)}"


def named(prompt: str, text: str) -> str:
    """For a repr: 'cat', or 'hot_dog' read as “hot dog”."""
    return f"{prompt!r} {read_as(prompt, text)}".rstrip()


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One map per prompt. Tensors are float32 and on the CPU, wherever the model ran."""

    image: Image.Image
    """The photo as it was read: upright and RGB."""
    prompts: list[str]
    texts: list[str]
    """What went into the template for each prompt, as far as the text window holds it."""
    grids: Tensor
    """[prompts, h, w], at the model's resolution."""
    model: str
    settings: Settings
    projection: Projection | None
    scores: Scores | None
    _described: dict[str, Any]
    _words: Sequence[str]

    @property
    def presence(self) -> Tensor:
        """[prompts] in 0..1: whether the model sees the prompt in the image at all."""
        if self.scores is None:
            raise UnghostError("DAAM says where, not whether: for presence, use CLIP or SigLIP.")
        return self.scores.presence

    @property
    def seen(self) -> Tensor:
        """[prompts] bool: whether `presence` is at least one half."""
        return self.presence >= SEEN

    @property
    def rivals(self) -> list[str | None]:
        """Per prompt that is not seen, the look-alike that the model sees there; else `None`."""
        if self.scores is None:
            raise UnghostError("DAAM says where, not whether: for rivals, use CLIP or SigLIP.")
        return [None if i < 0 else self._words[i] for i in self.scores.rival.tolist()]

    @property
    def similarity(self) -> Tensor:
        """[prompts]: the model's own image-text cosine, before any projection."""
        if self.scores is None:
            raise UnghostError("Stable Diffusion has no image-text cosine: use CLIP or SigLIP.")
        return self.scores.similarity

    @cached_property
    def maps(self) -> Tensor:
        """[prompts, H, W], at the image's own size. Made on first use."""
        return self._upsample(self.grids)

    @cached_property
    def masks(self) -> Tensor:
        """[prompts, H, W] bool: where a map exceeds the threshold. Raw maps are min-maxed first."""
        if self.settings.scale != "raw":
            return self.maps > self.settings.cut
        return self._upsample(self._cut_grids) > self.settings.cut

    @cached_property
    def boxes(self) -> list[Region]:
        """One for each connected region of a mask but specks, the highest score first."""
        return ranked(self.regions(), self.image.size)

    def regions(self, index: int | None = None) -> Iterator[tuple[Region, np.ndarray]]:
        """Every connected region of the masks, or of one, with its pixels within its box.

        Its score is the prompt's presence, times its share of the map's peak.
        """
        for i in range(len(self.prompts)) if index is None else [index]:
            if (peak := float(self._cut_grids[i].max())) > self.settings.cut:
                heat = self._upsample(self._cut_grids[i : i + 1])[0]
                mask = (heat > self.settings.cut).numpy()
                heat *= (1 if self.scores is None else float(self.presence[i])) / peak
                yield from regions(self.prompts[i], i, mask, heat.numpy())

    @cached_property
    def _cut_grids(self) -> Tensor:
        if self.settings.scale != "raw":
            return self.grids
        return METHODS[self.settings.method].rescale(self.grids, "minmax")

    @property
    def removed(self) -> list[list[Removed]]:
        """Per prompt, the (word, coefficient) pairs that OSP projected out, in order of choice."""
        if self.projection is None:
            if self.settings.osp:
                raise UnghostError(
                    "DAAM removes other distractors in each head: there is no one list."
                )
            return [[] for _ in self.prompts]
        return [list(entry) for entry in self.projection.removed]

    def overlay(
        self, prompt: str | int | None = None, *, label: bool = True, boxes: bool = False
    ) -> Image.Image:
        """The photo at its own size, in grey, under one prompt's map.

        Args:
            prompt: One of `prompts`, or its index. It may be left out if there is only one.
            label: Write the prompt and its verdict in a corner.
            boxes: Outline the prompt's `boxes`.
        """
        from unghost.attribution.figure import labelled_overlay  # matplotlib is slow to import

        return labelled_overlay(self, self._index(prompt), label, boxes)

    def _index(self, prompt: object) -> int:
        count = len(self.prompts)
        if prompt is None and count == 1:
            return 0
        if isinstance(prompt, Integral) and -count <= int(prompt) < count:
            return int(prompt) % count
        for names in (self.prompts, self.texts):
            if isinstance(prompt, str) and prompt in names:
                return names.index(prompt)
        some = ", ".join(f"{each!r:.40}" for each in self.prompts[:12]) + ", ..." * (count > 12)
        cause = (
            "An overlay shows one prompt" if prompt is None else f"{prompt!r:.60} was not explained"
        )
        raise UnghostError(f"{cause}: give one of {some}.")

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str | os.PathLike[str] = "explanation",
        overlays: bool = True,
        masks: bool = False,
        boxes: bool = False,
        full_maps: bool | None = None,
    ) -> dict[str, Any]:
        """Write each prompt's overlay, a figure of all, the arrays, and JSON, which is returned.

        Args:
            folder: Nothing in it is overwritten.
            name: The image's, which gives the files their stem. One that is taken gets -2, -3, ...
            overlays: Write the overlays, at the photo's size.
            masks: Write each prompt's mask as a PNG too.
            boxes: List the boxes in the JSON, and outline them in the overlays.
            full_maps: Store `maps` and `masks` among the arrays. By default, if they are small.
        """
        from unghost.attribution.explanation_files import write_explanation

        return write_explanation(
            [self], os.fspath(name), folder, full_maps, overlays=overlays, masks=masks, boxes=boxes
        )

    def to_dict(self) -> dict[str, Any]:
        """Everything but the maps, as JSON."""
        projection = self.projection
        removed = self.removed if projection or not self.settings.osp else None
        seen, rivals = (self.seen.tolist(), self.rivals) if self.scores else (None, None)
        prompts = [
            {
                "prompt": prompt,
                "text": self.texts[i],
                "presence": None if self.scores is None else float(self.scores.presence[i]),
                "seen": seen[i] if seen else None,
                "rival": rivals[i] if rivals else None,
                "similarity": None if self.scores is None else float(self.scores.similarity[i]),
                "peak": float(self.grids[i].max()),
                "removed": [entry._asdict() for entry in removed[i]] if removed else None,
                "stop": projection.stops[i] if projection else None,
            }
            for i, prompt in enumerate(self.prompts)
        ]
        return {
            "model": self.model,
            "width": self.image.width,
            "height": self.image.height,
            "settings": deepcopy(self._described),
            "prompts": prompts,
        }

    def _upsample(self, grids: Tensor) -> Tensor:
        check_map_size(len(grids), self.image)
        return resize(grids, (self.image.height, self.image.width))

    def _repr_png_(self) -> bytes:
        from unghost.attribution.figure import draw_png  # matplotlib is slow to import

        return draw_png([self], dpi=100)

    def __repr__(self) -> str:
        if self.scores is None:
            return f"Explanation({self.settings.method}, {len(self.prompts)} prompts)"
        verdicts = map(verdict, self.seen.tolist(), self.rivals)
        names = map(named, self.prompts[:8], self.texts)
        first = zip(names, self.presence, verdicts, strict=False)
        said = [f"{name}: {score:.2f} ({why})" for name, score, why in first]
        more = ", ..." if len(self.prompts) > len(said) else ""
        return f"Explanation({self.settings.method}, presence={{{', '.join(said)}{more}}})"


def explanations(images: Sequence[Image.Image], maps: Maps) -> Iterator[Explanation]:
    """A batch's maps, image by image. Each is a copy, so that it does not keep the batch alive."""
    maps, plan = maps.cpu(), maps.plan
    for i, (image, grids) in enumerate(zip(images, maps.scaled(), strict=True)):
        yield Explanation(
            image,
            list(plan.prompts),
            list(plan.texts),
            grids.clone(),
            plan.model_name,
            plan.settings,
            plan.projection,
            maps.scores and Scores(*(each[i].clone() for each in maps.scores)),
            plan.describe(),
            plan.words,
        )
