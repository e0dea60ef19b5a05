"""The rule of a decomposition of which only the values are read.

Its second derivatives leave out the near pairs, which `_hessian` adds. With g the values' cotangent
and P = Vᴴ Ȧ V, the gradient is V diag(g) Vᴴ, and it changes by V (diag(ġ) + Γ ∘ P) Vᴴ, where Γ has
the quotients (gⱼ - gᵢ) / (wⱼ - wᵢ) (Lewis and Sendov, 2001). Forward mode has rules of its own,
since the transposes of tiny products are slow.
"""

import functools

import jax.numpy as jnp
from jax import Array

from thunks._base.flat import PyTree
from thunks._ops.op import Pullback
from thunks._rewrite._ties import _limits
from thunks._rewrite._ties._kinds import Arrays, Factors, factors
from thunks._rewrite._ties._sites import VALUES
from thunks._rules import custom_vjp
from thunks.linalg._common import diagonal
from thunks.linalg._decomposed import RULES

WIDTH = 2  # in units of √eps


def _without_near_pairs(kind: str, matrices: Arrays, basis: Arrays) -> Arrays:
    f = factors(kind, basis)
    if len(matrices) > 1:
        return f.dropping(matrices, _limits.widths(f.values, WIDTH))
    return [_values(matrices[0], f=f), *f[1:]]


for _kind in "eigh", "svd":
    RULES[_kind, VALUES] = functools.partial(_without_near_pairs, _kind)


def _moving(a: Array, f: Factors) -> Factors:
    """For the next order of derivative."""
    return type(f)(*f.dropping([a], _limits.widths(f.values, WIDTH)))


def _of_values(a: Array, da: Array, f: Factors) -> Array:
    return diagonal(_moving(a, f).changes([da])[0]).real


def _of_gradient(a: Array, g: Array, da: Array, dg: Array, f: Factors) -> Array:
    near, moving = f.ties(_limits.widths(f.values, WIDTH)), _moving(a, f)
    tables = zip(moving.changes([da]), f.gaps(g), f.gaps(moving.values), near)
    terms = [
        p * _limits.over(rise, jnp.where(m, 0, gap)).astype(p.dtype) for p, rise, gap, m in tables
    ]
    return moving.gradients(terms, dg, [], 1)[0]


@custom_vjp
def _values(a: Array, *, f: Factors) -> Array:
    return f.values


@_values.defrule
def _(a: Array, *, f: Factors) -> tuple[Array, Pullback]:
    return _values(a, f=f), lambda g: (_gradient(a, g, f=f),)


@_values.defjvp
def _(xs: PyTree, dxs: PyTree, *, f: Factors) -> tuple[Array, Array]:
    return _values(*xs, f=f), _of_values(xs[0], dxs[0], f)


@custom_vjp
def _gradient(a: Array, g: Array, *, f: Factors) -> Array:
    return f.from_diagonal(g)


# A Hessian is symmetric, so the pullback of a gradient is its change along the cotangent.
def _gradient_pullback(saved: tuple[Array, Array, Factors], e: Array) -> tuple[Array, Array]:
    a, g, f = saved
    return _of_gradient(a, g, e, jnp.zeros_like(g), f), _of_values(a, e, f)


_gradient.defvjp(lambda a, g, *, f: (_gradient(a, g, f=f), (a, g, f)), _gradient_pullback)


@_gradient.defjvp
def _(xs: PyTree, dxs: PyTree, *, f: Factors) -> tuple[Array, Array]:
    return _gradient(*xs, f=f), _of_gradient(xs[0], xs[1], dxs[0], dxs[1], f)
