"""What `with_rules` assumes about jaxprs and jitted functions."""

from collections.abc import Callable, Sequence
from typing import Any

from thunks._compat import ClosedJaxpr, Jaxpr

Equation = Any
Program = Any  # a jaxpr, with or without its constants

# These run the jaxprs in their parameters, and are differentiated by differentiating them.
TRANSPARENT = {"jit", "closed_call", "remat2", "remat", "checkpoint", "shard_map"}
TRANSPARENT |= {"scan", "while", "cond", "custom_linear_solve"}


def opened(program: Program) -> tuple[Jaxpr, Sequence[Any]]:
    jaxpr: Program = getattr(program, "jaxpr", program)
    return jaxpr, getattr(program, "consts", ())


def map_programs(f: Callable[[Program], Any], value: Any) -> Any:
    """An equation's parameters, with `f` applied to each jaxpr in them."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return f(value)
    if isinstance(value, dict):
        return {key: map_programs(f, x) for key, x in value.items()}
    if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
        parts = [map_programs(f, x) for x in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def programs(eqn: Equation) -> list[Program]:
    found: list[Program] = []
    map_programs(found.append, eqn.params)
    return found


def callee(eqn: Equation) -> Jaxpr | None:
    """The body of a call to a jitted function or to one with a `custom_jvp`."""
    key = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(eqn.primitive.name)
    return opened(eqn.params[key])[0] if key else None


def source(jaxpr: Jaxpr) -> str:
    """As in "name at file:line". A transformed jaxpr keeps that of the function it came from."""
    return jaxpr.debug_info.func_src_info or ""
