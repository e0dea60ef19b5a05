"""A change of low rank in a Cholesky factor, and its pullback."""

from jax import Array

from thunks._kernels import native
from thunks._kernels.portable import cholesky_update as portable
from thunks._kernels.primitive import kernel


@kernel("nn,nk", like=lambda l, x, sign: (l, l.sum(-1), x), tiny=0)
def update(l: Array, x: Array, *, sign: int) -> tuple[Array, Array, Array]:
    """The lower factor of L Lᴴ + sign X Xᴴ, and the reflectors (c, s) that gave it."""
    return portable.sweep(l, x, sign)


@update.defnative
def _(l: Array, x: Array, *, sign: int) -> native.Result:
    results = [(l.shape[-2:], l.dtype), (l.shape[-1:], l.dtype), (x.shape[-2:], l.dtype)]
    return native.call("update", [l, x], results, overwrite={0: 0}, sign=sign)


@kernel("nn,n,nk,nn", linear_in=((3,),), like=lambda l, c, s, gradient, sign: (l, s), tiny=0)
def update_pullback(
    l: Array, c: Array, s: Array, gradient: Array, *, sign: int
) -> tuple[Array, Array]:
    """The gradients for L and X. Only the lower triangle of `gradient` is read."""
    return portable.pullback(l, c, s, gradient, sign)


@update_pullback.defnative
def _(l: Array, c: Array, s: Array, gradient: Array, *, sign: int) -> native.Result:
    results = [(l.shape[-2:], l.dtype), (s.shape[-2:], l.dtype)]
    return native.call("update_pullback", [l, c, s, gradient], results, overwrite={3: 0}, sign=sign)
