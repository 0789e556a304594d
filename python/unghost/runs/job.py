"""A run: the job of measuring every prompt on every image."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Unpack

from unghost._utils import checks
from unghost._utils.errors import UnghostError
from unghost._utils.storage import Location, Storage
from unghost.attribution import presence
from unghost.attribution.competition import part_prompts
from unghost.attribution.explainer import Explainer
from unghost.attribution.methods import DEFINITIONS
from unghost.attribution.plan import MAX_RUN_PROMPTS, Plan, as_prompts
from unghost.attribution.presets import Options
from unghost.attribution.segmentation import as_contenders
from unghost.data import labels
from unghost.data.query import require_own_names
from unghost.data.sources import Columns, Source, SourceLike, open_source
from unghost.data.strangers import warn_of_strangers
from unghost.data.truth import Truth
from unghost.dictionary import Dictionary, default_vocabulary, to_json
from unghost.models.base import ImageModel
from unghost.runs import manifest, shards
from unghost.runs.driver import Job, Prepared, Schedule, describe_model
from unghost.runs.folder import Run
from unghost.runs.questions import Questions
from unghost.runs.worker import Orders, Worker

_MOST_IMAGES_A_SHARD, _MOST_BYTES_A_SHARD, _BYTES_A_ROW = 256, 2**27, 100


def run(
    explainer: Explainer,
    images: SourceLike,
    prompts: str | Iterable[str] | None = None,
    *,
    out: Location,
    image_root: Location | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    folder_labels: bool = False,
    prune: bool = False,
    keep_maps: int | None = None,
    segment: bool = False,
    within: str | None = None,
    shard_size: int | None = None,
    batch_size: int | None = None,
    memory_mb: int | None = None,
    ray: bool | str = False,
    workers: int | None = None,
    **options: Unpack[Options],
) -> Run:
    """Measure every prompt on every image. The same call resumes, and follows the input.

    Args:
        explainer: The model.
        images: A folder, a glob, a list of paths, a manifest, a COCO file, or WebDataset or Parquet
            shards, here or at a URL; or an object of the datasets library.
        prompts: For every image, besides any of its own in a manifest. By default, the labels.
        out: A folder, or a URL that fsspec or pyarrow writes.
        image_root: Where the images of a manifest or a COCO file are, if not beside it.
        image_column: For Parquet with images and for objects, where the columns' names do not tell.
        label_column: Likewise.
        folder_labels: Label each image with the name of its top folder.
        prune: Drop the rows of finished images that the input no longer has, and do not refuse.
        keep_maps: Store the maps of only this many prompts for each image, the most present.
        segment: Also store each image's label map, in which its prompts compete for the cells.
        within: Store label maps of the prompts as parts of this whole, such as "person".
        shard_size: Images in a shard, which is the most that a kill can cost. By default 256, or
            fewer where that many would take over 128 MiB.
        batch_size: Images in a forward pass. By default, what suits the device's memory.
        memory_mb: The working memory after the forward pass. By default 1024 on a CPU, and an
            eighth of a GPU's.
        ray: Spread the shards over a Ray cluster: `True`, or an address.
        workers: How many actors. By default one for each GPU, or else each node.
        **options: As for `Explainer.explain`.
    """
    if not isinstance(explainer, Explainer):
        raise UnghostError("run takes the model first: unghost.Explainer.from_pretrained(name).")
    checks.flag(segment, "segment")
    segment = segment or within is not None
    keep_maps = checks.whole_number_or_none(keep_maps, "keep_maps", 0)
    schedule = Schedule(prune, shard_size, ray, workers)
    batch_size = checks.whole_number_or_none(batch_size, "batch_size")
    memory_mb = checks.whole_number_or_none(memory_mb, "memory_mb")
    columns = Columns(image_column, label_column)
    source = open_source(
        images, image_root=image_root, folder_labels=folder_labels, columns=columns
    )
    storage, (shared, every) = Storage(out), _prompts(source, prompts)
    parts: list[str] = []
    if within is not None:
        parts = _parts(source, shared, within)
        shared = every = part_prompts(parts, labels.prompt_text(within))
    truth = _truth(source, every, parts)
    rows = len(shared) + max(len(item.prompts) for item in source.items)
    memory = memory_mb and memory_mb * 2**20
    orders = Orders(len(shared), rows, keep_maps, batch_size, memory, segment, parts, truth)
    job = _PromptJob(explainer, options, every, within, orders)
    schedule.carry_out(job, Questions(every, len(shared), truth), source, storage)
    return Run(storage, source.root)


@dataclass(frozen=True)
class _PromptJob(Job):
    explainer: Explainer
    options: Options
    prompts: list[str]
    within: str | None
    orders: Orders
    format = manifest.FORMAT

    def require_resumable(self, storage: Storage, stored: manifest.Manifest) -> None:
        manifest.require_resumable(storage, stored, presence.DEFINITION, DEFINITIONS)
        shared = self.prompts[: self.orders.shared]
        manifest.require_same_prompts(storage, stored, shared, self.within)

    def prepare(self, stored: manifest.Manifest | None) -> Prepared:
        plan, orders = self._plan(), self.orders
        model = self.explainer.adapter
        stores = {"keep_maps": orders.keep_maps, "segment": orders.segment, "within": self.within}
        asked = _describe(model, plan, orders.shared) | stores
        if stored:
            orders = replace(orders, schema=shards.SCHEMAS[stored["format_version"]])
        worker = partial(Worker, plan=plan, orders=orders)
        return Prepared(model, asked, worker, self._shard_size(plan), {"texts": asked["texts"]})

    def _plan(self) -> Plan:
        explainer, prompts = self.explainer, self.prompts
        settings = explainer.settings(self.options)
        if not self.orders.segment:
            return explainer.plan(prompts, settings)
        if settings.method != "densecam":
            raise UnghostError(
                f"Label maps need densecam, on CLIP or SigLIP, and the method is "
                f"{settings.method}: change it, or leave out --segment and --within."
            )
        return explainer.embedding_plan(prompts, settings).competing()

    def _shard_size(self, plan: Plan) -> int:
        rows, kept = self.orders.most_rows, self.orders.keep_maps
        maps = rows if kept is None else min(rows, kept)
        per_image = rows * _BYTES_A_ROW + maps * math.prod(plan.layout.merged) * 2
        return max(1, min(_MOST_IMAGES_A_SHARD, _MOST_BYTES_A_SHARD // per_image))


def _prompts(source: Source, given: str | Iterable[str] | None) -> tuple[list[str], list[str]]:
    """Those for every image; and those followed by all that are some image's own."""
    own = dict.fromkeys(prompt for item in source.items for prompt in item.prompts)
    shared = as_prompts(given) if given is not None else []
    if given is None and not own:
        shared = list(labels.class_names(source.classes))
    if not shared and (bare := next((i for i in source.items if not i.prompts), None)):
        raise UnghostError(
            f"There are no prompts{f' for {bare.id!r}' if own else ''}: give -p cat, or "
            "--prompts-file FILE, or a manifest with a prompt in every row."
        )
    require_own_names([*shared, *own])
    shared = list(dict.fromkeys(shared))
    return shared, as_prompts(dict.fromkeys([*shared, *own]).keys(), MAX_RUN_PROMPTS)


def _parts(source: Source, parts: list[str], whole: str) -> list[str]:
    if own := next((item for item in source.items if item.prompts), None):
        raise UnghostError(
            f"within takes one list of parts for all images, and {own.id!r} has prompts of its "
            "own: list the images without prompts, and give the parts with -p."
        )
    return list(dict.fromkeys(map(labels.prompt_text, as_contenders(parts, whole))))


def _truth(source: Source, prompts: list[str], parts: list[str]) -> Truth:
    truth = Truth(source.classes, prompts, parts)
    if any(item.labels is not None for item in source.items):
        consequence = "`labelled` is null there, and no hit counts as a hallucination"
        warn_of_strangers(truth.strangers, source.classes, consequence)
    return truth


def _describe(model: ImageModel, plan: Plan, shared: int) -> manifest.Manifest:
    words = plan.settings.osp and plan.settings.osp.distractors
    removed = plan.projection.removed if plan.projection else []
    return {
        "format": manifest.FORMAT,
        "format_version": manifest.FORMAT_VERSION,
        "unghost": version("unghost"),
        "model": describe_model(model),
        "settings": plan.describe(),
        "definition": DEFINITIONS[plan.settings.method],
        "prompts": plan.prompts[:shared],
        "texts": plan.changed_texts,
        "distractors": to_json(words) if isinstance(words, Dictionary) else words,
        "vocabulary": shards.checksum(json.dumps(default_vocabulary()).encode()),
        "removed": dict(zip(plan.prompts[:shared], removed, strict=False)),
        **({"head_weights": weights.values} if (weights := plan.settings.head_weights) else {}),
    }
