from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from support.browser import chromium_page
from support.tiny_datasets import write_coco
from support.written_runs import read_csv, write_run
from unghost.report.page import write_report


@pytest.fixture(scope="module")
def _page():
    with chromium_page(viewport={"width": 1280, "height": 900}) as page:
        page.set_default_timeout(15_000)
        yield page


@pytest.fixture
def visit(_page):
    """Open a report. The test fails if the page logs an error or asks for anything outside."""

    def open_(path, view=""):
        _page.goto("about:blank")
        _page.goto(f"{path.as_uri()}#{view}")
        return _page

    _page.errors.clear()
    _page.set_viewport_size({"width": 1280, "height": 900})
    yield open_
    assert (_page.errors, _page.outside_requests) == ([], [])


@pytest.fixture
def small(tmp_path):
    """Four grey photos and three prompts, with numbers that can be checked by eye."""
    sizes = {"wide.png": (300, 100), "tall.png": (100, 300), "Café.png": (90, 90)}
    sizes["<img src=x onerror=alert(1)>.png"] = (120, 90)
    (root := tmp_path / "photos").mkdir()
    for name, size in sizes.items():
        Image.new("RGB", size, (128, 128, 128)).save(root / name)
    prompts = ["cat", "dog", "</script><h1>{{ 7 * 7 }}<!--"]
    scores = [[1.0, 0.7, 0.01], [0.99, 0.9, 0.02], [0.6, 0.1, 0.03], [0.2, 0.45, 0.8]]
    labelled = [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 1]]

    def write(labelled=labelled, **options):
        return write_run(tmp_path / "run", root, list(sizes), prompts, scores, labelled, **options)

    def report(**options):
        return write_report(write(**options))

    return SimpleNamespace(root=root, images=[*sizes], prompts=prompts, write=write, report=report)


@pytest.fixture(scope="session")
def evaluated(tiny, tmp_path_factory):
    from unghost.evaluation import evaluate

    folder = tmp_path_factory.mktemp("evaluated")
    coco = write_coco(folder / "coco", images=4)
    result = evaluate(tiny("transformers-siglip").explainer, coco, scale="minmax")
    result.save(folder / "out")
    return SimpleNamespace(result=result, folder=folder / "out", coco=coco)


@pytest.fixture
def download():
    """Press a button, and give the file's name and its rows."""

    def download(button):
        with button.page.expect_download() as started:
            button.click()
        return started.value.suggested_filename, read_csv(started.value.path())

    return download


@pytest.fixture
def many(tmp_path):
    """Forty photos and five prompts at random. `write` takes any part of them."""
    images = [f"{n:02}.png" for n in range(38)] + ["=1+1.png", 'Café, "猫".png']
    (root := tmp_path / "many").mkdir()
    for number, name in enumerate(images):
        Image.new("RGB", (16, 12), (6 * number, 90, 90)).save(root / name)
    prompts, rng = ["cat", "dog", "@SUM(A1)", "../犬,\nbig", "owl"], np.random.default_rng(0)
    scores = rng.random((40, 5), np.float32)
    scores[0, :2] = np.nextafter(np.float32(0.5), np.float32(0)), 0.5
    labelled = rng.choice([0, 1, np.nan], (40, 5), p=[0.6, 0.3, 0.1])
    labelled[0, :2], labelled[-2:] = (1, 0), scores[-2:] < 0.5
    given = {"images": images, "prompts": prompts, "scores": scores, "labelled": labelled}

    def write(name="run", **options):
        return write_run(tmp_path / name, **{"root": root, "classes": prompts} | given | options)

    return SimpleNamespace(root=root, write=write, **given)
