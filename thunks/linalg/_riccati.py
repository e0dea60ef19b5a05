"""The continuous and discrete algebraic Riccati equations."""

from collections.abc import Sequence
from functools import cache

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._base.flags import boolean
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import adjoint
from thunks._kernels.widened import Widened
from thunks._ops.computed import computed_root
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import hermitian_part, matrices
from thunks.linalg._solve import solve
from thunks.linalg._stabilizing import System, congruent, stabilizing_solution
from thunks.linalg._sylvester import SeriesOrSchur


# The gain is optimal, so its own change drops out of the residual's. With the closed loop
# F = (A - B K) E⁻¹, what remains along Y is a Lyapunov operator:
#   Eᴴ (Fᴴ Y + Y F) E,   or in discrete time   Eᴴ (Fᴴ Y F - Y) E.
# See Kao and Hennequin, as cited in `_equations.py`.
def _solve_lyapunov(
    _: object,
    c: Array,
    *,
    value: Array,
    solver: SeriesOrSchur,
    inverse: Array | None,
    transpose: bool,
) -> Array:
    if transpose:
        y = congruent(solver.solve(c, transpose=True), None if inverse is None else inverse.mT)
    else:
        y = solver.solve(congruent(c, inverse))
    return jnp.where(jnp.isnan(value), jnp.nan, y)


@computed_root(_solve_lyapunov)
def _stabilizing(
    x: Array,
    a: Array,
    b: Array,
    q: Array,
    r: Array,
    e: Array | None,
    s: Array | None,
    *,
    discrete: bool,
) -> Array:
    return System(a, b, q, r, e, s).at(x, discrete, solve)[0]


_AXES = {"a": "nn", "b": "nm", "q": "nn", "r": "mm", "e": "nn", "s": "nm"}
_NAMES = {False: "solve_continuous_are", True: "solve_discrete_are"}


def _solution(system: System, discrete: bool, balanced: bool, eps: float | None = None) -> Array:
    constant = lax.stop_gradient(system)
    batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in system if x is not None))
    if 0 in (shape := batch + system.a.shape[-2:]):
        return jnp.zeros_like(system.a, shape=shape)
    inverse = None if constant.e is None else LUFactors.of(constant.e).inverse()
    x, closed_loop = stabilizing_solution(constant, discrete, balanced, eps)
    solver = SeriesOrSchur.of(adjoint(closed_loop), closed_loop, discrete, "C")
    return _stabilizing(x, *system, discrete=discrete, solver=solver, inverse=inverse)


@cache
def _widened(discrete: bool, balanced: bool, keys: str) -> Widened:
    """The kernel that solves a system in single precision that has the matrices `keys`.

    With few inputs, the closed loop is far worse conditioned than X is. In single precision, X
    would lose digits that its data determine, and its derivatives could lose all of theirs.
    """

    def of_matrices(*given: Array) -> list[Array]:
        a, b, q, r, *_ = given
        system = System(a, b, q, r, *map(dict(zip(keys, given)).get, "es"))
        return [_solution(system, discrete, balanced, float(jnp.finfo("float32").eps))]

    name = f"{_NAMES[discrete]}_{keys}_{'balanced' if balanced else 'unbalanced'}"
    return Widened(of_matrices, name, [_AXES[key] for key in keys], ["nn"])


@custom_vjp
def _in_double(
    a: Array, b: Array, q: Array, r: Array, e: Array | None, s: Array | None, *, kernel: Widened
) -> Array:
    return kernel(*(x for x in (a, b, q, r, e, s) if x is not None))[0]


# The kernel has its own derivative, which is `_stabilizing`'s. The rule lets `explain` see it.
@_in_double.defrule(wanted=True)
def _in_double_rule(
    wanted: Sequence[bool | None], *system: Array | None, kernel: Widened
) -> tuple[Array, Pullback]:
    def of_moving(*xs: Array | None) -> Array:
        return kernel(*(y if x is None else x for x, y in zip(xs, system) if y is not None))[0]

    return jax.vjp(of_moving, *(x if is_wanted else None for x, is_wanted in zip(system, wanted)))


def _riccati(discrete: bool, balanced: bool, **given: ArrayLike | None) -> Array:
    balanced = boolean(_NAMES[discrete], "balanced", balanced)
    shaped = {
        k: (x if x is None else jnp.atleast_2d(jnp.asarray(x)), _AXES[k]) for k, x in given.items()
    }
    a, b, q, r, e, s = matrices(_NAMES[discrete], **shaped)
    system = System(a, b, hermitian_part(q), hermitian_part(r), e, s)
    if jnp.finfo(a.dtype).bits == 64 or a.size == 0:
        return _solution(system, discrete, balanced)
    keys = "".join(key for key, x in given.items() if x is not None)
    return _in_double(*system, kernel=_widened(discrete, balanced, keys))


@op
def solve_continuous_are(
    a: ArrayLike,
    b: ArrayLike,
    q: ArrayLike,
    r: ArrayLike,
    e: ArrayLike | None = None,
    s: ArrayLike | None = None,
    balanced: bool = True,
) -> Array:
    """Solves the continuous algebraic Riccati equation, as for a linear-quadratic regulator.

    For the system E ẋ = A x + B u, the equation is Aᴴ X E + Eᴴ X A - (Eᴴ X B + S) K + Q = 0, with
    the gain K = R⁻¹ (Bᴴ X E + Sᴴ).

    It returns the Hermitian solution X for which the control u = -K x makes the system stable, or
    NaN if there is none. Only the Hermitian parts of `q` and `r` are read.

    Args:
        a: The matrix of the state, of shape (..., n, n).
        b: The matrix of the input, of shape (..., n, m).
        q: The cost of the state, of shape (..., n, n).
        r: The cost of the input, of shape (..., m, m). It must be invertible.
        e: An invertible matrix of shape (..., n, n). The default is the identity.
        s: The cross term of the cost, of shape (..., n, m). The default is zero.
        balanced: Whether to rescale the system first, which makes the result independent of units.

    >>> print(thunks.linalg.solve_continuous_are([[3.0]], [[1.0]], [[16.0]], [[1.0]]).round(3))
    [[8.]]
    """
    return _riccati(False, balanced, a=a, b=b, q=q, r=r, e=e, s=s)


@op
def solve_discrete_are(
    a: ArrayLike,
    b: ArrayLike,
    q: ArrayLike,
    r: ArrayLike,
    e: ArrayLike | None = None,
    s: ArrayLike | None = None,
    balanced: bool = True,
) -> Array:
    """Solves the discrete algebraic Riccati equation, as for a regulator or a steady Kalman filter.

    For the system E xₖ₊₁ = A xₖ + B uₖ, the equation is Aᴴ X A - Eᴴ X E - (Aᴴ X B + S) K + Q = 0,
    with the gain K = (R + Bᴴ X B)⁻¹ (Bᴴ X A + Sᴴ).

    It returns the Hermitian solution X for which the control u = -K x makes the system stable, or
    NaN if there is none. Only the Hermitian parts of `q` and `r` are read.

    Args:
        a: The matrix of the state, of shape (..., n, n). It may be singular.
        b: The matrix of the input, of shape (..., n, m).
        q: The cost of the state, of shape (..., n, n).
        r: The cost of the input, of shape (..., m, m). It may be singular.
        e: An invertible matrix of shape (..., n, n). The default is the identity.
        s: The cross term of the cost, of shape (..., n, m). The default is zero.
        balanced: Whether to rescale the system first, which makes the result independent of units.

    >>> print(thunks.linalg.solve_discrete_are([[2.0]], [[1.0]], [[0.0]], [[1.0]]).round(3))
    [[3.]]
    """
    return _riccati(True, balanced, a=a, b=b, q=q, r=r, e=e, s=s)
