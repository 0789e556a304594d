"""Splits a ghost over the concepts that the image shows: Eq. 44 to 47 of the OSP paper."""

import io
import os
from dataclasses import dataclass, replace
from typing import Any, Unpack, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from unghost._utils.claims import claim_folder
from unghost._utils.errors import UnghostError
from unghost._utils.storage import write_atomically, write_json
from unghost.attribution.explainer import Explainer
from unghost.attribution.osp import DEFAULT_ATOMS, SAME_TEXT_COSINE, Removed, TextSpace
from unghost.attribution.plan import Scores, as_prompts, view_encoder
from unghost.attribution.presence import SEEN
from unghost.attribution.presets import Options
from unghost.attribution.settings import KEY_SPACE, OSP
from unghost.data.images import ImageLike, load_image
from unghost.data.labels import prompt_text
from unghost.data.query import only_texts
from unghost.dictionary import default_vocabulary, distractors_of
from unghost.evaluation.arms import presence_settings
from unghost.models.runtime import plain_computation

FILES = ("sources.json", "sources.npz", "sources.png")


@dataclass(frozen=True, eq=False, repr=False)
class GhostSources:
    """`total` is `sources.sum(0) + remainder`; for CheferCAM's rollout, only nearly so.

    Maps are signed and raw: for a rectified method, what its ReLU is given.
    """

    image: Image.Image
    prompt: str
    text: str
    """What went into the template for the prompt, as far as the text window holds it."""
    removed: list[Removed]
    """Words that the model sees in the image, with their weights in the prompt, largest first."""
    total: Tensor
    """[h, w]: the plain prompt's map."""
    sources: Tensor
    """[removed, h, w]: each word's map times its coefficient."""
    remainder: Tensor
    """[h, w]: the map of what those words leave of the prompt."""
    common: Tensor
    """[h, w]: the part of `remainder` that is the vocabulary's mean, times its coefficient."""
    common_coefficient: float

    def to_dict(self) -> dict[str, Any]:
        """Each part's `share` of the plain map's variation over the image."""
        total = self.total - self.total.mean()

        def share(part: Tensor) -> float:
            return float((part * total).sum() / total.square().sum()) if total.any() else 0.0

        sources = zip(self.removed, self.sources, strict=True)
        return {
            "format": "unghost-ghost-sources",
            "format_version": 2,
            "prompt": self.prompt,
            "text": self.text,
            "sources": [entry._asdict() | {"share": share(part)} for entry, part in sources],
            "remainder_share": share(self.remainder),
            "common": {"coefficient": self.common_coefficient, "share": share(self.common)},
        }

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write sources.json, sources.npz and sources.png."""
        arrays = io.BytesIO()
        names = ("total", "sources", "remainder", "common")
        np.savez(arrays, **{name: getattr(self, name) for name in names})
        with claim_folder(folder, FILES, "ours") as path:
            write_json(path / "sources.json", self.to_dict())
            write_atomically(path / "sources.npz", arrays.getvalue())
            write_atomically(path / "sources.png", self._repr_png_())

    def _repr_png_(self) -> bytes:
        from unghost.evaluation.plots import signed_maps

        panels = [
            (f"{self.text}: plain", self.total),
            ("its own", self.remainder - self.common),
            (f"{self.common_coefficient:+.2f} common to all words", self.common),
        ]
        for (word, coefficient), part in zip(self.removed, self.sources, strict=True):
            panels.append((f"{coefficient:+.2f} {word}", part))
        return signed_maps(self.image, panels)


def ghost_sources(
    explainer: Explainer, image: ImageLike, prompt: str, **options: Unpack[Options]
) -> GhostSources:
    """Split one prompt's plain map over the words that the model sees in the image.

    The options are those of `Explainer.explain`. The distractors of `osp` join the vocabulary as
    candidates, and its `max_atoms` is the most words to name.
    """
    prompts = only_texts(as_prompts([prompt]), "ghost_sources")
    if options.get("scale") not in (None, "raw") or options.get("threshold") is not None:
        raise UnghostError("Signed maps are always raw: leave out scale and threshold.")
    picture, settings = load_image(image), explainer.settings(options)
    if settings.method == "chili":
        raise UnghostError("CHILI's medians do not add up over words: choose another method.")
    plan = explainer.embedding_plan(prompts, replace(settings, osp=None), neighbours=False)
    osp, space = settings.osp or OSP(), explainer.text_space(settings.template)
    if osp.chosen(*KEY_SPACE):
        raise UnghostError("beta and mode are for DAAM on Stable Diffusion: leave them out.")
    # A preset's limit is not taken: it keeps out near words, and those are a ghost's sources.
    limit = getattr(options.get("osp"), "max_cosine", None)
    candidates = _candidates(space, prompt, osp, limit if isinstance(limit, float) else 1)
    survey = None
    if candidates:
        survey = explainer.embedding_plan(candidates, presence_settings(plan), neighbours=False)
    activations = view_encoder(explainer.adapter, [plan, survey or plan])([picture])
    seen: list[str] = []
    if survey:
        scores = cast(Scores, survey.apply(activations).cpu().scores)
        # By evidence, and not by OMP: the words nearest to the prompt are ghosts like itself.
        order = scores.evidence[0].argsort(descending=True, stable=True)
        most = DEFAULT_ATOMS if isinstance(osp.max_atoms, str) else osp.max_atoms
        seen = [candidates[i] for i in order[scores.presence[0, order] >= SEEN][:most].tolist()]

    with plain_computation(torch.device("cpu")):
        target, mean = plan.targets, space.mean[None]
        atoms = space.embed(seen) if seen else target[:0]
        basis = torch.cat([mean, atoms]).double()
        weights = torch.linalg.lstsq(basis.T, target.double().T, driver="gelsd").solution.float()
        common, weights = float(weights[0]), weights[1:]
        ranks = weights[:, 0].argsort(descending=True, stable=True).tolist()
        parts = (weights * atoms)[ranks]
        vectors = torch.cat([target, target - parts.sum(0), common * mean, parts])
    removed = [Removed(seen[i], float(weights[i])) for i in ranks]
    names = [prompt, "remainder", "common", *(word for word, _ in removed)]

    def raw_maps(queries: Tensor) -> Tensor:
        return plan.for_vectors(names, queries).apply(activations).cpu().raw[0]

    maps = raw_maps(vectors)
    if not plan.method.signed:
        maps = maps - raw_maps(-vectors)  # ReLU(x) - ReLU(-x) = x
    (text,) = plan.texts
    return GhostSources(picture, prompt, text, removed, maps[0], maps[3:], maps[1], maps[2], common)


def _candidates(space: TextSpace, prompt: str, osp: OSP, max_cosine: float) -> list[str]:
    """The user's words and the vocabulary, without the prompt in any spelling."""
    words, itself = distractors_of([prompt], osp.distractors or ())[0] or (), prompt_text(prompt)
    by_name = {word.casefold(): word for word in (*default_vocabulary(), *words)}
    by_name.pop(itself.casefold(), None)
    others = list(by_name.values())
    cosines = F.cosine_similarity(space.embed(others, "distractors"), space.embed([itself]))
    kept = (cosines.abs() < min(max_cosine, SAME_TEXT_COSINE)).tolist()
    return [word for word, keep in zip(others, kept, strict=True) if keep]
