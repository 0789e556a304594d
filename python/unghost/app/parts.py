"""What the page's tabs share: how their events run, and the way to choose a photo."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr
import skimage.data

from unghost._utils.errors import UnghostError
from unghost.app import markup
from unghost.app.chat_bench import ChatPhoto
from unghost.app.workbench import Photo
from unghost.data.files import describe
from unghost.data.images import ImageLike

# No queue: Gradio's loses the answer to an event that joins just as the last one's stream closes.
EVENT: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden", "queue": False}
NO_PHOTO = "There is no photo: drop one in, or use the example."


def in_order(action: Callable[..., str]) -> Callable[..., Awaitable[str]]:
    """First come, first served, so that an old answer does not replace a newer one."""
    turn = asyncio.Lock()

    async def act(*inputs: Any) -> str:
        async with turn:
            return await asyncio.to_thread(action, *inputs)

    return act


class PhotoPicker:
    """`photo` holds what `read` made of the example or an upload, after each of `events`."""

    def __init__(
        self, page: gr.Blocks, read: Callable[[ImageLike], Photo | ChatPhoto], prefix: str = ""
    ) -> None:
        self._read, self.photo = read, gr.State()
        self.card = gr.HTML(elem_id=f"{prefix}photo")
        # gr.Image would open the file itself, and refuse or convert it by its own rules.
        upload = gr.File(
            show_label=False, height=52, elem_id=f"{prefix}upload", elem_classes="ug-upload"
        )
        problem = gr.HTML(visible=False, elem_id=f"{prefix}upload-problem")
        example = gr.Button("Use the example photo", size="sm")
        shown = [self.photo, self.card, problem]
        self.events = [
            gr.on([page.load, example.click], self._example, None, shown, **EVENT),
            upload.upload(self._upload, upload, [*shown, upload], **EVENT),
        ]

    def _example(self) -> tuple[Any, ...]:
        return _showing(self._read(skimage.data.astronaut()), "astronaut")

    def _upload(self, uploaded: str) -> tuple[Any, ...]:
        """Read the file and delete it. A bad one leaves the last photo in place."""
        name = Path(uploaded).name
        with tempfile.TemporaryDirectory(dir=Path(uploaded).parent) as folder:
            # Moved at once, since another tab's upload of the same file gets the same path.
            path = Path(uploaded).replace(Path(folder, name))

            def named(message: str) -> str:
                return message.replace(describe(path), describe(name))

            try:
                photo = self._read(path)
            except UnghostError as error:
                problem = markup.messages([named(str(error))], "error")
                return gr.skip(), gr.skip(), gr.update(value=problem, visible=True), None
        return *_showing(replace(photo, notes=list(map(named, photo.notes))), name), None


def _showing(photo: Photo | ChatPhoto, name: str) -> tuple[Any, ...]:
    return photo, markup.photo_card(photo, name), gr.update(value="", visible=False)
