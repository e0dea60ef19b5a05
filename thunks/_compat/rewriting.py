"""What `with_rules` assumes about jaxprs and jitted functions."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from thunks._base.functions import without_partial
from thunks._compat import Aval, ClosedJaxpr, Jaxpr, Literal, Primitive, eval_jaxpr, trace
from thunks._compat.jaxprs import is_foreign

Equation = Any
Program = Any  # a jaxpr, with or without its constants

# These run the jaxprs in their parameters, and are differentiated by differentiating them.
TRANSPARENT = {"jit", "closed_call", "remat2", "remat", "checkpoint", "shard_map"}
TRANSPARENT |= {"scan", "while", "cond", "custom_linear_solve"}

# This one traces its jaxpr afresh whenever it is bound, inside its mesh.
RETRACES = "shard_map"

# The names of JAX's factorizations and solves.
LINEAR_ALGEBRA = {p.name for p in vars(jax.lax.linalg).values() if isinstance(p, Primitive)}
LINEAR_ALGEBRA = (LINEAR_ALGEBRA | {"geqrf", "geqp3"}) - {"lu_pivots_to_permutation"}

# Before, the derivative of `cholesky_p` may read both triangles, although its value reads one.
CHOLESKY_MIRRORS_TANGENTS = jax.__version_info__ >= (0, 12)

_serial = itertools.count()


def afresh() -> Any:
    """A context in which `jit` has traced nothing yet."""
    return set_xla_metadata(thunks_trace=next(_serial))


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


class _Python(Primitive):
    """Not a primitive, but `eval_jaxpr` takes it for one."""

    multiple_results = True

    def __init__(self, run: Callable[..., Sequence[Any]]) -> None:
        super().__init__("python")
        self.bind = run  # type: ignore[method-assign]


def calling(eqn: Equation, run: Callable[..., Sequence[Any]], operands: Sequence[Any]) -> Equation:
    """An equation that `eval_jaxpr` evaluates as `run(*operands)`, in the context of `eqn`."""
    return eqn.replace(primitive=_Python(run), invars=list(operands), params={})


def has_own_rule(eqn: Equation) -> bool:
    return bool(eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")))


def hides_its_code(eqn: Equation) -> bool:
    """Whether it is a callback, a foreign call or another library's primitive, with no jaxpr."""
    module = getattr(without_partial(eqn.primitive.impl), "__module__", None) or ""
    is_known = module.partition(".")[0] in ("jax", "thunks")
    return (is_foreign(eqn) or not is_known) and not programs(eqn)


def as_weak_as(x: jax.Array, aval: Aval) -> jax.Array:
    """`x`, weakly typed if and only if `aval` is. That decides how it promotes later."""
    if jax.typeof(x).weak_type == aval.weak_type:
        return x
    return jax.lax.convert_element_type_p.bind(  # type: ignore[no-any-return]
        x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def retrace(program: Program, edited: Jaxpr) -> Program:
    """`program`, doing what evaluating `edited` does. That must bring no constants of its own."""
    original, consts = opened(program)
    count, variables = len(consts), [*original.constvars, *original.invars]
    jaxpr: Program
    jaxpr, new_consts = trace(
        lambda *xs: eval_jaxpr(edited, xs[:count], *xs[count:]),
        [v.aval for v in variables],
        prune=False,
    )
    if new_consts:
        raise TypeError(
            "with_rules: a replacement closes over a traced value, which cannot follow it into "
            "jit or control flow. Make the value an argument of the function that is replaced."
        )
    if Jaxpr is ClosedJaxpr:  # from JAX 0.12, one class serves for both
        jaxpr = ClosedJaxpr(jaxpr, consts)
    else:
        jaxpr = jaxpr.replace(constvars=jaxpr.invars[:count], invars=jaxpr.invars[count:])
    jaxpr = jaxpr.replace(debug_info=original.debug_info)
    return jaxpr if isinstance(program, Jaxpr) else ClosedJaxpr(jaxpr, consts)


def callee(eqn: Equation) -> Jaxpr | None:
    """The body of a call to a jitted function or to one with a `custom_jvp`."""
    key = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}.get(eqn.primitive.name)
    return opened(eqn.params[key])[0] if key else None


def source(jaxpr: Jaxpr) -> str:
    """As in "name at file:line". A transformed jaxpr keeps that of the function it came from."""
    return jaxpr.debug_info.func_src_info or ""


def argument_names(jaxpr: Jaxpr) -> Sequence[str]:
    """For each input, a path such as "params['w']", or "" where it is not known."""
    return jaxpr.debug_info.arg_names or [""] * len(jaxpr.invars)


def jit_facts(jitted: Any) -> tuple[str, bool, list[str]]:
    """Its source, whether JAX inlines it, and its static arguments that have no default."""
    info = jitted._jit_info
    inlined = info.inline is True or getattr(info.inline, "name", None) == "JAX_EARLY"
    parameters = info.fun_signature.parameters if info.fun_signature else {}
    optional = [key for key, p in parameters.items() if p.default is not inspect.Parameter.empty]
    static = info.static_argnames or [*map(str, info.static_argnums)]
    return info.fun_sourceinfo, inlined, [key for key in static if key not in optional]
