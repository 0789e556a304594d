"""The real command, with a small model, in headless Chromium. One server serves every test."""

import http.client
import os
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image
from playwright.sync_api import expect

from support.browser import chromium_page
from support.tiny_lvlms import smolvlm
from unghost import OSP, ChatExplainer
from unghost.attribution.explanation import verdict

PATIENCE = 60_000
# Each would move the page, or stop Gradio from starting, if it were read.
USERS_VARIABLES = {
    "GRADIO_SERVER_NAME": "127.0.0.2",
    "GRADIO_SERVER_PORT": "not a port",
    "GRADIO_ROOT_PATH": "/elsewhere",
}


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    temp = tmp_path_factory.mktemp("temp")
    chat_folder = tmp_path_factory.mktemp("chat")  # empty until the chat tab's test
    models = ["--model", model_folder, "--chat-model", chat_folder]
    with subprocess.Popen(
        [sys.executable, "-m", "unghost", "app", *models, "--port", "0"],
        env=os.environ | USERS_VARIABLES | {"TMPDIR": str(temp)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), url or process.stderr.read()
            (uploads,) = temp.glob("unghost-app-*")
            with chromium_page() as page:
                yield SimpleNamespace(url=url, uploads=uploads, page=page, chat_folder=chat_folder)
                process.terminate()  # with the tab still open
                errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, uploads.exists()) == (0, False)
    assert "Traceback" not in errors, errors


@pytest.fixture(scope="module")
def loaded(server):
    """Loaded once: it is slow, and Gradio logs an error when a page is left during a request."""
    expect.set_options(timeout=PATIENCE)
    server.page.goto(server.url)
    expect(server.page.locator(".ug-card h2")).to_have_text(["helmet", "space shuttle", "dog"])
    expect(server.page.locator(".ug-panel")).to_have_count(3 * 2 * 2)
    yield server.page
    expect.set_options(timeout=None)


@pytest.fixture
def page(loaded):
    yield loaded
    assert loaded.locator(".toast-body").count() == 0
    assert (loaded.outside_requests, loaded.errors) == ([], [])


def enter(page, label, text):
    box = page.get_by_role("textbox", name=label)
    box.fill(text)
    box.press("Shift+Enter")


def test_the_controls(page, tiny):
    page.get_by_role("button", name="Use the example photo").click()
    enter(page, "Prompts", "cat")
    enter(page, "Distractors", "dog\nsofa\nsheep")
    page.get_by_label("LeGrad", exact=True).uncheck()
    page.get_by_label("GradCAM", exact=True).check()
    page.get_by_label("raw", exact=True).check()
    page.get_by_text("OSP settings").click()
    # Gradio mounts the settings when they open, and would undo what is typed in that instant.
    expect(page.locator(".ug-legend")).to_contain_text("GradCAM: 0 to")
    expect(page.get_by_label("number input for max_atoms")).to_have_value("8")
    page.get_by_label("number input for max_atoms").fill("")
    expect(page.locator(".ug-error")).to_contain_text("max_atoms must be a whole number")
    page.get_by_label("number input for max_atoms").fill("99")
    expect(page.locator(".ug-chip")).to_have_count(3)
    page.get_by_label("number input for max_atoms").fill("2")

    osp = OSP(["dog", "sofa", "sheep"], max_atoms=2)
    result = tiny("transformers-siglip").explainer.explain(skimage.data.astronaut(), "cat", osp=osp)
    expect(page.locator(".ug-chip > span")).to_have_text([word for word, _ in result.removed[0]])
    expect(page.locator(".ug-presence b")).to_have_text(f"{result.presence[0]:.2f}")
    expect(page.locator(".ug-verdict")).to_have_text(verdict(result.seen[0], result.rivals[0]))
    expect(page.locator(".ug-panel figcaption")).to_have_text(
        ["DenseCAM plain", "DenseCAM with OSP", "GradCAM plain", "GradCAM with OSP"]
    )

    page.get_by_label("number input for Opacity").fill("0.25")
    expect(page.locator(".ug-panel img").first).to_have_css("opacity", "0.25")
    page.get_by_label("Automatic cosine limit").uncheck()
    page.get_by_label("number input for max_cosine").fill("0.01")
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
    assert page.locator("#results :is(script, i, h2 *, .ug-warning *)").count() == 0
    enter(page, "Prompts", " \n ")
    expect(page.locator(".ug-error")).to_contain_text("There are no prompts")


def test_uploads_are_read_by_load_image_and_deleted(page, server, tmp_path):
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
        page.locator("#upload input[type=file]").set_input_files(tmp_path / name)
        expect(page.locator(where)).to_contain_text(text)
    expect(page.locator("#upload-problem")).to_be_hidden()
    expect(page.locator(".ug-panel img").first).to_have_js_property("naturalWidth", 2)
    assert [p for p in server.uploads.rglob("*") if p.is_file() and p.stat().st_size] == []


def test_the_chat_tab(page, server, tmp_path):
    page.get_by_role("tab", name="Chat").click()
    results, ask = page.locator("#chat-results"), page.get_by_role("button", name="Ask", exact=True)
    expect(page.locator("#chat-photo")).to_contain_text("astronaut")
    ask.click()
    expect(results.locator(".ug-error")).to_contain_text("config.json")

    explainer = ChatExplainer.from_model(*smolvlm(server.chat_folder))
    Image.fromarray(skimage.data.astronaut()[:40, :60]).save(photo := tmp_path / "corner.png")
    page.locator("#chat-upload input[type=file]").set_input_files(photo)
    expect(results).to_contain_text("Press Ask")
    assert [p for p in server.uploads.rglob("*") if p.is_file() and p.stat().st_size] == []
    page.get_by_text("Chat settings").click()
    page.get_by_label("number input for max_tokens").fill("3")
    ask.click()
    expect(results.locator(".ugc-note").first).to_contain_text("cut short")

    question, answer = "<i>Who</i> ${1+1} {{a}} `?", "A dog, a <b>red cat</b> and $x$."
    page.get_by_role("textbox", name="Given answer").fill(answer)
    page.get_by_role("textbox", name="Question").fill(question)
    page.get_by_role("textbox", name="Question").press("Enter")
    expect(results.locator(".ugc-question")).to_have_text(question)
    expect(results.locator(".ugc-answer")).to_contain_text("<b>red cat")
    phrases = explainer.explain(photo, question, answer=answer).phrases
    assert len(phrases) >= 2
    expect(results.locator("mark")).to_have_text([p.text for p in phrases if p.doubtful])
    for phrase in phrases:
        results.locator(".ugc-answer").get_by_text(phrase.text, exact=True).click()
        shown = results.locator(".ugc-chosen:visible")
        expect(shown).to_contain_text(phrase.claim)
        assert float(shown.inner_text().split()[-1]) == pytest.approx(phrase.grounding, abs=0.011)
        expect(shown.locator("img")).to_have_js_property("naturalWidth", 60)
    page.get_by_role("tab", name="Prompts").click()


def test_no_event_can_be_lost_in_gradios_queue(page):
    events = page.evaluate("window.gradio_config.dependencies")
    assert {event["queue"] for event in events} == {False}


def test_only_its_own_page_is_served(server):
    address = urlsplit(server.url)

    def get(path, **headers):
        connection = http.client.HTTPConnection(address.hostname, address.port)
        connection.request("GET", path, headers=headers)
        with connection.getresponse() as response:
            return response.status, response.getheader("Content-Security-Policy"), response.read()

    status, policy, config = get("/config", Host="localhost:9000")  # as through a tunnel
    assert status == 200
    assert policy.startswith("default-src 'self' data: blob: ")
    assert b'"analytics_enabled":false' in config
    assert get("/config", Host="other.invalid")[0] == 403
    assert get("/config", Origin="http://other.invalid")[0] == 403
    assert get(f"/gradio_api/file={server.url}config")[::2] == get("/", Host="other.invalid")[::2]
