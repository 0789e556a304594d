"""An audit says what `ChatExplainer.explain` says, and resumes as a run does."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import unghost
from support.audits import CAPTIONS, LISTED, SIZES, write_photos, write_table
from support.pickling_pool import any_cluster  # noqa: F401
from support.runs import killed_after, results, snapshot, stamps
from support.tables import write_parquet
from support.tiny_lvlms import llava, smolvlm
from unghost import ChatExplainer, UnghostError
from unghost.chat.explainer import DeferredChatExplainer
from unghost.chat.methods import DEFAULT_METHOD, METHODS
from unghost.runs import audit as job
from unghost.runs import auditor


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    smolvlm(folder := tmp_path_factory.mktemp("chat"))
    return folder


@pytest.fixture(scope="module")
def chat(folder):
    return ChatExplainer.from_pretrained(folder)


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


@pytest.fixture
def table(photos):
    return write_table(photos / "said.csv")


@pytest.fixture
def start(chat, table, tmp_path, monkeypatch):
    """The same audit of the captions, of two shards, in a named folder."""
    monkeypatch.setitem(METHODS, "listed", LISTED)

    def start(name="out", model=chat, images=table, **options):
        usual = {"answer_column": "caption", "method": "listed", "shard_size": 2}
        return unghost.audit(model, images, out=tmp_path / name, **usual | options)

    return start


@pytest.fixture
def viewed(monkeypatch):
    """The size of each photo that the model reads."""
    sizes, view = [], ChatExplainer.view

    def logged(self, image, **options):
        sizes.append((made := view(self, image, **options)).image.size)
        return made

    monkeypatch.setattr(ChatExplainer, "view", logged)
    return sizes


def said(audit):
    """All that an audit says, but for where it is stored."""
    return [
        row | {"shard": None, "map": None if row["map"] is None else audit.grid(row).tolist()}
        for row in audit.table.to_pylist()
    ]


def assert_rows_are(audit, image, result):
    asked = (image, result.question, result.answer)
    rows = [r for r in audit.table.to_pylist() if (r["image"], r["question"], r["answer"]) == asked]
    assert {row["cut_short"] for row in rows} == {result.cut_short}
    rows = {(row["start"], row["end"], row["claim"]): row for row in rows if row["phrase"]}
    assert sorted(rows) == sorted((p.start, p.end, p.claim) for p in result.phrases)
    for phrase in result.phrases:
        row = rows[phrase.start, phrase.end, phrase.claim]
        assert (row["phrase"], row["doubtful"]) == (phrase.text, phrase.doubtful)
        assert row["grounding"] == pytest.approx(phrase.grounding, rel=1e-3)
        if phrase.grid is None:
            assert row["map"] is None
        else:
            within = 5e-3 * phrase.grounding
            np.testing.assert_allclose(audit.grid(row), phrase.grid, atol=within)
            np.testing.assert_allclose(audit.map(row), phrase.map, atol=within)


@pytest.mark.parametrize(
    "options", [{"method": DEFAULT_METHOD}, {"method": "lens", "split": True}, {"method": "ask"}]
)
def test_given_answers_get_what_explain_gives(start, chat, photos, viewed, options):
    audit = start(**options)
    assert viewed == list(SIZES.values())  # once, though one has two captions
    for image, caption in CAPTIONS:
        assert_rows_are(audit, image, chat.explain(photos / image, answer=caption, **options))
    assert audit.summary == {"images": 4, "rows": 8, "skipped": 0, "shards": 2, "remaining": 0}


def test_own_answers_get_what_explain_gives(chat, photos, tmp_path, monkeypatch):
    """Random weights name nothing, so each answer goes on with words that do."""
    answers = auditor.answers

    def with_a_dog(*arguments):
        return [(f"{text}. A dog.", cut) for text, cut in answers(*arguments)]

    for module in ("runs.auditor", "chat.explainer"):
        monkeypatch.setattr(f"unghost.{module}.answers", with_a_dog)
    questions, options = ["What?", "What is in the image?"], {"max_tokens": 3, "method": "lens"}
    audit = unghost.audit(chat, photos, questions, out=tmp_path / "out", batch_size=3, **options)
    for image in SIZES:
        for question in questions:
            assert_rows_are(audit, image, chat.explain(photos / image, question, **options))
    assert len(set(audit.table["answer"].to_pylist())) > 1


def test_the_most_doubtful_come_first_and_the_unjudged_last(start, tmp_path):
    audit = start()
    rows = audit.table.to_pylist()
    assert [(row["image"], row["grounding"], row["doubtful"]) for row in rows] == [
        ("tall.png", 0.0625, True),
        ("wide.png", 0.25, True),
        ("wide.png", 0.25, True),
        ("small.png", 0.375, True),
        ("tall.png", 0.5, False),
        ("small.png", 0.875, False),
        ("wide.png", 0.875, False),
        ("Café.png", None, None),
    ]
    assert (audit.most_doubtful(3), audit.most_doubtful(99)) == (rows[:3], rows[:-1])
    assert (rows[-1]["answer"], rows[-1]["unjudged"]) == ("Yes, it is.", auditor.NOTHING_VISIBLE)
    assert (rows[0]["peak_x"], rows[0]["peak_y"]) == pytest.approx((0.9, 0.25))

    # As the manual tells a program without unghost to read it.
    (horse,) = pd.read_parquet(tmp_path / "out").query("phrase == 'horse'").itertuples()
    padded = np.load(tmp_path / f"out/_maps/part-{horse.shard:06}.npy")[int(horse.map)]
    grid = padded[: int(horse.map_height), : int(horse.map_width)] * horse.map_scale
    assert grid.tolist() == [[0, 0, 0, 0, 0.0625], [0] * 5]
    assert audit.grid(rows[1]).tolist() == [[0, 0, 0.25], [0] * 3]


def test_only_the_most_doubtful_maps_are_kept(start):
    audit = start(keep_maps=1)
    rows = audit.table.to_pylist()
    assert [row["subject"] for row in rows if row["map"] is not None] == ["horse", "dog", "sofa"]
    for row, why in ((rows[4], "at most 1 were kept"), (rows[-1], "no phrase"), (0, "whole row")):
        with pytest.raises(UnghostError, match=why):
            audit.map(row)
    assert start("none", keep_maps=0).table["map"].null_count == len(rows)


def test_a_stop_at_any_write_loses_nothing(start, tmp_path, viewed):
    with killed_after(100) as left:
        start("unbroken")
    repeated = set()
    for writes in range(100 - left[0]):
        with killed_after(writes):
            start(name := f"stopped {writes}")
        finished = stamps(tmp_path / name)
        viewed.clear()
        start(name)
        repeated.add(len(viewed))
        assert results(tmp_path / name) == results(tmp_path / "unbroken")
        assert finished.items() <= stamps(tmp_path / name).items()
    assert repeated >= {4, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lens"}, "method was 'listed', and is now 'lens'"),
        ({"split": True}, "split was False"),
        ({"keep_maps": 2}, "keep_maps was None"),
        ({"questions": "Who?"}, "questions was"),
        ({"answer_column": None}, "given_answers was True"),
    ],
)
def test_other_settings_are_refused_before_the_model_loads(start, tmp_path, options, message):
    start()
    before = snapshot(tmp_path / "out")
    with pytest.raises(UnghostError, match=message):
        start(model=DeferredChatExplainer(pytest.fail), **options)
    assert snapshot(tmp_path / "out") == before


def test_another_model_or_version_is_refused(start, tmp_path, monkeypatch):
    start()
    before = snapshot(tmp_path / "out")
    with pytest.raises(UnghostError, match=r"an audit with other settings \(the model"):
        start(model=ChatExplainer.from_model(*llava(tmp_path / "llava")))
    with monkeypatch.context() as patch:
        patch.setattr(job, "_phrase_rules", lambda: "others")
        with pytest.raises(UnghostError, match="the rules that find phrases differ"):
            start()
    monkeypatch.setitem(METHODS, "listed", replace(LISTED, revision=2))
    with pytest.raises(UnghostError, match="the method was 'listed-v1', and is now 'listed-v2'"):
        start()
    assert snapshot(tmp_path / "out") == before


def test_runs_and_audits_keep_to_their_own_folders(start, explainer, photos, tmp_path):
    start()
    unghost.run(explainer, photos, ["cat"], out=tmp_path / "run", tiles=1)
    for call, message in (
        (lambda: unghost.run(explainer, photos, ["cat"], out=tmp_path / "out"), "holds an audit"),
        (lambda: start("run"), "holds a run"),
        (lambda: unghost.load_run(tmp_path / "out"), "load_audit"),
        (lambda: unghost.load_audit(tmp_path / "run"), "load_run"),
        (lambda: start(model=explainer), "ChatExplainer"),
    ):
        with pytest.raises(UnghostError, match=message):
            call()


def test_a_changed_dataset_gives_what_a_fresh_audit_does(start, photos, table, tmp_path, viewed):
    def again(fresh, **options):
        viewed.clear()
        audit, measured = start(**options), viewed.copy()
        assert said(audit) == said(start(fresh))
        return measured

    write_table(table, CAPTIONS[:-1])
    start()
    write_table(table, CAPTIONS[::-1])
    assert again("grown and reordered") == [SIZES["small.png"]]

    (photos / "wide.png").rename(photos / "broad.png")
    rows = [(image.replace("wide", "broad"), caption) for image, caption in CAPTIONS]
    write_table(table, rows)
    assert again("renamed") == []

    write_table(table, [("broad.png", "A bus."), *rows[1:-1]])
    before = snapshot(tmp_path / "out")
    with pytest.raises(UnghostError, match="--prune"):
        start()
    assert snapshot(tmp_path / "out") == before
    assert again("reworded and shrunk", prune=True) == [SIZES["wide.png"]]


def test_a_bad_image_or_text_costs_only_itself(start, photos, table):
    (photos / "tall.png").write_text("not an image")
    endless = ("small.png", "A dog. " * 600)
    write_table(table, [*CAPTIONS, endless, ("gone.png", "A dog."), ("wide.png", "")])
    audit = start()
    skipped = {each.item: each.reason for each in audit.skipped}
    assert sorted(skipped) == ["gone.png", "said.csv, line 9", "tall.png"]
    assert skipped["said.csv, line 9"] == "it has no 'caption'"
    *judged, _, long = audit.table.to_pylist()
    assert [row["image"] for row in judged].count("small.png") == 2
    assert (long["grounding"], long["answer"]) == (None, endless[1].strip())
    assert "tokens" in long["unjudged"]


def test_each_image_may_have_its_own_questions(start, table):
    rows = [("wide.png", "Who?", "A dog."), ("wide.png", "On what?", "A sofa.")]
    write_table(table, rows, ("image", "Q", "caption"))
    found = start(question_column="q").table.select(["image", "question", "answer"]).to_pylist()
    assert [tuple(row.values()) for row in found] == rows
    own = start("own", question_column="q", answer_column=None, method="ask", max_tokens=1)
    assert set(own.table["question"].to_pylist()) == {"Who?", "On what?"}


def test_ray_gives_the_same_files(any_cluster, start, tmp_path, request):  # noqa: F811
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # as on a node of one CPU
    start("here", method=DEFAULT_METHOD)
    start("there", method=DEFAULT_METHOD, ray=any_cluster.address)
    assert results(tmp_path / "there") == results(tmp_path / "here")


def test_reading_needs_no_torch(start, tmp_path):
    start()
    script = "a = unghost.load_audit('out'); a.map(a.most_doubtful()[0])"
    script = f"import sys, unghost; {script}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_the_command_lists_the_most_doubtful(run_cli, start, folder, table):
    command = ["audit", table, "--answer-column", "caption", "--method=listed", "--model", folder]
    ran = run_cli(*command)
    assert ran.status == 0, ran.err
    assert [line.split() for line in ran.out.splitlines()[2:4]] == [
        ["0.06", "horse", "tall.png"],
        ["0.25", "dog", "wide.png"],
    ]
    assert "cat" not in ran.out
    assert said(unghost.load_audit("unghost-audit")) == said(start())
    assert json.loads(run_cli(*command, "--json").out)["rows"] == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos/said.csv --answer-column text", "no column 'text'; name one of ['image', 'cap"),
        ("photos --answer-column caption", "not a manifest or a COCO file"),
        ("photos/said.csv --answer-column caption -q A? -q B?", "cannot answer 2 questions"),
        ("photos/said.csv --question-column caption -q A?", "not both"),
        ("photos --method guess", "method"),
        ("photos --batch-size 0", "batch"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(run_cli, table, arguments, message):
    ran = run_cli("audit", *arguments.split(), "--model", "./no-such-model")
    (line,) = ran.err.splitlines()
    assert (ran.status, message in line) == (2, True), line


def test_parquet_that_holds_the_photos(start, photos, table):
    rows = pd.read_csv(table).to_dict("records")
    first = list({row["image"]: row for row in rows}.values())[:2]
    held = [row | {"jpg": (photos / row["image"]).read_bytes()} for row in first]
    expected = start("paths", images=write_parquet(photos / "paths.parquet", first)).table
    assert start(images=write_parquet(photos.parent / "held.parquet", held)).table == expected
    assert len(expected)
