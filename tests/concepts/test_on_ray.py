import sqlite3
from contextlib import closing
from functools import partial

import pytest
import torch

from support import pickling_pool
from support.scripted_lvlm import NAMES, ScriptedLVLM, scene
from unghost import UnghostError, concepts
from unghost.concepts.work import FILE, Work

any_cluster = pickling_pool.any_cluster


def stored(folder):
    with closing(sqlite3.connect(folder / FILE)) as connection:
        return connection.execute("SELECT * FROM results ORDER BY key").fetchall()


def test_a_job_that_loses_a_node_equals_one_without_ray(scenes, any_cluster, tmp_path, monkeypatch):
    options = {"batch_size": 2, "ray": any_cluster.address, "work": tmp_path / "ray"}
    alone = concepts.discover(scenes, ScriptedLVLM(), batch_size=2, work=tmp_path / "alone")
    model, put = ScriptedLVLM(), Work.put

    def put_and_lose(work, results):
        results = list(results)
        put(work, results)
        if any(data for _, _, data in results):  # residuals, so this is the second stage
            lose()

    monkeypatch.setattr(Work, "put", put_and_lose)
    with any_cluster.lose_worker() as lose:
        spread = concepts.discover(scenes, model, **options)
    assert spread.to_dict() == alone.to_dict()
    assert torch.equal(spread.vectors, alone.vectors)
    assert stored(tmp_path / "ray") == stored(tmp_path / "alone")
    assert model.calls == 0
    monkeypatch.undo()  # with nothing left to ask, no cluster is needed
    resumed = concepts.discover(scenes, model, **options | {"ray": "127.0.0.1:1"})
    assert resumed.to_dict() == alone.to_dict()


def test_a_worker_with_other_weights_is_refused(monkeypatch):
    model = ScriptedLVLM("the driver's")
    model.reload = partial(lambda device: ScriptedLVLM("model"), device=None)
    cluster = pickling_pool.NoCluster(monkeypatch)
    with pytest.raises(UnghostError, match="A worker's model has other weights"):
        concepts.discover([scene(0)], model, concepts=NAMES, ray=cluster.address)
