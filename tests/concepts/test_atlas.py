import base64
import hashlib
import io
import json
from html.parser import HTMLParser
from types import SimpleNamespace

from PIL import Image

from support.browser import chromium_page
from unghost.concepts.dictionary import atlas_html

MARKUP = '</script></title><!--<script><marquee id="x">\'&amp; {{ 7 * 7 }}'


class Page(HTMLParser):
    """The elements in order, each with the text up to the next tag."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self._open = SimpleNamespace(tag=tag, attrs=dict(attrs), text="")
        self.elements.append(self._open)

    def handle_endtag(self, tag):
        self._open = None

    def handle_data(self, data):
        if self._open:
            self._open.text += data

    def find(self, tag, id=None):
        return [e for e in self.elements if e.tag == tag and e.attrs.get("id") == id]


def jpeg(colour):
    stream = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(stream, "JPEG")
    return stream.getvalue()


THUMBNAILS = [jpeg("red"), jpeg("blue")]


def concept(name, word="fur", image="a.jpg", thumbnail=0, other="cat"):
    crop = {"image": image, "box": [0, 1, 8, 9], "activation": 1.5, "thumbnail": thumbnail}
    return {
        "name": name,
        "words": [word],
        "positives": 3,
        "negatives": 4,
        "crops": [crop],
        "companions": [{"name": other, "images": 2}],
        "nearest": [{"name": other, "cosine": 0.25}],
    }


def content(text, *concepts):
    return {
        "model": text,
        "settings": {text: text, "seed": 0},
        "images": 5,
        "skipped": [{"item": text, "reason": text}],
        "missing": {text: text},
        "notes": [text],
        "concepts": [concept(text, text, text, other=text), *concepts],
    }


def test_text_stays_text():
    plain, marked = (Page(atlas_html(content(text), THUMBNAILS)) for text in ("cat", MARKUP))
    assert [(e.tag, e.attrs) for e in marked.elements] == [(e.tag, e.attrs) for e in plain.elements]
    assert json.loads(marked.find("script", "content")[0].text) == content(MARKUP)
    assert marked.find("b")[0].text == MARKUP


def test_needs_nothing_else_and_allows_only_its_own_code():
    page = Page(atlas_html(content("cat"), THUMBNAILS))
    stored = page.find("script", "thumbnails")[0].text.split(" ")
    assert list(map(base64.b64decode, stored)) == THUMBNAILS
    assert {e.attrs[a] for e in page.elements for a in ("src", "href") if a in e.attrs} == {"#"}
    (policy,) = (e.attrs["content"] for e in page.find("meta") if "http-equiv" in e.attrs)
    rules = dict(rule.split(" ", 1) for rule in policy.split("; "))
    assert (rules["default-src"], rules["img-src"]) == ("'none'", "data:")
    for tag in ("style", "script"):
        (element,) = page.find(tag)
        digest = base64.b64encode(hashlib.sha256(element.text.encode()).digest()).decode()
        assert rules[f"{tag}-src"] == f"'sha256-{digest}'"


def test_nan_and_undecodable_file_names():
    given = content("caf\udce9")
    given["concepts"][0]["nearest"][0]["cosine"] = float("nan")
    page = Page(atlas_html(given, THUMBNAILS).encode().decode())
    (stored,) = json.loads(page.find("script", "content")[0].text)["concepts"]
    assert stored["nearest"] == [{"name": "caf\udce9", "cosine": None}]


def test_search_in_a_browser(tmp_path):
    concepts = [
        concept("by file", image="pets/CAFE.jpg", thumbnail=1),
        concept("unrelated"),
        concept(MARKUP + "by word", word="cafes", other="Café"),
        concept("Café", other=MARKUP),
    ]
    file = tmp_path / "atlas.html"
    file.write_text(atlas_html(content(MARKUP, *concepts), THUMBNAILS), "utf-8")
    with chromium_page() as tab:
        tab.goto(file.as_uri() + "#q=cafe")
        page = Page(tab.content())
        assert tab.errors == tab.outside_requests == []
    titles = [page.elements[n + 1] for n, e in enumerate(page.elements) if e in page.find("h2")]
    assert [title.text for title in titles] == ["Café", MARKUP + "by word", "by file"]
    assert [a.attrs["href"] for a in page.find("a") if a.text == "Café"] == ["#concept=4"] * 3
    assert base64.b64decode(page.find("img")[-1].attrs["src"].partition(",")[2]) == THUMBNAILS[1]
    assert "marquee" not in {element.tag for element in page.elements}
