"""An OpenAI-compatible server, and its key, which is kept out of all that is shown or stored."""

import ipaddress
import os
import re
import threading
import time
import warnings
from contextlib import closing
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import openai

from unghost._utils.errors import UnghostError, UnghostWarning
from unghost._utils.text import printable
from unghost.dictionary.answers import NoAnswerError

_KEY_VARIABLE = "UNGHOST_API_KEY"
_RETRIES = 12  # the client waits up to 8 s each time, so that these outlast a per-minute quota
_FAILURES_IN_A_ROW = 3
_MOST_BYTES = 4 * 2**20
_NO_KEEP_ALIVE = httpx2.Limits(max_keepalive_connections=0)  # so nothing is left to close
_FILTERED = re.compile(r"content[_ ](?:filter|policy)", re.IGNORECASE)
_BAD_KEY = re.compile(r"api[_ ]key|authorization", re.IGNORECASE)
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
            raise UnghostError(f"The URL holds a user or password: put the key in {_KEY_VARIABLE}.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        self.url = parts._replace(path=f"{path}/chat/completions", fragment="").geturl()
        self.key = _read_key(key_variable)
        self._is_local = _is_loopback(host)

        secrets = {self.key}
        for name, _, value in (pair.partition("=") for pair in parts.query.split("&")):
            if len(value or name) >= _LONG or _SECRET_PARAMETER.search(name):
                secrets.add(unquote(value or name))
        secrets |= {part for part in path.split("/") if len(part) >= 3 * _LONG}
        self._secrets = [_spellings(s) for s in sorted(secrets, key=len, reverse=True) if s]
        self.server = self.redact(f"{parts.scheme}://{parts.netloc}")
        self.identity = self.server + (path.replace(self.key, "") if self.key else path)
        if self.key and parts.scheme == "http" and not self._is_local:
            warnings.warn(
                f"The API key goes to {self.server} unencrypted: use https if you can.",
                UnghostWarning,
                stacklevel=3,
            )

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = secret.sub("<hidden>", text)
        return text

    def quote(self, text: str) -> str:
        """What a server said, fit for a message."""
        return printable(" ".join(self.redact(text).split()), 200)

    def proxy(self) -> str | None:
        """The environment's proxy. A server on this machine is never reached through one."""
        parts = urlsplit(self.url)
        if self._is_local or proxy_bypass(parts.netloc):
            return None
        proxy = getproxies().get(parts.scheme)
        return f"http://{proxy}" if proxy and "://" not in proxy else proxy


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


class Endpoint:
    """Shared between threads. The `openai` client backs off and retries what may yet succeed."""

    def __init__(self, credentials: Credentials, model: str, timeout: float) -> None:
        self._credentials, self._model, self._timeout = credentials, model, timeout
        self._failures = 0
        self._transport = _Transport(credentials, timeout)
        self._client = openai.OpenAI(
            base_url=credentials.server,
            api_key="added by the transport",
            timeout=timeout,
            max_retries=_RETRIES,
            http_client=httpx2.Client(transport=self._transport),
        )

    def close(self) -> None:
        """Make every thread give up before its next request."""
        self._transport.stopped.set()

    def complete(self, question: str) -> str:
        server, ends = self._credentials.server, list[Any]()
        question = question.encode(errors="replace").decode()  # a folder's name may not be UTF-8
        chat = self._client.with_options(on_call_finished=ends.append).chat
        try:
            # Nothing but the essentials: servers disagree on temperature, limits and JSON modes.
            reply = chat.completions.create(
                model=self._model, messages=[{"role": "user", "content": question}]
            )
            content = _content(reply)
        except openai.APITimeoutError:
            reason = f"no answer within the time-out of {self._timeout:g} s"
        except openai.APIConnectionError as error:
            reason = self._credentials.quote(str(error.__cause__))
        except openai.APIStatusError as error:
            reason = _reason(error.response, self._credentials)
        except UnghostError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UnghostError(
                f"{server} did not reply with a chat completion: check the URL, which usually "
                "ends in /v1."
            ) from None
        else:
            self._failures = 0
            return self._credentials.redact(content)
        if ends[0].stop_reason == "retry_delay_exceeded":
            raise UnghostError(f"{server} asks for a long wait ({reason}): try again later.")
        self._failures += 1
        if self._failures >= _FAILURES_IN_A_ROW:
            raise UnghostError(f"{server} keeps failing ({reason}): try again later.")
        raise NoAnswerError(f"{server} failed {ends[0].attempts_sent} times ({reason}); run again")


def _content(reply: Any) -> str:
    message = reply.choices[0].message if len(reply.choices) else None
    content = message and message.content
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    return "".join(part.get("text", "") for part in parts)


class _Transport(httpx2.HTTPTransport):
    """Below the client, which would log the URL, and send on what OPENAI_* variables hold.

    So only this knows the URL and the key. What it raises as `UnghostError` is not retried.
    """

    def __init__(self, credentials: Credentials, timeout: float) -> None:
        try:
            super().__init__(proxy=credentials.proxy(), limits=_NO_KEEP_ALIVE)
        except (ValueError, ImportError, httpx2.InvalidURL):  # unquoted: it may hold a password
            raise UnghostError("The proxy cannot be used: set an http one, or none.") from None
        self._credentials, self._timeout = credentials, timeout
        self._has_replied = False
        self.stopped = threading.Event()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        if self.stopped.is_set():
            raise NoAnswerError("the job was stopped")
        credentials = self._credentials
        headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "User-Agent": "unghost",
        }
        if credentials.key:
            headers["Authorization"] = f"Bearer {credentials.key}"
        ours = httpx2.Request(
            "POST",
            credentials.url,
            headers=headers,
            content=request.content,
            extensions=request.extensions,
        )
        deadline = time.monotonic() + self._timeout
        try:
            with closing(super().handle_request(ours)) as reply:
                self._has_replied = True
                body = self._read(reply, deadline)
        except httpx2.ConnectError as error:
            if self._has_replied:
                raise
            reason = credentials.quote(str(error))
            raise UnghostError(
                f"Cannot reach {credentials.server} ({reason}): check the URL."
            ) from None
        # Gateways relay a failure with status 200.
        relayed = reply.status_code == 200 and b'"error"' in body and b'"choices"' not in body
        response = httpx2.Response(
            502 if relayed else reply.status_code, headers=reply.headers, content=body
        )
        response.headers["Content-Type"] = "application/json"
        _raise_if_final(response, credentials)
        return response

    def _read(self, reply: httpx2.Response, deadline: float) -> bytes:
        """In pieces, since a server that trickles never trips the socket's time-out."""
        body = bytearray()
        for piece in reply.iter_raw():
            body += piece
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout("the reply is too slow")
            if len(body) > _MOST_BYTES:
                raise UnghostError(
                    f"{self._credentials.server} sent more than a chat reply: check the URL."
                )
        return bytes(body)


def _raise_if_final(response: httpx2.Response, credentials: Credentials) -> None:
    """Raise for a failure that asking again cannot mend."""
    status, text, server = response.status_code, response.text, credentials.server
    if status == 200:
        return
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(text)):
        raise UnghostError(  # without the reply, which often quotes a part of the key
            f"{server} refused access (HTTP {status}): check the key in {_KEY_VARIABLE}, or in "
            "the variable that you named."
        )
    if "insufficient_quota" in text:
        raise UnghostError(
            f"{server} says that the key's quota is used up: add credit, or use another key."
        )
    if 300 <= status < 400:
        raise UnghostError(
            f"{server} redirects (HTTP {status}), and the key is not sent on: give the final URL."
        )
    if status in (408, 409, 429) or (status >= 500 and status != 501):
        return
    reason = _reason(response, credentials)
    if _FILTERED.search(text):
        raise NoAnswerError(f"{server} declined the question ({reason})")
    raise UnghostError(
        f"{server} rejected the request ({reason}): check the model's name, and the URL, which "
        "usually ends in /v1."
    )


def _reason(response: httpx2.Response, credentials: Credentials) -> str:
    message = re.search(r'"message"\s*:\s*"((?:[^"\\]|\\.)*)"', response.text)
    complaint = credentials.quote(message[1] if message else response.text)
    return f"HTTP {response.status_code}: {complaint}".removesuffix(": ")
