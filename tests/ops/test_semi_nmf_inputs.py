"""What `ops.semi_nmf` and its encoder accept, and how they refuse the rest."""

import pytest
import torch

from ops.semi_nmf_oracle import residuals
from unghost import ops
from unghost._utils.errors import UnghostError
from unghost.ops.bags import Bags

BAGS = residuals(12, 8)[0].view(2, 6, 8)
LABELS = torch.zeros(2, 6, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"bags": BAGS[0]}, "shape"),
        ({"bags": BAGS.long()}, "dtype"),
        ({"bags": []}, "empty"),
        ({"bags": [BAGS[0], None]}, r"bags\[1\] is a NoneType"),
        ({"bags": [BAGS[0], BAGS[1, :, :3]]}, "one d"),
        ({"bags": [BAGS[0], BAGS[1] * torch.nan]}, r"bags\[1\] holds NaN"),
        ({"bags": BAGS.clamp_max(0) - torch.inf}, "infinity"),
        ({"rank": 0}, "rank"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": torch.nan}, "tol"),
        ({"l1": -1}, "l1"),
        ({"l1": [1.0]}, "1 values for 2 bags"),
        ({"l1": torch.ones(2, 2)}, r"l1\[0\]"),
        ({"seed": -1}, "seed"),
        ({"init": "random"}, "init needs"),
        ({"init": LABELS + 2}, "label out of range"),
        ({"init": LABELS[:, :5]}, r"labels \[6\]"),
        ({"init": -torch.ones(2, 6, 2)}, "negative"),
        ({"backend": "cuda"}, "cannot read"),
    ],
)
def test_a_mistake_is_named_in_one_line(arguments, cause):
    with pytest.raises(UnghostError, match=cause) as error:
        ops.semi_nmf(**{"bags": BAGS, **arguments})
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("atoms", "cause"),
    [
        (torch.ones(2, 7), "one d"),
        (torch.ones(3, 2, 8), "3 dictionaries"),
        (torch.ones(0, 8), "number of atoms"),
        (torch.full((2, 8), torch.nan), "NaN"),
    ],
)
def test_wrong_atoms_are_named(atoms, cause):
    with pytest.raises(UnghostError, match=cause):
        ops.semi_nmf_encode(BAGS, atoms)


def test_freed_memory_is_not_read():
    bags = BAGS.clone()
    bags.untyped_storage().resize_(0)
    with pytest.raises(UnghostError, match="no memory"):
        ops.semi_nmf(bags)


@pytest.mark.parametrize(
    "bags",
    [
        BAGS.mT.contiguous().mT,
        BAGS[:1].expand(3, -1, -1),
        torch._neg_view(BAGS),
        BAGS.bfloat16(),
        BAGS.clone().requires_grad_(),
    ],
    ids=["strided", "expanded", "negated", "bfloat16", "grad"],
)
def test_views_and_half_precision_match_a_plain_copy(bags):
    plain = torch.tensor(bags.tolist())
    with torch.autocast("cpu"):
        fit = ops.semi_nmf(bags, max_iter=3)
        codes = ops.semi_nmf_encode(bags, fit.atoms)
    assert torch.equal(fit.codes, ops.semi_nmf(plain, max_iter=3).codes)
    assert torch.equal(codes, ops.semi_nmf_encode(plain, fit.atoms))
    assert not fit.codes.requires_grad


def test_inputs_are_left_unchanged():
    bags, init = BAGS.clone(), torch.ones(2, 6, 2).cumsum(2).cumprod(1)
    before = init.clone()
    ops.semi_nmf(bags, init=init, max_iter=2)
    assert torch.equal(bags, BAGS)
    assert torch.equal(init, before)


@pytest.mark.parametrize("shape", [(0, 6, 8), (2, 0, 8)])
def test_no_rows(shape):
    fit = ops.semi_nmf(torch.zeros(shape), 3)
    assert fit.codes.shape == ops.semi_nmf_encode(torch.zeros(shape), fit.atoms).shape
    assert (fit.codes.shape, fit.atoms.shape) == ((*shape[:2], 3), (shape[0], 3, 8))


def test_an_overwhelming_penalty_gives_zeros(backend):
    fit = backend.semi_nmf(BAGS, l1=1e300)
    assert not fit.codes.any()
    assert torch.allclose(fit.loss.cpu(), BAGS.square().sum((1, 2)))


def test_chunks_stay_within_their_budget(monkeypatch):
    monkeypatch.setattr("unghost.ops.bags._CPU_CHUNK_FLOATS", 250)
    bags = Bags([BAGS[0]] * 4 + [torch.ones(50, 8), BAGS[0]])
    assert [chunk.sizes for chunk in bags.chunks(torch.float32, 2)] == [[6, 6, 6], [6], [50], [6]]
