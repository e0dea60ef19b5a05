"""What a rule may say about an equation."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from thunks._jaxprs import Atom, Equation, Function

Producers = Mapping[Atom, Equation]  # the equation that gives each variable its value


class Trait(enum.Flag):
    """What may rule a replacement out in some places."""

    NONE = 0
    FUSIBLE = enum.auto()  # it is only faster, and a fused call is faster still
    NOT_TRANSPOSABLE = enum.auto()  # what it replaces may be applied to a tangent, but it may not


class Verdict(NamedTuple):
    """Without `find`, the equation stays, for the `reason` given.

    `find()` runs in the equation's context. It returns the replacement, a function of `operands`,
    or the reason why there is none after all, which is empty if it is not worth a report.
    """

    name: str
    reason: str
    find: Callable[[], Function | str] | None = None
    operands: Sequence[Atom] | None = None  # if not the equation's. Then `find` must succeed
    traits: Trait = Trait.NONE
    otherwise: "Verdict | None" = None  # for a place that rules this one out


Rule = Callable[[Equation, Producers], Verdict | None]
