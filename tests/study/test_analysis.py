import csv
import json
import random
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from support.studies import answered, write_answers, write_key
from unghost import UnghostError, UnghostWarning
from unghost.study import analyse
from unghost.study.anova import two_way


def simulate(folder, gain, **design):
    """People differ. OSP adds `gain` to the chance of being right, and a point of trust if any."""
    key, rng, files = write_key(folder, **design), random.Random(0), {}
    for number in range(1, len(key["lists"]) + 1):
        skill, mood = rng.uniform(0.3, 0.6), rng.randint(1, 2)

        def respond(shown, skill=skill, mood=mood):
            lift = gain * (shown["arm"] == "osp")
            trust = mood + rng.randint(0, 2) + (lift > 0)
            return rng.random() < skill + lift, mood + rng.randint(0, 3), trust

        files[f"{number}.json"] = answered(key, number, respond)
    return analyse(write_answers(folder / "answers", files), folder)


def p_values(content, unit="participant"):
    return {(t["measure"], t["effect"]): t["p"] for t in content["anova"] if t["unit"] == unit}


def test_a_known_effect_is_recovered(tmp_path):
    results = simulate(tmp_path, 0.3)
    content = results.to_dict()
    overall = content["results"][-1]
    assert (overall["method"], overall["arm"]) == ("all", "difference")
    for measure, effect in {"accuracy": 0.3, "confidence": 0, "trust": 1}.items():
        assert overall[measure]["low"] < effect < overall[measure]["high"]
    for unit in ("participant", "photo"):
        found = {name for name, p in p_values(content, unit).items() if p < 0.01}
        assert found == {("accuracy", "osp"), ("trust", "osp")}

    rows = pd.DataFrame(results.rows())
    assert len(rows) == 24 * 12
    means = rows[rows.method == "legrad"].pivot_table("trust", "participant", "arm")
    by_arm = {each["arm"]: each["trust"] for each in content["results"][3:6]}
    for arm, values in [*means.items(), ("difference", means.osp - means.plain)]:
        expected = [values.mean(), *stats.ttest_1samp(values, 0).confidence_interval()]
        assert list(by_arm[arm].values()) == pytest.approx(expected)
    by_photo = rows.pivot_table("accuracy", "image", "arm")
    expected = stats.ttest_rel(by_photo.osp, by_photo.plain).pvalue
    assert p_values(content, "photo")["accuracy", "osp"] == pytest.approx(expected)


def test_one_method_and_no_effect(tmp_path):
    results = simulate(tmp_path, 0, methods=["cam"])
    found = p_values(results.to_dict())
    assert list(found) == [("accuracy", "osp"), ("confidence", "osp"), ("trust", "osp")]
    assert min(found.values()) > 0.05
    means = pd.DataFrame(results.rows()).pivot_table("accuracy", "participant", "arm")
    assert found["accuracy", "osp"] == pytest.approx(stats.ttest_rel(means.osp, means.plain).pvalue)
    assert "F(1, 23) = " in results.table()


def test_f_and_its_correction_are_the_textbooks():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(9, 4, 2)) * [[1], [1], [2], [4]] + rng.normal(size=(9, 1, 1)) + [0, 1]

    def squares(*axes):
        """Of the interaction of these axes: centred along each, and averaged over the rest."""
        part = y
        for axis in range(3):
            mean = part.mean(axis, keepdims=True)
            part = part - mean if axis in axes else mean
        return (np.broadcast_to(part, y.shape) ** 2).sum()

    helmert = np.linalg.qr(np.eye(4)[:, 1:] - 0.25)[0]
    contrasts = {"method": np.kron(helmert, [[1], [1]]), "osp": np.tile([[1], [-1]], (4, 1))}
    contrasts["interaction"] = np.kron(helmert, [[1], [-1]])
    found = two_way(y)
    for effect, axes, df in (("method", [1], 3), ("osp", [2], 1), ("interaction", [1, 2], 3)):
        ratio = squares(*axes) / (squares(0, *axes) / 8)
        values = np.linalg.eigvalsh(np.atleast_2d(np.cov((y.reshape(9, 8) @ contrasts[effect]).T)))
        epsilon = values.sum() ** 2 / (df * (values**2).sum())
        p = stats.f.sf(ratio, epsilon * df, epsilon * 8 * df)
        assert found[effect].pop("df") == [df, 8 * df]
        assert found[effect] == pytest.approx({"F": ratio, "epsilon": epsilon, "p": p})


def test_every_file_is_accounted_for(tmp_path):
    key = write_key(tmp_path)

    def changed(number, **changes):
        content = answered(key, number)
        content["answers"][-1] |= changes
        return content

    def wrong(number, **more):
        return answered(key, number, lambda shown: (False, 1, 1), **more)

    resaved = json.dumps(answered(key, 2), indent=4).replace("\n", "\r\n").encode("utf-16")
    expected = {
        "answers.json": ("used", answered(key, 1)),
        "answers (1).json": ("copy", answered(key, 1)),
        "mail/from Zoë.txt": ("used", resaved),
        "careless.json": ("failed_check", wrong(3, attentive=False)),
        "careless (1).json": ("copy", wrong(3, attentive=False)),
        "4a.json": ("conflict", wrong(4)),
        "4b.json": ("conflict", wrong(4, attentive=False)),
        "other.json": ("other_study", wrong(5) | {"study": "0123"}),
        "short.json": ("incomplete", wrong(1) | {"answers": wrong(1)["answers"][:5]}),
        "untrusted.json": ("incomplete", changed(6, trust=None)),
        "cut.json": ("unreadable", json.dumps(wrong(7)).encode()[:300]),
        "empty.json": ("unreadable", b""),
        "renumbered.json": ("unreadable", wrong(8) | {"participant": 9}),
        "nobody.json": ("unreadable", wrong(8) | {"participant": 0}),
        "six.json": ("unreadable", changed(10, confidence=6)),
        "true.json": ("unreadable", changed(11, choice=True)),
        "endless.json": ("unreadable", changed(12, seconds=float("nan"))),
        "later.json": ("unreadable", wrong(13) | {"format_version": 2}),
        "list.json": ("unreadable", []),
        "all.zip": ("unreadable", b"PK\x03\x04"),
    }
    folder = write_answers(tmp_path / "answers", {n: file for n, (_, file) in expected.items()})
    with pytest.warns(UnghostWarning, match="Left out 15 of 20 files"):
        results = analyse(folder, tmp_path)
    content = results.to_dict()
    statuses = {name: status for name, (status, _) in expected.items()}
    assert {each["file"]: each["status"] for each in content["files"]} == statuses
    assert all(f"- {n}: " in results.table() for n, status in statuses.items() if status != "used")
    assert {(row["participant"], row["accuracy"]) for row in results.rows()} == {(1, 1), (2, 1)}
    assert set(p_values(content).values()) == {None}  # both gave the same answers
    assert "Views of each map: 0 to 1." in results.table()


def test_the_command_writes_its_files_again_as_answers_arrive(tmp_path, run_cli):
    key = write_key(tmp_path)
    for number in (1, 2):
        write_answers(tmp_path / "answers", {f"{number}.json": answered(key, number)})
        done = run_cli("study", "analyse", "answers", "--key", "user-study-key.json")
        assert (done.status, f"Files: {number} used." in done.out) == (0, True)
    stem = tmp_path / "unghost-study-results/user-study-results"
    assert stem.with_suffix(".md").read_text() == done.out
    assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(stem.with_suffix(".json").read_text())["counts"]["used"] == 2
    rows = list(csv.DictReader(stem.with_suffix(".csv").read_text().splitlines()))
    pairs = {("'=cat", "'=cat"), ("dog", "dog"), ("bus", "")}
    assert (len(rows), {(row["prompt"], row["choice"]) for row in rows}) == (24, pairs)


def test_refusals(tmp_path, monkeypatch):
    key, folder = write_key(tmp_path), tmp_path / "answers"

    def refused(message, place=tmp_path):
        with pytest.raises(UnghostError, match=message):
            analyse(folder, place)

    refused("is not a folder")
    write_answers(folder, {"a.json": answered(key, 1) | {"study": "other"}})
    refused(r"No file .* \(1 other study\). a.json")
    refused("There is no .*user-study-key.json", folder)
    refused("is not the key of a study", folder / "a.json")
    write_answers(folder, {"a.json": answered(key, 1)})
    monkeypatch.setitem(sys.modules, "statsmodels.stats.anova", None)
    refused(r"\.\[study\]")
    key["maps"][0]["arm"] = "osp"
    write_answers(tmp_path, {"user-study-key.json": key})
    refused("has changed since it was built")
