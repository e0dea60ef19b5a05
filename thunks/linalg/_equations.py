"""The Sylvester equation and both Lyapunov equations."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from thunks._thunk import CachedThunk, Thunk
from thunks.blas._flags import adjoint, identity_like
from thunks.blas._op import Pullback, named, op
from thunks.blas._products import matmul
from thunks.linalg import _schur
from thunks.linalg._common import matrices
from thunks.linalg._schur import Schur
from thunks.linalg._solve import LU

MOST_UNKNOWNS_DIRECT = 64  # up to here, one LU factorization of the Kronecker form is faster

Solver = Callable[[Array, bool], Array]  # solves for a right-hand side, or solves the transpose


def _by_kronecker(lu: LU, c: Array, transpose: bool) -> Array:
    flat = c.reshape(*c.shape[:-2], c.shape[-2] * c.shape[-1], 1)
    return lu.solve(flat, transpose=transpose).reshape(c.shape)


def by_schur(a: Schur, b: Schur, c: Array, transpose: bool, *, discrete: bool = False) -> Array:
    # The transposed equation is the same one for Xᵀ, with A and B swapped.
    return _schur.solve(b, a, c.mT, discrete).mT if transpose else _schur.solve(a, b, c, discrete)


def _factorize(a: Array, b: Array, discrete: bool, is_lyapunov: bool) -> Solver:
    size = a.shape[-1] * b.shape[-1]
    if size > MOST_UNKNOWNS_DIRECT:
        first = Schur.of(a)
        second = first.adjoint() if is_lyapunov else Schur.of(b)
        return Partial(functools.partial(by_schur, discrete=discrete), first, second)

    def kron(x: Array, y: Array) -> Array:
        product = x[..., :, None, :, None] * y.mT[..., None, :, None, :]
        return product.reshape(*product.shape[:-4], size, size)

    i, j = identity_like(a), identity_like(b)
    system = kron(a, b) - kron(i, j) if discrete else kron(a, j) + kron(i, b)
    return Partial(_by_kronecker, LU.of(lax.stop_gradient(system)))


def implicit_solve(
    a: Array, b: Array, c: Array, solver: Solver, discrete: bool, transpose: bool
) -> Array:
    """Runs the solver in such a way that JAX differentiates the equation, not the solver."""
    a, b = (a.mT, b.mT) if transpose else (a, b)
    return lax.custom_linear_solve(
        lambda x: matmul(matmul(a, x), b) - x if discrete else matmul(a, x) + matmul(x, b),
        jnp.broadcast_to(
            c, (*jnp.broadcast_shapes(*(x.shape[:-2] for x in (a, b, c))), *c.shape[-2:])
        ),
        lambda _, c: solver(c, transpose),
        lambda _, c: solver(c, not transpose),
    )


@named("solve_sylvester")
def _solve(a: Array, b: Array, c: Array, *, solver: Solver, discrete: bool) -> Array:
    return implicit_solve(a, b, c, solver, discrete, transpose=False)


# A X + X B = C gives A Ẋ + Ẋ B = Ċ - Ȧ X - X Ḃ. All three share the solution of the transposed
# equation, Aᵀ dC + dC Bᵀ = dX, from the same factors:
#   dA = -dC Xᵀ    dB = -Xᵀ dC.
# For A X B - X = C, likewise:  dA = -dC (X B)ᵀ  and  dB = -(A X)ᵀ dC.
@_solve.defrule
def _solve_rule(
    a: Array, b: Array, c: Array, *, solver: Solver, discrete: bool
) -> tuple[Array, Pullback]:
    x = implicit_solve(a, b, c, solver, discrete, transpose=False)

    def pullback(dx: Array) -> tuple[Thunk[Array], ...]:
        dc = CachedThunk(lambda: implicit_solve(a, b, dx, solver, discrete, transpose=True))
        return (
            Thunk(lambda: -matmul(dc(), (matmul(x, b) if discrete else x).mT, like=a)),
            Thunk(lambda: -matmul((matmul(a, x) if discrete else x).mT, dc(), like=b)),
            dc,
        )

    return x, pullback


def _equation(a: Array, b: Array | None, c: Array, discrete: bool) -> Array:
    """Without `b`, a Lyapunov equation: B = Aᴴ."""
    right = adjoint(a) if b is None else b
    return _solve(a, right, c, solver=_factorize(a, right, discrete, b is None), discrete=discrete)


@op
def solve_sylvester(a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Array:
    """Solves `a @ x + x @ b = q`. No eigenvalue of `a` may be the negative of one of `b`.

    >>> print(thunks.linalg.solve_sylvester([[1.0]], [[3.0]], [[8.0]]))
    [[2.]]
    """
    left, right, c = matrices("solve_sylvester", a=(a, "mm"), b=(b, "nn"), q=(q, "mn"))
    return _equation(left, right, c, discrete=False)


@op
def solve_continuous_lyapunov(a: ArrayLike, q: ArrayLike) -> Array:
    """Solves `a @ x + x @ a^H = q`.

    Warning: the solution is a cost or a covariance only if every eigenvalue of `a` has a negative
    real part. An unstable system has a finite solution too, which means nothing of the kind.

    >>> print(thunks.linalg.solve_continuous_lyapunov([[-1.0]], [[-4.0]]))
    [[2.]]
    """
    matrix, c = matrices("solve_continuous_lyapunov", a=(a, "nn"), q=(q, "nn"))
    return _equation(matrix, None, c, discrete=False)


@op
def solve_discrete_lyapunov(a: ArrayLike, q: ArrayLike, method: str | None = None) -> Array:
    """Solves `a @ x @ a^H - x + q = 0`. SciPy's `method` names are accepted, and change nothing.

    Warning: the solution is a cost or a covariance only if every eigenvalue of `a` lies inside
    the unit circle. An unstable system has a finite solution too, which means nothing of the kind.

    >>> print(thunks.linalg.solve_discrete_lyapunov([[0.5]], [[3.0]]))
    [[4.]]
    """
    if method is not None and str(method).lower() not in ("direct", "bilinear"):
        raise ValueError(
            f"solve_discrete_lyapunov: method is {method!r}. Choose None, 'direct' or 'bilinear'."
        )
    matrix, c = matrices("solve_discrete_lyapunov", a=(a, "nn"), q=(q, "nn"))
    return _equation(matrix, None, -c, discrete=True)
