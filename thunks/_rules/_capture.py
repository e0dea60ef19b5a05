"""Making operands of the tracers that a function and its rules close over.

JAX may run a rule after the traces around its call have ended, when those tracers are dead. And a
staged `custom_jvp` would silently ignore their tangents, which as operands we can see and refuse.
"""

import dataclasses
from collections.abc import Sequence

import jax

from thunks._base.flat import Arrays, Flat, Template
from thunks._compat import Jaxpr, Tracer, eval_jaxpr, is_ref, trace
from thunks._compat.rules import allow_refs
from thunks._compat.traces import Fate, carries_tangent, fate_of, is_open
from thunks._rules._call import BoundCall
from thunks._rules._closures import tracers_in, variable_of


def capture(call: BoundCall, read: Sequence[Tracer] = ()) -> BoundCall:
    """The call with its `closure`, which begins with `read`.

    A tracer that is being differentiated is left where it is. If a rule uses it, JAX raises.
    """
    closure, known = [*read], {*map(id, read)}
    for x in tracers_in(_roots(call)):
        if id(x) in known or not is_open(x) or is_ref(jax.typeof(x)) or _is_differentiated(x):
            continue
        closure.append(x)
    if not closure:
        return call
    avals = [*call.avals, *map(jax.typeof, closure)]
    return dataclasses.replace(call, avals=avals, closure=tuple(closure), read=len(read))


def stage(call: BoundCall, evaluate: Flat) -> tuple[BoundCall, Flat, Jaxpr]:
    """Captures a call that is being staged, and gives `evaluate` of its new operands, and a jaxpr.

    Tracing the function finds every tracer that it reads, also those that no search would.
    """
    jaxpr, consts = trace(evaluate, call.avals, prune=False)
    template, read = Template.split(consts, lambda x: isinstance(x, Tracer))
    for x in read:
        # Its differentiation has stepped aside to run an enclosing rule.
        if not is_open(x) and carries_tangent(x):
            raise closure_error(call, x)
    count = len(call.avals)

    def staged(*operands: jax.Array) -> Arrays:
        allow_refs(jaxpr)
        return eval_jaxpr(jaxpr, (), *template.fill(iter(operands[count:])), *operands[:count])

    return capture(call, read), staged, jaxpr


def differentiated_in_closure(call: BoundCall) -> Tracer | None:
    return next((x for x in tracers_in(_roots(call)) if is_open(x) and _is_differentiated(x)), None)


def closure_error(call: BoundCall, tracer: Tracer) -> TypeError:
    name = variable_of(tracer, _roots(call))
    value = f"`{name}`" if name else f"a value of type {jax.typeof(tracer).str_short()}"
    return TypeError(
        f"{call.name} closes over {value}, which is being differentiated, and its rule cannot give "
        "that a cotangent. Pass it as an argument, or apply jax.lax.stop_gradient to it first."
    )


def _roots(call: BoundCall) -> list[object]:
    statics = (x for a in call.arguments for x in a.template.rest)
    return [call.fun, *(call.reverse or ()), *(call.forward or ()), *statics]


def _is_differentiated(tracer: Tracer) -> bool:
    return fate_of([tracer]) is Fate.DIFFERENTIATED
