"""An endpoint's URL and key, checked, and kept out of all that is shown or stored."""

import ipaddress
import os
import re
import warnings
from urllib.parse import unquote, urlsplit

from unghost._utils.errors import UnghostError, UnghostWarning

KEY_VARIABLE = "UNGHOST_API_KEY"

_VISIBLE_ASCII = re.compile(r"[!-~]+")
_SECRET_PARAMETER = re.compile("key|token|secret|sig|auth|pass|code", re.IGNORECASE)
_LONG = 8


class Credentials:
    """No message here quotes what it was given, since a key may be pasted in the wrong place."""

    def __init__(self, url: str, key_variable: str | None) -> None:
        try:
            parts = urlsplit(url := url.strip())
            host, _ = parts.hostname or "", parts.port
            valid = host.encode("idna") and parts.scheme in ("http", "https")
        except (AttributeError, TypeError, ValueError):
            valid = False
        if not valid or not _VISIBLE_ASCII.fullmatch(url):
            raise UnghostError(
                "The URL is not a valid http or https address: write it as in "
                "http://localhost:8000/v1."
            )
        if "@" in parts.netloc:
            raise UnghostError(f"The URL holds a user or password: put the key in {KEY_VARIABLE}.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self.url = parts._replace(path=f"{path}/chat/completions", fragment="").geturl()
        self.key = _read_key(key_variable)
        self.is_local = _is_loopback(host)

        secrets = {self.key}
        for name, _, value in (pair.partition("=") for pair in parts.query.split("&")):
            if len(value or name) >= _LONG or _SECRET_PARAMETER.search(name):
                secrets.add(unquote(value or name))
        secrets |= {part for part in path.split("/") if len(part) >= 3 * _LONG}
        self._secrets = [_spellings(s) for s in sorted(secrets, key=len, reverse=True) if s]
        self.server = self.redact(f"{parts.scheme}://{parts.netloc}")
        self.identity = self.server + (path.replace(self.key, "") if self.key else path)
        if self.key and parts.scheme == "http" and not self.is_local:
            warnings.warn(
                f"The API key goes to {self.server} unencrypted: use https if you can.",
                UnghostWarning,
                stacklevel=3,
            )

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = secret.sub("<hidden>", text)
        return text


def _read_key(variable: str | None) -> str:
    key = os.environ.get(KEY_VARIABLE if variable is None else variable, "").strip()
    if variable is not None and not key:
        raise UnghostError(
            "The environment variable named for the API key is not set: give the variable's "
            "name, not the key, and export it."
        )
    if key and not _VISIBLE_ASCII.fullmatch(key):
        raise UnghostError("The API key has a space or a non-ASCII character: copy it again.")
    return key


def _spellings(secret: str) -> re.Pattern[str]:
    """Match a secret also as JSON and URLs escape it, and a placeholder like "x" only as a word."""
    escaped = (rf"(?:\\?{re.escape(c)}|%{ord(c):02x}|\\u{ord(c):04x})" for c in secret)
    pattern = "".join(escaped)
    return re.compile(pattern if len(secret) >= _LONG else rf"(?<!\w){pattern}(?!\w)", re.I)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
