"""Stands in for a Ray cluster, where starting real workers would prove nothing new.

All that travels is pickled as Ray pickles it, and unordered results come back in reverse.
"""

from contextlib import nullcontext

import pytest
from ray import cloudpickle

from unghost._utils import cluster


def _sent(value):
    return cloudpickle.loads(cloudpickle.dumps(value))


class PicklingPool(nullcontext):
    def __init__(self, start, **_):
        super().__init__(self)
        self._start, self._work = start, None

    def map(self, tasks, *, ordered=True):
        for task in tasks if ordered else reversed(list(tasks)):
            self._work = self._work or _sent(self._start)()
            yield _sent(self._work(_sent(task)))


class NoCluster:
    """As `TwoNodes`, with no node to lose."""

    address = "127.0.0.1:1"

    def __init__(self, monkeypatch):
        monkeypatch.setattr(cluster, "Pool", PicklingPool)

    def lose_worker(self):
        return nullcontext(lambda: None)


@pytest.fixture(params=["pickled", pytest.param("real", marks=pytest.mark.slow)])
def any_cluster(request, monkeypatch):
    """The stand-in and, among the slow tests, `ray_cluster`."""
    real = request.param == "real"
    return request.getfixturevalue("ray_cluster") if real else NoCluster(monkeypatch)
