"""Products, factors and solves of banded matrices. portable/banded.py explains the two storages."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from thunks._kernels import native
from thunks._kernels.portable import banded as portable
from thunks._kernels.portable.batches import each
from thunks._kernels.portable.products import summed_axes
from thunks._kernels.primitive import kernel


def _batched(f: Callable[..., Any], *operands: Array, **parameters: int) -> Any:
    return each(partial(f, **parameters), operands[0].ndim - 2, *operands)


def _overwriting(name: str, *operands: Array, **flags: int) -> Array:
    """A native call whose result takes the place of its last operand."""
    results = [(operands[-1].shape[-2:], operands[-1].dtype)]
    return native.call(name, operands, results, overwrite={len(operands) - 1: 0}, **flags)[0]


def half_band(columns: Array, lower: bool) -> Array:
    """A lower triangle by columns, or its adjoint, in SciPy's storage."""
    return _batched(portable.half_band, columns, lower=lower)


@kernel("nw,nk", linear_in=((0,), (1,)), like=lambda a, x, **_: x)
def band_product(a: Array, x: Array, *, upper: int, transpose: bool) -> Array:
    """A X or Aᵀ X, for a band by columns. Only forward mode and higher orders evaluate it."""
    return _batched(portable.product, a, x, upper=upper, transpose=transpose)


@band_product.deftranspose(0)
def _(dy: Array, a: Array, x: Array, *, upper: int, transpose: bool) -> Array:
    left, right = (x, dy) if transpose else (dy, x)
    axes = summed_axes(left, right, a)
    if axes and not any(any(jax.typeof(z).sharding.spec) for z in (left, right)):
        # A batch that shares the matrix becomes more columns, rather than a band for each element.
        last = range(-len(axes), 0)
        shape = [1 if i in axes else n for i, n in enumerate(dy.shape[:-1])]
        pair = jnp.broadcast_arrays(left, right)
        left, right = (jnp.moveaxis(z, axes, last).reshape(*shape, -1) for z in pair)
    return band_of_product(left, right, lower=a.shape[-1] - 1 - upper, upper=upper)


@band_product.deftranspose(1)
def _(dy: Array, a: Array, _: object, *, upper: int, transpose: bool) -> Array:
    return band_product(a, dy, upper=upper, transpose=not transpose)


def _like_band(y: Array, x: Array, *, lower: int, upper: int) -> Array:
    return jnp.zeros((*x.shape[:-1], lower + upper + 1), x.dtype)


@kernel("nk,nk", linear_in=((0,), (1,)), like=_like_band, tiny=0)
def band_of_product(y: Array, x: Array, *, lower: int, upper: int) -> Array:
    """The band of Y Xᵀ, by columns."""
    return _batched(portable.band_of_product, y, x, lower=lower, upper=upper)


@band_of_product.defnative
def _(y: Array, x: Array, *, lower: int, upper: int) -> native.Result:
    results = [((x.shape[-2], lower + upper + 1), x.dtype)]
    return native.call("band_of_product", [y, x], results, upper=upper)[0]


@band_of_product.deftranspose(0)
def _(da: Array, _: object, x: Array, *, lower: int, upper: int) -> Array:
    return band_product(da, x, upper=upper, transpose=False)


@band_of_product.deftranspose(1)
def _(da: Array, y: Array, _: object, *, lower: int, upper: int) -> Array:
    return band_product(da, y, upper=upper, transpose=True)


@kernel("nw,nk", linear_in=((1,),), like=lambda l, b, **_: b, tiny=0)
def tbtrs(l: Array, b: Array, *, transpose: bool) -> Array:
    """L⁻¹ B or L⁻ᵀ B, for a lower triangle by columns."""
    return _batched(portable.substitute, l, b, transpose=transpose)


tbtrs.defnative(partial(_overwriting, "tbtrs"))
tbtrs.deftranspose(1)(lambda dx, l, _, transpose: tbtrs(l, dx, transpose=not transpose))


@kernel("wn", like=lambda ab, **_: ab.mT, tiny=0)
def pbtrf(ab: Array, *, lower: bool) -> Array:
    """The lower Cholesky factor, by columns, from one half of a Hermitian band."""
    return _batched(portable.cholesky, ab, lower=lower)


@pbtrf.defnative
def _(ab: Array, *, lower: bool) -> native.Result:
    return native.call("pbtrf", [ab], [(ab.mT.shape[-2:], ab.dtype)], lower=lower)[0]


@kernel("nw,nw", linear_in=((1,),), like=lambda l, gradient, **_: l.mT, tiny=0)
def pbtrf_pullback(l: Array, gradient: Array, *, lower: bool) -> Array:
    return _batched(portable.cholesky_pullback, l, gradient, lower=lower)


@pbtrf_pullback.defnative
def _(l: Array, gradient: Array, *, lower: bool) -> native.Result:
    results = [(l.mT.shape[-2:], l.dtype)]
    return native.call("pbtrf_pullback", [l, gradient], results, lower=lower)[0]


def _like_lu(ab: Array, *, lower: int) -> tuple[Array, Array]:
    *batch, width, n = ab.shape
    return jnp.zeros((*batch, n, lower + width), ab.dtype), jnp.zeros((*batch, n), "int32")


@kernel("wn", like=_like_lu, tiny=0)
def gbtrf(ab: Array, *, lower: int) -> tuple[Array, Array]:
    """The LU factors with partial pivoting, and the pivots."""
    return _batched(portable.lu, ab, lower=lower)


@gbtrf.defnative
def _(ab: Array, *, lower: int) -> native.Result:
    width, n = ab.shape[-2:]
    results: list[native.Layout] = [((n, lower + width), ab.dtype), ((n,), "int32")]
    return native.call("gbtrf", [ab], results, lower=lower)


@kernel("nw,n,nk", linear_in=((2,),), like=lambda factors, pivots, b, **_: b, tiny=0)
def gbtrs(factors: Array, pivots: Array, b: Array, *, lower: int, transpose: bool) -> Array:
    return _batched(portable.lu_solve, factors, pivots, b, lower=lower, transpose=transpose)


gbtrs.defnative(partial(_overwriting, "gbtrs"))


@gbtrs.deftranspose(2)
def _(dx: Array, factors: Array, pivots: Array, _: object, *, lower: int, transpose: bool) -> Array:
    return gbtrs(factors, pivots, dx, lower=lower, transpose=not transpose)
