"""Differentiates an elementwise function by way of its partial derivatives."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from thunks._base.flat import Arrays, PyTree
from thunks._base.functions import Function, Options, accepted, name_of, signature_of
from thunks._compat import SymbolicZero, flatten
from thunks._rules._cotangents import Pullback, missing_derivative
from thunks._rules._custom_vjp import custom_vjp
from thunks._thunk import Thunk, force

P = ParamSpec("P")
R = TypeVar("R")


def scalar_rule(f: Callable[P, R], *partials: Function | None) -> custom_vjp[P, R]:
    """Makes an elementwise function differentiable, given its partial derivatives.

    The result works in forward and reverse mode, and its arguments may broadcast. A partial is
    computed only if its argument is being differentiated.

    Args:
        f: The function. If a partial has a parameter with the name of one of its keyword-only
            options, the partial gets that option.
        *partials: One for each positional argument. `partial(y, *args)` takes the value and the
            arguments, and returns the derivative in a shape that broadcasts to the value's. Give
            or return `None` for zero, and `not_implemented(...)` for one that you have not derived.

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

    def checked(args: Arrays) -> range:
        if len(args) != len(partials):
            raise TypeError(
                f"scalar_rule: {name} takes {len(args)} positional arguments, but has "
                f"{len(partials)} partials. Give one for each, with None for a zero."
            )
        return range(len(args))

    def slope(i: int, y: PyTree, args: Arrays, options: Options) -> PyTree:
        partial = partials[i]
        if partial is not None and not isinstance(partial, Thunk):
            partial = partial(y, *args, **accepted(partial, options))
        if (slopes := force(partial)) is not None:
            _check_shapes(name, label(i), slopes, y, args[i])
        return slopes

    def label(i: int) -> str:
        return [*signature_of(f).parameters, *[f"args[{i}]"] * (i + 1)][i]

    @function.defrule
    def reverse(*args: PyTree, **options: PyTree) -> tuple[R, Pullback]:
        y = function(*args, **options)

        def cotangent(i: int, dy: PyTree) -> PyTree:
            if (slopes := slope(i, y, args, options)) is None:
                return None
            terms = jax.tree.leaves(jax.tree.map(_times, dy, slopes))
            return _total([_summed_to(jnp.shape(args[i]), t) for t in terms]) if terms else None

        return y, lambda dy: [Thunk(functools.partial(cotangent, i, dy)) for i in checked(args)]

    @function.defjvp(symbolic_zeros=True)
    def forward(args: Arrays, dxs: Arrays, **options: PyTree) -> tuple[R, PyTree]:
        y = function(*args, **options)
        terms = []
        for i in checked(args):
            if type(dxs[i]) is not SymbolicZero and dxs[i] is not None:
                try:
                    slopes = slope(i, y, args, options)
                except NotImplementedError as error:
                    raise missing_derivative(name, label(i), error) from error
                if slopes is not None:
                    terms.append(jax.tree.map(functools.partial(_times, dxs[i]), slopes))
        return y, jax.tree.map(_tangent_of, y, *terms)

    return function


def _check_shapes(name: str, label: str, slopes: PyTree, y: PyTree, x: PyTree) -> None:
    """Refuses a partial that is larger than the value, which would be broadcast and summed."""
    if flatten(slopes)[1] != flatten(y)[1]:
        raise TypeError(
            f"{name}: the partial for `{label}` has structure {jax.tree.structure(slopes)}. Give "
            f"it the value's, {jax.tree.structure(y)}, with 0 for a part that is zero."
        )
    for slope, shape in zip(jax.tree.leaves(slopes), map(jnp.shape, jax.tree.leaves(y))):
        if not _broadcasts(jnp.shape(slope), shape):
            raise ValueError(
                f"{name}: the partial for `{label}` has shape {jnp.shape(slope)}, but must have "
                f"the value's shape {shape} or one that broadcasts to it. Return one derivative "
                "for each element of the value."
            )
        if not _is_zero(slope) and not _broadcasts(jnp.shape(x), shape):
            raise ValueError(
                f"{name}: `{label}` has shape {jnp.shape(x)} and the value has shape {shape}, so "
                "the function is not elementwise. Use custom_vjp in place of scalar_rule."
            )


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(m in (1, n) for m, n in zip(shape[::-1], to[::-1]))


def _is_zero(slope: ArrayLike) -> bool:
    return isinstance(slope, int | float) and slope == 0


def _times(d: jax.Array, slope: ArrayLike) -> jax.Array | None:
    return None if _is_zero(slope) else d * slope


def _summed_to(shape: tuple[int, ...], term: jax.Array) -> jax.Array:
    """Sums one output's term. Adding the terms first would repeat those of smaller outputs."""
    extra = term.ndim - len(shape)
    axes = [i for i, n in enumerate(term.shape) if i < extra or shape[i - extra] != n]
    return term.sum(tuple(axes)).reshape(shape) if axes else term


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _tangent_of(y: jax.Array, *parts: jax.Array | None) -> PyTree:
    if not (terms := [part for part in parts if part is not None]):
        return SymbolicZero(jax.typeof(y).to_tangent_aval())
    dy = _total(terms)
    return jnp.broadcast_to(dy if jnp.iscomplexobj(y) else jnp.real(dy), jnp.shape(y))
