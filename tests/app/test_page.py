"""The page in headless Chromium, on small models. Most tests share one run of the real command."""

import base64
import csv
import http.client
import io
import json
import os
import re
import subprocess
import sys
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import skimage.data
import transformers
from PIL import ExifTags, Image
from playwright.sync_api import expect

from support.browser import chromium_page
from support.tiny_diffusion import BUILDERS
from support.tiny_lvlms import smolvlm
from support.tiny_models import VISION, scramble
from unghost import OSP, ChatExplainer, Explainer
from unghost.app import site
from unghost.app.server import serving
from unghost.attribution import competition
from unghost.attribution.explanation import verdict
from unghost.attribution.figure import draw_png, overlaid

PATIENCE = 60_000
DROP = """(target, files) => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) {
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    }
    return ["dragover", "drop"].map((type) => target.dispatchEvent(
        new DragEvent(type, {dataTransfer, bubbles: true, cancelable: true})));
}"""
STORED = """async () => {
    const entries = await (await caches.open("unghost-photos")).matchAll();
    return Promise.all(entries.map(async (e) => [...new Uint8Array(await e.arrayBuffer())]));
}"""


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    temp = tmp_path_factory.mktemp("temp")
    chat_folder = tmp_path_factory.mktemp("chat")  # empty until the chat tab's test
    models = ["--model", model_folder, "--chat-model", chat_folder]
    with subprocess.Popen(
        [sys.executable, "-m", "unghost", "app", *models, "--port", "0"],
        env=os.environ | {"TMPDIR": str(temp)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), url or process.stderr.read()
            with chromium_page() as page:
                expect.set_options(timeout=PATIENCE)
                yield SimpleNamespace(url=url, temp=temp, page=page, chat_folder=chat_folder)
                process.terminate()  # with the tab still open
                errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
            expect.set_options(timeout=None)
    assert process.returncode == 0
    assert "Traceback" not in errors, errors


@pytest.fixture
def blank(server):
    """As a new browser tab."""
    page = server.page
    page.set_viewport_size({"width": 1280, "height": 800})
    yield page
    page.evaluate("sessionStorage.clear()")
    # Chromium logs each refusal, and each try while the server is away.
    errors = [error for error in page.errors if not error.startswith("Failed to load resource")]
    page.errors.clear()
    assert (page.outside_requests, errors) == ([], [])


@pytest.fixture
def page(blank, server):
    blank.goto(server.url)
    expect(blank.locator(".ug-card h2")).to_have_text(["helmet", "space shuttle", "dog"])
    expect(blank.locator(".ug-panel")).to_have_count(3 * 2 * 2)
    return blank


@pytest.fixture
def photo(tmp_path):
    """Larger than the page's preview, and not square."""
    Image.fromarray(skimage.data.coffee()).save(path := tmp_path / "coffee.png")
    return path


def upload(page, path):
    page.locator("#upload").set_input_files(path)
    expect(page.locator("#photo")).to_contain_text(path.name)
    settle(page)


def settle(page):
    expect(page.get_by_role("status")).to_be_hidden()


def download(page, button):
    settle(page)
    with page.expect_download() as started:
        page.get_by_role("button", name=button).click()
    content = started.value.path().read_bytes()
    suffix = started.value.suggested_filename.rpartition(".")[2]
    assert f"({suffix.upper()})" in page.get_by_role("button", name=button).inner_text()
    read = {
        "png": pixels,
        "csv": lambda content: list(csv.DictReader(io.StringIO(content.decode()))),
        "json": json.loads,
        "npz": lambda content: dict(np.load(io.BytesIO(content))),
    }
    return read[suffix](content)


def pixels(content):
    return np.asarray(Image.open(io.BytesIO(content))).astype(int)


def shown(image):
    return pixels(base64.b64decode(image.get_attribute("src").partition(",")[2]))


def saved(result, folder, kind):
    with open(result.save(folder)["files"][kind], "rb") as stream:
        return pixels(stream.read())


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=1e-3, atol=1e-4)


def assert_same_picture(actual, expected):
    """But for the rounding of a colour."""
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected).max(-1) > 8).mean() < 0.0001


def enter(page, label, text):
    box = page.locator("form").get_by_label(label, exact=True).locator("visible=true")
    box.fill(text)
    box.press("Shift+Enter")


def test_the_controls(page, explainer):
    page.get_by_role("button", name="Use the example photo").click()
    enter(page, "Prompts", "cat")
    enter(page, "Distractors", "dog\nsofa\nsheep")
    page.get_by_role("checkbox", name="LeGrad").uncheck()
    page.get_by_role("checkbox", name="GradCAM").check()
    page.get_by_label("raw", exact=True).check()
    page.get_by_text("OSP settings").click()
    expect(page.locator(".ug-legend")).to_contain_text("GradCAM: 0 to")
    expect(page.get_by_label("max_atoms")).to_have_value("8")
    enter(page, "max_atoms", "")
    expect(page.get_by_role("alert")).to_contain_text("max_atoms must be a whole number")
    enter(page, "max_atoms", "99")
    expect(page.locator(".ug-chip")).to_have_count(3)
    enter(page, "max_atoms", "2")

    osp = OSP(["dog", "sofa", "sheep"], max_atoms=2)
    result = explainer.explain(skimage.data.astronaut(), "cat", osp=osp)
    expect(page.locator(".ug-chip > span")).to_have_text([word for word, _ in result.removed[0]])
    expect(page.locator(".ug-presence b")).to_have_text(f"{result.presence[0]:.2f}")
    expect(page.locator(".ug-verdict")).to_have_text(verdict(result.seen[0], result.rivals[0]))
    expect(page.locator(".ug-panel figcaption")).to_have_text(
        ["DenseCAM plain", "DenseCAM with OSP", "GradCAM plain", "GradCAM with OSP"]
    )

    page.get_by_label("Opacity").fill("0.25")
    expect(page.locator(".ug-panel img").first).to_have_css("opacity", "0.25")
    page.get_by_label("Automatic cosine limit").uncheck()
    enter(page, "max_cosine", "0.01")
    expect(page.locator(".ug-warning")).to_contain_text("filtered out every distractor")
    page.get_by_label("Automatic cosine limit").check()
    expect(page.locator(".ug-chip")).to_have_count(2)


def test_text_stays_text(page):
    prompts = ["<script>x()</script>", "$x$ **b**", "${1+1} {{a}} `", "@children, adults"]
    prompts.append("<b>bold</b>" + " cat" * 40)
    enter(page, "Distractors", "<i>dog</i>")
    enter(page, "Prompts", "\n".join(prompts))
    expect(page.locator(".ug-card h2")).to_have_text(prompts)
    expect(page.locator(".ug-card").last.locator(".ug-text")).to_contain_text("read as “")
    expect(page.locator(".ug-warning", has_text="text window")).to_contain_text("<b>bold</b>")
    expect(page.locator(".ug-chip > span").last).to_have_text("<i>dog</i>")
    assert page.locator("#explain-results :is(script, i, h2 *, .ug-warning *)").count() == 0
    page.locator(".ug-panel img").first.click()
    expect(page.get_by_role("dialog")).to_contain_text(prompts[0])
    page.keyboard.press("Escape")
    for tab, label in (("Segment", "Prompts"), ("Compare", "First prompt")):
        page.get_by_role("tab", name=tab).click()
        enter(page, label, "<i>dog</i>")
        expect(page.locator(f"#{tab.lower()}-results")).to_contain_text("<i>dog</i>")
    assert page.locator("i").count() == 0
    page.get_by_role("tab", name="Prompts").click()
    enter(page, "Prompts", " \n ")
    expect(page.get_by_role("alert")).to_contain_text("There are no prompts")


def test_uploads_are_read_by_load_image_and_never_written(page, server, tmp_path):
    enter(page, "Prompts", "cat")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(skimage.data.astronaut()[:40, :60]).save(tmp_path / "turned.JPG", exif=exif)
    Image.fromarray(np.float32([[-5, 900]])).save(tmp_path / "floats.tiff")
    (tmp_path / "notes.png").write_text("not an image")
    for name, where, text in (
        ("turned.JPG", "#photo", "turned.JPG · 40 \N{MULTIPLICATION SIGN} 60"),
        ("notes.png", "#upload-problem", "'notes.png' is not an image"),
        ("floats.tiff", "#photo .ug-warning", "'floats.tiff' spans -5..900"),
    ):
        page.locator("#upload").set_input_files(tmp_path / name)
        expect(page.locator(where)).to_contain_text(text)
    expect(page.locator("#upload-problem")).to_be_hidden()
    expect(page.locator(".ug-panel img").first).to_have_js_property("naturalWidth", 2)
    assert [p for p in server.temp.rglob("*") if p.is_file() and p.stat().st_size] == []


def test_downloads_and_enlarged_maps_are_the_librarys(page, model_folder, photo):
    upload(page, photo)
    prompts = ["cup", "=1+1"]
    enter(page, "Prompts", "\n".join(prompts))
    enter(page, "Distractors", "bowl\nsofa")
    page.get_by_label("minmax").check()
    explainer = Explainer.from_pretrained(model_folder)
    results = [
        explainer.explain(photo, prompts, method=method, osp=osp, scale="minmax")
        for method in ("densecam", "legrad")
        for osp in (False, OSP(["bowl", "sofa"]))
    ]
    sheets = [pixels(draw_png(results[:2])), pixels(draw_png(results[2:]))]
    assert_same_picture(download(page, "Figure"), np.concatenate(sheets))

    rows = download(page, "Numbers")
    assert [(row["method"], row["osp"], row["prompt"]) for row in rows] == [
        (method, osp, prompt)
        for method in ("densecam", "legrad")
        for osp in ("False", "True")
        for prompt in ("cup", "'=1+1")  # which a spreadsheet would otherwise run
    ]
    for name in ("presence", "similarity"):
        expected = np.concatenate([getattr(result, name) for result in results])
        assert_close([row[name] for row in rows], expected)

    grids = download(page, "Maps")
    assert list(grids) == ["densecam", "densecam_osp", "legrad", "legrad_osp"]
    for grid, summary, result in zip(
        grids.values(), download(page, "Details"), results, strict=True
    ):
        assert_close(grid, result.grids)
        assert summary | {"prompts": None} == result.to_dict() | {"prompts": None}
        assert_close([row["presence"] for row in summary["prompts"]], result.presence)

    small = page.get_by_alt_text("=1+1: LeGrad with OSP").first
    small.click()
    large = page.get_by_role("dialog").locator("img")
    expect(large).to_have_js_property("naturalWidth", 600)
    assert large.bounding_box()["width"] > 3 * small.bounding_box()["width"]
    # It is a JPEG, so it is only nearest to its own map.
    maps = [overlaid(result.image, grid) for result in results for grid in result.grids]
    distances = [np.abs(shown(large) - np.asarray(each)).mean() for each in maps]
    assert (np.argmin(distances), min(distances) < 3) == (7, True)
    assert_same_picture(download(page, "Download"), np.asarray(results[3].overlay("=1+1")))
    large.click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_segment_and_compare(blank, explainer, photo, tmp_path, monkeypatch):
    page = blank

    def leads(maps, within):
        """Random weights see nothing. Here each prompt leads where it is above its own mean."""
        return maps.standing - maps.standing.mean((-2, -1), keepdim=True)

    monkeypatch.setattr(competition, "leads", leads)
    with serving(lambda: explainer, pytest.fail, "none", port=0) as url:
        page.goto(url)
        page.get_by_role("tab", name="Segment").click()
        upload(page, photo)
        enter(page, "Prompts", "handle\nrim")
        enter(page, "Parts of", "cup")
        result = explainer.segment(photo, ["handle", "rim"], within="cup")
        assert result.areas.all()
        shares = [f"{area / (600 * 400):.1%} of the photo" for area in result.areas.tolist()]
        expect(page.locator(".ug-share")).to_have_text(shares)
        assert (download(page, "Labels") == result.labels.numpy() + 1).all()
        assert [int(row["area"]) for row in download(page, "Numbers")] == result.areas.tolist()
        assert download(page, "Details") == result.to_dict()
        assert_same_picture(download(page, "Figure"), pixels(result._repr_png_()))

        page.get_by_role("tab", name="Compare").click()
        enter(page, "First prompt", "cup")
        enter(page, "Second prompt", "cup")
        expect(page.get_by_role("alert")).to_contain_text("as the same text")
        enter(page, "Second prompt", "sofa")
        page.get_by_role("radio", name="GradCAM").check()
        result = explainer.compare(photo, "cup", "sofa", method="gradcam")
        (row,) = download(page, "Numbers")
        assert (row["preferred"], float(row["margin"])) == (result.preferred, result.margin)
        expect(page.locator(".ug-preferred")).to_have_text(f"The model prefers {result.preferred}")
        assert (download(page, "Maps")["grid"] == result.grid.numpy()).all()
        assert download(page, "Details") == result.to_dict()
        assert_same_picture(download(page, "Figure"), saved(result, tmp_path, "figure"))
        page.locator("#compare-results img").click()
        large = shown(page.get_by_role("dialog").locator("img"))
        assert np.abs(large - np.asarray(result.overlay(label=False))).mean() < 3


def test_a_dropped_photo_replaces_the_old_one_and_errors_go_away(page):
    Image.fromarray(skimage.data.astronaut()[:20, :30]).save(stream := io.BytesIO(), "PNG")
    good, bad = ["new.png", list(stream.getvalue())], ["bad.png", [1, 2, 3]]
    # False: the browser is kept from opening the file.
    assert page.locator("#photo img").evaluate(DROP, [good]) == [False, False]
    expect(page.locator("#photo")).to_contain_text("new.png")
    expect(page.locator(".ug-panel img").first).to_have_js_property("naturalWidth", 30)
    for files, message in (([bad], "not an image"), ([good] * 2, "2 files"), ([], "no file")):
        page.locator(".ug-panel img").first.evaluate(DROP, files)
        expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator("#photo")).to_contain_text("new.png")
    enter(page, "Prompts", "")
    expect(page.get_by_role("alert")).to_have_text([re.compile("There are no prompts")])
    page.get_by_role("textbox", name="Prompts").press("c")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_reload_keeps_the_photo_for_this_tab_alone(page, server, photo):
    page.evaluate("caches.delete('unghost-photos')")
    Image.open(photo).resize((60, 40)).save(photo)
    upload(page, photo)
    enter(page, "Prompts", "cup")
    page.get_by_label("raw", exact=True).check()
    page.get_by_role("checkbox", name="LeGrad").uncheck()
    settle(page)
    before = page.locator("#explain-results").inner_html()
    page.get_by_role("tab", name="Compare").click()
    page.get_by_label("First prompt").fill("not yet applied")
    page.reload()
    expect(page.locator("#compare-results")).to_contain_text("not yet applied")
    expect(page.locator("#photo")).to_contain_text("coffee.png")
    page.get_by_role("tab", name="Prompts").click()
    settle(page)
    assert page.locator("#explain-results").inner_html() == before

    with page.context.new_page() as other:
        other.goto(server.url)
        expect(other.locator("#photo")).to_contain_text("astronaut")
        expect(other.get_by_role("textbox", name="Prompts")).not_to_have_value("cup")
        (stored,) = other.evaluate(STORED)
        assert photo.read_bytes()[100:116] not in bytes(stored)
    page.get_by_role("button", name="Use the example photo").click()
    expect(page.locator("#photo")).to_contain_text("astronaut")
    assert page.evaluate(STORED) == []


def test_a_browser_that_stores_nothing(blank, server, photo):
    with blank.context.new_page() as page:
        page.add_init_script("""
            const deny = () => { throw new Error("denied"); };
            Object.defineProperty(window, "sessionStorage", {get: deny});
            caches.open = async () => deny();
        """)
        page.goto(server.url)
        upload(page, photo)
        expect(page.get_by_role("alert")).to_contain_text("a reload will lose it")
        expect(page.locator(".ug-panel")).to_have_count(12)


def test_it_shows_its_work_and_outlives_the_server(blank, explainer, photo, monkeypatch):
    page, status = blank, blank.get_by_role("status")
    go_on, plan = threading.Event(), explainer.plan
    with serving(lambda: explainer, pytest.fail, "none", port=0) as url:
        page.goto(url)
        upload(page, photo)
        monkeypatch.setattr(explainer, "plan", lambda *a: go_on.wait(60) and plan(*a))
        enter(page, "Prompts", "stale")
        expect(status).to_contain_text("Working")
        enter(page, "Prompts", "spoon")
        go_on.set()
        expect(page.locator(".ug-card h2")).to_have_text(["spoon"])
        settle(page)
    enter(page, "Prompts", "cup")
    expect(status).to_contain_text("No connection")
    with serving(lambda: explainer, pytest.fail, "none", urlsplit(url).port):
        expect(page.locator(".ug-card h2")).to_have_text(["cup"])
        assert_close(download(page, "Maps")["densecam_osp"], explainer.explain(photo, "cup").grids)


def test_stable_diffusion_after_a_restart(blank, explainer, photo, tmp_path):
    """Its page has other controls, which the tab that was left open must get."""
    page = blank
    with serving(lambda: explainer, pytest.fail, "none", port=0) as url:
        page.goto(url)
        enter(page, "Prompts", "cup")
        upload(page, photo)
    BUILDERS["sd2"](tmp_path / "sd")
    diffusion = Explainer.from_pretrained(tmp_path / "sd")
    with serving(lambda: diffusion, pytest.fail, "none", urlsplit(url).port):
        enter(page, "Distractors", "bowl\nsofa")
        expect(page.locator(".ug-panel figcaption")).to_have_text(["DAAM plain", "DAAM with OSP"])
        expect(page.get_by_role("tab")).to_have_text(["Prompts", "Chat"])
        results = [diffusion.explain(photo, "cup", osp=o) for o in (False, OSP(["bowl", "sofa"]))]
        for grid, result in zip(download(page, "Maps").values(), results, strict=True):
            assert_close(grid, result.grids)
        assert_same_picture(download(page, "Figure"), pixels(draw_png(results)))
        assert [row["presence"] for row in download(page, "Numbers")] == ["", ""]


def test_a_classifier_starts_with_its_own_classes(blank):
    classes = ["cat", "</textarea><i>bus"]
    config = transformers.SiglipConfig(vision_config=VISION, id2label=dict(enumerate(classes)))
    model = scramble(transformers.SiglipForImageClassification(config))
    images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    logits = model(**images(skimage.data.astronaut(), return_tensors="pt")).logits[0].detach()
    with serving(lambda: Explainer.from_model(model, images), pytest.fail, "none", port=0) as url:
        blank.goto(url)
        expect(blank.locator(".ug-card h2")).to_have_text(classes)
        presence = [f"{each:.2f}" for each in logits.softmax(0)]
        expect(blank.locator(".ug-presence b")).to_have_text(presence)
        blank.get_by_role("tab", name="Segment").click()
        expect(blank.locator(".ug-segment h2")).to_have_text(classes)
        blank.get_by_role("tab", name="Compare").click()
        expect(blank.locator("#compare-results")).to_contain_text("in logits")
        assert_close(download(blank, "Numbers")[0]["margin"], logits[0] - logits[1])
        assert blank.locator("i").count() == 0


def test_a_phone_has_the_prompts_on_its_first_screen(blank, server):
    blank.set_viewport_size({"width": 375, "height": 560})
    blank.goto(server.url)
    expect(blank.locator(".ug-panel")).to_have_count(12)
    for tab in blank.get_by_role("tab").all():
        tab.click()
        settle(blank)
        expect(blank.get_by_role("textbox").first).to_be_in_viewport(ratio=1)
        assert blank.evaluate("document.documentElement.scrollWidth") == 375


def test_the_chat_tab(page, server, tmp_path):
    page.get_by_role("tab", name="Chat").click()
    results, ask = page.locator("#chat-results"), page.get_by_role("button", name="Ask", exact=True)
    ask.click()
    expect(page.get_by_role("alert")).to_contain_text("config.json")

    smolvlm(server.chat_folder)
    explainer = ChatExplainer.from_pretrained(server.chat_folder)
    Image.fromarray(skimage.data.astronaut()[:40, :60]).save(photo := tmp_path / "corner.png")
    upload(page, photo)
    expect(page.get_by_text("Press Ask")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    page.get_by_text("Chat settings").click()
    page.get_by_label("max_tokens").fill("3")
    ask.click()
    expect(results.locator(".ugc-note").first).to_contain_text("cut short")

    question, answer = "<i>Who</i> ${1+1} {{a}} `?", "A dog, a <b>red cat</b> and $x$."
    page.get_by_role("textbox", name="Given answer").fill(answer)
    page.get_by_role("textbox", name="Question").fill(question)
    page.get_by_role("textbox", name="Question").press("Enter")
    expect(results.locator(".ugc-question")).to_have_text(question)
    expect(results.locator(".ugc-answer")).to_contain_text("<b>red cat")
    phrases = (result := explainer.explain(photo, question, answer=answer)).phrases
    assert len(phrases) >= 2
    expect(results.locator("mark")).to_have_text([p.text for p in phrases if p.doubtful])
    for phrase in phrases:
        results.locator(".ugc-answer").get_by_text(phrase.text, exact=True).click()
        chosen = results.locator(".ugc-chosen:visible")
        expect(chosen).to_contain_text(phrase.claim)
        assert float(chosen.inner_text().split()[-1]) == pytest.approx(phrase.grounding, abs=0.011)
        expect(chosen.locator("img")).to_have_js_property("naturalWidth", 60)
    chosen.locator("img").click()
    expect(page.get_by_role("dialog")).to_contain_text(phrases[-1].claim)

    page.reload()
    expect(results.locator(".ugc-question")).to_have_text(question)
    page.get_by_role("textbox", name="Given answer").fill("A sofa, of which nobody has asked.")
    rows = download(page, "Numbers")
    assert [row["text"] for row in rows] == [phrase.text for phrase in phrases]
    assert_close([row["grounding"] for row in rows], [phrase.grounding for phrase in phrases])
    assert_close(download(page, "Maps")["grids"], np.stack([phrase.grid for phrase in phrases]))
    assert download(page, "Details")["answer"] == answer
    assert_same_picture(download(page, "Figure"), saved(result, tmp_path, "figure"))


def fetch(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("GET" if body is None else "POST", path, body, headers)
    with connection.getresponse() as response:
        return response.status, response.getheader("Content-Security-Policy"), response.read()


def test_only_its_own_page_is_served(server):
    status, policy, _ = fetch(server.url, "/", Host="localhost:9000")  # as through a tunnel
    assert status == 200
    assert policy.startswith("default-src 'self'; ")
    assert fetch(server.url, "/", Host="other.invalid")[0] == 403
    assert fetch(server.url, "/example", b"", Origin="http://other.invalid")[0] == 403
    assert fetch(server.url, "/site.py")[0] == 404  # which lies beside the style sheet


def test_a_photo_is_had_only_by_its_ticket(explainer, monkeypatch):
    monkeypatch.setattr(site, "MOST_PHOTOS", 2)
    monkeypatch.setattr(site, "MOST_PHOTO_BYTES", 2**20)
    with serving(lambda: explainer, pytest.fail, "none", port=0) as url:
        (edition,) = re.findall(r'data-edition="(\w+)"', fetch(url, "/")[2].decode())

        def send(width):
            Image.new("RGB", (width, 8)).save(stream := io.BytesIO(), "PNG")
            return json.loads(fetch(url, "/photo?name=same.png", stream.getvalue())[2])["ticket"]

        def width(ticket):
            form = f"edition={edition}&ticket={ticket}&first=cat&second=dog&method=cam"
            status, _, content = fetch(url, "/compare/json", form)
            return json.loads(content)["width"] if status == 200 else status

        assert [width(t) for t in [send(10), send(11), send(12), ""]] == [410, 11, 12, 410]
        status, _, message = fetch(url, "/photo?name=huge.tif", bytes(2**20 + 1))
        assert (status, message) == (400, b"'huge.tif' is over the page's limit of 1 MiB.")
