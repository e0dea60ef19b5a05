"""Turns the tracers that a function and its rules close over into operands of the call.

JAX may run a rule after the traces around its call have ended, when those tracers are dead. And a
staged `custom_jvp` would silently ignore their tangents, which as operands we can see and refuse.
"""

from collections.abc import Sequence

import jax

from thunks._base.flat import Arrays, Flat, Template
from thunks._compat import Tracer, eval_jaxpr, is_ref, trace
from thunks._compat.rules import allow_refs
from thunks._compat.traces import Fate, carries_tangent, fate_of, is_open
from thunks._rules._call import BoundCall
from thunks._rules._closures import tracers_in, variable_of


def capture(call: BoundCall, read: Sequence[Tracer] = ()) -> None:
    """Sets the call's `closure`, which begins with `read`.

    A tracer that is being differentiated is left where it is. If a rule uses it, JAX raises.
    """
    known = {*map(id, read)}
    found = [x for x in _closed_over(call, Fate.EVALUATED, Fate.STAGED) if id(x) not in known]
    call.closure, call.read = [*read, *(x for x in found if not is_ref(jax.typeof(x)))], len(read)
    call.avals += map(jax.typeof, call.closure)


def stage(call: BoundCall) -> Flat:
    """Captures a call that is being staged, and returns the function of all its operands.

    Tracing the function finds every tracer that it reads, also those that no search would.
    """
    count, (jaxpr, consts) = len(call.avals), trace(call.evaluate, call.avals, prune=False)
    template, read = Template.split(consts, lambda x: isinstance(x, Tracer))
    for x in read:
        # Its differentiation has stepped aside to run an enclosing rule.
        if not is_open(x) and carries_tangent(x):
            raise closure_error(call, x)
    call.jaxpr = jaxpr
    capture(call, read)

    def staged(*operands: jax.Array) -> Arrays:
        allow_refs(jaxpr)
        return eval_jaxpr(jaxpr, (), *template.fill(iter(operands[count:])), *operands[:count])

    return staged


def refuse_differentiated_closure(call: BoundCall) -> None:
    for tracer in _closed_over(call, Fate.DIFFERENTIATED):
        raise closure_error(call, tracer)


def closure_error(call: BoundCall, tracer: Tracer) -> TypeError:
    name = variable_of(tracer, _roots(call))
    value = f"`{name}`" if name else f"a value of type {jax.typeof(tracer).str_short()}"
    return TypeError(
        f"{call.name} closes over {value}, which is being differentiated, and its rule cannot give "
        "that a cotangent. Pass it as an argument, or apply jax.lax.stop_gradient to it first."
    )


def _closed_over(call: BoundCall, *fates: Fate) -> list[Tracer]:
    return [x for x in tracers_in(_roots(call)) if is_open(x) and fate_of([x]) in fates]


def _roots(call: BoundCall) -> list[object]:
    statics = (x for a in call.arguments for x in a.template.rest)
    return [call.fun, call.reverse, call.forward, *statics]
