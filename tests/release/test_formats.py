"""What the release stored opens, whole, and today's commands write the same, or more."""

import base64
import csv
import io
import json
import re
import shlex
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors.numpy import load_file

import unghost
from release.formats import COMMANDS, RESUMED, STORED, WRITTEN_IN, add_inputs, files
from unghost.attribution.presets import open_preset

FILES = json.loads((STORED / "files.json").read_text())
RUNS = (*RESUMED, "run-daam")
EVALUATIONS = ("evaluation", "ablation", "held-out")
# These depend on the machine or the version, or are sentences for people.
FREE = {"backend", "checksum", "fingerprint", "unghost", "reason"}
# Metrics are percentages over few pixels, and each CPU's rounding orders tied pixels in its own
# way. That was seen to move an AUROC by 0.14, and a row's faithfulness by 1.6.
METRIC_TOLERANCE, FAITHFULNESS_TOLERANCE = 0.5, 4
FAITHFULNESS = {"insertion", "deletion", "insertion_minus_deletion"}
NOT_METRICS = {"arms", "settings", "coverage", "max_cosine", "threshold", "thresholds"}
NOT_METRICS |= {"presence", "negative_presence", "peak", "area"}
TOLERANCE = 2e-3
# Presence and DenseCAM have new values. These keys follow from them, and keep only their form.
OF_PRESENCE = {"presence", "negative_presence"}
OF_MAPS = {"grids", "plain_grids", "maps", "masks", "peak", "mean", "area", "peak_x", "peak_y"}
OF_MAPS |= {f"_maps/part-00000{shard}.npy" for shard in range(3)}
OF_DENSECAM = OF_PRESENCE | OF_MAPS | {"layers"}
OF_METRICS = FAITHFULNESS | {"value", "low", "high", "auroc", "pointing", "hallucination"}
OF_METRICS |= {"miou_by_threshold"}
OF_METRICS |= {f"{of}{name}" for of in ("", "negative_") for name in ("miou", "accuracy", "map")}
OF_A_CONCEPT = ("concept", "words", "top1", "clip_score", "bert_score")
NEW_VALUES = {
    "concept-explanation": {"score"},
    **dict.fromkeys(("run-raw", "ablation", "held-out"), OF_PRESENCE),
    **dict.fromkeys(("explanation", "with-dictionary", "run", "run-list"), OF_DENSECAM),
    "evaluation": OF_DENSECAM | OF_METRICS | {"grid", "threshold", "thresholds"},
    "preset": {"max_atoms", "max_cosine", "threshold", "gain_over_plain"},
    "with-preset": {"presence", "peak", "masks"},
    "study": {"layers", "ghost", "pearson", "pearson_p", "spearman", "spearman_p"},
    "sources": {"total"},
}

pytestmark = pytest.mark.filterwarnings("ignore::unghost.UnghostWarning")


def tolerance_for(key, value, tolerance):
    if key in NOT_METRICS:
        return min(tolerance, TOLERANCE)
    if key in FAITHFULNESS and tolerance == METRIC_TOLERANCE:
        return FAITHFULNESS_TOLERANCE
    if key == "value":  # a mean is steadier than its rows and its interval
        return min(tolerance, METRIC_TOLERANCE)
    if key == "map_scale" and isinstance(value, float):  # a raw map's largest value
        return tolerance * value
    return tolerance


def form(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, bool(np.isfinite(value).all())
    return list(map(form, value)) if isinstance(value, list) else type(value)


def differences(found, expected, tolerance=TOLERANCE, at="", new=()):
    """Where `found` lacks or departs from `expected`. It may have more keys, and `new` values."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, value in expected.items():
            if key not in found:
                yield f"{at}/{key} is missing"
            elif key in new and not isinstance(value, dict | str):
                if form(found[key]) != form(value):
                    yield f"{at}/{key} is {form(found[key])}, not {form(value)}"
            elif key not in FREE:
                within = tolerance_for(key, value, tolerance)
                yield from differences(found[key], value, within, f"{at}/{key}", new)
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, tolerance, f"{at}/{index}", new)
    elif isinstance(expected, np.ndarray):
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            yield f"{at} is {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}"
        elif not same_values(found, expected):
            yield f"{at} has other values"
    elif isinstance(expected, float) and type(found) in (int, float):
        if not abs(found - expected) <= tolerance:
            yield f"{at} is {found}, not {expected}"
    elif found != expected:
        yield f"{at} is {found!r:.200}, not {expected!r:.200}"


def same_values(found, expected):
    if expected.dtype == bool:  # a mask, of which rounding may flip a pixel
        return np.count_nonzero(found != expected) <= 1
    if expected.dtype.kind == "f":
        return np.allclose(
            found, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max(initial=0)
        )
    return np.array_equal(found, expected)


def assert_same(found, expected, tolerance=TOLERANCE, new=()):
    wrong = list(differences(found, expected, tolerance, new=new))
    assert not wrong, "\n".join(wrong[:20])


def number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def read_parquet(path):
    table = pq.read_table(path)
    rows, footer = table.to_pylist(), table.schema.metadata or {}
    for row in rows:
        if "grid" in row:
            row["grid"] = np.frombuffer(row["grid"], "<f2")
    content = {"types": {field.name: str(field.type) for field in table.schema}, "rows": rows}
    if ledger := footer.get(b"unghost.ledger"):
        ledger = json.loads(ledger)
        content |= {"images": ledger["images"], "skipped": [id for id, _ in ledger["skipped"]]}
    return content


def read_tensors(path):
    """JPEG's bytes depend on the encoder, so thumbnails are read as their sizes."""
    tensors = load_file(path)
    jpegs = np.split(tensors.pop("thumbnails"), tensors.pop("thumbnail_starts"))
    sizes = [Image.open(io.BytesIO(jpeg.tobytes())).size for jpeg in jpegs if jpeg.size]
    return tensors | {"thumbnails": sizes}


def read(path):
    """A file's content as docs/formats.md defines it, read without unghost."""
    match path.suffix:
        case ".json":
            return json.loads(path.read_text("utf-8"))
        case ".csv":
            rows = csv.DictReader(io.StringIO(path.read_text("utf-8")))
            return [{key: number_or_text(cell) for key, cell in row.items()} for row in rows]
        case ".npy":
            return np.load(path)
        case ".npz":
            with np.load(path) as arrays:
                return dict(arrays)
        case ".parquet":
            return read_parquet(path)
        case ".safetensors":
            return read_tensors(path)
    return "for people"


def contents(folder):
    return {name: read(folder / name) for name in files(folder) if not name.startswith(".")}


def stored_rows(name):
    """A run's rows, each with its map."""
    for part in sorted((STORED / name).glob("*.parquet")):
        maps = np.load(part.parent / "_maps" / f"{part.stem}.npy").astype(np.float32)
        for row in pq.read_table(part).to_pylist():
            yield row, None if row["map"] is None else maps[row["map"]] * row["map_scale"]


def move_here(path):
    """Makes a file name this folder where it named the one that the release wrote in."""
    path.write_text(path.read_text("utf-8").replace(WRITTEN_IN, str(Path.cwd())), "utf-8")


@pytest.fixture(scope="module")
def _stock(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("release") / "stored")
    add_inputs(folder)
    return folder


@pytest.fixture
def unghost_says(_stock, run_cli, tmp_path, monkeypatch):
    """Runs a command among copies of the stored files and the inputs, and gives its stdout."""
    shutil.copytree(_stock, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("WNSEARCHDIR", str(_stock / "nouns"))

    def run(line):
        done = run_cli(*shlex.split(line))
        assert done.status == 0, done.err
        return done.out

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_writes_what_the_release_wrote(name, unghost_says):
    """Its presets and dictionaries are the release's, so this also shows that they open."""
    released = Path("released")
    if FILES[name]:
        Path(name).rename(released)
    for path in released.glob("*.json"):
        move_here(path)

    if name in RUNS:
        manifest = released / "_manifest.json"
        manifest.write_text(json.dumps(read(manifest) | {"format_version": 2}))

    # The release's concept vectors are those that today's contrast starts from.
    printed = unghost_says(COMMANDS[name] + " --no-contrast" * (name == "concepts"))

    if explained := COMMANDS[name].startswith("explain"):
        summary = released / "0001.json"
        summary.write_text(json.dumps(read(summary) | {"format_version": 2}))
    if name in EVALUATIONS:
        summary = released / "evaluation.json"
        summary.write_text(json.dumps(read(summary) | {"format_version": 2}))
    if name == "sources":  # the second version splits the same map over other words
        keys = read(released / "sources.json").keys()
        assert read(Path(name, "sources.json")).keys() >= keys
        (released / "sources.json").unlink()
        np.savez(released / "sources.npz", total=read(released / "sources.npz")["total"])
    if name == "with-preset":  # calibrated LeGrad: the same min-max maps, times today's presence
        arrays = read(released / "0001.npz")
        change = (read(Path(name, "0001.npz"))["presence"] / arrays["presence"])[:, None, None]
        scaled = {key: arrays[key] * change for key in ("grids", "maps")}
        np.savez(released / "0001.npz", **arrays | scaled)
    new = NEW_VALUES.get(name, ())
    tolerance = METRIC_TOLERANCE if name in (*EVALUATIONS, "preset") else TOLERANCE
    documented = {file for file in FILES[name] if not file.endswith((".lock", ".sqlite"))}
    assert documented <= set(files(Path(name)))
    expected = contents(released)
    if name == "run-list":  # "bus" is none of its labels, which the release took for absent
        for part in ("part-000000.parquet", "part-000001.parquet"):
            for row in expected[part]["rows"]:
                row["labelled"] = None if row["prompt"] == "bus" else row["labelled"]
    if name == "concept-evaluation":  # an image's concept is new, and the other modes' are not
        found = contents(Path(name))
        for i, row in enumerate(found["rows.csv"]):
            if row["mode"] == "image":
                expected["rows.csv"][i] |= {key: row[key] for key in OF_A_CONCEPT}
        (now,), (then,) = (each["evaluation.json"]["results"] for each in (found, expected))
        for score in ("top1", "clip_score", "bert_score"):
            then[score]["image"] = {key: now[score]["image"][key] for key in then[score]["image"]}
    assert_same(contents(Path(name)), expected, tolerance, new)
    if "--json" in COMMANDS[name]:
        expected = read(STORED / f"printed/{name}.json")
        if explained:
            expected = [each | {"format_version": 2} for each in expected]
        if name == "concept-explanation":  # the same answer and keys, with new rankings
            for part in (expected, *expected["phrases"], *expected["tokens"]):
                part["ranking"] = [{"score": entry["score"]} for entry in part["ranking"]]
            assert json.loads(printed)["ranking"][0].keys() == {"name", "score", "words", "crops"}
        assert_same(json.loads(printed), expected, tolerance, new)


def test_a_tuned_preset_opens_with_its_values_and_a_warning():
    with pytest.warns(unghost.UnghostWarning, match="another version's maps: tune again"):
        preset = open_preset(STORED / "preset/mine.json")
    stored = read(STORED / "preset/mine.json")
    assert list(preset.settings.osp.dictionary) == stored["settings"]["osp"].pop("dictionary")
    assert_same(preset.settings.describe(), stored["settings"], 0)
    assert (preset.tuned_model, preset.tuned_images) == ("clip", stored["tuned_images"])


def test_the_doctor_reports_the_same_keys(run_cli):
    report, released = (
        json.loads(run_cli("doctor", "--json").out),
        read(STORED / "printed/doctor.json"),
    )
    assert report["format_version"] == released["format_version"]
    assert report.keys() >= released.keys()
    (finding,) = released["findings"]
    assert finding["name"] in [each["name"] for each in report["findings"]]
    assert all(each.keys() >= finding.keys() for each in report["findings"])


@pytest.mark.parametrize("name", [*RUNS, *(f"killed-{name}" for name in RESUMED)])
def test_a_run_opens(name, unghost_says):
    move_here(Path(name, "_manifest.json"))
    run, stored = unghost.load_run(name), list(stored_rows(name))

    assert_same(run.manifest, read(Path(name, "_manifest.json")), 0)
    assert_same(run.table.to_pylist(), [row for row, _ in stored], 0)
    seen = [None if row["presence"] is None else row["presence"] >= 0.5 for row, _ in stored]
    assert (run.table["seen"].to_pylist(), run.table["rival"].null_count) == (seen, len(stored))
    assert run.dataset.count_rows() == run.summary["rows"] == len(stored) > 0
    for row, grid in stored:
        if grid is None:
            with pytest.raises(unghost.UnghostError):
                run.map(row["image"], row["prompt"])
        else:
            np.testing.assert_allclose(run.map(row["image"], row["prompt"]), grid, rtol=1e-6)
        with Image.open(STORED / "coco/images" / Path(row["image"]).name) as photo:
            assert np.array_equal(run.image(row["image"]), photo)
    if name in RUNS:
        summary = read(STORED / f"printed/{name}.json")
        skipped = [(each["item"], each["reason"]) for each in summary.pop("skipped_images")]
        assert [(each.item, each.reason) for each in run.skipped] == skipped
        assert_same(run.summary | {"out": name}, summary)


@pytest.mark.parametrize("killed", ["", "killed-"])
@pytest.mark.parametrize("name", RESUMED)
def test_a_run_with_presence_is_not_resumed_and_not_touched(name, killed, unghost_says, run_cli):
    folder = Path(killed + name)
    (folder / ".lock").unlink()
    shutil.rmtree("clip")  # the refusal does not wait for the model

    done = run_cli(*shlex.split(COMMANDS[name].replace("--out ", f"--out {killed}")))

    (line,) = done.err.splitlines()
    assert (done.status, done.out) == (2, "")
    assert re.search("another version of unghost .* not resumed: choose another --out", line)
    assert files(folder) == [file for file in files(STORED / folder) if file != ".lock"]
    for file in files(folder):
        assert (folder / file).read_bytes() == (STORED / folder / file).read_bytes()


def test_a_daam_run_resumes_in_its_own_format(unghost_says):
    first, command = Path("run-daam/part-000000.parquet"), COMMANDS["run-daam"]
    assert_same(json.loads(unghost_says(command)), read(STORED / "printed/run-daam.json"))
    shutil.copy("coco/images/0004.png", "photos")
    assert json.loads(unghost_says(command))["rows"] == 8
    assert first.read_bytes() == (STORED / first).read_bytes()
    assert pq.read_schema("run-daam/part-000001.parquet") == pq.read_schema(first)
    assert unghost.load_run("run-daam").manifest["format_version"] == 1


def test_a_daam_run_follows_its_input_and_is_mended(unghost_says):
    move_here(Path("run-daam/_manifest.json"))
    command, rows = COMMANDS["run-daam"], list(stored_rows("run-daam"))
    Path("photos", rows[0][0]["image"]).rename("photos/renamed.png")
    unghost_says(command)
    run = unghost.load_run("run-daam")
    assert run.table["image"][:2].to_pylist() == ["renamed.png"] * 2
    for (row, grid), name in zip(rows, run.table["image"].to_pylist(), strict=True):
        assert np.array_equal(run.map(name, row["prompt"]), grid)

    shutil.rmtree("run-daam")
    move_here(shutil.copytree(STORED / "run-daam", Path("run-daam")) / "_manifest.json")
    np.save(maps := "run-daam/_maps/part-000000.npy", np.load(maps) * 0)
    unghost_says(command)
    found = unghost.load_run("run-daam").map("renamed.png", "cat")
    np.testing.assert_allclose(found, rows[0][1], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "images", "rows"), [("run", 6, 30), ("run-daam", 3, 6), ("evaluation", 6, 21)]
)
def test_a_report_shows_every_photo_and_map(name, images, rows, unghost_says):
    move_here(Path(name, "evaluation.json" if name in EVALUATIONS else "_manifest.json"))
    unghost_says(f"report {name} --out page.html")

    page = Path("page.html").read_text("utf-8")
    content = json.loads(re.search(r'type="application/json">(.*?)</script>', page, re.S)[1])
    assert_same(content["totals"], {"images": images, "rows": rows})
    assert [photo[1:3] for photo in content["photos"]] == [[48, 36]] * images
    arms = 2 if name in EVALUATIONS else 1
    assert [sum(map(bool, example[-1])) for example in content["examples"]] == [arms] * rows
    assert content["skipped"]["count"] == 1
    if name in EVALUATIONS:
        plain = read(STORED / name / "evaluation.json")["results"][0]["metrics"]["auroc"]
        assert content["evaluation"]["tables"][0]["metrics"][0]["values"][0] == plain
        for plot in ("metrics-absent.png", "thresholds-absent.png"):
            assert base64.b64encode(Path(name, plot).read_bytes()).decode() in str(content)


def test_a_report_does_not_take_a_prompt_that_is_no_class_for_absent(unghost_says):
    unghost_says("report run-list --out page.html")
    page = Path("page.html").read_text("utf-8")
    content = json.loads(re.search(r'type="application/json">(.*?)</script>', page, re.S)[1])
    assert unghost.load_run("run-list").table["labelled"].to_pylist().count(False) == 3  # the bus
    assert_same(content["totals"], {"present": 3, "absent": 0, "unknown": 3, "hallucinations": 0})


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [
        ("classes", "ivy", ["mud", "lamp", "bus", "pig"]),
        ("wordnet", "mud", ["soil", "sand", "pig"]),  # and not its synonym, slime
        ("companions", "mud", read(STORED / "companions/words.json")["entries"]["mud"]),
        ("llm", "mud", [*chain(*read(STORED / "llm/words.json")["entries"]["mud"].values())]),
    ],
)
def test_a_dictionary_opens(name, target, words, tmp_path):
    stored = read(STORED / name / "words.json")
    dictionary = unghost.dictionary.load(STORED / name / "words.json")
    assert list(dictionary[target]) == words
    assert dictionary.provenance.items() >= stored["provenance"].items()
    dictionary.save(tmp_path / "again.json")
    assert_same(read(tmp_path / "again.json"), stored)


def test_a_concept_dictionary_opens(tmp_path):
    stored = contents(STORED / "concepts")
    concepts = stored["concepts.json"]["concepts"]
    found = unghost.concepts.load(STORED / "concepts")
    assert list(found.names) == [concept["name"] for concept in concepts]
    assert list(map(list, found.words)) == [concept["words"] for concept in concepts]
    assert np.array_equal(found.vectors, stored["concepts.safetensors"]["vectors"])
    header = dict.fromkeys(("format", "format_version", "checksum"))
    assert_same(header | found.to_dict(), stored["concepts.json"] | header, 0)
    found.save(tmp_path / "again")
    assert_same(contents(tmp_path / "again"), stored, 0)


def test_the_comparison_allows_only_added_keys_and_rounding():
    expected = {"rows": [{"a": 0.5, "b": None}], "grid": np.array([0.0, 1e-6])}
    assert_same({"rows": [{"a": 0.501, "b": None, "c": 1}], "grid": expected["grid"]}, expected)
    for rows in ([{"a": 0.503, "b": None}], [{"a": np.nan, "b": None}], [{"a": 0.5}], [], None):
        assert list(differences(expected | {"rows": rows}, expected))
    for grid in (np.zeros(2), np.array([0, 1e-6], np.float32), np.array([np.nan, 1e-6])):
        assert list(differences(expected | {"grid": grid}, expected))


def test_a_new_value_must_keep_its_form():
    expected = {"a": 0.5, "grid": np.zeros(2), "b": 0.5}
    assert_same({"a": 0.9, "grid": np.ones(2), "b": 0.5}, expected, new={"a", "grid"})
    for change in ({"a": None}, {"grid": np.ones(3)}, {"grid": np.full(2, np.nan)}, {"b": 0.9}):
        assert list(differences(expected | change, expected, new={"a", "grid"}))
