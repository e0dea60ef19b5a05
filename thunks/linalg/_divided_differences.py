"""Divided differences of a function at ascending points, accurate at every gap.

The quotient (f(x) - f(y)) / (x - y) loses its digits as the gap closes, and a series in the
derivatives loses them as it opens. Where they cross depends on f, so no threshold on the gap can
be right. Instead the series is used wherever it agrees with the quotient to within the quotient's
own rounding error, or has plainly converged.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

Elementwise = Callable[[Array], Array]


def _derivatives(f: Elementwise, w: Array, order: int) -> list[Array]:
    """f, f', f'' and so on at w."""
    if order == 0:
        return [f(w)]
    values, slopes = jax.jvp(lambda w: _derivatives(f, w, order - 1), (w,), (jnp.ones_like(w),))
    return [*values, slopes[-1]]


def _finite(x: Array) -> Array:
    """A high derivative may overflow where the result does not. The series then ends earlier."""
    return jnp.where(jnp.isfinite(x), x, 0)


def _choose(
    series: Array, rise: Array, gap: Array, noise: Array, lead: Array, tail: Array
) -> tuple[Array, Array]:
    """The better of `series` and `rise / gap`, and which. `tail` is the series less its `lead`."""
    small = jnp.finfo(gap.dtype).eps ** 0.25
    converged = (tail > 0) & (tail < small * abs(lead))
    use_series = (gap == 0) | (abs(series * gap - rise) <= noise) | converged
    return jnp.where(use_series, series, rise / jnp.where(use_series, 1, gap)), use_series


def _first(f: Elementwise, w: Array) -> tuple[Array, Array]:
    """f[wᵢ, wⱼ], and an estimate of its error."""
    eps = jnp.finfo(w.dtype).eps
    f0, f1, f2, f3 = _derivatives(f, w, 3)
    f2, f3 = _finite(f2), _finite(f3)

    def plus(x: Array) -> Array:
        return x[..., :, None] + x[..., None, :]

    def minus(x: Array) -> Array:
        return x[..., :, None] - x[..., None, :]

    # The mean of f' over the gap, by two-point Hermite quadrature: its error is O(gap⁶).
    gap = minus(w)
    lead, last = plus(f1) / 2, gap * (gap * plus(f3)) / 120
    series = lead - gap * minus(f2) / 10 + last
    noise = 2 * eps * plus(abs(f0) + _finite(abs(w * f1)))
    tail = abs(gap) * (plus(abs(f2)) + abs(gap) * plus(abs(f3)))
    value, use_series = _choose(series, minus(f0), gap, noise, lead, tail)
    rounding = noise / jnp.where(gap == 0, 1, abs(gap))
    return value, lax.stop_gradient(
        4 * eps * abs(value) + jnp.where(use_series, jnp.minimum(abs(last), rounding), rounding)
    )


def first_differences(f: Elementwise, w: Array) -> Array:
    """The matrix f[wᵢ, wⱼ]."""
    return _first(f, w)[0]


def second_differences(f: Elementwise, w: Array) -> Array:
    """The symmetric tensor f[wᵢ, wⱼ, wₖ]."""
    first, error = _first(f, w)
    n = w.shape[-1]
    i, j, k = jnp.indices((n, n, n))
    low, high = jnp.minimum(jnp.minimum(i, j), k), jnp.maximum(jnp.maximum(i, j), k)
    middle = i + j + k - low - high

    # Taylor's series about the middle point.
    f2, *higher = (d[..., middle] for d in _derivatives(f, w, 4)[2:])
    f3, f4 = map(_finite, higher)
    u, v = w[..., low] - w[..., middle], w[..., high] - w[..., middle]
    series = f2 / 2 + f3 * (u + v) / 6 + (f4 * u * (u + v) + f4 * v * v) / 24
    gap = v - u
    rise = first[..., middle, high] - first[..., low, middle]
    noise = error[..., middle, high] + error[..., low, middle]
    return _choose(series, rise, gap, noise, f2, gap * (abs(f3) + gap * abs(f4)))[0]
