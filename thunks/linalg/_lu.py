"""The LU factors as an object."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._base.flags import letter
from thunks._kernels.lu import LUFactors
from thunks._ops.op import op
from thunks.linalg._common import square
from thunks.linalg._factorization import Factorization, Seal, method, part_of, parts, sealed
from thunks.linalg._solve import SlogdetResult, factorize, inverse, log_determinant


@op
def _parts(a: ArrayLike) -> tuple[Array, LUFactors, Seal]:
    matrix = square("LU", a)
    return parts(matrix, factorize(matrix))


class LU(Factorization[LUFactors, SlogdetResult]):
    """Factorizes a square matrix once, with partial pivoting, for any number of uses.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`. You can differentiate any method
    with respect to `a`. That never factorizes again, and all the methods together make at most one
    inverse.

    To train the matrix, make `a` the parameter and build this object inside the loss. An
    optimizer's step on the object itself would spoil its factors, so every method then gives NaN.

    Args:
        a: Matrices of shape (..., n, n).

    >>> lu = thunks.linalg.LU(jnp.array([[0.0, 2.0], [1.0, 0.0]]))
    >>> print(lu.solve(jnp.array([4.0, 3.0])), lu.solve(jnp.array([4.0, 3.0]), trans="T"))
    [3. 2.] [1.5 4. ]
    """

    def __init__(self, a: ArrayLike) -> None:
        matrix = square("LU", a)
        self._start(matrix, *_parts(matrix))

    @sealed
    @method
    def solve(self, b: ArrayLike, trans: str = "N") -> Array:
        """Solves `a @ x = b`, or with `a^T` or `a^H` if `trans` is "T" or "C".

        A `b` with one axis is a vector.
        """
        return self._solve("LU.solve", b, letter("LU.solve", "trans", trans))

    @sealed
    def slogdet(self) -> SlogdetResult:
        """The named pair `(sign, logabsdet)` of the determinant of `a`."""
        return self._shared_logarithm()

    @sealed
    def inverse(self) -> Array:
        """The inverse of `a`. The object keeps it for later calls."""
        return self._inverse(self._z())

    @part_of("LU.inverse")
    def _inverse(self, z: ArrayLike) -> Array:
        return inverse(jnp.asarray(z), self._a)

    @part_of("LU.slogdet")
    def _attach(self, a: ArrayLike, z: ArrayLike | None) -> SlogdetResult:
        factors = self._like(self._a)
        y, known = SlogdetResult(*factors.slogdet()), None if z is None else jnp.asarray(z)
        return log_determinant(y, jnp.asarray(a), factors=factors, z=known)
