"""One backward pass that gives every decomposition its cotangents, and their rates of change.

The program runs forward with tangents that start at the tied values. In the pullback of its
result's tangent, each variable's tangent gets the usual cotangent, and the variable itself gets the
rate at which that cotangent changes. So a decomposition has all that it needs as the pass reaches
it, and the work is linear in their number.

A later decomposition with ties of its own cannot pass those rates on. It is held still, which is
right if turning the earlier tied vectors leaves its matrix alone. `escapes` tests that.

The inputs are held still too, which misses values that the loss computes again from the vectors,
as in `v.T @ a @ v`. `drifts` tests that.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks._base.flat import Mask, PyTree, restrict, select
from thunks._compat import zeros
from thunks._jaxprs import Equation, Program
from thunks._rewrite._ties import _limits
from thunks._rewrite._ties._kinds import Arrays, Factors, Tables, factors
from thunks._rewrite._ties._rereading import rereading
from thunks._rewrite._ties._sites import basis_of, matrices_of, reach, sites, walk


class Site(NamedTuple):
    """A decomposition at the point of interest."""

    factors: Factors
    errors: Array
    widths: Array  # in the place of errors, they tie the values that are near

    @property
    def near(self) -> Tables:
        return self.factors.ties(self.widths)

    @property
    def tied(self) -> Tables:
        return self.factors.ties(self.errors)

    def held(self, matrix: Array, otherwise: Array) -> Array:
        """`matrix` where some values are near."""
        return jnp.where(
            _limits.is_crowded(self.factors, self.widths)[..., None, None], matrix, otherwise
        )

    def moving(self, matrices: Arrays) -> list[Array]:
        """The factors as a function of the matrices, unless they are held still."""
        free = [self.held(lax.stop_gradient(a), a) for a in matrices]
        return self.factors.dropping(free, self.widths)


# (equation, site, what the caller has for it, the factors' cotangents, their rates of change)
#   -> (the matrices' cotangents, a record of the same type as the slot)
Pull = Callable[[Equation, Site, PyTree, Arrays, Arrays], tuple[Arrays, PyTree]]


class Point:
    """The part of a program that follows its decompositions, as a function of the `moving` inputs.

    Only the results that are `used` count. Values within `width` √eps are near. Without `bases`,
    each decomposition is in general position.
    """

    def __init__(
        self,
        program: Program,
        xs: Arrays,
        moving: Mask,
        used: Mask,
        width: float,
        bases: Sequence[Arrays] | None = None,
    ) -> None:
        self._program, self._xs, self._moving, self._used = program, xs, moving, used
        self.inputs: list[Array] = select(xs, moving)
        self.eqns, self.is_later = sites(program), reach(program).is_later
        self.is_chain = any(map(self.is_later, self.eqns))
        self.rereading = rereading(program)

        def examine(eqn: Equation, xs: Arrays, basis: Arrays | None) -> tuple[Arrays, Site]:
            f = factors(eqn.params["kind"], basis or basis_of(eqn, xs))
            widths = _limits.widths(f.values, width)
            errors = jnp.minimum(f.errors(matrices_of(eqn, xs)), widths)
            site = Site(f if basis else f.in_general_position(), errors, widths)
            return site.factors, site

        self.results, self.sites = self.run(self.inputs, examine, bases)
        self.is_scalar = [(y.size, jnp.iscomplexobj(y)) for y in self.results] == [(1, False)]

    def run(self, inputs: Arrays, visit: Callable[..., PyTree], tape: PyTree = None) -> PyTree:
        xs = restrict(lambda *xs: xs, self._xs, self._moving)(*inputs)
        ys, records = walk(self._program, xs, visit, tape)
        return select(ys, self._used), records

    def generic_cotangents(self) -> list[Array]:
        return [_limits.generic(jax.typeof(y).to_ct_aval()) for y in self.results]

    def sweep(
        self, pull: Pull, speeds: Arrays, given: Sequence[PyTree], slots: Sequence[PyTree]
    ) -> Callable[[Arrays], tuple[list[Array], list[PyTree]]]:
        """From the results' cotangents to those of the inputs, and what `pull` records."""

        def visit(eqn: Equation, xs: Arrays, item: PyTree) -> PyTree:
            return _site(eqn, pull, self.is_later(eqn))(matrices_of(eqn, xs), *item), None

        def tangents(dxs: Arrays, slots: Sequence[PyTree]) -> list[Array]:
            tape = [*zip(self.sites, speeds, given, slots)]
            return jax.jvp(lambda xs: self.run(xs, visit, tape)[0], (self.inputs,), (dxs,))[1]  # type: ignore[no-any-return]

        return jax.vjp(tangents, [zeros(jax.typeof(x)) for x in self.inputs], [*slots])[1]  # type: ignore[no-any-return]

    def escapes(self) -> tuple[list[Arrays], list[Arrays]]:
        """Each site's cotangents, from generic ones of the results and of the held matrices."""

        def visit(eqn: Equation, xs: Arrays, item: PyTree) -> PyTree:
            (site, changes), matrices = item, matrices_of(eqn, xs)
            if not self.is_later(eqn):
                return [*map(jnp.add, site.factors, changes)], []
            held = [site.held(a, jnp.zeros_like(a)) for a in matrices]
            return [*map(jnp.add, site.moving(matrices), changes)], held

        def run(changes: list[Arrays]) -> PyTree:
            return self.run(self.inputs, visit, [*zip(self.sites, changes)])

        still = [[*map(jnp.zeros_like, site.factors)] for site in self.sites]
        ends, pullback = jax.vjp(run, still)
        generic = jax.tree.map(lambda y: _limits.generic(jax.typeof(y)), ends)
        none = jax.tree.map(jnp.zeros_like, ends)
        return (
            [] if self.is_scalar else pullback((generic[0], none[1]))[0],
            pullback((none[0], generic[1]))[0] if self.is_chain else [],
        )

    def drifts(self) -> list[Arrays | None]:
        """How generic cotangents of the `rereading` sites change with the inputs alone."""

        def cotangents(inputs: Arrays) -> list[Arrays]:
            def run(held: list[Factors]) -> list[Array]:
                return self.run(inputs, lambda eqn, xs, f: (f, None), held)[0]  # type: ignore[no-any-return]

            pullback = jax.vjp(run, [site.factors for site in self.sites])[1]
            return pullback(self.generic_cotangents())[0]  # type: ignore[no-any-return]

        along = [_limits.generic(jax.typeof(x)) for x in self.inputs]
        found = jax.jvp(cotangents, (self.inputs,), (along,))[1]
        return [x if eqn in self.rereading else None for eqn, x in zip(self.eqns, found)]


def _site(eqn: Equation, pull: Pull, is_later: bool) -> Callable[..., list[Array]]:
    @jax.custom_vjp
    def couple(dmatrices: Arrays, pair: PyTree, known: PyTree, slot: PyTree) -> PyTree:
        return pair

    def backward(known: PyTree, cotangents: PyTree) -> PyTree:
        (site, given), (rates, usual) = known, cotangents
        dmatrices, record = pull(eqn, site, given, usual, rates)
        return [*dmatrices], (rates, usual), None, record

    couple.defvjp(lambda dmatrices, pair, known, slot: (pair, known), backward)

    @jax.custom_jvp
    def decompose(matrices: Arrays, site: Site, *_: PyTree) -> list[Array]:
        return [*site.factors]

    @decompose.defjvp
    def _(primals: PyTree, tangents: PyTree) -> PyTree:
        (matrices, site, speeds, given, slot), dmatrices = primals, tangents[0]
        if is_later:
            ys, dys = jax.jvp(site.moving, (matrices,), (lax.stop_gradient(dmatrices),))
        else:
            ys, dys = [*site.factors], [*map(jnp.zeros_like, site.factors)]
        return couple(dmatrices, (ys, [dys[0] + speeds, *dys[1:]]), (site, given), slot)

    return decompose
