"""Making programs from Python functions, and binding equations with other programs in them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax import Array

from thunks._base.flat import Template
from thunks._compat import Aval, Jaxpr, Tracer, eval_jaxpr, trace
from thunks._compat.programs import (
    Body,
    Equation,
    Program,
    bind,
    bind_shard_map,
    bind_with_rules,
    closed_like,
    context,
    opened,
)
from thunks._compat.traces import is_staging
from thunks._jaxprs._table import map_programs

R = TypeVar("R")


class TracedCall(NamedTuple, Generic[R]):
    jaxpr: Jaxpr
    operands: list[Array]  # every array that the call read, from its arguments or anywhere else
    template: Template

    def result(self, ys: Sequence[Array]) -> R:
        """What the function returns, given the results of the jaxpr."""
        return self.template.fill(iter(ys))


def trace_call(f: Callable[..., R], /, *args: Any, **kwargs: Any) -> TracedCall[R]:
    """Traces `f(*args, **kwargs)`, whose arguments and results may be any Python objects.

    The arguments reach `f` as they are, so those that are concrete stay concrete.
    """
    templates: list[Template] = []

    def call() -> list[Array]:
        template, traced = Template.split(f(*args, **kwargs), lambda x: isinstance(x, Tracer))
        templates.append(template)
        return traced

    jaxpr, operands = trace(call, [], prune=False)
    return TracedCall(jaxpr, operands, templates.pop())


class ClosesOverTracer(TypeError):
    """A new body reads a traced value that is not among its arguments."""


def retrace(program: Program, body: Body, avals: Sequence[Aval] | None = None) -> Program:
    """`body` as a program that can take the place of `program`, by default at the same types."""
    old, old_consts = opened(program)
    avals = [v.aval for v in old.invars] if avals is None else avals
    jaxpr, consts = trace(body, avals, prune=False)
    if any(isinstance(x, Tracer) for x in consts):
        raise ClosesOverTracer("The new body of a call closes over a traced value.")
    if consts and not old_consts:  # most primitives have no place for constants, but `jit` has
        holder = jax.jit(functools.partial(eval_jaxpr, jaxpr, (), *consts))
        jaxpr, consts = trace(holder, avals, prune=False)
    return closed_like(program, jaxpr, consts)


def apply(
    eqn: Equation, operands: Sequence[Array], bodies: Sequence[Body | Program] | None = None
) -> list[Array]:
    """Binds the equation to these operands, in its own context.

    `bodies` take the places of its `programs`, and it keeps its other parameters. Each has the
    types of the one that it replaces, except that a checkpoint's may have any results.
    """
    with context(eqn):
        if bodies is None:
            return bind(eqn, operands)
        if is_traced_when_bound(eqn) and not isinstance(bodies[0], Program):
            return bind_shard_map(eqn, operands, bodies[0])
        remaining = iter(bodies)

        def substitute(program: Program) -> Program:
            body = next(remaining)
            return body if isinstance(body, Program) else retrace(program, body)

        return bind(eqn.replace(params=map_programs(substitute, eqn.params)), operands)


def apply_with_rules(
    eqn: Equation,
    operands: Sequence[Array],
    body: Program,
    run: Callable[[TracedCall[object]], Sequence[Array]],
) -> list[Array]:
    """Binds a `custom_jvp` or a `custom_vjp` with another body, and keeps its rules.

    When JAX calls a rule, that call is traced and given to `run`. Outside `jit` and control flow it
    is not, since a backward rule may then read the values of its arrays.
    """

    def wrap(rule: Callable[..., object], *args: object) -> object:
        if not is_staging():
            return rule(*args)
        call = trace_call(rule, *args)
        return call.result(run(call))

    changed = eqn.replace(params=map_programs(lambda _: body, eqn.params))
    with context(eqn):
        return bind_with_rules(changed, operands, wrap)


def is_traced_when_bound(eqn: Equation) -> bool:
    """Whether its body can only be traced inside its mesh, so by `apply` and not by `retrace`."""
    return eqn.primitive.name == "shard_map"
