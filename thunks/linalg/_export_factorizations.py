from thunks.linalg._cholesky import Cholesky, cholesky
from thunks.linalg._det import det
from thunks.linalg._gaussian import gaussian_logpdf
from thunks.linalg._least_squares import least_squares, pinv
from thunks.linalg._lu import LU
from thunks.linalg._positive_definite import inv_pd, logdet_pd, solve_pd
from thunks.linalg._solve import inv, slogdet, solve

__all__ = [
    "LU",
    "Cholesky",
    "cholesky",
    "det",
    "gaussian_logpdf",
    "inv",
    "inv_pd",
    "least_squares",
    "logdet_pd",
    "pinv",
    "slogdet",
    "solve",
    "solve_pd",
]
