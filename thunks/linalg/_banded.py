"""Solves with a banded matrix. As in `_solve.py`, the equation gives the derivative.

dB = A⁻ᵀ dX is one more solve, and of dA = -dB Xᵀ only the band is made.
"""

import operator
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.banded import band_product, gbtrf, gbtrs
from thunks._ops.op import op
from thunks._rules import implicit
from thunks.linalg._common import linear_solve, matrices

Factors = tuple[Array, Array]


def _solve_banded(ab: Array, b: Array, *, factors: Factors, lower: int) -> Array:
    times, substitute = (partial(f, lower=lower) for f in (_times, _substitute))
    return linear_solve(times, substitute, ab, b, factors)


def _times(ab: Array, x: Array, *, lower: int) -> Array:
    return band_product(ab, x, upper=ab.shape[-1] - 1 - lower, transpose=False)


def _residual(x: Array, ab: Array, b: Array, *, lower: int) -> Array:
    return _times(ab, x, lower=lower) - b


def _substitute(_: object, b: Array, *, factors: Factors, lower: int, transpose: bool) -> Array:
    return gbtrs(*factors, b, lower=lower, transpose=transpose)


_solution = implicit(
    _solve_banded, _residual, linear_solve=_substitute, check=False, name="solve_banded"
)


def band_and_columns(name: str, ab: ArrayLike, b: ArrayLike) -> list[Array]:
    """The band, and the right-hand sides as matrices."""
    return matrices(name, ab=(ab, "wn"), b=(b, "n1" if jnp.asarray(b).ndim == 1 else "nk"))


@op
def solve_banded(l_and_u: Sequence[int], ab: ArrayLike, b: ArrayLike) -> Array:
    """Solves `a @ x = b` for a banded `a`, given its diagonals as in `scipy.linalg.solve_banded`.

    Time and memory are linear in n, for the gradient too. It uses LU factors with partial pivoting.
    If `a` is singular so that a pivot is zero, `x` is not finite.

    Args:
        l_and_u: The numbers of diagonals below and above the main one, `(l, u)`.
        ab: The diagonals of `a` as rows, from the highest to the lowest, in the shape
            (..., l + u + 1, n). So `a[i, j]` is at `ab[u + i - j, j]`. Entries that lie outside the
            matrix are never read, and their gradient is zero.
        b: A vector of shape (n,), or matrices of shape (..., n, k).

    >>> ab = jnp.array([[0.0, 1.0, 1.0], [0.0, 0.0, 1.0], [2.0, 4.0, 0.0]])
    >>> print(thunks.linalg.solve_banded((1, 1), ab, jnp.array([1.0, 5.0, 7.0])))
    [1. 1. 3.]
    """
    try:
        lower, upper = map(operator.index, l_and_u)
    except (TypeError, ValueError):
        lower = upper = -1
    if min(lower, upper) < 0:
        raise ValueError(
            f"solve_banded: l_and_u is {l_and_u!r}. Pass the numbers of diagonals below and above "
            "the main one, such as (1, 1)."
        )
    band, x = band_and_columns("solve_banded", ab, b)
    width, n = band.shape[-2:]
    if width != lower + upper + 1:
        raise ValueError(
            f"solve_banded: ab has {width} rows, but l_and_u is {(lower, upper)}. Pass one row for "
            f"each diagonal: l + u + 1 = {lower + upper + 1}."
        )
    if n:
        lower = min(lower, n - 1)  # diagonals beyond that lie outside the matrix
        band = band[..., max(upper - n + 1, 0) : upper + lower + 1, :]
        factors = gbtrf(lax.stop_gradient(band), lower=lower)
        x = _solution(band.mT, x, factors=factors, lower=lower)
    else:
        x += band[..., 0, :, None]
    return x[..., 0] if jnp.asarray(b).ndim == 1 else x
