"""What users of other tools trip over, at each entry point that has no test of its own for it."""

import base64
import copy
import gc
import io
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from huggingface_hub import errors
from PIL import Image

import unghost
from support import tiny_diffusion, tiny_lvlms
from support.scripted_lvlm import ScriptedLVLM, scene
from support.tiny_datasets import CLASSES, write_coco
from support.tiny_models import photo
from unghost import OSP, Explainer, UnghostError, UnghostWarning, concepts, evaluation, ops
from unghost.concepts import prompts
from unghost.data.labels import class_names
from unghost.models import hub
from unghost.models.vit.tower import ForwardPass
from unghost.report.page import write_report

FEW = OSP(["road", "sky"], max_cosine=None)
SPELT = ["tench, Tinca tinca", "traffic_light", "n07697537 hotdog, hot dog, red hot", "n07873807"]
READ = ["tench", "traffic light", "hotdog", "pizza"]


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "data", images=3)


@pytest.fixture(scope="module")
def daam(tmp_path_factory):
    return Explainer.from_model(tiny_diffusion.BUILDERS["sd2"](tmp_path_factory.mktemp("sd")))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    tiny_lvlms.BUILDERS["llava"](folder := tmp_path_factory.mktemp("llava"))
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder)


@pytest.fixture
def discover(monkeypatch):
    # Random weights say nothing readable, so every crop is taken for a positive.
    monkeypatch.setattr(prompts, "verdict", lambda answer, concept: True)

    def discover(model, image=None):
        images = [image or scene(0, "cat")]
        return concepts.discover(images, model, concepts=["cat", "red car"], crops_per_image=1)

    return discover


def edit_coco(folder, names=(), files=()):
    document = json.loads((folder / "instances.json").read_text())
    for category, name in zip(document["categories"], names, strict=False):
        category["name"] = name
    for record, file in zip(document["images"], files, strict=False):
        (folder / "images" / file).parent.mkdir(exist_ok=True)
        (folder / "images" / record["file_name"]).rename(folder / "images" / file)
        record["file_name"] = file
    (folder / "instances.json").write_text(json.dumps(document))


def _run(explainer, coco, out, **options):
    run = unghost.run(explainer, coco / "instances.json", out=out, **options)
    return np.stack([run.map(row["image"], row["prompt"]) for row in run.table.to_pylist()])


def _evaluate(explainer, coco, out, **options):
    result = evaluation.evaluate(explainer, coco, negatives=5, threshold=0.5, **options)
    assert np.isfinite([result.metric(name) for name in ("miou", "map")]).all()
    result._maps.save(out.with_suffix(".parquet"))
    order = [(name, "ascending") for name in ("image", "prompt", "arm")]
    grids = pq.read_table(out.with_suffix(".parquet")).sort_by(order)["grid"].to_pylist()
    return np.stack([np.frombuffer(grid, "<f2") for grid in grids]).astype(np.float32)


@pytest.fixture(params=[_run, _evaluate], ids=["run", "evaluate"])
def maps(request, coco, tmp_path):
    """All the maps that a job makes of `coco`."""
    folders = (tmp_path / f"out{number}" for number in range(9))

    def maps(explainer, **options):
        options = {"scale": "minmax", "osp": FEW} | options
        return request.param(explainer, coco, next(folders), **options)

    return maps


def state_of(model):
    modules = [(set(vars(m)), m.training, len(m._forward_hooks)) for m in model.modules()]
    return modules, [(weight.requires_grad, weight.grad) for weight in model.parameters()]


def interrupt(*_):
    raise KeyboardInterrupt


def thumbnails(report):
    text = re.search(r'id="thumbnails" type="text/plain">(.*?)<', report.read_text("utf-8"))[1]
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in text.split()]


# The caller's model


def test_jobs_ignore_grad_mode_and_frozen_weights(maps, tiny):
    case = tiny("transformers-siglip")
    expected = maps(case.explainer, method="legrad")
    frozen = Explainer.from_model(copy.deepcopy(case.model).requires_grad_(False), case.processor)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            np.testing.assert_allclose(maps(frozen, method="legrad"), expected, atol=2e-3)


def test_a_chat_model_ignores_grad_mode_and_frozen_weights(chat, discover):
    def scores(model):
        return discover((model, chat[1])).explain(photo(), answer="a red cat").token_scores

    expected = scores(chat[0])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            actual = scores(copy.deepcopy(chat[0]).requires_grad_(False))
        torch.testing.assert_close(actual, expected)


def test_an_interrupted_job_leaves_the_model_as_it_was(maps, tiny, monkeypatch):
    case = tiny("transformers-siglip")
    model = copy.deepcopy(case.model).train()
    before, explainer = state_of(model), Explainer.from_model(model, case.processor)
    monkeypatch.setattr(ForwardPass, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        maps(explainer)
    assert state_of(model) == before
    assert torch.is_grad_enabled()


def test_interrupted_discovery_leaves_the_model_as_it_was(chat, discover):
    model = copy.deepcopy(chat[0]).train()
    model.model.language_model.norm.register_forward_hook(interrupt)
    before = state_of(model)
    with pytest.raises(KeyboardInterrupt):
        discover((model, chat[1]))
    assert state_of(model) == before
    assert torch.is_grad_enabled()


def test_loops_over_daam_and_concepts_keep_no_tensors(daam, chat, discover):
    def live_tensors_after(calls):
        for seed in range(calls):
            daam.explain(photo(seed), "cat", osp=FEW)
            found.explain(photo(seed), max_tokens=1, answer="cat")
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    found = discover(chat)
    assert live_tensors_after(1) >= live_tensors_after(5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_jobs_in_half_precision_are_close(maps, tiny, dtype):
    case = tiny("transformers-clip")  # the random SigLIP's words are too alike to survive rounding
    half = Explainer.from_model(copy.deepcopy(case.model).to(dtype), case.processor)
    tolerance = 16 * torch.finfo(dtype).eps
    np.testing.assert_allclose(maps(half), maps(case.explainer), atol=tolerance)


def test_concepts_in_half_precision_are_close(chat, discover):
    half = discover((copy.deepcopy(chat[0]).bfloat16(), chat[1])).vectors
    assert half.dtype == torch.float32
    assert torch.cosine_similarity(half, discover(chat).vectors).min() > 0.98


@pytest.mark.parametrize("method", ["legrad", "chefercam", "attentioncam"])
def test_a_model_that_returns_no_attention_weights(tiny, method):
    case, grids = tiny("transformers-clip"), []
    for kind in ("eager", "sdpa"):
        (model := copy.deepcopy(case.model)).set_attn_implementation(kind)
        explainer = Explainer.from_model(model, case.processor)
        grids.append(explainer.explain(photo(), "cat", method=method, scale="minmax").grids)
    assert grids[0].max() == 1
    torch.testing.assert_close(*grids, atol=1e-4, rtol=0)


def test_a_sequence_first_tower(tiny):
    class SequenceFirst(torch.nn.Module):
        def __init__(self, blocks):
            super().__init__()
            self.resblocks = blocks
            for block in blocks:
                attention = torch.nn.MultiheadAttention(32, 4, batch_first=False)
                attention.load_state_dict(block.attn.state_dict())
                block.attn = attention
                block.attention = lambda q_x, a=attention, **_: a(q_x, q_x, q_x)[0]

        def forward(self, tokens, **_):
            return torch.nn.Sequential(*self.resblocks)(tokens.transpose(0, 1)).transpose(0, 1)

    case = tiny("open_clip-clip")
    model = copy.deepcopy(case.model)
    model.visual.transformer = SequenceFirst(model.visual.transformer.resblocks)
    ours, usual = (
        explainer.explain(photo(), "cat", method="legrad", scale="minmax").grids
        for explainer in (Explainer.from_model(model, case.processor), case.explainer)
    )
    torch.testing.assert_close(ours, usual)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (errors.RepositoryNotFoundError, "check the spelling"),
        (errors.GatedRepoError, "accept its terms"),
        (None, "check the network"),
    ],
)
@pytest.mark.parametrize(
    "command",
    [
        "explain data/images/0000.png -p cat",
        "run data/images -p cat",
        "evaluate data",
        "concepts discover data/images",
        "dictionary -p cat --strategy local",
    ],
)
def test_a_model_that_cannot_be_had(run_cli, coco, monkeypatch, command, failure, message):
    response = mock.Mock(status_code=401, headers={})
    error = failure("no", response=response) if failure else errors.LocalEntryNotFoundError("no")
    monkeypatch.setattr(hub, "hf_hub_download", mock.Mock(side_effect=error))
    done = run_cli(*command.split(), "--model", "someone/siglpi")
    (line,) = done.err.splitlines()
    assert (done.status, "someone/siglpi" in line, message in line) == (2, True, True)


# Prompts and distractors


def test_jobs_read_class_names_as_prompts(maps, explainer, coco):
    edit_coco(coco, READ)
    expected = maps(explainer)
    edit_coco(coco, SPELT)
    assert {grid.tobytes() for grid in maps(explainer)} == {grid.tobytes() for grid in expected}


def test_daam_and_concepts_read_class_names_as_prompts(daam):
    classes = class_names(SPELT)
    spelt, read = (daam.explain(photo(), names, osp=False).grids for names in (classes, READ))
    torch.testing.assert_close(spelt, read)
    model = ScriptedLVLM(names=READ[1:])
    images = [scene(number, name) for number, name in enumerate(("cat", "dog", "bus"))]
    assert concepts.discover(images, model, concepts=SPELT[1:]).names == READ[1:]


def test_jobs_say_where_a_long_prompt_was_cut(maps, explainer, coco):
    edit_coco(coco, ["cat " * 100])
    with pytest.warns(UnghostWarning, match="after .*cat.* was cut"):
        maps(explainer)


@pytest.mark.parametrize("prompt", ["", " \t", "_", "\u200b", "caf\udce9"])
@pytest.mark.parametrize(
    "command",
    [
        "explain data/images/0000.png -p",
        "run data/images -p",
        "evaluate data -d",
        "concepts discover data/images -c",
    ],
)
def test_an_empty_or_undecodable_prompt_is_an_error(run_cli, coco, model_folder, command, prompt):
    done = run_cli(*command.split(), prompt, "--model", model_folder)
    assert done.status == 2
    assert re.search("^error: .*(empty|is not one|UTF-8)", done.err, re.MULTILINE)


def test_a_manifests_unusable_prompt_or_label_costs_only_its_row(explainer, coco, tmp_path):
    rows = "image,prompt,label\n0000.png,cat,cat\n0001.png,_,cat\n0002.png,cat,___\n"
    (manifest := coco / "images/list.csv").write_text(rows)
    run = unghost.run(explainer, manifest, out=tmp_path / "out")
    assert run.table["image"].to_pylist() == ["0000.png"]
    assert [each.item for each in run.skipped] == ["list.csv, line 3", "list.csv, line 4"]


def test_too_many_atoms_duplicates_and_the_target_among_them(explainer, daam):
    greedy = OSP(["dog", "cat", "dog", "Dog", "sofa"], max_atoms=10**9)
    (prompt,) = explainer.explain(photo(), "cat", osp=greedy).to_dict()["prompts"]
    assert sorted(each["word"].lower() for each in prompt["removed"]) == ["dog", "sofa"]
    assert prompt["stop"] == "exhausted"
    grids = (daam.explain(photo(), "cat", osp=osp).grids for osp in (greedy, OSP(["dog", "sofa"])))
    torch.testing.assert_close(*grids, atol=1e-4, rtol=0)


def test_jobs_take_more_atoms_than_exist(maps, explainer):
    greedy = OSP(["road", "sky", "Road"], max_atoms=10**9, max_cosine=None)
    np.testing.assert_allclose(maps(explainer, osp=greedy), maps(explainer), atol=2e-3)


def test_semi_nmf_on_mixed_devices():
    bag = torch.ones(4, 3)
    with pytest.raises(UnghostError):
        ops.semi_nmf([bag, bag.to("meta")])


def test_a_spreadsheets_files_through_the_commands(run_cli, coco, model_folder):
    def saved(name, *rows):
        lines = ("My list;", ";", *rows, "")
        Path(name).write_text("\r\n\r\n".join(lines), "utf-8-sig", newline="")
        return name

    flags = ["--prompts-file", saved("prompts.csv", "id;prompt", "1;café", "2;hot dog")]
    Path("llm.txt").write_text('Sure!\n```json\n["road", "sky"]\n```\n')
    flags += ["--dictionary", "llm.txt", "--images", coco / "images", "--model", model_folder]
    assert run_cli("run", saved("list.csv", "image;label", "0001.png;café"), *flags).status == 0
    run = unghost.load_run("unghost-run")
    assert run.table.select(["image", "prompt", "labelled"]).to_pydict() == {
        "image": ["0001.png"] * 2,
        "prompt": ["café", "hot dog"],
        "labelled": [True, None],
    }
    assert run.manifest["distractors"] == ["road", "sky"]


def test_a_runs_prompts_name_no_file(explainer, coco, tmp_path):
    prompts = ["../../x", "a/b", "=1+1", "</script><script>alert(1)"]
    before = set(tmp_path.rglob("*"))
    run = unghost.run(explainer, coco / "images", prompts, out=(out := tmp_path / "out"))
    page = write_report(out).read_text("utf-8")
    assert run.table["prompt"].to_pylist() == prompts * 3
    assert "<script>alert" not in page
    assert all(path.is_relative_to(out) for path in set(tmp_path.rglob("*")) - before)


# Images


def test_jobs_give_zeros_for_flat_images(maps, explainer, coco):
    for file in (coco / "images").iterdir():
        Image.new("RGB", (48, 36), "grey").save(file)
    assert not maps(explainer).any()


def test_concepts_of_a_flat_image_are_finite(chat, discover):
    found = discover(chat, flat := Image.new("RGB", (50, 38)))
    assert found.vectors.isfinite().all()
    assert found.explain(flat, answer="a cat").token_scores.isfinite().all()


@pytest.fixture
def formats(tmp_path):
    """One picture in every kind of file, as a COCO dataset, and the picture as it should look."""
    grey = np.kron([[0, 85], [170, 255]], np.ones((16, 24))).astype(np.uint8)
    picture, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    (folder := tmp_path / "mes données/images").mkdir(parents=True)
    picture.rotate(90, expand=True).save(folder / "turned é.JPG", quality=100, exif=turned)
    picture.save(folder / "grey.png")
    picture.convert("P").save(folder / "palette.gif")
    picture.convert("CMYK").save(folder / "cmyk.jpeg", quality=100)
    picture.convert("RGB").save(folder / "lossless.webp", lossless=True)
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "deep.tiff")
    Image.fromarray(np.dstack([grey * 0] * 3 + [255 - grey])).save(folder / "ink on glass.png")
    names = sorted(file.name for file in folder.iterdir())
    polygon = {"category_id": 0, "segmentation": [[0, 0, 24, 0, 24, 16, 0, 16]]}
    document = {
        "images": [{"id": name, "file_name": name, "width": 48, "height": 32} for name in names],
        "annotations": [{"image_id": name, **polygon} for name in names],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
    }
    (folder.parent / "instances.json").write_text(json.dumps(document))
    return folder.parent, picture


@pytest.mark.parametrize("job", [_run, _evaluate])
def test_jobs_read_every_format_as_a_viewer_shows_it(job, explainer, formats, tmp_path):
    found = job(explainer, formats[0], tmp_path / "out", scale="minmax", osp=FEW)
    per_image = found.reshape(7, -1)
    assert per_image.max() == 1
    np.testing.assert_allclose(per_image, per_image[[0] * 7], atol=0.02)


def test_reports_show_every_format_as_a_viewer_does(explainer, formats, tmp_path):
    folder, picture = formats
    unghost.run(explainer, folder / "images", "cat", out=tmp_path / "run")
    evaluation.evaluate(explainer, folder, protocols="absent").save(tmp_path / "evaluation")
    for name in ("run", "evaluation"):
        shown = thumbnails(write_report(tmp_path / name, top=7))
        assert len(shown) == 7
        for each in shown:
            assert np.abs(np.asarray(each.convert("L"), int) - picture).mean() < 3


def test_concepts_read_every_format_as_the_same_picture(formats):
    scene(0, "cat").save(formats[0] / "images/other.png")
    with pytest.warns(UnghostWarning, match="It is a copy of"):
        found = concepts.discover(formats[0] / "images", ScriptedLVLM(), concepts=["cat"])
    assert (found.to_dict()["images"], len(found.to_dict()["skipped"])) == (2, 6)


def test_bad_images_are_counted_by_every_job(explainer, tmp_path, run_cli):
    images = write_coco(tmp_path / "data", images=5) / "images"
    (images / "0000.png").write_bytes((images / "0000.png").read_bytes()[:200])
    (images / "0001.png").write_text("<html>404</html>")
    (images / "0002.png").write_text("P5 9000 9000 255 ")
    scene(0, "cat").save(images / "cat.png")
    with pytest.warns(UnghostWarning, match="Skipped 3"):
        found = concepts.discover(images, ScriptedLVLM(), concepts=["cat"])
    for skipped in (
        map(vars, unghost.run(explainer, images, "cat", out=tmp_path / "out").skipped),
        evaluation.evaluate(explainer, images.parent).to_dict()["skipped"],
        found.to_dict()["skipped"],
    ):
        reasons = {each["item"]: each["reason"] for each in skipped}
        assert len(reasons) == 3
        for number, cause in enumerate(["truncated", "not an image", "80,000,000 pixels"]):
            assert cause in reasons[f"000{number}.png"]


def test_jobs_keep_namesakes_apart(maps, explainer, coco):
    expected = maps(explainer)
    edit_coco(coco, files=["a/1.png", "b/1.png", "1.png"])
    assert {grid.tobytes() for grid in maps(explainer)} == {grid.tobytes() for grid in expected}


def test_reports_and_concepts_keep_namesakes_apart(explainer, tmp_path):
    for number, name in enumerate(("cat", "dog")):
        (tmp_path / "images" / name).mkdir(parents=True)
        scene(number, name).save(tmp_path / "images" / name / "1.png")
    unghost.run(explainer, tmp_path / "images", "cat", out=tmp_path / "out")
    assert len({each.tobytes() for each in thumbnails(write_report(tmp_path / "out"))}) == 2
    found = concepts.discover(tmp_path / "images", ScriptedLVLM()).to_dict()["concepts"]
    assert {(each["name"], crop["image"]) for each in found for crop in each["crops"]} == {
        ("cat", "cat/1.png"),
        ("dog", "dog/1.png"),
    }
