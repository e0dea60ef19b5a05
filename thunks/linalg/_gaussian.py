"""The quadratic form rᴴ Σ⁻¹ r, and the log-density of the multivariate normal distribution.

With Σ = L Lᴴ and the constant w = L⁻¹ r, the form is |w|², and α = Σ⁻¹ r is one more substitution.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._kernels.cholesky import CholeskyFactors
from thunks._kernels.products import matmul
from thunks._ops.computed import computed, computed_root
from thunks._ops.op import Pullback, op
from thunks._thunk import CachedThunk, Thunk
from thunks.linalg._common import hermitian_part, matrices
from thunks.linalg._positive_definite import factorize, inverse
from thunks.linalg._solve import residual, substitute

_solution = computed_root(substitute)(residual)


def _alpha(a: Array, r: Array, factors: CholeskyFactors, w: Array) -> Array:
    return _solution(factors.divide(w, by_adjoint=True), a, r, factors=factors)


def _whiten(factors: CholeskyFactors, r: Array) -> Array:
    return factors.divide(lax.stop_gradient(r)[..., None])


def _squared_norm(w: Array) -> Array:
    return (w * w.conj()).real.sum((-2, -1))


def _k(x: Array) -> float:
    return 1 if jnp.iscomplexobj(x) else 0.5


def density(x: Array, form: Array, logdet: Array) -> Array:
    """-k (rᴴ Σ⁻¹ r + log det Σ + n log(π / k)), with k = 1/2, or 1 if `x` is complex."""
    return -_k(x) * (form + logdet + x.shape[-1] * math.log(math.pi / _k(x)))


# Gₓ = 2 α and G_A = -α αᴴ. A batch that shares A is summed inside that product.
@computed
def _quad(y: Array, a: Array, x: Array, *, factors: CholeskyFactors, w: Array) -> Pullback:
    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        alpha = CachedThunk(lambda: _alpha(a, x[..., None], factors, w))
        weighted = CachedThunk(lambda: dy.astype(a.dtype)[..., None, None] * alpha().conj())
        da = Thunk(lambda: matmul(-weighted(), alpha().mT, like=a))
        return da, Thunk(lambda: 2 * weighted()[..., 0])

    return pullback


def quad(factors: CholeskyFactors, a: Array, x: Array) -> Array:
    w = _whiten(factors, x)
    return _quad(_squared_norm(w), a, x, factors=factors, w=w)


# Gₓ = -2k α    Gₘ = 2k α    G_Σ = k (α αᴴ - Σ⁻¹).
# One rule for both terms lets the inverse take the factor's memory once α is known.
@computed
def _logpdf(
    y: Array, x: Array, mean: Array, cov: Array, *, factors: CholeskyFactors, w: Array
) -> Pullback:
    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        weight = _k(cov) * dy.astype(cov.dtype)[..., None, None]
        r = (x - mean)[..., None]
        alpha = CachedThunk(lambda: _alpha(hermitian_part(cov), r, factors, w))
        weighted = CachedThunk(lambda: weight * alpha().conj())

        @Thunk
        def dcov() -> Array:
            total = weight.sum([i for i, n in enumerate(cov.shape[:-2]) if n == 1], keepdims=True)
            z = inverse(factors.inverse(after=alpha()), cov)
            return matmul(weighted(), alpha().mT, like=cov) - total * z.conj()

        return Thunk(lambda: -2 * weighted()[..., 0]), Thunk(lambda: 2 * weighted()[..., 0]), dcov

    return pullback


def gaussian_operands(name: str, x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> list[Array]:
    """The last axes of `x` and `mean` broadcast against each other."""
    point, centre = jnp.asarray(x), jnp.asarray(mean)

    def axes(v: Array, other: Array) -> str:
        stretches = other.shape[-1:] not in [(), (1,)] and v.shape[-1:] in [(), (1,)]
        return "n" if not stretches else "_" * min(v.ndim, 1)

    mean_axes = axes(centre, point) if centre.ndim else ""
    return matrices(name, x=(point, axes(point, centre)), mean=(centre, mean_axes), cov=(cov, "nn"))


@op
def gaussian_logpdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> Array:
    """The log-density at `x` of the normal distribution with this `mean` and covariance `cov`.

    If any argument is complex, the distribution is the circularly symmetric complex normal.

    Args:
        x: Points of shape (..., n).
        mean: A scalar, or an array that broadcasts against `x`.
        cov: Matrices of shape (..., n, n), read as `(cov + cov^H) / 2`. One that is not positive
            definite gives NaN.

    >>> print(jax.grad(thunks.linalg.gaussian_logpdf)(jnp.array([1.0, 2.0]), 0.0, 4 * jnp.eye(2)))
    [-0.25 -0.5 ]
    """
    point, centre, matrix = gaussian_operands("gaussian_logpdf", x, mean, cov)
    factors = factorize(matrix)
    w = _whiten(factors, point - centre)
    y = density(w[..., 0], _squared_norm(w), factors.logdet())
    return _logpdf(y, point, centre, matrix, factors=factors, w=w)
