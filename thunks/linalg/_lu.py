"""The LU factors as an object."""

from jax import Array
from jax.typing import ArrayLike

from thunks._flags import letter
from thunks._kernels.lu import LUFactors
from thunks.linalg._common import square
from thunks.linalg._factorization import Factorization, method
from thunks.linalg._solve import SlogdetResult, factorize, inverse, log_determinant


class LU(Factorization[LUFactors]):
    """A square matrix, factorized once with partial pivoting.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`. Derivatives of every method
    reach `a` with no second factorization, and share at most one inverse.

    Args:
        a: Matrices of shape (..., n, n).

    >>> lu = thunks.linalg.LU(jnp.array([[0.0, 2.0], [1.0, 0.0]]))
    >>> print(lu.solve(jnp.array([4.0, 3.0])), lu.solve(jnp.array([4.0, 3.0]), trans="T"))
    [3. 2.] [1.5 4. ]
    """

    def __init__(self, a: ArrayLike) -> None:
        matrix = square("LU", a)
        self._start(matrix, matrix, factorize(matrix))

    @method
    def solve(self, b: ArrayLike, trans: str = "N") -> Array:
        """Solves `a @ x = b`, or with `a^T` or `a^H` if `trans` is "T" or "C".

        A `b` with one axis is a vector.
        """
        return self._solve("LU.solve", b, letter("LU.solve", "trans", trans))

    def slogdet(self) -> SlogdetResult:
        """The named pair `(sign, logabsdet)` of the determinant of `a`."""
        return self._shared_logarithm()  # type: ignore[no-any-return]

    def inverse(self) -> Array:
        """The inverse of `a`, which the object keeps."""
        return self._inverse(self._z())

    @method
    def _inverse(self, z: ArrayLike) -> Array:
        return inverse("LU.inverse")(self._a, z=z)

    @method
    def _attach(self, a: ArrayLike, z: ArrayLike | None) -> SlogdetResult:
        return log_determinant("LU.slogdet")(a, factors=self._like(self._a), z=z)
