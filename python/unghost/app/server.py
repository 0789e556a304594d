"""Serves the page on loopback.

Gradio's `launch` is not used: it takes hosts, share links and proxies from the environment, and
finds a port taken only after the model has loaded.
"""

import os
import socket
import tempfile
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
    with (
        _listen(port) as listener,
        tempfile.TemporaryDirectory(prefix="unghost-app-") as uploads,
        _gradio_environment(uploads),
    ):
        gradio = import_extra("gradio", "app")
        from fastapi import FastAPI

        from unghost.app.chat_bench import ChatBench
        from unghost.app.guard import LocalOnly
        from unghost.app.page import build_page, look
        from unghost.app.workbench import Workbench

        bench = Workbench(load())
        chat = ChatBench(load_chat, chat_model, bench.lock)
        site = gradio.mount_gradio_app(
            FastAPI(openapi_url=None),
            build_page(bench, chat),
            "/",
            server_name=HOST,
            footer_links=[],
            run_history=False,
            show_error=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            **look(),
        )
        with _running(LocalOnly(site), listener):
            try:
                yield f"http://{HOST}:{listener.getsockname()[1]}/"
            finally:
                site.routes[-1].app.stop_event.set()  # ends open tabs' heartbeat streams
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
def _gradio_environment(uploads: str) -> Iterator[None]:
    """Ours in place of the user's variables, some of which Gradio reads as it is imported."""
    ours = {"GRADIO_ANALYTICS_ENABLED": "False", "GRADIO_TEMP_DIR": uploads}
    names = [name for name in os.environ if name.startswith("GRADIO_") or name == "SPACE_ID"]
    theirs = {name: os.environ.pop(name) for name in names}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
        os.environ.update(theirs)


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
