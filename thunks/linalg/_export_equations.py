from thunks.linalg._equations import (
    solve_continuous_lyapunov,
    solve_discrete_lyapunov,
    solve_sylvester,
)
from thunks.linalg._expm import expm
from thunks.linalg._sqrtm import sqrtm

__all__ = [
    "expm",
    "solve_continuous_lyapunov",
    "solve_discrete_lyapunov",
    "solve_sylvester",
    "sqrtm",
]
