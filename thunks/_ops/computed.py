"""Gives a derivative to a value that a kernel has already computed."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from jax import lax

from thunks._ops.op import Pullback
from thunks._rules import custom_vjp

P = ParamSpec("P")
Value = TypeVar("Value")


def computed(
    rule: Callable[Concatenate[Value, P], Pullback],
) -> Callable[Concatenate[Value, P], Value]:
    """Turns `rule(y, *args)`, which returns a pullback, into `f(y, *args)`, which returns `y`.

    The caller has computed `y` from `args` with no derivative, and `f` gives it the rule's. Inside
    the rule, `y` has that derivative too, so the rule holds at every order. Keyword arguments are
    options, as for `custom_vjp`.
    """

    @custom_vjp(name=rule.__name__.lstrip("_"))
    def attach(*args: object, value: Value, **options: object) -> Value:
        return value

    @attach.defrule
    def _(*args: object, value: Value, **options: object) -> tuple[Value, Pullback]:
        y = attach(*args, value=value, **options)
        return y, rule(y, *args, **options)  # type: ignore[arg-type]

    @functools.wraps(rule)
    def f(y: Value, /, *args: P.args, **options: P.kwargs) -> Value:
        return attach(*args, value=lax.stop_gradient(y), **options)

    return f
