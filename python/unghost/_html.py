"""HTML pages that need no other file and no network."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import jinja2


def render(template: Path, **variables: Any) -> str:
    """Templates escape what they print, and `csp_hash` names a style or script in a policy."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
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


def _csp_hash(source: str) -> str:
    return "sha256-" + base64_text(hashlib.sha256(source.encode()).digest())
