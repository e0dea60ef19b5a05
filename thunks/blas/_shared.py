"""What the rules of several ops have in common."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from thunks._ops.op import Pullback
from thunks._rules import custom_vjp
from thunks._thunk import Thunk

Ruled = tuple[Array, Pullback]


def from_rule(rule: Callable[..., Ruled]) -> Callable[..., Array]:
    """The function whose value and pullback `rule` gives."""
    name = rule.__name__.strip("_").removesuffix("_rule")
    function = custom_vjp(functools.wraps(rule)(lambda *a, **k: rule(*a, **k)[0]), name=name)
    function.defrule(rule)
    return function


def _beta_c_rule(beta: Array, c: Array) -> Ruled:
    value = jnp.where(beta == 0, 0, beta * c)  # BLAS does not read c then, so it may hold NaN
    return value, lambda dy: (Thunk(lambda: dy * c), Thunk(lambda: beta * dy))


_beta_c = from_rule(_beta_c_rule)


def accumulate(y: Array, pullback: Pullback, beta: Array | None, c: Array | None) -> Ruled:
    """Adds β C to a value, and dβ = Σ dY ∘ C and dC = β dY to its cotangents."""
    if beta is None or c is None:
        return y, lambda dy: (*pullback(dy), None, None)
    _, rest = _beta_c_rule(beta, c)
    return y + _beta_c(beta, c), lambda dy: (*pullback(dy), *rest(dy))


def optional(beta: ArrayLike, c: ArrayLike | None) -> tuple[ArrayLike | None, str]:
    """`beta` as an operand. Without `c`, it affects neither the dtype nor the batch."""
    return None if c is None else beta, "11"
