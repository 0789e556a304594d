"""The page's controls. Messages go through `markup`: a toast would read them as HTML."""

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
from unghost.app.controls import MOST_PROMPTS, Controls, entries
from unghost.app.workbench import Photo, Workbench
from unghost.attribution.methods import METHODS
from unghost.attribution.osp import DEFAULT_ATOMS
from unghost.data.files import describe

_EXAMPLE_PROMPTS = "helmet\nspace shuttle\ndog"
_FIRST_METHODS = ("densecam", "legrad", "daam")
_SET_OPACITY = "(value) => { document.body.style.setProperty('--ug-opacity', value); }"
# No queue: Gradio's loses the answer to an event that joins just as the last one's stream closes.
_EVENT: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden", "queue": False}
_SCALE_HELP = {
    "calibrated": "calibrated stays dark for what is absent.",
    "minmax": "minmax stretches each map to full brightness.",
}


def look() -> dict[str, Any]:
    """System fonts only: there is nothing to fetch."""
    theme = gr.themes.Default(
        primary_hue="orange",
        neutral_hue="zinc",
        font=[gr.themes.Font(name) for name in ("system-ui", "sans-serif")],
        font_mono=[gr.themes.Font(name) for name in ("ui-monospace", "monospace")],
    ).set(
        body_text_color_subdued="*neutral_500",
        body_text_color_subdued_dark="*neutral_400",
        checkbox_label_padding="4px 7px",
        checkbox_label_text_size="13px",
        checkbox_label_gap="5px",
        block_radius="10px",
    )
    return {"theme": theme, "css": Path(__file__).with_name("style.css").read_text("utf-8")}


def build_page(bench: Workbench) -> gr.Blocks:
    actions = _Actions(bench)
    with gr.Blocks(title="unghost", analytics_enabled=False, fill_width=True) as page:
        photo = gr.State()
        gr.HTML(markup.header(bench.model), elem_id="header")
        with gr.Row():
            with gr.Column(scale=0, min_width=340, elem_id="controls"):
                card = gr.HTML(elem_id="photo")
                # gr.Image would open the file itself, and refuse or convert it by its own rules.
                upload = gr.File(show_label=False, height=52, elem_id="upload")
                problem = gr.HTML(visible=False, elem_id="upload-problem")
                example = gr.Button("Use the example photo", size="sm")
                choices, opacity = _choices(bench)
            with gr.Column(min_width=340):
                words = _words()
                results = gr.HTML(elem_id="results", min_height=200)

        compare = _EVENT | {
            "fn": _in_order(actions.compare),
            "inputs": [photo, *words, *choices],
            "outputs": results,
            "show_progress": "minimal",
            "preprocess": False,  # a half-typed number gets our message, not Gradio's traceback
            "trigger_mode": "always_last",
        }
        shown = [photo, card, problem]
        gr.on([page.load, example.click], actions.example, None, shown, **_EVENT).then(**compare)
        upload.upload(actions.upload, upload, [*shown, upload], **_EVENT).then(**compare)
        typed = [event for box in words for event in (box.submit, box.blur)]
        gr.on([*typed, *(choice.change for choice in choices)], **compare)
        opacity.change(None, opacity, js=_SET_OPACITY, **_EVENT)
    return page


def _in_order(action: Callable[..., str]) -> Callable[..., Awaitable[str]]:
    """First come, first served, so that an old answer does not replace a newer one."""
    turn = asyncio.Lock()

    async def act(*inputs: Any) -> str:
        async with turn:
            return await asyncio.to_thread(action, *inputs)

    return act


def _words() -> list[gr.Textbox]:
    with gr.Row():
        prompts = gr.Textbox(
            _EXAMPLE_PROMPTS,
            label="Prompts",
            info=f"Up to {MOST_PROMPTS}, one a line. Press Shift+Enter.",
            lines=3,
            max_lines=6,
            min_width=280,
        )
        distractors = gr.Textbox(
            label="Distractors",
            info="What a prompt could be mistaken for, one a line. OSP takes them out.",
            placeholder="Empty: the default vocabulary",
            lines=3,
            max_lines=6,
            min_width=280,
        )
    return [prompts, distractors]


def _choices(bench: Workbench) -> tuple[list[Any], gr.Slider]:
    methods = gr.CheckboxGroup(
        [(METHODS[name].title, name) for name in bench.methods],
        value=[name for name in bench.methods if name in _FIRST_METHODS],
        label="Methods",
    )
    about = " ".join(_SCALE_HELP[name] for name in bench.scales if name in _SCALE_HELP)
    scale = gr.Radio(bench.scales, value=bench.scales[0], label="Scale", info=about)
    opacity = gr.Slider(0, 1, 1, step=0.05, label="Opacity")
    with gr.Accordion("OSP settings", open=False):
        atoms = gr.Slider(
            0, 32, DEFAULT_ATOMS, step=1, label="max_atoms", info="The most distractors to remove."
        )
        automatic = gr.Checkbox(True, label="Automatic cosine limit")
        cosine = gr.Slider(
            0,
            1,
            0.9,
            step=0.01,
            label="max_cosine",
            info="Distractors this similar to the prompt stay in.",
            interactive=False,
        )
    automatic.change(lambda on: gr.update(interactive=not on), automatic, cosine, **_EVENT)
    return [methods, scale, atoms, automatic, cosine], opacity


class _Actions:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench

    def example(self) -> tuple[Any, ...]:
        return _showing(self._bench.open(skimage.data.astronaut()), "astronaut")

    def upload(self, uploaded: str) -> tuple[Any, ...]:
        """Read the file and delete it. A bad one leaves the last photo in place."""
        name = Path(uploaded).name
        with tempfile.TemporaryDirectory(dir=Path(uploaded).parent) as folder:
            # Moved at once, since another tab's upload of the same file gets the same path.
            path = Path(uploaded).replace(Path(folder, name))

            def named(message: str) -> str:
                return message.replace(describe(path), describe(name))

            try:
                photo = self._bench.open(path)
            except UnghostError as error:
                problem = markup.messages([named(str(error))], "error")
                return gr.skip(), gr.skip(), gr.update(value=problem, visible=True), None
        return *_showing(replace(photo, notes=list(map(named, photo.notes))), name), None

    def compare(
        self,
        photo: Photo | None,
        prompts: str,
        distractors: str,
        methods: list[str],
        scale: str,
        max_atoms: int,
        automatic: bool,
        max_cosine: float,
    ) -> str:
        if photo is None:
            return markup.messages(["There is no photo: drop one in, or use the example."], "error")
        try:
            controls = Controls(
                entries(prompts),
                tuple(sorted(methods, key=list(METHODS).index)),
                scale,
                entries(distractors),
                max_atoms,
                "auto" if automatic else max_cosine,
            )
            return markup.results(photo, self._bench.compare(photo, controls))
        except UnghostError as error:
            return markup.messages([str(error)], "error")


def _showing(photo: Photo, name: str) -> tuple[Any, ...]:
    return photo, markup.photo_card(photo, name), gr.update(value="", visible=False)
