"""A small A X + X B = C, or A X B - X = C if `discrete`, solved and checked in one call."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from thunks._kernels import native
from thunks._kernels.lu import LUFactors, getrs
from thunks._kernels.matrices import identity_like, largest
from thunks._kernels.portable import products as portable
from thunks._kernels.primitive import kernel
from thunks._kernels.products import matmul

Product = Callable[[Array, Array], Array]


def _split(a: Array, b: Array) -> tuple[Array, Array, Array, Array]:
    """The diagonal of A as a column and that of B as a row, and what remains of each matrix."""
    p, q = jnp.diagonal(a, 0, -2, -1)[..., None], jnp.diagonal(b, 0, -2, -1)[..., None, :]
    return p, q, jnp.where(identity_like(a) != 0, 0, a), jnp.where(identity_like(b) != 0, 0, b)


def left_side(a: Array, b: Array, x: Array, discrete: bool, matmul: Product = matmul) -> Array:
    """The two diagonals meet before they multiply X, so no digit is lost where they cancel."""
    p, q, a, b = _split(a, b)
    xb = matmul(x, b)
    if discrete:
        return (p * q - 1) * x + p * xb + matmul(a, xb + x * q)
    return (p + q) * x + xb + matmul(a, x)


def as_one_column(solve: Callable[[Array], Array], c: Array) -> Array:
    x = solve(c.reshape(*c.shape[:-2], c.shape[-2] * c.shape[-1], 1))
    return x.reshape(*x.shape[:-2], *c.shape[-2:])


def is_singular(
    a: Array,
    b: Array,
    c: Array,
    x: Array,
    discrete: bool,
    adjoint_solve: Callable[[Array], Array],
    matmul: Product = matmul,
) -> Array:
    """Whether the residual and rounding errors could change ‖X‖ by an eighth, to first order.

    For a singular equation, the residual alone changes it by all of it. Each coefficient of the
    Kronecker form is rounded in proportion to itself. So a graded equation is not singular, and
    nor is one whose diagonals nearly cancel, since that sum is exact. Their product is not, and it
    counts as 1 if three roundings could make it so.
    """
    size = largest(x)
    size = jnp.where(size > 0, size, 1).astype(x.dtype)
    c, x = c / size, x / size
    z, (p, q, a_rest, b_rest) = adjoint_solve(x.conj()), _split(a, b)
    left, right = (matmul(x, b), matmul(a, x)) if discrete else (x, x)
    total = partial(jnp.sum, axis=(-2, -1), keepdims=True)
    diagonal = abs(p * q - 1) + 3 / 16 * abs(p * q) if discrete else abs(p + q)
    rounding = (
        total(abs(a_rest * matmul(z, left.mT)))
        + total(abs(b_rest * matmul(right.mT, z)))
        + total(diagonal * abs(z * x))
    )
    residual = abs(total(z * (c - left_side(a, b, x, discrete, matmul))))
    return ~(8 * (residual + jnp.finfo(x.dtype).eps * rounding) <= total(abs(x) ** 2))


@kernel("mm,nn,mn,kk,k,k,k", like=lambda a, b, c, *_, discrete: c)
def kronecker_solve(a: Array, b: Array, c: Array, *factors: Array, discrete: bool) -> Array:
    """X from the factors of the Kronecker form, or NaN if the equation is singular."""
    columns, _, *order = factors

    def solve(c: Array, transpose: bool = True) -> Array:
        return as_one_column(partial(getrs.portable, columns, *order, transpose=transpose), c)

    x = solve(c, transpose=False)
    return jnp.where(is_singular(a, b, c, x, discrete, solve, portable.matmul), jnp.nan, x)


@kronecker_solve.defnative
def _(a: Array, b: Array, c: Array, *factors: Array, discrete: bool) -> Array:
    lu = LUFactors(*factors)
    operands, results = [a, b, c, lu.columns, lu.pivots], [(c.shape[-2:], c.dtype)]
    return native.call("kronecker_solve", operands, results, discrete=discrete)[0]
