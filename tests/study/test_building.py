import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch.nn.functional as F

from support.studies import grids, part
from support.tiny_datasets import write_coco
from unghost import OSP, UnghostError
from unghost.attribution.plan import Plan
from unghost.attribution.presets import open_preset
from unghost.data.images import digest
from unghost.evaluation import open_dataset
from unghost.study import build

pytestmark = pytest.mark.filterwarnings("ignore:.*text window")


def maps_of(study, photo, **wanted):
    """In the order of the prompts."""
    wanted = (wanted | {"photo": photo}).items()
    own = zip(study.key["maps"], grids(study), strict=True)
    found = {each["prompt"]: grid for each, grid in own if wanted <= each.items()}
    return np.stack([found[prompt] for prompt in range(3)])


def test_the_key_says_which_map_is_which(built, explainer, coco):
    dataset = open_dataset(coco)
    for number, photo in enumerate(built.key["photos"]):
        sample = dataset.load(photo["image"])
        assert [name in sample.present for name in photo["prompts"]] == [True, True, False]
        for method in built.key["methods"] if number in (0, 3) else ():
            for arm in ("plain", "osp"):
                options = {"method": method, "osp": arm == "osp", "scale": "minmax"}
                expected = explainer.explain(sample.image, photo["prompts"], **options).grids
                found = maps_of(built, number, method=method, arm=arm)
                expected = F.interpolate(expected[None], found.shape[1:], mode="bilinear")[0]
                np.testing.assert_allclose(found, expected, atol=0.003)


def test_the_page_names_no_method_arm_file_or_absent_prompt(built):
    words = built.html.replace(part(built, "grids"), "").replace(part(built, "thumbnails"), "")
    words = re.sub(r"sha256-\S+", "", words).lower()
    assert re.findall(r"densecam|legrad|siglip|\bosp\b|\barm\b|(?<!/)plain|\.png", words) == []
    content = json.loads(part(built, "content"))
    assert [each[2] for each in content["photos"]] == [
        p["prompts"][:2] for p in built.key["photos"]
    ]
    assert len(part(built, "thumbnails").split()) == 6
    assert len({len(each) for each in part(built, "grids").split()}) == 1
    arms = "".join(each["arm"][0] for each in built.key["maps"] if each["arm"])
    assert 15 < len(re.findall("p+|o+", arms)) < 35  # neither sorted nor alternating


def test_the_check_and_the_tutorial_come_from_the_labels(built, coco):
    key, dataset = built.key, open_dataset(coco)
    lessons = json.loads(part(built, "content"))["lessons"]
    assert [key["maps"][number]["prompt"] == 2 for number in lessons] == [False, True]
    for number in (key["check"], *lessons):
        shown, grid = key["maps"][number], grids(built)[number]
        photo = key["photos"][shown["photo"]]
        masks = dataset.load(photo["image"]).masks
        peak = (np.array(np.unravel_index(grid.argmax(), grid.shape)) + 0.5) / grid.shape
        under = [masks[name][tuple((peak * (36, 48)).astype(int))] for name in photo["prompts"][:2]]
        assert under == [shown["prompt"] == 0, shown["prompt"] == 1]
    for own in key["lists"]:
        assert key["check"] in [entry // 2 for entry in own[1:-1]]
        photos = [key["maps"][n]["photo"] for n in (lessons[0], *(entry // 2 for entry in own))]
        assert sorted(photos) == list(range(6))


def test_calibration_dims_both_arms_alike_with_the_papers_dictionary(
    explainer, tmp_path, monkeypatch
):
    def apply_with_rivals(plan, *arguments, apply=Plan.apply):
        """Random weights see nothing, so presence is planted: distractors halve it."""
        maps = apply(plan, *arguments)
        maps.scores.presence.fill_(0.5 if plan.settings.osp else 1)
        return maps

    monkeypatch.setattr(Plan, "apply", apply_with_rivals)
    dataset = open_dataset(write_coco(tmp_path, images=4))
    study = build(explainer, dataset, scale="calibrated", minimal_dictionary=True)
    image, prompts = study.key["photos"][0].values()
    osp = OSP({prompt: [other for other in prompts if other != prompt] for prompt in prompts})
    with_osp, plain = (
        explainer.explain(dataset.load(image).image, prompts, osp=each).grids
        for each in (osp, False)
    )
    np.testing.assert_allclose(maps_of(study, 0, arm="osp"), with_osp, atol=0.003)
    np.testing.assert_allclose(maps_of(study, 0, arm="plain"), plain / 2, atol=0.003)
    assert plain.max() == 1


def test_which_photos_are_left_out(explainer, tmp_path):
    folder = write_coco(tmp_path, images=8)
    content = json.loads((folder / "instances.json").read_text())
    first = content["annotations"]
    first[1]["segmentation"] = first[0]["segmentation"]  # two classes on the same pixels
    first[3]["category_id"] = first[2]["category_id"]  # one class
    (folder / "instances.json").write_text(json.dumps(content))
    shutil.copy(folder / "images/0003.png", folder / "images/0004.png")
    tuned = {digest(open_dataset(folder).load("0002.png").image): "elsewhere.png"}
    preset = replace(open_preset("default"), tuned_images=tuned)
    study, again, other = (build(explainer, folder, preset=preset, seed=s) for s in (0, 0, 1))
    counts = {"used": 4, "unreadable": 0, "tuned_on": 1, "without_a_pair": 2, "repeated": 1}
    assert study.key["images"] == {"in_dataset": 8, **counts}
    assert min(photo["image"] for photo in study.key["photos"]) >= "0003.png"
    assert study.html == again.html
    assert study.key["study"] != other.key["study"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"osp": False}, "with and without OSP"),
        ({"scale": "raw"}, "minmax or calibrated"),
        ({"threshold": 0.5}, "leave out threshold"),
        ({"osp": OSP(["dog"]), "minimal_dictionary": True}, "not both"),
        ({"participants": 10**6}, "the limit is 5,000"),
        ({"photos": 0}, "photos must be"),
        ({"trials": 6}, "there are 4 besides"),
        ({"coverage": (0.9, 0.95)}, r"suits a study \(6 without a pair\)"),
    ],
)
def test_refusals_need_no_model(coco, options, message):
    with pytest.raises(UnghostError, match=message):
        build(None, coco, **options)


def test_the_command_never_replaces_a_study(run_cli, model_folder, tmp_path):
    arguments = ("study", "build", write_coco(tmp_path / "coco", 4), "--model", model_folder)
    done = run_cli(*arguments, "--participants", 5, "--preset", "paper")
    assert (done.status, "numbers 1 to 6 in order" in done.out) == (0, True)
    before = {path.name: path.read_bytes() for path in (tmp_path / "unghost-study").iterdir()}
    assert sorted(before) == ["user-study-key.json", "user-study.html"]
    assert json.loads(before["user-study-key.json"])["methods"] == ["legrad"]
    assert "already exists" in run_cli(*arguments).err
    assert before == {
        path.name: path.read_bytes() for path in (tmp_path / "unghost-study").iterdir()
    }
