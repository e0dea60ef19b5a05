"""Gives a derivative to a value that a kernel has already computed."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from jax import lax

from thunks._ops.op import Pullback
from thunks._rules import custom_vjp, implicit

P = ParamSpec("P")
Value = TypeVar("Value")


def computed(
    rule: Callable[Concatenate[Value, P], Pullback],
) -> Callable[Concatenate[Value, P], Value]:
    """Turns `rule(y, *args)`, which returns a pullback, into `f(y, *args)`, which returns `y`.

    The caller has computed `y` from `args` with no derivative, and `f` gives it the rule's. Inside
    the rule, `y` has that derivative too, so the rule holds at every order. Keyword arguments are
    options, as for `custom_vjp`. Do not use `f` on a cotangent in a pullback: forward mode
    transposes the pullback, and must see how `y` was computed.
    """

    attach = custom_vjp(_returning_value(rule))

    @attach.defrule
    def _(*args: object, value: Value, **options: object) -> tuple[object, Pullback]:
        y = attach(*args, value=value, **options)
        return y, rule(y, *args, **options)  # type: ignore[arg-type]

    return _value_first(attach)


def computed_root(
    linear_solve: Callable[..., Value],
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """`computed` for a value that solves an equation, which is all the rule that it needs.

    Turns `residual(x, *args)` into `f(x, *args)`, which returns `x`. `linear_solve` is as for
    `implicit`, and may also name `value`, which is `x`.
    """
    return lambda residual: _value_first(
        implicit(_returning_value(residual), residual, linear_solve=linear_solve, check=False)
    )


def _returning_value(model: Callable[..., object]) -> Callable[..., object]:
    """A function with the name and the later arguments of `model`, for errors and `explain`."""

    def f(*args: object, value: object, **options: object) -> object:
        return value

    given = [*inspect.signature(model).parameters.values()][1:]
    arguments = [p for p in given if p.kind is not p.KEYWORD_ONLY]
    options = [*inspect.signature(f).parameters.values()][1:]
    f.__name__ = model.__name__.lstrip("_")
    f.__signature__ = inspect.Signature([*arguments, *options])  # type: ignore[attr-defined]
    return f


def _value_first(f: Callable[..., object]) -> Callable[..., Any]:
    return lambda y, /, *args, **options: f(*args, value=lax.stop_gradient(y), **options)
