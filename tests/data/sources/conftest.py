import pytest

from unghost import UnghostError
from unghost.data.sources import readers


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Write files that hold their own names into the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(name.encode(errors="replace"))

    return write


@pytest.fixture
def contents():
    """Each id's content or error. The readers are called after the iteration, last first."""

    def attempt(read):
        try:
            return read().decode()
        except UnghostError as error:
            return f"error: {error}"

    def read_all(source):
        pairs = list(zip(source.items, readers(source.root, source.items), strict=True))
        return dict(reversed([(item.id, attempt(read)) for item, read in reversed(pairs)]))

    return read_all
