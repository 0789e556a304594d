"""A first download, with empty caches, from a mirror that sends none of the hub's error codes."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.tiny_models import photo


@pytest.fixture
def mirror(model_folder):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = model_folder / self.path.rpartition("/")[2]
            found = self.path.startswith("/someone/siglip/resolve/") and file.is_file()
            body = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("Content-Length", str(len(body)))
            if found:
                self.send_header("ETag", hashlib.sha256(body).hexdigest())
                self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def explain(mirror, tmp_path):
    photo().save(tmp_path / "photo.png")
    # The client reads its settings once, on import, so this takes a new process.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": mirror, "HF_HOME": str(tmp_path / "hub")}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}

    def run(model):
        arguments = ["explain", "photo.png", "-p", "cat", "--model", model, "--out", "maps"]
        command = [sys.executable, "-m", "unghost", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )

    return run


def test_a_model_downloads(explain, tmp_path):
    done = explain("someone/siglip")
    assert done.returncode == 0, done.stderr
    assert list((tmp_path / "maps").glob("*.png"))


def test_a_wrong_name_is_not_blamed_on_the_network(explain):
    done = explain("someone/siglpi")
    assert done.returncode == 2
    assert "someone/siglpi has no config.json: check the name" in done.stderr
