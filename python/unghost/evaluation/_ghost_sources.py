"""What caused a ghost, and where: the signed map of each removed distractor (Eq. 47)."""

import io
import os
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unghost._utils.errors import UnghostError
from unghost._utils.storage import make_folder, write_atomically, write_json
from unghost.attribution.explainer import Explainer
from unghost.attribution.options import Options
from unghost.attribution.plan import as_prompts
from unghost.attribution.projection import Removed
from unghost.attribution.views import encode
from unghost.data.images import ImageLike, load_image

JSON_FILE = "sources.json"
FILES = (JSON_FILE, "sources.npz", "sources.png")


@dataclass(frozen=True, eq=False, repr=False)
class GhostSources:
    """`total` is `sources.sum(0) + remainder`; for CheferCAM's rollout, only nearly so.

    Maps are signed and raw: for a rectified method, what its ReLU is given.
    """

    image: Image.Image
    prompt: str
    removed: list[Removed]
    total: Tensor
    """[h, w]: the plain prompt's map."""
    sources: Tensor
    """[removed, h, w]: each distractor's map times its coefficient."""
    remainder: Tensor
    """[h, w]: the map of what OSP keeps."""

    def to_dict(self) -> dict[str, Any]:
        """Each distractor's `share` of the plain map's variation over the image."""
        total = self.total - self.total.mean()

        def share(part: Tensor) -> float:
            return float((part * total).sum() / total.square().sum()) if total.any() else 0.0

        sources = zip(self.removed, self.sources, strict=True)
        return {
            "format": "unghost-ghost-sources",
            "format_version": 1,
            "prompt": self.prompt,
            "sources": [entry._asdict() | {"share": share(part)} for entry, part in sources],
            "remainder_share": share(self.remainder),
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write sources.json, sources.npz and sources.png."""
        path, arrays = make_folder(folder), io.BytesIO()
        np.savez(arrays, total=self.total, sources=self.sources, remainder=self.remainder)
        write_json(path / JSON_FILE, self.to_dict())
        write_atomically(path / "sources.npz", arrays.getvalue())
        write_atomically(path / "sources.png", self._repr_png_())

    def _repr_png_(self) -> bytes:
        from unghost.evaluation._leakage_plots import signed_maps

        panels = [(f"{self.prompt}: plain", self.total), ("kept by OSP", self.remainder)]
        for (word, coefficient), part in zip(self.removed, self.sources, strict=True):
            panels.append((f"{coefficient:+.2f} {word}", part))
        return signed_maps(self.image, panels)


def ghost_sources(
    explainer: Explainer, image: ImageLike, prompt: str, **options: Unpack[Options]
) -> GhostSources:
    """Split one prompt's plain map. The options are those of `Explainer.explain`."""
    prompts = as_prompts([prompt])
    if options.get("scale") not in (None, "raw") or options.get("threshold") is not None:
        raise UnghostError("Signed maps are always raw: leave out scale and threshold.")
    picture, settings = load_image(image), explainer._settings(options)
    plan = explainer._text_plan(prompts, settings)
    if plan.projection is None:
        raise UnghostError("The sources of a ghost are the distractors of OSP: leave OSP on.")
    (removed,), target = plan.projection.removed, plan.targets.float().cpu()
    words, space = [word for word, _ in removed], explainer._space(settings.template)
    atoms = space.embed(words) if words else target[:0]
    parts = torch.tensor([coefficient for _, coefficient in removed])[:, None] * atoms
    queries = torch.cat([target, target - parts.sum(0), parts])

    (scene,) = encode(explainer._encoder, [picture], [plan.layout])
    maps = plan.raw_maps(scene, queries)
    if not plan.method.linear:
        maps = maps - plan.raw_maps(scene, -queries)  # ReLU(x) - ReLU(-x) = x
    return GhostSources(picture, prompt, removed, maps[0], maps[2:], maps[1])
