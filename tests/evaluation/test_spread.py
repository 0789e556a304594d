import json
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support import pickling_pool
from support.slow_metrics import InMemory, samples_of
from support.tiny_datasets import write_coco
from unghost import UnghostError
from unghost.data.datasets import Skipped
from unghost.evaluation import arms, evaluate
from unghost.evaluation.spool import Spool

any_cluster = pickling_pool.any_cluster


def leaves(content):
    if isinstance(content, dict):
        content = list(content.items())
    if isinstance(content, list | tuple):
        return [leaf for each in content for leaf in leaves(each)]
    return [content]


def assert_same(actual, expected):
    # A worker may have another number of threads, and so round differently.
    near = [pytest.approx(x, abs=0.05) if isinstance(x, float) else x for x in leaves(expected)]
    assert leaves(actual) == near


def test_spreading_and_losing_a_worker_change_nothing(
    explainer, any_cluster, tmp_path, monkeypatch
):
    folder = write_coco(tmp_path, images=30)
    for broken in sorted(folder.glob("images/*"))[::4]:
        broken.write_text("no image")
    arguments = {"controls": ["random-atoms", "random-weights", "vocabulary-mean"]}
    arguments |= {"faithfulness_steps": 2}
    arguments |= {"limit": 11, "seed": 3, "coverage": (0.17, 0.98), "tiles": 1}
    alone = evaluate(explainer, folder, **arguments)
    counts = alone.to_dict()["images"]
    assert (counts["used"], counts["unreadable"] > 0, counts["without_a_pair"] > 0) == (11, 1, 1)

    monkeypatch.setattr(arms, "_FEWEST_SHARDS", 3)  # three images each
    append, received = Spool.append, []
    with any_cluster.lose_worker() as kill:

        def appending(self, *scored):
            received.append(append(self, *scored))
            if len(received) == 2:
                kill()

        monkeypatch.setattr(Spool, "append", appending)
        spread = evaluate(explainer, folder, ray=any_cluster.address, workers=2, **arguments)
    assert_same(spread.to_dict(), alone.to_dict())
    assert_same(list(spread.rows()), list(alone.rows()))


def test_the_command_spreads_a_named_model(run_cli, model_folder, any_cluster):
    command = ["evaluate", write_coco("set", images=4), "--model", model_folder, "--json"]
    command += ["--protocol", "absent", "--scale", "minmax"]
    alone = run_cli(*command, "--out", "alone")
    spread = run_cli(*command, "--out", "spread", "--ray", any_cluster.address, "--workers", 1)
    assert_same(json.loads(spread.out), json.loads(alone.out))
    maps = [pq.read_table(Path(out, "maps.parquet")).drop("grid") for out in ("spread", "alone")]
    assert_same(*(table.to_pylist() for table in maps))


@pytest.mark.parametrize("lost", ["image", "mask"])
def test_a_file_that_only_workers_miss_is_an_error(explainer, coco, lost, monkeypatch):
    dataset = InMemory(samples_of(coco), coco.classes)
    load = dataset.load

    def missing(image_id):
        if lost == "image":
            raise UnghostError("it does not exist")
        return replace(load(image_id), skipped=(Skipped("a mask", "it does not exist"),))

    def without_the_disk(start, shards, **_):
        with monkeypatch.context() as patch:
            patch.setattr(dataset, "load", missing)
            results = list(map(start(), shards))
        yield from results

    monkeypatch.setattr(arms.cluster, "spread", without_the_disk)
    with pytest.raises(UnghostError, match=r"worker cannot read .*does not exist.*every node"):
        evaluate(explainer, dataset, ray=True, tiles=1)
