"""Figures, and HTML pages that need no other file and no network."""

import base64
import hashlib
import io
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure
from PIL import Image

_STYLE: dict[Any, Any] = {
    # Users' text stays text: no TeX, and no $...$.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def png(draw: Callable[[], Figure], dpi: int = 150) -> bytes:
    """Draw in unghost's style, without pyplot, so that the user's own figures are untouched."""
    buffer = io.BytesIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # shown as a box; the JSON has it
        draw().savefig(buffer, format="png", dpi=dpi, facecolor="white")
    return buffer.getvalue()


def render(template: Path, **variables: Any) -> str:
    """Templates escape what they print, and `csp_hash` names a style or script in a policy.

    They include their neighbours by name, and another package's files as "report/heat.js".
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, template.parent.parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["csp_hash"] = _csp_hash
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(template.name).render(**variables)


def finite(content: Any) -> Any:
    """A browser's JSON has no NaN, and one would blank the whole page: they become null."""
    return json.loads(json.dumps(content), parse_constant=lambda _: None)


def base64_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def data_url(image: Image.Image) -> str:
    """In the page itself, so that the photo needs no file of its own."""
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64_text(stream.getvalue())


def _csp_hash(source: str) -> str:
    return "sha256-" + base64_text(hashlib.sha256(source.encode()).digest())
