import json
import logging
import re
import socket
import sys
import threading
import time
import traceback
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from unghost import UnghostError, UnghostWarning
from unghost.dictionary import from_llm, load
from unghost.dictionary.answers import CONFUSERS, SIZES
from unghost.dictionary.endpoint import Endpoint

KEY = "sk-Test/0123456789"
TRIES = 13
GROUPS = {group: [f"{group[:2]} {n}" for n in range(size)] for group, size in SIZES.items()}


def says(content):
    text = content if isinstance(content, str) else json.dumps(content)
    return 200, {}, json.dumps({"choices": [{"message": {"content": text}}]})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.greetings.append(self)
        self.send_error(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = body["messages"][0]["content"]
        name = re.search('"(.*?)"', question)[1]
        seen = SimpleNamespace(name=name, question=question, path=self.path, headers=self.headers)
        self.server.requests.append(seen)
        script = self.server.script.get(name)
        reply = script.pop(0) if script else says(GROUPS)
        if reply := reply() if callable(reply) else reply:
            status, headers, text = reply
            self.send_response(status)
            for header in ({"Content-Length": len(text)} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server that gives each class its scripted replies, then good ones."""
    monkeypatch.setenv("UNGHOST_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UNGHOST_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.script, served.greetings, served.requests, served.waits = {}, [], [], []
        served.url = f"http://127.0.0.1:{served.server_port}/v1"
        defaults = {"url": served.url, "model": "m", "concurrency": 1}
        served.ask = lambda *classes, **options: from_llm(classes, **defaults | options)
        monkeypatch.setattr(time, "sleep", served.waits.append)
        threading.Thread(target=served.serve_forever, args=(0.005,), daemon=True).start()
        yield served
        served.shutdown()


def test_a_dictionary_with_its_groups_and_provenance(server, tmp_path):
    server.ask("hot_dog", url=server.url + "/chat/completions/").save(tmp_path / "d.json")
    (request,) = server.requests
    assert (request.name, request.path) == ("hot dog", "/v1/chat/completions")
    assert request.headers["Authorization"] == f"Bearer {KEY}"
    saved = json.loads((tmp_path / "d.json").read_text())
    assert saved["entries"] == {"hot_dog": GROUPS}
    assert (saved["strategy"], saved["provenance"]["model"]) == ("llm", "m")
    assert load(tmp_path / "d.json").provenance["model_written"] is True


def test_content_in_parts_or_none(server):
    parts = [{"type": "reasoning"}, {"type": "text", "text": json.dumps(GROUPS)}]
    choices = [[], [{"message": {"content": None}}], [{"message": {"content": parts}}]]
    server.script["cat"] = [(200, {}, json.dumps({"choices": each})) for each in choices]
    assert len(server.ask("cat")["cat"]) == 40
    assert len(server.requests) == 3


def test_requests_overlap_and_the_order_is_kept(server):
    together = threading.Barrier(3, timeout=10)
    server.script = {name: [lambda: (together.wait(), says(GROUPS))[1]] for name in "cba"}
    assert list(server.ask(*"cba", concurrency=3)) == list("cba")
    assert len(server.requests) == 3


def test_a_short_answer_is_topped_up(server):
    short = GROUPS | {CONFUSERS: ["Cats", "fox", "fox"]}
    server.script["cat"] = [says("I cannot."), says(short)]
    words = server.ask("cat")["cat"]
    assert (len(words), words[0]) == (40, "fox")
    assert "1 of 15 visual_confusers" in server.requests[2].question


@pytest.mark.parametrize(
    "replies",
    [[says("No.")] * 3, [(500, {}, "")] * TRIES, [(400, {}, '{"code": "content_filter"}')]],
)
def test_a_failed_target_is_reported_and_asked_again_later(server, replies):
    server.script["cat"] = list(replies)
    with pytest.warns(UnghostWarning, match="1 of 2 classes.*'cat'"):
        words = server.ask("cat", "dog")
    assert (list(words), list(words.provenance["missing"])) == (["dog"], ["cat"])
    assert list(server.ask("cat", "dog")) == ["cat", "dog"]
    assert [r.name for r in server.requests] == ["cat"] * len(replies) + ["dog", "cat"]


def test_a_stopped_job_resumes(server, tmp_path):
    server.script["dog"] = [(401, {}, "")]
    with pytest.raises(UnghostError, match="run again to resume"):
        server.ask("cat", "dog")
    server.ask("cat", "dog")
    assert [request.name for request in server.requests] == ["cat", "dog", "dog"]
    server.ask("cat", model="another")
    assert len(server.requests) == 4
    for file in (tmp_path / "cache").rglob("*.sqlite"):
        file.write_bytes(file.read_bytes().replace(b"vi 0", b"vi x"))
    with pytest.warns(UnghostWarning, match="damaged"):
        assert server.ask("cat")["cat"][0] == "vi 0"


def test_an_unwritable_cache_only_warns(server, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UnghostWarning, match="cannot be cached"):
        assert len(server.ask("cat")) == 1


def test_back_off_grows_and_honours_retry_after(server):
    server.script["cat"] = [
        (503, {"Retry-After": "soon"}, ""),
        None,  # hangs up
        (200, {"Content-Length": 999}, '{"choi'),
        (200, {}, '{"error": {"message": "busy"}}'),
        (429, {"Retry-After": "50"}, ""),
        (429, {"Retry-After": formatdate(time.time() + 55, usegmt=True)}, ""),
    ]
    server.ask("cat")
    assert all(0.75 * 2**n <= 2 * wait <= 2**n for n, wait in enumerate(server.waits[:4]))
    assert server.waits[4:] == [50, pytest.approx(55, abs=30)]


def test_a_silent_server_times_out(server):
    release = threading.Event()
    server.script["cat"] = [lambda: release.wait(10) and None] * TRIES
    with pytest.raises(UnghostError, match=r"time-out of 0\.02 s"):
        server.ask("cat", timeout=0.02)
    release.set()


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (
            429,
            {"error": {"message": "See billing.", "code": "insufficient_quota"}},
            "quota is used",
        ),
        (
            400,
            [{"error": {"message": "API key not valid. Please pass a valid API key."}}],
            "the key",
        ),
    ],
)
def test_a_spent_or_wrong_key_stops_the_job_at_once(server, status, body, message):
    server.script["cat"] = [(status, {}, json.dumps(body))]
    with pytest.raises(UnghostError, match=message):
        server.ask("cat", "dog")
    assert len(server.requests) == 1


@pytest.mark.parametrize("ours", ["", KEY])
def test_what_was_set_for_openai_is_not_sent(server, monkeypatch, ours):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "theirs")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: theirs\nX-Key: theirs")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/theirs")
    monkeypatch.setenv("UNGHOST_API_KEY", ours)
    server.ask("cat")
    assert len(server.greetings) == len(server.requests) == 1
    for request in server.greetings + server.requests:
        assert "theirs" not in f"{request.path} {request.headers}"
        assert request.headers["Authorization"] == (f"Bearer {KEY}" if ours else None)


def test_a_server_on_this_machine_is_not_reached_through_a_proxy(server, monkeypatch):
    address = f"127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", address)
    monkeypatch.setenv("https_proxy", address)
    server.ask("cat")
    assert server.requests[0].path == "/v1/chat/completions"  # a proxy gets the whole URL


def test_a_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(UnghostError, match=r"\[llm\]"):
        server.ask("cat")


def test_a_server_that_stays_down_stops_the_job(server):
    server.script = {name: [(502, {}, "")] * TRIES for name in "abcde"}
    with pytest.raises(UnghostError, match="keeps failing"):
        server.ask(*"abcde")
    assert len(server.requests) == 3 * TRIES


def test_a_closed_port_fails_at_once(server):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UnghostError, match="Cannot reach"):
            server.ask("cat", url=f"http://127.0.0.1:{reserved.getsockname()[1]}")
    assert server.waits == []


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {}, "refused access"),
        (404, {}, "HTTP 404: bad <hidden>.*model's name"),
        (302, {"Location": "/elsewhere"}, "redirects"),
        (307, {"Location": "/elsewhere"}, "redirects"),
        (429, {"Retry-After": "86400"}, "asks for a long wait"),
        (200, {}, "not reply with a chat completion"),
    ],
)
def test_errors_that_are_not_retried(server, status, headers, message, concurrency):
    echo = json.dumps({"message": f"bad {KEY}\n"}).replace("/", "\\/")
    server.script["cat"] = [(status, headers, echo)]
    with pytest.raises(UnghostError, match=message) as caught:
        server.ask("cat", "dog", concurrency=concurrency)
    assert [request.name for request in server.requests].count("cat") == 1
    assert {request.path for request in server.greetings} == {"/v1/models"}
    assert "0123456789" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("place", ["variable", "query"])
def test_an_echoed_key_is_kept_nowhere(server, tmp_path, monkeypatch, capsys, caplog, place):
    caplog.set_level(logging.DEBUG)
    key = "sk-abc0123456789"
    monkeypatch.setenv("UNGHOST_API_KEY", key if place == "variable" else "")
    server.script["cat"] = [says(GROUPS | {CONFUSERS: [key, *GROUPS[CONFUSERS]]})]
    server.script["dog"] = [(500, {"X-Echo": key}, "x" * 190 + key)] * TRIES
    with pytest.warns(UnghostWarning) as warned:
        words = server.ask("cat", "dog", url=server.url + f"?key={key}" * (place == "query"))
    words.save(tmp_path / "d.json")
    files = [f"{path} {path.read_bytes()}" for path in tmp_path.rglob("*.*")]
    assert len(files) == 2
    assert "sk-abc" not in str(
        [files, capsys.readouterr(), caplog.text, [w.message for w in warned]]
    )
    assert ("Authorization" in server.requests[0].headers) == (place == "variable")
    assert server.requests[0].path.endswith(f"/completions?key={key}") == (place == "query")


def test_bad_options_do_not_quote_the_key(server, monkeypatch):
    monkeypatch.setenv("BROKEN", f"{KEY}\nmore")
    for options in (
        {"api_key_env": KEY},
        {"api_key_env": "BROKEN"},
        {"url": KEY},
        {"url": None},
        {"url": server.url.replace("//", "//me:0123456789@")},
        {"url": f"{server.url} {KEY}"},
        {"model": ""},
        {"timeout": float("nan")},
        {"attempts": 0},
        {"concurrency": 0},
    ):
        with pytest.raises(UnghostError) as caught:
            server.ask("cat", **options)
        assert "0123456789" not in str(caught.value)
    assert server.requests == []


def test_a_key_goes_over_plain_http_only_if_it_is_named(monkeypatch):
    monkeypatch.setenv("UNGHOST_API_KEY", KEY)
    with pytest.raises(UnghostError, match="unencrypted") as caught:
        Endpoint("http://llm.invalid/v1", None, "m", 1)
    assert KEY not in str(caught.value)
    monkeypatch.setenv("MINE", KEY)
    with pytest.warns(UnghostWarning, match="unencrypted"):
        Endpoint("http://llm.invalid/v1", "MINE", "m", 1).close()  # never connects
