"""Which losses may compute a decomposition's values a second time, as `v.T @ a @ v` does.

That takes a product of the vectors with something that their matrix is made from. It does no harm
if it is only scaled, and then summed over the vectors, as in `(x @ v / s) @ v.T`.
"""

from typing import NamedTuple

from thunks import _jaxprs as jaxprs
from thunks._compat import has_tangent
from thunks._jaxprs import Equation, Program
from thunks._rewrite._ties._sites import Follows, is_site, reach
from thunks.linalg._decomposed import decomposed_p
from thunks.linalg._elementwise import ELEMENTWISE

_PRODUCTS = "dot_general", "mul"
_LINEAR = *_PRODUCTS, "broadcast_in_dim", "conj", "div", "slice", "transpose"


class Vectors(NamedTuple):
    site: Equation
    axis: int | None  # that runs over them, if it is known
    is_mixed: bool = False  # with something that their matrix is made from


Facts = frozenset[int | Vectors]  # the inputs that an array reads, by position, and the vectors


def _axis_after(eqn: Equation, side: int, axis: int | None) -> int | None:
    name, params = eqn.primitive.name, eqn.params
    if axis is None or name in (*ELEMENTWISE, "slice", "rev"):
        return axis
    if name == "transpose":
        return [*params["permutation"]].index(axis)
    if name != "dot_general":
        return None
    summed, batch = params["dimension_numbers"]
    axes = [(side, i) for i in batch[side]]
    for k, v in enumerate(eqn.invars):
        axes += [(k, i) for i in range(v.aval.ndim) if i not in (*summed[k], *batch[k])]
    return axes.index((side, axis)) if (side, axis) in axes else None


def rereading(program: Program, follows: Follows = is_site) -> set[Equation]:
    """Those whose vectors go on to a later decomposition are left to the test of that."""
    flow, found = reach(program, follows), set()

    def after(eqn: Equation, side: int, v: Vectors, other: Facts) -> Facts:
        name = eqn.primitive.name
        partners = {x.axis for x in other if isinstance(x, Vectors) and x.site is v.site}
        if name == "dot_general":
            summed = eqn.params["dimension_numbers"][0]
            if any(i == v.axis and j in partners for i, j in zip(summed[side], summed[1 - side])):
                return frozenset()
        if v.is_mixed and (partners or name not in _LINEAR or (name, side) == ("div", 1)):
            found.add(v.site)
        mixes = name in _PRODUCTS and any(s.origin in other for s in flow.matrices[v.site])
        if mixes and partners:
            found.add(v.site)
        return frozenset([Vectors(v.site, _axis_after(eqn, side, v.axis), v.is_mixed or mixes)])

    def step(eqn: Equation, xs: list[Facts]) -> list[Facts]:
        if eqn.primitive is decomposed_p and follows(eqn):
            if eqn.outvars[1].aval.shape[-2:] == (1, 1):  # as for a subset of one pair: no tie
                return [frozenset()] * len(eqn.outvars)
            last = eqn.outvars[1].aval.ndim - 1
            given = [[], [Vectors(eqn, last)], [Vectors(eqn, last - 1)]]
            return [*map(frozenset, given[: len(eqn.outvars)])]
        facts: Facts = frozenset()
        for side, x in enumerate(xs):
            other = frozenset().union(*xs[:side], *xs[side + 1 :])
            facts = facts.union(
                *(after(eqn, side, v, other) if isinstance(v, Vectors) else [v] for v in x)
            )
        return [facts if has_tangent(v.aval) else frozenset() for v in eqn.outvars]

    inputs = range(len(jaxprs.opened(program)[0].invars))
    jaxprs.Flow(lambda _: frozenset(), step)(program, [frozenset([i]) for i in inputs])
    return {site for site in found if not flow.turns_another(site)}


def needs_inputs(program: Program, follows: Follows = is_site) -> bool:
    """Whether the terms within ties may be in doubt, so that it matters which ties stay closed."""
    flow = reach(program, follows)
    return any(map(flow.is_later, flow.matrices)) or bool(rereading(program, follows))
