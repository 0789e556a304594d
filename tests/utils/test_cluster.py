import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import ray

from unghost import UnghostError, UnghostWarning
from unghost._utils import cluster
from unghost._utils.cluster import Pool, check, connected, demand, spread

# Workers cannot import this file, so what they run is nested, and travels by value.


def test_both_nodes_work_and_a_killed_actor_loses_nothing(ray_cluster, tmp_path, capfd):
    def start():
        (tmp_path / f"load-{os.getpid()}").touch(exist_ok=False)
        warnings.warn("loaded", UnghostWarning, stacklevel=1)

        def work(task):
            print("noise")
            while len(list(tmp_path.glob("load-*"))) < 2:
                time.sleep(0.05)
            if task == 9 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if task == "bad":
                raise UnghostError("Bad task: mend it.")
            if task == 3:
                warnings.warn("three", UnghostWarning, stacklevel=1)
            time.sleep(0.5 if task == 0 else 0.02)
            return (
                task * task,
                ray.get_runtime_context().get_node_id(),
                os.getenv("MKL_NUM_THREADS"),
            )

        return work

    taken, results = [], []
    with Pool(start, ray=ray_cluster.address) as pool:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for result in pool.map(taken.append(n) or n for n in range(30)):
                assert len(taken) <= len(results) + 4
                results.append(result)
        assert [str(w.message) for w in caught if w.category is UnghostWarning] == [
            "loaded",
            "three",
        ]
        assert [square for square, _, _ in results] == [n * n for n in range(30)]
        assert {threads for _, _, threads in results} == {"1"}
        while len({node for _, node, _ in results}) < 2:
            results += pool.map([1, 2], ordered=False)
        with pytest.raises(UnghostError) as raised:
            list(pool.map(["bad"]))
        with pytest.raises(TypeError, match="unsupported operand"):  # a bug is not a lost worker
            list(pool.map([None]))
    assert (type(raised.value), str(raised.value)) == (UnghostError, "Bad task: mend it.")
    assert len(list(tmp_path.glob("load-*"))) <= 3
    assert capfd.readouterr().out == ""
    assert not ray.is_initialized()


def test_a_node_lost_with_a_task_in_hand_loses_nothing(ray_cluster, tmp_path):
    def start():
        me = ray.get_runtime_context().get_node_id()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == me)

        def work(task):
            if "node:__internal_head__" not in node["Resources"]:
                (tmp_path / "held").touch()
                threading.Event().wait()
            time.sleep(0.02)
            return task

        return work

    def tasks():
        for n in itertools.count():
            sent.append(n)
            yield n
            if (tmp_path / "held").exists():
                lose()
                return

    sent = []
    with ray_cluster.lose_worker() as lose:
        results = list(spread(start, tasks(), ray=ray_cluster.address, ordered=False))
    assert sorted(results) == sent


@pytest.mark.slow
def test_a_node_lost_while_idle_loses_nothing(ray_cluster):
    def start():
        return lambda _: (ray.get_runtime_context().get_node_id(), os.getpid())

    with ray_cluster.lose_worker() as lose, Pool(start, ray=ray_cluster.address) as pool:
        while len(pids := dict(pool.map(range(2)))) < 2:
            pass
        head = ray.get_runtime_context().get_node_id()
        (doomed,) = (psutil.Process(pid) for node, pid in pids.items() if node != head)
        lose()
        doomed.wait(60)
        assert list(pool.map(range(4))) == [(head, pids[head])] * 4


@pytest.mark.slow
def test_losing_every_worker_is_an_error(ray_cluster, monkeypatch):
    with ray_cluster.lose_worker() as lose, connected(ray_cluster.address):
        head = ray.util.placement_group([{"CPU": 1, "node:__internal_head__": 1}])
        assert head.wait(60)
        with Pool(lambda: abs, ray=True, workers=1) as pool:
            assert list(pool.map([-1])) == [1]
            lose()
            monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 0.5)
            with pytest.raises(UnghostError, match="no room for the workers"):
                list(pool.map([-2]))


def test_a_task_that_kills_every_worker_is_an_error(ray_cluster, monkeypatch):
    monkeypatch.setattr(cluster, "_ATTEMPTS", 2)
    with pytest.raises(UnghostError, match="2 Ray workers died on the same task"):
        # With one worker, the second death shows that Ray restarted it.
        list(spread(lambda: os._exit, [1], ray=ray_cluster.address, workers=1))


def test_a_start_that_fails_is_an_error(ray_cluster, monkeypatch):
    def refuse():
        raise UnghostError("No model: get one.")

    options = {"ray": ray_cluster.address, "workers": 1}
    with pytest.raises(UnghostError, match=r"^No model: get one\.$"):
        list(spread(refuse, [1], **options))
    lock = threading.Lock()
    with pytest.raises(UnghostError, match="cannot be pickled"):
        list(spread(lambda: lock, [1], **options))

    class Unloadable:
        def __reduce__(self):
            return __import__, ("not_on_this_node",)

    with pytest.raises(UnghostError, match=r"^A Ray worker cannot start .*not_on_this_node.*$"):
        list(spread(Unloadable(), [1], **options))
    monkeypatch.setattr(cluster, "_ATTEMPTS", 1)
    with pytest.raises(UnghostError, match="while loading the model"):
        list(spread(lambda: os._exit(1), [1], **options))


def test_the_callers_connection_is_kept_and_closing_kills_the_actors(ray_cluster, monkeypatch):
    def start():
        return lambda _: os.getpid()

    with connected(ray_cluster.address):
        with pytest.raises(UnghostError, match="cannot hold 3 workers"):
            list(spread(start, [1], ray=True, workers=3))
        with pytest.raises(UnghostError, match="is connected to Ray at"):
            list(spread(start, [1], ray="127.0.0.1:1"))
        with closing(spread(start, itertools.count(), ray=ray_cluster.address, workers=1)) as pids:
            worker = psutil.Process(next(pids))
        worker.wait(60)
        assert ray.is_initialized()

        everything = ray.util.placement_group([{"CPU": 1}] * 2)
        assert everything.wait(60)
        monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 0.5)
        with pytest.raises(UnghostError, match="no room for the workers"):
            list(spread(start, [1], ray=True))
        ray.util.remove_placement_group(everything)


def test_a_new_cluster_stays_on_loopback_and_ends_with_the_job():
    script = """
import json, ray, psutil
from unghost._utils.cluster import spread
for _ in spread(lambda: abs, [1], ray=True):
    started = psutil.Process().children(recursive=True)
    sockets = [s for p in started for s in p.net_connections()]
    hosts = sorted({end.ip for s in sockets for end in (s.laddr, s.raddr) if end})
    commands = [" ".join(p.cmdline()) for p in started]
print(json.dumps([hosts, commands, len(psutil.wait_procs(started, 60)[1])]))
"""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        own = {"RAY_TMPDIR": folder, "RAY_ADDRESS": "", "RAY_AUTH_TOKEN": "0" * 64}
        done = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | own, stdout=subprocess.PIPE, check=True
        )
    hosts, commands, survivors = json.loads(done.stdout)
    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)
    assert survivors == 0


def test_a_closed_port_is_one_line_unless_there_is_no_work():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert list(spread(lambda: abs, [], ray=address)) == []
        with pytest.raises(UnghostError, match=rf"^No Ray cluster answers at {address} .*$"):
            list(spread(lambda: abs, [1], ray=address))


def test_without_ray_this_process_works():
    assert list(spread(lambda: abs, [-1, 2], ray=False)) == [1, 2]


@pytest.mark.parametrize(
    ("target", "workers", "cause"),
    [
        (False, 2, "add --ray"),
        (True, 0, "at least 1"),
        (True, True, "at least 1"),
        (None, None, "True, False or an address"),
        ("head", None, "HOST:PORT"),
        ("head:99999", None, "HOST:PORT"),
        ("http://head:8265", None, "HOST:PORT"),
    ],
)
def test_bad_arguments(target, workers, cause):
    with pytest.raises(UnghostError, match=cause):
        check(target, workers)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    check(False, None)
    with pytest.raises(UnghostError, match=r"\[ray\]"):
        check(True, None)


NODES = [{}, {"CPU": 2.0}, {"CPU": 8.0, "GPU": 2.0}]


@pytest.mark.parametrize(
    ("free_gpus", "workers", "device", "expected"),
    [
        (2, None, None, ("GPU", 2)),
        (1, None, None, ("GPU", 1)),
        (0, None, None, ("GPU", 2)),
        (2, 1, "cuda", ("GPU", 1)),
        (2, None, "cpu", ("CPU", 2)),
        (2, 3, "cpu", ("CPU", 3)),
    ],
)
def test_demand(free_gpus, workers, device, expected):
    assert demand(NODES, free_gpus, workers, device) == expected


def test_a_demand_that_cannot_be_met():
    with pytest.raises(UnghostError, match="needs a GPU and it has 2"):
        demand(NODES, 2, 3, None)
    with pytest.raises(UnghostError, match="no GPU"):
        demand(NODES[:2], 0, None, "cuda")


def test_nothing_else_imports_ray():
    root = Path(cluster.__file__).parents[1]
    importers = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if re.search(r"^\s*(import|from) ray\b", path.read_text("utf-8"), re.MULTILINE)
    }
    assert importers == {"_utils/cluster.py"}
