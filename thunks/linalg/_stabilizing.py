"""The stabilizing solution of a Riccati equation, as a constant.

Doubling gives a first solution, which stands if a step of Newton's method confirms it. Otherwise a
stable subspace gives one (Van Dooren, "A generalized eigenvalue approach for solving Riccati
equations", 1981), and Newton's method removes the errors of its basis.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels import native
from thunks._kernels.branches import repair
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import adjoint, identity_like, largest, power_of_two
from thunks._kernels.native.dense import suits_dense
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul, plus_adjoint
from thunks._kernels.schur import Schur, eigenvalues, gebal, gges
from thunks.linalg._common import diagonal
from thunks.linalg._doubling import riccati_limit
from thunks.linalg._sylvester import SeriesOrSchur, by_schur

SIGNATURE = "nn,nm,nn,mm,nn,nm"
MOST_DOUBLINGS = 18  # a mode on the boundary would need 26, and one within 1e-4 of it more than 18


def product(*factors: Array | None) -> Array:
    """A product of matrices, in which None is the identity."""
    return reduce(matmul, (x for x in factors if x is not None))


def _plus(x: Array, y: Array | None) -> Array:
    return x if y is None else x + y


def congruent(x: Array, e: Array | None) -> Array:
    """Eᴴ X E."""
    return x if e is None else product(adjoint(e), x, e)


def _solve(a: Array, b: Array) -> Array:
    return LUFactors.of(a).solve(b)


class System(NamedTuple):
    """None stands for E = I, and for S = 0."""

    a: Array
    b: Array
    q: Array
    r: Array
    e: Array | None
    s: Array | None

    def at(
        self, x: Array, discrete: bool, solve: Callable[[Array, Array], Array]
    ) -> tuple[Array, Array]:
        """The equation's left side, and the gain K of the optimal feedback u = -K x."""
        a, b, q, r, e, s = self
        sh = None if s is None else adjoint(s)
        if not discrete:
            ex, xe = (x, x) if e is None else (matmul(adjoint(e), x), matmul(x, e))
            gain = solve(r, _plus(matmul(adjoint(b), xe), sh))
            linear = matmul(adjoint(a), xe) + matmul(ex, a)
            return linear + q - matmul(_plus(matmul(ex, b), s), gain), gain

        # R + Bᴴ X B may be nearly singular. In the feedback's cost, an error in K enters squared.
        bx = matmul(adjoint(b), x)
        gain = solve(r + matmul(bx, b), _plus(matmul(bx, a), sh))
        cost = q + congruent(r, gain)
        if s is not None:
            cost -= plus_adjoint(matmul(s, gain))
        return congruent(x, a - matmul(b, gain)) - congruent(x, e) + cost, gain

    def closed(self, x: Array, inverse: Array | None, discrete: bool) -> tuple[Array, Array]:
        """The left side, and the closed loop F = (A - B K) E⁻¹, given E⁻¹."""
        residual, gain = self.at(x, discrete, _solve)
        return residual, product(self.a - matmul(self.b, gain), inverse)

    def filled(self) -> tuple[Array, ...]:
        a, b, q, r, e, s = self
        e, s = identity_like(a) if e is None else e, jnp.zeros_like(b) if s is None else s
        return a, b, q, r, e, s


def _system(operands: Sequence[Array], has_e: bool, has_s: bool) -> tuple[System, Array | None]:
    """The system that was `filled`, and E⁻¹."""
    a, b, q, r, e, s = operands
    inverse = LUFactors.of(e).inverse() if has_e else None
    return System(a, b, q, r, e if has_e else None, s if has_s else None), inverse


def _doubled(system: System, inverse: Array | None, discrete: bool) -> tuple[Array, Array]:
    """X by doubling, and whether that failed.

    With G = B R⁻¹ Bᴴ, and S and E folded into A and Q, the discrete equation is a fixed point. A
    Cayley transform gives the continuous one that form (Chu, Fan and Lin, "A structure-preserving
    doubling algorithm for continuous-time algebraic Riccati equations", 2005).
    """
    a, b, q, r, _, s = system
    g = matmul(b, _solve(r, adjoint(b)))
    if s is not None:
        gain = _solve(r, adjoint(s))
        a, q = a - matmul(b, gain), q - matmul(s, gain)
    a, q = product(a, inverse), congruent(q, inverse)
    if discrete:
        return riccati_limit(a, g, q, MOST_DOUBLINGS)

    # About the size of the closed loop's eigenvalues, in any units.
    squares = abs(a * a.mT) + abs(g * q.mT)
    shift = jnp.sqrt(2 * squares.sum((-2, -1), keepdims=True) / a.shape[-1]).astype(a.dtype)
    moved = a - shift * identity_like(a)
    z = LUFactors.of(moved).inverse()
    zg, qz = matmul(z, g), matmul(q, z)
    w = 2 * shift * LUFactors.of(adjoint(moved) + matmul(qz, g)).inverse()
    return riccati_limit(
        identity_like(a) + adjoint(w), matmul(zg, w), matmul(w, qz), MOST_DOUBLINGS
    )


@kernel(SIGNATURE, like=lambda a, *_, **__: (a, a), tiny=0)
def riccati_by_doubling(
    *operands: Array, discrete: bool, eps: float | None, has_e: bool, has_s: bool
) -> tuple[Array, Array]:
    """X, or NaN if it is not to be trusted, and the closed loop.

    A series that converges proves that the closed loop is stable. Newton's step must be so small,
    in the units of each entry, that a second one would change nothing.
    """
    system, inverse = _system(operands, has_e, has_s)
    x, failed = _doubled(system, inverse, discrete)
    residual, f = system.closed(x, inverse, discrete)
    solver = SeriesOrSchur.by_series(adjoint(f), f, discrete, "C", MOST_DOUBLINGS * ~failed)
    change = plus_adjoint(solver.summed(congruent(residual, inverse))) / 2
    units = jnp.sqrt(abs(diagonal(x)))[..., None]
    is_small = abs(change) <= jnp.finfo(x.dtype).eps ** 0.75 * units * units.mT
    is_wrong = ~is_small.all((-2, -1), keepdims=True)
    if not discrete:  # the series also converges if every mode is unstable
        is_wrong |= diagonal(f).real.sum(-1)[..., None, None] >= 0
    x -= change
    f = system.closed(x, inverse, discrete)[1]
    if eps is not None:
        p = solver.swapped().summed(_normalized(x))
        is_wrong |= _is_accident(x, f, p, system, inverse, discrete, eps)
    return jnp.where(failed | solver.has_forms | is_wrong, jnp.nan, x), f


@riccati_by_doubling.defnative
def _(*operands: Array, eps: float | None, **flags: bool) -> native.Result:
    if not suits_dense(*operands):
        return NotImplemented
    results = [(operands[0].shape[-2:], operands[0].dtype)] * 2
    digits = 0 if eps is None else -round(math.log2(eps))
    numbers = {"limit": MOST_DOUBLINGS, "digits": digits, **flags}
    return native.call("riccati_by_doubling", operands, results, overwrite=None, **numbers)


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


def _by_subspace(system: System, is_cheap: Array, discrete: bool, balanced: bool) -> Array:
    """The X whose graph is the stable subspace of the extended pencil.

    `is_cheap` says whether to take the inputs for cheap, so that X is set by the slow modes.
    """
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in system.filled()))
    a, b, q, r, e, s = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in system.filled())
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


def _refine(x: Array, system: System, inverse: Array | None, discrete: bool) -> Iterate:
    """Takes Newton's steps for as long as they shrink. X is NaN unless it is stabilizing.

    With the closed loop F = (A - B K) E⁻¹, the residual's change along Y is Eᴴ (Fᴴ Y + Y F) E, or
    Eᴴ (Fᴴ Y F - Y) E if `discrete`. Where the best solution leaves a mode on the boundary, each
    step halves its margin (Guo and Lancaster, "Analysis and modification of Newton's method for
    algebraic Riccati equations", 1998), or at the level of rounding moves it at random. So the
    margin must settle.
    """
    eps = jnp.finfo(x.dtype).eps

    def response(form: Schur, c: Array) -> Array:
        return by_schur(form.adjoint(), form, congruent(c, inverse), discrete)

    def step(
        state: tuple[Iterate, Array, Array, Array, Array],
    ) -> tuple[Iterate, Array, Array, Array, Array]:
        best, x, was_moving, goes_on, count = state
        residual, closed_loop = system.closed(x, inverse, discrete)
        form = Schur.of(closed_loop)
        change = plus_adjoint(response(form, residual)) / 2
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
    tolerance = largest(best.x) / 8
    if system.s is not None:  # which can cancel the cost of the state, and leave X = 0
        tolerance += eps**0.5 * largest(response(best.form, system.q))
    is_solved = (best.margin > 0) & ~is_moving & (best.error <= tolerance)
    return best._replace(x=jnp.where(is_solved, best.x, jnp.nan))


def _normalized(x: Array) -> Array:
    size = largest(x)
    return x / jnp.where(size > 0, size, 1).astype(x.dtype)


def _adjoint_solution(best: Iterate, discrete: bool) -> Array:
    """The P for which ‖X‖² / 2 has the gradient -2 X P in F, or -2 X F P, with X of size 1."""
    return by_schur(best.form, best.form.adjoint(), _normalized(best.x), discrete)


def _loses_derivatives(best: Iterate, discrete: bool) -> Array:
    """Whether so much cancels in the gradient of ‖X‖ that rounding could change it by a sixteenth.

    X can still have several digits then, but not half of them, and only such an X is examined.
    """
    eps = jnp.finfo(best.x.dtype).eps

    def cancels() -> Array:
        f = best.closed_loop if discrete else None
        factors = _normalized(best.x), f, _adjoint_solution(best, discrete)
        terms = product(*jax.tree.map(abs, factors))
        return 16 * eps * largest(terms) > largest(product(*factors))

    is_doubtful = best.error > eps**0.5 * largest(best.x)
    return repair(is_doubtful, is_doubtful, cancels)


def _is_accident(
    x: Array, f: Array, p: Array, system: System, inverse: Array | None, discrete: bool, eps: float
) -> Array:
    """Whether rounding the entries of A and B to `eps` could change ‖X‖ by a quarter.

    That is so if only their rounding errors reach an unstable mode, or move one off the boundary.
    """
    gain, x = system.at(x, discrete, _solve)[1], _normalized(x)
    left = product(x, f if discrete else None, p)
    da = left if inverse is None else matmul(left, adjoint(inverse))
    db = matmul(da, adjoint(gain))
    total = partial(jnp.sum, axis=(-2, -1), keepdims=True)
    return 4 * eps * (total(abs(system.a * da)) + total(abs(system.b * db))) > total(abs(x) ** 2)


@kernel(SIGNATURE, like=lambda a, *_, **__: (a, a))
def riccati_by_subspace(
    *operands: Array, discrete: bool, balanced: bool, eps: float | None, has_e: bool, has_s: bool
) -> tuple[Array, Array]:
    """X and the closed loop. Where the first choice of units fails, it tries a second."""
    (system, inverse), a = _system(operands, has_e, has_s), operands[0]

    def attempt(state: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        old, count = state
        guess = _by_subspace(system, count > 0, discrete, balanced)
        choose = partial(jnp.where, jnp.isnan(largest(old.x)))
        return jax.tree.map(choose, _refine(guess, system, inverse, discrete), old), count + 1

    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in operands))
    best = Iterate.blank(jnp.full(batch + a.shape[-2:], jnp.nan, a.dtype))
    if discrete or not balanced:
        best, _ = attempt((best, jnp.int32(0)))
    else:
        start = best, jnp.int32(0)
        best, _ = lax.while_loop(lambda s: jnp.isnan(s[0].x).any() & (s[1] < 2), attempt, start)
    x, f = best.x, best.closed_loop
    if eps is not None:
        p = _adjoint_solution(best, discrete)
        x = jnp.where(_is_accident(x, f, p, system, inverse, discrete, eps), jnp.nan, x)
    return x, jnp.where(_loses_derivatives(best, discrete), jnp.nan, f)


def stabilizing_solution(
    system: System, discrete: bool, balanced: bool, eps: float | None
) -> tuple[Array, Array]:
    """X and the closed loop, which is NaN if derivatives from it would be noise.

    `eps` is the input's, if that was less precise.
    """
    flags = {"eps": eps, "has_e": system.e is not None, "has_s": system.s is not None}
    x, f = riccati_by_doubling(*system.filled(), discrete=discrete, **flags)
    slow = partial(riccati_by_subspace, discrete=discrete, balanced=balanced, **flags)
    return repair((x, f), jnp.isnan(x[..., :1, :1]), lambda: slow(*system.filled()))
