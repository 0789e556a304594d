"""Any job from start to finish: what is asked, what is left, and the shards as they come."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar

from unghost._utils import checks, cluster
from unghost._utils.errors import UnghostError
from unghost._utils.lock import exclusive
from unghost._utils.loops import batched
from unghost._utils.storage import Storage
from unghost.data.remote import public
from unghost.data.sources import Item, Reader, Source, readers
from unghost.data.sources.items import Held, held
from unghost.models.base import ImageModel, Model, portable
from unghost.models.lvlm import LVLM
from unghost.runs import files, manifest, shards
from unghost.runs.completion import complete
from unghost.runs.feeding import ShardMaker, Task
from unghost.runs.matching import why_unreadable
from unghost.runs.questions import Asking
from unghost.runs.resume import Remainder
from unghost.runs.stamps import Stamps

_MOST_BYTES_A_PARCEL = 2**28
_MakeWorker = Callable[[Any], ShardMaker[Any, Any]]


@dataclass(frozen=True)
class Prepared:
    model: Model
    asked: manifest.Manifest  # all that decides the rows
    worker: _MakeWorker  # takes the model, and is sent to Ray's actors without it
    shard_size: int  # unless the user gave one
    renewed: manifest.Manifest = field(default_factory=dict)  # keys that follow the input


class Job(ABC):
    """What differs between a run and an audit."""

    format: ClassVar[str]

    @abstractmethod
    def require_resumable(self, storage: Storage, stored: manifest.Manifest) -> None:
        """As far as can be told without the model."""

    @abstractmethod
    def prepare(self, stored: manifest.Manifest | None) -> Prepared:
        """The first use of the model, which may load here: all else has been checked."""


@dataclass
class Schedule:
    """The options that every job has."""

    prune: bool
    shard_size: int | None
    ray: bool | str
    workers: int | None

    def __post_init__(self) -> None:
        checks.flag(self.prune, "prune")
        self.shard_size = checks.whole_number_or_none(self.shard_size, "shard_size")
        cluster.check(self.ray, self.workers)

    def carry_out(self, job: Job, asking: Asking, source: Source, storage: Storage) -> None:
        # Before the lock, whose file would be the only change to the folder.
        _resumable(job, storage, files.earlier_run(storage))
        with exclusive(storage) as check_lock:
            earlier = files.earlier_run(storage)
            stored, known = _resumable(job, storage, earlier), Stamps(storage)
            left = Remainder(storage, earlier or manifest.BLANK, source, asking, known)
            if not self.prune:
                left.require_no_loss()
            prepared = job.prepare(stored)
            check_model = prepared.model.guard()
            if stored:
                manifest.require_same(storage, stored, prepared.asked)
            listing = {
                "root": public(source.root),
                "listed": len(source.items),
                "unlisted": [vars(each) for each in source.skipped],
                "classes": list(source.classes),
                **prepared.renewed,
                "skipped_checksum": None,
            }
            if stored:
                listing["model"] = manifest.model_from_now_on(stored, prepared.asked)
            left.reconcile((stored or prepared.asked) | listing, check_lock)
            known.save()
            make = partial(self._shards, prepared, source, left)
            complete(storage, source, left, make, known, check_lock, check_model)

    def _shards(
        self, prepared: Prepared, source: Source, left: Remainder, advance: Callable[[int], None]
    ) -> Generator[shards.Shard]:
        # One reader for all the tasks, which passes through a compressed tar once.
        reads = readers(source.root, left.items)
        groups = batched(left.items, self.shard_size or prepared.shard_size)
        if not self.ray:
            tasks = map(Task, left.free_numbers(), groups)
            yield from prepared.worker(prepared.model).make_shards(tasks, reads, advance)
            return
        # Workers send each shard back, so a lost or orphaned one can never write to the folder.
        sent: dict[int, tuple[Task, list[Reader]]] = {}
        parcels = (
            sent.setdefault(number, (Task(number, items), own))
            for (items, own), number in zip(
                _parcels(source, groups, reads), left.free_numbers(), strict=False
            )
        )
        there = portable(prepared.model)
        start = partial(_start_worker, there.load, prepared.worker)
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


def describe_model(model: ImageModel | LVLM) -> dict[str, Any]:
    identity = model.identity()
    return {
        "name": model.name,
        "revision": model.revision,
        "dtype": str(model.dtype).removeprefix("torch."),
        "fingerprint": identity.fingerprint,
        "behaviour": identity.record(),
    }


def _resumable(
    job: Job, storage: Storage, earlier: manifest.Manifest | None
) -> manifest.Manifest | None:
    """A job that has no shard has nothing to lose, so other settings may replace it."""
    if not (earlier and shards.finished(storage)):
        return None
    if earlier["format"] != job.format:
        raise UnghostError(f"{storage} holds {manifest.kind(earlier)}: choose another --out.")
    job.require_resumable(storage, earlier)
    return earlier


def _parcels(
    source: Source, groups: Iterable[Sequence[Item]], reads: Iterator[Reader]
) -> Iterator[tuple[list[Item], list[Reader]]]:
    """Images that were read here travel with their task, so large ones go a few at a time."""
    # A worker may have neither the files behind an object, nor this process's memory.
    travel = source.in_rows or source.root.startswith("memory:")
    for items in groups:
        parcel: tuple[list[Item], list[Reader]] = [], []
        size = 0
        for item, read in zip(items, islice(reads, len(items)), strict=True):
            read = held(read) if travel else read
            more = len(read.content) if isinstance(read, Held) else 0
            if parcel[0] and (size + more) // _MOST_BYTES_A_PARCEL > size // _MOST_BYTES_A_PARCEL:
                yield parcel
                parcel = [], []
            parcel[0].append(item)
            parcel[1].append(read)
            size += more
        yield parcel


def _start_worker(load: Callable[[], Model], worker: _MakeWorker) -> ShardMaker[Any, Any]:
    return worker(load())
