import numpy as np
import pytest
from playwright.sync_api import expect

import unghost
from support.audits import CAPTIONS, LISTED, write_photos, write_table
from support.tiny_lvlms import smolvlm
from support.written_runs import read_csv
from unghost.chat.methods import METHODS
from unghost.report.page import write_report


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return unghost.ChatExplainer.from_model(*smolvlm(tmp_path_factory.mktemp("chat")))


@pytest.fixture
def report(chat, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "listed", LISTED)
    photos = write_photos(tmp_path / "photos")

    def report(rows=CAPTIONS, **options):
        table, out = write_table(photos / "said.csv", rows), tmp_path / "out"
        options = {"answer_column": "caption", "method": "listed", "shard_size": 1} | options
        unghost.audit(chat, table, out=out, **options)
        return write_report(out)

    return report


def test_the_most_doubtful_statements_come_first(report, visit):
    page = visit(report())
    assert page.locator("main h2").first.inner_text() == "Most doubtful statements"
    expect(page.locator("#doubted mark")).to_have_text(["horse", "dog", "dogs", "sofa"])
    expect(page.locator("#grounded mark")).to_have_text(["cat", "cat", "bus"])
    expect(page.locator("#totals")).to_contain_text("57.1%doubtful: 4 of 7 phrases")
    expect(page.locator("#about")).to_contain_text("“Yes, it is.” It claims nothing visible")
    expect(page.locator(".prompts tbody th")).to_have_text(["dog", "horse", "sofa"])

    page.locator("#doubted article button").first.click()
    expect(page.locator("#large-facts")).to_contain_text("0.06, doubtful")
    expect(page.locator("#large-facts blockquote")).to_have_text("A horse beside a bus.")
    expect(page.locator("dialog canvas.drawn")).to_have_count(1)
    page.keyboard.press("Escape")
    page.locator(".prompts").get_by_text("dog").click()
    expect(page.locator("main blockquote")).to_have_text(["A dog and a cat.", "Two dogs."])


def test_a_repeated_claim_is_shown_once_and_counted_each_time(report, visit):
    page = visit(report([("wide.png", "A dog. A cat. A dog. A cat."), ("tall.png", "A dog.")]))
    expect(page.locator("#doubted mark")).to_have_text(["dog", "dog"])
    expect(page.locator("#grounded mark")).to_have_text(["cat"])
    expect(page.locator("#totals")).to_contain_text("doubtful: 3 of 5 phrases")


def test_a_cut_list_says_so_and_every_doubt_is_in_the_csv(report, visit, download, tmp_path):
    report()
    page = visit(write_report(tmp_path / "out", top=1, csv=tmp_path / "dog.csv", prompts="dog"))
    rows = [
        row for row in unghost.load_audit(tmp_path / "out").table.to_pylist() if row["doubtful"]
    ]

    def said(rows):
        return [(r["image"], r["answer"], r["phrase"], np.float32(r["grounding"])) for r in rows]

    assert said(download(page.locator("header .findings button"))[1]) == said(rows)
    page.locator(".prompts").get_by_text("dog").click()
    expect(page.locator("#doubted .extent")).to_have_text("1 of 2")
    dogs = download(page.locator("#doubted").get_by_text("Download CSV"))[1]
    assert said(dogs) == said(rows[1:3])
    assert sorted(said(read_csv(tmp_path / "dog.csv"))) == sorted(said(dogs))


def test_text_stays_text(report, visit, tmp_path):
    name, question = "<img src=x onerror=alert(1)>.png", "<i>{{ 7 * 7 }}?"
    (tmp_path / "photos/wide.png").rename(tmp_path / "photos" / name)
    caption = "🐕🐕 </ ><!-- {{ 49 }} &amp; <<>> A dog."
    page = visit(report([(name, caption), ("tall.png", "</script><h1>")], questions=question))
    card = page.locator("#doubted article")
    expect(card.locator("blockquote")).to_have_text(caption)
    expect(card.locator("mark")).to_have_text("dog")
    for text in (name, question):
        expect(card).to_contain_text(text)
    expect(page.locator("#about")).to_contain_text("</script><h1>")


def test_an_audit_with_no_maps_or_no_phrases(report, visit):
    page = visit(report([CAPTIONS[3]], keep_maps=0))
    expect(page.locator("main")).to_have_text("No phrase was judged.")
    page = visit(report(keep_maps=0))
    expect(page.locator("#doubted article").first).to_contain_text("No map")
