import os
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from support.tiny_models import photo
from support.tiny_scorers import SAM_SIDE, save_tiny_sam
from unghost import UnghostError
from unghost.models.auxiliary.sam import Segmenter, load_segmenter


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_sam(tmp_path_factory.mktemp("sam"))


def box(left, top, right, bottom):
    mask = np.zeros((50, 100), bool)
    mask[top:bottom, left:right] = True
    return mask


class Scripted(Segmenter):
    """Proposes the same (box, logit, IoU) regions for every point."""

    def __init__(self, proposals):
        super().__init__(torch.nn.Linear(1, 1), 100, "scripted")
        self.logits = torch.full((len(proposals), 100, 100), -9.0)
        for logits, (mask, logit, _) in zip(self.logits, proposals, strict=True):
            logits[:50][torch.from_numpy(mask)] = logit
        self.ious = torch.tensor([iou for *_, iou in proposals])
        self.encoded, self.points = 0, []

    def _encode(self, pixels):
        self.encoded += 1

    def _decode(self, embedding, points):
        self.points += points.tolist()
        return self.logits[None], self.ious[None]


def test_keeps_whole_objects_and_puts_the_backdrop_last():
    large, small, sky = box(5, 20, 35, 45), box(40, 20, 55, 35), box(0, 0, 100, 15)
    segmenter = Scripted(
        [
            (sky, 9, 0.99),
            (small, 9, 0.99),
            (box(10, 25, 20, 35), 9, 1.0),  # a part
            (box(5, 20, 35, 44), 9, 0.88),  # a near-duplicate
            (large, 9, 0.9),
            (box(60, 20, 75, 45), 9, 0.5),  # poor
            (box(80, 20, 95, 45), 0.5, 0.99),  # unstable
            (box(45, 40, 48, 43), 9, 0.99),  # a speck
            (box(1, 1, 99, 49), 9, 0.99),  # the whole image
        ]
    )
    image = Image.new("RGB", (100, 50))
    np.testing.assert_array_equal(segmenter.masks(image, 9), [large, small, sky])
    assert segmenter.encoded == 1
    np.testing.assert_allclose(np.mean(segmenter.points, axis=0), (50, 25), rtol=1e-5)
    np.testing.assert_array_equal(segmenter.masks(image, 1), [large])
    (doubled,) = segmenter.masks(image.resize((200, 100)), 1)
    assert (doubled != large.repeat(2, 0).repeat(2, 1)).sum() <= 4  # rounded corners
    with pytest.raises(UnghostError, match="number of regions"):
        segmenter.masks(image, 0)


@pytest.mark.parametrize("size", [(48, 36), (90, 120)])
def test_masks_are_those_of_the_library_pipeline(folder, size):
    image, segmenter = photo(1, *size), load_segmenter(folder, device="cpu")
    masks = segmenter.masks(image, 3)
    assert masks
    np.testing.assert_array_equal(masks, segmenter.masks(image, 3))

    processor = transformers.SamProcessor(
        transformers.SamImageProcessor(
            size={"longest_edge": SAM_SIDE}, pad_size={"height": SAM_SIDE, "width": SAM_SIDE}
        )
    )
    across, down = (7, 5) if size[0] > size[1] else (5, 7)
    points = [
        [[(x + 0.5) * size[0] / across, (y + 0.5) * size[1] / down]]
        for x in range(across)
        for y in range(down)
    ]
    inputs = processor(image, input_points=[points], return_tensors="pt")
    with torch.no_grad():
        logits = transformers.SamModel.from_pretrained(folder)(
            inputs["pixel_values"], inputs["input_points"].float()
        ).pred_masks
    sizes = inputs["original_sizes"], inputs["reshaped_input_sizes"]
    proposed = processor.post_process_masks(logits, *sizes)[0].flatten(0, 1).numpy()
    for mask in masks:
        assert mask.dtype == bool
        assert (proposed != mask).mean((1, 2)).min() < 0.01


@pytest.mark.parametrize("size", [(1, 1), (300, 1), (2, 300)])
def test_slivers(folder, size):
    masks = load_segmenter(folder).masks(photo(0, *size).convert("L"), 3)
    assert all(mask.shape == size[::-1] and 0 < mask.mean() < 1 for mask in masks)


def test_fingerprint_and_damaged_folders(tmp_path):
    before = load_segmenter(save_tiny_sam(tmp_path)).fingerprint
    assert load_segmenter(tmp_path).fingerprint == before
    file = tmp_path / "model.safetensors"
    weights = {key: 2 * value for key, value in load_file(file).items()}
    save_file(weights, file)
    os.utime(file, (1, 1))
    assert load_segmenter(tmp_path).fingerprint != before
    del weights["vision_encoder.pos_embed"]
    save_file(weights, file)
    with pytest.raises(UnghostError, match="lacks 1 weights"):
        load_segmenter(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "clip"}')
    with pytest.raises(UnghostError, match="'clip'"):
        load_segmenter(tmp_path)


def tiny_original(width):
    from segment_anything import modeling

    decoder = modeling.MaskDecoder(
        transformer_dim=32, transformer=modeling.TwoWayTransformer(1, 32, 2, 32)
    )
    encoder = modeling.ImageEncoderViT(SAM_SIDE, embed_dim=width, depth=0, out_chans=32)
    with torch.no_grad():
        for head in decoder.output_hypernetworks_mlps:
            head.layers[-1].weight.mul_(1e4)
        decoder.iou_prediction_head.layers[-1].bias.fill_(1)
    return modeling.Sam(encoder, modeling.PromptEncoder(32, (4, 4), (SAM_SIDE,) * 2, 4), decoder)


@pytest.mark.parametrize(
    ("size", "width", "file"),
    [("vit_b", 768, "a.pth"), ("vit_l", 1024, "a.safetensors"), ("vit_h", 1280, "a.pt")],
)
def test_original_checkpoints(tmp_path, monkeypatch, size, width, file):
    library = pytest.importorskip("segment_anything")
    monkeypatch.setattr(library, "sam_model_registry", {size: partial(tiny_original, width)})
    torch.manual_seed(0)
    model, path, pickled = tiny_original(width), tmp_path / file, "safetensors" not in file
    save = torch.save if pickled else save_file
    save(model.state_dict(), path)
    image = photo(0, SAM_SIDE, SAM_SIDE)
    masks = load_segmenter(path, device="cpu", allow_pickle=pickled).masks(image, 2)
    assert masks

    predictor = library.SamPredictor(model)
    predictor.set_image(np.array(image))
    steps = (np.arange(6) + 0.5) * SAM_SIDE / 6
    proposed = np.concatenate(
        [predictor.predict(np.array([[x, y]]), np.ones(1))[0] for x in steps for y in steps]
    )
    assert all((proposed != mask).mean((1, 2)).min() < 0.001 for mask in masks)

    for weights, message in [
        ({"image_encoder.pos_embed": model.image_encoder.pos_embed.data}, "that fits SAM"),
        ({**model.state_dict(), "hq_token": torch.ones(1)}, "hq_token"),
    ]:
        save(weights, path)
        with pytest.raises(UnghostError, match=message):
            load_segmenter(path, allow_pickle=pickled)


def test_files_that_are_refused(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pth")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pth")
    (tmp_path / "empty.pth").touch()
    (tmp_path / "text.safetensors").write_text("Not found")
    with pytest.raises(UnghostError, match="allow_pickle"):
        load_segmenter(tmp_path / "other.pth")
    for file, message in [
        ("other.pth", "not a segment-anything checkpoint"),
        ("module.pth", "more than weights"),
        ("empty.pth", "damaged"),
        ("text.safetensors", "Could not load"),
        ("absent.pth", "does not exist"),
    ]:
        with pytest.raises(UnghostError, match=message):
            load_segmenter(tmp_path / file, allow_pickle=True)
