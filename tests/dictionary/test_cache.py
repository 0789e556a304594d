import multiprocessing
import os
import signal
import sqlite3
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from unghost._utils import cache as cache_module
from unghost._utils.errors import UnghostWarning
from unghost.dictionary.embedder import EmbeddingCache

pytestmark = [
    pytest.mark.filterwarnings("error::unghost._utils.errors.UnghostWarning"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
# Forked children share the parent's torch, so they start at once.
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def vectors(texts, size=64):
    def seeded(text):
        rng = np.random.default_rng(zlib.crc32(ascii(text).encode()))
        return torch.from_numpy(rng.standard_normal(size, dtype=np.float32))

    return {text: seeded(text) for text in texts}


def assert_holds(cache, texts):
    found = cache.get(texts)
    assert list(found) == list(texts)
    assert all(np.array_equal(found[text], vector) for text, vector in vectors(texts).items())


def file_of(cache):
    return cache._cache.path


def start(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path))
    return EmbeddingCache("model")


def test_round_trip_across_instances(cache):
    texts = ["cat", "Cat", "cat ", "", "猫", "a\0b", "'; --", *map(str, range(1200))]
    cache.put(vectors(texts))
    assert_holds(EmbeddingCache("model"), texts[::-1])
    assert list(cache.get(["dog", "cat", "cat"])) == ["cat"]


def test_reading_creates_nothing(cache, tmp_path):
    assert cache.get(["cat"]) == {}
    assert list(tmp_path.iterdir()) == []


def test_models_do_not_share_vectors(cache):
    cache.put(vectors(["cat"]))
    other = EmbeddingCache("../other/model")
    assert other.get(["cat"]) == {}
    file_of(other).write_bytes(file_of(cache).read_bytes())
    with pytest.warns(UnghostWarning, match="damaged"):
        assert other.get(["cat"]) == {}


def test_folder_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path / "a b?#%"))
    EmbeddingCache("model").put(vectors(["cat"]))
    assert_holds(EmbeddingCache("model"), ["cat"])
    assert [path.name for path in tmp_path.iterdir()] == ["a b?#%"]


def test_any_float_tensor_comes_back_as_its_own_float32_copy(cache):
    cache.put({"cat": torch.arange(8, dtype=torch.bfloat16, requires_grad=True)[::2]})
    cache.get(["cat"])["cat"].zero_()
    torch.testing.assert_close(cache.get(["cat"])["cat"], torch.tensor([0.0, 2, 4, 6]))


def test_nan_is_not_kept(cache):
    cache.put({"bad": torch.tensor([float("nan")]), "good": torch.ones(1)})
    assert list(cache.get(["bad", "good"])) == ["good"]


def flip_a_vector_bit(data):
    at = data.index(vectors(["cat"])["cat"].numpy().tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_vector_bit,
        lambda data: b"rubbish" * 100,
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"checksum", b"elsewhat"),
        lambda data: data.replace(b"CREATE", b"\xff" * 6),
    ],
)
@pytest.mark.parametrize("read_first", [True, False])
def test_damage_warns_once_and_is_rebuilt(cache, damage, read_first):
    cache.put(vectors(["cat"]))
    file_of(cache).write_bytes(damage(file_of(cache).read_bytes()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not read_first:
            cache.put(vectors(["dog"]))
        assert cache.get(["cat"]) == {}
        cache.put(vectors(["cat", "dog"]))
        assert_holds(cache, ["cat", "dog"])
    assert len(caught) == 1


def test_unwritable_folder_warns_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path / "file" / "cache"))
    cache = EmbeddingCache("model")
    with pytest.warns(UnghostWarning, match="UNGHOST_CACHE_DIR"):
        cache.put(vectors(["cat"]))
    cache.put(vectors(["cat"]))
    assert cache.get(["cat"]) == {}


def test_stuck_lock_is_a_miss_and_loses_nothing(cache, monkeypatch):
    monkeypatch.setattr(cache_module, "_LOCK_SECONDS", 0.05)
    cache = EmbeddingCache("model")
    cache.put(vectors(["cat"]))
    with closing(sqlite3.connect(file_of(cache))) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.warns(UnghostWarning, match="locked"):
            assert cache.get(["cat"]) == {}
    assert_holds(cache, ["cat"])


def work(cache, worker):
    for step in range(8):
        texts = [f"shared {step}", f"{worker} {step}"]
        cache.put(vectors(texts))
        assert_holds(cache, texts)


ALL_WORK = [f"{worker} {step}" for worker in ("shared", 0, 1, 2, 3) for step in range(8)]


def test_threads(cache):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [cache] * 4, range(4)))
    assert_holds(cache, ALL_WORK)


@needs_fork
def test_processes_racing_to_create_the_cache(cache):
    processes = [start(work, cache, worker) for worker in range(4)]
    assert [exit_code(process) for process in processes] == [0] * 4
    assert_holds(cache, ALL_WORK)


@needs_fork
def test_fork_while_another_thread_writes(cache):
    writer = threading.Thread(target=lambda: [work(cache, 0) for _ in range(4)])
    writer.start()
    processes = [start(work, cache, worker) for worker in (1, 2, 3)]
    writer.join()
    assert [exit_code(process) for process in processes] == [0] * 3
    assert_holds(cache, ALL_WORK)


def die_before_commit(cache):
    class Dying(sqlite3.Connection):
        def execute(self, statement, *args):
            if statement == "COMMIT":
                os.kill(os.getpid(), signal.SIGKILL)
            return super().execute(statement, *args)

    connect = sqlite3.connect
    sqlite3.connect = lambda *args, **options: connect(*args, **options, factory=Dying)
    # More than SQLite's page cache holds, so that part of it reaches the file.
    cache.put(vectors(["cat", *map(str, range(1500))], size=768))


@needs_fork
def test_kill_in_the_middle_of_a_write(cache):
    cache.put(vectors(["cat"]))
    size = file_of(cache).stat().st_size
    assert exit_code(start(die_before_commit, cache)) == -signal.SIGKILL
    assert file_of(cache).stat().st_size > size
    assert cache.get(["0", "1499"]) == {}
    cache.put(vectors(["dog"]))
    assert_holds(cache, ["cat", "dog"])
