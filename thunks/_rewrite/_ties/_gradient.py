"""First derivatives, with the terms within ties."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thunks._base.flat import Mask, PyTree
from thunks._jaxprs import Equation, Program
from thunks._rewrite._ties import _limits
from thunks._rewrite._ties._kinds import Arrays, Tables, sizes
from thunks._rewrite._ties._limits import Pairs, eps_of, over
from thunks._rewrite._ties._sites import VECTORS, matrices_of
from thunks._rewrite._ties._sweep import Point, Site
from thunks.linalg import _ties

WIDTH = 8  # in units of √eps. At a wider gap, the quotient is the better

Weights = tuple[Tables, Tables]  # of the numerators, and of their changes


class Known(NamedTuple):
    speeds: Array
    leaves: Tables  # the pairs whose turn changes the results
    feeds: Tables  # those whose turn changes a later matrix that is held still
    shake: Array | None  # in a chain, how much of each doubtful term to add


def _speeds(eqn: Equation, site: Site) -> Array:
    moves = _limits.members(site.near) & (eqn.params["ties"] == VECTORS)
    return _limits.speeds(site.factors, moves)


def _turning(site: Site, cotangents: Arrays | None) -> Tables:
    """The near pairs whose turn changes what has these generic cotangents."""
    if cotangents is None:
        return [*map(jnp.zeros_like, site.near)]
    f, (dvalues, *dvectors) = site.factors, cotangents
    eps, coordinates = eps_of(dvalues), f.coordinates(dvectors)
    slope = jnp.where(_limits.members(site.near), abs(dvalues), 0).max(-1, keepdims=True)
    size = sizes(coordinates)
    faint = eps * (size.max(-1, keepdims=True) + slope * _ties.largest(f.values))
    noise = 4 * eps**0.5 * (size + abs(dvalues * f.values)) + _ties.TIE * faint
    tables = zip(site.near, f.numerators(coordinates), f.sums(noise), f.gaps(f.values))
    return [
        near & ~(abs(n) <= level + _ties.TIE * slope[..., None] * abs(gap))
        for near, n, level, gap in tables
    ]


def _pull(
    eqn: Equation, site: Site, known: Known, cotangents: Arrays, rates: Arrays
) -> tuple[Arrays, tuple[Weights, Array]]:
    """Also how it weighed each pair, and how many terms are in doubt."""
    f, dvalues, w = site.factors, cotangents[0], site.factors.values
    coordinates = f.coordinates(cotangents[1:])
    numerators, changes = f.numerators(coordinates), f.numerators(f.coordinates(rates[1:]))
    gaps = f.gaps(w)
    wobbles = [abs(gap) * bend for gap, bend in zip(gaps, f.sums(abs(rates[0])))]
    columns = (
        *(gaps, f.gaps(known.speeds), site.near, site.tied, numerators, changes),
        *(f.sums(sizes(coordinates)), f.sums(abs(dvalues)), wobbles, f.sums(abs(w))),
    )
    plain, limits, doubts = [], [], []
    for p, leaves, feeds in zip(map(Pairs, *columns), known.leaves, known.feeds):
        choice = _limits.choose(p, w)
        by_limit = choice.by_limit & ~leaves & ~feeds
        scale = choice.slope + over(p.size, _ties.largest(w)[..., None, :])
        has_digits = jnp.where(choice.is_smooth, choice.error <= scale, ~p.is_tied)
        by_quotient = ~by_limit & (has_digits | ~p.is_near)
        is_sure = by_limit | ~p.is_near | (~p.is_tied & ~(choice.is_smooth & (leaves | feeds)))
        doubt = jnp.where(by_quotient, choice.error, jnp.where(leaves, jnp.inf, scale))
        if known.shake is None:
            doubt = jnp.where(by_quotient | choice.is_smooth, doubt, jnp.inf)
        plain += [jnp.where(by_quotient | is_sure & ~by_limit, over(1, p.gap), 0)]
        limits += [jnp.where(by_limit, over(1, p.speed), 0)]
        doubts += [jnp.where(is_sure | (eqn.params["ties"] != VECTORS), 0, doubt)]

    found = terms((plain, limits), numerators, changes)
    if known.shake is None:
        size = _limits.norm([*found, dvalues[..., None]])
        spoiled = jnp.where(_limits.norm(doubts) <= _tolerance(w) * size, 0, jnp.nan).astype(
            w.dtype
        )
        plain[0], found[0] = plain[0] + spoiled, found[0] + spoiled.astype(found[0].dtype)
    else:
        shaken = [(known.shake[..., None] * doubt) for doubt in doubts]
        found = [
            t + d.astype(t.dtype) * _limits.generic(jax.typeof(t)) for t, d in zip(found, shaken)
        ]
    count = sum((doubt != 0).sum((-2, -1)) for doubt in doubts) + jnp.zeros_like(w[..., 0], int)
    weights = (
        [jnp.broadcast_to(x, n.shape) for x, n in zip(plain, numerators)],
        [jnp.broadcast_to(x, n.shape) for x, n in zip(limits, numerators)],
    )
    return gradients(eqn, site, found, dvalues, coordinates), (weights, count.astype(w.dtype))


def _tolerance(x: Array) -> float:
    return _ties.TIE * float(eps_of(x) ** 0.5)


def terms(weights: Weights, numerators: Tables, changes: Tables) -> Tables:
    return [
        n * a.astype(n.dtype) + jnp.where(b == 0, 0, dn * b.astype(n.dtype))
        for a, b, n, dn in zip(*weights, numerators, changes)
    ]


def gradients(
    eqn: Equation, site: Site, terms: Tables, dvalues: Array, coordinates: Arrays
) -> Arrays:
    count = len(matrices_of(eqn, eqn.invars))
    return site.factors.gradients(terms, dvalues, coordinates, count)


def pull_by_weights(
    eqn: Equation, site: Site, weights: Weights, cotangents: Arrays, rates: Arrays
) -> tuple[Arrays, None]:
    """Linear in the cotangents."""
    f = site.factors
    coordinates = f.coordinates(cotangents[1:])
    found = terms(weights, f.numerators(coordinates), f.numerators(f.coordinates(rates[1:])))
    return gradients(eqn, site, found, cotangents[0], coordinates), None


def blank(site: Site) -> Tables:
    """Real zeros, in the shapes of the numerators."""
    f = site.factors
    likes = jax.eval_shape(lambda: f.numerators(f.coordinates(f[1:])))
    return [jnp.zeros_like(f.values, shape=x.shape) for x in likes]


def _solve(point: Point, dys: Arrays) -> tuple[list[Array], list[Weights]]:
    """The inputs' cotangents, and how each site weighed its pairs."""
    speeds = [*map(_speeds, point.eqns, point.sites)]
    probes = point.escapes() if point.is_chain or not point.is_scalar else ([], [])
    leaves, feeds = ([*map(_turning, point.sites, x or [None] * len(speeds))] for x in probes)
    slots = [((blank(s), blank(s)), jnp.zeros_like(s.errors[..., 0])) for s in point.sites]

    def sweep(shake: Array | None) -> tuple[list[Array], list[PyTree]]:
        shakes = [None if shake is None else jnp.full_like(x, shake) for x in speeds]
        return point.sweep(_pull, speeds, [*map(Known, speeds, leaves, feeds, shakes)], slots)(dys)

    dxs, records = _unless_shaken(sweep) if point.is_chain else sweep(None)
    return dxs, [weights for weights, _ in records]


def _unless_shaken(sweep: Callable[[Array], PyTree]) -> PyTree:
    """A second pass adds something to each doubtful term. If a symmetry keeps their ties closed, as
    in a tensor network, the inputs' cotangents stay as they were. Otherwise they are NaN."""

    def again(state: PyTree) -> PyTree:
        shake, _, last = state
        return shake + 1, last[0], sweep(shake)

    def goes_on(state: PyTree) -> Array:
        shake, _, (_, records) = state
        has_doubts = jnp.stack([count.any() for _, count in records]).any()
        return (shake == 0) | ((shake == 1) & has_doubts)

    # One trace serves for the types and for both passes.
    sweep = jax.jit(sweep)
    start = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(sweep, jnp.int32(0)))
    passes, first, (last, records) = jax.lax.while_loop(
        goes_on, again, (jnp.int32(0), start[0], start)
    )
    first = [jnp.where(passes == 1, y, x) for x, y in zip(first, last)]
    dxs = [
        jnp.where(abs(x - y) <= _tolerance(x) * abs(x).max(initial=0), x, jnp.nan)
        for x, y in zip(first, last)
    ]
    return dxs, records


def pull(program: Program, moving: Mask, used: Mask, xs: Arrays, dys: Arrays) -> list[Array]:
    return _solve(Point(program, xs, moving, used, WIDTH), dys)[0]


def push(program: Program, moving: Mask, used: Mask, xs: Arrays, dxs: Arrays) -> list[Array]:
    """The pairs are weighed for generic cotangents. Then the pullback is linear, to transpose."""
    point = Point(program, xs, moving, used, WIDTH)
    dys = [*map(jnp.ones_like, point.results)] if point.is_scalar else point.generic_cotangents()
    slopes, weights = _solve(point, dys)
    if point.is_scalar:
        products = (jnp.where(dx == 0, 0, g * dx).real.sum() for g, dx in zip(slopes, dxs))
        return [sum((x.astype(dys[0].dtype) for x in products), jnp.zeros_like(dys[0]))]
    speeds = [*map(_speeds, point.eqns, point.sites)]
    linear = point.sweep(pull_by_weights, speeds, weights, [None] * len(speeds))
    (changes,) = jax.vjp(lambda dys: linear(dys)[0], dys)[1]([*dxs])
    if not point.is_chain:
        return changes  # type: ignore[no-any-return]
    is_lost = functools.reduce(jnp.logical_or, (jnp.isnan(g).any() for g in slopes))
    return [jnp.where(is_lost, jnp.nan, dy) for dy in changes]
