import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import unghost
from support.tiny_models import photo
from support.verdicts import impose_verdicts


@pytest.fixture
def explain(run_cli, model_folder):
    photo().save("a photo é.png")
    return lambda *arguments: run_cli("explain", "--model", model_folder, *arguments)


def test_files_hold_what_the_library_gives(explain, tiny):
    Path("prompts.csv").write_text("\ufeffhot dog\r\n\r\nbus\r\n", encoding="utf-8")
    flags = ["-d", "dog", "-d", "sofa", "--max-atoms", 1, "--size", "24x40", "--method", "gradcam"]
    done = explain("a photo é.png", "-p", "cat", "--prompts-file", "prompts.csv", *flags, "--json")
    assert done.status == 0
    (summary,) = json.loads(done.out)
    assert json.loads(Path("unghost-out/a photo é.json").read_text("utf-8")) == summary
    assert summary["format_version"] == 2

    osp = unghost.OSP(["dog", "sofa"], max_atoms=1)
    expected = tiny("transformers-siglip").explainer.explain(
        photo(), ["cat", "hot dog", "bus"], osp=osp, size=(24, 40), method="gradcam"
    )
    arrays = np.load(summary["files"]["arrays"], allow_pickle=False)
    np.testing.assert_allclose(arrays["maps"], expected.maps, atol=1e-3)
    assert arrays["prompts"].tolist() == expected.prompts
    assert [p["removed"][0]["word"] for p in summary["prompts"]] == [
        r[0][0] for r in expected.removed
    ]
    assert Image.open(summary["files"]["figure"]).width > 1000


def test_the_table_gives_verdicts_and_only_the_users_own_distractors(explain, monkeypatch):
    impose_verdicts(monkeypatch)
    assert explain("a photo é.png", "-p", "cat", "-p", "sheep").out.splitlines()[1:4] == [
        "prompt  presence  verdict",
        "cat     0.50      seen",
        "sheep   0.25      not seen; the model prefers dog",
    ]
    assert explain("a photo é.png", "-p", "bus", "-d", "sofa").out.splitlines()[1:3] == [
        "prompt  presence  verdict   removed",
        "bus     0.12      not seen  sofa",
    ]


def test_flags_override_a_preset_file(explain, tiny):
    settings = {"tiles": 1, "scale": "minmax", "osp": {"dictionary": ["dog", "sofa"]}}
    preset = {"format": "unghost-preset", "format_version": 1, "settings": settings}
    Path("mine.json").write_text(json.dumps(preset), encoding="utf-16")
    done = explain("a photo é.png", "-p", "cat", "--preset", "mine.json", "--tiles", 3, "--json")
    (summary,) = json.loads(done.out)
    assert (summary["settings"]["method"], summary["settings"]["tiles"]) == ("densecam", 3)
    expected = tiny("transformers-siglip").explainer.explain(
        photo(), "cat", osp=unghost.OSP(["dog", "sofa"]), scale="minmax", tiles=3
    )
    np.testing.assert_allclose(
        np.load(summary["files"]["arrays"])["maps"], expected.maps, atol=1e-3
    )


def test_nothing_is_overwritten_or_written_outside(explain, tmp_path):
    Path("other").mkdir()
    photo(1).save("other/a photo é.png")
    prompts = ["-p", "../../x", "-p", "=1+1", "-p", "$\\bad{$", "-p", "猫\x1b[2J"]
    done = explain("a photo é.png", "other/a photo é.png", *prompts, "--out", "out")
    assert done.status == 0
    assert "\x1b" not in done.out
    written = {p.name for p in (tmp_path / "out").iterdir()}
    assert written == {
        f"a photo é{n}.{kind}" for n in ("", "-2") for kind in ("png", "npz", "json")
    }
    before = Path("a photo é.png").read_bytes()
    assert explain("a photo é.png", "-p", "cat", "--out", ".").status == 0
    assert Path("a photo é.png").read_bytes() == before


def test_a_bad_image_does_not_cost_the_others(explain):
    Path("broken.jpg").write_text("not an image")
    done = explain("broken.jpg", "a photo é.png", "-p", "cat")
    assert done.status == 2
    assert "error: " in done.err
    assert "broken.jpg" in done.err
    assert Path("unghost-out/a photo é.png").exists()


@pytest.mark.parametrize(
    "flags",
    [["--no-osp"], ["--scale", "raw", "--method", "cam"], ["--preset", "paper", "--size", 32]],
)
def test_other_figures(explain, flags):
    many = [part for i in range(14) for part in ("-p", f"thing {i}")]
    done = explain("a photo é.png", *many, *flags, "--json")
    assert len(json.loads(done.out)[0]["prompts"]) == 14
    assert Path("unghost-out/a photo é.png").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "no prompts"),
        (["-p", ""], "Prompt 1"),
        (["-p", "cat", "--method", "lime"], "Unknown method"),
        (["-p", "cat", "--preset", "paper", "--method", "densecam"], "not in the paper"),
        (["-p", "cat", "--preset", "missing.json"], "missing.json"),
        (["-p", "cat", "--tiles", 7], "limit is 6"),
        (["-p", "cat", "--size", "big"], "--size"),
        (["-p", "cat", "--max-cosine", "high"], "--max-cosine"),
        (["-p", "cat", "--max-atoms", "few"], "--max-atoms"),
        (["-p", "cat", "--no-osp", "-d", "dog"], "--no-osp"),
        (["-p", "cat", "--dictionary", "missing.txt"], "missing.txt"),
        (["-p", "cat", "--out", "a photo é.png"], "Cannot make the folder"),
        (["-p", "cat", "--colour"], "--colour"),
    ],
)
def test_a_mistake_takes_one_line_and_status_2(explain, flags, message):
    done = explain("a photo é.png", *flags)
    assert (done.status, done.out) == (2, "")
    (line,) = done.err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_help_does_not_import_torch():
    script = (
        "import sys; from unghost.cli import main; "
        "status = main(['--help']) + main(['explain', '--help']) + main(['chat', '--help']); "
        "sys.exit(status or 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "--prompt" in done.stdout


@pytest.mark.parametrize("source", ["shelf", "shelf/*.png", "list.csv", "shard.tar"])
def test_every_source_of_images(run_cli, model_folder, tiny, tmp_path, source):
    (tmp_path / "shelf").mkdir()
    with tarfile.open("shard.tar", "w") as tar:
        for seed, name in enumerate(("a.png", "b.png")):
            photo(seed).save(tmp_path / "shelf" / name)
            tar.add(tmp_path / "shelf" / name, name)
    Path("list.csv").write_text("image,prompts\nshelf/a.png,\nshelf/b.png,bus; cat")
    done = run_cli("explain", source, "-p", "cat", "--model", model_folder, "--json")
    first, second = json.loads(done.out)
    assert [Path(each["files"]["figure"]).name for each in (first, second)] == ["a.png", "b.png"]
    own = ["bus"] if source == "list.csv" else []
    assert [each["prompt"] for each in second["prompts"]] == ["cat", *own]
    expected = tiny("transformers-siglip").explainer.explain(photo(1), "cat").similarity
    assert second["prompts"][0]["similarity"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("missing", ["missing[1].png", "nope.txt"])
def test_a_missing_file_gives_status_2_whatever_its_name(run_cli, model_folder, missing):
    photo().save("a.png")
    done = run_cli("explain", "a.png", missing, "-p", "cat", "--model", model_folder)
    assert (done.status, Path("unghost-out/a.json").exists()) == (2, True)
    assert missing in done.err
    assert "is not an image" not in done.err
