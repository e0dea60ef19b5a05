"""Second derivatives of a loss that reads only the values.

Each pair of values adds a term with the quotient (gⱼ - gᵢ) / (wⱼ - wᵢ), where g is the gradient in
the values. That is a numerator over a gap again. The rule in `_values` leaves out the near pairs,
and `with_curvature` adds them.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._base.flat import Mask, PyTree, present, scatter, select
from thunks._compat import has_tangent, zeros
from thunks._compat.rules import nonzero
from thunks._jaxprs import Equation
from thunks._kernels.branches import any_in_batch
from thunks._rewrite._ties import _gradient, _limits
from thunks._rewrite._ties._gates import NAME, Rest, or_else
from thunks._rewrite._ties._kinds import Arrays, Factors, Tables, factors
from thunks._rewrite._ties._limits import Pairs, over
from thunks._rewrite._ties._sites import VALUES, matrices_of, sites
from thunks._rewrite._ties._sweep import Point, Site
from thunks._rewrite._ties._values import WIDTH
from thunks._rules import custom_vjp
from thunks._thunk import Thunk
from thunks.linalg import _guard, _ties

Bases = list[list[Array]]


def with_curvature(rest: Rest, xs: Arrays, bases: Bases, ys: Arrays) -> Arrays:
    """The results of `rest` again, with the near pairs' second derivatives.

    Which terms are left out depends on the basis, so the very same one is kept to add them in.
    """
    return _curved([*ys], [*xs], lax.stop_gradient(bases), rest)  # type: ignore[no-any-return]


@custom_vjp(name=NAME, nondiff_argnames=["rest"])
def _curved(ys: list[Array], xs: list[Array], bases: Bases, rest: Rest) -> list[Array]:
    return ys


def _plain(marked: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.value, marked, is_leaf=lambda x: hasattr(x, "perturbed"))


def _lazy(dxs: Sequence[Array | None]) -> list[Thunk[Array | None]]:
    """Those that are not wanted are zeros, which `explain` should not report as waste."""
    return [Thunk(functools.partial(lambda dx: dx, dx)) for dx in dxs]


def _curved_forward(ys: PyTree, xs: PyTree, bases: PyTree, rest: Rest) -> PyTree:
    ys, xs, bases = _plain((ys, xs, bases))
    return _curved(ys, xs, bases, rest), (xs, bases)


def _curved_backward(rest: Rest, saved: PyTree, dys: PyTree) -> PyTree:
    dys = [*map(nonzero, dys)]
    if not any(used := present(dys)):
        return None, None, None
    return dys, _lazy(_slope(*saved, select(dys, used), rest, tuple(used))), None


_curved.defvjp(_curved_forward, _curved_backward, symbolic_zeros=True)


@custom_vjp(name="second derivatives at ties", nondiff_argnames=["rest", "used"])
def _slope(xs: Arrays, bases: Bases, dys: Arrays, rest: Rest, used: Mask) -> list[Array | None]:
    """The near pairs' part of the gradient. It is zero, and its derivative is symmetric."""
    return [_nothing(x, dys) if has_tangent(jax.typeof(x)) else None for x in xs]


_slope.defvjp(
    lambda xs, bases, dys, rest, used: (_slope(xs, bases, dys, rest, used), (xs, bases, dys)),
    lambda rest, used, saved, dxs: (_lazy(_product(rest, used, saved, dxs)), None, None),
)


def _product(
    rest: Rest, used: Mask, saved: tuple[Arrays, Bases, Arrays], dxs: Arrays
) -> list[Array | None]:
    """The near pairs' part of the Hessian, times `dxs`."""
    xs, bases, dys = saved
    held, bases = lax.stop_gradient(([*xs], bases))
    given, flags = select(dxs, rest.feeds), []
    for eqn, basis in zip(sites(rest.jaxpr), bases):
        if eqn.params["ties"] == VALUES:
            f = factors(eqn.params["kind"], basis)
            flags += [_limits.is_crowded(f, _limits.widths(f.values, WIDTH)).any()]
    has_near = jnp.stack(flags).any()

    def exact() -> Arrays:
        return _times(Point(rest.jaxpr, held, rest.feeds, used, WIDTH, bases), dys, given)

    def lost() -> Arrays:
        return [
            dx * _link(dys, dx) * jnp.where(has_near, jnp.nan, 0).astype(dx.dtype) for dx in given
        ]

    found = lax.cond(
        any_in_batch(has_near), lambda: or_else(exact, lost), lambda: [*map(jnp.zeros_like, given)]
    )

    # Third derivatives lack terms too, also in the inputs that reach no decomposition.
    inexact = [has_tangent(jax.typeof(x)) for x in xs]
    spoil = 1 + _guard.flat(_link(select(xs, inexact), bases[0][0]), at=has_near, order=1)
    every = [
        _nothing(dx, dys, given) if y is None else y
        for y, dx in select(zip(scatter(found, rest.feeds), dxs), inexact)
    ]
    return scatter([y * spoil.astype(y.dtype) for y in every], inexact)


def _link(xs: Arrays, like: Array) -> Array:
    """A number that is linear in `xs`."""
    return functools.reduce(jnp.add, (jnp.real(x).sum().astype(like.dtype) for x in xs))


def _nothing(like: Array, *groups: Arrays) -> Array:
    """Zeros that are linear in each group, for JAX to transpose and XLA to remove."""
    product = functools.reduce(jnp.multiply, (_link(xs, like) for xs in groups))
    return zeros(jax.typeof(like).to_ct_aval()) + jnp.where(False, product, 0)


def _record(eqn: Equation, site: Site, _: None, cotangents: Arrays, rates: Arrays) -> PyTree:
    f = site.factors
    plain = [jnp.where(tied, 0, over(1, gap)) for tied, gap in zip(site.tied, f.gaps(f.values))]
    coordinates = f.coordinates(cotangents[1:])
    terms = [n * a.astype(n.dtype) for n, a in zip(f.numerators(coordinates), plain)]
    return _gradient.gradients(eqn, site, terms, cotangents[0], coordinates), (
        cotangents[0],
        rates[0],
    )


def _weights(
    site: Site, speeds: Array, g: Array, rates: Array, together: Array, probe: Array | None
) -> tuple[Tables, Tables]:
    """`together` has the rates of change of g when all near values move at one speed."""
    f, w = site.factors, site.factors.values
    eps, unit = _limits.eps_of(w), _limits.unit(w)
    slopes, paces, changes = f.sums(abs(rates) / unit), f.gaps(speeds), f.gaps(rates)
    wobbles = [
        abs(change_together - pace_together * over(change, pace)) + eps * floor
        for change_together, pace_together, change, pace, floor in zip(
            f.gaps(together), f.gaps(_together(site)), changes, paces, f.sums(abs(rates))
        )
    ]
    columns = f.gaps(w), paces, site.near, site.tied, f.gaps(g), changes, f.sums(abs(g))
    probe = jnp.zeros_like(w) if probe is None else probe
    feeds = [abs(x) > 64 * eps**0.5 * size for x, size in zip(f.gaps(probe), f.sums(abs(probe)))]
    plain, limits = [], []
    for p, feed in zip(map(Pairs, *columns, slopes, wobbles, f.sums(abs(w))), feeds):
        choice = _limits.choose(p, w)
        by_limit = choice.by_limit & ~feed
        is_lost = p.is_tied & ~(choice.is_smooth & (choice.error <= 16 * eps**0.5 * choice.slope))
        quotient = jnp.where(is_lost, jnp.nan, over(1, p.gap))
        plain += [jnp.where(p.is_near & ~by_limit, quotient, 0)]
        limits += [jnp.where(by_limit, over(1, p.speed), 0)]
    return plain, limits


def _missing(f: Factors, tables: Tables, means: Array, dmatrices: Arrays) -> Arrays:
    """What the near pairs add to the change of the matrices' gradients. That of a pencil's B has
    the divided differences of g w: those of g times the mean of w, plus the `means` of g."""
    changes = f.changes(dmatrices)
    terms = [x * table.astype(x.dtype) for x, table in zip(changes, tables)]
    k = 2 * means.astype(changes[0].dtype) * changes[0]
    return f.gradients(terms, jnp.zeros_like(f.values), [k], len(dmatrices))


def _together(site: Site) -> Array:
    return jnp.where(_limits.members(site.near), _limits.unit(site.factors.values), 0)


def _times(point: Point, dys: Arrays, dxs: Arrays) -> list[Array]:
    reads = [eqn.params["ties"] == VALUES for eqn in point.eqns]
    apart = [
        _limits.speeds(s.factors, _limits.members(s.near) & m) for s, m in zip(point.sites, reads)
    ]
    together = [_together(s) * m for s, m in zip(point.sites, reads)]
    slots = [(jnp.zeros_like(x), jnp.zeros_like(x)) for x in apart]

    @jax.jit
    def slopes(speeds: Arrays, dys: Arrays) -> list[tuple[Array, Array]]:
        return point.sweep(_record, speeds, [None] * len(slots), slots)(dys)[1]

    # The pairs are weighed for generic cotangents, so that the product is linear in the real ones.
    generic = [*map(jnp.ones_like, dys)] if point.is_scalar else point.generic_cotangents()
    first, second = slopes(apart, generic), slopes(together, generic)
    probes = [x[0] for x in point.escapes()[1]] if point.is_chain else [None] * len(slots)
    real = (
        jax.tree.map(lambda x: x * _link(dys, x), first)
        if point.is_scalar
        else slopes(apart, [*dys])
    )

    def visit(eqn: Equation, xs: Arrays, site: Site) -> PyTree:
        return site.factors.dropping(matrices_of(eqn, xs), site.errors), matrices_of(eqn, xs)

    def matrices(xs: Arrays) -> list[Arrays]:
        return point.run(xs, visit, point.sites)[1]  # type: ignore[no-any-return]

    changes, products = jax.jvp(matrices, (point.inputs,), ([*dxs],))[1], []
    for i, site in enumerate(point.sites):
        f, (g, rates) = site.factors, real[i]
        if not reads[i]:
            products += [[*map(jnp.zeros_like, changes[i])]]
            continue
        weights = _weights(site, apart[i], first[i][0], first[i][1], second[i][1], probes[i])
        tables = _gradient.terms(weights, f.gaps(g), f.gaps(rates))
        means = jnp.where(site.near[0], _ties.sums(g) / 2, 0)
        missing = functools.partial(_missing, f, tables, means)
        products += jax.vjp(missing, changes[i])[1](changes[i])
    return jax.vjp(matrices, point.inputs)[1](products)[0]  # type: ignore[no-any-return]
