"""A client for OpenAI-compatible chat completions, with time-outs and back-off."""

import json
import random
import re
import socket
import ssl
import threading
import time
import urllib.request
from email.utils import parsedate_to_datetime
from http.client import HTTPException, HTTPResponse
from urllib.error import URLError

from unghost._utils.errors import UnghostError
from unghost.dictionary.asking import NoAnswerError
from unghost.dictionary.credentials import KEY_VARIABLE, Credentials

_RETRIES = 6  # 1 + 2 + ... + 32 seconds outlast a per-minute quota
_LONGEST_WAIT_S = 600
_FAILURES_IN_A_ROW = 3
_MOST_BYTES = 4 * 2**20
_FILTERED = re.compile(rb"content[_ ](?:filter|policy)", re.IGNORECASE)


class _TransientError(Exception):
    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


class Endpoint:
    """Shared between threads. Whatever the server says is redacted before it goes further."""

    def __init__(self, credentials: Credentials, model: str, timeout: float) -> None:
        self._credentials, self._model, self._timeout = credentials, model, timeout
        self._server = credentials.server
        self._closed = threading.Event()
        self._has_replied = False
        self._failures = 0
        # Built by hand to leave out the redirect handler, which would pass the key on.
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.HTTPSHandler())
        self._opener.add_handler(urllib.request.UnknownHandler())
        if not credentials.is_local:
            self._opener.add_handler(urllib.request.ProxyHandler())

    def close(self) -> None:
        """Make every thread give up before its next request."""
        self._closed.set()

    def complete(self, question: str) -> str:
        # Nothing but the essentials: servers disagree on temperature, limits and JSON modes.
        messages = [{"role": "user", "content": question}]
        body = json.dumps({"model": self._model, "messages": messages}).encode()
        for retry in range(_RETRIES + 1):
            if self._closed.is_set():
                raise NoAnswerError("the job was stopped")
            try:
                answer = self._content(*self._post(body))
            except _TransientError as error:
                reason = str(error)
                if retry < _RETRIES:
                    self._pause(max(error.wait, 2**retry * random.uniform(1, 1.25)))
            else:
                self._failures = 0
                return answer
        self._failures += 1
        if self._failures >= _FAILURES_IN_A_ROW:
            raise UnghostError(f"{self._server} keeps failing ({reason}): try again later.")
        raise NoAnswerError(f"{self._server} failed {_RETRIES + 1} times ({reason}); run again")

    def _pause(self, seconds: float) -> None:
        self._closed.wait(seconds)

    def _post(self, body: bytes) -> tuple[HTTPResponse, bytes]:
        headers = {"Content-Type": "application/json", "User-Agent": "unghost"}
        if self._credentials.key:
            headers["Authorization"] = f"Bearer {self._credentials.key}"
        request = urllib.request.Request(self._credentials.url, body, headers)
        deadline = time.monotonic() + self._timeout
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                self._has_replied = True
                return response, self._read(response, deadline)
        except (OSError, HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
        if isinstance(cause, TimeoutError):
            raise _TransientError(f"no answer within the time-out of {self._timeout:g} s")
        reason = self._quote(str(cause))
        wrong_address = isinstance(cause, ConnectionRefusedError | socket.gaierror | ssl.SSLError)
        if wrong_address and not self._has_replied:
            raise UnghostError(f"Cannot reach {self._server} ({reason}): check the URL.")
        raise _TransientError(reason)

    def _read(self, response: HTTPResponse, deadline: float) -> bytes:
        """In pieces, since a server that trickles never trips the socket's time-out."""
        content = bytearray()
        while piece := response.read1(2**16):
            content += piece
            if time.monotonic() > deadline:
                raise TimeoutError
            if len(content) > _MOST_BYTES:
                raise UnghostError(f"{self._server} sent more than a chat reply: check the URL.")
        if response.length:
            raise ConnectionError("the reply was cut short")
        return bytes(content)

    def _content(self, response: HTTPResponse, body: bytes) -> str:
        if response.status != 200:
            raise self._failure(response, body)
        try:
            reply = json.loads(body)
            if "choices" not in reply and "error" in reply:  # how gateways relay a failure
                raise _TransientError(self._complaint(body))
            content = (reply["choices"] or [{}])[0].get("message", {}).get("content") or ""
            if isinstance(content, list):
                content = "".join(part.get("text", "") for part in content)
            return self._credentials.redact(content)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UnghostError(
                f"{self._server} did not reply with a chat completion: check the URL, which "
                "usually ends in /v1."
            ) from None

    def _failure(self, response: HTTPResponse, body: bytes) -> Exception:
        status = response.status
        if status in (401, 403):  # without the reply, which often quotes a part of the key
            return UnghostError(
                f"{self._server} refused access (HTTP {status}): check the key in {KEY_VARIABLE}, "
                "or in the variable that you named."
            )
        if 300 <= status < 400:
            return UnghostError(
                f"{self._server} redirects (HTTP {status}), and the key is not sent on: "
                "give the final URL."
            )
        reason = f"HTTP {status}: {self._complaint(body)}".removesuffix(": ")
        if status in (408, 409, 425, 429) or (status >= 500 and status != 501):
            wait = _seconds_until(response.headers.get("Retry-After", ""))
            if wait <= _LONGEST_WAIT_S:
                return _TransientError(reason, wait)
            return UnghostError(f"{self._server} asks for a wait of {wait:.0f} s ({reason}).")
        if _FILTERED.search(body):
            return NoAnswerError(f"{self._server} declined the question ({reason})")
        return UnghostError(
            f"{self._server} rejected the request ({reason}): check the model's name, and the "
            "URL, which usually ends in /v1."
        )

    def _complaint(self, body: bytes) -> str:
        text = body.decode(errors="replace")
        message = re.search(r'"message"\s*:\s*"((?:[^"\\]|\\.)*)"', text)
        return self._quote(message[1] if message else text)

    def _quote(self, text: str) -> str:
        redacted = " ".join(self._credentials.redact(text).split())[:200]
        return "".join(filter(str.isprintable, redacted))


def _seconds_until(retry_after: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return float(retry_after)
    try:
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
