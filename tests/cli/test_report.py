import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pandas as pd
import pytest

import unghost
from support.tiny_datasets import write_coco


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    coco = write_coco(folder / "coco", images=3) / "instances.json"
    explainer = tiny("transformers-siglip").explainer
    unghost.run(explainer, coco, ["cat", "dog"], out=folder / "run", shard_size=2)
    return folder / "run"


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_the_report_goes_into_the_folder_and_replaces_only_itself(run_cli, folder):
    first = run_cli("report", folder)
    assert (first.status, first.out) == (0, f"{folder / '_report.html'}\n")
    html = (folder / "_report.html").read_text("utf-8")
    assert '"images":3,"prompts":2,"rows":6' in html
    assert "could not be read" not in html
    assert len(pd.read_parquet(folder)) == unghost.load_run(folder).table.num_rows == 6
    assert run_cli("report", folder, "--top", 1).status == 0
    Path("mine.html").write_text("<!doctype html>")
    Path("edited.html").write_text(edited := html.replace("Run report", "My report"), "utf-8")
    reasons = {"mine.html": "did not write", "edited.html": "did not write", folder: "is a folder"}
    for taken, reason in reasons.items():
        refused = run_cli("report", folder, "--out", taken)
        assert (refused.status, reason in refused.err) == (2, True)
    assert Path("edited.html").read_text("utf-8") == edited
    assert Path("mine.html").read_text() == "<!doctype html>"


def test_a_url_gives_the_same_page_in_the_working_folder(run_cli, folder):
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), "/report-test/run", recursive=True)
    try:
        assert run_cli("report", "memory://report-test/run").out == "unghost-report.html\n"
    finally:
        memory.rm("/report-test", recursive=True)
    run_cli("report", folder, "--out", "new/local.html")
    assert Path("unghost-report.html").read_bytes() == Path("new/local.html").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "holds no run and no evaluation"),
        (["run", "--top", "0"], "--top must be"),
        (["run", "--images", "nowhere"], "check --images"),
        (["run", "--out", "memory://a.html"], "--out is a URL"),
    ],
)
def test_mistakes_give_one_line(run_cli, folder, arguments, message):
    result = run_cli("report", *arguments)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err


def test_torch_is_not_imported(folder):
    code = (
        "import sys; from unghost.cli import main; "
        "sys.exit(main(['report', sys.argv[1]]) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, folder], check=True)
