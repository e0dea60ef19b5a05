"""The stabilizing solution of a Riccati equation, as a constant.

A stable subspace gives a first solution (Van Dooren, "A generalized eigenvalue approach for solving
Riccati equations", 1981), and Newton's method removes the errors of its basis.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.exponential import power_of_two
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import adjoint, identity_like, largest
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul, plus_adjoint
from thunks._kernels.schur import Schur, eigenvalues, gebal, gges
from thunks._kernels.sylvester import by_schur

Linearize = Callable[[Array], tuple[Array, Array]]


def _nearest_power(log: Array) -> Array:
    """A power of two, so that scaling by it is exact. 1 where there is nothing to go by."""
    return power_of_two(jnp.where(jnp.isfinite(log), jnp.round(log), 0))


def _scales(
    a: Array, b: Array, q: Array, r: Array, is_cheap: Array, discrete: bool
) -> tuple[Array, Array]:
    """Units for the states and the inputs, as rows, in which X is about 1."""
    a, b, q, costs = abs(a), abs(b), abs(q), abs(jnp.diagonal(r, 0, -2, -1))[..., None, :]
    # In one step, or in the time that A takes to act, an input costs this much through the state.
    effect = b if discrete else jnp.where(is_cheap, b / largest(a), 0)
    costs += (effect * matmul(q, effect)).sum(-2, keepdims=True)
    inputs = _nearest_power(-jnp.log2(costs) / 2)
    b *= inputs

    # For scalars, X is about the larger of A / B² and √Q / B.
    log_a, log_b, log_q = (jnp.log2(largest(x)) for x in (a, b, q))
    rate = jnp.maximum(jnp.maximum(log_a, 0) if discrete else log_a, log_b + log_q / 2)
    common = _nearest_power(jnp.where(log_b > -jnp.inf, log_b - rate / 2, (log_a - log_q) / 2))
    b, q = b / common, q * common * common

    # Balancing by diag(D, D⁻¹) is a change of units (Benner, "Symplectic balancing of Hamiltonian
    # matrices", 2001).
    a, n = jnp.where(identity_like(a) != 0, 0, a), a.shape[-1]
    logs = jnp.log2(gebal(jnp.block([[a, matmul(b, b.mT)], [q, a.mT]])))[..., None, :]
    return common * _nearest_power((logs[..., :n] - logs[..., n:]) / 2), inputs


@kernel("nn,nm,nn,mm,nn,nm,ij", like=lambda a, *_, **__: a)
def riccati_by_subspace(*system: Array, discrete: bool, balanced: bool) -> Array:
    """For A, B, Q, R, E and S: the X whose graph is the stable subspace of the extended pencil.

    A last operand says whether to take the inputs for cheap, so that X is set by the slow modes.
    """
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in system))
    a, b, q, r, e, s, is_cheap = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in system)
    n, m = b.shape[-2:]
    d = jnp.ones_like(a[..., :1, :])
    if balanced:
        d, inputs = (x.astype(a.dtype) for x in _scales(a, b, q, r, is_cheap, discrete))
        a, e, b = a * (d / d.mT), e * (d / d.mT), b * inputs / d.mT
        q, r, s = q * d * d.mT, r * inputs * inputs.mT, s * inputs * d.mT
        if not discrete:  # and a unit of time
            unit = jnp.maximum(jnp.sqrt(largest(a)), largest(b))
            unit = _nearest_power(jnp.log2(unit)).astype(a.dtype)
            a, q, b, s = a / unit / unit, q / unit / unit, b / unit, s / unit

    # The columns for the states and the costates. Those for the inputs are eliminated.
    o, p = jnp.zeros_like(a), jnp.zeros_like(b.mT)
    if discrete:
        h = jnp.block([[a, o], [-q, adjoint(e)], [adjoint(s), p]])
        j = jnp.block([[e, o], [o, adjoint(a)], [p, -adjoint(b)]])
    else:
        h = jnp.block([[a, o], [-q, -adjoint(a)], [adjoint(s), adjoint(b)]])
        j = jnp.block([[e, o], [o, adjoint(e)], [p, p]])
    if m:
        rest = adjoint(jnp.linalg.qr(jnp.concatenate([b, -s, r], -2), "complete")[0][..., m:])
        h, j = matmul(rest, h), matmul(rest, j)

    basis = gges(h, j, discrete=discrete)
    x = LUFactors.of(matmul(e, basis[..., :n, :]).mT).solve(basis[..., n:, :].mT).mT
    return plus_adjoint(x) / 2 / d / d.mT


class Iterate(NamedTuple):
    x: Array
    closed_loop: Array
    form: Schur  # of the closed loop
    error: Array  # the size of Newton's step from here
    margin: Array  # how far the closed loop is from unstable

    @staticmethod
    def blank(x: Array) -> "Iterate":
        zero = jnp.zeros_like(largest(x))
        return Iterate(x, jnp.zeros_like(x), Schur.blank(x), zero + jnp.inf, zero)


def _margins(closed_loop: Array, form: Schur, discrete: bool) -> tuple[Array, Array]:
    """The least distance to instability beyond rounding error, and whether that is small."""
    values, eps = eigenvalues(form.t)[..., None, :], jnp.finfo(closed_loop.dtype).eps
    noise = (abs(form.w).mT * matmul(abs(closed_loop), abs(form.v))).sum(-2, keepdims=True)
    margin = ((1 - abs(values) if discrete else -values.real) - 4 * eps * noise).min(
        -1, keepdims=True
    )
    return margin, margin < eps**0.25 * (1 if discrete else largest(values))


def _refine(x: Array, linearize: Linearize, discrete: bool) -> Iterate:
    """Takes Newton's steps for as long as they shrink. X is NaN unless it is stabilizing.

    `linearize(x)` gives the closed loop F and a residual, whose change along Y is Fᴴ Y + Y F, or
    Fᴴ Y F - Y if `discrete`. Where the best solution leaves a mode on the boundary, each step
    halves its margin, or at the level of rounding moves it at random. So the margin must settle.
    """
    eps = jnp.finfo(x.dtype).eps

    def step(
        state: tuple[Iterate, Array, Array, Array, Array],
    ) -> tuple[Iterate, Array, Array, Array, Array]:
        best, x, was_moving, goes_on, count = state
        closed_loop, residual = linearize(x)
        form = Schur.of(closed_loop)
        change = plus_adjoint(by_schur(form.adjoint(), form, residual, discrete)) / 2
        margin, is_small = _margins(closed_loop, form, discrete)
        new = Iterate(x, closed_loop, form, largest(change), margin)
        is_moving = (count > 0) & is_small & (16 * abs(margin - best.margin) > best.margin)
        is_better = goes_on & (new.error < 0.75 * best.error)
        return (
            jax.tree.map(lambda new, old: jnp.where(is_better, new, old), new, best),
            jnp.where(largest(x - change) < eps**0.75 * largest(x), 0, x - change),  # as for Q = 0
            jnp.where(goes_on, is_moving, was_moving),
            is_better & (is_moving | (new.error > 16 * eps * largest(x))),
            count + 1,
        )

    blank = Iterate.blank(x)
    start = blank, x, blank.margin != 0, blank.margin == 0, jnp.int32(0)
    best, _, is_moving, *_ = lax.while_loop(lambda s: s[3].any() & (s[4] < 60), step, start)
    is_solved = (best.margin > 0) & ~is_moving & (8 * best.error <= largest(best.x))
    return best._replace(x=jnp.where(is_solved, best.x, jnp.nan))


def stabilizing_solution(
    system: Sequence[Array], linearize: Linearize, discrete: bool, balanced: bool
) -> Iterate:
    """For A, B, Q, R, E and S. Where the first choice of units fails, it tries a second."""

    def attempt(state: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        old, count = state
        guess = riccati_by_subspace(
            *system, (count > 0).reshape(1, 1), discrete=discrete, balanced=balanced
        )
        choose = partial(jnp.where, jnp.isnan(largest(old.x)))
        return jax.tree.map(choose, _refine(guess, linearize, discrete), old), count + 1

    unknown = sum(jnp.zeros_like(x, shape=(*x.shape[:-2], 1, 1)) for x in system) + system[0]
    start = Iterate.blank(jnp.full_like(unknown, jnp.nan)), jnp.int32(0)
    if unknown.size == 0:
        return start[0]
    if discrete or not balanced:
        return attempt(start)[0]
    return lax.while_loop(lambda s: jnp.isnan(s[0].x).any() & (s[1] < 2), attempt, start)[0]
