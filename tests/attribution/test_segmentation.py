import io
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from support.tiny_models import photo
from unghost import OSP, Segmentation, UnghostError, UnghostWarning
from unghost.attribution import competition, segmentation
from unghost.attribution.plan import view_encoder

PROMPTS = ["cat", "hot dog", "bus"]
HOSTILE = ["../x", "<script>", "$x$ $\\bad{$", "猫\x1b[2J\nnext", "_" + "long " * 40]


def made(labels, prompts, scale=1):
    """The segmentation of a grey photo with these labels, in cells of `scale` pixels."""
    labels, count = torch.as_tensor(labels), len(prompts)
    leads = torch.where(labels == torch.arange(count)[:, None, None], 1.0, -1.0)
    image = Image.new("RGB", (labels.shape[1] * scale, labels.shape[0] * scale), (120,) * 3)
    presence = torch.linspace(1, 0, count)
    rivals = [None] * (count - 1) + ["$wolf$"]
    return Segmentation(image, prompts, prompts, leads, presence, rivals, None, "model", {})


def regions():
    labels = np.full((60, 100), -1)
    labels[5:15, 70:95] = 2
    labels[20:50, 10:40] = 0
    labels[25:45, 15:35] = -1  # a ring,
    labels[30:34, 20:26] = 0  # with an island in it
    labels[50:53, 40:43] = 0  # and a piece that touches its corner
    labels[58, 0:5] = 0  # a speck: 5 pixels of 6,000
    labels[59, 94:100] = 2
    return labels


def test_labels_are_upright_at_the_photos_size():
    result = made([[-1, -1, 1], [0, -1, -1]], PROMPTS, scale=20)
    assert (result.labels.shape, result.labels.is_floating_point()) == ((40, 60), False)
    assert result.labels[[0, 0, -1, -1], [0, -1, 0, -1]].tolist() == [-1, 1, 0, -1]
    assert {region.prompt: region.box for region in result.boxes} == {
        "cat": (0, 20, 20, 40),
        "hot dog": (40, 0, 60, 20),
    }
    # The leads were upsampled, not the labels, so the cell's inner corner is cut off.
    assert result.labels[19, 40] == -1


def test_boxes_are_the_connected_regions():
    result = made(labels := regions(), PROMPTS)
    result.leads[0, 31, 22], result.leads[0, 51, 41], result.leads[2, 59, 99] = 7, 3, 2
    assert [(r.prompt, r.index, r.box, r.area, r.score) for r in result.boxes] == [
        ("cat", 0, (20, 30, 26, 34), 24, 7),
        ("cat", 0, (10, 20, 43, 53), 900 - 400 + 9, 3),
        ("bus", 2, (94, 59, 100, 60), 6, 2),
        ("bus", 2, (70, 5, 95, 15), 250, 1),
    ]
    assert "masks" not in vars(result)
    assert result.masks.dtype == torch.bool
    assert np.array_equal(result.masks, [labels == i for i in range(3)])
    assert result.areas.tolist() == [24 + 509 + 5, 0, 256]
    assert repr(result) == "Segmentation('cat': 9.0%, 'bus': 4.3%, none: 86.8%)"


def test_masks_have_a_limit_that_labels_have_not(monkeypatch):
    monkeypatch.setattr(segmentation, "MAX_MAP_VALUES", 3 * 6000 - 1)
    result = made(regions(), PROMPTS)
    with pytest.raises(UnghostError, match="labels == index"):
        _ = result.masks
    assert len(result.boxes) == 4


@pytest.mark.parametrize("count", [2, 255, 256, 1000])
def test_the_label_png_loses_nothing(tmp_path, count):
    labels = (np.arange(30 * 40) % (count + 1) - 1).reshape(30, 40)
    summary = made(labels, [f"w{i}" for i in range(count)]).save(tmp_path)
    with Image.open(summary["files"]["labels"]) as stored:
        assert np.array_equal(np.asarray(stored).astype(int) - 1, labels)
    assert json.loads(Path(summary["files"]["json"]).read_text("utf-8")) == summary
    assert [each["area"] for each in summary["prompts"]] == [
        (labels == i).sum() for i in range(count)
    ]


@pytest.mark.parametrize("count", [3, 40])
def test_the_overlay_gives_each_prompt_its_own_colour(count):
    labels = np.repeat(np.arange(-1, count), 5)[None].repeat(9, 0)  # too low for names
    pixels = np.asarray(made(labels, [f"w{i}" for i in range(count)]).overlay()).astype(int)
    assert pixels.shape == (*labels.shape, 3)
    none, *colours = pixels[4, 2::5]
    assert np.ptp(none) == 0
    assert np.ptp(colours, axis=1).min() > 20
    assert len({tuple(colour) for colour in colours}) == count


def test_the_overlay_writes_a_name_on_its_own_region():
    first, second = (
        np.asarray(made([[-1, -1, 1], [0, -1, -1]], ["cat", name], scale=80).overlay())
        for name in ("dog", "cow")
    )
    rows, columns = np.nonzero((first != second).any(2))
    assert rows.max() < 80
    assert columns.min() >= 160


def test_text_stays_text_and_nothing_is_overwritten(tmp_path):
    result = replace(made([[0, 1, 2], [3, -1, -1]], HOSTILE, scale=80), within="$\\bad{$")
    (out := tmp_path / "out").mkdir()
    (out / "a.labels.png").write_text("mine")
    summary = result.save(out, name="../a.jpg")
    assert {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")} == {
        f"out/{name}" for name in ("a.labels.png", "a-2.labels.png", "a-2.png", "a-2.json")
    }
    assert (out / "a.labels.png").read_text() == "mine"
    assert [each["prompt"] for each in summary["prompts"]] == HOSTILE
    last = {"prompt": HOSTILE[-1], "presence": 0, "seen": False, "rival": "$wolf$", "area": 0}
    assert summary["prompts"][-1] == last | {"text": last["prompt"]}
    assert Image.open(io.BytesIO(result._repr_png_())).format == "PNG"
    assert "\x1b" not in repr(result)


@pytest.mark.parametrize(
    ("within", "asked"),
    [(None, PROMPTS), ("toy_box", competition.part_prompts(PROMPTS, "toy box"))],
)
def test_it_is_the_competition_of_a_plan(explainer, within, asked):
    options = {"osp": OSP(["sofa", "dog"]), "size": (24, 40), "tiles": 1, "template": "{}!"}
    result = explainer.segment(photo(), PROMPTS, within=within, **options)
    plan = explainer.plan(asked, explainer.settings(options)).competing()
    maps = plan.apply(view_encoder(explainer.adapter, [plan], half=True)([photo()]))
    leads = competition.leads(maps, within=within is not None)[0].cpu()
    torch.testing.assert_close(result.leads, leads)
    assert (result.prompts, result.labels.shape) == (PROMPTS, (36, 48))
    explained = explainer.explain(photo(), asked, **options)
    torch.testing.assert_close(result.presence, explained.presence[:3])
    assert result.rivals == explained.rivals[:3]
    assert result.to_dict()["within"] == within
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_a_repeated_prompt_changes_nothing_but_the_indices(explainer, monkeypatch):
    def centred(maps, within):
        return maps.raw - maps.raw.mean((2, 3), keepdim=True)

    monkeypatch.setattr(competition, "leads", centred)
    plain = explainer.segment(photo(), PROMPTS)
    with pytest.warns(UnghostWarning, match="repeated.*'Cat', 'hot_dog'"):
        result = explainer.segment(photo(), ["cat", "Cat", "hot dog", "hot_dog", "bus"])
    assert plain.areas.all()
    assert torch.equal(result.labels, torch.where(plain.labels < 0, -1, 2 * plain.labels))
    assert torch.equal(result.presence, plain.presence[[0, 0, 1, 1, 2]])


@pytest.mark.parametrize("size", [(1100, 1), (1, 1)])
def test_thin_images(explainer, tmp_path, size):
    result = explainer.segment(photo(0, *size), "cat")
    assert result.labels.shape == size[::-1]
    assert Image.open(result.save(tmp_path)["files"]["overlay"]).size == size


def test_a_blank_image_has_no_labels(explainer):
    result = explainer.segment(Image.new("RGB", (40, 30), "red"), PROMPTS)
    assert (result.boxes, repr(result)) == ([], "Segmentation(none: 100.0%)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"within": "Hot_Dog"}, "part of itself"),
        ({"within": ["person"]}, "one whole"),
        ({"within": " "}, "one whole"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": ["a"] * 65_536}, "65,535"),
        ({"scale": "minmax"}, "leave out scale"),
        ({"threshold": 0}, "leave out threshold"),
        ({"method": "legrad"}, "densecam, not legrad"),
        ({"preset": "paper"}, "densecam, not legrad"),
        ({"tile": 1}, "Did you mean 'tiles'"),
    ],
)
def test_mistakes(explainer, arguments, message):
    with pytest.raises(UnghostError, match=message):
        explainer.segment(photo(), **{"prompts": PROMPTS} | arguments)
