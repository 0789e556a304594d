"""The default method against plain autograd through the library's own forward pass."""

import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter

from support.tiny_lvlms import BUILDERS, library_inputs
from support.tiny_models import photo
from unghost import ChatExplainer, UnghostError

IMAGE = photo(3, 56, 56)
CONNECTORS = {
    "smolvlm": "connector",
    "llava": "multi_modal_projector",
    "gemma3": "multi_modal_projector",
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return cache(lambda kind: BUILDERS[kind](tmp_path_factory.mktemp("lvlm")))


def cosines(model, processor, connector):
    """Of each patch, for "cat"."""
    before, inputs = (
        library_inputs(processor, IMAGE, "Describe the image.", f"The image shows a{end}")
        for end in ("", " cat")
    )
    ids, first = inputs["input_ids"][0], before["input_ids"].shape[1]
    first += processor.tokenizer.decode(ids[first]).strip() == ""  # a lone space
    seen = {}

    def fade(module, args, features):
        seen.update(patches=args[0], features=features)
        mean = features.mean(-2, keepdim=True)
        return mean + 0.4 * (features - mean)

    with (
        getattr(model.model, connector).register_forward_hook(fade),
        model.get_decoder().layers[1].register_forward_pre_hook(lambda _, x: seen.update(at=x[0])),
    ):
        logits = model(**inputs).logits[0]
    score = sum(logits[i - 1, ids[i]] - logits[i - 1].mean() for i in range(first, len(ids)))
    (gradient,) = torch.autograd.grad(score, seen["at"], retain_graph=True)
    shift = gradient[0, ids == model.config.image_token_id].mean(0)
    (direction,) = torch.autograd.grad((seen["features"] @ shift).sum(), seen["patches"])
    return F.cosine_similarity(seen["patches"][0].detach().double(), direction[0].mean(0)[None])


@pytest.mark.parametrize("kind", CONNECTORS)
def test_the_map_is_each_patchs_cosine_with_the_subjects_direction(built, kind):
    model, processor = built(kind)
    grid = cosines(model, processor, CONNECTORS[kind])
    side = math.isqrt(len(grid))
    grid = (grid - grid.mean()).view(side, side)
    grid = torch.tensor(gaussian_filter(grid, 0.055 * side, mode="constant", truncate=8))
    result = ChatExplainer.from_model(model, processor).explain(IMAGE, answer="A dog, a black cat.")
    phrase = result.phrase("cat")
    expected = ((grid - grid.min()) / (grid.max() - grid.min())) ** 3 * phrase.grounding
    torch.testing.assert_close(phrase.grid, expected.float(), atol=1e-3 * phrase.grounding, rtol=0)


def test_the_score_is_the_models_own_yes_less_its_bias(built):
    chat = ChatExplainer.from_model(*built("smolvlm"))
    asked, default = (
        chat.explain(IMAGE, answer="A black cat.", method=method).phrases[0].grounding
        for method in ("ask", "probe")
    )
    assert default / (1 - default) == pytest.approx(asked / (1 - asked) / math.e)


def test_frozen_weights_give_the_same_map(built):
    model, processor = built("smolvlm")
    chat = ChatExplainer.from_model(model, processor)
    expected = chat.explain(IMAGE, answer="a cat").phrases[0].grid
    model.requires_grad_(False)
    try:
        torch.testing.assert_close(chat.explain(IMAGE, answer="a cat").phrases[0].grid, expected)
    finally:
        model.requires_grad_(True)


def test_a_model_that_is_loaded_in_inference_mode(built, tmp_path):
    model, processor = built("smolvlm")
    expected = ChatExplainer.from_model(model, processor).explain(IMAGE, answer="a cat").phrases[0]
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    with torch.inference_mode():
        ours = ChatExplainer.from_pretrained(tmp_path, device="cpu")
        users = ChatExplainer.from_model(type(model)(model.config), processor)
    torch.testing.assert_close(ours.explain(IMAGE, answer="a cat").phrases[0].grid, expected.grid)
    with pytest.raises(UnghostError, match="load it outside that mode"):
        users.explain(IMAGE, answer="a cat")
