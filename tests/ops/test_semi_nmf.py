"""What `ops.semi_nmf` and its encoder compute, on every back end."""

from importlib import import_module
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

from ops.semi_nmf_oracle import assert_near, ding, residuals
from unghost import ops

SEMI_NMF = import_module("unghost.ops.semi_nmf")  # `ops.semi_nmf` is the function


def squared_error(bag, codes, atoms):
    return float((bag.double() - codes.cpu().double() @ atoms.cpu().double()).square().sum())


def assert_same_fit(fit, index, alone):
    assert torch.equal(fit.codes[index], alone.codes[0])
    for field in ("atoms", "loss", "iterations", "converged"):
        assert torch.equal(getattr(fit, field)[index], getattr(alone, field)[0])


@pytest.mark.parametrize(
    ("size", "dim", "rank", "l1"),
    [
        (75, 291, 2, 0),
        (67, 37, 2, 5),
        (9, 5, 1, 2),
        (70, 45, 5, 1),
        (1100, 5, 2, 1),  # more tiles than a warp has lanes
        (40, 50, 34, 0),  # and more atoms
        (9, 4096, 2, 0),  # the largest block
        (5, 4100, 2, 1),
        (3, 8200, 2, 0),
    ],
)
def test_follows_the_update_rule(backend, size, dim, rank, l1):
    bag, labels, _ = residuals(size, dim, rank=rank)
    steps = 1 if backend.emulated and (max(size, dim) > 1000 or rank > 32) else 3
    fit = backend.semi_nmf(bag[None], rank, init=labels[None], l1=l1, max_iter=steps, tol=0)
    codes, atoms = ding(bag, labels, rank, steps, l1)
    assert_near(fit.codes[0], codes, 2e-5)
    assert_near(fit.atoms[0], atoms, 2e-5)
    assert float(fit.loss) == pytest.approx(squared_error(bag, codes, atoms), rel=1e-4)
    assert (fit.iterations.tolist(), fit.converged.tolist()) == ([steps], [False])


@pytest.mark.parametrize("rank", [2, 3])
def test_an_unaligned_bag_with_few_long_tiles(native, rank, monkeypatch):
    monkeypatch.setattr(SEMI_NMF, "_MOST_TILES", 2)
    bag, labels, _ = residuals(151, 8, rank=rank)
    guard = torch.full((1,), torch.nan)
    shifted = native.move(torch.cat([guard, bag.flatten(), guard]))[1:-1].view_as(bag)
    fit = native.semi_nmf([shifted], rank, init=[labels], max_iter=1)
    codes, atoms = ding(bag, labels, rank, 1)
    assert_near(fit.codes[0], codes, 2e-5)
    assert_near(fit.atoms[0], atoms, 2e-5)


@pytest.mark.parametrize("cosine", [0.6, 0.95])
def test_agrees_with_the_float64_twin_from_the_default_start(backend, cosine):
    bag = residuals(40, 64, cosine=cosine)[0][None]
    options = {"max_iter": 10 if backend.emulated else 150, "tol": 0, "seed": 3}
    fit, exact = backend.semi_nmf(bag, **options), ops.semi_nmf(bag.double(), **options)
    assert (exact.backend, exact.codes.dtype) == ("torch", torch.float64)
    assert_near(fit.codes, exact.codes, 2e-4)
    assert_near(fit.atoms, exact.atoms, 2e-4)
    assert_near(fit.loss, exact.loss, 1e-5)


@pytest.mark.parametrize("rank", [2, 4])
def test_loss_never_rises(backend, rank):
    mixed_signs = torch.randn(20, 24, generator=torch.Generator().manual_seed(0))
    bags = torch.stack([residuals(20, 24, cosine=0.95, noise=0.01)[0], mixed_signs])
    steps = range(1, 4 if backend.emulated else 25)
    losses = [backend.semi_nmf(bags, rank, max_iter=n, tol=0).loss for n in steps]
    assert all((after <= before * (1 + 1e-6)).all() for before, after in pairwise(losses))
    assert (losses[-1] < losses[0]).all()


def test_comes_within_two_percent_of_the_svd(backend):
    if backend.emulated:
        pytest.skip("too many iterations to emulate")
    generator = torch.Generator().manual_seed(0)
    bags = [residuals(200, 96, cosine=c, noise=n)[0] for c in (0.6, 0.95) for n in (0.02, 0.2)]
    for noise in (0.01, 0.01, 0.3):  # here, codes that reach zero must leave it again
        clean = torch.rand(300, 2, generator=generator) @ torch.randn(2, 96, generator=generator)
        bags.append(clean + noise * torch.randn(300, 96, generator=generator))
    fit = backend.semi_nmf(bags, max_iter=200)
    for bag, codes, atoms in zip(bags, fit.codes, fit.atoms, strict=True):
        best = float(torch.linalg.svdvals(bag.double())[2:].square().sum())
        assert squared_error(bag, codes, atoms) <= 1.02 * best
        assert codes.min() >= 0


def test_labels_and_l1_recover_the_atoms_in_order():
    bag, labels, truth = residuals(200, 256, cosine=0.6)
    fit = ops.semi_nmf([bag, bag], init=[labels, labels == 0], l1=5.0)
    assert (fit.atoms[0] @ truth.T).diagonal().min() > 0.99
    assert (fit.atoms[1].flip(0) @ truth.T).diagonal().min() > 0.99


def test_stops_at_the_first_iteration_that_changes_little(backend, monkeypatch):
    monkeypatch.setattr(SEMI_NMF, "_STEPS_PER_CALL", 3)
    bag, labels, _ = residuals(16, 24, cosine=0.6, noise=0.1)
    losses = [squared_error(bag, *ding(bag, labels, 2, n)) for n in range(1, 15)]
    quiet = [before - after <= 0.01 * before for before, after in pairwise(losses)]
    fit = backend.semi_nmf([bag], init=[labels], tol=0.01, max_iter=1 << 30)
    assert (int(fit.iterations), bool(fit.converged)) == (quiet.index(True) + 2, True)


def test_a_bag_ignores_its_company(backend, monkeypatch):
    bags = [residuals(size, 19, seed=n)[0] for n, size in enumerate([70, 1, 9, 9])]
    l1, options = [0.0, 1.0, 2.0, 3.0], {"max_iter": 4, "tol": 0.05}
    together = backend.semi_nmf(bags, l1=l1, **options)
    assert len(set(together.iterations.tolist())) > 1
    monkeypatch.setattr("unghost.ops.bags._CPU_CHUNK_FLOATS", 400)
    monkeypatch.setattr("unghost.ops.bags._CUDA_CHUNK_FLOATS", 400)
    chunked = backend.semi_nmf(bags, l1=torch.tensor(l1), **options)
    encoded = backend.encode(bags, together.atoms, l1=l1)
    for index, bag in enumerate(bags):
        alone = backend.semi_nmf([bag], l1=l1[index], **options)
        assert_same_fit(together, index, alone)
        assert_same_fit(chunked, index, alone)
        assert torch.equal(encoded[index], backend.encode([bag], alone.atoms, l1=l1[index])[0])


def test_the_thread_count_changes_no_bit():
    bags = [residuals(size, 1030)[0] for size in (300, 7, 20, 70)]
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = ops.semi_nmf(bags, max_iter=5)
        torch.set_num_threads(1)
        for index, bag in enumerate(bags):
            assert_same_fit(together, index, ops.semi_nmf([bag], max_iter=5))
    finally:
        torch.set_num_threads(before)


def test_the_seed_alone_fixes_the_start():
    bags, state = residuals(60, 16, rank=6, noise=1)[0][None], torch.get_rng_state()
    first, again, other = (ops.semi_nmf(bags, 4, max_iter=2, seed=s).atoms for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_default_start_finds_separate_clusters():
    bag, labels, _ = residuals(90, 64, rank=3, cosine=0.95, noise=0.01)
    bag = 50 * torch.nn.functional.normalize(bag)
    found = ops.semi_nmf([bag], 3, max_iter=1).atoms[0].double()
    assert torch.cdist(ding(bag, labels, 3, 1)[1], found).amin(1).max() < 1e-4


@pytest.mark.parametrize("rank", [2, 5])
def test_degenerate_bags_are_fitted_exactly(backend, rank):
    rows = residuals(2, 12)[0]
    bags = [rows[:0], torch.zeros(4, 12), rows[:1], rows[:1].expand(7, -1), rows]
    fit = backend.semi_nmf(bags, rank)
    assert fit.converged.all()
    for bag, codes, atoms, live in zip(bags, fit.codes, fit.atoms, [0, 0, 1, 1, 2], strict=True):
        assert sorted(atoms.norm(dim=1).tolist()) == pytest.approx([0] * (rank - live) + [1] * live)
        assert not codes[:, ~atoms.any(1)].any()
        assert squared_error(bag, codes, atoms) < 1e-7


def test_dependent_and_unused_starts_give_zero_atoms(backend):
    bag, labels, _ = residuals(12, 10)
    codes = torch.eye(2)[labels] + 0.2
    repeated = torch.stack([codes[:, 0] * 1e30, codes[:, 0] * 3, codes[:, 1] * 1e-30], 1)
    fit = backend.semi_nmf([bag, bag], 3, init=[repeated, labels * 2], max_iter=1)
    for atoms in fit.atoms:
        assert_near(atoms[::2], ding(bag, labels, 2, 1)[1], 1e-5)
        assert not atoms[1].any()


def test_rank_1000():
    bag = residuals(30, 40, rank=30)[0]
    fit = ops.semi_nmf([bag], 1000, max_iter=2)
    assert (fit.backend, fit.atoms.shape) == ("torch", (1, 1000, 40))
    assert squared_error(bag, fit.codes[0], fit.atoms[0]) < 1e-4


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_any_magnitude(backend, scale):
    bag, labels, _ = residuals(12, 10)
    fit = backend.semi_nmf([bag * scale], init=[labels], l1=2 * scale, max_iter=2)
    codes, atoms = ding(bag, labels, 2, 2, 2)
    assert_near(fit.codes[0], codes * scale, 1e-5)
    assert_near(fit.atoms[0], atoms, 1e-5)
    encoded = backend.encode([bag * scale], fit.atoms)[0]
    assert_near(encoded, ops.semi_nmf_encode([bag.double()], atoms)[0] * scale, 1e-3)


@pytest.mark.parametrize("rank", [2, 35])
@pytest.mark.parametrize("shared", [True, False])
def test_encoding_is_non_negative_least_squares(backend, rank, shared):
    data = [residuals(3, 60, rank=rank, cosine=0.6, seed=n) for n in range(3)]
    bags = [data[0][0], data[1][0][:0], torch.cat([data[2][0], -data[2][0][:1]])]
    atoms = torch.stack([atoms for _, _, atoms in data]) * torch.linspace(0.5, 3, rank)[:, None]
    l1 = [0.0, 0.0, 1.5]
    found = backend.encode(bags, atoms[2] if shared else atoms, l1=l1, tol=1e-6, max_iter=2000)
    assert found[1].shape == (0, rank)
    for index in (0, 2):
        basis = atoms[2 if shared else index].double().numpy()
        shift = np.linalg.pinv(basis) @ np.full(rank, l1[index])  # completes the square
        expected = np.stack([nnls(basis.T, row - shift)[0] for row in bags[index].double().numpy()])
        assert np.abs(found[index].cpu().numpy() - expected).max() < 2e-3
        assert np.array_equal(found[index].cpu().numpy() == 0, expected == 0)


def test_a_zero_atom_gets_zero_codes(backend):
    atoms = torch.tensor([[0.0, 0.0], [0.0, 2.0]])
    assert backend.encode(torch.tensor([[[1.0, 6.0]]]), atoms).tolist() == [[[0, 3]]]
