"""The transpose, side and triangle flags.

Each is a cheap linear change of an operand that JAX differentiates by itself, so a rule is
written for one case only.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array


def letter(name: str, argument: str, value: Any, choices: str = "NTC") -> str:
    """A flag in upper case."""
    if not isinstance(value, str) or value.upper() not in list(choices):
        options = ", ".join(map(repr, choices))
        raise ValueError(f"{name}: {argument} is {value!r}. Choose from {options}.")
    return value.upper()


def boolean(name: str, argument: str, value: Any) -> bool:
    """Refuses the likes of `lower="U"`, which would count as true."""
    if value not in (True, False):
        raise ValueError(f"{name}: {argument} is {value!r}. Choose True or False.")
    return bool(value)


def axes(letters: str, trans: str) -> str:
    """The axes of a matrix that has the axes `letters` once it is oriented."""
    return letters if trans == "N" else letters[::-1]


def orient(a: Array, trans: str) -> Array:
    """BLAS's op(a)."""
    return a if trans == "N" else a.mT if trans == "T" else a.mT.conj()


def adjoint(a: Array, hermitian: bool = True) -> Array:
    return orient(a, "C" if hermitian else "T")


def triangle(a: Array, lower: bool, *, strict: bool = False) -> Array:
    return jnp.tril(a, -strict) if lower else jnp.triu(a, int(strict))


def identity_like(a: Array) -> Array:
    """An identity matrix that broadcasts against `a`."""
    return jnp.eye(a.shape[-1], dtype=a.dtype).reshape((1,) * (a.ndim - 2) + (a.shape[-1],) * 2)


def triangular(a: Array, lower: bool, unit_diagonal: bool) -> Array:
    """The full matrix that one triangle of `a` stands for."""
    return (
        triangle(a, lower, strict=True) + identity_like(a) if unit_diagonal else triangle(a, lower)
    )


def mirror(a: Array, lower: bool, hermitian: bool = True) -> Array:
    """The full symmetric or Hermitian matrix that one triangle of `a` stands for."""
    if hermitian and jnp.iscomplexobj(a):
        a = jnp.where(identity_like(a) != 0, a.real.astype(a.dtype), a)
    # Not `where(tri, a, a.T)`: at n = 2048 that stalls the compiler of JAX 0.10 for minutes.
    return triangle(a, lower) + adjoint(triangle(a, lower, strict=True), hermitian)
