"""Matrix products, which skip what is known to be zero, mirrored or summed away.

A tiny or thin product is plain JAX from the start, which XLA fuses with its neighbours. A large one
is a kernel. On a CPU that goes to BLAS, in tiles on XLA's own threads, and a transposed operand
becomes a flag rather than a copy. A small one is a kernel too, since `vmap` may make it a batch.

`like` is the argument whose cotangent a product is. The batch axes along which it was broadcast
are summed inside the product.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from thunks._kernels.matrices import adjoint, fold, mirror, triangle
from thunks._kernels.native import products as by_blas
from thunks._kernels.portable import products as portable
from thunks._kernels.portable.products import HIGHEST as HIGHEST
from thunks._kernels.portable.products import Precision as Precision
from thunks._kernels.portable.products import is_tiny as is_tiny
from thunks._kernels.primitive import Kernel, Operands, Tangents, kernel

SMALLEST_SIDE = 16
FEWEST_MULTIPLICATIONS = 2**20


def matmul(
    x: Array, y: Array, precision: Precision = HIGHEST, *, like: Array | None = None
) -> Array:
    """`x @ y`."""
    if not (_gains(x, y, like) or _may_gain(x, y, precision, like)):
        return portable.matmul(x, y, precision, like=like)
    return _call(gemm, *_contract(x, y, like), precision)


def lone_product(x: Array, y: Array, precision: Precision, *, like: Array | None = None) -> Array:
    """`x @ y` left to XLA at any size, since for a general product BLAS is not always faster."""
    return portable.matmul(x, y, precision, like=like)


def triangular_product(
    a: Array,
    b: Array,
    lower: bool,
    unit_diagonal: bool,
    precision: Precision = HIGHEST,
    *,
    like: Array | None = None,
) -> Array:
    """The product of one triangle of `a` with `b`."""
    if not _gains(a, b) or portable.summed_axes(a, b, like):
        return portable.triangular_product(a, b, lower, unit_diagonal, precision, like=like)
    return _call(trmm, a, b, precision, lower=lower, unit_diagonal=unit_diagonal)


def mirrored_product(
    a: Array,
    b: Array,
    lower: bool,
    hermitian: bool,
    precision: Precision = HIGHEST,
    *,
    like: Array | None = None,
) -> Array:
    """The product with `b` of the symmetric or Hermitian matrix in one triangle of `a`."""
    if not _gains(a, b) or portable.summed_axes(a, b, like):
        return matmul(mirror(a, lower, hermitian), b, precision, like=like)
    return _call(symm, a, b, precision, lower=lower, hermitian=hermitian)


def triangle_of_product(
    x: Array,
    y: Array,
    lower: bool,
    strict: bool,
    precision: Precision = HIGHEST,
    *,
    like: Array | None = None,
) -> Array:
    """One triangle of `x @ y`, and zeros in the other."""
    if not (_gains(x, y, like) or _may_gain(x, y, precision, like)):
        return portable.triangle_of_product(x, y, lower, strict, precision, like=like)
    return _call(gemmt, *_contract(x, y, like), precision, lower=lower, strict=strict)


def symmetric_product(
    x: Array, y: Array, precision: Precision = HIGHEST, hermitian: bool = True
) -> Array:
    """`x @ y`, which the caller knows to be symmetric or Hermitian."""
    if not (_gains(x, y) or _may_gain(x, y, precision)):
        return portable.symmetric_product(x, y, precision, hermitian)
    return _call(gemms, x, y, precision, hermitian=hermitian)


def gram(a: Array, hermitian: bool = True, precision: Precision = HIGHEST) -> Array:
    """`a aᴴ`, or `a aᵀ`."""
    if not _gains(a, a.mT):
        return syrk.portable(a, hermitian=hermitian, precision=precision)
    return syrk(a, hermitian=hermitian, precision=_resolved(precision))


def symmetrized_product(
    x: Array,
    y: Array,
    hermitian: bool = True,
    precision: Precision = HIGHEST,
    *,
    like: Array | None = None,
) -> Array:
    """`p + pᴴ` or `p + pᵀ`, for `p = x @ y`."""
    if not _gains(x, y, like):
        return plus_adjoint(portable.matmul(x, y, precision, like=like), hermitian)
    return _call(syr2k, *_contract(x, y, like), precision, hermitian=hermitian)


def plus_adjoint(a: Array, hermitian: bool = True) -> Array:
    """`a + aᴴ`, or `a + aᵀ`."""
    is_large = _gains(a, a) and a.shape[-1] >= 256  # below, it is all in the cache
    return (symmetrize if is_large else symmetrize.portable)(a, hermitian=hermitian)


def is_large(*sides: int) -> bool:
    """Whether a product with these three sizes gains from a kernel."""
    return (
        all(isinstance(n, int) for n in sides)
        and min(sides) >= SMALLEST_SIDE
        and math.prod(sides) >= FEWEST_MULTIPLICATIONS
    )


def _gains(x: Array, y: Array, like: Array | None = None) -> bool:
    """Explicitly sharded matrices are left to JAX, which knows the product's sharding."""
    inner = x.shape[-1] * math.prod(x.shape[i] for i in portable.summed_axes(x, y, like))
    return (
        all(isinstance(n, int) for n in (*x.shape, *y.shape))
        and is_large(x.shape[-2], inner, y.shape[-1])
        and x.dtype == y.dtype
        and jnp.issubdtype(x.dtype, jnp.inexact)
        and all(x.shape[i] == y.shape[i] for i in portable.summed_axes(x, y, like))
        and not any(any(jax.typeof(z).sharding.spec) for z in (x, y))
    )


def _may_gain(x: Array, y: Array, precision: Precision, like: Array | None = None) -> bool:
    """Whether it would gain in a batch. Products at other precisions are the user's own."""
    return (
        precision is HIGHEST
        and by_blas.is_small(x, y)
        and not portable.summed_axes(x, y, like)
        and not any(any(jax.typeof(z).sharding.spec) for z in (x, y))
    )


def _contract(x: Array, y: Array, like: Array | None) -> tuple[Array, Array]:
    """Moves the batch axes that are to be summed into the inner axis."""
    if not (axes := portable.summed_axes(x, y, like)):
        return x, y

    def as_rows(z: Array) -> Array:
        batch = [1 if i in axes else n for i, n in enumerate(z.shape[:-2])]
        moved = jnp.moveaxis(z, axes, range(z.ndim - 2 - len(axes), z.ndim - 2))
        return moved.reshape(*batch, -1, z.shape[-1])

    return as_rows(x.mT).mT, as_rows(y)


def _resolved(precision: Precision) -> Precision:
    return jax.config.jax_default_matmul_precision if precision is None else precision  # type: ignore[attr-defined]


def _call(f: Kernel, x: Array, y: Array, precision: Precision, **flags: bool) -> Array:
    return f(x, y, precision=_resolved(precision), **flags)


def _like_product(x: Array, y: Array, **_: object) -> Array:
    return jnp.zeros((*x.shape[:-1], y.shape[-1]), x.dtype)


_bilinear = functools.partial(kernel, linear_in=((0,), (1,)), like=_like_product)


def _transposes(f: Kernel, unfold: Callable[..., Array]) -> None:
    """For `f(x, y) = g(x @ y)` with a linear `g`, whose transpose is `unfold`."""

    @f.deftranspose(0)
    def _(dz: Array, x: Array, y: Array, *, precision: Precision, **flags: bool) -> Array:
        return matmul(unfold(dz, **flags), y.mT, precision, like=x)

    @f.deftranspose(1)
    def _(dz: Array, x: Array, y: Array, *, precision: Precision, **flags: bool) -> Array:
        return matmul(x.mT, unfold(dz, **flags), precision, like=y)


@_bilinear("mk,kn")
def gemm(x: Array, y: Array, *, precision: Precision) -> Array:
    return portable.matmul(x, y, precision)


@_bilinear("mk,kn")
def gemmt(x: Array, y: Array, *, lower: bool, strict: bool, precision: Precision) -> Array:
    return portable.triangle_of_product(x, y, lower, strict, precision)


@_bilinear("nk,kn")
def gemms(x: Array, y: Array, *, hermitian: bool, precision: Precision) -> Array:
    """The upper triangle of the product, mirrored."""
    return portable.symmetric_product(x, y, precision, hermitian)


@_bilinear("nk,kn")
def syr2k(x: Array, y: Array, *, hermitian: bool, precision: Precision) -> Array:
    return portable.plus_adjoint(portable.matmul(x, y, precision), hermitian)


@_bilinear("nn,nk")
def symm(a: Array, b: Array, *, lower: bool, hermitian: bool, precision: Precision) -> Array:
    return portable.matmul(mirror(a, lower, hermitian), b, precision)


@kernel("nn,nk", linear_in=((1,),), like=_like_product)
def trmm(a: Array, b: Array, *, lower: bool, unit_diagonal: bool, precision: Precision) -> Array:
    return portable.triangular_product(a, b, lower, unit_diagonal, precision)


@kernel("nk", like=lambda a, **_: _like_product(a, a.mT))
def syrk(a: Array, *, hermitian: bool, precision: Precision) -> Array:
    return portable.symmetric_product(a, adjoint(a, hermitian), precision, hermitian)


@kernel("nn", linear_in=((0,),), like=lambda a, **_: a)
def symmetrize(a: Array, *, hermitian: bool) -> Array:
    return portable.plus_adjoint(a, hermitian)


for _f in gemm, gemmt, gemms, syr2k, symm, trmm, syrk, symmetrize:
    _f.defnative(getattr(by_blas, _f.__name__))

_transposes(gemm, lambda dz: dz)
_transposes(gemmt, triangle)
_transposes(gemms, lambda dz, hermitian: fold(plus_adjoint(dz, hermitian), False))
_transposes(syr2k, plus_adjoint)
symmetrize.deftranspose(0)(lambda dz, _, hermitian: plus_adjoint(dz, hermitian))


@symm.deftranspose(0)
def _(
    dz: Array, a: Array, b: Array, *, lower: bool, hermitian: bool, precision: Precision
) -> Array:
    return fold(symmetrized_product(dz, b.mT, hermitian, precision, like=a), lower)


@symm.deftranspose(1)
def _(
    dz: Array, a: Array, b: Array, *, lower: bool, hermitian: bool, precision: Precision
) -> Array:
    return mirrored_product(a.mT, dz, not lower, hermitian, precision, like=b)


@trmm.defjvp
def _(
    _: Array,
    operands: Operands,
    tangents: Tangents,
    *,
    lower: bool,
    unit_diagonal: bool,
    precision: Precision,
) -> Array:
    (a, b), (da, db) = operands, tangents
    product = functools.partial(trmm, lower=lower, precision=precision)
    terms = [] if db is None else [product(a, db, unit_diagonal=unit_diagonal)]
    if da is not None:
        dt = triangle(da, lower, strict=True) if unit_diagonal else da
        terms.append(product(dt, b, unit_diagonal=False))
    return sum(terms[1:], terms[0])


@trmm.deftranspose(0)  # linear in `a` without a unit diagonal
def _(dz: Array, a: Array, b: Array, *, lower: bool, precision: Precision, **_: bool) -> Array:
    return triangle_of_product(dz, b.mT, lower, False, precision, like=a)


@trmm.deftranspose(1)
def _(
    dz: Array, a: Array, b: Array, *, lower: bool, unit_diagonal: bool, precision: Precision
) -> Array:
    return triangular_product(a.mT, dz, not lower, unit_diagonal, precision, like=b)


@syrk.defjvp
def _(
    _: Array, operands: Operands, tangents: Tangents, *, hermitian: bool, precision: Precision
) -> Array:
    (da,) = tangents
    assert da is not None
    return symmetrized_product(da, adjoint(operands[0], hermitian), hermitian, precision)
