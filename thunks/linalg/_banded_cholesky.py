"""A positive definite banded matrix A = L Lᴴ, as an object that holds only L.

The methods are functions of L. Their cotangents add up in its band, and one sweep takes the sum
back to A. That sweep costs what the factorization does, unlike a dense one, so nothing would be
gained by sending derivatives past the factor as `Cholesky` does.
"""

from collections.abc import Iterable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from thunks._base.flags import boolean
from thunks._kernels.banded import band_product, half_band, pbtrf, pbtrf_pullback, tbtrs
from thunks._ops.computed import computed
from thunks._ops.op import Pullback, op
from thunks._rules import implicit
from thunks.linalg._banded import band_and_columns
from thunks.linalg._common import linear_solve, matrices
from thunks.linalg._factorization import method


# The sweep is derived in `_kernels/portable/banded.py`.
@computed
def _factor(l: Array, ab: Array, *, lower: bool) -> Pullback:
    return lambda dl: (pbtrf_pullback(l.conj(), dl, lower=lower),)


def _divide(l: Array, b: Array, *, factors: Array, transposed: bool) -> Array:
    """L⁻¹ B or L⁻ᵀ B. `factors` is L as a constant."""
    times = partial(band_product, upper=0, transpose=transposed)
    return linear_solve(times, partial(_substitute, transposed=transposed), l, b, factors)


def _residual(x: Array, l: Array, b: Array, *, transposed: bool) -> Array:
    return band_product(l, x, upper=0, transpose=transposed) - b


def _substitute(_: object, b: Array, *, factors: Array, transposed: bool, transpose: bool) -> Array:
    return tbtrs(factors, b, transpose=transpose != transposed)


_quotient = implicit(
    _divide, _residual, linear_solve=_substitute, check=False, name="BandedCholesky solve"
)


def _by_factor(l: Array, b: Array, transposed: bool = False) -> Array:
    return _quotient(l, b, factors=lax.stop_gradient(l), transposed=transposed)


@op
def _factorize(ab: ArrayLike, lower: bool) -> Array:
    (band,) = matrices("BandedCholesky", ab=(ab, "wn"))
    width, n = band.shape[-2:]
    if not width:
        raise ValueError("BandedCholesky: ab has no rows. Pass at least the main diagonal.")
    kept = min(width, max(n, 1))  # diagonals beyond that lie outside the matrix
    band = band[..., :kept, :] if lower else band[..., width - kept :, :]
    return _factor(pbtrf(lax.stop_gradient(band), lower=lower), band, lower=lower) if n else band.mT


@jax.tree_util.register_pytree_with_keys_class
class BandedCholesky:
    """Factorizes a positive definite banded matrix `a` once, for any number of uses.

    Time and memory are linear in n, for gradients too. However many methods a loss calls, its
    gradient passes back through the factorization once. The object is a pytree, so it passes
    through `jit`, `scan` and `vmap`. If `a` is not positive definite, every method gives NaN.

    Args:
        ab: The diagonals of `a` on and above the main one, as rows, in the shape (..., u + 1, n).
            So `a[i, j]` is at `ab[u + i - j, j]`, where j is at least i. A stored entry stands for
            its mirror image too, so its gradient counts both. Entries that lie outside the matrix
            are never read, and their gradient is zero.
        lower: Whether `ab` is the lower half, with `a[i, j]` at `ab[i - j, j]` for i >= j.

    >>> k = thunks.linalg.BandedCholesky(jnp.array([[0.0, 2.0], [4.0, 2.0]]))
    >>> print(k.solve(jnp.array([6.0, 4.0])), k.inverse_band()[1])
    [1. 1.] [0.5 1. ]
    """

    def __init__(self, ab: ArrayLike, lower: bool = False) -> None:
        self._lower = boolean("BandedCholesky", "lower", lower)
        if ab is None:
            raise TypeError("BandedCholesky: ab is None. Pass an array.")
        (band,) = matrices("BandedCholesky", ab=(ab, "wn"))
        self._l, self._width = _factorize(band, self._lower), band.shape[-2]

    @property
    @method
    def factor(self) -> Array:
        """The factor `l` of `a = l @ l^H` if `lower` is true, and else `l^H`, stored like `ab`."""
        return self._like_ab(half_band(self._l, self._lower) if self._l.size else self._l.mT)

    @method
    def solve(self, b: ArrayLike) -> Array:
        """Solves `a @ x = b`. A `b` with one axis is a vector."""
        band, x = band_and_columns("BandedCholesky.solve", self._l.mT, b)
        x = _by_factor(band.mT, _by_factor(band.mT, x).conj(), transposed=True).conj()
        return x[..., 0] if jnp.asarray(b).ndim == 1 else x

    @method
    def logdet(self) -> Array:
        """The logarithm of the determinant of `a`."""
        return 2 * jnp.log(self._l[..., 0].real).sum(-1)

    @method
    def quad(self, x: ArrayLike) -> Array:
        """The quadratic form `x^H a⁻¹ x` over the last axis of `x`, as a real number."""
        band, vectors = matrices("BandedCholesky.quad", ab=(self._l.mT, "wn"), x=(x, "n"))
        w = _by_factor(band.mT, vectors[..., None])
        return (w * w.conj()).real.sum((-2, -1))

    @method
    def inverse_band(self) -> Array:
        """The entries of `a⁻¹` within the band, in the storage of `ab`."""
        l = self._l
        if not l.size:
            return self.factor
        # It is the gradient of the log-determinant, where an entry off the diagonal counts twice.
        z = pbtrf_pullback(l, _pad(1 / l[..., :1], -1, 0, l.shape[-1] - 1), lower=self._lower)
        rows = lax.broadcasted_iota("int32", z.shape, z.ndim - 2)
        return self._like_ab(jnp.where(rows == (0 if self._lower else l.shape[-1] - 1), 2 * z, z))

    def _like_ab(self, band: Array) -> Array:
        missing = self._width - band.shape[-2]
        return _pad(band, -2, *((0, missing) if self._lower else (missing, 0)))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], tuple[bool, int]]:
        return [(jax.tree_util.GetAttrKey("_l"), self._l)], (self._lower, self._width)

    @classmethod
    def tree_unflatten(cls, static: tuple[bool, int], leaves: Iterable[Array]) -> Self:
        self = object.__new__(cls)
        (self._l,), (self._lower, self._width) = leaves, static
        return self

    def __repr__(self) -> str:
        l = self._l
        what = repr(l)
        if getattr(l, "ndim", 0) >= 2:
            what = f"{l.dtype}{[*l.shape[:-2], self._width, l.shape[-2]]}"
        return f"<thunks.linalg.BandedCholesky of {what}>"


def _pad(x: Array, axis: int, before: int, after: int) -> Array:
    return jnp.pad(x, [(before, after) if i == x.ndim + axis else (0, 0) for i in range(x.ndim)])
