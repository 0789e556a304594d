"""A run from start to finish: what is asked, what is left, and the shards as they come."""

import json
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from itertools import accumulate, groupby, islice
from operator import itemgetter
from typing import Unpack

from unghost._utils import checks, cluster
from unghost._utils.errors import UnghostError
from unghost._utils.lock import exclusive
from unghost._utils.loops import batched
from unghost._utils.storage import Location, Storage
from unghost.attribution import presence
from unghost.attribution.competition import part_prompts
from unghost.attribution.explainer import Explainer
from unghost.attribution.methods import DEFINITIONS
from unghost.attribution.plan import MAX_RUN_PROMPTS, Plan, as_prompts
from unghost.attribution.presets import Options
from unghost.attribution.segmentation import as_contenders
from unghost.data import labels
from unghost.data.sources import Item, Reader, Source, open_source, readers
from unghost.data.sources.items import is_compressed
from unghost.data.strangers import warn_of_strangers
from unghost.data.truth import Truth
from unghost.dictionary import Dictionary, default_vocabulary, to_json
from unghost.models.base import ImageModel, portable
from unghost.runs import files, manifest, shards
from unghost.runs.completion import complete
from unghost.runs.folder import Run
from unghost.runs.matching import why_unreadable
from unghost.runs.questions import Questions
from unghost.runs.resume import Remainder
from unghost.runs.stamps import Stamps
from unghost.runs.worker import Orders, Task, Worker

_MOST_BYTES_A_PARCEL = 2**28
_MOST_IMAGES_A_SHARD, _MOST_BYTES_A_SHARD, _BYTES_A_ROW = 256, 2**27, 100


def run(
    explainer: Explainer,
    images: Location | Iterable[Location],
    prompts: str | Iterable[str] | None = None,
    *,
    out: Location,
    image_root: Location | None = None,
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
        images: A folder, a glob, a list of paths, a manifest, a COCO file or WebDataset shards.
        prompts: For every image, besides any of its own in a manifest. By default, the labels.
        out: A folder, or a URL that fsspec or pyarrow writes.
        image_root: Where the images of a manifest or a COCO file are, if not beside it.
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
    for name, flag in {"segment": segment, "prune": prune}.items():
        if not isinstance(flag, bool):
            raise UnghostError(f"{name} must be True or False, not {flag!r}.")
    segment = segment or within is not None
    job = _Job(prune, keep_maps, segment, within, shard_size, batch_size, memory_mb, ray, workers)
    source = open_source(images, image_root=image_root, folder_labels=folder_labels)
    return job.run(explainer, source, prompts, Storage(out), options)


@dataclass(frozen=True)
class _Job:
    prune: bool
    keep_maps: int | None
    segment: bool
    within: str | None
    shard_size: int | None
    batch_size: int | None
    memory_mb: int | None
    ray: bool | str
    workers: int | None

    def __post_init__(self) -> None:
        for name in ("keep_maps", "shard_size", "batch_size", "memory_mb"):
            if (value := getattr(self, name)) is not None:
                least = 0 if name == "keep_maps" else 1
                object.__setattr__(self, name, checks.whole_number(value, name, least))
        cluster.check(self.ray, self.workers)

    def run(
        self,
        explainer: Explainer,
        source: Source,
        prompts: str | Iterable[str] | None,
        storage: Storage,
        options: Options,
    ) -> Run:
        shared, every = _prompts(source, prompts)
        parts: list[str] = []
        if self.within is not None:
            parts = _parts(source, shared, self.within)
            shared = every = part_prompts(parts, labels.prompt_text(self.within))
        truth = _truth(source, every, parts)
        # Before the lock, whose file would be the only change to the folder.
        _resumable(storage, files.earlier_run(storage), shared, self.within)
        with exclusive(storage) as check_lock:
            earlier = files.earlier_run(storage)
            stored, known = _resumable(storage, earlier, shared, self.within), Stamps(storage)
            questions = Questions(every, len(shared), truth)
            left = Remainder(storage, earlier or manifest.BLANK, source, questions, known)
            if not self.prune:
                left.require_no_loss()
            # The first use of the model, which may load here: all else has been checked.
            plan = self._plan(explainer, every, options)
            stores = {"keep_maps": self.keep_maps, "segment": self.segment, "within": self.within}
            asked = _describe(explainer.adapter, plan, len(shared)) | stores
            check_model = explainer.adapter.guard()
            if stored:
                manifest.require_same(storage, stored, asked)
            listing = {
                "root": source.root,
                "listed": len(source.items),
                "unlisted": [vars(each) for each in source.skipped],
                "classes": list(source.classes),
                "texts": asked["texts"],
                "skipped_checksum": None,
            }
            if stored:
                listing["model"] = manifest.model_from_now_on(stored, asked)
            left.reconcile((stored or asked) | listing, check_lock)
            known.save()

            rows = len(shared) + max(len(item.prompts) for item in source.items)
            memory = self.memory_mb and self.memory_mb * 2**20
            orders = Orders(
                len(shared),
                rows,
                self.keep_maps,
                self.batch_size,
                memory,
                segment=self.segment,
                parts=parts,
                truth=truth,
                schema=shards.SCHEMAS[stored["format_version"]] if stored else shards.SCHEMA,
            )
            make = partial(self._shards, explainer.adapter, plan, orders, source.root, left)
            return complete(storage, source, left, make, known, check_lock, check_model)

    def _plan(self, explainer: Explainer, prompts: list[str], options: Options) -> Plan:
        settings = explainer.settings(options)
        if not self.segment:
            return explainer.plan(prompts, settings)
        if settings.method != "densecam":
            raise UnghostError(
                f"Label maps need densecam, on CLIP or SigLIP, and the method is "
                f"{settings.method}: change it, or leave out --segment and --within."
            )
        return explainer.embedding_plan(prompts, settings).competing()

    def _shards(
        self,
        model: ImageModel,
        plan: Plan,
        orders: Orders,
        root: str,
        left: Remainder,
        advance: Callable[[int], None],
    ) -> Generator[shards.Shard]:
        # One reader for all the tasks, which passes through a compressed tar once.
        reads = readers(root, left.items)
        groups = batched(left.items, self.shard_size or self._shard_size(plan, orders.most_rows))
        if not self.ray:
            tasks = map(Task, left.free_numbers(), groups)
            yield from Worker(model, plan, orders).make_shards(tasks, reads, advance)
            return
        # Workers send each shard back, so a lost or orphaned one can never write to the folder.
        sent: dict[int, tuple[Task, list[Reader]]] = {}
        parcels = (
            sent.setdefault(task.number, (task, list(islice(reads, len(task.items)))))
            for task in map(Task, left.free_numbers(), _light(root, groups))
        )
        there = portable(model)
        start = partial(_start_worker, there.load, plan, orders)
        made = cluster.spread(
            start, parcels, ray=self.ray, workers=self.workers, device=there.device, ordered=False
        )
        with closing(made):
            for shard in made:
                task, own_reads = sent.pop(shard.number)
                bad = {each.item: each.reason for each in shard.ledger.skipped}
                for item, read in zip(task.items, own_reads, strict=True):
                    if item.id in bad and not why_unreadable(item, read):
                        raise cluster.unreadable_there(item.id, bad[item.id])
                yield shard
                advance(len(task.items))

    def _shard_size(self, plan: Plan, rows: int) -> int:
        maps = rows if self.keep_maps is None else min(rows, self.keep_maps)
        per_image = rows * _BYTES_A_ROW + maps * math.prod(plan.layout.merged) * 2
        return max(1, min(_MOST_IMAGES_A_SHARD, _MOST_BYTES_A_SHARD // per_image))


def _resumable(
    storage: Storage, earlier: manifest.Manifest | None, prompts: list[str], within: str | None
) -> manifest.Manifest | None:
    """A run that has no shard has nothing to lose, so other settings may replace it."""
    if not (earlier and shards.finished(storage)):
        return None
    manifest.require_resumable(storage, earlier, presence.DEFINITION, DEFINITIONS)
    manifest.require_same_prompts(storage, earlier, prompts, within)
    return earlier


def _light(root: str, groups: Iterable[Sequence[Item]]) -> Iterator[Sequence[Item]]:
    """A compressed tar's images travel with their task, so large ones go a few at a time."""
    travels = cache(lambda file: is_compressed(os.path.join(root, file)))
    for items in groups:
        sizes = accumulate(i.span[1] if i.span and travels(i.file) else 0 for i in items)
        numbered = zip((size // _MOST_BYTES_A_PARCEL for size in sizes), items, strict=True)
        yield from ([item for _, item in some] for _, some in groupby(numbered, itemgetter(0)))


def _start_worker(load: Callable[[], ImageModel], plan: Plan, orders: Orders) -> Worker:
    return Worker(load(), plan, orders)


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
    identity = model.identity()
    return {
        "format": manifest.FORMAT,
        "format_version": manifest.FORMAT_VERSION,
        "unghost": version("unghost"),
        "model": {
            "name": model.name,
            "revision": model.revision,
            "dtype": str(model.dtype).removeprefix("torch."),
            "fingerprint": identity.fingerprint,
            "behaviour": identity.record(),
        },
        "settings": plan.describe(),
        "definition": DEFINITIONS[plan.settings.method],
        "prompts": plan.prompts[:shared],
        "texts": plan.changed_texts,
        "distractors": to_json(words) if isinstance(words, Dictionary) else words,
        "vocabulary": shards.checksum(json.dumps(default_vocabulary()).encode()),
        "removed": dict(zip(plan.prompts[:shared], removed, strict=False)),
    }
