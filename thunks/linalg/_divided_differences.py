"""Divided differences of a function at ascending points, accurate at every gap.

The quotient (f(x) - f(y)) / (x - y) loses its digits as the gap closes, and a series in the
derivatives loses them as it opens. Where they cross depends on f, so no threshold on the gap can
be right. Instead the series is used wherever it agrees with the quotient to within the quotient's
own rounding error.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from thunks._compat import flatten
from thunks._kernels.branches import repair
from thunks._kernels.products import matmul
from thunks._ops.op import Pullback
from thunks._rules import custom_vjp
from thunks._thunk import Thunk

Params = Array | Sequence[Array]
X = TypeVar("X")
Y = TypeVar("Y")
Elementwise = Callable[[Array], Array]


def through(fn: Callable[[X], Y], x: X, dy: Y) -> Thunk[X]:
    """The cotangent of `x`, by JAX's own derivative of `fn`."""
    return Thunk(lambda: jax.vjp(fn, x)[1](dy)[0])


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
    w = w.astype(f0.dtype)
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


def _second(f: Elementwise, w: Array, vote: Elementwise, offset: Array) -> Array:
    """f[wᵢ, wⱼ, wₖ] for all i and j, where k is `offset` after i, counting around."""
    first, error = _first(f, w, vote)
    n = w.shape[-1]
    i, j = jnp.indices((n, n), offset.dtype)
    k = (i + offset) % n
    low, high = jnp.minimum(jnp.minimum(i, j), k), jnp.maximum(jnp.maximum(i, j), k)
    middle = i + j + k - low - high

    # Taylor's series about the middle point.
    f2, f3, f4, f5 = _derivatives(f, w, 5)[2:]
    reach = _reach(f2, f3, f4, f5)
    lead, (f3, f4, f5) = f2[..., middle], (_finite(x)[..., middle] for x in (f3, f4, f5))
    w = w.astype(lead.dtype)
    u, v = w[..., low] - w[..., middle], w[..., high] - w[..., middle]
    series = lead / 2 + f3 * (u + v) / 6 + (f4 * u * (u + v) + f4 * v * v) / 24
    series += (f5 * u * u + f5 * v * v) * (u + v) / 120
    gap = v - u
    rise = first[..., middle, high] - first[..., low, middle]
    noise = error[..., middle, high] + error[..., low, middle]
    change = abs(f2[..., high] - lead) + abs(lead - f2[..., low])
    hidden = _hidden_noise(gap, lead, change, jnp.minimum(reach[..., low], reach[..., high]))
    return _choose(series, rise, gap, noise + hidden, vote)[0]


def _table(f: Elementwise, w: Array, vote: Elementwise, offset: Array | None) -> Array:
    return _first(f, w, vote)[0] if offset is None else _second(f, w, vote, offset)


@custom_vjp(name="divided_differences")
def differences(params: Params, w: Array, *, f: Partial, offset: Array | None = None) -> Array:
    """The matrix f[wᵢ, wⱼ] of `f(params, w)`, or with an `offset`, a slice of f[wᵢ, wⱼ, wₖ]."""
    return _table(Partial(f, params), w, lambda votes: votes, offset)


# A series may be exact for f and not for its derivative: wᵖ is a polynomial at p = 2, but wᵖ log w
# is not. So the derivative rides along as a guide, and has a vote on which form is differentiated.
@differences.defrule
def _differences_rule(
    params: Params, w: Array, *, f: Partial, offset: Array | None = None
) -> tuple[Array, Pullback]:
    def guided(p: Params, x: Array, guide: Elementwise, vote: Elementwise) -> Array:
        def both(points: Array) -> Array:
            return jnp.stack([f(p, points[0]), guide(points[1])])

        return _table(both, jnp.stack([x, w]), vote, offset)[0]

    def along_params(x: Array) -> Array:
        leaves, tree = flatten(params)
        keys = jax.random.split(jax.random.key(0), len(leaves))
        direction = tree.unflatten(
            jnp.zeros_like(p) + jax.random.normal(key, p.shape, p.dtype)
            for key, p in zip(keys, leaves)
        )
        value, slope = jax.jvp(lambda p: f(p, x), (params,), (direction,))
        return jnp.where(jnp.isfinite(slope), slope, value)  # an unwanted one may have none

    def along_w(x: Array) -> Array:
        return _derivatives(Partial(f, params), x, 1)[1]

    def pullback(dy: Array) -> tuple[Thunk[Params], Thunk[Array]]:
        return (
            through(lambda p: guided(p, w, along_params, lambda votes: votes[1:]), params, dy),
            through(
                lambda x: guided(params, x, along_w, lambda votes: votes[:1] & votes[1:]), w, dy
            ),
        )

    return differences(params, w, f=f, offset=offset), pullback


def second_order(params: Params, w: Array, f: Partial, x: Array, y: Array) -> Array:
    """The matrix Σⱼ f[wᵢ, wⱼ, wₖ] (xᵢⱼ yⱼₖ + yᵢⱼ xⱼₖ), in n² memory.

    Where wᵢ and wₖ are apart, f[wᵢ, wⱼ, wₖ] = (f[wᵢ, wⱼ] - f[wⱼ, wₖ]) / (wᵢ - wₖ) makes it a sum
    of matrix products. The diagonals on which that would lose digits are summed term by term.
    """
    n = w.shape[-1]
    if n == 0:
        return x
    first = differences(params, w, f=f).astype(x.dtype)
    rise = sum(matmul(first * p, q) - matmul(p, first * q) for p, q in [(x, y), (y, x)])
    is_near = _would_cancel(lax.stop_gradient(Partial(f, params)), lax.stop_gradient(w))
    quotient = rise / jnp.where(is_near, 1, w[..., None] - w[..., None, :]).astype(x.dtype)

    def term_by_term(offset: Array) -> Array:
        second = differences(params, w, f=f, offset=offset).astype(x.dtype)
        x_at_k, y_at_k = (jnp.roll(z.mT, -offset, -2) for z in (x, y))
        return (second * (x * y_at_k + y * x_at_k)).sum(-1)

    @jax.checkpoint  # or a derivative would keep every slice
    def diagonal(item: tuple[Array, Array]) -> Array:
        offset, is_needed = item
        return repair(jnp.zeros_like(x[..., 0]), is_needed, lambda: term_by_term(offset))

    i, k = jnp.indices((n, n))
    needed = jnp.moveaxis(is_near[..., k, (i + k) % n], -2, 0)
    diagonals = jnp.moveaxis(lax.map(diagonal, (jnp.arange(n), needed)), 0, -2)
    return jnp.where(is_near, diagonals[..., (k - i) % n, i], quotient)


def _would_cancel(f: Elementwise, w: Array) -> Array:
    """Whether the difference of rows i and k of f[wᵢ, wⱼ] has over 1000 times a rounding error."""
    first, error = _first(f, w, lambda votes: votes)
    change = abs(first - jnp.diagonal(first, axis1=-2, axis2=-1)[..., None])
    noise = error.mean(-1, keepdims=True)
    return ~(noise + noise.mT < 1000 * jnp.finfo(w.dtype).eps * (change + change.mT))
