"""The log-density of the multivariate normal distribution."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._kernels.products import matmul
from thunks._op import Pullback, op
from thunks._rules import custom_vjp
from thunks._thunk import CachedThunk, Thunk
from thunks.linalg._cholesky import divide, factor, inverse, log_determinant
from thunks.linalg._common import matrices


def _forward(x: Array, mean: Array, cov: Array) -> tuple[Array, Array, Array, float]:
    k = 1 if jnp.iscomplexobj(cov) else 0.5
    l = factor(cov)
    z = divide(l, (x - mean)[..., None])
    distance = (z * z.conj()).real.sum((-2, -1))
    return -k * (distance + log_determinant(l) + cov.shape[-1] * math.log(math.pi / k)), l, z, k


@custom_vjp(name="gaussian_logpdf")
def _logpdf(x: Array, mean: Array, cov: Array) -> Array:
    return _forward(x, mean, cov)[0]


# With r = x - mean and k = 1/2, or 1 if complex:  y = -k (rᴴ Σ⁻¹ r + log det Σ + n log(π / k)).
# All three share the solve α = Σ⁻¹ r:
#   Gₓ = -2k α    Gₘ = 2k α    G_Σ = k (α αᴴ - Σ⁻¹).
# When a batch shares Σ, both terms are summed over it before any n x n work.
@_logpdf.defrule
def _logpdf_rule(x: Array, mean: Array, cov: Array) -> tuple[Array, Pullback]:
    y, l, z, k = _forward(x, mean, cov)

    def pullback(dy: Array) -> tuple[Thunk[Array], ...]:
        weight = k * dy[..., None, None]
        alpha = CachedThunk(lambda: divide(l, z, by_adjoint=True))
        weighted = CachedThunk(lambda: weight * alpha().conj())

        @Thunk
        def dcov() -> Array:
            total = weight.sum([i for i, n in enumerate(cov.shape[:-2]) if n == 1], keepdims=True)
            return matmul(weighted(), alpha().mT, like=cov) - total * inverse(l).conj()

        return Thunk(lambda: -2 * weighted()[..., 0]), Thunk(lambda: 2 * weighted()[..., 0]), dcov

    return y, pullback


@op
def gaussian_logpdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> Array:
    """The log-density at `x` of the normal distribution with this mean and covariance.

    `x` and `mean` broadcast against each other, and `mean` may be a scalar. If any argument is
    complex, the distribution is the circularly symmetric complex normal.

    >>> print(jax.grad(thunks.linalg.gaussian_logpdf)(jnp.array([1.0, 2.0]), 0.0, 4 * jnp.eye(2)))
    [-0.25 -0.5 ]
    """
    point, centre = jnp.asarray(x), jnp.asarray(mean)

    def axes(v: Array, other: Array) -> str:
        stretches = other.shape[-1:] not in [(), (1,)] and v.shape[-1:] in [(), (1,)]
        return "n" if not stretches else "_" * min(v.ndim, 1)

    mean_axes = axes(centre, point) if centre.ndim else ""
    return _logpdf(
        *matrices(
            "gaussian_logpdf",
            x=(point, axes(point, centre)),
            mean=(centre, mean_axes),
            cov=(cov, "nn"),
        )
    )
