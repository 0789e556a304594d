"""The concept atlas: one HTML page that needs no other file and no network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unghost._utils.errors import UnghostError
from unghost._utils.plotting import base64_text, finite, render
from unghost._utils.text import printable


def atlas_html(content: dict[str, Any], thumbnails: Sequence[bytes]) -> str:
    """Render `content`, whose crops each give the index of a JPEG in `thumbnails`."""
    for concept in content["concepts"]:
        for crop in concept["crops"]:
            if not 0 <= crop["thumbnail"] < len(thumbnails):
                raise UnghostError(
                    f"A crop of {concept['name']!r} has no thumbnail; discover the concepts again."
                )
    return render(
        Path(__file__).with_name("atlas.html.j2"),
        model=printable(content["model"]),
        content=finite(content),
        thumbnails=" ".join(map(base64_text, thumbnails)),
    )
