"""A label for each pixel, from prompts that compete for it."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unghost._utils.claims import Writers, write_numbered
from unghost._utils.errors import UnghostError, UnghostWarning
from unghost.attribution import competition
from unghost.attribution.explanation import MAX_MAP_VALUES, named
from unghost.attribution.grids import resize
from unghost.attribution.picture_files import as_png, for_each_prompt, mask_image, require_folder
from unghost.attribution.plan import as_prompts, view_encoder
from unghost.attribution.presence import SEEN
from unghost.attribution.queries import EmbeddingPlan
from unghost.attribution.regions import Region, ranked, regions
from unghost.data.labels import prompt_text
from unghost.models.base import ImageModel

FORMAT, FORMAT_VERSION = "unghost-segmentation", 1
MAX_LABELS = 2**16 - 1  # what a PNG can hold beside "none"
SAVED_SIDE = 2048  # pixels, at most, of an overlay that is saved only as a preview


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation:
    """Which prompt, if any, each pixel shows. Tensors are on the CPU, wherever the model ran."""

    image: Image.Image
    """The photo as it was read: upright and RGB."""
    prompts: list[str]
    texts: list[str]
    """What went into the template for each prompt, as far as the text window holds it."""
    leads: Tensor
    """[prompts, h, w], at the model's resolution: how far each prompt is ahead of "none"."""
    presence: Tensor
    """[prompts] in 0..1: whether the model sees the prompt in the image at all."""
    rivals: list[str | None]
    """Per prompt that is not seen, the look-alike that the model sees there; else `None`."""
    within: str | None
    model: str
    _described: dict[str, Any]

    @property
    def seen(self) -> Tensor:
        """[prompts] bool: whether `presence` is at least one half."""
        return self.presence >= SEEN

    @cached_property
    def labels(self) -> Tensor:
        """[H, W] integers, at the image's own size: an index into `prompts`, or -1 for none."""
        return competition.label_map(self.leads, (self.image.height, self.image.width))

    @cached_property
    def masks(self) -> Tensor:
        """[prompts, H, W] bool: each prompt's pixels. Made on first use."""
        count, (width, height) = len(self.prompts), self.image.size
        if count * width * height > MAX_MAP_VALUES:
            raise UnghostError(
                f"Masks of {width} x {height} for {count:,} prompts are over the limit of "
                f"{MAX_MAP_VALUES:,} values: take one at a time, as `labels == index`."
            )
        return self.labels == torch.arange(count, device="cpu")[:, None, None]

    @cached_property
    def areas(self) -> Tensor:
        """[prompts]: how many pixels each has."""
        counts = torch.zeros(len(self.prompts) + 1, dtype=torch.int64, device="cpu")
        for some in self.labels.flatten().split(2**22):
            counts += torch.bincount(some.long() + 1, minlength=len(counts))
        return counts[1:]

    @cached_property
    def boxes(self) -> list[Region]:
        """One for each connected region but specks, the highest score first."""
        return ranked(self.regions(), self.image.size)

    def regions(self) -> Iterator[tuple[Region, np.ndarray]]:
        """Every connected region, with its pixels within its box.

        Its score is the prompt's greatest lead over "none" there.
        """
        for index in self.areas.nonzero()[:, 0].tolist():
            lead = resize(self.leads[index], (self.image.height, self.image.width)).numpy()
            yield from regions(self.prompts[index], index, self.labels.numpy() == index, lead)

    def overlay(self, *, label: bool = True, boxes: bool = False) -> Image.Image:
        """The photo at its own size, in grey, with each prompt's pixels coloured.

        Args:
            label: Write each prompt on its largest region, and those with none in a corner.
            boxes: Outline the `boxes`.
        """
        from unghost.attribution.segmentation_figure import overlay  # matplotlib is slow to import

        return overlay(self, label=label, boxes=boxes)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the pixels, as JSON."""
        keys = "prompt", "text", "presence", "seen", "rival", "area"
        presence, seen, areas = (each.tolist() for each in (self.presence, self.seen, self.areas))
        rows = zip(self.prompts, self.texts, presence, seen, self.rivals, areas, strict=True)
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "width": self.image.width,
            "height": self.image.height,
            "settings": deepcopy(self._described),
            "within": self.within,
            "prompts": [dict(zip(keys, row, strict=True)) for row in rows],
            "boxes": [region.to_dict() for region in self.boxes],
        }

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str | os.PathLike[str] = "segmentation",
        overlays: bool = True,
        masks: bool = False,
        boxes: bool = False,
    ) -> dict[str, Any]:
        """Write the labels and the overlay as PNG, and JSON, which is returned.

        Args:
            folder: Nothing in it is overwritten.
            name: The image's, which gives the files their stem. One that is taken gets -2, -3, ...
            overlays: Write the overlay at the photo's size. Otherwise a large one is shrunk.
            masks: Write each prompt's mask as a PNG too.
            boxes: Outline the boxes in the overlay.
        """
        from unghost.attribution.segmentation_figure import label_image, overlay

        require_folder(folder)
        longest = None if overlays else SAVED_SIDE
        files: Writers = {
            "labels": (".labels.png", as_png(lambda: label_image(self))),
            "overlay": (".png", as_png(lambda: overlay(self, longest, boxes=boxes))),
        }
        if masks:
            labels = self.labels.numpy()
            cut = for_each_prompt("mask", self.prompts, lambda i: mask_image(labels == i))
            files = {**files, **cut}
        summary = self.to_dict() | {"image": os.fspath(name)}
        return write_numbered(folder, Path(name).stem, files, summary)

    def _repr_png_(self) -> bytes:
        from unghost.attribution.segmentation_figure import draw_png

        return draw_png(self)

    def __repr__(self) -> str:
        shares = self.areas / self.labels.numel()
        won = [i for i in shares.argsort(descending=True, stable=True).tolist() if shares[i]]
        parts = [f"{named(self.prompts[i], self.texts[i])}: {shares[i]:.1%}" for i in won[:8]]
        parts += ["..."] if len(won) > len(parts) else []
        none = 1 - int(self.areas.sum()) / self.labels.numel()
        return f"Segmentation({', '.join([*parts, f'none: {none:.1%}'])})"


def as_contenders(prompts: str | Iterable[str], within: str | None) -> list[str]:
    """The prompts, checked as far as they can be without a model."""
    listed = as_prompts(prompts, MAX_LABELS)
    if within is None:
        return listed
    if not isinstance(within, str) or not within.strip():
        raise UnghostError(f"within must name one whole, such as 'person', not {within!r:.60}.")
    if _key(within) in map(_key, listed):
        raise UnghostError(f"{within!r:.60} cannot be a part of itself: take it off the prompts.")
    return listed


def _key(prompt: str) -> str:
    return prompt_text(prompt).casefold()


class Segmenter:
    """The text side of `segment`, worked out once for any number of images."""

    def __init__(
        self,
        model: ImageModel,
        plan_for: Callable[[list[str]], EmbeddingPlan],
        prompts: list[str],
        within: str | None,
    ) -> None:
        self._prompts, self._within = prompts, within
        # A repeat stays out of the contest, where it would take the lead from its twin.
        firsts: dict[str, int] = {}
        first = [firsts.setdefault(_key(p), i) for i, p in enumerate(self._prompts)]
        self._rows = np.unique(first, return_inverse=True)[1].tolist()
        self._repeats = [i for i, earlier in enumerate(first) if earlier != i]
        if self._repeats:
            some = ", ".join(f"{self._prompts[i]!r:.40}" for i in self._repeats[:5])
            some += f" and {len(self._repeats) - 5} more" if len(self._repeats) > 5 else ""
            message = f"A repeated prompt gets no pixels, since the first takes them: {some}."
            warnings.warn(message, UnghostWarning, stacklevel=4)
        asked = [self._prompts[i] for i in firsts.values()]
        if within is not None:
            asked = competition.part_prompts([prompt_text(p) for p in asked], prompt_text(within))
        self._plan = plan_for(asked).competing()
        self._encode = view_encoder(model, [self._plan], half=True)

    def __call__(self, images: Sequence[Image.Image]) -> Iterator[Segmentation]:
        """From one forward pass. Each result is a copy, so it does not keep the batch alive."""
        plan, rows = self._plan, self._rows
        maps = plan.apply(self._encode(images))
        leads = competition.leads(maps, within=self._within is not None).cpu()
        scores = maps.cpu().scores
        assert scores is not None
        described = {k: v for k, v in plan.describe().items() if k not in ("scale", "threshold")}
        for i, image in enumerate(images):
            own = leads[i, rows]
            own[self._repeats] = -1
            rivals = [None if r < 0 else plan.words[r] for r in scores.rival[i, rows].tolist()]
            yield Segmentation(
                image,
                list(self._prompts),
                [plan.texts[row] for row in rows],
                own,
                scores.presence[i, rows],
                rivals,
                self._within,
                plan.model_name,
                described,
            )
