"""Both modes of an elementwise function, from its partial derivatives."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from thunks._compat import SymbolicZero
from thunks._functions import accepted, name_of, signature_of
from thunks._rules._cotangents import Pullback, missing_derivative
from thunks._rules._custom_vjp import custom_vjp
from thunks._thunk import Thunk, force

P = ParamSpec("P")
R = TypeVar("R")


def scalar_rule(f: Callable[P, R], *partials: Callable[..., Any] | None) -> custom_vjp[P, R]:
    """An elementwise function with rules for both modes, from one partial for each argument.

    Only the partials of the arguments being differentiated are computed. Arguments may broadcast.

    Args:
        f: The function. Its keyword-only options also go to each partial that names them.
        *partials: Each is a function `(y, *args)` of the value and the arguments that returns the
            derivative, shaped like `y`. It may also be, or return, `None` for zero or
            `not_implemented(...)`.

    >>> power = thunks.scalar_rule(
    ...     jnp.power, lambda y, x, p: p * x ** (p - 1), lambda y, x, p: y * jnp.log(x)
    ... )
    >>> print(jax.jacfwd(power)(-2.0, 2.0))
    -4.0
    """
    function = custom_vjp(f)
    name = name_of(f)
    for i, partial in enumerate(partials):
        if partial is not None and not callable(partial):
            raise TypeError(
                f"scalar_rule: partial {i} of {name} is {partial!r}. Pass a function of "
                "(y, *args), None or not_implemented(...)."
            )

    def checked(args: tuple[Any, ...]) -> range:
        if len(args) != len(partials):
            raise TypeError(
                f"scalar_rule: {name} takes {len(args)} positional arguments, but has "
                f"{len(partials)} partials. Give one for each, with None for a zero."
            )
        return range(len(args))

    def slope(i: int, y: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        partial = partials[i]
        if partial is None or isinstance(partial, Thunk):
            return force(partial)
        return force(partial(y, *args, **accepted(partial, options)))

    @function.defrule
    def reverse(*args: Any, **options: Any) -> tuple[R, Pullback]:
        y = function(*args, **options)

        def cotangent(i: int, dy: Any) -> Any:
            if (slopes := slope(i, y, args, options)) is None:
                return None
            return _total(jax.tree.leaves(jax.tree.map(operator.mul, dy, slopes)))

        return y, lambda dy: [Thunk(functools.partial(cotangent, i, dy)) for i in checked(args)]

    @function.defjvp(symbolic_zeros=True)
    def forward(args: tuple[Any, ...], dxs: tuple[Any, ...], **options: Any) -> tuple[R, Any]:
        y = function(*args, **options)
        terms = []
        for i in checked(args):
            if type(dxs[i]) is not SymbolicZero and dxs[i] is not None:
                try:
                    slopes = slope(i, y, args, options)
                except NotImplementedError as error:
                    label = [*signature_of(f).parameters, *[f"args[{i}]"] * len(args)][i]
                    raise missing_derivative(name, label, error) from error
                if slopes is not None:
                    terms.append(jax.tree.map(functools.partial(operator.mul, dxs[i]), slopes))
        return y, jax.tree.map(_tangent_of, y, *terms)

    return function


def _total(terms: Any) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _tangent_of(y: jax.Array, *terms: jax.Array) -> Any:
    if not terms:
        return SymbolicZero(jax.typeof(y).to_tangent_aval())
    dy = _total(terms)
    return jnp.broadcast_to(dy if jnp.iscomplexobj(y) else jnp.real(dy), jnp.shape(y))
