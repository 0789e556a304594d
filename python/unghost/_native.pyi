"""The compiled module (csrc/bindings.cpp). Addresses are integers, and 0 is a null pointer."""

from enum import Enum

ROW_IS_ZERO: int
ROW_IS_NOT_FINITE: int
CUDA_VERSION: str | None  # None in a build without CUDA, which also lacks the cuda_* functions
CUDA_ARCHITECTURES: str  # only in a build with CUDA

class Isa(Enum):
    PORTABLE = 0
    AVX2 = 1
    AVX512 = 2

class UnitRowsProblem:
    def __init__(self, source: int, result: int, rows: int, dim: int, stride: int, /) -> None: ...

class OmpProblem:
    def __init__(
        self,
        vectors: int,
        atoms: int,
        offsets: int,
        gram: int,
        cosines: int,
        support: int,
        coefficients: int,
        stop: int,
        batch: int,
        size: int,
        dim: int,
        max_atoms: int,
        max_cosine: float,
        /,
    ) -> None: ...

class SemiNmfProblem:
    def __init__(
        self,
        arrays: tuple[int, ...],
        batch: int,
        tiles: int,
        dim: int,
        rank: int,
        first_step: int,
        last_step: int,
        tol: float,
        /,
    ) -> None: ...

class DescendProblem:
    def __init__(
        self,
        slopes: int,
        grams: int,
        owners: int,
        codes: int,
        rows: int,
        rank: int,
        max_sweeps: int,
        tol: float,
        /,
    ) -> None: ...

class Dtype(Enum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2

class AttentionProblem:
    def __init__(
        self,
        arrays: tuple[tuple[int, ...], ...],  # q, k, v and output: an address and three strides
        targets: int,
        heat_tokens: int,
        atoms: int,
        atoms_batch_stride: int,
        keys: int,
        head_heat: int,
        heat: int,
        shape: tuple[int, int, int, int, int, int],  # batch, heads, queries, tokens, dim, words
        size: int,
        max_atoms: int,
        max_cosine: float,
        beta: float,
        scale: float,
        sequential: bool,
        dtype: Dtype,
        /,
    ) -> None: ...

def cpu_supports(isa: Isa, /) -> bool: ...
def cpu_unit_rows(problem: UnitRowsProblem, isa: Isa, threads: int, /) -> int: ...
def cpu_tanh_gelu(values: int, count: int, isa: Isa, threads: int, /) -> None: ...
def cpu_omp_gram(atoms: int, size: int, dim: int, gram: int, isa: Isa, threads: int, /) -> None: ...
def cpu_omp_scratch_floats(
    batch: int, size: int, dim: int, max_atoms: int, isa: Isa, threads: int, /
) -> int: ...
def cpu_omp(problem: OmpProblem, scratch: int, isa: Isa, threads: int, /) -> None: ...
def cpu_semi_nmf(problem: SemiNmfProblem, isa: Isa, threads: int, /) -> None: ...
def cpu_descend(problem: DescendProblem, isa: Isa, threads: int, /) -> None: ...
def cpu_attention_scratch_floats(problem: AttentionProblem, isa: Isa, threads: int, /) -> int: ...
def cpu_cross_attention(
    problem: AttentionProblem, scratch: int, isa: Isa, threads: int, /
) -> None: ...
def cuda_why_unusable(device: int, /) -> str: ...
def cuda_unit_rows(problem: UnitRowsProblem, flags: int, device: int, stream: int, /) -> None: ...
def cuda_omp_scratch_floats(
    batch: int, size: int, dim: int, max_atoms: int, device: int, /
) -> int: ...
def cuda_omp(problem: OmpProblem, scratch: int, device: int, stream: int, /) -> None: ...
def cuda_semi_nmf(problem: SemiNmfProblem, device: int, stream: int, /) -> None: ...
def cuda_descend(problem: DescendProblem, device: int, stream: int, /) -> None: ...
def cuda_attention_scratch_floats(problem: AttentionProblem, device: int, /) -> int: ...
def cuda_cross_attention(
    problem: AttentionProblem, scratch: int, device: int, stream: int, /
) -> None: ...
