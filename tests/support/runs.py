"""Comparing the folders of runs, and breaking a run on Ray."""

import time
from pathlib import Path

from unghost.runs import job


def results(folder):
    """The bytes of every shard's rows and maps."""
    folder = Path(folder)
    files = {str(p.relative_to(folder)): p.read_bytes() for p in sorted(folder.rglob("part-*"))}
    assert files
    return files


def stamps(folder):
    """What changes when a finished shard is written again."""
    files = list(Path(folder).glob("part-*.parquet"))
    files += [file.parent / "_maps" / f"{file.stem}.npy" for file in files]
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def start_doomed_actor(marker, shard, *arguments):
    """From this shard on, the second node's actor hangs in its task, and says so in `marker`."""
    import ray

    worker, here = job._start_worker(*arguments), ray.get_runtime_context().get_node_id()
    (resources,) = [node["Resources"] for node in ray.nodes() if node["NodeID"] == here]

    def work(task):
        if task.number >= shard and "node:__internal_head__" not in resources:
            marker.touch()
            time.sleep(600)
        while task.number >= shard and not marker.exists():
            time.sleep(0.05)
        return worker(task)

    return work
