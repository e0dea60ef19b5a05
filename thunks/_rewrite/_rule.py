"""What a rule may say about an equation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from thunks._compat.rewriting import Equation

Producers = Mapping[Any, Equation]  # the equation that gives each variable its value


class Verdict(NamedTuple):
    """Without `find`, the equation stays, for the `reason` given.

    `find()` runs in the equation's context. It returns the replacement, a function of `operands`,
    or the reason why there is none after all, which is empty if it is not worth a report.
    """

    name: str
    reason: str
    find: Callable[[], Callable[..., Any] | str] | None = None
    operands: Sequence[Any] | None = None  # by default, the equation's


Rule = Callable[[Equation, Producers], Verdict | None]
