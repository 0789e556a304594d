import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from playwright.sync_api import expect

import unghost
from support.written_runs import read_csv, write_run
from unghost.report import pairing
from unghost.report.pairing import match_images

STORED = Path(__file__).parents[1] / "release/stored"


def edit_manifest(folder, **changes):
    content = json.loads((path := folder / "_manifest.json").read_text("utf-8"))
    path.write_text(json.dumps(content | changes), "utf-8")


def by_hand(a, b, names=None, without=()):
    """The pairs of rows, from pandas and plain Python."""
    first, second = pd.read_parquet(a), pd.read_parquet(b)
    second["image"] = second.image.replace(names or {})
    rows = first[~first.image.isin(without)].merge(second, on=["image", "prompt"])
    for row in rows.to_dict("records"):
        labels = {row["labelled_x"], row["labelled_y"]} & {True, False}
        label = labels.copy().pop() if len(labels) == 1 else None
        before, after = row["presence_x"] >= 0.5, row["presence_y"] >= 0.5
        yield {
            "image": row["image"],
            "prompt": row["prompt"],
            "rows": 1,
            "absent": label is False,
            "present": label is True,
            "relabelled": len(labels) == 2,
            "flipped": before != after,
            "broken": before == label and after != label,
            "fixed": before != label and after == label,
            "appeared": label is None and after and not before,
            "vanished": label is None and before and not after,
            **{f"seen_{s}": seen for s, seen in (("a", before), ("b", after))},
            "hallucinations_a": label is False and before,
            "hallucinations_b": label is False and after,
            "misses_a": label is True and not before,
            "misses_b": label is True and not after,
            **{f"{n}_a": row[f"{n}_x"] for n in ("presence", "area")},
            **{f"{n}_b": row[f"{n}_y"] for n in ("presence", "area")},
        }


def figures(rows):
    frame = pd.DataFrame(rows).drop(columns=["image", "prompt"])
    means = frame.filter(regex="presence|area").mean().to_dict()
    return pytest.approx(frame.sum().to_dict() | means)


def flipped(rows):
    kinds = ("broken", "fixed", "appeared", "vanished")
    return sorted((r["image"], r["prompt"], kind) for r in rows for kind in kinds if r[kind])


def outcomes(rows):
    return sorted((row["image"], row["prompt"], row["outcome"]) for row in rows)


def test_counts_agree_with_pandas_whatever_the_order_and_the_overlap(tmp_path, monkeypatch):
    monkeypatch.setattr(pairing, "_BLOCK_ROWS", 100)
    rng, names = np.random.default_rng(0), [f"{n:03}" for n in range(600)]
    for name in names:
        (tmp_path / name).write_text(name)
    labels = rng.choice([0, 1, np.nan], (600, 4), p=[0.5, 0.3, 0.2])

    def write(name, images, columns, listed):
        labelled = labels[images][:, columns]
        noise = rng.random(labelled.shape)
        labelled = np.where(noise < 0.05, 1 - labelled, np.where(noise > 0.9, np.nan, labelled))
        prompts, scores = [f"p{n}" for n in columns], rng.random(labelled.shape)
        return write_run(tmp_path / name, tmp_path, listed, prompts, scores, labelled, classes=[])

    a = write("a", np.arange(590), [0, 1, 2], names[:590])
    (tmp_path / "100").write_text("retouched")
    (tmp_path / "200").rename(tmp_path / "moved")
    order = rng.permutation(np.arange(3, 600))
    b = write("b", order, [3, 2, 0], ["moved" if n == 200 else names[n] for n in order])

    changes, rows = unghost.compare_runs(a, b), list(by_hand(a, b, {"moved": "200"}, ["100"]))
    found = changes.to_dict()
    assert found["totals"] == figures(rows)
    assert min(found["totals"].values()) > 0
    assert {each.pop("prompt"): each for each in found["prompts"]} == {
        prompt: figures([row for row in rows if row["prompt"] == prompt]) for prompt in ("p0", "p2")
    }
    assert outcomes(changes.flips()) == flipped(rows)
    assert found["images"] == {
        "compared": 586,
        "renamed": {"200": "moved"},
        "changed": ["100"],
        "only_a": names[:3],
        "only_b": names[590:],
    }
    assert (found["prompts_only_a"], found["prompts_only_b"]) == (["p1"], ["p3"])
    assert "Images only in B, and so not compared: 10, such as '590'." in found["notes"]


def test_images_are_matched_by_name_and_then_by_content():
    a = {"copy1": "x", "copy2": "x", "left": "l", "right": "r", "edited": "e", "gone": "x"}
    b = {"copy2": "x", "copy3": "x", "left": "r", "right": "l", "edited": "f", "new": "n"}
    same = {"copy2": "copy2", "copy1": "copy3", "left": "right", "right": "left"}
    assert match_images(a, b) == (same, ["edited"], ["gone"], ["new"])


def test_memory_does_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(pairing, "_BLOCK_ROWS", 1000)
    names, rng = [str(n) for n in range(2560)], np.random.default_rng(0)
    for name in names:
        (tmp_path / name).write_text(name)
    held = []
    for size in (256, 2560):
        a, b = (
            write_run(tmp_path / f"{n}{size}", tmp_path, names[:size], [*"abcdefgh"], s, kept=False)
            for n, s in zip("ab", rng.random((2, size, 8)), strict=True)
        )
        before = pa.total_allocated_bytes()
        held.append(max(pa.total_allocated_bytes() for _ in unghost.compare_runs(a, b).flips()))
        held[-1] -= before
    assert 0 < held[1] < 2 * held[0]


def test_a_prompt_that_only_one_run_gave_to_an_image(tiny, many):
    explainer, folders = tiny("transformers-siglip").explainer, []
    for name, rows in {
        "a": "00.png,cat\n00.png,dog\n01.png,dog",
        "b": "00.png,cat\n01.png,cat\n01.png,dog\n02.png,owl",
        "c": "01.png,cat",
    }.items():
        (table := many.root / f"{name}.csv").write_text(f"image,prompt\n{rows}\n")
        folders.append(many.root.parent / name)
        unghost.run(explainer, table, out=folders[-1], **({"osp": False} if name == "b" else {}))
    found = unghost.compare_runs(*folders[:2]).to_dict()
    assert (found["totals"]["rows"], found["unpaired_a"], found["unpaired_b"]) == (2, 1, 1)
    assert found["differences"] == [{"name": "osp", "a": True, "b": False}]
    assert found["prompts_only_b"] == ["owl"]
    with pytest.raises(unghost.UnghostError, match="No photo has the same prompt"):
        unghost.compare_runs(folders[0], folders[2]).to_dict()


def test_another_query_or_text_under_one_name_is_a_difference(many):
    a, b = many.write("a"), many.write("b", queries={"cat": {"kind": "image", "checksum": "c0"}})
    edit_manifest(a, texts={})
    edit_manifest(b, texts={"dog": "hound"})
    found = [tuple(each.values()) for each in unghost.compare_runs(a, b).differences]
    assert found == [("query cat", "text", "image c0"), ("text of dog", "dog", "hound")]


def test_the_page_has_the_flips_side_by_side(many, visit, download, tmp_path):
    a = many.write("a")
    b = many.write("b", scores=many.scores[::-1], grid=np.pad(np.ones((4, 4)), (4, 0)), tiles=3)
    edit_manifest(
        b, model={"name": "<b>", "revision": "abc123", "dtype": "float32", "fingerprint": "g"}
    )
    rows = list(by_hand(a, b))
    page = visit(unghost.compare_runs(a, b).save(tmp_path / "page.html", top=2))
    expect(page.locator("header p").first).to_contain_text("A is a, B is b")
    differing = ["modela/model<b>", "weightsfg", "tilesnone3"]
    expect(page.locator("#differences tbody tr")).to_have_text(differing)
    for kind in ("broken", "fixed"):
        own = [row for row in rows if row[kind]]
        expect(page.locator(f"#{kind} .extent")).to_have_text(f"6 of {len(own)}")
        worst = max(own, key=lambda row: abs(row["presence_a"] - row["presence_b"]))
        card = page.locator(f"#{kind} article").first
        expect(card).to_contain_text(worst["image"])
        for place, side in enumerate("ab"):
            seen = "seen" if worst[f"seen_{side}"] else "not seen"
            verdict = f"{side.upper()}: {seen}, {worst[f'presence_{side}']:.2f}"
            expect(card.locator(".sides span").nth(place)).to_have_text(verdict)

    # A's map is lit at the top left, and B's at the bottom right.
    page.locator("#broken article button").first.click()
    expect(page.locator("dialog canvas.drawn")).to_have_count(2)
    lit = "c => [[2, 2], [13, 9]].map(p => c.getContext('2d').getImageData(...p, 1, 1).data[3])"
    first, second = (each.evaluate(lit) for each in page.locator("dialog canvas").all())
    assert (first[0] > first[1], second[0] < second[1]) == (True, True)
    page.go_back()

    assert outcomes(download(page.locator("header .findings button"))[1]) == flipped(rows)
    page.locator(".prompts").get_by_text("@SUM").click()
    own = flipped(row for row in rows if row["prompt"] == "@SUM(A1)")
    assert outcomes(download(page.locator("main .findings button"))[1]) == own
    page.locator("#search").fill("=1+1")
    expect(page.locator("#findings tbody tr")).to_have_count(
        sum(row["flipped"] for row in rows if row["image"] == "=1+1.png")
    )
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_text("Overview").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_command_prints_a_table_or_json(many, run_cli):
    a, b = many.write("a"), many.write("b", scores=many.scores[::-1], osp=None)
    rows = list(by_hand(a, b))
    found = json.loads(run_cli("report", a, b, "--json", "--csv", "flips.csv").out)
    assert found["totals"] == figures(rows)
    assert found["files"] == {"html": "unghost-changes.html", "csv": "flips.csv"}
    assert outcomes(read_csv("flips.csv")) == flipped(rows)
    lines = [line.split() for line in run_cli("report", a, b).out.splitlines()]
    assert (lines[1], lines[-1]) == (["osp", "on", "off"], ["unghost-changes.html"])
    sums = [str(sum(row[name] for row in rows)) for name in ("rows", "flipped", "broken", "fixed")]
    assert ["(all)", *sums] in [line[:5] for line in lines]


def test_what_cannot_be_compared_is_refused(many, run_cli, tmp_path):
    a, empty = many.write("a"), many.write("empty")
    (empty / "part-000000.parquet").unlink()
    others = {
        "no prompt in common": many.write("words", prompts=[*"abcde"]),
        "is a run of DAAM": many.write("daam", method="daam"),
        "no finished image": empty,
        "holds no run": tmp_path / "nowhere",
        "holds an evaluation": STORED / "evaluation",
    }
    for name in many.images:
        Image.new("RGB", (9, 9)).save(many.root / name)
    others["'00.png' is in both, but is another file"] = many.write("retouched")
    for message, other in others.items():
        result = run_cli("report", a, other)
        assert (result.status, result.err.count("\n"), message in result.err) == (2, 1, True)
    assert not Path("unghost-changes.html").exists()
    assert "two runs" in run_cli("report", a, "--json").err


def test_a_run_of_the_release_is_compared_with_a_new_one(tmp_path, visit):
    old, photos = shutil.copytree(STORED / "run", tmp_path / "old"), STORED / "coco/images"
    rows = pd.read_parquet(old)
    images, prompts = list(rows.image.unique()), list(rows.prompt.unique())
    scores = 1 - rows.presence.to_numpy().reshape(len(images), -1)
    new = write_run(tmp_path / "new", photos, images, prompts, scores)
    edit_manifest(new, settings=unghost.load_run(new).manifest["settings"] | {"presence": "new"})
    edit_manifest(old, root=str(tmp_path / "gone"))
    changes = unghost.compare_runs(old, new)
    assert changes.totals["flipped"] == len(rows) == 30
    # The release called a prompt absent even if it was no class.
    known = rows[rows.groupby("prompt").labelled.transform("any")]
    assert changes.totals["broken"] == (known.labelled == (known.presence >= 0.5)).sum()
    page = visit(changes.save(tmp_path / "page.html"))
    expect(page.locator("#notes")).to_contain_text("define presence differently")
    expect(page.locator(".picture span")).to_have_count(0)  # every map is there, and B's photos


def test_daam_is_compared_by_area(many, visit, tmp_path):
    a = many.write("a", method="daam", scores=np.full((40, 5), 0.9))
    b = many.write("b", method="daam", scores=np.where(np.arange(200).reshape(40, 5) < 4, 0.1, 0.9))
    changes = unghost.compare_runs(a, b)
    totals = changes.totals
    assert (totals["flipped"], totals["area_a"], totals["area_b"]) == (None, 0.25, 0.245)
    page = visit(changes.save(tmp_path / "page.html"))
    expect(page.locator("#redrawn .extent")).to_have_text("all 4")
    expect(page.locator("main h2")).to_have_text(["Prompts", "Maps that changed"])
