"""Differentiable BLAS.

Nothing is overwritten, and leading axes are batch axes that broadcast; those of `alpha` and `beta`
too. Only the named triangle of a symmetric, Hermitian or triangular input is read, and its
cotangent is zero elsewhere. (`thunks.linalg` reads both triangles.)
"""

from thunks.blas._general import gemm, gemv, ger, gerc
from thunks.blas._rank_k import her2k, herk, syr2k, syrk
from thunks.blas._symmetric import hemm, hemv, symm, symv
from thunks.blas._triangular import trmm, trmv, trsm, trsv
from thunks.blas._vectors import asum, axpy, dot, dotc, nrm2, scal

__all__ = [
    "asum",
    "axpy",
    "dot",
    "dotc",
    "gemm",
    "gemv",
    "ger",
    "gerc",
    "hemm",
    "hemv",
    "her2k",
    "herk",
    "nrm2",
    "scal",
    "symm",
    "symv",
    "syr2k",
    "syrk",
    "trmm",
    "trmv",
    "trsm",
    "trsv",
]  # fmt: skip
