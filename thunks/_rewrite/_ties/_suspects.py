"""Which decompositions a program may read in a way that tells tied values apart.

Elementwise functions of the values, and their sums and products, treat tied values alike. What is
multiplied by the vectors is tested along with them. So most smooth losses need no test for kinks.
"""

import enum
import math

from thunks import _jaxprs as jaxprs
from thunks._compat import has_tangent
from thunks._jaxprs import Atom, Equation, Program
from thunks._rewrite._ties._sites import Follows, is_site, matrices_of, reach
from thunks.linalg._decomposed import decomposed_p
from thunks.linalg._elementwise import ELEMENTWISE


class Use(enum.Enum):
    """How an array depends on one decomposition."""

    VECTORS = enum.auto()
    ALIKE = enum.auto()  # on the values, and reordering them would only reorder its entries
    APART = enum.auto()  # on the values in another way, as a slice of them does
    CUT = enum.auto()  # on something that is APART, together with the vectors
    SUMMED = enum.auto()  # on a sum of singular values, which may have a kink at zero
    SINGLED = enum.auto()  # on a number that was made from something that is APART


Marks = frozenset[tuple[Equation | None, Use]]

_FOREIGN: Marks = frozenset([(None, Use.APART)])  # its entries differ, and follow no values
_LASTING = Use.CUT, Use.SUMMED, Use.SINGLED
_KINKED = "abs", "clamp", "max", "min", "select_n", "sqrt"
_SUMS = "reduce_sum", "reduce_prod"


def _size(atom: Atom) -> int:
    return math.prod(n if isinstance(n, int) else 2 for n in getattr(atom.aval, "shape", ()))


def _start(atom: Atom) -> Marks:
    return _FOREIGN if _size(atom) > 1 else frozenset()


def _is_even(eqn: Equation, site: Equation) -> bool:
    """Whether it treats all entries alike. In a table of pairs, a tie may sit on a kink."""
    name = eqn.primitive.name
    if name in ("reshape", "squeeze"):
        before, after = ([n for n in v.aval.shape if n != 1] for v in (eqn.invars[0], *eqn.outvars))
        return before == after
    if name in _KINKED:
        return _size(eqn.outvars[0]) <= _size(site.outvars[0])
    return name in ELEMENTWISE or name in _SUMS or name == "broadcast_in_dim"


def _after(eqn: Equation, xs: list[Marks], site: Equation, use: Use) -> Use | None:
    """What becomes of a use of the values alone."""
    if any((site, Use.VECTORS) in x for x in xs):
        return Use.CUT if use is Use.APART else None
    n, size = site.outvars[0].aval.shape[-1], max(map(_size, eqn.outvars), default=0)
    is_number = size * n <= _size(site.outvars[0])
    if use is Use.ALIKE:
        others = {mark for x in xs for mark in x if mark[1] not in _LASTING} - {(site, use)}
        if _is_even(eqn, site) and not others:
            if not is_number:
                return use
            return Use.SUMMED if site.params["kind"] == "svd" else None
    shrinks = size * n <= max(_size(v) for v, x in zip(eqn.invars, xs) if (site, use) in x)
    return Use.SINGLED if is_number or shrinks else Use.APART


def _uses(program: Program, follows: Follows) -> list[Marks]:
    """For each result."""

    def step(eqn: Equation, xs: list[Marks]) -> list[Marks]:
        if eqn.primitive is decomposed_p and follows(eqn):
            # Values that feed it are no longer seen one by one.
            read = {m for x in matrices_of(eqn, xs) for m in x if m[0] and m[1] is not Use.VECTORS}
            kept = frozenset((s, use if use in _LASTING else Use.SINGLED) for s, use in read)
            gives = Use.ALIKE, *[Use.VECTORS] * (len(eqn.outvars) - 1)
            return [kept | {(eqn, use)} for use in gives]
        marks: set[tuple[Equation | None, Use]] = set()
        for site, use in frozenset().union(*xs):
            if site is None or use not in (Use.ALIKE, Use.APART):
                marks.add((site, use))
            elif (new := _after(eqn, xs, site, use)) is not None:
                marks.add((site, new))
        is_plain = eqn.primitive.name in (*ELEMENTWISE, *_SUMS, "broadcast_in_dim", "reshape")
        results = []
        for v in eqn.outvars:
            found = (marks if is_plain else marks | _FOREIGN) if _size(v) > 1 else marks - _FOREIGN
            if not has_tangent(v.aval) or eqn.primitive.name == "stop_gradient":
                # No derivative passes, but as a mask it may still treat the values unevenly.
                is_even = all(use is Use.ALIKE or use in _LASTING for _, use in found)
                found = {m for m in found if m[1] is Use.ALIKE} if is_even else {*_start(v)}
            results.append(frozenset(found))
        return results

    return jaxprs.Flow(_start, step)(program, [*map(_start, jaxprs.opened(program)[0].invars)])


def suspects(program: Program, follows: Follows = is_site) -> dict[Equation, bool]:
    """The decompositions to test, and for each whether its ties count as well as its zeros.

    A cut whose vectors go on to a later decomposition is left to the test of those vectors.
    """
    marks, flow = frozenset().union(*_uses(program, follows)), reach(program, follows)
    found = {site: False for site, use in marks if site and use is Use.SUMMED}
    return found | {
        site: True
        for site, use in marks
        if site and (use is Use.SINGLED or (use is Use.CUT and not flow.turns_another(site)))
    }
