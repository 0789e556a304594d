"""Unusual input gives a result, and bad input one line that names the cause."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from ops.omp_oracle import assert_is_omp, assert_same, coherent
from unghost import ops
from unghost._utils.errors import UnghostError

TARGETS, ATOMS = coherent(5, 20, 36, seed=20)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_computed_in_float32(backend, dtype):
    targets, atoms = TARGETS.to(dtype), ATOMS.to(dtype)
    result = backend.omp(targets, atoms, max_atoms=3)
    assert result.residual.dtype == result.coefficients.dtype == torch.float32
    assert_is_omp(result, targets, atoms, max_atoms=3)


def test_float64_on_either_side_uses_the_twin():
    for targets, atoms in [
        (TARGETS.double() * 1e300, ATOMS),
        (TARGETS, ATOMS.double() * 1e-300),
        (TARGETS.double(), ops.prepare_atoms(ATOMS)),
        (TARGETS, ops.prepare_atoms(ATOMS.double())),
        (TARGETS, [ATOMS.double(), *[ATOMS] * 4]),
    ]:
        result = ops.omp(targets, atoms)
        assert (result.backend, result.residual.dtype) == ("torch", torch.float64)
        assert_is_omp(result, TARGETS, ATOMS)


@pytest.mark.parametrize("factor", [3e38, 1e19, 1e-12, 1e-25, 1e-41])
def test_extreme_magnitudes(backend, factor):
    targets, atoms = TARGETS * factor, ATOMS * factor
    assert_is_omp(backend.omp(targets, atoms, max_atoms=3), targets, atoms, max_atoms=3)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
        lambda x: torch.cat([x, x], 1)[:, 1:-2],
        lambda x: x[:1].expand_as(x),
        lambda x: x[:, :1].sign().expand_as(x),
        lambda x: torch.complex(x, x).conj().imag,
        torch._neg_view,
    ],
    ids=["transposed", "stepped", "unaligned", "one-row", "one-column", "imaginary", "negated"],
)
def test_views(backend, view):
    targets, atoms = view(backend.move(TARGETS)), view(backend.move(ATOMS))
    assert_is_omp(backend.omp(targets, atoms, max_atoms=3), targets, atoms, max_atoms=3)


def test_inputs_are_left_alone_and_no_graph_is_built(backend):
    targets, atoms = torch.nn.Parameter(2 * TARGETS), torch.nn.Parameter(3 * ATOMS)
    result = backend.omp(targets, atoms, max_atoms=2)
    assert not result.residual.requires_grad
    assert not result.coefficients.requires_grad
    assert torch.equal(targets, 2 * TARGETS)
    assert torch.equal(atoms, 3 * ATOMS)


def test_inference_mode(backend):
    with torch.inference_mode():
        targets, prepared = TARGETS.clone(), ops.prepare_atoms(backend.move(ATOMS))
        inside = backend.omp(targets, prepared, max_atoms=2)
    assert_same(backend.omp(targets, prepared, max_atoms=2), inside)


def test_autocast_changes_nothing(backend):
    for atoms in (ATOMS, [ATOMS.half(), ATOMS[:9].bfloat16(), *[ATOMS] * 3]):
        expected = backend.omp(TARGETS, atoms, max_atoms=3)
        with torch.autocast(backend.device):
            assert_same(backend.omp(TARGETS, atoms, max_atoms=3), expected)


def test_reduced_matmul_precision_changes_nothing(backend):
    targets, atoms = coherent(5, 100, 64, cosine=0.99, seed=21)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        result = backend.omp(targets, atoms)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)
    assert_is_omp(result, targets, atoms)


def test_default_dtype_and_device_change_nothing():
    expected = ops.omp(TARGETS, [ATOMS] * 5)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            result = ops.omp(TARGETS, [ATOMS] * 5)
            twin = ops.omp(TARGETS, ATOMS, backend="torch")
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(result, expected)
    assert twin.residual.dtype == torch.float32


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite(backend, value):
    spoilt = TARGETS.clone()
    spoilt[-1, -1] = value
    with pytest.raises(UnghostError, match="targets holds NaN or infinity"):
        backend.omp(spoilt, ATOMS)
    with pytest.raises(UnghostError, match="atoms holds NaN or infinity"):
        backend.omp(TARGETS, spoilt)
    with pytest.raises(UnghostError, match="atoms holds NaN or infinity"):
        ops.prepare_atoms(backend.move([ATOMS, spoilt]))


def test_a_zero_target(backend):
    with pytest.raises(UnghostError, match="targets has a row of zeros"):
        backend.omp(torch.cat([TARGETS, torch.zeros(1, 36)]), ATOMS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": TARGETS.numpy()}, "pass a tensor"),
        ({"targets": TARGETS[0]}, r"shape \[36\]; pass \[B, d\]"),
        ({"targets": TARGETS[:, :0], "atoms": ATOMS[:, :0]}, "d >= 1"),
        ({"targets": torch.ones(1, 1).expand(1, 2**31)}, "within 2"),
        ({"targets": TARGETS.long()}, "dtype torch.int64"),
        ({"targets": TARGETS.to_sparse()}, "dense"),
        ({"atoms": ATOMS.to("meta")}, "dense"),
        ({"atoms": ATOMS.cfloat()}, "dtype torch.complex64"),
        ({"atoms": None}, "pass a tensor"),
        ({"atoms": ATOMS[None, None]}, "atoms has shape"),
        ({"atoms": ATOMS[:, :9]}, "d=36 but atoms have d=9"),
        ({"atoms": ops.prepare_atoms(ATOMS[:, :9])}, "d=36 but atoms have d=9"),
        ({"atoms": ATOMS[None]}, "5 targets but 1 dictionaries"),
        ({"atoms": ops.prepare_atoms([ATOMS] * 6)}, "5 targets but 6 dictionaries"),
        ({"atoms": []}, "empty list"),
        ({"atoms": list(ATOMS)}, r"atoms\[0\] has shape"),
        ({"atoms": [ATOMS] * 4 + [ATOMS[:, :9]]}, "last dimension"),
        *[({"max_atoms": n}, "max_atoms") for n in (-1, 2.5, True, None, 10**12)],
        *[({"max_cosine": c}, "max_cosine") for c in (0, -0.5, 1.5, torch.nan, "0.9", True)],
        ({"backend": "fast"}, "not a back end"),
        ({"backend": ["torch"]}, "not a back end"),
        ({"backend": "cuda"}, "cannot read tensors on cpu"),
        ({"backend": "cpu-portable", "atoms": ATOMS.double()}, "computes in float32"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(UnghostError, match=message) as caught:
        ops.omp(**{"targets": TARGETS, "atoms": ATOMS, **change})
    assert "\n" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*data pointer of FakeTensor")
def test_tensors_without_memory():
    freed = ATOMS.clone()
    view = freed[2:]
    freed.untyped_storage().resize_(0)  # as sharded training does to parameters
    for atoms in (freed, view, torch._efficientzerotensor(5, 36)):
        with pytest.raises(UnghostError, match="atoms has no memory"):
            ops.omp(TARGETS, atoms)
    with pytest.raises(UnghostError, match="targets has no memory"):
        torch.func.functionalize(ops.omp)(TARGETS, ATOMS)
    with FakeTensorMode(), pytest.raises(UnghostError, match="targets has no memory"):
        ops.omp(torch.ones(2, 8), torch.ones(3, 8))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
def test_tracing_is_refused():
    with pytest.raises(UnghostError, match="cannot record omp"):
        torch.jit.trace(lambda targets: ops.omp(targets, ATOMS).residual, TARGETS)


class Elsewhere(torch.Tensor):
    """Claims to be on a GPU, so that mixed devices can be tested without one."""

    device = torch.device("cuda", 0)


def test_mixed_devices():
    with pytest.raises(UnghostError, match="move them to one"):
        ops.omp(TARGETS.as_subclass(Elsewhere), ATOMS)
    with pytest.raises(UnghostError, match="move them to one"):
        ops.omp(TARGETS, [ATOMS] * 4 + [ATOMS.as_subclass(Elsewhere)])
