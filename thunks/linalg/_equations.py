"""The Sylvester equation and both Lyapunov equations."""

from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks._thunk import CachedThunk, Thunk
from thunks.linalg._common import matrices
from thunks.linalg._equation_solvers import Kronecker, SeriesOrSchur, Solver, solve_transposed

MOST_UNKNOWNS_DIRECT = 49  # up to here, one LU factorization of the Kronecker form is faster


@custom_vjp(name="solve_sylvester")
def _solve(a: Array, b: Array, c: Array, *, value: Array, solver: Solver, discrete: bool) -> Array:
    return value


# A X + X B = C gives A Ẋ + Ẋ B = Ċ - Ȧ X - X Ḃ. All three share the solution of the transposed
# equation, Aᵀ dC + dC Bᵀ = dX, from the same factors:
#   dA = -dC Xᵀ    dB = -Xᵀ dC.
# For A X B - X = C, likewise:  dA = -dC (X B)ᵀ  and  dB = -(A X)ᵀ dC.
@_solve.defrule
def _solve_rule(
    a: Array, b: Array, c: Array, *, value: Array, solver: Solver, discrete: bool
) -> tuple[Array, Pullback]:
    x = _solve(a, b, c, value=value, solver=solver, discrete=discrete)

    def pullback(dx: Array) -> tuple[Thunk[Array], ...]:
        dc = CachedThunk(lambda: solve_transposed(a, b, dx, solver, discrete))
        return (
            Thunk(lambda: -matmul(dc(), (matmul(x, b) if discrete else x).mT, like=a)),
            Thunk(lambda: -matmul((matmul(a, x) if discrete else x).mT, dc(), like=b)),
            dc,
        )

    return x, pullback


def _equation(a: Array, b: Array | None, c: Array, discrete: bool) -> Array:
    """Without `b`, a Lyapunov equation: B = Aᴴ."""
    b, twin = (adjoint(a), "C") if b is None else (b, "")
    left, right, constant = lax.stop_gradient((a, b, c))
    value, solver = (
        Kronecker.of(left, right, discrete)
        if a.shape[-1] * b.shape[-1] <= MOST_UNKNOWNS_DIRECT
        else SeriesOrSchur.of(left, right, discrete, twin)
    ).solve(constant, transpose=False)
    return _solve(a, b, c, value=value, solver=solver, discrete=discrete)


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
