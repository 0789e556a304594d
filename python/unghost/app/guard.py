"""Keeps the page and its server to this machine."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port, so that an SSH tunnel works.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
# Gradio's routes that fetch a URL, or hand an upload back. The page uses none.
_FETCHING = re.compile(r"/gradio_api/(file|proxy)[=/]")
# Gradio's own scripts need both of the unsafe sources.
_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'none'"


class LocalOnly:
    """Refuses what other sites ask through the user's browser, and bars the page from them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
            await send(message)

        if scope["type"] == "lifespan" or _allowed(scope):
            await self._app(scope, receive, send_with_policy)
        else:
            refusal = PlainTextResponse("unghost serves only its own page, on 127.0.0.1.", 403)
            await refusal(scope, receive, send)


def _allowed(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    own_page = headers.get("origin") in (None, f"http://{host}")
    return own_page and bool(_LOOPBACK.fullmatch(host)) and not _FETCHING.match(scope["path"])
