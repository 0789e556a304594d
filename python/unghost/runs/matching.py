"""Which finished work belongs to which image of the input as it is now. Bytes decide, not names."""

import os
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from unghost._utils.errors import UnghostError
from unghost.data.files import joined
from unghost.data.sources import Item, Reader, Source, decode, readers
from unghost.runs.questions import Asking, own_prompts
from unghost.runs.shards import ImageEntry, Ledger
from unghost.runs.stamps import Stamps

GONE, UNREADABLE = "no longer listed", "no longer readable"
ASKED_OTHERWISE, NAMESAKE = "listed with other {}", "another photo in another place"
MOSTLY_NEW = "another photo, as in most rows"


class Work(NamedTuple):
    """An image's rows and maps."""

    shard: int
    place: int  # among the ledger's entries
    entry: ImageEntry


class Matches:
    def __init__(
        self,
        ledgers: Mapping[int, Ledger],
        earlier_root: str,
        source: Source,
        questions: Asking,
        stamps: Stamps,
    ) -> None:
        self.work: dict[str, Work] = {}
        """By the id that each image has now."""
        self.losses: defaultdict[str, list[str]] = defaultdict(list)
        """By cause, the ids whose work no image takes over, and that no new photo outdates."""
        self._source, self._questions = source, questions
        self._listed = {item.id: item for item in source.items}
        finished = [
            Work(number, place, entry)
            for number, ledger in sorted(ledgers.items())
            for place, entry in enumerate(ledger.entries)
        ]
        ids = {work.entry.id for work in finished}
        self._checksums = stamps.checksums(source.root, [i for i in source.items if i.id in ids])
        if rest := [work for work in finished if not self._stays(work)]:
            new = [item for item in source.items if item.id not in ids]
            self._checksums |= stamps.checksums(source.root, new)
            self._account_for(self._hand_over(rest), earlier_root)

    def _key(self, item: Item) -> tuple[str | None, str]:
        return self._checksums.get(item.id), own_prompts(self._questions.asked(item))

    def _stays(self, work: Work) -> bool:
        item = self._listed.get(work.entry.id)
        if item is None or item.id in self.work or self._key(item) != _key(work.entry):
            return False
        self.work[item.id] = work
        return True

    def _hand_over(self, rest: list[Work]) -> list[Work]:
        """Give work to the same photos under other names, and return what is left."""
        free: defaultdict[tuple[str | None, str], deque[Work]] = defaultdict(deque)
        # Of copies, first those whose names no other photo has taken.
        for work in sorted(rest, key=lambda work: work.entry.id in self._checksums):
            free[_key(work.entry)].append(work)
        for item in self._source.items:
            if item.id not in self.work and (copies := free.get(self._key(item))):
                self.work[item.id] = copies.popleft()
        return sorted(work for copies in free.values() for work in copies)

    def _account_for(self, rest: list[Work], earlier_root: str) -> None:
        root = self._source.root
        waiting = {checksum for id, checksum in self._checksums.items() if id not in self.work}
        ids = {work.entry.id for work in rest}.difference(self.work)
        bad = unreadable(root, [item for item in self._source.items if item.id in ids])
        for _, _, entry in rest:
            if entry.checksum in waiting:
                self.losses[ASKED_OTHERWISE.format(self._questions.noun)].append(entry.id)
            elif (item := self._listed.get(entry.id)) is None:
                self.losses[GONE].append(entry.id)
            elif entry.id in bad:
                self.losses[UNREADABLE].append(entry.id)
            elif self._checksums.get(entry.id) == entry.checksum:
                continue
            elif self._source.in_rows:
                # A row has no place. Where one is removed, the next moves up and takes its id.
                if entry.id in self.work:
                    self.losses[GONE].append(entry.id)
                elif len(rest) > len(self.work):
                    self.losses[MOSTLY_NEW].append(entry.id)
            elif _place(earlier_root, entry.file) != _place(root, item.file):
                self.losses[NAMESAKE].append(entry.id)


def _key(entry: ImageEntry) -> tuple[str, str]:
    return entry.checksum, own_prompts(entry.asked)


def _place(root: str, file: str) -> str:
    path = joined(root, file)
    return os.path.realpath(path) if isinstance(path, str) else path.as_posix()


def unreadable(root: str, items: Sequence[Item]) -> dict[str, str]:
    """The reasons, by id."""
    reasons = map(why_unreadable, items, readers(root, items))
    return {item.id: reason for item, reason in zip(items, reasons, strict=True) if reason}


def why_unreadable(item: Item, read: Reader) -> str | None:
    try:
        decode(read(), item.id)
    except UnghostError as error:
        return str(error)
    return None
