"""The Cholesky factor, as a matrix and as an object."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._kernels.cholesky import CholeskyFactors, cholesky_pullback
from thunks._kernels.matrices import adjoint, fold
from thunks._ops.flags import boolean
from thunks._ops.op import Pullback, op
from thunks._rules import custom_vjp
from thunks.linalg._common import hermitian_part, matrices, square
from thunks.linalg._factorization import Factorization, Seal, method, sealed
from thunks.linalg._gaussian import density, gaussian_operands, quad, whiten
from thunks.linalg._positive_definite import factorize, inverse, log_determinant


@functools.cache
def _factor(name: str) -> Callable[..., Array]:
    """The factor `l`, as a function of `a`."""

    @custom_vjp(name=name)
    def f(a: Array, *, l: Array) -> Array:
        return l

    # G = L⁻ᴴ S L⁻¹, where S mirrors the lower triangle of Lᴴ Gᴸ / 2.
    @f.defrule
    def rule(a: Array, *, l: Array) -> tuple[Array, Pullback]:
        l = f(a, l=l)
        return l, lambda dl: (cholesky_pullback(l, dl),)

    return f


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
    l = _factor("cholesky")(matrix, l=factorize(matrix).l)
    return adjoint(l) if boolean("cholesky", "upper", upper) else l


@op
def _parts(a: ArrayLike) -> tuple[Array, CholeskyFactors, Seal]:
    matrix = square("Cholesky", a)
    hermitian, factors = hermitian_part(matrix), factorize(matrix)
    return hermitian, factors, Seal.of(hermitian, factors.diagonal)


class Cholesky(Factorization[CholeskyFactors]):
    """A positive definite matrix, factorized once.

    It is a pytree, so it passes through `jit`, `scan` and `vmap`. Derivatives of every method
    reach `a` with no second factorization, and share at most one inverse. If `a` is not positive
    definite, every method gives NaN. So it does after an optimizer has updated the object, whose
    factors are then stale: make `a` the parameter, and factorize it in the loss.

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
        return _factor("Cholesky.factor")(self._a, l=self._like(self._a).l)

    @sealed
    @method
    def solve(self, b: ArrayLike) -> Array:
        """Solves `a @ x = b`. A `b` with one axis is a vector."""
        return self._solve("Cholesky.solve", b, "N")

    @sealed
    def logdet(self) -> Array:
        """The logarithm of the determinant of `a`."""
        return self._shared_logarithm()  # type: ignore[no-any-return]

    @sealed
    def inverse(self) -> Array:
        """The inverse of `a`, which the object keeps."""
        return self._inverse(self._z())

    @sealed
    @method
    def quad(self, x: ArrayLike) -> Array:
        """`x^H a⁻¹ x` over the last axis of `x`, as a real number."""
        return self._quad(x)

    @sealed
    def gaussian_logpdf(self, x: ArrayLike, mean: ArrayLike) -> Array:
        """`gaussian_logpdf(x, mean, a)`: the log-density at `x`, with `a` as the covariance."""
        return self._density(x, mean, self.logdet())

    def _quad(self, x: ArrayLike) -> Array:
        a, vectors = matrices("Cholesky.quad", a=(self._a, "nn"), x=(x, "n"))
        factors = self._like(a)
        return quad(a, vectors, factors=factors, w=whiten(factors, vectors))

    @method
    def _density(self, x: ArrayLike, mean: ArrayLike, logdet: ArrayLike) -> Array:
        point, centre, _ = gaussian_operands("Cholesky.gaussian_logpdf", x, mean, self._a)
        form = self._quad(r := point - centre)
        return density(r, form, jnp.broadcast_to(logdet, form.shape).astype(form.dtype))

    @method
    def _inverse(self, z: ArrayLike) -> Array:
        return inverse("Cholesky.inverse")(self._a, z=z)

    @method
    def _attach(self, a: ArrayLike, z: ArrayLike | None) -> Array:
        return log_determinant("Cholesky.logdet")(a, factors=self._like(self._a), z=z)
