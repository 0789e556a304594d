"""A run gives a device few, large pieces of work, and seldom waits for it."""

import copy
import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import unghost
from support.runs import results
from support.tiny_models import METHODS, photo, transformers_siglip
from unghost.attribution import plan as plans
from unghost.attribution import views
from unghost.attribution.settings import Settings
from unghost.dictionary import default_vocabulary
from unghost.runs import measures, worker

EIGHTY = list(default_vocabulary()[::8][:80])
READS = {"cpu", "numpy", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__"}
READS |= {"__index__", "__array__", "masked_select", "equal"}


class Calls(TorchDispatchMode):
    """Each operator that is not a view: on a GPU, about one launch."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += not func.is_view
        return func(*args, **(kwargs or {}))


class Reads(TorchFunctionMode):
    """Each call that would wait for a GPU, were its tensor on one."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in READS
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, {"keep_maps": 10, "segment": True}, {"method": "legrad"}])
def test_calls_and_reads_are_per_batch(tmp_path, monkeypatch, options):
    # As deep as SigLIP B/16, since the forward pass's calls count too.
    explainer = unghost.Explainer.from_model(*transformers_siglip(tmp_path, num_hidden_layers=12))
    files = [tmp_path / f"{seed}.jpg" for seed in range(128)]
    for seed, file in enumerate(files):
        photo(seed).save(file)
    explainer.explain(files[0], EIGHTY)  # encodes the text
    uploads, upload = [], views.upload
    monkeypatch.setattr(views, "upload", lambda *a: uploads.append(upload(*a)) or uploads[-1])

    def counted(images):
        with Calls() as calls, Reads() as reads:
            out = tmp_path / f"run of {images}"
            unghost.run(explainer, files[:images], EIGHTY, out=out, batch_size=32, **options)
        return np.array([calls.counts.total(), reads.count])

    # The difference leaves out what a run does once, such as hashing the weights.
    calls, reads = (counted(128) - counted(32)) / 96
    assert 0 < calls <= 30
    assert 0 < reads <= 0.5
    assert [each.dtype for each in uploads] == [torch.uint8] * (4 + 1)


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize("kind", ["transformers-clip", "transformers-siglip"])
def test_nothing_is_read_before_the_results_come_back(tiny, monkeypatch, kind, paper):
    """Tensors on the meta device have no values to read, and do not mix with the host's."""
    explainer, sent = tiny(kind).explainer, []
    elsewhere = copy.copy(explainer.adapter)
    elsewhere.model = copy.deepcopy(elsewhere.model).to("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())  # meta has none
    monkeypatch.setattr(measures, "Download", sent.append)
    for method in list(METHODS)[paper:]:
        plan = explainer.plan(["cat", "dog", "bus"], Settings(method, paper=paper, tiles=2))
        plan = plan.competing() if (segment := method == "densecam") else plan
        activations = plans.view_encoder(elsewhere, [plan])([photo(0), photo(1).resize((1, 1))])
        maps = plan.apply(activations, [[2], [0, 1]])
        measures.Measurement(maps, [1, 2], keep_maps=1, segment=segment)
        assert not segment or sent[-1]["label_maps"].shape == (2, 6, 6)
        assert (sent[-1]["maps"].shape, sent[-1]["maps"].is_meta) == ((2, 1, 6, 6), True)


def test_weights_are_cast_once_for_a_job(tiny):
    case = tiny("transformers-siglip")
    explainer = unghost.Explainer.from_model(copy.deepcopy(case.model).bfloat16(), case.processor)
    plan = explainer.plan(["cat"], Settings("chefercam"))
    encode, casts = plans.view_encoder(explainer.adapter, [plan]), []
    weights = {
        weight.untyped_storage().data_ptr() for weight in explainer.adapter.model.parameters()
    }

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default:
                casts[-1] += args[0].untyped_storage().data_ptr() in weights
            return func(*args, **(kwargs or {}))

    for seed in range(2):
        casts.append(0)
        with Casts():
            plan.apply(encode([photo(seed)]))
    assert casts[0] > casts[1] == 0


@pytest.mark.parametrize(
    ("kind", "method", "kept"),
    [
        ("transformers-siglip", "densecam", 4),
        ("transformers-clip", "cam", 4),  # presence reads three blocks' inputs, and the output
        ("transformers-clip", "chefercam", 5),
    ],
)
def test_only_the_layers_that_are_read_are_kept(tiny, kind, method, kept):
    explainer = tiny(kind).explainer
    encode = plans.view_encoder(explainer.adapter, [explainer.plan(["cat"], Settings(method))])
    assert len(encode([photo()]).features.states) == kept


def test_a_gpu_gets_its_next_batch_before_the_last_is_read(start, tmp_path, monkeypatch):
    start("plain")
    events, make, result = [], worker.Worker.__init__, measures.Measurement.result
    encode = views.ViewEncoder.encode

    def as_on_a_gpu(self, *arguments, **named):
        make(self, *arguments, **named)
        self._batches_ahead = 1

    monkeypatch.setattr(worker.Worker, "__init__", as_on_a_gpu)
    monkeypatch.setattr(views.ViewEncoder, "encode", lambda *a: events.append("e") or encode(*a))
    monkeypatch.setattr(measures.Measurement, "result", lambda m: events.append("r") or result(m))
    start("ahead")
    assert "".join(events) == "e" + "er" * 6 + "r"  # across the ends of shards too
    assert results(tmp_path / "ahead") == results(tmp_path / "plain")


def test_the_batch_follows_the_devices_memory(explainer, monkeypatch):
    plan = explainer.plan(["cat"], Settings(size=512))  # 4,096 patches, so that memory binds

    def size(gibibytes, rows=1, given=None):
        monkeypatch.setattr(plans, "device_memory", lambda device: gibibytes * 2**30)
        orders = worker.Orders(rows, rows, None, given, None)
        return worker.batch_size(plan, torch.device("cuda"), orders)

    assert all(2 * small == large for small, large in pairwise(map(size, (1, 2, 4, 8))))
    assert size(8) * 5 * plan.footprint.forward <= 2**30
    assert size(1, given=100) == 100
    assert size(8, rows=100_000) == size(8, rows=100_000, given=100) == 1  # 3.7 GB of maps each


@pytest.mark.parametrize("memory_mb", [None, 1])
def test_images_with_unequal_numbers_of_prompts_share_a_batch(start, explainer, coco, memory_mb):
    own = [["cat"], EIGHTY[:40], ["bus", "tree", "sofa"], ["dog", "cat"]]
    lines = [{"image": f"images/000{i}.png", "prompts": each} for i, each in enumerate(own)]
    (manifest := coco / "list.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = {"method": "legrad", "size": 128}
    sizes = {"batch_size": 4, "shard_size": 4, "memory_mb": memory_mb}
    run = start(images=manifest, prompts=None, keep_maps=2, **sizes, **options)
    for line in lines:
        rows = [row for row in run.table.to_pylist() if row["image"] == line["image"]]
        alone = explainer.explain(coco / line["image"], line["prompts"], **options)
        assert [row["prompt"] for row in rows] == line["prompts"]
        np.testing.assert_allclose([row["presence"] for row in rows], alone.presence, atol=1e-4)
        best = sorted(alone.presence.argsort(descending=True)[:2].tolist())
        assert [i for i, row in enumerate(rows) if row["map"] is not None] == best
        for i in best:
            stored = run.map(line["image"], line["prompts"][i])
            np.testing.assert_allclose(stored, alone.grids[i], atol=6e-4)


def test_nan_stops_a_run_and_stores_nothing(photos, tmp_path):
    model, processor = transformers_siglip(tmp_path)
    explainer = unghost.Explainer.from_model(model, processor)
    with torch.no_grad():
        model.vision_model.encoder.layers[1].mlp.fc1.weight[0, 0] = torch.nan
    with pytest.raises(unghost.UnghostError, match="NaN"):
        unghost.run(explainer, photos, "cat", out=tmp_path / "out")
    assert unghost.load_run(tmp_path / "out").table.num_rows == 0
