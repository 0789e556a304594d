"""An OpenAI-compatible server, and its key, which is kept out of all that is shown or stored."""

import logging
import os
import re
import ssl
import warnings
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlsplit

import openai

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.text import printable
from unghost.dictionary.answers import NoAnswerError

_KEY_VARIABLE = "UNGHOST_API_KEY"
_RETRIES = 12  # the client waits up to 8 s each time, so that these outlast a per-minute quota
_FAILURES_IN_A_ROW, _LONGEST_WAIT_S = 3, 120
_VISIBLE_ASCII = re.compile(r"[!-~]+")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")

# These log URLs and replies' headers, where a key may be, so they are silent during our requests.
_asking = ContextVar("asking", default=False)
for _name in ("openai._base_client", "httpx", "httpx2", "httpcore.http11", "httpcore2.http11"):
    logging.getLogger(_name).addFilter(lambda _: not _asking.get())


class Endpoint:
    """Shared between threads. The `openai` client backs off and retries what may yet succeed."""

    def __init__(self, url: str, key_variable: str | None, model: str, timeout: float) -> None:
        parts, key = _parse(url), _read_key(key_variable)
        origin, query = f"{parts.scheme}://{parts.netloc}", parts.query.replace("+", "%2B")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        parameters = parse_qsl(query, keep_blank_values=True)  # with a key's "+" kept, not a space
        self._secrets = _secrets(key, path, parameters)
        self.server = self._redact(origin)
        self.identity = self.server + path.replace(key, "")
        self._model, self._failures, self._reached = model, 0, False
        local = _LOOPBACK.fullmatch(parts.hostname or "")
        if key and parts.scheme == "http" and not local:
            message = f"The API key goes to {self.server} unencrypted: use https if you can."
            if key_variable is None:  # it may have been set for another server
                raise UnghostError(
                    f"${_KEY_VARIABLE} would go to {self.server} unencrypted: use https, unset it, "
                    f"or on a network that you trust pass --api-key-env {_KEY_VARIABLE}."
                )
            warnings.warn(message, UnghostWarning, stacklevel=3)
        try:
            http = openai.DefaultHttpxClient(
                follow_redirects=False,
                trust_env=not local,  # a server on this machine is never reached through a proxy
                verify=ssl.create_default_context(),
                event_hooks={"response": [_steer_retries]},
            )
        except (ValueError, ImportError):  # unquoted: it may hold a password
            raise UnghostError("The proxy cannot be used: set an http one, or none.") from None
        self._client = openai.OpenAI(
            base_url=origin + path,
            default_query=dict(parameters),
            api_key=key or "not sent",
            timeout=timeout,
            max_retries=_RETRIES,
            http_client=http,
        )
        # The client's default headers hold what OPENAI_* variables say, which is meant for OpenAI.
        omit: Any = openai.Omit()
        ours = {"Content-Type": "application/json", "User-Agent": "unghost"}
        ours["Authorization"] = f"Bearer {key}" if key else omit
        self._headers = {name: omit for name in self._client.default_headers if name not in ours}
        self._headers |= ours

    def close(self) -> None:
        """No thread sends another request."""
        self._client.close()

    def complete(self, question: str) -> str:
        question = question.encode(errors="replace").decode()  # a folder's name may not be UTF-8
        silence = _asking.set(True)
        try:
            self._require_reachable()
            # Nothing but the essentials: servers disagree on temperature, limits and JSON modes.
            reply = self._client.chat.completions.create(
                model=self._model,
                messages=[{"role": "user", "content": question}],
                extra_headers=self._headers,
            )
            self._failures = 0
            return self._redact(_content(reply))
        except openai.APIError as error:
            raise self._explain(error) from None
        except UnghostError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UnghostError(
                f"{self.server} did not reply with a chat completion: check the URL, which "
                "usually ends in /v1."
            ) from None
        finally:
            _asking.reset(silence)

    def _require_reachable(self) -> None:
        """Any reply will do. Without this, a wrong address would be retried for a minute."""
        if self._reached:
            return
        try:
            with suppress(openai.APIStatusError, openai.APITimeoutError):
                once = self._client.with_options(max_retries=0)
                once.models.with_raw_response.list(extra_headers=self._headers)
        except openai.APIConnectionError as error:
            reason = self._quote(str(error.__cause__))
            raise UnghostError(f"Cannot reach {self.server} ({reason}): check the URL.") from None
        self._reached = True

    def _explain(self, error: openai.APIError) -> UnghostError:
        """`NoAnswerError` costs one class, and any other error stops the job."""
        reason = self._quote(str(error.__cause__))
        if isinstance(error, openai.APITimeoutError):
            reason = f"no answer within the time-out of {self._client.timeout:g} s"
        elif isinstance(error, openai.APIStatusError):
            status, text = error.status_code, error.response.text
            if refusal := _refusal(error.response):
                return UnghostError(f"{self.server} {refusal}")
            said = re.search(r'"message"\s*:\s*"((?:[^"\\]|\\.)*)"', text)
            reason = f"HTTP {status}: {self._quote(said[1] if said else text)}".removesuffix(": ")
            if status < 500 and status not in (408, 409, 429):
                if re.search(r"content[_ ](?:filter|policy)", text, re.IGNORECASE):
                    return NoAnswerError(f"{self.server} declined the question ({reason})")
                return UnghostError(
                    f"{self.server} rejected the request ({reason}): check the model's name, and "
                    "the URL, which usually ends in /v1."
                )
        self._failures += 1
        if self._failures >= _FAILURES_IN_A_ROW:
            return UnghostError(f"{self.server} keeps failing ({reason}): try again later.")
        return NoAnswerError(f"{self.server} failed ({reason}); run again")

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = secret.sub("<hidden>", text)
        return text

    def _quote(self, text: str) -> str:
        return printable(" ".join(self._redact(text).split()), 200)


def _steer_retries(response: Any) -> None:
    body = response.read()
    if response.status_code == 200 and b'"error"' in body and b'"choices"' not in body:
        response.status_code = 502  # as gateways relay a failure
    if response.status_code != 200 and _refusal(response):
        response.headers["x-should-retry"] = "false"


def _refusal(response: Any) -> str | None:
    """Why asking again cannot help. It never quotes the reply, which may hold a part of the key."""
    status, wait = response.status_code, response.headers.get("Retry-After", "")
    names_key = re.search(r"api[_ ]key|authorization", response.text, re.IGNORECASE)
    if "insufficient_quota" in response.text:
        return "says that the key's quota is used up: add credit, or use another key."
    if status in (401, 403) or (status == 400 and names_key):
        return (
            f"refused access (HTTP {status}): check the key in {_KEY_VARIABLE}, or in the "
            "variable that you named."
        )
    if 300 <= status < 400:
        return f"redirects (HTTP {status}), and the key is not sent on: give the final URL."
    if wait.isdecimal() and float(wait) > _LONGEST_WAIT_S:
        return f"asks for a long wait (HTTP {status}, {float(wait):g} s): try again later."
    return None


def _content(reply: Any) -> str:
    content = reply.choices[0].message.content if len(reply.choices) else None
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    return "".join(part.get("text", "") for part in parts)


def _parse(url: str) -> SplitResult:
    """No message quotes what it was given, since a key may be pasted in the wrong place."""
    with suppress(AttributeError, TypeError, ValueError):
        parts = urlsplit(url.strip())
        host, _ = (parts.hostname or "").encode("idna"), parts.port
        plain = _VISIBLE_ASCII.fullmatch(url.strip()) and "@" not in parts.netloc
        if host and plain and parts.scheme in ("http", "https"):
            return parts
    raise UnghostError(
        "The URL must be an http or https address with no user or password, such as "
        f"http://localhost:8000/v1. A key goes in {_KEY_VARIABLE}."
    )


def _read_key(variable: str | None) -> str:
    key = os.environ.get(_KEY_VARIABLE if variable is None else variable, "").strip()
    if variable is not None and not key:
        raise UnghostError(
            "The environment variable named for the API key is not set: give the variable's "
            "name, not the key, and export it."
        )
    if key and not _VISIBLE_ASCII.fullmatch(key):
        raise UnghostError("The API key has a space or a non-ASCII character: copy it again.")
    return key


def _secrets(key: str, path: str, query: list[tuple[str, str]]) -> list[re.Pattern[str]]:
    """The key, and what may be one in the URL, also as JSON and URLs escape them."""
    secrets = {key, *(part for part in path.split("/") if len(part) >= 24)}
    for name, value in query:
        if len(value or name) >= 8 or re.search("key|token|secret|sig|auth|pass|code", name, re.I):
            secrets.add(value or name)
    patterns = []
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        spelt = "".join(rf"(?:\\?{re.escape(c)}|%{ord(c):02x}|\\u{ord(c):04x})" for c in secret)
        # A placeholder such as "x" is hidden only as a whole word.
        patterns.append(re.compile(spelt if len(secret) >= 8 else rf"(?<!\w){spelt}(?!\w)", re.I))
    return patterns
