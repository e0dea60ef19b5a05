"""The decompositions in a program: finding them, what they reach, and replacing them."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from thunks import _jaxprs as jaxprs
from thunks._base.flat import PyTree, restrict, scatter, select
from thunks._compat import Jaxpr, has_tangent, zeros
from thunks._jaxprs import Branches, Call, Equation, Loop, Program
from thunks.linalg._decomposed import decomposed_p, parts

T = TypeVar("T")
Follows = Callable[[Equation], bool]  # picks out the decompositions that count

# What the rule of a covered decomposition does at ties, by what the loss reads.
VECTORS, VALUES = "vectors", "values"
LEAVING = "leaving"  # one that is not covered, because the loss is outside

# These only move entries about, so vectors that pass through them are still the vectors.
_MOVES = """broadcast_in_dim concatenate conj convert_element_type copy dynamic_slice gather reshape
    rev slice squeeze transpose""".split()  # noqa: SIM905


def holding(is_sought: Callable[[Equation], bool]) -> Callable[[Equation], bool]:
    """A test of whether an equation is sought or holds one that is, at any depth."""
    known: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()

    def in_program(program: Program) -> bool:
        if (jaxpr := jaxprs.opened(program)[0]) not in known:
            known[jaxpr] = any(map(holds, jaxpr.eqns))
        return known[jaxpr]

    def holds(eqn: Equation) -> bool:
        return is_sought(eqn) or any(map(in_program, jaxprs.programs(eqn)))

    return holds


holds_decomposition = holding(lambda eqn: eqn.primitive is decomposed_p)


def entered(eqn: Equation) -> list[Program]:
    """The programs in it where a decomposition can be covered."""
    way = jaxprs.wiring(eqn)
    is_plain = isinstance(way, Call | Branches) or (isinstance(way, Loop) and way.test is None)
    if eqn.primitive.name == "jit":  # its shardings and layouts would be lost
        is_plain = jaxprs.inlined(eqn) is not None
    return jaxprs.bodies(eqn) if is_plain and not eqn.params.get("branches_platforms") else []


def decompositions(eqns: Sequence[Equation]) -> Iterator[Equation]:
    for eqn in filter(holds_decomposition, eqns):
        if eqn.primitive is decomposed_p:
            yield eqn
        for program in entered(eqn):
            yield from decompositions(jaxprs.opened(program)[0].eqns)


def matrices_of(eqn: Equation, operands: Sequence[T]) -> list[T]:
    return parts(operands, eqn.params["kind"])[0]


def basis_of(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
    return parts(operands, eqn.params["kind"])[1]


def is_site(eqn: Equation) -> bool:
    return eqn.primitive is decomposed_p and eqn.params["ties"] in (VECTORS, VALUES)


def sites(program: Program) -> list[Equation]:
    """The covered decompositions, in the order in which `walk` meets them."""
    return [*filter(is_site, decompositions(jaxprs.opened(program)[0].eqns))]


class Source(NamedTuple):
    """An input of the program, by position, or what a decomposition gives."""

    origin: int | Equation
    part: str = ""
    is_bare: bool = False  # nothing has been computed from it


class Reach(NamedTuple):
    """What each result depends on, and the matrices of each decomposition."""

    results: list[frozenset[Source]]
    matrices: dict[Equation, frozenset[Source]]

    def is_later(self, eqn: Equation) -> bool:
        """Whether its matrices come from another decomposition, or from itself in a loop."""
        return any(source.part for source in self.matrices[eqn])

    def turns_another(self, eqn: Equation) -> bool:
        """Whether its vectors reach the matrices of a decomposition."""
        sources = (source for group in self.matrices.values() for source in group)
        return any(source.origin is eqn and source.part == VECTORS for source in sources)


def reach(program: Program, follows: Follows = is_site) -> Reach:
    matrices: dict[Equation, frozenset[Source]] = {}
    none: frozenset[Source] = frozenset()

    def step(eqn: Equation, xs: list[frozenset[Source]]) -> list[frozenset[Source]]:
        is_followed = eqn.primitive is decomposed_p and follows(eqn)
        read = none.union(*(matrices_of(eqn, xs) if is_followed else xs))
        if eqn.primitive.name not in _MOVES:
            read = frozenset(source._replace(is_bare=False) for source in read)
        if not is_followed:
            return [read if has_tangent(v.aval) else none for v in eqn.outvars]
        matrices[eqn] = matrices.get(eqn, none) | read
        gives = VALUES, *[VECTORS] * (len(eqn.outvars) - 1)
        return [read | {Source(eqn, part, True)} for part in gives]

    inputs = [frozenset([Source(i)]) for i in range(len(jaxprs.opened(program)[0].invars))]
    return Reach(jaxprs.Flow(lambda _: none, step)(program, inputs), matrices)


# (equation, operands, its entry on the tape) -> (its results, its entry on a new tape)
Visit = Callable[[Equation, list[Array], PyTree], tuple[Sequence[Array], PyTree]]


def _has_only_effects(eqn: Equation) -> bool:
    return not eqn.outvars and not jaxprs.programs(eqn)


def _lacks_forward_mode(eqn: Equation) -> bool:
    return eqn.primitive.name == "custom_vjp_call"


_holds_site = holding(is_site)
_needs_change = holding(lambda e: is_site(e) or _has_only_effects(e) or _lacks_forward_mode(e))


def walk(
    program: Program,
    args: Sequence[Array],
    visit: Visit,
    tape: Sequence[PyTree] | None = None,
    *,
    again: bool = True,
) -> tuple[list[Array], list[PyTree]]:
    """Runs the program with `visit` for each site. If it runs `again`, it prints nothing.

    A tape has an entry for each site. Inside a loop that has a leading axis for the steps.
    """
    items = itertools.repeat(None) if tape is None else iter(tape)
    records: list[PyTree] = []
    must_enter = _needs_change if again else _holds_site

    def inner(body: Program) -> tuple[Inner, list[PyTree]]:
        own = [next(items) for _ in sites(body)]
        return lambda xs, own: walk(body, xs, visit, own, again=again), own

    def step(eqn: Equation, xs: list[Array]) -> Sequence[Array]:
        if again and _has_only_effects(eqn):
            return []
        if again and _lacks_forward_mode(eqn):
            return _with_forward_mode(eqn, xs)
        if is_site(eqn):
            ys, record = visit(eqn, xs, next(items))
            records.append(record)
            return ys
        if not (must_enter(eqn) and (runs := [*map(inner, entered(eqn))])):
            return jaxprs.apply(eqn, xs)
        with jaxprs.context(eqn):
            match jaxprs.wiring(eqn):
                case Branches():
                    ys, new = _switch(xs[0], [functools.partial(f, xs[1:], t) for f, t in runs])
                case Loop() as loop:
                    ys, new = _scan(eqn, loop, xs, *runs[0])
                case _:
                    ((run, own),) = runs
                    if jaxprs.is_checkpoint(eqn) and not again:
                        options = {key: eqn.params[key] for key in ("policy", "prevent_cse")}
                        run = jax.checkpoint(run, **options)
                    ys, new = run(xs, own)
        records.extend(new)
        return ys

    return jaxprs.interpret(program, args, step), records


Inner = Callable[[list[Array], list[PyTree]], tuple[list[Array], list[PyTree]]]
Run = Callable[[], tuple[list[Array], list[PyTree]]]


def _switch(index: Array, runs: list[Run]) -> tuple[list[Array], list[PyTree]]:
    """The sites of the branches that are not taken record zeros."""
    traces = [jax.make_jaxpr(run, return_shape=True)() for run in runs]

    def branch(i: int) -> tuple[list[Array], list[PyTree]]:
        results = [
            jax.tree.unflatten(
                jax.tree.structure(like),
                jaxprs.interpret(p, [], jaxprs.apply) if j == i else map(zeros, p.out_avals),
            )
            for j, (p, like) in enumerate(traces)
        ]
        return results[i][0], [record for _, tape in results for record in tape]

    return lax.switch(index, [functools.partial(branch, i) for i in range(len(runs))])  # type: ignore[no-any-return]


def _scan(
    eqn: Equation, loop: Loop, xs: list[Array], run: Inner, tape: list[PyTree]
) -> tuple[list[Array], list[PyTree]]:
    def body(carry: list[Array], row: PyTree) -> tuple[list[Array], PyTree]:
        ys, new = run([*xs[loop.consts], *carry, *row[0]], row[1])
        return ys[: len(carry)], (ys[len(carry) :], new)

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, (stacked, new) = lax.scan(body, xs[loop.carry], (xs[loop.rows], tape), **options)
    return [*carry, *stacked], new


def _with_forward_mode(eqn: Equation, xs: list[Array]) -> list[Array]:
    """A call with a `jax.custom_vjp`, whose tangents come from transposing its pullback."""
    call = jax.custom_jvp(lambda *xs: jaxprs.apply(eqn, xs))
    inexact = [has_tangent(v.aval) for v in eqn.outvars]

    def jvp(xs: list[Array], dxs: list[Array]) -> tuple[list[Array], list[PyTree]]:
        moves = [isinstance(dx, Array) and dx.dtype != jax.dtypes.float0 for dx in dxs]

        def split(*xs: Array) -> tuple[list[Array], list[Array]]:
            ys = jaxprs.apply(eqn, xs)
            return select(ys, inexact), ys

        floats, pull, ys = jax.vjp(restrict(split, xs, moves), *select(xs, moves), has_aux=True)
        (dys,) = jax.vjp(pull, [*map(jnp.zeros_like, floats)])[1](tuple(select(dxs, moves)))
        zero = jax.custom_derivatives.zero_from_primal
        return ys, [zero(y, True) if d is None else d for y, d in zip(ys, scatter(dys, inexact))]

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*xs)  # type: ignore[no-any-return]
