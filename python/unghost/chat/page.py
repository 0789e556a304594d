"""An answer as HTML in which a click on a phrase shows its map. It needs no script."""

import math
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from unghost._utils.plotting import data_url, render
from unghost._utils.text import printable, printable_lines
from unghost.attribution.figure import overlaid
from unghost.chat import marking
from unghost.data.images import shrunk

if TYPE_CHECKING:
    from unghost.chat.explanation import ChatExplanation

_LONGEST_SIDE = 1400  # in pixels, of a panorama
_AREA = 560 * 420


def draw_html(result: "ChatExplanation", *, whole_page: bool = False) -> str:
    """A page that needs no other file, or a part of one, for a notebook or the app."""
    image, phrases = result.image, result.phrases
    side = math.sqrt(_AREA * max(image.size) / min(image.size))
    photo = shrunk(image, min(round(side), _LONGEST_SIDE))
    small = shrunk(photo, max(max(photo.size) // 2, 64))
    cards = [
        {
            "tag": marking.tag(index, phrase),
            "claim": printable(phrase.claim, 200),
            "verdict": marking.verdict(phrase),
            "score": marking.score(phrase),
            "map": None if phrase.grid is None else data_url(overlaid(photo, phrase.grid)),
            "small": None if phrase.grid is None else data_url(overlaid(small, phrase.grid)),
        }
        for index, phrase in enumerate(phrases)
    ]
    return render(
        Path(__file__).with_name("answer.html.j2"),
        whole_page=whole_page,
        # A notebook may hold any number of answers, each with its own choice of phrase.
        id="answer" if whole_page else f"answer-{uuid.uuid4().hex[:12]}",
        question=printable_lines(result.question),
        heading=marking.heading(result),
        pieces=list(marking.pieces(result)),
        notes=marking.notes(result),
        about=f"{printable(result.model)} · {result.method}",
        photo=data_url(photo),
        is_wide=image.width > 2.5 * image.height,
        cards=cards,
        has_maps=any(card["map"] for card in cards),
        first=min(range(len(phrases)), key=lambda i: phrases[i].grounding, default=None),
    )
