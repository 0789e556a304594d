"""Serves the page on loopback."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from unghost._utils.errors import UnghostError, import_extra

if TYPE_CHECKING:
    from unghost.attribution.explainer import Explainer
    from unghost.chat.explainer import ChatExplainer

HOST, USUAL_PORT = "127.0.0.1", 7860


@contextmanager
def serving(
    load: Callable[[], "Explainer"],
    load_chat: Callable[[], "ChatExplainer"],
    chat_model: str,
    port: int | None = None,
) -> Iterator[str]:
    """Yield the page's URL.

    `load` is called once the port and the extra are known to be there, and `load_chat` at the
    first question.
    """
    with _listen(port) as listener:
        for package in ("starlette", "uvicorn"):
            import_extra(package, "app")
        from unghost.app.chat_bench import ChatBench
        from unghost.app.guard import LocalOnly
        from unghost.app.site import Site
        from unghost.app.workbench import Workbench

        bench = Workbench(load())
        chat = ChatBench(load_chat, chat_model, bench.lock)
        with _running(LocalOnly(Site(bench, chat).app), listener):
            try:
                yield f"http://{HOST}:{listener.getsockname()[1]}/"
            finally:
                chat.stop()


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        reason = os.strerror(error.errno) if error.errno else error
        raise UnghostError(
            f"Port {port} cannot be used ({reason}): choose another, or leave out --port."
        ) from error


@contextmanager
def _running(site: Any, listener: socket.socket) -> Iterator[None]:
    import uvicorn

    config = uvicorn.Config(site, log_level="warning", ws="none", timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.02)
            if not thread.is_alive():
                raise UnghostError("The page's server did not start: see the messages above.")
        yield
    finally:
        server.should_exit = True
        thread.join()
