from functools import partial

import pytest
import torch

import unghost
from support.runs import results, start_doomed_actor
from support.tiny_models import photo
from unghost import UnghostError
from unghost._utils import cluster
from unghost.runs import driver, shards


def test_a_run_that_loses_a_node_half_way_equals_an_unbroken_one(
    ray_cluster, run_cli, model_folder, photos, tmp_path, monkeypatch, request
):
    (photos / "0002.png").write_text("not an image")
    command = ["run", photos, "-p", "cat", "-p", "bus", "--model", model_folder, "--shard-size", 2]
    command.append("--segment")
    # As on a node of one CPU: small matrix products round differently on more threads.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    assert run_cli(*command, "--out", "unbroken").status == 0
    marker, commit, committed = tmp_path / "hung", shards.commit, []
    with ray_cluster.lose_worker() as lose:

        def commit_then_lose_the_busy_node(place, shard, check_lock):
            commit(place, shard, check_lock)
            committed.append(shard.number)
            if marker.exists():
                lose()

        monkeypatch.setattr(driver, "_start_worker", partial(start_doomed_actor, marker, 3))
        monkeypatch.setattr(shards, "commit", commit_then_lose_the_busy_node)
        assert run_cli(*command, "--out", "out", "--ray", ray_cluster.address).status == 0
    assert marker.exists()
    assert sorted(committed) == list(range(6))
    assert unghost.load_run("out").table == unghost.load_run("unbroken").table
    assert results("out") == results("unbroken")
    assert "_label_maps/part-000005.npy" in results("out")


def test_a_worker_without_the_images_is_an_error_and_not_a_list_of_bad_images(
    start, photos, tmp_path, monkeypatch
):
    def spread_to_another_disk(start_actor, tasks, **how):
        for task in tasks:
            away = photos.rename(tmp_path / "away")
            shard = start_actor()(task)
            away.rename(photos)
            yield shard

    monkeypatch.setattr(cluster, "spread", spread_to_another_disk)
    with pytest.raises(UnghostError, match=r"A worker cannot read '0000\.png'"):
        start(ray=True)
    assert unghost.load_run(tmp_path / "out").summary["shards"] == 0


def test_queries_reach_the_workers(ray_cluster, start):
    prompts = [
        "cat",
        unghost.Query.from_vector(torch.arange(32.0) - 9),
        unghost.Query.from_image(photo()),
    ]
    here, there = start("here", prompts=prompts), start(prompts=prompts, ray=ray_cluster.address)
    assert there.table["prompt"] == here.table["prompt"]
    for name in ("presence", "similarity"):
        assert there.table[name].to_pylist() == pytest.approx(
            here.table[name].to_pylist(), abs=1e-4
        )
