"""Keeps the page and its server to this machine."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port, so that an SSH tunnel works.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
# Pictures come inside the markup, and a chat model's answer brings its own style. No script does.
_POLICY = (
    "default-src 'self'; img-src data: blob:; style-src 'self' 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class LocalOnly:
    """Refuses what other sites ask through the user's browser, and bars the page from them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update({"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"})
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
    return own_page and bool(_LOOPBACK.fullmatch(host))
