"""With the stream capturing, the ops neither read from the device nor upload to it.

The kernels are emulated and the capture is pretended. tests/cuda captures real graphs.
"""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ops.attention_oracle import problem
from ops.gpu import tensors_of
from ops.omp_oracle import coherent
from simt.emulator import emulated_cuda
from unghost import _native, ops
from unghost._utils.errors import UnghostError
from unghost.ops import capture, dispatch

TARGETS, ATOMS = coherent(3, 12, 10)
BAGS = torch.rand(2, 7, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(14).view(2, 7) % 2
HEADS = problem(1, 1, 3, 5, 8, 4)
PREPARED = ops.prepare_atoms(ATOMS)


class IllegalInCapture(Exception):
    pass


class NoTransfers(TorchFunctionMode):
    """Every tensor counts as the device's, but for one made with `device="cpu"`."""

    NAMES = ("tolist", "numpy", "cpu", "tensor", "as_tensor", "new_tensor", "record_stream")
    on_host = None

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function.__name__ in self.NAMES and arguments[0] is not self.on_host:
            raise IllegalInCapture(function.__name__)
        result = function(*arguments, **options)
        if options.get("device") == "cpu":
            self.on_host = result
        return result


class NoReads(TorchDispatchMode):
    """Torch tags the operators whose Python result, or whose result's shape, depends on values."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options, name = options or {}, operator.overloadpacket.__name__
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if name.startswith("index") and isinstance(arguments[1], list):
            reads = any(i is not None and i.dtype is torch.bool for i in arguments[1])
        if reads and options.get("output_size") is None:
            raise IllegalInCapture(name)
        return operator(*arguments, **options)


@contextmanager
def capturing(flag=True):
    with pytest.MonkeyPatch.context() as patch, NoTransfers(), NoReads():
        patch.setattr(capture, "is_capturing", lambda device: flag)
        yield


@pytest.fixture(autouse=True)
def _emulated():
    with emulated_cuda():
        yield


CALLS = {
    "omp": lambda: ops.omp(TARGETS, ATOMS.half(), max_atoms=2, max_cosine=0.9),
    "omp-prepared": lambda: ops.omp(TARGETS, PREPARED, max_atoms=2),
    "omp-stacked": lambda: ops.omp(TARGETS, ATOMS.view(3, 4, 10), max_atoms=2),
    "omp-ragged": lambda: ops.omp(TARGETS, [ATOMS, ATOMS[:0], ATOMS[3:]], max_atoms=2),
    "attention": lambda: ops.cross_attention(*HEADS, max_atoms=2),
    "attention-sequential": lambda: ops.cross_attention(*HEADS, mode="sequential"),
    "semi_nmf-labels": lambda: ops.semi_nmf(BAGS, init=LABELS, max_iter=2, tol=0),
    "semi_nmf-codes": lambda: ops.semi_nmf(BAGS, 3, init=BAGS[..., :3], max_iter=1, l1=[0, 0.1]),
    "semi_nmf-ragged": lambda: ops.semi_nmf([BAGS[0], BAGS[1, :3]], max_iter=65, tol=0.5),
    "encode": lambda: ops.semi_nmf_encode(BAGS, BAGS[:, :2], max_iter=3),
}


@pytest.mark.parametrize("name", CALLS)
def test_capture_needs_no_transfer_and_changes_no_bit(name):
    with capturing():
        result = CALLS[name]()
    torch.testing.assert_close(tensors_of(result), tensors_of(CALLS[name]()), rtol=0, atol=0)
    with pytest.raises(IllegalInCapture), capturing(False):  # so the modes do see transfers
        CALLS[name]()


def test_attention_beyond_the_kernel_is_captured_without_osp():
    arguments = problem(1, 1, 3, 81, 8)[:4]
    with capturing():
        assert ops.cross_attention(*arguments).backend == "torch"


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 0.0])
def test_an_unchecked_target_or_atom_counts_as_zero(bad):
    targets, atoms, zeroed = TARGETS.clone(), ATOMS.clone(), ATOMS.clone()
    targets[0], atoms[5], zeroed[5] = bad, bad, 0
    with capturing():
        result = ops.omp(targets, atoms, max_atoms=2)
    assert not result.residual[0].any()
    assert result.support[0].tolist() == [-1, -1]
    assert torch.equal(result.residual[1:], ops.omp(TARGETS[1:], zeroed, max_atoms=2).residual)


@pytest.mark.parametrize("rank", [2, 3])
def test_an_unchecked_bag_or_start_spoils_no_other(rank):
    bags, labels, codes = BAGS.clone(), LABELS.clone(), BAGS[..., :rank].clone()
    bags[0, 1, :2] = codes[0, 1, :2] = torch.tensor([torch.nan, -torch.inf])
    labels[0, :2] = torch.tensor([-5, 1 << 40])
    for init in (labels, codes, None):
        with capturing():
            fit = ops.semi_nmf(bags, rank, init=init, max_iter=1)
        alone = ops.semi_nmf(bags[1:], rank, init=None if init is None else init[1:], max_iter=1)
        assert not fit.loss[0].isfinite()
        assert torch.equal(fit.codes[1:], alone.codes)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.prepare_atoms(ATOMS), "prepare_atoms"),
        (lambda: ops.omp(TARGETS.double(), ATOMS), "torch back end"),
        (lambda: ops.omp(TARGETS, ATOMS, max_atoms=LABELS[0, 1]), "max_atoms"),
        (lambda: ops.cross_attention(*HEADS, backend="torch"), "torch back end"),
        (lambda: ops.cross_attention(*HEADS, beta=BAGS[0, 0, 0]), "beta"),
        (lambda heads=problem(tokens=81): ops.cross_attention(*heads), "81 keys"),  # noqa: B008
        (lambda: ops.semi_nmf(BAGS, 13), "torch back end"),
        (lambda: ops.semi_nmf(BAGS, l1=BAGS[:, 0, 0]), "l1"),
        (lambda: ops.semi_nmf(BAGS, max_iter=1 << 30), "max_iter"),
        (lambda: ops.semi_nmf_encode(BAGS.double(), BAGS[0]), "torch back end"),
        (lambda: dispatch.why_no_cuda.__wrapped__(0), "first call"),
    ],
)
def test_what_cannot_be_captured_is_refused_before_any_transfer(call, cause, monkeypatch):
    monkeypatch.setattr(_native, "CUDA_VERSION", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))
    with pytest.raises(UnghostError, match=f"{cause}.* cannot be captured"), capturing():
        call()
