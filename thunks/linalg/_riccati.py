"""The continuous and discrete algebraic Riccati equations."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._flags import boolean
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul
from thunks._kernels.riccati import stabilizing_solution
from thunks._kernels.sylvester import SeriesOrSchur
from thunks._op import op
from thunks._rules import implicit
from thunks.linalg._common import hermitian_part, matrices
from thunks.linalg._solve import solve


def _times(*factors: Array | None) -> Array:
    """A product, in which None is the identity."""
    product, *rest = (x for x in factors if x is not None)
    for x in rest:
        product = matmul(product, x)
    return product


def _adjoint(e: Array | None) -> Array | None:
    return None if e is None else adjoint(e)


def _residual_and_loop(
    x: Array,
    a: Array,
    b: Array,
    q: Array,
    r: Array,
    e: Array | None,
    s: Array | None,
    discrete: bool,
) -> tuple[Array, Array]:
    """The equation's left side, and A - B K for the optimal feedback u = -K x."""
    s = jnp.zeros_like(b) if s is None else s
    if not discrete:
        ex, xe = _times(_adjoint(e), x), _times(x, e)
        gain = solve(r, matmul(adjoint(b), xe) + adjoint(s))
        linear = matmul(adjoint(a), xe) + matmul(ex, a)
        return linear + q - matmul(matmul(ex, b) + s, gain), a - matmul(b, gain)

    # R + Bᴴ X B may be nearly singular. In the cost of the feedback, an error in K enters squared.
    bx = matmul(adjoint(b), x)
    gain = solve(r + matmul(bx, b), matmul(bx, a) + adjoint(s))
    loop, cross = a - matmul(b, gain), matmul(s, gain)
    cost = q + _times(adjoint(gain), r, gain) - cross - adjoint(cross)
    return _times(adjoint(loop), x, loop) - _times(_adjoint(e), x, e) + cost, loop


# The gain is optimal, so its own change drops out of the residual's. With the closed loop
# F = (A - B K) E⁻¹, what remains along Y is a Lyapunov operator:
#   Eᴴ (Fᴴ Y + Y F) E,   or in discrete time   Eᴴ (Fᴴ Y F - Y) E.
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
        w = None if inverse is None else inverse.conj()
        y = _times(w, solver.solve(c, transpose=True), _adjoint(w))
    else:
        y = solver.solve(_times(_adjoint(inverse), c, inverse))
    return jnp.where(jnp.isnan(value), jnp.nan, y)


def _residual(discrete: bool, x: Array, *system: Array) -> Array:
    return _residual_and_loop(x, *system, discrete)[0]  # type: ignore[arg-type, call-arg]


_NAMES = {False: "solve_continuous_are", True: "solve_discrete_are"}
_EQUATIONS = {
    discrete: implicit(
        lambda a, b, q, r, e, s, *, value, solver, inverse: value,
        partial(_residual, discrete),
        linear_solve=_solve_lyapunov,
        check=False,
        name=name,
    )
    for discrete, name in _NAMES.items()
}


def _riccati(discrete: bool, balanced: bool, **given: ArrayLike | None) -> Array:
    name, axes = (
        _NAMES[discrete],
        {"a": "nn", "b": "nm", "q": "nn", "r": "mm", "e": "nn", "s": "nm"},
    )
    balanced = boolean(name, "balanced", balanced)
    shaped = {
        k: (x if x is None else jnp.atleast_2d(jnp.asarray(x)), axes[k]) for k, x in given.items()
    }
    a, b, q, r, e, s = matrices(name, **shaped)
    system = a, b, hermitian_part(q), hermitian_part(r), e, s
    a, b, q, r, e, s = lax.stop_gradient(system)
    inverse = None if e is None else LUFactors.of(e).inverse()

    def linearize(x: Array) -> tuple[Array, Array]:
        residual, loop = _residual_and_loop(x, a, b, q, r, e, s, discrete)
        return _times(loop, inverse), _times(_adjoint(inverse), residual, inverse)

    filled = identity_like(a) if e is None else e, jnp.zeros_like(b) if s is None else s
    best = stabilizing_solution((a, b, q, r, *filled), linearize, discrete, balanced)
    if best.x.size == 0:
        return best.x
    solver = SeriesOrSchur.lyapunov(best.closed_loop, best.form, discrete)
    return _EQUATIONS[discrete](*system, value=best.x, solver=solver, inverse=inverse)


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
    """The stabilizing solution of Aᴴ X E + Eᴴ X A - (Eᴴ X B + S) R⁻¹ (Bᴴ X E + Sᴴ) + Q = 0.

    Args:
        a: The dynamics, in E ẋ = A x + B u. Shape (..., n, n).
        b: Shape (..., n, m).
        q: The cost of the state, of shape (..., n, n). Its Hermitian part is read.
        r: The cost of the input, of shape (..., m, m) and not singular. Its Hermitian part is read.
        e: Shape (..., n, n) and not singular. By default, the identity.
        s: The cross term of the cost, of shape (..., n, m). By default, zero.
        balanced: Whether to rescale the system first, which makes the result independent of units.

    Returns:
        The Hermitian X for which u = -R⁻¹ (Bᴴ X E + Sᴴ) x is stable, or NaN if there is none.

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
    """The stabilizing solution of Aᴴ X A - Eᴴ X E - (Aᴴ X B + S) K + Q = 0.

    The gain is K = (R + Bᴴ X B)⁻¹ (Bᴴ X A + Sᴴ).

    Args:
        a: The dynamics, in E xₖ₊₁ = A xₖ + B uₖ. Shape (..., n, n). It may be singular.
        b: Shape (..., n, m).
        q: The cost of the state, of shape (..., n, n). Its Hermitian part is read.
        r: The cost of the input, of shape (..., m, m), maybe singular. Its Hermitian part is read.
        e: Shape (..., n, n) and not singular. By default, the identity.
        s: The cross term of the cost, of shape (..., n, m). By default, zero.
        balanced: Whether to rescale the system first, which makes the result independent of units.

    Returns:
        The Hermitian X for which u = -K x is stable, or NaN if there is none.

    >>> print(thunks.linalg.solve_discrete_are([[2.0]], [[1.0]], [[0.0]], [[1.0]]).round(3))
    [[3.]]
    """
    return _riccati(True, balanced, a=a, b=b, q=q, r=r, e=e, s=s)
