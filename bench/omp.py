"""Time ops.omp against SPAMS and a step-by-step torch loop: `python bench/omp.py`."""

import argparse
import os
from types import ModuleType

import numpy as np
import torch
from sklearn.linear_model import orthogonal_mp
from torch import Tensor
from torch.nn.functional import normalize

from timing import machine, medians
from unghost import ops

DIM = 512


def import_spams() -> ModuleType:
    """Import SPAMS at its best: its OpenBLAS takes recent CPUs for SSE3 ones unless told."""
    core = {"AVX2": "Haswell", "AVX512": "SkylakeX"}.get(torch.backends.cpu.get_cpu_capability())
    if core:
        os.environ.setdefault("OPENBLAS_CORETYPE", core)
    import spams

    return spams


def coherent(targets: int, atoms: int, dim: int) -> tuple[Tensor, Tensor]:
    """Unit vectors with pairwise cosines near 0.8, like text embeddings."""
    generator = torch.Generator().manual_seed(0)
    noise = normalize(torch.randn(1 + targets + atoms, dim, generator=generator))
    vectors = normalize(2 * noise[0] + noise[1:])
    return vectors[:targets], vectors[targets:]


def torch_loop(target: Tensor, atoms: Tensor, steps: int) -> tuple[Tensor, list[int]]:
    """Textbook OMP on unit vectors: correlate, choose, refit by least squares."""
    residual, support = target, []
    for _ in range(steps):
        scores = (atoms @ residual).abs()
        scores[support] = -1
        support.append(int(scores.argmax()))
        chosen = atoms[support]
        residual = target - torch.linalg.solve(chosen @ chosen.T, chosen @ target) @ chosen
    return residual / residual.norm(), support


def check(result: ops.OMPResult, targets: Tensor, atoms: Tensor) -> None:
    """Exit unless the residuals are orthogonal and a sample of supports is scikit-learn's."""
    support, residual = result.support, result.residual
    overlap = torch.einsum("bmd,bd->bm", atoms[support], residual).abs().max()
    codes = orthogonal_mp(
        atoms.double().numpy().T, targets[:50].double().numpy().T, n_nonzero_coefs=support.shape[1]
    ).reshape(len(atoms), -1)
    wrong = sum(
        set(np.flatnonzero(code)) != set(row)
        for code, row in zip(codes.T, support[:50].tolist(), strict=True)
    )
    if not overlap <= 1e-5 or wrong > codes.shape[1] // 50:  # one near-tie in 50 rows
        raise SystemExit(f"Wrong answer: overlap {overlap:.1e}, and {wrong} supports differ.")


def report(work: str, peer: str, seconds: dict[str, float]) -> None:
    ours, theirs = seconds["ours"], seconds["peer"]
    print(
        f"| {work} | {ours * 1e3:.3g} ms | {peer}: {theirs * 1e3:.3g} ms | {theirs / ours:.1f}x |"
    )


def against_spams(batch: int, size: int, steps: int, backend: str) -> None:
    targets, atoms = coherent(batch, size, DIM)
    spams = import_spams()
    signals, dictionary = targets.numpy().T, atoms.numpy().T  # column-major views, as it wants

    def ours() -> ops.OMPResult:
        return ops.omp(targets, atoms, max_atoms=steps, backend=backend)

    def peer() -> object:
        # Left at its default, eps makes SPAMS stop at once on unit targets.
        return spams.omp(signals, dictionary, L=steps, eps=0.0, numThreads=torch.get_num_threads())

    check(ours(), targets, atoms)
    if peer().nnz != batch * steps:  # its selection rule differs, so only the work is compared
        raise SystemExit("SPAMS stopped early, so the times would not compare.")
    seconds = medians({"ours": ours, "peer": peer}, pause=0.2)
    report(f"{batch:,} targets, {size:,} atoms, {steps} steps, Gram included", "SPAMS", seconds)


def against_loop(size: int, steps: int, backend: str) -> None:
    targets, atoms = coherent(1, size, DIM)
    target, prepared = targets[0], ops.prepare_atoms(atoms)

    def ours() -> ops.OMPResult:
        return ops.omp(targets, prepared, max_atoms=steps, backend=backend)

    def peer() -> tuple[Tensor, list[int]]:
        return torch_loop(target, atoms, steps)

    check(ours(), targets, atoms)
    if peer()[1] != ours().support[0].tolist():
        raise SystemExit("Wrong answer: the torch loop chose other atoms.")
    seconds = medians({"ours": ours, "peer": peer}, calls=30)
    report(f"1 target, {size:,} prepared atoms, {steps} steps", "torch loop", seconds)


def main() -> None:
    levels = [name for name in ops.backends() if name.startswith("cpu")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=levels, default=levels[0])
    backend = parser.parse_args().backend

    print(f"{machine()}, {backend}, float32, d = {DIM}\n")
    print("| Work | unghost | Peer | Ratio |\n| --- | --- | --- | --- |")
    against_spams(1000, 1000, 8, backend)
    against_spams(4096, 1000, 32, backend)
    for size in (100, 1000, 5000):
        against_loop(size, 8, backend)


if __name__ == "__main__":
    main()
