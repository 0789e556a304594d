"""Nothing is left out in silence, the CSV has it all, and Back goes back."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import unghost
from support.written_runs import read_csv
from unghost._utils.storage import Storage
from unghost.report.page import open_results, report_html


def mistakes(folder):
    rows = pd.read_parquet(folder)
    rows = rows[rows.labelled.notna() & (rows.labelled != rows.seen)]
    return rows.assign(outcome=np.where(rows.seen, "hallucinated", "missed"))


def assert_same(found, expected):
    def key(row):
        figures = (np.float32(row[name]) for name in ("presence", "peak", "area"))
        rival = row["rival"] if isinstance(row["rival"], str) else ""
        return row["image"], row["prompt"], row["outcome"], *figures, rival

    assert len(expected) > 0
    assert sorted(map(key, found)) == sorted(map(key, expected.to_dict("records")))


def test_cut_lists_say_so_and_their_csv_has_the_runs_rows(many, visit, download):
    folder = many.write(rivals=[["-fox", None, None, "wolf", None]] * 40)
    page, wrong = visit(unghost.write_report(folder, top=2)), mistakes(folder)
    seen = wrong[wrong.seen]
    expect(page.locator("#hallucinations .extent")).to_have_text(f"6 of {len(seen)}")
    page.locator("#hallucinations").get_by_text("Show 6 more").click()
    expect(page.locator("#hallucinations .extent")).to_have_text(f"12 of {len(seen)}")
    expect(page.locator("#strongest .extent")).to_have_text("6 of 200")
    name, rows = download(page.locator("header").get_by_text("Download CSV"))
    assert name == "mistakes.csv"
    assert_same(rows, wrong)
    assert_same(download(page.locator("#misses").get_by_text("CSV"))[1], wrong[~wrong.seen])

    page.locator(".prompts").get_by_text("犬").click()
    own = wrong[wrong.prompt == many.prompts[3]]
    expect(page.locator("#hallucinations .extent")).to_have_text(f"2 of {own.seen.sum()}")
    name, rows = download(page.locator("main .findings button"))
    assert name == "犬-big-mistakes.csv"
    assert_same(rows, own)
    page.locator("#hallucinations").get_by_text("List all").click()
    worst_first = own[own.seen].sort_values("presence", ascending=False).image
    expect(page.locator("#findings tbody th")).to_have_text(list(worst_first))


def test_a_search_has_an_images_worst_rows(many, visit):
    scores, labelled = np.full((40, 5), 0.9), np.zeros((40, 5))
    scores[7], labelled[7] = [0.99, 0.6, 0.7, 0.2, 0.1], [1, 0, 0, 1, 0]  # only cat leads a list
    page = visit(unghost.write_report(many.write(scores=scores, labelled=labelled), top=2), "q=07")
    expect(page.locator("article a")).to_have_text(["@SUM(A1)", "dog", many.prompts[3], "cat"])
    expect(page.locator("main .extent")).to_have_text(["4 of 5", "all 3"])
    page = visit(unghost.write_report(many.root.parent / "run", top=1), "q=39.png")
    expect(page.locator("#status")).to_have_text("0 prompts and 0 images match.")
    page.locator("#search").fill("30")
    expect(page.locator("#status")).to_contain_text("no picture of 1 that matches")
    expect(page.locator("#findings tbody tr")).to_have_count(5)
    page.locator("#search").fill("01")
    expect(page.locator("main .extent")).to_have_text(["1 of 5", "all 5"])


def test_a_run_too_large_for_the_page_has_its_csv_from_the_command(many, visit, run_cli, tmp_path):
    folder = many.write()
    (path := tmp_path / "page.html").write_text(
        report_html(open_results(Storage(folder)), 1, budget=8000), "utf-8"
    )
    page, wrong = visit(path), mistakes(folder)
    expect(page.locator(".findings")).to_contain_text(f"{len(wrong)}. They are too many")
    assert page.get_by_text("Download CSV").count() == 0

    assert run_cli("report", folder, "--csv", "all.csv").status == 0
    assert_same(read_csv("all.csv"), wrong)
    assert run_cli("report", folder, "--csv", "cat.csv", "-p", "cat").status == 0
    assert_same(read_csv("cat.csv"), wrong[wrong.prompt == "cat"])
    assert "already exists" in run_cli("report", folder, "--csv", "all.csv", "-p", "cat").err
    assert_same(read_csv("all.csv"), wrong)


def test_an_empty_csv_means_that_nothing_was_wrong(many, tmp_path):
    path, right = tmp_path / "wrong.csv", many.write(labelled=many.scores >= 0.5)
    for folder, options, message in [
        (many.write("bare", labelled=None), {"csv": path}, "both a label and a presence"),
        (right, {"csv": path, "prompts": "Cat"}, "no rows for 'Cat'"),
        (right, {"prompts": "cat"}, "give --csv"),
        (right, {"csv": path, "out": path}, "the page's own path"),
    ]:
        with pytest.raises(unghost.UnghostError, match=message):
            unghost.write_report(folder, **options)
        assert not path.exists()
    unghost.write_report(right, csv=path)
    assert read_csv(path) == []


def test_sorting_by_count(small, visit):
    labelled = [[1, 0, 1], [1, 0, 1], [1, 0, 1], [1, 0, 0]]
    page = visit(small.report(labelled=labelled, classes=small.prompts))
    names = page.locator(".prompts tbody th")
    expect(names).to_have_text([small.prompts[2], "dog", "cat"])  # 1 of 1, and 2 of 4
    page.get_by_role("button", name="Hallucinated by count").click()
    expect(names).to_have_text(["dog", small.prompts[2], "cat"])


def test_back_returns_to_the_same_place_and_closes_a_picture(many, visit):
    page = visit(unghost.write_report(many.write(), top=2))
    dialog, shown = page.locator("dialog"), page.locator("#hallucinations article")
    page.locator("#hallucinations").get_by_text("Show 6 more").click()
    page.get_by_role("button", name="Prompt", exact=True).click()
    order, link = page.locator("tbody th").all_inner_texts(), page.locator("#doubtful a").first
    link.scroll_into_view_if_needed()
    assert (place := page.evaluate("scrollY")) > 900
    link.click()
    assert page.evaluate("scrollY") < 400
    page.go_back()
    expect(shown).to_have_count(12)
    assert (page.evaluate("scrollY"), page.locator("tbody th").all_inner_texts()) == (place, order)

    page.locator("#doubtful article button").first.click()
    page.keyboard.press("ArrowRight")
    page.go_back()
    expect(dialog).to_be_hidden()
    page.go_forward()
    expect(dialog).to_be_visible()
    dialog.locator("a").click()  # to the image's rows
    expect(page.locator("#status")).to_contain_text("1 image match")
    page.go_back()
    expect(shown).to_have_count(12)
    assert (page.evaluate("scrollY"), dialog.is_visible()) == (place, False)

    page.locator("#doubtful article button").first.click()
    page.keyboard.press("Escape")  # which leaves no step for Back to take
    page.wait_for_function("() => !history.state.large")
    page.go_back()
    assert page.url == "about:blank"
