"""The factor of L Lᴴ + σ X Xᴴ, with σ = ±1, by one reflector for each column of L.

Take the column l, with its pivot turned positive, and let (c, s) be the row of [l X] at the pivot,
divided by r so that |c|² + σ |s|² = 1. Then each row changes by

    l' = c̄ l + σ x·s̄,    x' = x - s (l + l') / (1 + c),

which keeps l lᴴ + σ X Xᴴ, and leaves r and zeros in the pivot's row. This divides only by the new
pivots, so L may be singular. For σ = -1 it is a hyperbolic reflector.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.portable.batches import each, zeros_with
from thunks._kernels.portable.substitution import quotient


def _phase(z: Array) -> Array:
    z = lax.stop_gradient(z)
    return jnp.where(z == 0, 1, jnp.sign(z))


def _dot(x: Array, s: Array) -> Array:
    return (x * s.conj()[None]).sum(-1)


def _sweep(l: Array, x: Array, sign: int) -> tuple[Array, Array, Array]:
    rows = jnp.arange(l.shape[-1])

    def step(x: Array, item: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array, Array]]:
        j, column = item
        row = jnp.concatenate([column[j, None], x[j]])
        size = lax.stop_gradient(abs(row).max())
        scaled = row / jnp.where(size == 0, 1, size).astype(row.dtype)
        squares = (scaled * scaled.conj()).real
        total = squares[0] + sign * squares[1:].sum()
        r = size * jnp.sqrt(total if sign > 0 else jnp.where(total > 0, total, jnp.nan))
        r, phase = r.astype(row.dtype), _phase(row[0])
        unit = quotient(row, r)
        c, s = jnp.where(r == 0, 1, unit[0]), jnp.where(r == 0, 0, unit[1:])
        g, y = phase.conj() * c, phase.conj() * jnp.where(rows >= j, column, 0)
        new = g.conj() * y + sign * _dot(x, s)
        if sign > 0 and x.shape[-1] == 1:  # the same, without cancelling where x is the larger
            x = (g * x - s[None] * y[:, None]) * ((1 + g.conj()) / (1 + g))
        else:
            x = x - s[None] * ((y + new) / (1 + g))[:, None]
        new = jnp.where(rows > j, new, jnp.where(rows == j, r, 0))
        return jnp.where(rows[:, None] > j, x, 0), (new, c, s)

    columns, c, s = lax.scan(step, x, (rows, l.T))[1]
    has_failed = jnp.isnan(jnp.diagonal(columns)).any()
    return jnp.tril(columns.T * jnp.where(has_failed, jnp.nan, 1).astype(l.dtype)), c, s


def sweep(l: Array, x: Array, sign: int) -> tuple[Array, Array, Array]:
    """The new factor, and each column's c and s. c keeps the phase of the old pivot."""
    return each(functools.partial(_sweep, sign=sign), l.ndim - 2, l, x)


# After the reflector, a change leaves ẋ in the pivot's row, and an imaginary part in the pivot. A
# small rotation by ω = ẋ / r and a small phase remove them: l̇' gains σ x'·ω̄ and ẋ' loses l' ω. The
# pullback is the adjoint of those steps, and it undoes the reflectors to find each x' again.
def _pullback(l: Array, c: Array, s: Array, gl: Array, sign: int) -> tuple[Array, Array]:
    rows = jnp.arange(l.shape[-1])

    def step(
        state: tuple[Array, Array], item: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        (x, gx), (j, new, c, s, gnew) = state, item
        phase, at_pivot = _phase(c), jnp.where(rows == j, quotient(jnp.ones_like(c), new[j]), 0)
        g, gnew = phase.conj() * c, jnp.where(rows >= j, gnew, 0)
        gomega = (sign * gnew.conj()[:, None] * x - new.conj()[:, None] * gx).sum(0)
        gx += at_pivot[:, None] * gomega[None]
        if jnp.iscomplexobj(l):
            turn = (gnew.conj() * new).sum()
            gnew += at_pivot * (turn - turn.conj()) / 2
        t = _dot(gx, s) / (1 + g.conj())
        x += s[None] * (new - sign * _dot(x, s) / (1 + g.conj()))[:, None]
        gx += sign * s[None] * (gnew - t)[:, None]
        return (x, gx), jnp.where(rows >= j, phase * (g * (gnew - t) - t), 0)

    zeros = zeros_with(s.shape, gl)
    (_, gx), columns = lax.scan(step, (zeros, zeros), (rows, l.T, c, s, gl.T), reverse=True)
    return columns.T, gx


def pullback(l: Array, c: Array, s: Array, gl: Array, sign: int) -> tuple[Array, Array]:
    """The gradients for L and X, from the results of `sweep` and the gradient for the first."""
    return each(functools.partial(_pullback, sign=sign), l.ndim - 2, l, c, s, gl)
