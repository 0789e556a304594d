"""`unghost chat`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from unghost._utils.claims import require_writable
from unghost._utils.errors import UnghostError
from unghost._utils.text import printable
from unghost.cli.chat_flags import ChatFlags, ChatMethodFlag, MaxTokensFlag, SplitFlag
from unghost.cli.explain import OutFlag
from unghost.cli.options import JsonFlag, with_flag_groups
from unghost.cli.printing import print_json, print_line, print_table

if TYPE_CHECKING:
    from unghost.chat.explanation import ChatExplanation


@with_flag_groups
def chat(
    image: Annotated[str, Argument(metavar="IMAGE", help="An image file.")],
    model: ChatFlags,
    question: Annotated[
        str | None, Argument(metavar="[QUESTION]", help="By default, 'Describe this image.'")
    ] = None,
    answer: Annotated[
        str | None, Option(help="Explain this answer, and not the model's own.")
    ] = None,
    phrase: Annotated[
        list[str] | None, Option(help="Judge only these words of the answer. Repeat for more.")
    ] = None,
    method: ChatMethodFlag = None,
    max_tokens: MaxTokensFlag = None,
    split: SplitFlag = False,
    out: OutFlag = Path("unghost-chats"),
    as_json: JsonFlag = False,
) -> None:
    """Ask a chat model about an image, and see whether it saw what it said."""
    if question is not None and os.path.isfile(question):  # as from `unghost chat *.jpg`
        raise UnghostError(f"The question {question!r} is a file: give one image, then a question.")

    from unghost.chat.explainer import DEFAULT_QUESTION, MAX_TOKENS, Request
    from unghost.chat.methods import DEFAULT_METHOD
    from unghost.data.images import load_image

    request = Request.checked(
        DEFAULT_QUESTION if question is None else question,
        answer,
        phrase or None,
        DEFAULT_METHOD if method is None else method,
        max_tokens or MAX_TOKENS,
    )
    photo = load_image(image)
    require_writable(out)
    result = model.load().view(photo, split=split).explain(request)
    summary = result.save(out, name=image)
    if as_json:
        print_json(summary)
    else:
        _print_answer(result)
        print_line("Wrote " + ", ".join(summary["files"].values()))


def _print_answer(result: "ChatExplanation") -> None:
    from unghost.chat import marking

    def marked(piece: marking.Piece) -> str:
        if piece.is_tag:
            return f"[{piece.text}]"
        return f"[[{piece.text}]]" if piece.doubtful else piece.text

    for line in "".join(map(marked, marking.pieces(result))).split("\n"):
        print_line(line)
    print_line("")
    rows = [
        (marking.tag(i, p), printable(p.claim, 60), marking.score(p), marking.verdict(p))
        for i, p in enumerate(result.phrases)
    ]
    if rows:
        print_table(("phrase", "claim", "grounding", "verdict"), rows)
    for line in marking.notes(result):
        print_line(line)
