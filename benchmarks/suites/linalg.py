"""The ops that rest on Cholesky, LU or QR factors, value and gradient, at n = 2048.

A row's floor is its large calls to BLAS and LAPACK made through SciPy, on arrays that are already
stored by columns. The aim is 0.85 of that speed, and at least 0.8 of PyTorch's.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from scipy.linalg import blas, lapack

from benchmarks.cases import Row, normal, positive_definite, symmetric
from benchmarks.harness import Case, Function
from thunks import linalg

jnl = jnp.linalg


def rows(n: int) -> dict[str, Row]:
    b, p = normal(n, n, seed=1), positive_definite(n)
    near_identity, tall = np.eye(n) + normal(n, n) / np.sqrt(16 * n), normal(2 * n, max(1, n // 2))
    return {
        "logdet_pd": Row(
            linalg.logdet_pd,
            [p],
            {
                "cholesky": lambda a: 2 * jnp.log(jnl.cholesky(a).diagonal()).sum(),
                "slogdet": lambda a: jnl.slogdet(a)[1],
            },
            lambda t, a: t.logdet(a),
            2,
        ),
        "cholesky": Row(
            linalg.cholesky, [p], {"plain": jnl.cholesky}, lambda t, a: t.linalg.cholesky(a), 1.3
        ),
        "inv_pd": Row(
            linalg.inv_pd,
            [p],
            {
                "inv": lambda a: jnl.inv(symmetric(a)),
                "cho_solve": lambda a: jsl.cho_solve((jnl.cholesky(a), True), jnp.eye(n)),
            },
            lambda t, a: t.linalg.inv(symmetric(a)),
            1.3,
        ),
        "solve_pd": Row(
            linalg.solve_pd,
            [p, b],
            {
                "solve": lambda a, b: jnl.solve(symmetric(a), b),
                "assume pos": lambda a, b: jsl.solve(symmetric(a), b, assume_a="pos"),
            },
            lambda t, a, b: t.linalg.solve(symmetric(a), b),
        ),
        "solve": Row(
            linalg.solve,
            [near_identity, b],
            {"plain": jnl.solve},
            lambda t, a, b: t.linalg.solve(a, b),
        ),
        "inv": Row(
            linalg.inv, [near_identity], {"plain": jnl.inv}, lambda t, a: t.linalg.inv(a), 1.3
        ),
        "slogdet": Row(
            lambda a: linalg.slogdet(a)[1],
            [near_identity],
            {"plain": lambda a: jnl.slogdet(a)[1]},
            lambda t, a: t.linalg.slogdet(a)[1],
            1.3,
        ),
        "det": Row(linalg.det, [near_identity], {"plain": jnl.det}, lambda t, a: t.linalg.det(a)),
        "least_squares": Row(
            linalg.least_squares,
            [tall, normal(2 * n)],
            {"lstsq": lambda a, b: jnl.lstsq(a, b)[0], "pinv": lambda a, b: jnl.pinv(a) @ b},
            lambda t, a, b: t.linalg.lstsq(a, b[:, None]).solution[:, 0],
            3,
        ),
        "pinv": Row(linalg.pinv, [tall], {"plain": jnl.pinv}, lambda t, a: t.linalg.pinv(a)),
    }


def _potrf(a: Any) -> Any:
    return lapack.dpotrf(a, lower=1)[0]


def potrf_potri(a: Any) -> Any:
    return lapack.dpotri(_potrf(a), lower=1, overwrite_c=1)[0]


def _getrf_getri(a: Any) -> Any:
    lu, pivots, _ = lapack.dgetrf(a)
    return lapack.dgetri(lu, pivots, int(lapack.dgetri_lwork(len(a))[0]), overwrite_lu=1)[0]


def _cholesky(a: Any) -> Any:
    l = _potrf(a)
    s = blas.dtrsm(1, l, blas.dtrmm(1, l, a, lower=1, trans_a=1), lower=1, trans_a=1, overwrite_b=1)
    return blas.dtrsm(1, l, s, side=1, lower=1, overwrite_b=1)


def _inv_pd(a: Any) -> Any:
    z = potrf_potri(a)
    return blas.dsymm(1, z, blas.dsymm(1, z, a, lower=1), side=1, lower=1)


def _inv(a: Any) -> Any:
    z = _getrf_getri(a)
    return blas.dgemm(1, blas.dgemm(1, z, a, trans_a=1), z, trans_b=1)


def _solve_pd(a: Any, b: Any) -> Any:
    l = _potrf(a)
    return blas.dgemm(1, *(lapack.dpotrs(l, b, lower=1)[0] for _ in range(2)), trans_b=1)


def _solve(a: Any, b: Any) -> Any:
    lu, pivots, _ = lapack.dgetrf(a)
    return blas.dgemm(1, *(lapack.dgetrs(lu, pivots, b, t)[0] for t in (1, 0)), trans_b=1)


def _least_squares(a: Any, b: Any) -> Any:
    packed, tau, *_ = lapack.dgeqrf(a, int(lapack.dgeqrf_lwork(*a.shape)[0]))
    products = [lapack.dormqr("L", t, packed, tau, b[:, None], 1)[0] for t in "TN"]
    return lapack.dtrtri(packed[: len(tau)]), products


FLOORS: dict[str, tuple[str, Function]] = {
    "logdet_pd": ("potrf + potri", potrf_potri),
    "cholesky": ("potrf + trmm + 2 trsm", _cholesky),
    "inv_pd": ("potrf + potri + 2 symm", _inv_pd),
    "solve_pd": ("potrf + 2 potrs + gemm", _solve_pd),
    "solve": ("getrf + 2 getrs + gemm", _solve),
    "inv": ("getrf + getri + 2 gemm", _inv),
    "slogdet": ("getrf + getri", _getrf_getri),
    "det": ("getrf + getri", _getrf_getri),
    "least_squares": ("geqrf + trtri + 2 ormqr", _least_squares),
}


def run(quick: bool) -> Iterator[Case]:
    n = 6 if quick else 2048
    for name, row in rows(n).items():
        height, width = row.args[0].shape
        case = row.case(f"{name}, " + (f"n = {n}" if height == width else f"{height} x {width}"))
        if name in FLOORS:
            calls, floor = FLOORS[name]
            case.floors[calls] = partial(floor, *map(np.asfortranarray, row.args))
        yield case
