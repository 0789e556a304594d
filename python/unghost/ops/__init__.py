"""Tensors in, tensors out: the native kernels and their torch twins.

`omp` and `semi_nmf` here are the functions, which hide the modules of those names.
"""

from unghost.ops.attention import cross_attention
from unghost.ops.attention_twin import AttentionResult
from unghost.ops.dispatch import backends
from unghost.ops.omp import PreparedAtoms, omp, prepare_atoms
from unghost.ops.omp_twin import OMPResult, Stop
from unghost.ops.semi_nmf import SemiNMFResult, semi_nmf, semi_nmf_encode

__all__ = [
    "AttentionResult",
    "OMPResult",
    "PreparedAtoms",
    "SemiNMFResult",
    "Stop",
    "backends",
    "cross_attention",
    "omp",
    "prepare_atoms",
    "semi_nmf",
    "semi_nmf_encode",
]
