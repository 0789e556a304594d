"""`unghost app` fails before it loads a model."""

import socket
import sys


def test_a_taken_port(run_cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_cli("app", "--model", "./no-such-model", "--port", port)
    assert result.status == 2
    (line,) = result.err.splitlines()
    assert line.startswith(f"error: Port {port} cannot be used (Address already in use)")


def test_a_missing_extra(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = run_cli("app", "--model", "./no-such-model", "--port", 0)
    assert result.status == 2
    (line,) = result.err.splitlines()
    assert 'pip install ".[app]"' in line
