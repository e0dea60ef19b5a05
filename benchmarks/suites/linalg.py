"""The ops that rest on Cholesky, LU or QR factors: value and gradient, beside their floors."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import Array

from benchmarks.cases import Row, normal, positive_definite, symmetric
from benchmarks.floors import with_floor
from benchmarks.harness import Case
from thunks import linalg

jnl = jnp.linalg


def _logdet(l: Array) -> Array:
    return 2 * jnp.log(l.diagonal()).sum()


@jax.custom_vjp
def _logdet_by_hand(a: Array) -> Array:
    return _logdet(jnl.cholesky(a))


_logdet_by_hand.defvjp(
    lambda a: (_logdet(l := jnl.cholesky(a)), l),
    lambda l, dy: (dy * jsl.cho_solve((l, True), jnp.eye(len(l), dtype=l.dtype)),),
)


def _by_qr(a: Array, b: Array) -> Array:
    q, r = jnl.qr(a)
    return jsl.solve_triangular(r, b @ q)


def _by_normal_equations(a: Array, b: Array) -> Array:
    """It squares the condition number, so it suits only easy problems, such as this one."""
    return jsl.solve(a.T @ a, b @ a, assume_a="pos")


def rows(n: int) -> dict[str, Row]:
    b, p = normal(n, n, seed=1), positive_definite(n)
    near_identity, tall = np.eye(n) + normal(n, n) / np.sqrt(16 * n), normal(2 * n, max(1, n // 2))
    return {
        "logdet_pd": Row(
            linalg.logdet_pd,
            [p],
            {
                "cholesky": lambda a: _logdet(jnl.cholesky(a)),
                "custom_vjp": _logdet_by_hand,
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
            {
                "lstsq": lambda a, b: jnl.lstsq(a, b)[0],
                "QR": _by_qr,
                "normal equations": _by_normal_equations,
            },
            lambda t, a, b: t.linalg.lstsq(a, b[:, None]).solution[:, 0],
        ),
        "pinv": Row(linalg.pinv, [tall], {"plain": jnl.pinv}, lambda t, a: t.linalg.pinv(a)),
    }


def run(quick: bool) -> Iterator[Case]:
    n = 6 if quick else 1024
    for name, row in rows(n).items():
        height, width = row.args[0].shape
        case = row.case(f"{name}, " + (f"n = {n}" if height == width else f"{height} x {width}"))
        yield with_floor(case, name, row.args[0])
