"""The server's routes. The browser keeps the photo and the words, so a restart loses nothing."""

import secrets
from collections import OrderedDict
from functools import partial
from pathlib import Path

import skimage.data
import xxhash
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from unghost._utils.errors import UnghostError
from unghost._utils.text import printable
from unghost.app import markup
from unghost.app.chat_bench import ChatBench
from unghost.app.tabs import tabs_for
from unghost.app.workbench import Photo, Workbench

MOST_PHOTOS = 4
MOST_PHOTO_BYTES, MOST_FORM_BYTES = 2**30, 2**24
# The only files that are served.
_ASSETS = {"page.js": "text/javascript", "keep.js": "text/javascript", "style.css": "text/css"}
# What `page.js` answers by loading the page again, and by sending its photo again.
_OTHER_EDITION, _PHOTO_GONE = 409, 410


class Site:
    def __init__(self, bench: Workbench, chat: ChatBench) -> None:
        self._bench, self._tabs = bench, tabs_for(bench, chat)
        # A photo is had only by its ticket, which only the browser tab that sent it knows.
        self._photos: OrderedDict[str, Photo] = OrderedDict()
        page = partial(markup.page, bench, chat.model, list(self._tabs))
        # A page that is left open over a restart may name another model, or offer other methods.
        self._edition = xxhash.xxh3_64_hexdigest(page("").encode())
        routes = [
            Route("/", HTMLResponse(page(self._edition))),
            *(
                Route(f"/{name}", Response(_asset(name), media_type=kind))
                for name, kind in _ASSETS.items()
            ),
            Route("/example", self._example, methods=["POST"]),
            Route("/photo", self._upload, methods=["POST"]),
            Route("/{tab}/{what}", self._answer, methods=["POST"]),
        ]
        handlers = dict.fromkeys((UnghostError, ClientDisconnect), _refusal)
        self.app = Starlette(routes=routes, exception_handlers=handlers)

    async def _example(self, _: Request) -> Response:
        photo = await run_in_threadpool(self._bench.open, skimage.data.astronaut(), "astronaut")
        return self._admit(photo)

    async def _upload(self, request: Request) -> Response:
        name = printable(request.query_params.get("name", "photo"))
        content = await _body(request, MOST_PHOTO_BYTES, repr(name))
        return self._admit(await run_in_threadpool(self._bench.open, content, name))

    def _admit(self, photo: Photo) -> Response:
        self._photos[ticket := secrets.token_urlsafe()] = photo
        if len(self._photos) > MOST_PHOTOS:
            self._photos.popitem(last=False)
        return JSONResponse({"ticket": ticket, "card": markup.photo_card(photo)})

    async def _answer(self, request: Request) -> Response:
        """A tab's results as markup, or one of its files."""
        fields = QueryParams(await _body(request, MOST_FORM_BYTES, "The text"))
        if fields.get("edition") != self._edition:
            raise HTTPException(_OTHER_EDITION)
        if (ticket := fields.get("ticket", "")) not in self._photos:
            raise HTTPException(_PHOTO_GONE)
        self._photos.move_to_end(ticket)
        photo, what = self._photos[ticket], request.path_params["what"]
        tab = self._tabs.get(request.path_params["tab"])
        if tab is None or what not in ("results", *tab.files):
            raise HTTPException(404)

        def work() -> Response:
            result, notes = tab.ask(photo, fields)
            if what == "results":
                return HTMLResponse(markup.warnings(notes) + tab.draw(photo, result))
            with self._bench.lock:  # matplotlib's style is process-wide
                return Response(tab.files[what](result), media_type="application/octet-stream")

        return await run_in_threadpool(work)


def _asset(name: str) -> bytes:
    return Path(__file__).with_name(name).read_bytes()


async def _body(request: Request, most: int, what: str) -> bytes:
    content = bytearray()
    async for chunk in request.stream():  # to its end, or the browser sees a lost connection
        if len(content) <= most:
            content += chunk
    if len(content) > most:
        raise UnghostError(f"{what} is over the page's limit of {most >> 20:,} MiB.")
    return bytes(content)


def _refusal(_: Request, error: Exception) -> Response:
    return PlainTextResponse(printable(str(error)), 400)
