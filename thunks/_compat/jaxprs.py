"""Reading a jaxpr: what its calls stand for, and the same program in double precision."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from thunks._compat import ClosedJaxpr, Jaxpr, Literal, apply_equation, jaxprs_in_params, trace

Equation = Any
Apply = Callable[[Equation, list[Any]], Sequence[Any]]

# The parameter that holds what each call computes. The others say how to transform it.
_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_DEFINED_IN_JAX = "thunks_derivative", "thunks_forward"  # their `impl` can be traced
_READ_BITS = {"frexp": jnp.frexp, "signbit": jnp.signbit}  # their traces fit only one precision
_FOREIGN = "callback", "ffi_call", "pallas_call", "thunks_memoize"


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from equations(body)


def is_foreign(eqn: Equation) -> bool:
    """Whether its results come from code that JAX cannot run in another precision."""
    return bool(eqn.outvars) and any(word in eqn.primitive.name for word in _FOREIGN)


def is_callback(eqn: Equation) -> bool:
    return "callback" in eqn.primitive.name


def called_back(parameter: object) -> object:
    """The user's function, if this is the parameter of a callback that holds it."""
    return getattr(parameter, "callback_func", None)


def is_checkpoint(eqn: Equation) -> bool:
    return bool(eqn.primitive.name.startswith(("remat", "checkpoint")))


def repeats(eqn: Equation) -> int:
    """How often it runs its body, as far as that is known."""
    return eqn.params["length"] if eqn.primitive.name == "scan" else 1


class Walker:
    """Runs a jaxpr with `apply` for each equation, and steps inside those that are calls."""

    def __init__(self, apply: Apply) -> None:
        self._apply = apply
        self._traced: dict[Equation, tuple[Jaxpr, list[Any]]] = {}

    def __call__(self, program: Any, *args: Any) -> list[Any]:
        jaxpr, consts = (
            (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, ())
        )
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(v: Any) -> Any:
            if not isinstance(v, Literal):
                return values[v]
            aval: Any = v.aval
            return np.asarray(v.val, aval.dtype)

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self._step(eqn, [*map(read, eqn.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _step(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name == "jit" and params["name"] in _READ_BITS and _has_bitcast(params["jaxpr"].jaxpr):
            ys = jax.tree.leaves(_READ_BITS[params["name"]](*map(_promote, operands)))
            is_float = {jnp.issubdtype(v.aval.dtype, jnp.floating) for v in eqn.outvars}
            return [y for y in ys if jnp.issubdtype(y.dtype, jnp.floating) in is_float]  # if used
        if name in _BODIES:
            return self(params[_BODIES[name]], *operands)
        if name == "custom_linear_solve":  # its operands: the constants of four functions, then b
            counts = params["const_lengths"]
            consts = operands[counts.matvec + counts.vecmat :][: counts.solve]
            return self(params["jaxprs"].solve, *consts, *operands[sum(counts) :])
        if name in _DEFINED_IN_JAX:
            if eqn not in self._traced:
                impl = functools.partial(eqn.primitive.impl, **params)
                self._traced[eqn] = trace(impl, [v.aval for v in eqn.invars])
            jaxpr, consts = self._traced[eqn]
            return self(jaxpr, *consts, *operands)
        return self._apply(eqn, operands)


def _has_bitcast(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name == "bitcast_convert_type" for eqn in equations(jaxpr))


def in_double(jaxpr: Any, *args: Any) -> list[Any]:
    """Evaluates `jaxpr` with every floating-point type replaced by its double. Needs 64-bit mode.

    Raises `TypeError` if a part of it keeps its own precision.
    """
    return [*map(_promote, Walker(_apply_in_double)(jaxpr, *map(_promote, args)))]


def double(dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def _promote(x: Any) -> Any:
    dtype = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
    return x if double(dtype) == dtype else x.astype(double(dtype))


def _apply_in_double(eqn: Equation, operands: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if name == "reduce_precision":
        return operands
    if name == "bitcast_convert_type" and jnp.issubdtype(operands[0].dtype, jnp.integer):
        return [*map(_promote, apply_equation(eqn, operands))]  # random bits: the same draws
    if is_foreign(eqn) or name == "bitcast_convert_type":
        raise TypeError(f"{name} cannot run in double precision")
    params = {key: _parameter_in_double(p) for key, p in eqn.params.items()}
    return apply_equation(eqn, [*map(_promote, operands)], params)


def _parameter_in_double(p: Any) -> Any:
    if isinstance(p, np.dtype):
        return double(p)
    if isinstance(p, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return None
    if type(p) is tuple:
        return tuple(map(_parameter_in_double, p))
    if isinstance(p, Jaxpr | ClosedJaxpr):
        types = [jax.ShapeDtypeStruct(a.shape, double(a.dtype)) for a in p.in_avals]
        body = jax.make_jaxpr(functools.partial(in_double, p))(*types)
        return body if isinstance(p, ClosedJaxpr) else body.jaxpr
    return p


def lacks_forward_mode(error: Exception) -> bool:
    """Whether JAX says that a `jax.custom_vjp` has no forward mode."""
    return "custom_vjp function" in str(error)


def lacks_derivative(error: Exception) -> bool:
    """Whether JAX says that a derivative does not exist, rather than that a rule failed."""
    phrases = "do not support JVP", "Reverse-mode differentiation does not work"
    return lacks_forward_mode(error) or any(phrase in str(error) for phrase in phrases)
