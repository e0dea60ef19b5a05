"""Running a program that has just been traced, without tracing it again."""

from collections.abc import Sequence

import jax
from jax import Array

from thunks._compat import Jaxpr, eval_jaxpr
from thunks._compat.programs import bind, closed_like
from thunks._compat.traces import is_staging

SHORT = 64  # equations. So few cost no more to bind than one call


def replay(jaxpr: Jaxpr, operands: Sequence[Array]) -> list[Array]:
    """Its results. Where it will be compiled anyway, a long one is bound as one call.

    `jax.jit` would bind each equation again, so it only lends the parameters of an empty call.
    """
    if len(jaxpr.eqns) <= SHORT or jaxpr.effects or not jaxpr.outvars or not is_staging():
        return eval_jaxpr(jaxpr, (), *operands)

    @jax.jit
    def lazy(*xs: Array) -> list[Array]:
        return [jax.numpy.zeros(())] * len(jaxpr.outvars)

    with jax.disable_jit(False):
        call = jax.make_jaxpr(lazy)(*operands).eqns[-1]
    params = call.params | {"jaxpr": closed_like(call.params["jaxpr"], jaxpr, [])}
    return bind(call.replace(params=params), operands)
