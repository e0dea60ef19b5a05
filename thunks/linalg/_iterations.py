"""Iterations that double their digits at each step, and the test of whether to trust the result.

They are made of matrix products, so where they converge they are several times as fast as a Schur
decomposition, and they run on any backend.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.branches import any_in_batch
from thunks._kernels.matrices import identity_like, orient
from thunks._kernels.products import matmul
from thunks.linalg._common import peak
from thunks.linalg._solve import LU


def _norm(a: Array) -> Array:
    return jnp.sqrt((a * a.conj()).real.sum((-2, -1), keepdims=True))


def _converge(
    step: Callable[[Any], Any], error: Callable[[Any], Array], state: Any, most_steps: int
) -> tuple[Any, Array]:
    """Steps until each matrix of the batch has converged or diverged, and says which converged."""
    size = error(state)
    eps = jnp.finfo(size.dtype).eps

    def is_unfinished(carry: Any) -> Array:
        count, size, _ = carry
        return any_in_batch((eps < size) & (size < 1 / eps)) & (count < most_steps)

    def advance(carry: Any) -> Any:
        state = step(carry[2])
        return carry[0] + 1, error(state), state

    _, size, state = lax.while_loop(is_unfinished, advance, (0, size, state))
    return state, size <= eps


def _spare_bits(a: Array) -> int:
    """A slow iteration amplifies rounding errors, which on a graded or triangular matrix the Schur
    form does not. So each stops before it has lost a sixth of its digits."""
    return jnp.finfo(a.dtype).nmant // 6


def sum_series(a: Array, b: Array, c: Array, twin: str, is_shifted: bool) -> tuple[Array, Array]:
    """Σ Aᵏ C Bᵏ, by Smith's doubling: twice the terms at each step.

    If `twin` is "N" or "C", B is known to be A or Aᴴ. A shifted A has rounding errors of its own,
    which k steps amplify about 2ᵏ⁻⁵ times.
    """

    def step(state: Any) -> Any:
        powers, x = state
        term = matmul(matmul(powers[0], x), orient(powers[-1], twin or "N"))
        return [matmul(p, p) for p in powers], x + term

    def error(state: Any) -> Array:
        return _norm(state[0][0]) * _norm(state[0][-1])

    c += jnp.zeros_like(a[..., :1]) + jnp.zeros_like(b[..., :1, :])  # with every batch axis
    most_steps = 5 + _spare_bits(a) if is_shifted else 20
    (_, x), converged = _converge(step, error, ([a] if twin else [a, b], c), most_steps)
    return x, converged


def square_root(a: Array) -> tuple[Array, Array]:
    """The principal root, by cyclic reduction: Newton's method, in a stable form.

    Its k steps amplify rounding errors about 4ᵏ⁻⁴ times.
    """
    scale = peak(a)
    scale *= _norm(a / scale) / a.shape[-1] ** 0.5
    eye = identity_like(a)

    def step(state: Any) -> Any:
        y, z = state
        y = -matmul(y, LU.of(z).solve(y))
        return y, z + 2 * y

    start = eye - a / scale, 2 * (eye + a / scale)
    (_, z), converged = _converge(step, lambda s: _norm(s[0]) ** 2, start, 4 + _spare_bits(a) // 2)
    return z * (jnp.sqrt(scale) / 4), converged


def row_sums(*factors: Array) -> Array:
    """The row sums of |A| |B| ..., which bound the rounding error of the product A B ..."""
    sums = jnp.ones_like(factors[-1].mT[..., :1].real)
    for factor in reversed(factors):
        sums = matmul(abs(factor), sums)
    return sums


def is_rounding_error(residual: Array, sums: Array) -> Array:
    """Whether, in every row, a residual is within a few eps of the terms that it came from."""
    is_small = row_sums(residual) <= 8 * jnp.finfo(sums.dtype).eps * sums
    return (is_small & jnp.isfinite(sums)).all(-2, keepdims=True)
