"""A model's cosine split by layer and head, and by place into CHILI's three maps."""

import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from PIL import Image
from torch import Tensor

from unghost._utils.claims import Writers, write_numbered
from unghost._utils.errors import UnghostError
from unghost.attribution.array_files import write_npz
from unghost.attribution.explanation import named
from unghost.attribution.grids import median
from unghost.attribution.head_weights import HOW_TO_FIT, HeadWeights
from unghost.attribution.methods.chili import head_maps, weighted_sum
from unghost.attribution.osp import Removed
from unghost.attribution.picture_files import require_folder
from unghost.attribution.plan import Scores
from unghost.attribution.presence import SEEN
from unghost.attribution.queries import EmbeddingPlan
from unghost.attribution.views import ViewEncoder
from unghost.models.runtime import plain_computation
from unghost.models.vit.encoder import DualEncoder
from unghost.models.vit.shares import layers_and_heads, shares
from unghost.models.vit.trace import Trace

FORMAT, FORMAT_VERSION = "unghost-decomposition", 1
_SETTINGS = ("osp", "size", "template", "paper", "presence", "queries")


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition:
    """For each prompt, `cosine` is the sum of all its `heads`, its `mlps` and its `constant`.

    Tensors are float32 and on the CPU, and all but `presence` are shares of the cosine. SigLIP
    has one layer here, its pooler.
    """

    image: Image.Image
    """The photo as it was read: upright and RGB."""
    prompts: list[str]
    texts: list[str]
    """What went into the template for each prompt, as far as the text window holds it."""
    removed: list[list[Removed]]
    """Per prompt, what OSP projected out, if it was asked for."""
    presence: Tensor
    """[prompts] in 0..1: whether the model sees the prompt in the image at all."""
    cosine: Tensor
    """[prompts]: the model's own or, with OSP, that of what is left of the prompt."""
    heads: Tensor
    """[prompts, layers, heads]: what each head reads from all tokens."""
    class_token: Tensor
    """[prompts, layers, heads]: the part of `heads` from the class token itself and registers."""
    mlps: Tensor
    """[prompts, layers]."""
    constant: Tensor
    """[prompts]: of the class embedding, and the biases that belong to no head."""
    filtered_grids: Tensor
    """[prompts, h, w]: the sum of the heads' median-filtered maps, which is object plus context."""
    pseudo_register_grids: Tensor
    """[prompts, h, w]: what the median took out, such as the spikes of high-norm tokens."""
    model: str
    _object_grids: Tensor | None
    _described: dict[str, Any]

    @property
    def object_grids(self) -> Tensor:
        """[prompts, h, w]: CHILI's raw maps, the filtered maps under the fitted head weights."""
        if self._object_grids is None:
            raise UnghostError(f"The object and context maps need head weights: {HOW_TO_FIT}")
        return self._object_grids

    @property
    def context_grids(self) -> Tensor:
        """[prompts, h, w]: the rest of the filtered maps."""
        return self.filtered_grids - self.object_grids

    @property
    def seen(self) -> Tensor:
        """[prompts] bool: whether `presence` is at least one half."""
        return self.presence >= SEEN

    @property
    def grids(self) -> dict[str, Tensor]:
        """By name, the maps that add up to what the heads read from the patches."""
        parts = {"filtered": self.filtered_grids}
        if self._object_grids is not None:
            parts = {"object": self.object_grids, "context": self.context_grids}
        return parts | {"pseudo_register": self.pseudo_register_grids}

    @property
    def totals(self) -> dict[str, Tensor]:
        """By name, [prompts]: the sum of each of `grids`, and the rest of `cosine`."""
        parts = self.grids | {"class_token": self.class_token, "mlps": self.mlps}
        sums = {name: part.flatten(1).sum(1) for name, part in parts.items()}
        return sums | {"constant": self.constant}

    def to_dict(self) -> dict[str, Any]:
        """Everything but the maps and `class_token`'s entries, as JSON."""
        totals, seen = self.totals, self.seen.tolist()
        prompts = [
            {
                "prompt": prompt,
                "text": self.texts[i],
                "presence": float(self.presence[i]),
                "seen": seen[i],
                "removed": [entry._asdict() for entry in self.removed[i]],
                "cosine": float(self.cosine[i]),
                "totals": {name: float(total[i]) for name, total in totals.items()},
                "heads": self.heads[i].tolist(),
                "mlps": self.mlps[i].tolist(),
            }
            for i, prompt in enumerate(self.prompts)
        ]
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "width": self.image.width,
            "height": self.image.height,
            "settings": deepcopy(self._described),
            "prompts": prompts,
        }

    def save(
        self, folder: str | os.PathLike[str], *, name: str | os.PathLike[str] = "decomposition"
    ) -> dict[str, Any]:
        """Write a figure, the arrays, and JSON, which is returned.

        `name` is the image's, and gives the files their stem. One that is taken gets -2, -3, ...
        """
        from unghost.attribution.decomposition_figure import draw_png

        require_folder(folder)
        tensors = {n: getattr(self, n) for n in ("cosine", "heads", "class_token", "mlps")}
        tensors |= {"constant": self.constant} | {f"{n}_grids": g for n, g in self.grids.items()}
        arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
        figure = draw_png(self, dpi=150)
        files: Writers = {
            "figure": (".png", lambda stream: stream.write(figure)),
            "arrays": (".npz", lambda stream: write_npz(stream, arrays)),
        }
        summary = self.to_dict() | {"image": os.fspath(name)}
        return write_numbered(folder, Path(name).stem, files, summary)

    def _repr_png_(self) -> bytes:
        from unghost.attribution.decomposition_figure import draw_png  # matplotlib is slow

        return draw_png(self, dpi=100)

    def __repr__(self) -> str:
        first = zip(map(named, self.prompts[:8], self.texts), self.cosine.tolist(), strict=False)
        said = ", ".join(f"{name}: {cosine:.4f}" for name, cosine in first)
        return f"Decomposition(cosine={{{said}{', ...' * (len(self.prompts) > 8)}}})"


class Decomposer:
    """The text side of `decompose`, worked out once for any number of images."""

    def __init__(
        self, model: DualEncoder, plan: EmbeddingPlan, weights: HeadWeights | None
    ) -> None:
        """`plan` gives the queries and their presence. Its maps are not used."""
        self._plan, self._weights, self._shape = plan, weights, layers_and_heads(model.tower())
        self._encode = ViewEncoder(model, [plan.layout], self._shape[0], paper=plan.settings.paper)
        self._described = {k: v for k, v in plan.describe().items() if k in _SETTINGS}
        self._described["head_weights"] = weights and weights.checksum

    def __call__(self, images: Sequence[Image.Image]) -> Iterator[Decomposition]:
        """From one forward pass. Each result is a copy, so it does not keep the batch alive."""
        plan, activations = self._plan, self._encode(images)
        presence = cast(Scores, plan.apply(activations).cpu().scores).presence
        with plain_computation(activations.features.device):
            parts = [part.float().cpu() for part in self._parts(cast(Trace, activations.features))]
        removed = plan.projection.removed if plan.projection else [[] for _ in plan.prompts]
        for i, image in enumerate(images):
            cosine, heads, class_token, mlps, constant, filtered, spikes, weighted = (
                part[i].clone() for part in parts
            )
            yield Decomposition(
                image,
                list(plan.prompts),
                list(plan.texts),
                list(map(list, removed)),
                presence[i].clone(),
                cosine,
                heads,
                class_token,
                mlps,
                constant,
                filtered,
                spikes,
                plan.model_name,
                weighted if self._weights else None,
                self._described,
            )

    def _parts(self, trace: Trace) -> list[Tensor]:
        """Each starts with [views, prompts]."""
        embedding, split = trace.embedding(), shares(trace)
        queries, prefix = self._plan.queries.to(embedding), len(trace.tower.stem.prefix)
        heads, class_token = queries.new_zeros(2, len(trace), *self._shape, len(queries))
        filtered, spikes, weighted = queries.new_zeros(3, len(trace), *trace.grid, len(queries))
        weights = queries.new_tensor(self._weights.values) if self._weights else None
        for layer, some, of_tokens in split.of_tokens(queries[None]):
            heads[:, layer, :, some] = of_tokens.sum(2)
            class_token[:, layer, :, some] = of_tokens[:, :, :prefix].sum(2)
            medians = median(maps := head_maps(trace, of_tokens))
            filtered[..., some] += medians.sum(1)
            spikes[..., some] += (maps - medians).sum(1)
            if weights is not None:
                weighted[..., some] += weighted_sum(weights[layer], medians)
        heads, class_token, *grids = (
            each.movedim(-1, 1).contiguous()
            for each in (heads, class_token, filtered, spikes, weighted)
        )
        rest = split.of_mlps(queries[None]), split.constant(queries[None])
        return [embedding @ queries.T, heads, class_token, *rest, *grids]
