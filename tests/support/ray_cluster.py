"""A real Ray cluster of two nodes, one CPU each, that talks only over loopback."""

import os
import secrets
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from unghost._utils.cluster import on_loopback

NODE = {
    "num_cpus": 1,
    "object_store_memory": 100 * 2**20,
    "node_ip_address": "127.0.0.1",
    "resources": {"TPU": 0},
}
# A killed node is noticed in about three seconds, not twenty.
HEALTH = {
    "health_check_initial_delay_ms": 5000,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 5,
}


class TwoNodes:
    def __init__(self, folder):
        from ray.cluster_utils import Cluster

        self._folder = folder
        self._cluster = Cluster()
        self._add(include_dashboard=False, no_monitor=True, _system_config=HEALTH)
        self._second = self._add()
        self.address = self._cluster.address

    @contextmanager
    def lose_worker(self):
        """Yields a function that kills the second node at once. A fresh node follows on exit."""

        def lose():
            if self._second is not None:
                node, self._second = self._second, None
                self._cluster.remove_node(node, allow_graceful=False)

        try:
            yield lose
        finally:
            if self._second is None:
                self._second = self._add()
                with self._private():
                    self._cluster.wait_for_nodes()

    def shutdown(self):
        with self._private():
            self._cluster.shutdown()

    def _add(self, **options):
        with self._private():
            return self._cluster.add_node(**NODE, **options)

    @contextmanager
    def _private(self):
        """With its own folder, the cluster is not the one that a bare --ray finds."""
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        settings = {"RAY_TMPDIR": self._folder, "PYTHONPATH": os.pathsep.join(paths)}
        with on_loopback(), patch.dict(os.environ, settings):
            yield


@contextmanager
def two_nodes():
    with (
        # pytest's own folders have names too long for a Unix socket.
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as environment,
    ):
        # A token of its own, which subprocesses inherit, leaves ~/.ray alone.
        environment.setenv("RAY_AUTH_MODE", "token")
        environment.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        cluster = TwoNodes(folder)
        try:
            yield cluster
        finally:
            cluster.shutdown()
