"""Cheap linear changes of a matrix, which JAX differentiates by itself.

They reduce an op's flags to one case, so that its rule is written once.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array


def orient(a: Array, trans: str) -> Array:
    """BLAS's op(a)."""
    return a if trans == "N" else a.mT if trans == "T" else a.conj().mT


def adjoint(a: Array, hermitian: bool = True) -> Array:
    return orient(a, "C" if hermitian else "T")


def triangle(a: Array, lower: bool, *, strict: bool = False) -> Array:
    return jnp.tril(a, -strict) if lower else jnp.triu(a, int(strict))


def identity_like(a: Array) -> Array:
    """An identity matrix that broadcasts against `a`."""
    return jnp.eye(a.shape[-1], dtype=a.dtype).reshape((1,) * (a.ndim - 2) + (a.shape[-1],) * 2)


def triangular(a: Array, lower: bool, unit_diagonal: bool) -> Array:
    """The full matrix that one triangle of `a` stands for."""
    return (
        triangle(a, lower, strict=True) + identity_like(a) if unit_diagonal else triangle(a, lower)
    )


def mirror(a: Array, lower: bool, hermitian: bool = True) -> Array:
    """The full symmetric or Hermitian matrix that one triangle of `a` stands for."""
    if hermitian and jnp.iscomplexobj(a):
        a = jnp.where(identity_like(a) != 0, a.real.astype(a.dtype), a)
    # Not `where(tri, a, a.T)`: at n = 2048 that stalls the compiler of JAX 0.10 for minutes.
    return triangle(a, lower) + adjoint(triangle(a, lower, strict=True), hermitian)


def fold(s: Array, lower: bool) -> Array:
    """One triangle of `s`, with half its diagonal: `mirror`'s transpose, given `s = dy + dy*`."""
    diagonal = jnp.eye(s.shape[-1], dtype=bool).reshape(identity_like(s).shape)
    return jnp.where(diagonal, s / 2, triangle(s, lower))


def shared_axes(a: Array, b: Array) -> list[int]:
    """The batch axes of `b` along which the matrix `a` is the same."""
    return [i for i, (m, n) in enumerate(zip(a.shape[:-2], b.shape)) if m == 1 and n != 1]


def with_shared_as_rows(f: Callable[[Array], Array], a: Array, b: Array) -> Array:
    """`f(b)` for an `f` that maps each row alone, with the batch that shares `a` as more rows."""
    axes = shared_axes(a, b)
    last = range(b.ndim - 2 - len(axes), b.ndim - 2)
    batch = [1 if i in axes else n for i, n in enumerate(b.shape[:-2])]
    y = f(jnp.moveaxis(b, axes, last).reshape(*batch, -1, b.shape[-1]))
    kept = [n for i, n in enumerate(y.shape[:-2]) if i not in axes]
    y = y.reshape(*kept, *(b.shape[i] for i in axes), b.shape[-2], y.shape[-1])
    return jnp.moveaxis(y, last, axes)


def largest(a: Array) -> Array:
    """The largest magnitude in each matrix, or NaN. On a CPU, `max` skips NaN in a large array."""
    has_nan = jnp.isnan(a).any((-2, -1), keepdims=True)
    return jnp.where(has_nan, jnp.nan, abs(a).max((-2, -1), keepdims=True, initial=0))


def one_norm(a: Array) -> Array:
    return largest(abs(a).sum(-2, keepdims=True))


def power_of_two(k: Array) -> Array:
    return 2**k  # exact, unlike `exp2`


def with_diagonal(a: Array, d: Array) -> Array:
    """`a` with `d` on its diagonal. A real matrix takes the real parts."""
    return jnp.where(identity_like(a) != 0, (d if jnp.iscomplexobj(a) else d.real)[..., None], a)
