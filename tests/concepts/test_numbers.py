"""The decomposers and the metrics, against their definitions."""

from itertools import permutations

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support.scripted_lvlm import HEAD, WIDTH, ScriptedLVLM
from unghost.concepts.decomposers import DECOMPOSERS, Decomposer
from unghost.concepts.metrics import concept_curves, instability, overlap, zero_codes
from unghost.concepts.pipelines import positive_basis


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def decompose(name, bag, rank):
    return Decomposer(name, l1=0.1, seed=0, device=bag.device)([bag], rank)[0]


@pytest.mark.parametrize("name", ["semi-nmf", "sae"])
def test_planted_atoms_are_recovered_with_sparse_codes(name):
    planted, labels = torch.linalg.qr(normal(16, 3)).Q.T, torch.arange(60) % 3
    bag = 50 * planted[labels] + 0.5 * normal(60, 16, seed=1)
    codes, atoms = decompose(name, bag, 3)
    cosines, matches = (planted @ atoms.T).max(1)
    assert cosines.tolist() == pytest.approx([1] * 3, abs=0.02)
    # The penalty takes a tenth of the norm off each code.
    torch.testing.assert_close(codes, 45.0 * F.one_hot(matches[labels]), atol=4, rtol=0)


def test_simple_takes_the_longest_rows():
    bag = torch.tensor([[1.0, 0], [0, 4], [3, 0]])
    codes, atoms = decompose("simple", bag, 2)
    assert atoms.tolist() == [[0, 1], [1, 0]]
    np.testing.assert_allclose(codes, 1 / (1 + np.array([[17**0.5, 2], [0, 5], [5, 0]])), 1e-6)


@pytest.mark.parametrize("name", DECOMPOSERS)
@pytest.mark.parametrize("value", [0.0, 2.0])
def test_a_flat_bag_gives_no_nan(name, value):
    codes, atoms = decompose(name, torch.full((3, 4), value), 2)
    assert codes.isfinite().all()
    assert atoms.isfinite().all()


def test_the_positive_basis_goes_by_top_crops_and_not_by_size():
    codes, present = torch.tensor([[5.0, 1], [5, 1], [9, 0], [9, 0]]), torch.arange(4) < 2
    assert positive_basis(codes, present) == 1
    assert positive_basis(codes.flip(1), present) == 0
    assert positive_basis(torch.tensor([[1.0, 2], [0, 0]]), torch.tensor([True, False])) == 1


def test_sparsity_is_relative_to_the_largest_code():
    codes = torch.tensor([[1.0, 0], [0.0009, 0.0011]])
    assert zero_codes(codes) == zero_codes(1000 * codes) == 2


def test_stability_takes_the_best_matching():
    first, second = (F.normalize(normal(4, 6, seed=seed), dim=1) for seed in (0, 1))
    costs = [1 - (first * second[list(p)]).sum(1).mean() for p in permutations(range(4))]
    assert instability(first, second) == pytest.approx(float(min(costs)), abs=1e-6)


def test_overlap_is_over_ordered_pairs_of_top_words():
    words = [list("abcdefghijz"), list("abz"), list("z"), []]
    tops = [set(each[:10]) for each in words[:3]]
    shares = [len(a & b) / len(a) for a, b in permutations(tops, 2)]
    assert overlap(words) == pytest.approx(np.mean(shares))
    assert overlap([["a"], []]) is None


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_curves_match_a_plain_loop(mode):
    with mode():
        residual, vectors = 3 * normal(WIDTH), F.normalize(normal(5, WIDTH, seed=1), dim=1)
        curves = concept_curves(ScriptedLVLM(), residual, vectors)
    head, residual, vectors = HEAD.numpy(), residual.numpy(), vectors.numpy()
    token = (head @ residual).argmax()
    order = np.argsort(-np.abs(head[token]))  # a linear head's gradient is its row
    expected = np.zeros((2, 3, 11))
    for rank, i in enumerate(np.argsort(-vectors @ residual)[:3]):
        for step in range(11):
            chosen = np.isin(np.arange(WIDTH), order[: round(WIDTH * step / 10)])
            for curve, kept in enumerate((~chosen, chosen)):
                odds = np.exp(head @ (vectors[i] * np.linalg.norm(residual) * kept))
                expected[curve, rank, step] = odds[token] / odds.sum()
    np.testing.assert_allclose(curves, expected, atol=1e-5)
