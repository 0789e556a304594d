"""Tensors in, tensors out: the native kernels and their torch twins."""

from unghost.ops._atoms import PreparedAtoms, prepare_atoms
from unghost.ops._attention import cross_attention
from unghost.ops._attention_result import AttentionResult
from unghost.ops._backends import backends
from unghost.ops._omp import omp
from unghost.ops._omp_result import OMPResult, Stop
from unghost.ops._semi_nmf import semi_nmf
from unghost.ops._semi_nmf_encode import semi_nmf_encode
from unghost.ops._semi_nmf_result import SemiNMFResult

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
