import copy

import pytest
import torch

from support.tiny_models import BUILDERS, photo
from unghost import Explainer


def similarity(encoder):
    return Explainer(encoder).explain(photo(), "cat", osp=False, tiles=1).similarity


@pytest.mark.parametrize("kind", BUILDERS)
def test_only_the_copys_vision_matrices_change(tiny, kind):
    model = copy.deepcopy(tiny(kind).model)
    encoder = Explainer.from_model(model, tiny(kind).processor).adapter
    before, expected = copy.deepcopy(model.state_dict()), similarity(encoder)
    random_state = torch.get_rng_state()

    noise = encoder.with_random_vision(0)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert encoder.model is model
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(similarity(encoder), expected)
    changed = {n for n, w in noise.model.named_parameters() if not torch.equal(w, before[n])}
    vision = {name for name in before if name.startswith(("vision_model.", "visual"))}
    assert changed == {n for n, w in model.named_parameters() if n in vision and w.ndim > 1}
    assert not torch.allclose(similarity(noise), expected)


def test_the_seed_decides_the_noise(tiny):
    encoder = tiny("transformers-clip").explainer.adapter
    first, again, other = (similarity(encoder.with_random_vision(seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
