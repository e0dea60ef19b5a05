"""The principal square root of a general matrix."""

from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.products import matmul
from thunks._kernels.roots import principal_root
from thunks._ops.op import op
from thunks._rules import implicit
from thunks.linalg._common import matrices
from thunks.linalg._equations import solve_again

# X² = A gives the Sylvester equation X Ẋ + Ẋ X = Ȧ.
_sqrtm = implicit(
    lambda A, *, value, solver: value,
    lambda x, a: matmul(x, x) - a,
    linear_solve=solve_again,
    check=False,
    name="sqrtm",
)


@op
def sqrtm(A: ArrayLike) -> Array:
    """The principal square root of a square matrix, in the matrix's own dtype.

    For a positive semi-definite matrix, `sqrtmh` is faster, and differentiable when singular.

    Args:
        A: Shape (..., n, n). A real matrix with a negative eigenvalue has no real root, and gives
            NaN: pass it as complex.

    >>> print(jax.grad(lambda a: thunks.linalg.sqrtm(a).sum())(jnp.array([[4.0]])))
    [[0.25]]
    """
    (a,) = matrices("sqrtm", A=(A, "nn"))
    value, solver = principal_root(lax.stop_gradient(a))
    return _sqrtm(a, value=value, solver=solver)
