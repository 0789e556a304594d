"""The kernels run where and when the caller says. test_shapes.py checks what they compute."""

from functools import partial
from unittest import TestCase, skipUnless

import torch

from ops.gpu import BACKEND, DEVICE, ON_GPU, bags_and_labels, capture, runtime, tensors_of
from ops.omp_oracle import coherent
from unghost import UnghostError, ops

omp = partial(ops.omp, backend=BACKEND)
semi_nmf = partial(ops.semi_nmf, backend=BACKEND)
attend = partial(ops.cross_attention, backend=BACKEND)


def cases(seed, device=DEVICE):
    """Return for each name a function and its arguments. Only the arguments depend on `seed`."""
    targets, atoms = (x.to(device) for x in coherent(6, 300, 128, seed=seed))
    prepared = ops.prepare_atoms(coherent(0, 200, 128)[1].to(device))
    bags, labels = (x.to(device) for x in bags_and_labels(3, 70, 130, seed=seed))
    generator = torch.Generator().manual_seed(seed)
    q, k, v, keys = (
        torch.randn(2, 3, rows, 160, generator=generator).to(device, torch.float16)
        for rows in (150, 77, 77, 20)
    )
    heads = [q, k, v, (torch.rand(2, 77, generator=generator) < 0.05).to(device), keys]
    return {
        "omp, shared": (omp, [targets, atoms]),
        "omp, prepared": (lambda t: omp(t, prepared, max_cosine=0.82), [targets]),
        "omp, stacked": (omp, [targets, atoms.view(6, 50, 128)]),
        "omp, ragged": (lambda t, a: omp(t, a.split([9, 0, 91, 50, 50, 100])), [targets, atoms]),
        "omp, in large shared memory": (partial(omp, max_atoms=90), [targets, atoms]),
        "semi_nmf, labels": (lambda b, i: semi_nmf(b, init=i, max_iter=5, tol=0), [bags, labels]),
        "semi_nmf, k-means": (lambda b: semi_nmf([b[0], b[1, 9:]], 3, max_iter=70), [bags]),
        "encode": (lambda b: ops.semi_nmf_encode(b, b[:, :2], backend=BACKEND), [bags]),
        "attention": (attend, heads),
        "attention, sequential": (partial(attend, mode="sequential"), heads),
    }


def assert_same(result, expected):
    """The kernels' sums have a fixed order, but the encoder's also come from cuBLAS."""
    tolerance = 1e-4 if isinstance(result, torch.Tensor) else 0
    pair = ([tensor.cpu() for tensor in tensors_of(each)] for each in (result, expected))
    torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance)


def overwrite(arguments, values):
    for argument, value in zip(arguments, values, strict=True):
        argument.copy_(value)


def keep_busy(milliseconds):
    if ON_GPU:
        torch.cuda._sleep(milliseconds * 2_000_000)


class Streams(TestCase):
    def test_kernels_run_on_the_current_stream(self):
        stream, fresh = runtime.Stream(), cases(1)
        for name, (call, arguments) in cases(0).items():
            with self.subTest(name):
                arguments = [argument.clone() for argument in arguments]
                expected = call(*fresh[name][1])
                runtime.synchronize()
                with runtime.stream(stream):
                    call(*arguments)  # loading kernels and allocating would synchronise
                runtime.synchronize()
                keep_busy(200)  # a launch on the default stream would come too late
                with runtime.stream(stream):
                    keep_busy(20)  # and one on any other too early
                    overwrite(arguments, fresh[name][1])
                    assert_same(call(*arguments), expected)

    def test_streams_can_share_a_dictionary(self):
        targets, atoms = (x.to(DEVICE) for x in coherent(64, 2000, 128))
        prepared = ops.prepare_atoms(atoms)
        with runtime.stream(runtime.Stream()):
            result = omp(targets, prepared, max_atoms=32)
        del prepared
        for shape in (atoms.shape, (len(atoms), len(atoms))):
            atoms.new_zeros(shape)  # would take the dictionary's memory
        runtime.synchronize()
        assert_same(result, omp(targets, atoms, max_atoms=32))

    def test_every_device_works_without_becoming_the_current_one(self):
        expected = {name: call(*arguments) for name, (call, arguments) in cases(0).items()}
        current = runtime.current_device()
        for index in range(runtime.device_count()):
            for name, (call, arguments) in cases(0, torch.device(DEVICE, index)).items():
                with self.subTest(name, device=index):
                    result = call(*arguments)
                    assert {x.device for x in tensors_of(result)} == {arguments[0].device}
                    assert runtime.current_device() == current
                    first = (tensors_of(each)[0].float().cpu() for each in (result, expected[name]))
                    torch.testing.assert_close(*first, rtol=1e-2, atol=1e-2)  # the GPUs may differ


class Graphs(TestCase):
    def test_a_replay_reads_new_inputs(self):
        later = [cases(1), cases(2)]
        for name, (call, arguments) in cases(0).items():
            with self.subTest(name):
                arguments = [argument.clone() for argument in arguments]
                result, replay = capture(partial(call, *arguments))
                for fresh in later:
                    overwrite(arguments, fresh[name][1])
                    replay()
                    assert_same(result, call(*fresh[name][1]))

    @skipUnless(ON_GPU, "no GPU")
    def test_a_replay_on_nan_leaves_nothing_behind(self):
        for name, (call, clean) in cases(0).items():
            with self.subTest(name):
                arguments = [argument.clone() for argument in clean]
                result, replay = capture(partial(call, *arguments))
                for argument in arguments:
                    argument.fill_(torch.nan if argument.is_floating_point() else 99)
                replay()
                overwrite(arguments, clean)
                replay()
                assert_same(result, call(*clean))

    @skipUnless(ON_GPU, "no GPU")
    def test_a_refusal_leaves_the_gpu_usable(self):
        call, arguments = cases(0)["omp, shared"]
        expected = call(*arguments)
        with self.assertRaisesRegex(UnghostError, "cannot be captured"):  # noqa: PT027
            capture(lambda: ops.omp(2 * arguments[0], arguments[1], backend="torch"))
        assert_same(call(*arguments), expected)
