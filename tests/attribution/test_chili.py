"""CHILI's maps and weights, against the library's own forward pass and scipy's median."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.linear_model import orthogonal_mp
from sklearn.metrics import jaccard_score

import unghost
from support import other_models, pickling_pool
from support.slow_chili import assert_close, embed, random_preset, slow_chili
from support.slow_methods import mosaic
from support.slow_metrics import InMemory, samples_of
from support.tiny_datasets import write_coco
from support.tiny_models import BUILDERS, photo
from unghost import OSP, Explainer, UnghostError, UnghostWarning
from unghost.attribution.grids import median
from unghost.attribution.presets import open_preset
from unghost.evaluation import evaluate, ghost_sources, open_dataset, probes, tune
from unghost.models.vit import trace

pytestmark = pytest.mark.filterwarnings("ignore:OSP left")
any_cluster = pickling_pool.any_cluster

PROMPTS = ["cat", "hot dog", "giraffe"]
CLIP, SIGLIP = FAMILIES = ["transformers-clip", "transformers-siglip"]
RAW = {"osp": False, "scale": "raw"}
SEARCH = {"method": "chili", "atom_counts": [2], "cosine_limits": [0.99], "scale": "minmax"}


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    return open_dataset(write_coco(tmp_path_factory.mktemp("coco"), images=4))


def object_maps(reference, queries, preset):
    return torch.stack(
        [reference.object_map(q, preset.settings.head_weights.values) for q in queries]
    )


@pytest.mark.parametrize("grid", [(1, 1), (1, 5), (2, 2), (7, 4)])
def test_the_median_is_scipys(grid):
    maps = np.random.default_rng(0).integers(-9, 9, (2, *grid, 50)).astype(np.float32)  # with ties
    given = torch.tensor(maps)
    assert np.array_equal(median(given), ndimage.median_filter(maps, (1, 3, 3, 1)))
    assert np.array_equal(given, maps)


@pytest.mark.parametrize("kind", BUILDERS)
def test_the_object_map(tiny, kind):
    case = tiny(kind)
    preset = random_preset(case.explainer)
    _, result = case.explainer.explain_many([photo(1), photo()], PROMPTS, preset=preset, **RAW)
    assert_close(result.grids, object_maps(slow_chili(tiny, kind), embed(case, PROMPTS), preset))


def test_with_osp_the_residual_replaces_the_query(tiny):
    case, words = tiny(CLIP), ["dog", "sofa", "tree", "zebra"]
    targets, atoms, preset = embed(case, PROMPTS), embed(case, words), random_preset(case.explainer)
    codes = torch.from_numpy(orthogonal_mp(atoms.T.numpy(), targets.T.numpy(), n_nonzero_coefs=2)).T
    residuals = torch.nn.functional.normalize(targets - codes @ atoms, dim=-1)
    osp = OSP(words, max_atoms=2, max_cosine=None)
    result = case.explainer.explain(photo(), PROMPTS, preset=preset, osp=osp, scale="raw")
    assert_close(result.grids, object_maps(slow_chili(tiny, CLIP), residuals, preset))


@pytest.mark.parametrize("kind", FAMILIES)
def test_another_size_one_query_at_a_time(tiny, kind, monkeypatch):
    monkeypatch.setitem(trace._CHUNK_ELEMENTS, "cpu", 1)
    case = tiny(kind)
    preset = random_preset(case.explainer)
    result = case.explainer.explain(photo(), PROMPTS, preset=preset, size=(24, 40), **RAW)
    assert_close(
        result.grids, object_maps(slow_chili(tiny, kind, (24, 40)), embed(case, PROMPTS), preset)
    )


def test_tiles_are_filtered_apart_and_then_merged(tiny):
    explainer, image = tiny(CLIP).explainer, photo()
    options = {"preset": random_preset(explainer), **RAW}

    def alone(view):
        return explainer.explain(view, "cat", **options).grids[0].double()

    corners = [(y, x) for y in (0, 2) for x in (0, 2)]
    tiles = {(y, x): alone(image.crop((8 * x, 6 * y, 8 * x + 32, 6 * y + 24))) for y, x in corners}
    expected = mosaic(alone(image), tiles, (4, 4), (6, 6))
    assert_close(explainer.explain(image, "cat", tiles=2, **options).grids[0], expected)


def test_compare_maps_the_difference(tiny):
    case = tiny(CLIP)
    preset, (cat, dog) = random_preset(case.explainer), embed(case, PROMPTS[:2])
    result = case.explainer.compare(photo(), *PROMPTS[:2], preset=preset)
    assert_close(result.grid, object_maps(slow_chili(tiny, CLIP), [cat - dog], preset)[0])


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_weights_of_constructed_probes(tiny, coco, kind):
    """The cat's mask is one head's own cut. The dog's lies across cells, and is partly ignored."""
    case = tiny(kind)
    filtered = np.stack([slow_chili(tiny, kind).maps(q)[1] for q in embed(case, ["cat", "dog"])])
    cuts = np.kron(filtered > filtered.mean((-2, -1), keepdims=True), np.ones((9, 12), bool))
    masks = {"cat": cuts[0, -1, 2], "dog": np.zeros((36, 48), bool)}
    masks["dog"][5:30, 20:27], ignore = True, np.zeros((36, 48), bool)
    ignore[:8] = True
    sample = replace(
        samples_of(coco)[0], image=photo(), masks=masks, present=frozenset(masks), ignore=ignore
    )
    ious = [
        [jaccard_score(mask[~ignore], cut[~ignore]) for cut in own.reshape(-1, 36, 48)]
        for mask, own in zip(masks.values(), cuts, strict=True)
    ]
    assert ious[0][-2] == 1
    tuning = tune(case.explainer, InMemory([sample], coco.classes), **SEARCH)
    weights = tuning.preset.settings.head_weights
    expected = (1 - np.exp(-10 * np.array(ious))).mean(0)
    np.testing.assert_allclose(np.ravel(weights.values), expected, atol=1e-6)
    assert weights.probes == tuning.to_dict()["probes"] == 2


def test_tune_encodes_an_image_once_if_memory_holds_it(tiny, coco, encoded, monkeypatch):
    explainer = tiny(CLIP).explainer
    kept = tune(explainer, coco, tiles=2, **SEARCH)
    assert encoded == [5, 5]
    monkeypatch.setattr(probes, "working_memory", lambda device: 0)
    again = tune(explainer, coco, tiles=2, **SEARCH)
    assert encoded == [5] * 6
    assert (again.preset, again.to_dict()) == (kept.preset, kept.to_dict())


def test_parts_that_are_never_absent(tiny, coco):
    explainer, samples = tiny(SIGLIP).explainer, samples_of(coco)
    assert tune(explainer, coco, **SEARCH).to_dict()["protocol"] == "absent"
    parts = InMemory([replace(s, checked=frozenset()) for s in samples], coco.classes)
    tuning = tune(explainer, parts, **SEARCH)
    assert (tuning.to_dict()["protocol"], len(tuning.to_dict()["trials"])) == ("other-object", 1)
    with pytest.warns(UnghostWarning, match="fitted, but OSP's settings .* were not searched"):
        unsearched = tune(explainer, parts, protocol="absent", **SEARCH).preset
    assert unsearched.settings.head_weights == tuning.preset.settings.head_weights
    assert unsearched.tuned_images == tuning.preset.tuned_images
    with pytest.raises(UnghostError, match="gives a probe"):
        tune(explainer, coco, coverage=(0.9, 1), **SEARCH)


@pytest.mark.filterwarnings("ignore:The preset was tuned for")
def test_from_tune_to_evaluate(tiny, run_cli, model_folder, tmp_path):
    dataset, model = write_coco(tmp_path / "coco", images=4), ("--model", model_folder)
    search = "--atom-counts", "2", "--cosine-limits", "0.99"
    tuned = run_cli("tune", dataset, "--method", "chili", "--out", "p.json", *search, *model)
    assert (tuned.status, "fitted on 4 masks" in tuned.out) == (0, True)
    options = {"protocols": "absent", "methods": ["chili", "legrad", "densecam"]}
    preset = open_preset(tmp_path / "p.json")
    content = evaluate(tiny(SIGLIP).explainer, dataset, preset=preset, **options).to_dict()
    assert (content["images"]["tuned_on"], content["images"]["used"]) == (2, 2)
    checksums = {arm["method"]: arm.get("head_weights") for arm in content["arms"]}
    own = preset.settings.head_weights.checksum
    assert checksums == {"chili": own, "legrad": None, "densecam": None}


def test_evaluate_with_other_methods_changes_nothing(tiny, coco):
    explainer = tiny(CLIP).explainer
    options = {"preset": random_preset(explainer), "protocols": "absent", "limit": 2}
    alone = evaluate(explainer, coco, **options)
    together = evaluate(explainer, coco, methods=["densecam", "chili"], **options)
    assert together.metric("auroc", method="chili") == pytest.approx(
        alone.metric("auroc"), abs=0.01
    )


def test_a_run_records_its_weights_and_resumes_with_no_others(tiny, tmp_path, any_cluster):
    explainer, out = tiny(CLIP).explainer, tmp_path / "out"
    preset, photos = random_preset(explainer), tmp_path / "photos"
    photos.mkdir()
    for seed, ray in enumerate((False, any_cluster.address)):
        photo(seed).save(photos / f"{seed}.png")
        run = unghost.run(explainer, photos, "cat", out=out, preset=preset, ray=ray, **RAW)
    expected = explainer.explain(photo(1), "cat", preset=preset, **RAW).grids[0].numpy()
    np.testing.assert_allclose(run.map("1.png", "cat"), expected, atol=2e-3 * abs(expected).max())
    stored = json.loads((out / "_manifest.json").read_text())["head_weights"]
    assert np.array_equal(stored, preset.settings.head_weights.values)
    with pytest.raises(UnghostError, match=r"other settings \(head_weights was"):
        unghost.run(explainer, photos, "cat", out=out, preset=random_preset(explainer, 1), **RAW)


def test_weights_belong_to_one_model(tiny, model_folder, tmp_path):
    case = tiny(SIGLIP)
    replace(random_preset(case.explainer), tuned_model="elsewhere").save(path := tmp_path / "p")
    expected = case.explainer.explain(photo(), "cat", preset=path, **RAW).grids
    moved = Explainer.from_pretrained(model_folder)
    assert_close(moved.explain(photo(), "cat", preset=path, **RAW).grids, expected.double())
    half = Explainer.from_pretrained(model_folder, dtype="float16")
    with pytest.warns(UnghostWarning, match="another precision"):
        rounded = half.explain(photo(), "cat", preset=path, **RAW).grids
    torch.testing.assert_close(rounded, expected, rtol=0, atol=0.05 * expected.abs().max())

    edited = Explainer.from_model(model := copy.deepcopy(case.model), case.processor)
    edited.explain(photo(), "cat", preset=path, **RAW)
    model.vision_model.head.probe.data[0, 0, 0] += 1e-3
    for other in (edited, tiny(CLIP).explainer):
        with pytest.raises(UnghostError, match=r"fitted on fitted, .* has other weights: run"):
            other.explain(photo(), "cat", preset=path)
    model.vision_model.head.probe.data.neg_().mul_(9)
    with pytest.raises(UnghostError, match="has other weights"):
        Explainer.from_model(model.half(), case.processor).explain(photo(), "cat", preset=path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": [[0.5] * 3]}, "for 1 x 3 heads, and .* has 1 x 4"),
        ({"values": [[0.5], []]}, "a list for each layer"),
        ({"values": []}, "a list for each layer"),
        ({"values": [[0, 0, 0, 1.5]]}, "from 0 to 1"),
        ({"fingerprint": None}, "must have"),
        ({"behaviour": []}, "damaged"),
    ],
)
def test_damaged_weights(tiny, tmp_path, change, message):
    explainer = tiny(SIGLIP).explainer
    (preset := random_preset(explainer)).save(path := tmp_path / "p.json")
    assert open_preset(path) == preset
    content = json.loads(path.read_text())
    content["settings"]["head_weights"] |= change
    path.write_text(json.dumps(content))
    with pytest.raises(UnghostError, match=message):
        explainer.explain(photo(), "cat", preset=path)


def test_refusals(tiny):
    explainer = tiny(CLIP).explainer
    preset = random_preset(explainer)
    with pytest.raises(UnghostError, match=r"unghost tune DATASET --method chili .*--preset"):
        explainer.explain(photo(), "cat", method="chili")
    with pytest.raises(UnghostError, match="leave out layers"):
        explainer.explain(photo(), "cat", preset=preset, layers=2)
    with pytest.raises(UnghostError, match="do not add up"):
        ghost_sources(explainer, photo(), "cat", preset=preset)
    with pytest.raises(UnghostError, match="defined for densecam"):
        explainer.segment(photo(), "cat", preset=preset)
    other = Explainer.from_model(*other_models.BUILDERS["convnext"]())
    with pytest.raises(UnghostError, match=r"use densecam, gradcam\. It is for the plain ViTs"):
        other.explain(photo(), "cat", method="chili")
