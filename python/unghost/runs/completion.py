"""Storing a run's new shards, and what is checked and written when it ends."""

import time
from collections.abc import Callable, Generator
from contextlib import closing

from unghost._utils.errors import UnghostError
from unghost._utils.loops import progress
from unghost._utils.storage import Storage
from unghost.data.sources import Source
from unghost.runs import files, manifest, shards, stamps
from unghost.runs.folder import Folder
from unghost.runs.resume import Remainder
from unghost.runs.stamps import Stamps

# From a function that advances the progress bar to the shards of all that is left.
Maker = Callable[[Callable[[int], None]], Generator[shards.Shard]]
_SECONDS_BETWEEN_STAMPS = 120


def complete(
    storage: Storage,
    source: Source,
    left: Remainder,
    make: Maker,
    known: Stamps,
    check_lock: Callable[[], None],
    check_model: Callable[[], None],
) -> None:
    changed = []
    if left.items:
        done = left.checksums | _store(
            storage, source.root, left, make, known, check_lock, check_model
        )
        # That may have taken days.
        now = known.checksums(source.root, [item for item in source.items if item.id in done])
        changed = [id for id in done if now.get(id) != done[id]]
    check_lock()
    known.save()
    _finish(storage, changed)


def _store(
    storage: Storage,
    root: str,
    left: Remainder,
    make: Maker,
    known: Stamps,
    check_lock: Callable[[], None],
    check_model: Callable[[], None],
) -> dict[str, str]:
    """Commit the shards as they come. Return the checksums of their images, by id."""
    before = dict(zip((i.id for i in left.items), stamps.of_images(root, left.items), strict=True))
    checksums, saved = {}, time.monotonic()
    title = f"Images ({len(left.checksums):,} done earlier)" if left.checksums else "Images"
    with (
        progress(title, len(left.items), unit="images") as advance,
        closing(make(advance)) as made,
    ):
        for shard in made:
            check_model()
            shards.commit(storage, shard, check_lock)
            for entry in shard.ledger.entries:
                known.remember(before[entry.id], entry.checksum)
                checksums[entry.id] = entry.checksum
            if time.monotonic() - saved > _SECONDS_BETWEEN_STAMPS:
                known.save()
                saved = time.monotonic()
    return checksums


def _finish(storage: Storage, changed: list[str]) -> None:
    """`changed` are the images that are no longer as they were measured."""
    current, skipped = manifest.read(storage), Folder(storage).skipped
    files.require_own_skipped(storage, current)
    content = files.skipped_csv(skipped)
    current["shards"] = sorted({*current["shards"], *shards.finished(storage)})
    current["skipped_checksum"] = shards.checksum(content) if skipped else None
    manifest.write(storage, current)
    if skipped:
        storage.write(files.SKIPPED_FILE, content)
    if changed:
        raise UnghostError(
            f"Images changed or went missing during the run ({len(changed):,}, first "
            f"{changed[0]!r}): repeat the command, which keeps the rest."
        )
    if (summary := Folder(storage).summary)["remaining"]:
        raise UnghostError(f"Shards of {storage} were deleted during the run: repeat the command.")
    if not summary["images"]:
        raise UnghostError(f"No image could be read. The first problem: {skipped[0].reason}")
