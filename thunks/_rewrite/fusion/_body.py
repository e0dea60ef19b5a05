"""A loop's body as a fused call."""

import functools
from collections.abc import Callable

import jax
from jax import Array

from thunks._base.flat import Arrays, Flat, select
from thunks._compat import eval_jaxpr
from thunks._jaxprs import Program
from thunks._jaxprs.dividing import divided, flattened, only
from thunks._rewrite.fusion._choice import gains_by_fusion, makes_a_matrix
from thunks._rewrite.fusion._primitive import call
from thunks._rewrite.fusion._unbatching import element_of

Evaluate = Callable[..., Arrays]  # takes a program, and then its arguments


def fusion_of(body: Program, consts: int, evaluate: Evaluate) -> Flat | None:
    """What `evaluate` does with the body, fused, if that gains. Its first inputs are constant."""
    if gains_by_fusion(body):
        return functools.partial(_fused, functools.partial(evaluate, body), consts)
    if (element := element_of(body)) and gains_by_fusion(element.program):
        one = functools.partial(evaluate, element.program)
        return element.mapped(functools.partial(_fused, one, consts))
    return None


def _fused(f: Flat, consts: int, *xs: Array) -> Arrays:
    """Matrices that are made of the constants alone stay outside, where JAX may hoist them."""
    jaxpr, closed_over = flattened(f, [*map(jax.typeof, xs)])
    args = [*closed_over, *xs]
    changes = [i >= len(closed_over) + consts for i in range(len(args))]
    head, tail = divided(jaxpr, changes, makes_a_matrix)
    head, read = only(head, [True] * len(head.outvars))
    operands = [*eval_jaxpr(head, (), *select(args, read)), *args]
    return call(tail, operands, [False] * len(operands), None)
