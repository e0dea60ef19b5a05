"""What a rule may say about an equation."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from thunks._jaxprs import Atom, Equation, Function

Producers = Mapping[Atom, Equation]  # the equation that gives each variable its value


class Verdict(NamedTuple):
    """Without `find`, the equation stays, for the `reason` given.

    `find()` runs in the equation's context. It returns the replacement, a function of `operands`,
    or the reason why there is none after all, which is empty if it is not worth a report.
    """

    name: str
    reason: str
    find: Callable[[], Function | str] | None = None
    operands: Sequence[Atom] | None = None  # if not the equation's. Then `find` must succeed


Rule = Callable[[Equation, Producers], Verdict | None]
