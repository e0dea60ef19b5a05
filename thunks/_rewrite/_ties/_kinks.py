"""NaN where a loss has a kink in the values, as the largest of two tied eigenvalues has.

A derivative does not depend on which vector goes with which of the tied values, nor on the sign of
a zero singular value's left vector. So it is taken again with the vectors in another order, and is
NaN where it has changed by more than rounding explains. That runs from the inputs on, so it stays
finite for an input that cannot open the tie.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._base.flat import Arrays, Mask, jvp_along, restrict, scatter, select
from thunks._compat import Jaxpr, has_tangent, trace, zeros
from thunks._jaxprs import Equation, apply, interpret
from thunks._kernels.matrices import adjoint
from thunks._kernels.products import matmul
from thunks._rewrite._ties import _gates, _limits
from thunks._rewrite._ties._gates import Rest, or_else
from thunks._rewrite._ties._gradient import WIDTH
from thunks._rewrite._ties._kinds import SVD, Eigh, Factors, factors
from thunks._rewrite._ties._limits import eps_of, generic
from thunks._rewrite._ties._sites import VALUES, basis_of, matrices_of, reach, sites, walk
from thunks._rewrite._ties._suspects import suspects
from thunks.linalg import _ties

# Runs 0 and 1 swap the tied neighbours that start at an even and at an odd place. The runs from
# SHAKEN on show what rounding errors and the loss's curvature can do.
PLAIN, SHAKEN, RUNS = 2, 3, 5

# From a site's place in the program and its values, to those values and its flags.
Watch = Callable[[int, Array], tuple[Array, Arrays]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Check(Rest):
    """A whole program, whose derivatives say which entries of the usual ones do not exist.

    Its last result is a zero. That stands for whether to look: see `_watch`.
    """

    is_check = True

    def _bases(self, xs: Arrays) -> list[Arrays] | None:
        """All runs share them, unless a swap would change a later matrix."""
        if any(map(reach(self.jaxpr).turns_another, suspects(self.jaxpr))):
            return None
        return walk(self.jaxpr, xs, lambda eqn, xs, _: (basis_of(eqn, xs),) * 2)[1]

    def _run(self, bases: list[Arrays] | None, run: Array, used: Mask, *xs: Array) -> Arrays:
        tested = suspects(self.jaxpr)

        def visit(eqn: Equation, xs: Arrays, basis: Arrays | None) -> tuple[Arrays, None]:
            f = factors(eqn.params["kind"], basis or basis_of(eqn, xs))
            matrices = matrices_of(eqn, xs)
            widths, shift = _limits.widths(f.values, WIDTH), jnp.zeros_like(f.values)
            if eqn in tested:
                errors = jnp.minimum(f.errors(matrices), widths)
                f, shift = _varied(f, errors, run, eqn.params["ties"] == VALUES)
            values, *vectors = f.dropping(matrices, widths)
            return [values + shift, *vectors], None

        return select(walk(self.jaxpr, xs, visit, bases)[0], used)

    def pull(self, moving: Mask, used: Mask, *operands: Array) -> Arrays:
        xs, dys = [*operands[: len(moving)]], [*operands[len(moving) :]]
        bases = self._bases(xs)

        def gradient(run: Array) -> Arrays:
            f = restrict(functools.partial(self._run, bases, run, used), xs, moving)
            return jax.vjp(f, *select(xs, moving))[1](dys)

        return _changed(gradient, lambda: select(xs, moving))

    def push(self, moving: Mask, used: Mask, *operands: Array) -> Arrays:
        xs, dxs = [*operands[: len(moving)]], [*operands[len(moving) : -1]]
        bases = self._bases(xs)

        def change(run: Array) -> Arrays:
            return jvp_along(functools.partial(self._run, bases, run, used), xs, moving, dxs)[1]

        return _changed(change, lambda: [zeros(v.aval) for v in select(self.jaxpr.outvars, used)])


def _peak(x: Array) -> Array:
    """For each matrix."""
    axes = range(x.ndim)[-2:]
    return jnp.where(jnp.isfinite(x), abs(x), 0).max(axes, keepdims=True, initial=0)


def _changed(derivative: Callable[[Array], Arrays], like: Callable[[], Arrays]) -> Arrays:
    """The entries that a swap changes, or all of them if the loss cannot be run again."""

    def compare(x: Array) -> Array:
        eps, noise = eps_of(x), abs(x[SHAKEN:] - x[PLAIN, None]).max(0)
        # The shakes are samples of the noise, which may be small by chance.
        allowed = eps ** (-1 / 3) * _peak(noise) + _ties.TIE * eps**0.5 * _peak(x[PLAIN])
        change = jnp.maximum(abs(x[0] - x[PLAIN]), abs(x[1] - x[PLAIN]))
        return (change > allowed) & jnp.isfinite(noise)

    return or_else(
        lambda: [*map(compare, lax.map(derivative, jnp.arange(RUNS)))],
        lambda: [jnp.ones_like(x, bool) for x in like()],
    )


def _neighbours(w: Array, errors: Array) -> tuple[Array, Array]:
    """Whether each value is tied with the one before it, and with the one after it."""
    is_tied = abs(jnp.diff(w)) <= _ties.TIE * (errors[..., 1:] + errors[..., :-1])
    batch = [(0, 0)] * (w.ndim - 1)
    return jnp.pad(is_tied, [*batch, (1, 0)]), jnp.pad(is_tied, [*batch, (0, 1)])


def _varied(f: Factors, errors: Array, run: Array, is_blind: bool) -> tuple[Factors, Array]:
    """The factors for one run, and what to add to the values. A blind loss reads no vectors."""
    f, w, is_svd = f.in_general_position(), f.values, isinstance(f, SVD)
    eps, is_zero, (back, on) = eps_of(w), _ties.is_zero(w, errors) & is_svd, _neighbours(w, errors)
    place, is_tied = lax.broadcasted_iota(run.dtype, w.shape, w.ndim - 1), back | on

    # Equal values are parted, or `max` would share its cotangent among them. They move down, since
    # a loss that cuts off its zeros is constant there. A shake keeps their order too.
    step = _ties.TIE * eps * jnp.where((w == 0) & (not is_svd), _limits.unit(w), abs(w))
    parting = step * jnp.where(is_tied, place + 1 if is_svd else w.shape[-1] - place, 0)
    blur = jnp.where(is_tied | is_zero, _ties.TIE * errors + step, 0)
    blur *= 1 + 3 * ((place + run) % 2)
    lift = jnp.where(is_tied | is_zero, 2 * lax.cumsum(blur, w.ndim - 1, reverse=is_svd), 0)
    shift = jnp.where(run >= SHAKEN, lift, 0) - parting

    swaps = run < PLAIN
    source = place + jnp.where(place % 2 == run, on, jnp.where(back & swaps, -1, 0))
    turn = (place[..., None] == source[..., None, :]).astype(f[1].dtype)

    def moved(v: Array) -> Array:
        return matmul(v + jnp.where(run == SHAKEN, 4 * eps * generic(jax.typeof(v)), 0), turn)

    if not isinstance(f, SVD):
        return Eigh(w, moved(f.v)), shift
    u, extra = jnp.split(f.u, [w.shape[-1]], -1)
    if is_blind:  # a zero may rise in any direction that the other vectors leave free
        x = generic(jax.typeof(u)) / u.shape[-2] ** 0.5
        u += _ties.weighted(x - matmul(u, matmul(adjoint(_ties.weighted(u, ~is_zero)), x)), is_zero)
    u = _ties.weighted(moved(u), jnp.where(swaps & is_zero, -1, 1))
    return SVD(w, jnp.concatenate([u, extra], -1), moved(f.vh.mT).mT), shift


def checked(
    program: Jaxpr, xs: Arrays, run: Callable[[Arrays, Watch], tuple[Arrays, Arrays]]
) -> Arrays:
    """`run(xs, watch)` between gates. It computes `program`, with `watch` on each site."""
    tested, flow = suspects(program), reach(program)
    gated = [
        has_tangent(v.aval) and any(s.origin in tested for s in sources)
        for v, sources in zip(program.outvars, flow.results)
    ]

    def results(*xs: Array) -> Arrays:
        return [*select(interpret(program, xs, apply), gated), jnp.zeros((), jnp.float32)]

    jaxpr, consts = trace(results, [*map(jax.typeof, xs)], prune=False)
    origins = {s.origin for eqn in tested for s in flow.matrices[eqn]}
    feeds = [i in origins and has_tangent(jax.typeof(x)) for i, x in enumerate(xs)]
    check = Check(jaxpr, [*[False] * len(consts), *feeds])
    passed, (*blanks, probe) = _gates.before(check, [*consts, *xs])
    order = sites(program)

    def watch(i: int, w: Array) -> tuple[Array, Arrays]:
        if order[i] not in tested:
            return w, ()
        return _watch(order[i], w, probe, tested[order[i]], i)

    ys, flags = run(passed[len(consts) :], watch)
    some, every = (
        functools.reduce(jnp.logical_or, map(jnp.any, xs)).astype(probe.dtype)
        for xs in zip(*filter(None, flags))
    )
    ends = [
        _gates.plus(y, blank + (probe * every).astype(blank.dtype))
        for y, blank in zip(select(ys, gated), blanks)
    ]
    *ends, _ = _gates.after(check, [*consts, *xs], [*ends, some])
    return [y if end is None else end for y, end in zip(ys, scatter(ends, gated))]


def _watch(
    eqn: Equation, w: Array, probe: Array, ties_count: bool, salt: int
) -> tuple[Array, Arrays]:
    """The values again, whether one may be at a kink, and whether all of some matrix are.

    `probe` is a zero that is added to those, so its cotangent shows whether the loss uses them.
    Where all the values are tied, their cotangents may cancel, as in `w.max() - w.min()`.
    """
    held = lax.stop_gradient(w)
    is_pencil = len(matrices_of(eqn, eqn.invars)) > 1
    errors = _limits.widths(held, 2) if is_pencil else _ties.error_bound(held)
    flags = jnp.logical_or(*_neighbours(held, errors)) & ties_count
    if eqn.params["kind"] == "svd":
        flags |= _ties.is_zero(held, errors)
    k = 0.618 * (lax.iota(jnp.float32, w.size).reshape(w.shape) + 1 + salt / 7)
    weights = jnp.where(flags, 1 + (k - jnp.floor(k)) ** 2, 0).astype(w.dtype)
    is_level = flags[..., 0] & (abs(held[..., -1] - held[..., 0]) <= 2 * _ties.TIE * errors[..., 0])
    return w + probe.astype(w.dtype) * weights, (flags.any(), is_level.any())
