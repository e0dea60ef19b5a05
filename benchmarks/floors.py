"""Floors: the least work that an op's value and gradient need, done by SciPy's LAPACK and BLAS.

A floor factorizes its matrix, and then does the fewest flops that are known to give the rest, as
matrix products. One `gemm` is 2n³ flops. Its arguments are already stored by columns, and it makes
no other pass over them. So it does not compute the gradient, and no op should beat it by much.
"""

from functools import partial

import numpy as np
from scipy.linalg import blas, lapack

from benchmarks.harness import Case, Function

Matrix = np.ndarray


def _gemms(count: float, a: Matrix) -> None:
    """As many flops as `count` products of square matrices like `a`."""
    n, result = len(a), np.empty_like(a, order="F")
    columns = round(count * n)
    for start in range(0, columns, n):
        panel = a[:, : columns - start]
        blas.dgemm(1, panel, panel, c=result, trans_b=1, overwrite_c=1)


def _potrf(a: Matrix) -> Matrix:
    return lapack.dpotrf(a, lower=1, clean=0)[0]


def _potri(a: Matrix) -> Matrix:
    return lapack.dpotri(_potrf(a), lower=1, overwrite_c=1)[0]


def _geqrt(a: Matrix) -> Matrix:
    return lapack.dgeqrt(min(64, *a.shape), a)[0]


def _gesdd(a: Matrix) -> Matrix:
    return lapack.dgesdd(a, lwork=int(lapack.dgesdd_lwork(*a.shape)[0]))[0]


_FACTORIZATIONS: dict[str, Function] = {
    "potrf": _potrf,
    "potrf + potri": _potri,
    "getrf": lapack.dgetrf,
    "geqrt": _geqrt,
    "syevd": partial(lapack.dsyevd, lower=1),
    "gesdd": _gesdd,
}

# For each op, its factorization and the `gemm`s that follow. The solves have n right-hand sides.
_LEAST_WORK = {
    "gaussian_logpdf": ("potrf + potri", 0),  # the gradient is the inverse
    "logdet_pd": ("potrf + potri", 0),
    "cholesky": ("potrf", 1 / 3),  # the factorization run backward takes twice its n³ / 3 flops
    "inv_pd": ("potrf + potri", 1),  # L⁻ᵀ (L⁻¹ S L⁻ᵀ) L⁻¹: n³ for each step, as in `sygst`
    "solve_pd": ("potrf", 3),  # two solves, and their product
    "solve": ("getrf", 3),
    "inv": ("getrf", 2 / 3 + 2),  # the inverse from the factors, and a product on each side
    "slogdet": ("getrf", 2 / 3),
    "det": ("getrf", 2 / 3),
    "least_squares": ("geqrt", 0),  # with one right-hand side, the rest is of lower order
    "eigvalsh": ("syevd", 1 / 2),  # V diag(dw) Vᵀ is symmetric
    "eigh": ("syevd", 2 + 1 / 2),  # Vᵀ dV, and the symmetric V S Vᵀ
    "svdvals": ("gesdd", 1),
    "svd": ("gesdd", 4),  # Uᵀ dU, Vᵀ dV, and U C Vᵀ
}


def with_floor(case: Case, op: str, matrix: Matrix) -> Case:
    """Adds the floor of `op` for this matrix, if it has one."""
    if op in _LEAST_WORK:
        (calls, count), columns = _LEAST_WORK[op], np.asfortranarray(matrix)

        def floor() -> None:
            _FACTORIZATIONS[calls](columns)
            if count:
                _gemms(count, columns)

        case.floors[calls + (f" + {count:.2g} gemm" if count else "")] = floor
    return case
