"""Divided differences of a function at ascending points, accurate at every gap.

The quotient (f(x) - f(y)) / (x - y) loses its digits as the gap closes, and a series in the
derivatives loses them as it opens. Where they cross depends on f, so no threshold on the gap can
be right. Instead the series is used wherever it agrees with the quotient to within the quotient's
own rounding error.
"""

import functools
import itertools
import math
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
Estimate = tuple[Array, Array]  # a value and its error


def through(fn: Callable[[X], Y], x: X, dy: Y) -> X:
    """The cotangent of `x`, by JAX's own derivative of `fn`."""
    return jax.vjp(fn, x)[1](dy)[0]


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
    series: Array, last: Array, rise: Array, gap: Array, noise: Estimate, vote: Elementwise
) -> Estimate:
    """The better of `series`, which ends in `last`, and `rise / gap`.

    `noise` holds the rounding error that `rise` shows, and the one that it may hide.
    """
    use_series = vote((gap == 0) | (abs(series * gap - rise) <= noise[0] + noise[1]))
    value = jnp.where(use_series, series, rise / jnp.where(use_series, 1, gap))
    rounding = noise[0] / jnp.where(gap == 0, 1, abs(gap))
    error = jnp.where(use_series, jnp.minimum(abs(last), rounding), rounding)
    return value, lax.stop_gradient(4 * jnp.finfo(gap.dtype).eps * abs(value) + error)


def _first(f: Elementwise, w: Array, vote: Elementwise) -> Estimate:
    """f[wᵢ, wⱼ]."""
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
    return _choose(series, last, minus(f0), gap, (noise, hidden), vote)


def _next(
    derivatives: Sequence[Array],
    w: Array,
    points: Sequence[Array],
    low: Estimate,
    high: Estimate,
    vote: Elementwise,
) -> Estimate:
    """f[w₀, ..., wₖ] at these ascending indices, from the differences without wₖ and without w₀.

    Taylor's series about a middle point c is Σ f⁽ᵏ⁺ᵈ⁾(c) h_d(w₀ - c, ..., wₖ - c) / (k + d)!, where
    h_d is the sum of all monomials of degree d (de Boor, "Divided differences", 2005).
    """
    k, first, last = len(points) - 1, points[0], points[-1]
    g, middle = derivatives[k : k + 4], points[k // 2]
    gap = w[..., last] - w[..., first]
    h: list[Array | int] = [1, 0, 0, 0]  # in units of the gap, whose powers could overflow
    for point in *points[: k // 2], *points[k // 2 + 1 :]:
        u = (w[..., point] - w[..., middle]) / jnp.where(gap == 0, 1, gap)
        for d in 1, 2, 3:
            h[d] += u * h[d - 1]
    lead, reach = g[0][..., middle], _reach(*g)
    c1, c2, c3 = (_finite(g[d])[..., middle] / math.factorial(k + d) for d in (1, 2, 3))
    series = lead / math.factorial(k) + gap * (c1 * h[1] + gap * (c2 * h[2] + gap * c3 * h[3]))
    change = abs(g[0][..., last] - lead) + abs(lead - g[0][..., first])
    hidden = _hidden_noise(gap, lead, change, jnp.minimum(reach[..., first], reach[..., last]))
    noise = low[1] + high[1], hidden
    return _choose(series, gap * (gap * (gap * c3)), high[0] - low[0], gap, noise, vote)


def _path(n: int, offsets: Sequence[Array]) -> list[Array]:
    """The indices i and j of a matrix, and then those `offsets` after i, counting around."""
    i, j = jnp.indices((n, n), offsets[0].dtype, sparse=True)
    return [i, j, *((i + offset) % n for offset in offsets)]


def _table(f: Elementwise, w: Array, vote: Elementwise, offsets: Sequence[Array]) -> Array:
    first, error = _first(f, w, vote)
    if not offsets:
        return first
    points = _path(w.shape[-1], offsets)
    for p, q in itertools.combinations(range(len(points)), 2):
        points[p], points[q] = jnp.minimum(points[p], points[q]), jnp.maximum(points[p], points[q])
    derivatives, w = _derivatives(f, w, len(points) + 2), w.astype(first.dtype)
    row = [(first[..., p, q], error[..., p, q]) for p, q in itertools.pairwise(points)]
    for count in range(3, len(points) + 1):
        row = [
            _next(derivatives, w, points[i : i + count], *pair, vote)
            for i, pair in enumerate(itertools.pairwise(row))
        ]
    return row[0][0]


@custom_vjp(name="divided_differences")
def differences(params: Params, *, f: Partial, w: Array, offsets: Sequence[Array] = ()) -> Array:
    """The matrix f[wᵢ, wⱼ] of `f(params, w)`, or with `offsets`, f[wᵢ, wⱼ, ...] along `_path`."""
    return _table(Partial(f, params), w, lambda votes: votes, offsets)


# A series may be exact for f and not for its derivative: wᵖ is a polynomial at p = 2, but wᵖ log w
# is not. So the derivative rides along as a guide, and chooses the form that is differentiated.
@differences.defrule
def _differences_rule(
    params: Params, *, f: Partial, w: Array, offsets: Sequence[Array] = ()
) -> tuple[Array, Pullback]:
    def guide(x: Array) -> Array:
        leaves, tree = flatten(params)
        keys = jax.random.split(jax.random.key(0), len(leaves))
        direction = tree.unflatten(
            jnp.zeros_like(p) + jax.random.normal(key, p.shape, p.dtype)
            for key, p in zip(keys, leaves)
        )
        value, slope = jax.jvp(lambda p: f(p, x), (params,), (direction,))
        return jnp.where(jnp.isfinite(slope), slope, value)  # an unwanted one may have none

    def guided(p: Params) -> Array:
        def both(points: Array) -> Array:
            return jnp.stack([f(p, points[0]), guide(points[1])])

        return _table(both, jnp.stack([w, w]), lambda votes: votes[1:], offsets)[0]

    value = differences(params, f=f, w=w, offsets=offsets)
    return value, lambda dy: (Thunk(lambda: through(guided, params, dy)),)


def derivative(params: Params, w: Array, f: Partial, xs: Sequence[Array]) -> Array:
    """That of f at diag(w) along the matrices `xs`, in n² memory.

    It is Σ f[wᵢ, wⱼ, ..., wₗ] xᵢⱼ yⱼₖ ... over the inner indices and over all orders of the `xs`.
    Since f(A) commutes with A, it solves diag(w) D - D diag(w) = Σ (E x - x E), where E is the
    derivative along all the others than x. That gives Dᵢₗ by matrix products where wᵢ and wₗ are
    apart. The diagonals on which it would lose digits are summed term by term.
    """
    n, dtype = w.shape[-1], xs[0].dtype
    first = differences(params, f=f, w=w).astype(dtype)
    if n == 0 or len(xs) == 1:
        return first * xs[0]
    is_near = _would_cancel(lax.stop_gradient(Partial(f, params)), w, len(xs) - 1)
    gaps = jnp.where(is_near, 1, w[..., None] - w[..., None, :]).astype(dtype)
    i, k = jnp.indices((n, n))
    needed = jnp.moveaxis(is_near[..., k, (i + k) % n], -2, 0)

    @functools.cache
    def along(*chosen: int) -> Array:
        if len(chosen) == 1:
            return first * xs[chosen[0]]
        pairs = [(along(*(c for c in chosen if c != m)), xs[m]) for m in chosen]
        rise = sum(matmul(e, x) - matmul(x, e) for e, x in pairs)
        diagonals = _term_by_term(params, w, [xs[m] for m in chosen], needed, f)
        return jnp.where(is_near, diagonals[..., (k - i) % n, i], rise / gaps)

    return along(*range(len(xs)))


@jax.jit  # so that equally many directions share one trace
def _term_by_term(
    params: Params, w: Array, xs: Sequence[Array], needed: Array, f: Partial
) -> Array:
    """The diagonals of `derivative` that are `needed`, as rows."""
    n, zero = w.shape[-1], jnp.zeros_like(sum(xs, w[..., None].astype(xs[0].dtype))[..., 0])

    def total(*offsets: Array) -> Array:
        """Over j, and over the indices between it and those that `offsets` give."""
        if len(offsets) < len(xs) - 1:
            inner = jax.checkpoint(lambda offset: total(offset, *offsets))
            return lax.map(inner, jnp.arange(n)).sum(0)
        rest = [*itertools.pairwise(x[:, 0] for x in _path(n, offsets)[2:])]
        terms = sum(
            math.prod((z[..., p, q, None] for z, (p, q) in zip(zs, rest)), start=x)
            * jnp.roll(y.mT, -offsets[0], -2)
            for x, y, *zs in itertools.permutations(xs)
        )
        return (differences(params, f=f, w=w, offsets=offsets).astype(zero.dtype) * terms).sum(-1)

    @jax.checkpoint  # or a derivative would keep every slice
    def diagonal(item: tuple[Array, Array]) -> Array:
        offset, is_needed = item
        return repair(zero, is_needed, lambda: total(offset))

    return jnp.moveaxis(lax.map(diagonal, (jnp.arange(n), needed)), 0, -2)


def _would_cancel(f: Elementwise, w: Array, times: int) -> Array:
    """Whether the difference of rows i and k of f[wᵢ, wⱼ] has over 1000 times a rounding error, or
    would lose half of the digits if it were taken so many `times`."""
    (first, error), eps = _first(f, w, lambda votes: votes), jnp.finfo(w.dtype).eps
    change = abs(first - jnp.diagonal(first, axis1=-2, axis2=-1)[..., None])
    noise, most = error.mean(-1, keepdims=True), min(1000, 8 * float(eps) ** (-0.5 / times))
    return ~(noise + noise.mT < most * eps * (change + change.mT))
