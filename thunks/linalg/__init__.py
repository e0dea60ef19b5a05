"""Linear algebra whose derivatives are right at ties and singular points, and fast.

Leading axes are batch axes. A Hermitian input is read as `(a + a^H) / 2`, so its cotangent is
Hermitian. (`thunks.blas` reads one triangle.) Input outside an op's domain gives NaN.
"""

from thunks.linalg._cholesky import cholesky
from thunks.linalg._det import det
from thunks.linalg._eigh import eigh, eigvalsh
from thunks.linalg._equations import (
    solve_continuous_lyapunov,
    solve_discrete_lyapunov,
    solve_sylvester,
)
from thunks.linalg._expm import expm
from thunks.linalg._funmh import expmh, funmh, invsqrtmh, logmh, powmh, sqrtmh
from thunks.linalg._gaussian import gaussian_logpdf
from thunks.linalg._least_squares import least_squares
from thunks.linalg._polar import polar
from thunks.linalg._positive_definite import inv_pd, logdet_pd, solve_pd
from thunks.linalg._solve import solve
from thunks.linalg._sqrtm import sqrtm
from thunks.linalg._svd import svd, svdvals

__all__ = [
    "cholesky",
    "det",
    "eigh",
    "eigvalsh",
    "expm",
    "expmh",
    "funmh",
    "gaussian_logpdf",
    "inv_pd",
    "invsqrtmh",
    "least_squares",
    "logdet_pd",
    "logmh",
    "polar",
    "powmh",
    "solve",
    "solve_continuous_lyapunov",
    "solve_discrete_lyapunov",
    "solve_pd",
    "solve_sylvester",
    "sqrtm",
    "sqrtmh",
    "svd",
    "svdvals",
]  # fmt: skip
