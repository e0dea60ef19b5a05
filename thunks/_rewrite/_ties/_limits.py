"""For each pair of values: the quotient, its limit, or neither?

A gradient needs N / gap. For a smooth loss, N vanishes with the gap. Let the values move at speeds
that differ, and l'Hôpital's rule gives the limit Ṅ / ġap. Beside a tie, the quotient is off by
N's rounding noise over the gap, and the limit by the gap times the loss's curvature. So the better
of the two always has half the digits.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thunks._compat import Aval, zeros
from thunks._rewrite._ties._kinds import SVD, Factors, Tables
from thunks.linalg import _ties

_GOLDEN = (5**0.5 - 1) / 2


def eps_of(x: Array) -> float:
    return float(jnp.finfo(x.dtype).eps)


def over(x: Array | float, y: Array) -> Array:
    """`x / y`, or zero where `y` is."""
    return jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y))


def generic(aval: Aval) -> Array:
    """A fixed array of this type, with entries of order 1 and no symmetry."""
    real = jnp.finfo(aval.dtype).dtype

    def hashed(seed: int) -> Array:
        h = (lax.iota(jnp.uint32, aval.size).reshape(aval.shape) + seed) * np.uint32(0x9E3779B1)
        h = (h ^ (h >> 15)) * np.uint32(0x85EBCA77)
        x = (
            lax.bitcast_convert_type(h ^ (h >> 13), jnp.int32).astype(jnp.float32) / 2.0**32
        ).astype(real)
        return x + jnp.sign(x) / 2

    return zeros(aval) + (
        hashed(1) if real == aval.dtype else lax.complex(hashed(1), hashed(2**30))
    )


def reach(values: Array) -> Array:
    """The largest number that a loss is expected to add the values to, as `exp` adds them to 1."""
    return jnp.maximum(_ties.largest(values), 1)


def widths(values: Array, count: float) -> Array:
    """In the place of errors, these tie the values whose gap is under `count` √eps."""
    return count * eps_of(values) ** 0.5 / (2 * _ties.TIE) * reach(values)


def is_crowded(f: Factors, widths: Array) -> Array:
    """For each matrix, whether some pair is near. If one is, then some neighbours are."""
    is_near = (abs(jnp.diff(f.values)) <= _ties.TIE * (widths[..., 1:] + widths[..., :-1])).any(-1)
    # A lone zero of a real square matrix is no tie, and two are near each other.
    has_free_zeros = isinstance(f, SVD) and (jnp.iscomplexobj(f.u) or len(f.gaps(widths)) == 3)
    return is_near | _ties.is_zero(f.values, widths)[..., -1] if has_free_zeros else is_near


def members(masks: Tables) -> Array:
    """Which values belong to a pair that is in one of the masks."""
    return jnp.stack([mask.any(-2) for mask in masks]).any(0)


def unit(values: Array) -> Array:
    top = _ties.largest(values)
    return jnp.where(top > 0, top, 1)


def speeds(factors: Factors, moves: Array) -> Array:
    """Multiples of the golden ratio, modulo 1, keep every pair apart and neighbours furthest."""
    w = factors.values
    pattern = (_GOLDEN * lax.broadcasted_iota(w.dtype, w.shape, w.ndim - 1)) % 1 - 0.5
    if isinstance(factors, SVD):  # a zero must leave zero too
        pattern += jnp.where(w <= eps_of(w) ** 0.25 * unit(w), 1, 0)
    return jnp.where(moves, pattern * unit(w), 0)


class Pairs(NamedTuple):
    """What is known of the pairs in one table."""

    gap: Array
    speed: Array  # of the gap
    is_near: Array
    is_tied: Array  # within the values' rounding errors
    numerator: Array
    change: Array  # of the numerator
    size: Array  # of the terms that the numerator is a difference of
    slope: Array  # the size that the quotient may be expected to have
    wobble: Array  # the gap times the change of the quotient
    height: Array  # of the two values


class Choice(NamedTuple):
    by_limit: Array
    is_smooth: Array  # whether the numerator is as small as a smooth loss makes it
    slope: Array
    error: Array  # of the quotient, by rounding


def choose(p: Pairs, values: Array) -> Choice:
    eps, gap = eps_of(values), abs(p.gap)
    limit = p.change * over(1, p.speed).astype(p.change.dtype)
    slope = jnp.maximum(p.slope, abs(limit))
    wobble = jnp.where(gap == 0, 0, p.wobble)
    drift = over(wobble, abs(p.speed))  # the limit's error

    # A small cotangent may be a difference of large numbers, as for log(1 + w). Those are no larger
    # than the distance over which the slope changes.
    length = over(slope * gap * unit(values)[..., None, :], wobble)
    noise = eps * (p.size + slope * (p.height + jnp.minimum(length, reach(values)[..., None, :])))

    off = abs(p.numerator - p.gap.astype(limit.dtype) * limit)
    allowed = noise * jnp.where(p.is_tied, 4 * eps**-0.5, eps ** (-1 / 3)) + 4 * gap * drift
    faint = _ties.TIE * eps * p.size.max((-2, -1), keepdims=True)
    by_limit = p.is_near & (off <= allowed) & (8 * gap * drift <= noise)  # noise is a bound
    is_smooth = by_limit | (abs(p.numerator) <= allowed + faint + 64 * gap * (slope + drift))
    return Choice(by_limit, is_smooth, slope, jnp.where(gap == 0, jnp.inf, over(noise, gap)))


def norm(tables: Tables) -> Array:
    """For each matrix, the largest entry times the root of how many are as large."""
    peak = jnp.stack([abs(x).max((-2, -1), keepdims=True) for x in tables]).max(0)
    squares = (over(abs(x), peak) ** 2 for x in tables)
    return peak * jnp.sqrt(sum(x.sum((-2, -1), keepdims=True) for x in squares))  # type: ignore[arg-type]
