import csv
import json
from pathlib import Path

import fsspec
import pytest
from PIL import Image

import unghost
from support.tiny_datasets import write_coco
from unghost import Explainer, evaluation
from unghost.cli.options import ModelFlags

SEARCH = ("--atom-counts", "1,4", "--cosine-limits", "0.9,0.97")


@pytest.fixture
def run(run_cli, model_folder):
    write_coco("données", images=4)
    return lambda command, *flags: run_cli(command, "données", "--model", model_folder, *flags)


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def test_files_hold_what_the_library_gives(run, model_folder):
    flags = ["--method", "cam", "--method", "legrad", "--control", "random-atoms", "--seed", 2]
    flags += ["--scale", "minmax", "--negatives", 2, "--limit", 3, "--cut", "paper", "-d", "road"]
    done = run("evaluate", *flags, "--coverage", "0.1,0.9", "--faithfulness-steps", 2, "--json")
    assert done.status == 0
    expected = evaluation.evaluate(
        Explainer.from_pretrained(model_folder),  # and so with the same cached embeddings
        "données",
        methods=["cam", "legrad"],
        controls="random-atoms",
        seed=2,
        scale="minmax",
        negatives=2,
        limit=3,
        cut="paper",
        osp=unghost.OSP(["road"]),
        coverage=(0.1, 0.9),
        faithfulness_steps=2,
    )
    folder, content = Path("unghost-evaluation"), json.loads(done.out)
    assert read_json(folder / "evaluation.json") == content
    assert content["results"] == expected.to_dict()["results"]
    rows = [{k: "" if v is None else str(v) for k, v in row.items()} for row in expected.rows()]
    assert read_csv(folder / "rows.csv") == rows
    for kind in ("metrics", "thresholds"):
        for protocol in ("absent", "other-object", "nearest"):
            assert Image.open(folder / f"{kind}-{protocol}.png").width > 800

    plain, osp = content["results"][:2]
    table = (folder / "table.md").read_text("utf-8").splitlines()
    cells = next(line for line in table if line.startswith("| mIoU")).split("|")[2:5]
    change = "{value:+.1f} [{low:+.1f}, {high:+.1f}]".format(**osp["change"]["miou"])
    figures = [f"{arm['metrics']['miou']['value']:.1f}" for arm in (plain, osp)]
    assert [cell.strip() for cell in cells] == [*figures, change]


def test_names_stay_text(run):
    document, names = read_json("données/instances.json"), ["=cmd", "<script>", "$\\bad{$", "猫"]
    for category, name in zip(document["categories"], names, strict=False):
        category["name"] = name
    document["images"].append({"id": 99, "file_name": "<img src=x>|$x$\x1b[2J.png"})
    Path("données/instances.json").write_text(json.dumps(document))
    done = run("evaluate", "--protocol", "absent", "--scale", "minmax", "--out", "out")
    assert done.status == 0
    assert {row["positive"] for row in read_csv("out/rows.csv")} == {"'=cmd", *names[1:], "sofa"}
    table = Path("out/table.md").read_text("utf-8")
    assert done.out == table
    assert "- \\<img src=x\\>\\|\\$x\\$" in table
    assert "\x1b" not in table + done.err


def test_a_tuned_preset_serves_every_command(run, run_cli, model_folder, monkeypatch):
    done = run("tune", *SEARCH, "--objective", "miou", "--json", "--out", "new/preset.json")
    assert done.status == 0
    best, preset = json.loads(done.out)["trials"][0], read_json("new/preset.json")
    flags = ["--model", model_folder, "--preset", "new/preset.json", "--json"]

    done = run_cli("evaluate", "données", *flags, "--protocol", "absent", "--cut", "settings")
    assert json.loads(done.out)["images"]["tuned_on"] == 2
    assert "warning" not in done.err
    rows = read_csv("unghost-evaluation/rows.csv")
    assert {row["image"] for row in rows}.isdisjoint(preset["tuned_images"].values())
    assert {float(row["threshold"]) for row in rows} == {best["threshold"]}

    done = run_cli("explain", "données/images/0000.png", "-p", "cat", *flags)
    assert json.loads(done.out)[0]["settings"]["osp"]["max_cosine"] == best["max_cosine"]
    monkeypatch.setattr("unghost.evaluation.sources.SEEN", 0)
    done = run_cli("leakage", "--image", "données/images/0000.png", "-p", "cat", *flags)
    assert len(json.loads(done.out)["sources"]) == best["max_atoms"]


def test_tune_prints_its_trials_as_they_were_given(run):
    done = run("tune", "--atom-counts", "2", "--cosine-limits", "0.9995")
    header, trial, account = done.out.splitlines()
    assert header.split() == ["max_atoms", "max_cosine", "threshold", "gain_over_plain"]
    assert trial.split()[:2] == ["2", "0.9995"]
    assert account == "Images: 4 in dataset, 2 used."
    assert read_json("unghost-preset.json")["settings"]["osp"]["max_cosine"] == 0.9995


def test_ablation_writes_an_evaluation_and_no_preset(run):
    assert run("tune", "--ablation", "--atom-counts", "1,3", "--limit", 2).status == 0
    results = read_json("unghost-ablation/evaluation.json")["results"]
    assert [result["arm"] for result in results] == ["plain", "1 atoms", "3 atoms"]
    assert not Path("unghost-preset.json").exists()


@pytest.mark.parametrize(
    ("command", "earlier"),
    [
        (["evaluate"], "unghost-evaluation/evaluation.json"),
        (["evaluate", "--out", "."], "table.md"),
        (["evaluate", "--out", "."], "rows.csv"),
        (["evaluate", "--out", "."], "maps.parquet"),
        (["evaluate", "--out", "."], "metrics-absent.png"),
        (["tune"], "unghost-preset.json"),
        (["tune", "--ablation"], "unghost-ablation/evaluation.json"),
    ],
)
def test_nothing_is_overwritten(run, command, earlier):
    Path(earlier).parent.mkdir(exist_ok=True)
    Path(earlier).write_text("mine")
    done = run(*command)
    assert (done.status, Path(earlier).read_text()) == (2, "mine")
    assert "already exists" in done.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["evaluate", "--protocol", "present"], "Unknown protocol"),
        (["evaluate", "--method", "lime"], "Unknown method"),
        (["evaluate", "--cut", "best"], "Unknown cut"),
        (["evaluate", "--coverage", "a lot"], "--coverage"),
        (["evaluate", "--coverage", "0.5"], "a least and a greatest"),
        (["evaluate", "--control", "random"], "Unknown control"),
        (["evaluate", "--within", ""], "must name one whole"),
        (["evaluate", "--limit", 0], "limit"),
        (["evaluate", "--faithfulness-steps", 1], "2 or more"),
        (["evaluate", "--scale", "raw"], "minmax or calibrated"),
        (["evaluate", "--method", "legrad", "--method", "cam", "--layers", 2], "last layer only"),
        (["evaluate", "--workers", 2], "workers"),
        (["evaluate", "--out", "nowhere://results"], "Cannot open"),
        (["evaluate", "--preset", "nowhere.json"], "no preset"),
        (["evaluate", "--format", "yolo"], "yolo"),
        (["evaluate", "--out", "données/instances.json"], "Cannot make the folder"),
        (["tune", "--atom-counts", "1.5"], "--atom-counts"),
        (["tune", "--atom-counts", "2,-1"], "max_atoms"),
        (["tune", "--cosine-limits", "1.5"], "max_cosine"),
        (["tune", "--protocol", "present"], "Unknown protocol"),
        (["tune", "--scale", "raw"], "minmax or calibrated"),
        (["tune", "--out", "memory://preset.json"], "not a URL"),
        (["tune", "--ablation", "--atom-counts", "-1"], "max_atoms"),
        (["tune", "--objective", "speed"], "Unknown objective"),
        (["tune", "--max-atoms", 2, *SEARCH], "both fixed and searched"),
        (["tune", "--ablation", "--objective", "miou"], "searches nothing"),
    ],
)
def test_a_mistake_is_one_line_before_the_model_loads(run, command, message, monkeypatch):
    monkeypatch.setattr(ModelFlags, "load", lambda self: pytest.fail("the model was loaded"))
    done = run(*command)
    assert (done.status, done.out) == (2, "")
    (line,) = done.err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_a_dataset_without_a_pair_is_one_line(run):
    done = run("evaluate", "--coverage", "0.9,0.95")
    assert (done.status, done.out) == (2, "")
    *progress, line = done.err.splitlines()
    assert all(each.startswith(("Loading", "Encoding", "Images")) for each in progress if each)
    assert line.startswith("error: ")
    assert "4 without a pair" in line


@pytest.mark.parametrize("command", [["evaluate"], ["tune", "--ablation", "--atom-counts", 2]])
def test_a_url_gets_the_files_that_a_folder_gets(run, command, tmp_path):
    flags, url = ["--protocol", "absent", "--scale", "minmax"], f"memory://{tmp_path.name}/out"
    assert [run(*command, *flags, "--out", out).status for out in (url, "out")] == [0, 0]
    assert dict(fsspec.get_mapper(url)) == {f.name: f.read_bytes() for f in Path("out").iterdir()}
    assert sorted(path.name for path in Path().iterdir()) == ["données", "out"]
    assert "already exists" in run(*command, *flags, "--out", url).err


def test_a_runs_folder_is_refused(run, tmp_path):
    (tmp_path / "audit").mkdir()
    (tmp_path / "audit" / "_manifest.json").write_text("{}")
    done = run("evaluate", "--out", "audit")
    assert (done.status, "holds a run" in done.err) == (2, True)
    assert [path.name for path in (tmp_path / "audit").iterdir()] == ["_manifest.json"]
