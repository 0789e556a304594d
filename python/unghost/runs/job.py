"""A run from start to finish: what is asked, what is left, and the shards as they come."""

import json
import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Unpack

from unghost._utils import checks, cluster
from unghost._utils.errors import UnghostError
from unghost._utils.lock import exclusive
from unghost._utils.loops import progress
from unghost._utils.storage import Location, Storage, csv_bytes
from unghost.attribution import presence
from unghost.attribution.competition import part_prompts
from unghost.attribution.explainer import Explainer
from unghost.attribution.plan import MAX_RUN_PROMPTS, Plan, as_prompts
from unghost.attribution.presets import Options
from unghost.attribution.segmentation import as_contenders
from unghost.data import labels
from unghost.data.sources import Source, open_source
from unghost.data.strangers import warn_of_strangers
from unghost.data.truth import Truth
from unghost.dictionary import Dictionary, default_vocabulary, to_json
from unghost.models.base import ImageModel, portable
from unghost.runs import manifest, shards
from unghost.runs.folder import Run, is_run
from unghost.runs.resume import Remainder, Task, earlier_run, readable, sweep
from unghost.runs.worker import Orders, Worker

SKIPPED_FILE = "_skipped.csv"
_MOST_IMAGES_A_SHARD, _MOST_BYTES_A_SHARD, _BYTES_A_ROW = 256, 2**27, 100


def run(
    explainer: Explainer,
    images: Location | Iterable[Location],
    prompts: str | Iterable[str] | None = None,
    *,
    out: Location,
    image_root: Location | None = None,
    folder_labels: bool = False,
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
    """Measure every prompt on every image. The same call resumes, and picks up new images.

    Args:
        explainer: The model.
        images: A folder, a glob, a list of paths, a manifest, a COCO file or WebDataset shards.
        prompts: For every image, besides any of its own in a manifest. By default, the labels.
        out: A folder, or a URL that fsspec or pyarrow writes.
        image_root: Where the images of a manifest or a COCO file are, if not beside it.
        folder_labels: Label each image with the name of its top folder.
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
    if not isinstance(segment, bool):
        raise UnghostError(f"segment must be True or False, not {segment!r}.")
    segment = segment or within is not None
    job = _Job(keep_maps, segment, within, shard_size, batch_size, memory_mb, ray, workers)
    source = open_source(images, image_root=image_root, folder_labels=folder_labels)
    return job.run(explainer, source, prompts, Storage(out), options)


@dataclass(frozen=True)
class _Job:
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
        if is_run(storage) and (stored := earlier_run(storage)):
            manifest.require_resumable(storage, stored, presence.DEFINITION)
        with exclusive(storage) as check_lock:
            stored = earlier_run(storage)
            left = Remainder(storage, source, stored["root"] if stored else source.root)
            # The first use of the model, which may load here: all else has been checked.
            settings = explainer.settings(options)
            if self.segment and settings.method != "densecam":
                raise UnghostError(
                    f"Label maps need densecam, on CLIP or SigLIP, and the method is "
                    f"{settings.method}: change it, or leave out --segment and --within."
                )
            if self.segment:
                plan: Plan = explainer.embedding_plan(every, settings).competing()
            else:
                plan = explainer.plan(every, settings)
            stores = {"keep_maps": self.keep_maps, "segment": self.segment, "within": self.within}
            asked = _describe(explainer.adapter, plan, len(shared)) | stores
            check_model = explainer.adapter.guard()
            if stored:
                manifest.require_same(storage, stored, asked)
            unlisted = [vars(each) for each in source.skipped]
            listing = {"root": source.root, "listed": left.listed, "unlisted": unlisted}
            listing["classes"], listing["texts"] = list(source.classes), asked["texts"]
            if stored:
                listing["model"] = manifest.model_from_now_on(stored, asked)
            check_lock()  # the model took its time
            sweep(storage)
            if (current := (stored or asked) | listing) != stored:
                manifest.write(storage, current)

            rows = len(shared) + max(len(item.prompts) for item in source.items)
            memory = self.memory_mb and self.memory_mb * 2**20
            orders = Orders(
                source.root,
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
            tasks = left.tasks(self.shard_size or self._shard_size(plan, rows))
            title = f"Images ({left.done:,} done earlier)" if left.done else "Images"
            with (
                progress(title, len(left.items), show=bool(left.items), unit="images") as advance,
                closing(self._shards(explainer.adapter, plan, orders, tasks, advance)) as made,
            ):
                for shard in made:
                    check_model()
                    shards.commit(storage, shard, check_lock)
            return _finish(storage)

    def _shards(
        self,
        model: ImageModel,
        plan: Plan,
        orders: Orders,
        tasks: Iterable[Task],
        advance: Callable[[int], None],
    ) -> Generator[shards.Shard]:
        if not self.ray:
            yield from Worker(model, plan, orders).make_shards(tasks, advance)
            return
        # Workers send each shard back, so a lost or orphaned one can never write to the folder.
        sent: dict[int, Task] = {}
        noted = (sent.setdefault(task.number, task) for task in tasks)
        there = portable(model)
        start = partial(_start_worker, there.load, plan, orders)
        made = cluster.spread(
            start, noted, ray=self.ray, workers=self.workers, device=there.device, ordered=False
        )
        with closing(made):
            for shard in made:
                items = sent.pop(shard.number).items
                bad = {each.item: each.reason for each in shard.ledger.skipped}
                if item := next(readable(orders.root, [i for i in items if i.id in bad]), None):
                    raise cluster.unreadable_there(item.id, bad[item.id])
                yield shard
                advance(len(items))

    def _shard_size(self, plan: Plan, rows: int) -> int:
        maps = rows if self.keep_maps is None else min(rows, self.keep_maps)
        per_image = rows * _BYTES_A_ROW + maps * math.prod(plan.layout.merged) * 2
        return max(1, min(_MOST_IMAGES_A_SHARD, _MOST_BYTES_A_SHARD // per_image))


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
        "prompts": plan.prompts[:shared],
        "texts": plan.changed_texts,
        "distractors": to_json(words) if isinstance(words, Dictionary) else words,
        "vocabulary": shards.checksum(json.dumps(default_vocabulary()).encode()),
        "removed": dict(zip(plan.prompts[:shared], removed, strict=False)),
    }


def _finish(storage: Storage) -> Run:
    result = Run(storage)
    if skipped := result.skipped:
        rows = ({"image": each.item, "reason": each.reason} for each in skipped)
        storage.write(SKIPPED_FILE, csv_bytes(rows))
    else:
        storage.remove(SKIPPED_FILE)
    if not result.summary["images"]:
        raise UnghostError(f"No image could be read. The first problem: {skipped[0].reason}")
    return result
