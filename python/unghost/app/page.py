"""The page's controls. Messages go through `markup`: a toast would read them as HTML."""

from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from unghost._utils.errors import UnghostError
from unghost.app import markup
from unghost.app.chat_bench import ChatBench
from unghost.app.chat_tab import chat_tab
from unghost.app.controls import MOST_PROMPTS, Controls, entries
from unghost.app.parts import EVENT, NO_PHOTO, PhotoPicker, in_order
from unghost.app.workbench import Photo, Workbench
from unghost.attribution.methods import METHODS
from unghost.attribution.osp import DEFAULT_ATOMS

_EXAMPLE_PROMPTS = "helmet\nspace shuttle\ndog"
_FIRST_METHODS = ("densecam", "legrad", "daam")
_SET_OPACITY = "(value) => { document.body.style.setProperty('--ug-opacity', value); }"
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


def build_page(bench: Workbench, chat: ChatBench) -> gr.Blocks:
    with gr.Blocks(title="unghost", analytics_enabled=False, fill_width=True) as page:
        gr.HTML(markup.header(), elem_id="header")
        with gr.Tab("Prompts"):
            _prompts_tab(page, bench)
        with gr.Tab("Chat"):
            chat_tab(page, chat)
    return page


def _prompts_tab(page: gr.Blocks, bench: Workbench) -> None:
    gr.HTML(markup.about("Where does the model see it, and is it there at all?", bench.model))
    with gr.Row():
        with gr.Column(scale=0, min_width=340, elem_id="controls"):
            picker = PhotoPicker(page, bench.open)
            choices, opacity = _choices(bench)
        with gr.Column(min_width=340):
            words = _words()
            results = gr.HTML(elem_id="results", min_height=200)

    compare = EVENT | {
        "fn": in_order(partial(_compare, bench)),
        "inputs": [picker.photo, *words, *choices],
        "outputs": results,
        "show_progress": "minimal",
        "preprocess": False,  # a half-typed number gets our message, not Gradio's traceback
        "trigger_mode": "always_last",
    }
    for picked in picker.events:
        picked.then(**compare)
    typed = [event for box in words for event in (box.submit, box.blur)]
    gr.on([*typed, *(choice.change for choice in choices)], **compare)
    opacity.change(None, opacity, js=_SET_OPACITY, **EVENT)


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
    automatic.change(lambda on: gr.update(interactive=not on), automatic, cosine, **EVENT)
    return [methods, scale, atoms, automatic, cosine], opacity


def _compare(
    bench: Workbench,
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
        return markup.messages([NO_PHOTO], "error")
    try:
        controls = Controls(
            entries(prompts),
            tuple(sorted(methods, key=list(METHODS).index)),
            scale,
            entries(distractors),
            max_atoms,
            "auto" if automatic else max_cosine,
        )
        return markup.results(photo, bench.compare(photo, controls))
    except UnghostError as error:
        return markup.messages([str(error)], "error")
