"""The principal square root of a general matrix."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.branches import repair
from thunks._kernels.lu import LUFactors
from thunks._kernels.matrices import identity_like, largest, with_diagonal
from thunks._kernels.products import matmul
from thunks._kernels.schur import Schur, eigenvalues, trsqrt, trsyl
from thunks._ops.computed import computed_root
from thunks._ops.op import op
from thunks.linalg._common import matrices
from thunks.linalg._doubling import converge, exceeds_rounding, row_sums, squared_norm
from thunks.linalg._equations import solve_again
from thunks.linalg._sylvester import Kronecker, SeriesOrSchur, Solver

LARGEST_DIRECT = 5  # up to here, the Kronecker form gives a root's derivatives fastest


def _by_iteration(a: Array) -> tuple[Array, Array]:
    """The principal root by cyclic reduction, a stable form of Newton's method, and if it failed.

    The iteration is Meini's, "The matrix square root from a new functional perspective" (2004).
    The smaller an eigenvalue, the more steps it takes and the more its root cancels. The limit on
    the steps keeps that loss within the rounding errors of a Schur decomposition.
    """
    scale = largest(a).astype(a.dtype)
    scale *= jnp.sqrt(squared_norm(a / scale) / a.shape[-1]).astype(a.dtype)
    eye, limit = identity_like(a), 6 if jnp.finfo(a.dtype).bits == 64 else 5

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        y, z = state
        y = -matmul(y, LUFactors.of(z).solve(y))
        return y, z + 2 * y

    start = eye - a / scale, 2 * (eye + a / scale)
    (_, z), _, failed = converge(step, lambda state: squared_norm(state[0]), start, limit)
    x = z * (jnp.sqrt(scale) / 4)
    return x, failed | exceeds_rounding(matmul(x, x) - a, row_sums(x, x))


def _by_schur(a: Array) -> tuple[Array, Schur]:
    t, v, w = Schur.of(a)
    if not jnp.iscomplexobj(a):  # rounding alone can make a zero eigenvalue negative
        values, noise = eigenvalues(t), 32 * jnp.finfo(t.dtype).eps * largest(t)[..., 0]
        drift = abs((w.mT * matmul(a, v)).sum(-2) - values.real)  # the Schur form's own error
        is_zero = (values.imag == 0) & (abs(values.real) <= noise + 2 * drift)
        t = with_diagonal(t, jnp.where(is_zero, abs(values.real), values.real))
    form = Schur(trsqrt(t), v, w)
    return jnp.where(_is_noise(a, t, form), jnp.nan, form.from_basis(form.t)), form


def _is_noise(a: Array, t: Array, root: Schur) -> Array:
    """Whether the errors of the Schur form T could change its root R by a sixteenth.

    So it is for a nilpotent matrix, which has no root until rounding parts its eigenvalues. R is
    then far from diagonal, and only such an R is examined.
    """
    r, eps = root.t, jnp.finfo(a.dtype).eps
    sizes = abs(eigenvalues(r))[..., None] + jnp.sqrt(eps) * largest(r)
    is_doubtful = (abs(r) > 2 * (sizes + sizes.mT)).any((-2, -1), keepdims=True)

    def measured() -> Array:
        error = abs(root.to_basis(a) - t) + 2 * eps * Schur(*map(abs, root)).to_basis(abs(a))
        # A simple zero eigenvalue has an infinite slope, but its root moves by only √eps.
        shifted = r + jnp.sqrt(eps * largest(t)).astype(r.dtype) * identity_like(r)
        change = trsyl(shifted, shifted, error.astype(r.dtype), discrete=False)
        return 16 * largest(root.from_basis(change)) > largest(root.from_basis(r))

    return repair(is_doubtful, is_doubtful, measured)


def principal_root(a: Array) -> tuple[Array, Solver]:
    """The root X, by iteration if that proves accurate, and a solver for X Y + Y X = C."""
    if a.shape[-1] in (0, 1):
        x = jnp.where(jnp.isfinite(a), jnp.sqrt(a), jnp.nan)
        return x, Kronecker.of(x, x, discrete=False)
    guess, failed = _by_iteration(a)
    x, form = lax.cond(failed, lambda: _by_schur(a), lambda: (guess, Schur.blank(a)))
    if a.shape[-1] in range(LARGEST_DIRECT + 1):
        return x, Kronecker.of(x, x, discrete=False)
    return x, SeriesOrSchur.of(x, x, discrete=False, twin="N", known=(failed, form))


# X² = A gives the Sylvester equation X Ẋ + Ẋ X = Ȧ (Higham, "Functions of matrices", 6.1).
@computed_root(solve_again)
def _sqrtm(x: Array, A: Array) -> Array:
    return matmul(x, x) - A


@op
def sqrtm(A: ArrayLike) -> Array:
    """The principal square root of a square matrix. That of a real matrix is real.

    The result is NaN if `A` is real and has a negative eigenvalue: pass such a matrix as complex.
    It is also NaN if `A` has a root only because of rounding errors, as a nilpotent matrix may.

    Args:
        A: Matrices of shape (..., n, n). For a positive semi-definite matrix, `sqrtmh` is faster,
            and it has derivatives at a singular one too.

    >>> print(jax.grad(lambda a: thunks.linalg.sqrtm(a).sum())(jnp.array([[4.0]])))
    [[0.25]]
    """
    (a,) = matrices("sqrtm", A=(A, "nn"))
    x, solver = principal_root(lax.stop_gradient(a))
    return _sqrtm(x, a, solver=solver)
