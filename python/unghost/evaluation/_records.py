"""Records in a temporary file, so that memory does not grow with the dataset."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from unghost._utils.errors import UnghostError


class Records:
    def __init__(self) -> None:
        with _explained():
            # Unbuffered, so that a full disk shows at the write that meets it.
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, record: bytes) -> None:
        rest = memoryview(len(record).to_bytes(8) + record)
        with _explained():
            self._file.seek(0, os.SEEK_END)
            while rest:
                rest = rest[self._file.write(rest) :]

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        while header := self._file.read(8):
            record = self._file.read(int.from_bytes(header))
            position = self._file.tell()  # another reader may move it before we resume
            yield record
            self._file.seek(position)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnghostError(
            f"Cannot keep the scores in a temporary file ({error.strerror}): make room, or set "
            "TMPDIR to a larger disk."
        ) from error
