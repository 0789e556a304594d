"""What OMP computes, on every back end."""

import random
from importlib import import_module

import pytest
import torch
from sklearn.linear_model import orthogonal_mp

from ops.omp_oracle import assert_is_omp, assert_near_tie, assert_same, coherent, unit
from unghost import ops
from unghost.ops import Stop

OMP = import_module("unghost.ops.omp")  # `ops.omp` is the function


def check(backend, targets, atoms, *, near_ties=0, **options):
    result = backend.omp(targets, atoms, **options)
    assert_is_omp(result, targets, atoms, near_ties=near_ties, **options)
    return result


def rows_of(result, rows):
    tensors = (result.residual, result.support, result.coefficients, result.stop)
    return ops.OMPResult(*(tensor[rows] for tensor in tensors), result.backend)


@pytest.mark.parametrize("cosine", ["text", 0.99])
def test_picks_scikit_learns_support(backend, cosine):
    batch, steps = 4 if backend.emulated else 100, 16
    targets, atoms = coherent(batch, 300, 192, cosine=cosine, seed=1)
    result = backend.omp(targets, atoms, max_atoms=steps)
    targets, atoms = unit(targets), unit(atoms)
    paths = orthogonal_mp(
        atoms.T.numpy(), targets.T.numpy(), n_nonzero_coefs=steps, return_path=True
    )
    near_ties = 0
    for row, path in enumerate(torch.from_numpy(paths).unbind(1)):
        expected = (path != 0).sum(1).topk(steps).indices.tolist()  # the first is in every step
        if result.support[row].tolist() == expected:
            coefficients = result.coefficients[row].cpu().double()
            torch.testing.assert_close(coefficients, path[expected, -1], atol=2e-5, rtol=0)
        else:
            assert_near_tie(targets[row], atoms, result.support[row].tolist(), expected)
            near_ties += 1
    assert near_ties <= batch // 50


@pytest.mark.parametrize("cosine", ["text", 0.96, 0.99, 0.999])
def test_residual_stays_orthogonal_over_many_steps(backend, cosine):
    batch = 1 if backend.emulated else 24
    targets, atoms = coherent(batch, 200, 128, cosine=cosine, seed=2)
    result = check(backend, targets, atoms, max_atoms=48, near_ties=1)
    assert (result.stop == Stop.MAX_ATOMS).all()


def test_a_tiny_residual_is_still_orthogonal(backend):
    noise, atoms = coherent(3, 6, 64, cosine=0.96, seed=3)
    result = check(backend, atoms[:3].sum(0) + 1e-3 * noise, atoms[:3], max_atoms=3)
    assert (result.stop == Stop.MAX_ATOMS).all()


@pytest.mark.parametrize("seed", range(24))
def test_random_problems(backend, seed):
    draw = random.Random(seed)
    batch, size = draw.choice([1, 2, 5, 9]), draw.choice([1, 3, 17, 33, 130, 270])
    dim = draw.choice([3, 7, 16, 31, 65, 130, 290])
    targets, atoms = coherent(batch, batch * size, dim, cosine=draw.choice([0, "text"]), seed=seed)
    atoms = atoms * torch.tensor([draw.choice([1, -1, 0.01, 30, 0]) for _ in atoms])[:, None]
    atoms = atoms.view(batch, size, dim)
    atoms = [atoms[0], atoms, [part[: draw.randint(0, size)] for part in atoms]][seed % 3]
    # With one dimension left, every atom gives the same residual, so stop short of that.
    max_atoms = min(draw.choice([1, 2, 5, 9]), dim - 1)
    check(
        backend, 7 * targets, atoms, max_atoms=max_atoms, max_cosine=draw.choice([None, 0.8, 0.1])
    )


@pytest.mark.parametrize(("size", "dim"), [(12, 2000), (12, 8000), (1100, 20), (60_000, 5)])
def test_long_axes(backend, size, dim):
    """These need more than the default shared memory, or than all of it, or several threads."""
    if backend.emulated and size > 2000:
        size = 2100  # tests/simt shrinks the shared memory instead
    targets, atoms = coherent(1, size, dim, cosine=0, seed=4)
    check(backend, targets, atoms, max_atoms=min(8, dim - 2))


def test_a_row_is_the_same_alone_in_a_batch_and_on_every_path(native, monkeypatch):
    batch = 6 if native.emulated else 150
    targets, atoms = coherent(batch, 140, 70, cosine=0.99, seed=5)
    # Near-copies, so that near-ties are the rule.
    atoms = torch.cat([atoms[:70], atoms[:70] + 1e-7 * atoms[70:].roll(1, 1)])
    options = {"max_atoms": 8, "max_cosine": 0.991}
    together = native.omp(targets, atoms, **options)

    for row in range(0, batch, 3):
        assert_same(native.omp(targets[[row]], atoms, **options), rows_of(together, [row]))
    assert_same(native.omp(targets, atoms.expand(batch, -1, -1), **options), together)
    monkeypatch.setattr(OMP, "_CPU_PIECE_FLOATS", 4 * len(atoms))
    monkeypatch.setattr(OMP, "_CUDA_PIECE_FLOATS", 4 * len(atoms))
    assert_same(native.omp(targets, atoms, **options), together)
    monkeypatch.setattr(OMP, "_MAX_GRAM_ATOMS", 0)
    assert_same(native.omp(targets, atoms, **options), together)


@pytest.mark.parametrize("cosine", ["text", 0.99, 0.997])
def test_the_gram_matrix_changes_nothing_over_many_steps(native, cosine):
    """On the CPU, the closer atoms make the kernel change from products to a basis part way."""
    if native.emulated:
        pytest.skip("slow, and the CUDA kernel has one way only")
    batch = 20
    targets, atoms = coherent(batch, 101, 203, cosine=cosine, seed=12)
    shared = native.omp(targets, atoms, max_atoms=70)
    assert_same(native.omp(targets, [atoms] * batch, max_atoms=70), shared)
    assert_is_omp(shared, targets, atoms, max_atoms=70, near_ties=1)


def test_the_filter_decides_a_borderline_atom_alike_on_every_path(native):
    targets, atoms = coherent(5, 20, 200, seed=6)
    for limit in (unit(atoms) @ unit(targets[0])).topk(3).values.tolist():
        together = native.omp(targets, atoms, max_atoms=1, max_cosine=limit)
        alone = native.omp(targets[:1], [atoms], max_atoms=1, max_cosine=limit)
        assert_same(alone, rows_of(together, [0]))


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize("layout", ["shared", "stacked", "ragged"])
def test_a_prepared_dictionary_is_a_reusable_copy(backend, layout, batch):
    targets, atoms = coherent(batch, 40, 48, seed=7)
    atoms = {
        "shared": atoms,
        "stacked": torch.stack([atoms.roll(i, 0) for i in range(batch)]),
        "ragged": [atoms[: 30 - 6 * i] for i in range(batch)],
    }[layout]
    source = backend.move([part.clone() for part in atoms] if layout == "ragged" else atoms.clone())
    prepared = ops.prepare_atoms(source)
    source[0].zero_()
    for options in ({"max_atoms": 3, "max_cosine": 0.8}, {"max_atoms": 5}):
        assert_is_omp(backend.omp(targets, prepared, **options), targets, atoms, **options)


def test_ties_go_to_the_lowest_index(backend):
    targets, atoms = coherent(5, 37, 50, seed=8)
    result = check(backend, targets, torch.cat([atoms, -atoms, atoms]), max_atoms=6)
    assert result.support.max() < 37
    result = check(backend, torch.ones(1, 300), torch.eye(300).flip(0), max_atoms=3)
    assert result.support.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("batch", [1, 5])
def test_dependent_atoms_are_skipped(backend, batch):
    targets, atoms = coherent(batch, 3, 40, seed=9)
    mixes = torch.randn(20, 3, generator=torch.Generator().manual_seed(0)) @ atoms
    result = check(backend, targets, torch.cat([atoms, mixes]))
    assert (result.support >= 0).sum(1).tolist() == [3] * batch
    assert (result.stop == Stop.EXHAUSTED).all()


@pytest.mark.parametrize("batch", [1, 5])
def test_a_weaker_atom_is_chosen_after_nearly_dependent_ones(backend, batch):
    atoms = torch.tensor([[1, 0, 0], [1, -5e-4, 0], [1, -4e-4, 0], [0, 1e-4, 1]])
    targets = torch.tensor([[1, 0.5, 0]]).repeat(batch, 1)
    result = check(backend, targets, atoms, max_atoms=3)
    assert result.support.tolist() == [[0, 3, -1]] * batch


def test_each_stop_reason(backend):
    x, y, z, w = torch.eye(4)
    target = 4 * x + 2 * y + z
    zero = torch.zeros(4)
    cases = [
        ([x, y], Stop.MAX_ATOMS, [0, 1]),
        ([zero, y, w], Stop.EXHAUSTED, [1, -1]),
        ([zero], Stop.EXHAUSTED, [-1, -1]),
        ([target, w], Stop.EXHAUSTED, [-1, -1]),  # w passes the filter, but is of no use
        ([target, zero, -target], Stop.FILTERED, [-1, -1]),
        ([2 * y + z, x], Stop.VANISHED, [1, 0]),
    ]
    atoms, stops, supports = zip(*cases, strict=True)
    atoms = [torch.stack(part) for part in atoms]
    result = check(backend, target.repeat(len(cases), 1), atoms, max_atoms=2, max_cosine=0.9)
    assert result.stop.tolist() == list(stops)
    assert result.support.tolist() == list(supports)


def test_the_target_among_the_atoms(backend):
    _, atoms = coherent(0, 30, 100, seed=10)
    result = check(backend, 3 * atoms[:8], atoms)
    assert (result.stop == Stop.VANISHED).all()
    assert result.support[:, :2].tolist() == [[row, -1] for row in range(8)]

    result = check(backend, 3 * atoms[:8], atoms, max_atoms=2, max_cosine=1.0)
    assert (result.stop == Stop.MAX_ATOMS).all()
    assert (check(backend, atoms[:8], atoms, max_cosine=0.5).stop == Stop.FILTERED).all()


@pytest.mark.parametrize(
    ("batch", "size", "dim", "max_atoms", "stop"),
    [
        (0, 5, 8, 3, None),
        (2, 0, 8, 3, Stop.EXHAUSTED),
        (2, 5, 8, 0, Stop.MAX_ATOMS),
        (2, 0, 8, 0, Stop.MAX_ATOMS),
        (2, 3, 8, 300, Stop.EXHAUSTED),
        (2, 9, 4, 300, Stop.VANISHED),
        (2, 1, 1, 3, Stop.VANISHED),
    ],
)
def test_degenerate_sizes(backend, batch, size, dim, max_atoms, stop):
    targets, atoms = coherent(batch, size, dim, cosine=0, seed=11)
    for dictionary in (atoms, atoms.expand(batch, -1, -1), [atoms] * batch):
        result = check(backend, targets, dictionary, max_atoms=max_atoms)
        assert result.stop.tolist() == [stop] * batch
