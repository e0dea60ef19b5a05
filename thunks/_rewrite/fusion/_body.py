"""A loop's body as a fused call."""

import functools
from collections.abc import Callable

import jax
from jax import Array

from thunks._base.flat import Arrays, Flat, select
from thunks._compat import eval_jaxpr
from thunks._jaxprs import Equation, Program
from thunks._jaxprs.dividing import among, divided, flattened, only, reached
from thunks._rewrite.fusion._choice import gains_by_fusion, is_small, makes_a_matrix
from thunks._rewrite.fusion._primitive import call
from thunks._rewrite.fusion._unbatching import element_of

Evaluate = Callable[..., Arrays]  # takes a program, and then its arguments


def fusion_of(body: Program, consts: int, evaluate: Evaluate) -> Flat | None:
    """What `evaluate` does with the body, fused, if that gains. Its first inputs are constant."""
    if gains_by_fusion(body):
        return functools.partial(_fused, functools.partial(evaluate, body), consts)
    if (element := element_of(body)) and gains_by_fusion(element.program):
        one = element.squeezed(functools.partial(evaluate, element.program))
        fused = functools.partial(_fused, one, consts)
        return jax.vmap(fused, tuple(element.inputs), list(element.results))
    return None


def _fused(f: Flat, consts: int, *xs: Array) -> Arrays:
    """Matrices that are made of the constants alone stay outside, where JAX may hoist them.

    So does what reads a large array. A `vmap` may transpose an operand of the call, and JAX would
    then store that for each step.
    """
    jaxpr, closed_over = flattened(f, [*map(jax.typeof, xs)])
    args = [*closed_over, *xs]
    changing = reached(jaxpr, [i >= len(closed_over) + consts for i in range(len(args))])

    def stays_outside(eqn: Equation) -> bool:
        is_constant = not any(among(eqn.invars, changing))
        return (is_constant and makes_a_matrix(eqn)) or not all(
            is_small(v.aval) for v in eqn.invars
        )

    head, tail = divided(jaxpr, [False] * len(args), stays_outside)
    head, read = only(head, [True] * len(head.outvars))
    operands = [*eval_jaxpr(head, (), *select(args, read)), *args]
    return call(tail, operands, [False] * len(operands), None)
