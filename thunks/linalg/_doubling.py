"""The one loop for iterations that double their digits at each step, and a test of its result.

Such iterations are made of matrix products, so where they converge in a few steps they are
faster than a Schur decomposition, above all on an accelerator.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.branches import any_in_batch
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import adjoint, identity_like, orient
from thunks._kernels.native.dense import suits_dense
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul, plus_adjoint

State = TypeVar("State")
Powers = tuple[Array, ...]

KEPT = 5  # squares of a ratio. Each spares a product in every sum, and most series need no more


def squared_norm(a: Array) -> Array:
    return (a * a.conj()).real.sum((-2, -1), keepdims=True)


def converge(
    step: Callable[[State], State],
    error: Callable[[State], Array],
    state: State,
    limit: Array | int,
) -> tuple[State, Array, Array]:
    """The last state, the number of steps, and whether any matrix of the batch has failed.

    An error that first rises above 1 / √eps is a failure, since rounding errors rise with it.
    """
    size = error(state)
    eps = jnp.finfo(size.dtype).eps

    def is_unfinished(carry: tuple[State, Array, Array]) -> Array:
        _, count, size = carry
        return any_in_batch(size > eps) & ~any_in_batch(~(size < eps**-0.5)) & (count < limit)

    def advance(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state = step(carry[0])
        return state, carry[1] + 1, error(state)

    state, count, size = lax.while_loop(is_unfinished, advance, (state, jnp.int32(0), size))
    return state, count, any_in_batch(~(size <= eps))


class Series(NamedTuple):
    """Σ Pᵏ C Qᵏ, with twice the terms at each step (Smith, "Matrix equation XA + BX = C", 1968)."""

    ratios: Powers  # the first few squares of P and of Q, stacked; or of P alone if Q is its twin
    steps: Array

    @staticmethod
    def of(ratios: Powers, twin: str, limit: Array | int) -> tuple["Series", Array]:
        """The series, and whether it needs more steps than the limit.

        Q is P if `twin` is "N", and Pᴴ if it is "C".
        """
        steps, *stacks = series_steps(ratios[0], ratios[-1], jnp.int32(limit), twin=twin)
        return Series(tuple(stacks), steps), any_in_batch(steps < 0)

    def sum(self, c: Array, twin: str) -> Array:
        def kept(i: Array) -> Powers:
            return tuple(lax.dynamic_index_in_dim(p, i, p.ndim - 3, False) for p in self.ratios)

        def step(i: Array, state: tuple[Powers, Array]) -> tuple[Powers, Array]:
            powers, x = lax.cond(i < KEPT, lambda: kept(i), lambda: _squares(state[0])), state[1]
            return powers, x + matmul(matmul(powers[0], x), orient(powers[-1], twin or "N"))

        first = jnp.int32(0)
        return lax.fori_loop(first, self.steps.max(initial=1), step, (kept(first), c))[1]  # type: ignore[no-any-return]


def _stacks(p: Array, q: Array, limit: Array, twin: str) -> list[Array]:
    batch = jnp.broadcast_shapes(p.shape[:-2], q.shape[:-2], limit.shape)
    sides = [p] if twin else [p, q]
    return [jnp.broadcast_to(x[..., None, :, :], (*batch, KEPT, *x.shape[-2:])) for x in sides]


@kernel("mm,nn,", like=lambda p, q, limit, twin: (limit, *_stacks(p, q, limit, twin)))
def series_steps(p: Array, q: Array, limit: Array, *, twin: str) -> tuple[Array, ...]:
    """The number of steps, or -1 for a failure, and the stacks of squares that those steps use."""
    sides = (p.shape[-1] * q.shape[-1]) ** 0.5

    def step(state: tuple[Powers, list[Array], Array]) -> tuple[Powers, list[Array], Array]:
        powers, stacks, i = state
        stacks = [s.at[..., i, :, :].set(x, mode="drop") for s, x in zip(stacks, powers)]
        return _squares(powers), stacks, i + 1

    def error(state: tuple[Powers, list[Array], Array]) -> Array:
        return jnp.sqrt(squared_norm(state[0][0]) * squared_norm(state[0][-1]) / sides)

    ratios: Powers = (p,) if twin else (p, q)
    start = ratios, _stacks(p, q, limit, twin), jnp.int32(0)
    (_, stacks, _), steps, failed = converge(step, error, start, limit.max(initial=0))
    return jnp.full(stacks[0].shape[:-3], jnp.where(failed, -1, steps)), *stacks


@series_steps.defnative
def _(p: Array, q: Array, limit: Array, *, twin: str) -> native.Result:
    if not suits_dense(p, q):
        return NotImplemented
    stacks = [(x.shape[-3:], x.dtype) for x in _stacks(p, q, limit, twin)]
    return native.call("series_steps", [p, q, limit], [((), limit.dtype), *stacks], twin=twin or 0)


def _squares(powers: Powers) -> Powers:
    return tuple(matmul(p, p) for p in powers)


def riccati_limit(a: Array, g: Array, h: Array, limit: int) -> tuple[Array, Array]:
    """The limit of X ↦ H + Aᴴ X (I + G X)⁻¹ A, and whether it failed. With G = 0 it is a `Series`.

    That map applied twice has the same form, with the A, G and H below (Anderson, "Second-order
    convergent algorithms for the steady-state Riccati equation", 1978).
    """

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        a, g, h = state
        w = LUFactors.of(identity_like(a) + matmul(g, h)).inverse()
        wa = matmul(w, a)
        return (
            matmul(a, wa),
            g + matmul(matmul(a, matmul(w, g)), adjoint(a)),
            h + matmul(adjoint(a), matmul(h, wa)),
        )

    start = tuple(jnp.broadcast_arrays(a, g, h))
    (*_, x), _, failed = converge(step, lambda s: squared_norm(s[0]) / a.shape[-1], start, limit)
    return plus_adjoint(x) / 2, failed


def row_sums(*factors: Array) -> Array:
    """The row sums of |A| |B| ..., which bound the rounding error of the product A B ..."""
    sums = abs(factors[-1]).sum(-1, keepdims=True)
    for factor in reversed(factors[:-1]):
        sums = (abs(factor) * sums.mT).sum(-1, keepdims=True)
    return sums


def exceeds_rounding(residual: Array, sums: Array) -> Array:
    """Whether any row of a residual is more than a few eps of the terms that it came from."""
    is_small = row_sums(residual) <= 4 * jnp.finfo(sums.dtype).eps * sums
    return any_in_batch(~(is_small & jnp.isfinite(sums)))
