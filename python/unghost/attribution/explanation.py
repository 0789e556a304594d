"""The result for one image."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from PIL import Image
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost._utils.text import printable, read_as
from unghost.attribution.grids import resize
from unghost.attribution.methods import METHODS
from unghost.attribution.osp import Projection, Removed
from unghost.attribution.plan import Maps, Scores
from unghost.attribution.presence import SEEN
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
        stretched = METHODS[self.settings.method].rescale(self.grids, "minmax")
        return self._upsample(stretched) > self.settings.cut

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
