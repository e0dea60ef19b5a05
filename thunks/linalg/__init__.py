"""Linear algebra with fast derivatives, which stay right where JAX's fail.

Leading axes are batch axes, and they broadcast. `a^H` stands for the conjugate transpose of `a`.
A Hermitian input, which for real numbers is a symmetric one, is read as `(a + a^H) / 2`, so its
gradient is Hermitian too. (`thunks.blas` reads one triangle.) Input outside an op's domain gives
NaN. A tie is a group of eigenvalues or singular values that are equal to within rounding.
"""

from thunks.linalg._banded import solve_banded
from thunks.linalg._banded_cholesky import BandedCholesky
from thunks.linalg._cholesky import Cholesky, cholesky
from thunks.linalg._cholesky_update import cholesky_update
from thunks.linalg._det import det
from thunks.linalg._eig import eig, eigvals
from thunks.linalg._eigh import eigh, eigvalsh
from thunks.linalg._equations import (
    solve_continuous_lyapunov,
    solve_discrete_lyapunov,
    solve_sylvester,
)
from thunks.linalg._expm import expm
from thunks.linalg._gaussian import gaussian_logpdf
from thunks.linalg._least_squares import least_squares, pinv
from thunks.linalg._logm import logm
from thunks.linalg._lu import LU
from thunks.linalg._polar import polar
from thunks.linalg._positive_definite import inv_pd, logdet_pd, solve_pd
from thunks.linalg._qr import qr
from thunks.linalg._riccati import solve_continuous_are, solve_discrete_are
from thunks.linalg._solve import inv, slogdet, solve
from thunks.linalg._spectral import (
    Spectral,
    expmh,
    funmh,
    invsqrtmh,
    logmh,
    powmh,
    sqrtmh,
    trace_funmh,
)
from thunks.linalg._sqrtm import sqrtm
from thunks.linalg._subspaces import low_rank, projector
from thunks.linalg._svd import svd, svdvals

__all__ = [
    "LU",
    "BandedCholesky",
    "Cholesky",
    "Spectral",
    "cholesky",
    "cholesky_update",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "expmh",
    "funmh",
    "gaussian_logpdf",
    "inv",
    "inv_pd",
    "invsqrtmh",
    "least_squares",
    "logdet_pd",
    "logm",
    "logmh",
    "low_rank",
    "pinv",
    "polar",
    "powmh",
    "projector",
    "qr",
    "slogdet",
    "solve",
    "solve_banded",
    "solve_continuous_are",
    "solve_continuous_lyapunov",
    "solve_discrete_are",
    "solve_discrete_lyapunov",
    "solve_pd",
    "solve_sylvester",
    "sqrtm",
    "sqrtmh",
    "svd",
    "svdvals",
    "trace_funmh",
]
