from thunks.linalg._cholesky import cholesky
from thunks.linalg._det import det
from thunks.linalg._gaussian import gaussian_logpdf
from thunks.linalg._least_squares import least_squares
from thunks.linalg._positive_definite import inv_pd, logdet_pd, solve_pd
from thunks.linalg._solve import solve

__all__ = [
    "cholesky",
    "det",
    "gaussian_logpdf",
    "inv_pd",
    "least_squares",
    "logdet_pd",
    "solve",
    "solve_pd",
]
