"""A banded log-determinant and solve, value and gradient, against lax.scan and SciPy's value.

SciPy computes no gradient, so it is a floor. The aim is at most 4 times its time.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from benchmarks.cases import gradient_case, normal
from benchmarks.harness import Case
from thunks.linalg import BandedCholesky, solve_banded


def ours(ab: Any, b: Any) -> Any:
    k = BandedCholesky(ab, lower=True)
    return k.logdet(), k.solve(b)


def by_windows(ab: Any, b: Any) -> Any:
    """The carry is what the earlier columns subtract from the later ones."""
    width, n = ab.shape
    inside = jnp.arange(n)[:, None] + jnp.arange(width)[None] < n

    def forward(taken: Any, item: Any) -> Any:
        column, entry = item[0] - taken[0][0], item[1] - taken[1][0]
        l = column / jnp.sqrt(column[0])
        w = entry / l[0]
        rest = taken[0][1:, 1:] + l[1:, None] * l[None, 1:], taken[1][1:] + l[1:] * w
        return tuple(jnp.pad(x, (0, 1)) for x in rest), (l, w)

    def backward(later: Any, item: Any) -> Any:
        l, w = item
        x = (w - (l[1:] * later).sum()) / l[0]
        return jnp.concatenate([x[None], later[:-1]]), x

    start = jnp.zeros((width, width)), jnp.zeros(width)
    l, w = lax.scan(forward, start, (jnp.where(inside, ab.T, 0), b))[1]
    x = lax.scan(backward, jnp.zeros(width - 1), (l, w), reverse=True)[1]
    return 2 * jnp.log(l[:, 0]).sum(), x


def by_scalars(ab: Any, b: Any) -> Any:
    """For two off-diagonals, as L D Lᵀ with a carry of scalars."""

    def forward(taken: Any, item: Any) -> Any:
        (s00, s10, s11, t0, t1), (a0, a1, a2, entry) = taken, item
        d, below, w = a0 - s00, a1 - s10, entry - t0
        l1, l2 = below / d, a2 / d
        return (s11 + l1 * below, l2 * below, l2 * a2, t1 + l1 * w, l2 * w), (d, l1, l2, w)

    def backward(later: Any, item: Any) -> Any:
        l1, l2, w = item
        x = w - l1 * later[0] - l2 * later[1]
        return (x, later[0]), x

    rows = [jnp.where(jnp.arange(len(b)) + i < len(b), row, 0) for i, row in enumerate(ab)]
    d, l1, l2, w = lax.scan(forward, (0.0,) * 5, (*rows, b))[1]
    return jnp.log(d).sum(), lax.scan(backward, (0.0, 0.0), (l1, l2, w / d), reverse=True)[1]


def _in_scipy(ab: Any, b: Any) -> Any:
    l = scipy.linalg.cholesky_banded(ab, lower=True, check_finite=False)
    return 2 * np.log(l[0]).sum(), scipy.linalg.cho_solve_banded((l, True), b, check_finite=False)


def _tridiagonal(ab: Any, b: Any) -> Any:
    below, above = jnp.pad(ab[2, :-1], (1, 0)), jnp.pad(ab[0, 1:], (0, 1))
    return lax.linalg.tridiagonal_solve(below, ab[1], above, b[:, None])[:, 0]


def run(quick: bool) -> Iterator[Case]:
    for n in (40,) if quick else (100_000, 1_000_000):
        for u, target in (2, 1), (16, 2):
            ab, b = normal(u + 1, n), normal(n)
            ab[0] = abs(ab[0]) + 6 * u
            plain = {"windows": by_windows} | ({"scalars": by_scalars} if u == 2 else {})
            name = f"BandedCholesky, n = {n}, {u} off-diagonals, {ab.nbytes / 1e6:.1f} MB"
            floors = {"SciPy's value": partial(_in_scipy, ab, b)}
            yield gradient_case(
                name, ours, plain, [ab, b], target, floors=floors, floor_target=0.25
            )

        ab = normal(3, n) + np.array([[0], [4], [0]])
        yield gradient_case(
            f"solve_banded, n = {n}, tridiagonal",
            partial(solve_banded, (1, 1)),
            {"tridiagonal_solve": _tridiagonal},
            [ab, b],
            floors={"SciPy's value": partial(scipy.linalg.solve_banded, (1, 1), ab, b)},
            floor_target=0.25,
        )
