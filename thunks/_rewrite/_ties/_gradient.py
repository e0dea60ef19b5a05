"""First derivatives, with the terms within ties."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from thunks._base.flat import Mask, PyTree
from thunks._jaxprs import Equation, Program
from thunks._kernels import native
from thunks._kernels.primitive import kernel
from thunks._rewrite._ties import _limits
from thunks._rewrite._ties._kinds import Arrays, Tables, padded, sizes, stand_in
from thunks._rewrite._ties._limits import Pairs, eps_of, generic, over
from thunks._rewrite._ties._sites import VECTORS, matrices_of
from thunks._rewrite._ties._sweep import Point, Site
from thunks.linalg import _ties

WIDTH = 8  # in units of √eps. At a wider gap, the quotient is the better

Weights = tuple[Tables, Tables]  # of the numerators, and of their changes


class Known(NamedTuple):
    speeds: Array
    leaves: Tables  # the pairs whose turn changes the results
    feeds: Tables  # those whose turn changes something that is held still
    shake: Array | None  # how much of each doubtful term to add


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


def _weigh(
    site: Site, known: Known, coordinates: Arrays, changes: Arrays, dvalues: Array, rates: Array
) -> tuple[Tables, Weights, Tables]:
    """The terms, how each was found, and how far off it may be. `changes` are the coordinates'."""
    f, w = site.factors, site.factors.values
    numerators, changes, gaps = f.numerators(coordinates), f.numerators(changes), f.gaps(w)
    wobbles = [abs(gap) * bend for gap, bend in zip(gaps, f.sums(abs(rates)))]
    columns = (
        *(gaps, f.gaps(known.speeds), site.near, site.tied, numerators, changes),
        *(f.sums(sizes(coordinates)), f.sums(abs(dvalues)), wobbles, f.sums(abs(w))),
    )
    plain, limits, doubts = [], [], []
    for p, leaves, feeds in zip(map(Pairs, *columns), known.leaves, known.feeds):
        choice = _limits.choose(p, w)
        by_limit = choice.by_limit & ~leaves & ~feeds
        # A quotient by a gap that rounding has not blurred is the derivative, smooth or not.
        is_sure = by_limit | ~p.is_near | ~(p.is_tied | (choice.is_smooth & (leaves | feeds)))
        scale = choice.slope + over(p.size, _ties.largest(w)[..., None, :])
        by_quotient = ~by_limit & (is_sure | (choice.is_smooth & (choice.error <= scale)))
        is_lost = leaves | (~choice.is_smooth & (known.shake is None))
        doubt = jnp.where(by_quotient, choice.error, jnp.where(is_lost, jnp.inf, scale))
        plain += [jnp.where(by_quotient, over(1, p.gap), 0)]
        limits += [jnp.where(by_limit, over(1, p.speed), 0)]
        doubts += [jnp.where(is_sure, 0, doubt)]

    found = terms((plain, limits), numerators, changes)
    if known.shake is None:
        is_known = _limits.norm(doubts) <= _tolerance(w) * _limits.norm(
            [*found, dvalues[..., None]]
        )
        plain, found = ([jnp.where(is_known, x, jnp.nan) for x in xs] for xs in (plain, found))
    else:
        shakes = (known.shake[..., None] * doubt for doubt in doubts)
        found = [t + x.astype(t.dtype) * generic(jax.typeof(t)) for t, x in zip(found, shakes)]
    return found, (plain, limits), doubts


def _pull_values(eqn: Equation, site: Site, dvalues: Array) -> Arrays:
    return gradients(eqn, site, [x.astype(site.factors[1].dtype) for x in blank(site)], dvalues, [])


def _pull(
    eqn: Equation, site: Site, known: Known, cotangents: Arrays, rates: Arrays
) -> tuple[Arrays, tuple[Weights, Array]]:
    """Also how it weighed each pair, and a number that is zero if no term is in doubt."""
    if eqn.params["ties"] != VECTORS:
        none = blank(site)
        return _pull_values(eqn, site, cotangents[0]), (
            (none, none),
            jnp.zeros_like(site.errors[..., 0]),
        )
    coordinates, changes = (site.factors.coordinates(x[1:]) for x in (cotangents, rates))
    found, weights, doubts = _weigh(site, known, coordinates, changes, cotangents[0], rates[0])
    most = sum(doubt.max((-2, -1)) for doubt in doubts)
    return gradients(eqn, site, found, cotangents[0], coordinates), (weights, jnp.asarray(most))


def _pull_alone(
    eqn: Equation, site: Site, speeds: Array, cotangents: Arrays, rates: Arrays
) -> tuple[Arrays, None]:
    """`_pull` for a scalar loss whose decompositions do not feed each other."""
    f = site.factors
    if eqn.params["ties"] != VECTORS:
        return _pull_values(eqn, site, cotangents[0]), None
    coordinates, changes = f.coordinates(cotangents[1:]), f.coordinates(rates[1:])
    of_values = f.values, site.errors, speeds, cotangents[0], rates[0]
    found = tie_terms(*padded(coordinates), *padded(changes), *of_values, tables=len(coordinates))
    return gradients(eqn, site, [*found], cotangents[0], coordinates), None


@kernel("nn,nn,mn,nn,nn,mn,n,n,n,n,n", like=lambda *xs, tables: xs[:tables], tiny=0)
def tie_terms(*operands: Array, tables: int) -> Arrays:
    coordinates, changes = operands[:tables], operands[3 : 3 + tables]
    w, errors, speeds, dvalues, rates = operands[6:]
    site = Site(stand_in(w, coordinates), errors, _limits.widths(w, WIDTH))
    none = _turning(site, None)
    known = Known(speeds, none, none, None)
    return tuple(_weigh(site, known, coordinates, changes, dvalues, rates)[0])


@tie_terms.defnative
def _(*operands: Array, tables: int) -> Arrays:
    results = [(x.shape[-2:], x.dtype) for x in operands[:tables]]
    return native.call("tie_terms", operands, results, tables=tables, width=WIDTH)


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


def _has_doubts(point: Point) -> bool:
    return point.is_chain or bool(point.rereading)


def _solve(point: Point, dys: Arrays) -> tuple[list[Array], list[Weights]]:
    """The inputs' cotangents. For several results, also how each site weighed its pairs."""
    speeds = [*map(_speeds, point.eqns, point.sites)]
    nothing = [None] * len(speeds)
    if point.is_scalar and not _has_doubts(point):
        return point.sweep(_pull_alone, speeds, speeds, nothing)(dys)[0], []
    leaves, feeds = ([*map(_turning, point.sites, x or nothing)] for x in point.escapes())
    if point.rereading:
        drifts = map(_turning, point.sites, point.drifts())
        feeds = [[*map(jnp.logical_or, x, y)] for x, y in zip(feeds, drifts)]
    slots = [((blank(s), blank(s)), jnp.zeros_like(s.errors[..., 0])) for s in point.sites]

    def sweep(shake: Array | None) -> tuple[list[Array], list[PyTree]]:
        shakes = [None if shake is None else jnp.full_like(x, shake) for x in speeds]
        return point.sweep(_pull, speeds, [*map(Known, speeds, leaves, feeds, shakes)], slots)(dys)

    dxs, records = _unless_shaken(sweep) if _has_doubts(point) else sweep(None)
    return dxs, [weights for weights, _ in records]


def _unless_shaken(sweep: Callable[[Array], PyTree]) -> PyTree:
    """A second pass adds something to each doubtful term. If a symmetry keeps their ties closed, as
    in a tensor network, the inputs' cotangents stay as they were. Otherwise they are NaN."""

    def again(state: PyTree) -> PyTree:
        shake, _, last = state
        return shake + 1, last[0], sweep(shake)

    def goes_on(state: PyTree) -> Array:
        shake, _, (_, records) = state
        has_doubts = jnp.stack([most.any() for _, most in records]).any()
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
    if not _has_doubts(point):
        return changes  # type: ignore[no-any-return]
    is_lost = functools.reduce(jnp.logical_or, (jnp.isnan(g).any() for g in slopes))
    return [jnp.where(is_lost, jnp.nan, dy) for dy in changes]
