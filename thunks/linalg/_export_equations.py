from thunks.linalg._eig import eig, eigvals
from thunks.linalg._equations import (
    solve_continuous_lyapunov,
    solve_discrete_lyapunov,
    solve_sylvester,
)
from thunks.linalg._expm import expm
from thunks.linalg._logm import logm
from thunks.linalg._riccati import solve_continuous_are, solve_discrete_are
from thunks.linalg._sqrtm import sqrtm

__all__ = [
    "eig",
    "eigvals",
    "expm",
    "logm",
    "solve_continuous_are",
    "solve_continuous_lyapunov",
    "solve_discrete_are",
    "solve_discrete_lyapunov",
    "solve_sylvester",
    "sqrtm",
]
