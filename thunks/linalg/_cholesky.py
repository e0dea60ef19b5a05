"""The Cholesky factor, as a matrix and as an object."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._base.flags import boolean
from thunks._kernels.cholesky import CholeskyFactors, cholesky_pullback
from thunks._kernels.matrices import adjoint, fold
from thunks._ops.computed import computed
from thunks._ops.op import Pullback, op
from thunks.linalg._common import hermitian_part, matrices, square
from thunks.linalg._factorization import Factorization, Seal, method, part_of, parts, sealed
from thunks.linalg._gaussian import density, gaussian_operands, quad
from thunks.linalg._positive_definite import factorize, inverse, log_determinant


# G = L⁻ᴴ S L⁻¹, where S mirrors the lower triangle of Lᴴ Gᴸ / 2.
# Murray, "Differentiation of the Cholesky decomposition" (2016).
@computed
def _factor(l: Array, a: Array) -> Pullback:
    return lambda dl: (cholesky_pullback(l, dl),)


@op
def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower factor `l` of a positive definite `a = l @ l^H`.

    Args:
        a: Matrices of shape (..., n, n). One that is not positive definite gives NaN.
        upper: Whether to return `l^H`.
        symmetrize_input: Whether to read `(a + a^H) / 2`, rather than only the lower triangle.

    >>> print(thunks.linalg.cholesky(jnp.array([[4.0, 2.0], [2.0, 2.0]]))[1])
    [1. 1.]
    """
    matrix = square("cholesky", a)
    if not boolean("cholesky", "symmetrize_input", symmetrize_input):
        matrix = 2 * fold(matrix, lower=True)  # its Hermitian part mirrors that triangle
    l = _factor(factorize(matrix).l, matrix)
    return adjoint(l) if boolean("cholesky", "upper", upper) else l


@op
def _parts(a: ArrayLike) -> tuple[Array, CholeskyFactors, Seal]:
    matrix = square("Cholesky", a)
    return parts(hermitian_part(matrix), factorize(matrix))


class Cholesky(Factorization[CholeskyFactors, Array]):
    """Factorizes a positive definite matrix once, for many solves, determinants and densities.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`. You can differentiate any method
    with respect to `a`. That never factorizes again, and all the methods together make at most one
    inverse. If `a` is not positive definite, every method gives NaN.

    To train the matrix, make `a` the parameter and build this object inside the loss. An
    optimizer's step on the object itself would spoil its factors, so every method then gives NaN.

    Args:
        a: Matrices of shape (..., n, n), read as `(a + a^H) / 2`.

    >>> k = thunks.linalg.Cholesky(jnp.array([[4.0, 0.0], [0.0, 0.25]]))
    >>> print(k.solve(jnp.array([4.0, 1.0])), k.quad(jnp.array([2.0, 1.0])))
    [1. 4.] 5.0
    """

    def __init__(self, a: ArrayLike) -> None:
        matrix = square("Cholesky", a)
        self._start(matrix, *_parts(matrix))

    @property
    @sealed
    @method
    def factor(self) -> Array:
        """The lower triangular `l` with `a = l @ l^H`."""
        return _factor(self._like(self._a).l, self._a)

    @sealed
    @method
    def solve(self, b: ArrayLike) -> Array:
        """Solves `a @ x = b`. A `b` with one axis is a vector."""
        return self._solve("Cholesky.solve", b, "N")

    @sealed
    def logdet(self) -> Array:
        """The logarithm of the determinant of `a`."""
        return self._shared_logarithm()

    @sealed
    def inverse(self) -> Array:
        """The inverse of `a`. The object keeps it for later calls."""
        return self._inverse(self._z())

    @sealed
    @method
    def quad(self, x: ArrayLike) -> Array:
        """The quadratic form `x^H a⁻¹ x` over the last axis of `x`, as a real number."""
        return self._quad(x)

    @sealed
    def gaussian_logpdf(self, x: ArrayLike, mean: ArrayLike) -> Array:
        """The normal log-density at `x`, with this `mean` and with `a` as the covariance."""
        return self._density(x, mean, self.logdet())

    def _quad(self, x: ArrayLike) -> Array:
        a, vectors = matrices("Cholesky.quad", a=(self._a, "nn"), x=(x, "n"))
        return quad(self._like(a), a, vectors)

    @part_of("Cholesky.gaussian_logpdf")
    def _density(self, x: ArrayLike, mean: ArrayLike, logdet: ArrayLike) -> Array:
        point, centre, _ = gaussian_operands("Cholesky.gaussian_logpdf", x, mean, self._a)
        form = self._quad(r := point - centre)
        return density(r, form, jnp.broadcast_to(logdet, form.shape).astype(form.dtype))

    @part_of("Cholesky.inverse")
    def _inverse(self, z: ArrayLike) -> Array:
        return inverse(jnp.asarray(z), self._a)

    @part_of("Cholesky.logdet")
    def _attach(self, a: ArrayLike, z: ArrayLike | None) -> Array:
        factors, known = self._like(self._a), None if z is None else jnp.asarray(z)
        return log_determinant(factors.logdet(), jnp.asarray(a), factors=factors, z=known)
