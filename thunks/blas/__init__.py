"""The BLAS routines, as JAX functions that you can differentiate.

Every op returns a new array. Leading axes are batch axes, and they broadcast. So do all the axes of
`alpha` and `beta`. Only one triangle of a symmetric, Hermitian or triangular input is read, so its
gradient is zero in the other. (`thunks.linalg` reads both triangles.) `a^H` stands for the
conjugate transpose of `a`.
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
