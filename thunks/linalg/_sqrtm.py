"""The principal square root of a general matrix."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.branches import any_in_batch
from thunks._kernels.matrices import adjoint, identity_like
from thunks._kernels.products import matmul
from thunks._kernels.substitution import solve_triangular
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import diagonal, peak, square
from thunks.linalg._equation_solvers import SeriesOrSchur, solve_transposed
from thunks.linalg._iterations import is_rounding_error, row_sums, square_root
from thunks.linalg._schur import Schur


def _triangular_root(t: Array) -> Array:
    """R² = T, a column at a time: above the diagonal, (R + rⱼⱼ I) rⱼ = tⱼ."""
    on_diagonal = identity_like(t) != 0
    rows = lax.broadcasted_iota(int, t[..., :1].shape, t.ndim - 2)

    def column(j: Array, r: Array) -> Array:
        d = jnp.sqrt(t[..., j, j, None, None])
        pivots = diagonal(r)[..., None] + d
        system = jnp.where(on_diagonal, jnp.where(pivots == 0, 1, pivots), r)
        above = solve_triangular(system, jnp.where(rows < j, t[..., j, None], 0), lower=False)
        above = jnp.where((pivots == 0) & (above != 0), jnp.nan, above)  # there is no root
        return lax.dynamic_update_index_in_dim(r, jnp.where(rows == j, d, above), j, -1)

    return lax.fori_loop(0, t.shape[-1], column, jnp.zeros_like(t))


def _by_schur(a: Array) -> tuple[Array, Schur]:
    """The root, and its own Schur form."""
    t, u = Schur.of(a)
    root = Schur(_triangular_root(t), u)
    x = matmul(matmul(u, root.t), adjoint(u))
    if jnp.iscomplexobj(a):
        return x, root
    # An eigenvalue that is negative by rounding error alone has a root of size √eps.
    noise = 8 * jnp.sqrt(a.shape[-1] * jnp.finfo(a.dtype).eps) * peak(x)
    return jnp.where((abs(x.imag) > noise).any((-2, -1), keepdims=True), jnp.nan, x.real), root


def _root(a: Array) -> tuple[Array, SeriesOrSchur]:
    """The root X, by iteration if that proves accurate, and a solver for X Y + Y X = C."""
    guess, converged = square_root(a)
    is_accurate = is_rounding_error(matmul(guess, guess) - a, row_sums(guess, guess))
    failed = any_in_batch(~(converged & is_accurate))
    x, form = lax.cond(failed, lambda: _by_schur(a), lambda: (guess, Schur.blank(a)))
    solver = SeriesOrSchur.of(x, x, discrete=False, twin="N")
    return x, replace(solver, forms=(form, form), has_forms=failed)


@custom_vjp(name="sqrtm")
def _sqrtm(a: Array, *, value: Array, solver: SeriesOrSchur) -> Array:
    return value


# X² = A gives X Ẋ + Ẋ X = Ȧ, so dA solves Xᵀ dA + dA Xᵀ = dX.
@_sqrtm.defrule
def _sqrtm_rule(a: Array, *, value: Array, solver: SeriesOrSchur) -> tuple[Array, Pullback]:
    x = _sqrtm(a, value=value, solver=solver)

    def pullback(dx: Array) -> tuple[Array]:
        defined = jnp.where(jnp.isnan(x), jnp.nan, 1)  # the solver may hold a complex root
        return (defined * solve_transposed(x, x, dx, solver, discrete=False),)

    return x, pullback


@op
def sqrtm(A: ArrayLike) -> Array:
    """The principal square root of a square matrix, in the matrix's own dtype.

    A real matrix with a negative eigenvalue has no real root, and gives NaN: pass it as complex.
    For a positive semi-definite matrix, `sqrtmh` is faster, and differentiable when singular.

    >>> print(jax.grad(lambda a: thunks.linalg.sqrtm(a).sum())(jnp.array([[4.0]])))
    [[0.25]]
    """
    a = square("sqrtm", A)
    if a.shape[-1] in (0, 1):
        return jnp.sqrt(a)
    value, solver = _root(lax.stop_gradient(a))
    return _sqrtm(a, value=value, solver=solver)
