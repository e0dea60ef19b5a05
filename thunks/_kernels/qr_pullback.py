"""The pullback of the QR factors, with and without a cotangent for Q."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from thunks._kernels import native
from thunks._kernels.portable import qr_pullback as portable
from thunks._kernels.primitive import Kernel, Operands, Tangents, kernel


def factors_pullback(q: Array, r: Array, ranks: Array, dq: Array | None, dr: Array | None) -> Array:
    """The cotangent of A, from the results of `qr_with_rank`. None stands for zero."""
    known = q.conj(), r.conj(), ranks
    if dq is None:
        return r_pullback(*known, dr)  # type: ignore[arg-type]
    return qr_pullback(*known, jnp.zeros_like(r) if dr is None else dr, dq)


def _like_a(q: Array, r: Array, *_: Array) -> Array:
    return jnp.zeros((*q.shape[:-1], r.shape[-1]), q.dtype)


@kernel("mk,kn,m,kn", linear_in=((3,),), like=_like_a, tiny=0)
def r_pullback(q: Array, r: Array, ranks: Array, g: Array) -> Array:
    return portable.pullback(q, r, ranks, g)


@kernel("mk,kn,m,kn,mk", linear_in=((3, 4),), like=_like_a, tiny=0)
def qr_pullback(q: Array, r: Array, ranks: Array, g: Array, h: Array) -> Array:
    return portable.pullback(q, r, ranks, g, h)


def _native(f: Kernel, q: Array, r: Array, *rest: Array) -> native.Result:
    return native.call(f.__name__, [q, r, *rest], [((q.shape[-2], r.shape[-1]), q.dtype)])[0]


def _jvp(f: Kernel, da: Array, operands: Operands, tangents: Tangents) -> Array:
    """At deficient rank, the factors and their cotangents do not determine a second derivative."""
    q, r, ranks, *gradients = operands
    rank = portable.rank_of(ranks)
    filled = [jnp.zeros_like(x) if dx is None else dx for x, dx in zip(operands, tangents)]
    terms: list[Array] = []
    if any(dx is not None for dx in tangents[3:]):
        terms.append(f(q, r, ranks, *filled[3:]))
    if any(dx is not None for dx in tangents[:2]):
        _, term = jax.jvp(lambda q, r: portable.formula(q, r, rank, *gradients), [q, r], filled[:2])
        terms.append(
            term * jnp.where(rank < r.shape[-2], jnp.nan, 1).astype(r.dtype)[..., None, None]
        )
    return functools.reduce(jnp.add, terms)


def _transpose(which: int, da: Array, q: Array, r: Array, ranks: Array, *_: object) -> Array:
    return portable.pushforward(q, r, portable.rank_of(ranks), da.conj())[which].conj()


for _f in r_pullback, qr_pullback:
    _f.defnative(functools.partial(_native, _f))
    _f.defjvp(functools.partial(_jvp, _f))
    _f.deftranspose(3)(functools.partial(_transpose, 1))
qr_pullback.deftranspose(4)(functools.partial(_transpose, 0))
