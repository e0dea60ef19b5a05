"""The principal square root of a general matrix."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks.blas._flags import adjoint, identity_like
from thunks.blas._op import Pullback, named, op
from thunks.blas._products import matmul
from thunks.blas._substitution import solve_triangular
from thunks.linalg._common import diagonal, peak, square
from thunks.linalg._equations import by_schur, implicit_solve
from thunks.linalg._schur import Schur


def _triangular_root(t: Array) -> Array:
    """R² = T, a column at a time: above the diagonal, (R + rⱼⱼ I) rⱼ = tⱼ."""
    d, on_diagonal = jnp.sqrt(diagonal(t))[..., None], identity_like(t) != 0
    rows = lax.broadcasted_iota(int, d.shape, d.ndim - 2)

    def column(j: Array, r: Array) -> Array:
        pivots = d + d[..., j, None, :]
        system = jnp.where(on_diagonal, jnp.where(pivots == 0, 1, pivots), r)
        solved = solve_triangular(system, jnp.where(rows < j, t[..., j, None], 0), lower=False)
        solved = jnp.where((pivots == 0) & (solved != 0), jnp.nan, solved)  # there is no root
        return lax.dynamic_update_index_in_dim(r, solved, j, -1)

    return jnp.where(on_diagonal, d, lax.fori_loop(0, t.shape[-1], column, jnp.zeros_like(t)))


@named("sqrtm")
def _sqrtm(a: Array, *, root: Schur) -> Array:
    x = matmul(matmul(root.u, root.t), adjoint(root.u))
    if jnp.iscomplexobj(a):
        return x
    # An eigenvalue that is negative by rounding error alone has a root of size √eps.
    noise = 8 * jnp.sqrt(a.shape[-1] * jnp.finfo(a.dtype).eps) * peak(x)
    return jnp.where((abs(x.imag) > noise).any((-2, -1), keepdims=True), jnp.nan, x.real)


# X² = A gives X Ẋ + Ẋ X = Ȧ, so dA solves Xᵀ dA + dA Xᵀ = dX. X's Schur form is at hand.
@_sqrtm.defrule
def _sqrtm_rule(a: Array, *, root: Schur) -> tuple[Array, Pullback]:
    x, solver = _sqrtm(a, root=root), functools.partial(by_schur, root, root)

    def pullback(dx: Array) -> tuple[Array]:
        defined = jnp.where(
            jnp.isnan(x), jnp.nan, 1
        )  # the complex root exists when no real one does
        return (defined * implicit_solve(x, x, dx, solver, discrete=False, transpose=True),)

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
    t, u = Schur.of(a)
    return _sqrtm(a, root=Schur(_triangular_root(t), u))
