import os
import time

import numpy as np
import pytest
from PIL import Image

from support.scripted_lvlm import NAMES, ScriptedLVLM, scene
from unghost import UnghostError, UnghostWarning, concepts
from unghost.concepts import discovery
from unghost.concepts.crops import Cropper, Original, grid, survey
from unghost.concepts.work import open_work
from unghost.data.images import digest
from unghost.data.sources import open_images


def test_the_papers_window_gives_six_crops():
    corners = [(x, y) for y in (0, 175) for x in (0, 150, 300)]
    assert grid(500, 375, 12) == [(x, y, x + 200, y + 200) for x, y in corners]


@pytest.mark.parametrize("size", [(640, 427), (375, 500), (32, 32), (1, 1), (2, 3), (900, 7)])
def test_the_grid_covers_the_image_with_squares(size):
    covered = np.zeros(size, bool)
    for left, top, right, bottom in grid(*size, 1000):
        assert covered[left:right, top:bottom].shape == (right - left,) * 2
        covered[left:right, top:bottom] = True
    assert covered.all()


def test_a_thin_image_is_sampled_from_end_to_end():
    tops = [box[1] for box in grid(1, 1000, 4)]
    assert tops == pytest.approx([125, 375, 625, 875], abs=2)


def test_a_photo_that_is_replaced_at_the_same_size_and_time_is_read_again(tmp_path):
    with open_work(None) as work:
        for colour in ("red", "blue"):
            (photo := Image.new("RGB", (8, 8), colour)).save(path := tmp_path / "a.bmp")
            os.utime(path, (0, 0))  # as an archive with fixed times leaves it
            time.sleep(0.06)  # a tick of the file system's clock
            (original,), _ = survey(open_images(tmp_path), work)
            assert original.digest == digest(photo)


class Triangles:
    """Proposes a triangle at each side of a scene."""

    fingerprint = "triangles"

    def __init__(self, count=2):
        self.count, self.calls = count, 0

    def masks(self, image, most):
        self.calls += 1
        masks = np.zeros((2, 38, 50), bool)
        masks[0, 10:22, 2:14] = masks[1, 10:22, 37:49] = np.tri(12, dtype=bool)
        return list(masks[: min(most, self.count)])


def cut_outs(seed):
    image = scene(0, "cat", "dog")
    with open_work(None) as work:
        cropper = Cropper(work, Triangles(), None, seed, wholes=False)
        crops = cropper.crops(Original("a", lambda: image, digest(image)))
        return np.asarray(image), crops, [np.asarray(cropper.draw(crop)) for crop in crops]


def test_a_region_keeps_its_pixels_on_a_background_of_its_own():
    image, crops, (first, second) = cut_outs(0)
    inside = np.pad(np.tri(12, dtype=bool), 1)
    assert crops[0].box == (1, 9, 15, 23)
    assert (first[inside] == image[9:23, 1:15][inside]).all()
    for other in (image[9:23, 1:15], second, cut_outs(1)[2][0]):
        assert (first[~inside] != other[~inside]).mean() > 0.9
    assert (cut_outs(0)[2][0] == first).all()


def test_sam_runs_once_per_image_and_its_work_is_kept_apart(scenes, tmp_path, monkeypatch):
    sam = Triangles()
    monkeypatch.setattr(discovery, "load_segmenter", lambda **_: sam)

    def run(**options):
        model = ScriptedLVLM()
        made = concepts.discover(scenes, model, concepts=NAMES, work=tmp_path, **options)
        counts = [(c["positives"], c["negatives"]) for c in made.to_dict()["concepts"]]
        return counts, len(model.looked), sam.calls

    # The six whole images and the grey picture are looked at once, whatever the crops.
    counts = [(3 + 3, 9 + 3), (3 + 3, 9 + 3), (2 + 2, 10 + 4)]
    assert run(crops="sam") == (counts, 12 + 7, 6)
    assert run(crops="sam") == (counts, 0, 6)
    assert run(crops="sam", seed=1) == (counts, 12, 12)
    assert run() == ([(9, 33), (9, 33), (6, 36)], 36, 12)


def test_images_without_regions_are_reported(scenes, monkeypatch):
    monkeypatch.setattr(discovery, "load_segmenter", lambda **_: Triangles(0))
    with pytest.raises(UnghostError, match="SAM found no region"):
        concepts.discover(scenes, ScriptedLVLM(), concepts=NAMES, crops="sam", contrast=False)


def test_what_the_model_sees_in_sams_backgrounds_is_no_concept(scenes, monkeypatch):
    class Fanciful(ScriptedLVLM):
        """It sees a texture everywhere, and a dark background beside any object."""

        def reply(self, shown, text):
            if text.startswith("Identify"):
                return f"texture, dark background, {super().reply(shown, text)}"
            if "texture" in text or ("background" in text and shown):
                return "Yes."
            return super().reply(shown, text)

    monkeypatch.setattr(discovery, "load_segmenter", lambda **_: Triangles())
    with pytest.warns(UnghostWarning, match="2 of 5 concepts .* artificial background"):
        made = concepts.discover(scenes, Fanciful(), crops="sam")
    assert (set(made.names), set(made.missing)) == (set(NAMES), {"texture", "dark background"})
    assert "texture" in concepts.discover(scenes, Fanciful()).names
