"""Divided differences of a function at ascending points, accurate at every gap.

The quotient (f(x) - f(y)) / (x - y) loses its digits as the gap closes, and a series in the
derivatives loses them as it opens. Where they cross depends on f, so no threshold on the gap can
be right. Instead the series is used wherever it agrees with the quotient to within the quotient's
own rounding error.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from thunks._op import Pullback
from thunks._rules import custom_vjp
from thunks._thunk import Thunk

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


def _reach(*derivatives: Array) -> Array:
    """The distance over which g keeps its shape, from g and three derivatives; 0 if g is flat.

    The last term sees the tail of a distant step, however faint. Each intermediate is used once, so
    that XLA makes one kernel of it all.
    """

    def ratio(x: Array, y: Array) -> Array:
        return x / jnp.where(x == 0, 1, y)

    g0, g1, g2, g3 = map(abs, derivatives)
    near = jnp.maximum(ratio(g1, g0), jnp.sqrt(ratio(g2, g0)))
    rate = jnp.maximum(near, jnp.minimum(ratio(g3, g2), jnp.sqrt(ratio(g3, g1))))
    return _finite(1 / rate)


def _hidden_noise(gap: Array, lead: Array, change: Array, reach: Array) -> Array:
    """An f such as exp(w) - 1 has more rounding error than its size shows. So allow for much more,
    where the gap is narrow and the series' `lead` has no `change` across it to suggest a kink."""
    small = jnp.finfo(gap.dtype).eps ** 0.25
    is_narrow = (abs(gap) < small * reach) & (abs(change) <= small * abs(lead))
    return jnp.where(is_narrow, small * abs(lead) * reach, 0)


def _choose(
    series: Array, rise: Array, gap: Array, noise: Array, vote: Elementwise
) -> tuple[Array, Array]:
    """The better of `series` and `rise / gap`, and which."""
    use_series = vote((gap == 0) | (abs(series * gap - rise) <= noise))
    return jnp.where(use_series, series, rise / jnp.where(use_series, 1, gap)), use_series


def _first(f: Elementwise, w: Array, vote: Elementwise) -> tuple[Array, Array]:
    """f[wᵢ, wⱼ], and an estimate of its error."""
    eps = jnp.finfo(w.dtype).eps
    f0, f1, f2, f3, f4 = _derivatives(f, w, 4)
    reach = _reach(f1, f2, f3, f4)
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
    hidden = _hidden_noise(gap, lead, minus(f1), jnp.minimum(reach[..., None], reach[..., None, :]))
    value, use_series = _choose(series, minus(f0), gap, noise + hidden, vote)
    rounding = noise / jnp.where(gap == 0, 1, abs(gap))
    return value, lax.stop_gradient(
        4 * eps * abs(value) + jnp.where(use_series, jnp.minimum(abs(last), rounding), rounding)
    )


def _second(f: Elementwise, w: Array, vote: Elementwise) -> Array:
    """f[wᵢ, wⱼ, wₖ]."""
    first, error = _first(f, w, vote)
    n = w.shape[-1]
    i, j, k = jnp.indices((n, n, n))
    low, high = jnp.minimum(jnp.minimum(i, j), k), jnp.maximum(jnp.maximum(i, j), k)
    middle = i + j + k - low - high

    # Taylor's series about the middle point.
    f2, f3, f4, f5 = _derivatives(f, w, 5)[2:]
    reach = _reach(f2, f3, f4, f5)
    lead, f3, f4 = f2[..., middle], _finite(f3)[..., middle], _finite(f4)[..., middle]
    u, v = w[..., low] - w[..., middle], w[..., high] - w[..., middle]
    series = lead / 2 + f3 * (u + v) / 6 + (f4 * u * (u + v) + f4 * v * v) / 24
    gap = v - u
    rise = first[..., middle, high] - first[..., low, middle]
    noise = error[..., middle, high] + error[..., low, middle]
    change = abs(f2[..., high] - lead) + abs(lead - f2[..., low])
    hidden = _hidden_noise(gap, lead, change, jnp.minimum(reach[..., low], reach[..., high]))
    return _choose(series, rise, gap, noise + hidden, vote)[0]


def _of_order(order: int, f: Elementwise, w: Array, vote: Elementwise) -> Array:
    return _first(f, w, vote)[0] if order == 1 else _second(f, w, vote)


@custom_vjp(name="divided_differences")
def differences(params: list[Array], w: Array, *, f: Partial, order: int) -> Array:
    """The matrix f[wᵢ, wⱼ] or the symmetric tensor f[wᵢ, wⱼ, wₖ], of `f(params, w)`."""
    return _of_order(order, Partial(f, params), w, lambda votes: votes)


# A series may be exact for f and not for its derivative: wᵖ is a polynomial at p = 2, but wᵖ log w
# is not. So the derivative rides along as a guide, and has a vote on which form is differentiated.
@differences.defrule
def _differences_rule(
    params: list[Array], w: Array, *, f: Partial, order: int
) -> tuple[Array, Pullback]:
    def guided(p: list[Array], x: Array, guide: Elementwise, vote: Elementwise) -> Array:
        def both(points: Array) -> Array:
            return jnp.stack([f(p, points[0]), guide(points[1])])

        return _of_order(order, both, jnp.stack([x, w]), vote)[0]

    def along_params(x: Array) -> Array:
        keys = jax.random.split(jax.random.key(0), len(params))
        direction = [
            jnp.zeros_like(p) + jax.random.normal(key, p.shape, p.dtype)
            for key, p in zip(keys, params)
        ]
        value, slope = jax.jvp(lambda p: f(p, x), (params,), (direction,))
        return jnp.where(jnp.isfinite(slope), slope, value)  # an unwanted one may have none

    def along_w(x: Array) -> Array:
        return _derivatives(Partial(f, params), x, 1)[1]

    def pullback(dy: Array) -> tuple[Thunk[Any], ...]:
        def through(fn: Callable[[Any], Array], x: Any) -> Thunk[Any]:
            return Thunk(lambda: jax.vjp(fn, x)[1](dy)[0])

        return (
            through(lambda p: guided(p, w, along_params, lambda votes: votes[1:]), params),
            through(lambda x: guided(params, x, along_w, lambda votes: votes[:1] & votes[1:]), w),
        )

    return differences(params, w, f=f, order=order), pullback
