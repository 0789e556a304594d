"""The chat tab's controls. A click on a phrase needs no word with the server."""

from functools import partial
from typing import Any

import gradio as gr

from unghost._utils.errors import UnghostError
from unghost.app import markup
from unghost.app.chat_bench import MOST_TOKENS, ChatBench, ChatPhoto
from unghost.app.controls import entries
from unghost.app.parts import EVENT, NO_PHOTO, PhotoPicker, in_order
from unghost.chat.explainer import DEFAULT_QUESTION, MAX_TOKENS, Request
from unghost.chat.methods import DEFAULT_METHOD, METHODS
from unghost.chat.page import draw_html

_READY = "Press Ask. Doubtful phrases will be marked, and a click on a phrase shows its map."


def chat_tab(page: gr.Blocks, bench: ChatBench) -> None:
    gr.HTML(markup.about("Did the chat model see what it said?", bench.model))
    with gr.Row():
        with gr.Column(scale=0, min_width=340, elem_id="chat-controls"):
            picker = PhotoPicker(page, bench.open, "chat-")
            choices = _choices()
        with gr.Column(min_width=340):
            with gr.Row():
                question = gr.Textbox(DEFAULT_QUESTION, label="Question", max_lines=4)
                answer = gr.Textbox(
                    label="Given answer", placeholder="Empty: the model's own", max_lines=6
                )
            ask = gr.Button("Ask", variant="primary")
            results = gr.HTML(_hint(_READY), elem_id="chat-results", min_height=200)

    asked = [ask.click, question.submit, answer.submit]
    gr.on(asked, partial(_waiting, bench), None, results, **EVENT).then(
        in_order(partial(_explain, bench)),
        [picker.photo, question, answer, *choices],
        results,
        preprocess=False,  # a half-typed number gets our message, not Gradio's traceback
        trigger_mode="always_last",
        **EVENT,
    )
    picker.card.change(partial(_hint, _READY), None, results, **EVENT)


def _choices() -> list[Any]:
    method = gr.Radio(
        list(METHODS),
        value=DEFAULT_METHOD,
        label="Method",
        info=f"All but {DEFAULT_METHOD} are baselines.",
    )
    with gr.Accordion("Chat settings", open=False):
        phrases = gr.Textbox(
            label="Phrases",
            info="Judge only these words of the answer, one phrase a line.",
            lines=2,
            max_lines=6,
        )
        tokens = gr.Slider(
            1, MOST_TOKENS, MAX_TOKENS, step=1, label="max_tokens", info="Where an answer is cut."
        )
        split = gr.Checkbox(False, label="Show the model the photo in parts too")
    return [method, phrases, tokens, split]


def _hint(text: str) -> str:
    return markup.messages([text], "hint")


def _waiting(bench: ChatBench) -> str:
    loading = f"Loading {bench.model}, which may first have to be downloaded…"
    return _hint("Working…" if bench.is_loaded else loading)


def _explain(
    bench: ChatBench,
    photo: ChatPhoto | None,
    question: str,
    answer: str | None,
    method: str,
    phrases: str | None,
    max_tokens: int,
    split: bool,
) -> str:
    if photo is None:
        return markup.messages([NO_PHOTO], "error")
    try:
        given, named = (answer or "").strip() or None, entries(phrases or "") or None
        request = Request.checked(question, given, named, method, max_tokens)
        result, notes = bench.explain(photo, request, split)
    except UnghostError as error:
        return markup.messages([str(error)], "error")
    return markup.messages(notes, "warning") + draw_html(result)
