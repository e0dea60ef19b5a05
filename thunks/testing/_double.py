"""Runs a traced program in double precision, so that rounding hides no fault."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from thunks import _jaxprs as jaxprs
from thunks._compat import Aval, Literal, trace
from thunks._jaxprs import Atom, Call, Equation, Program, Solve

_DEFINED_IN_JAX = "thunks_derivative", "thunks_forward"  # their `impl` can be traced
_READ_BITS = {"frexp": jnp.frexp, "signbit": jnp.signbit}  # their traces fit only one precision


def in_double(program: Program, *args: Array) -> list[Array]:
    """Evaluates it with every floating-point type replaced by its double. Needs 64-bit mode.

    Raises `TypeError` if a part of it keeps its own precision.
    """
    return [*map(_promote, jaxprs.interpret(program, [*map(_promote, args)], _step, _constant))]


def double_type(aval: Aval) -> Aval:
    return aval.update(dtype=_double(aval.dtype), weak_type=False)


def _double(dtype: DTypeLike) -> DTypeLike:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def _promote(x: Array) -> Array:
    dtype = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
    return x if _double(dtype) == dtype else x.astype(_double(dtype))


def _constant(atom: Atom, value: Array) -> Array:
    """A literal may hold more digits than its type, which the original program never saw."""
    dtype = atom.aval.dtype
    return np.asarray(value, dtype) if isinstance(atom, Literal) else value  # type: ignore[return-value]


def _step(eqn: Equation, operands: list[Array]) -> Sequence[Array]:
    name, params = eqn.primitive.name, eqn.params
    if name == "jit" and params["name"] in _READ_BITS and _has_bitcast(params["jaxpr"]):
        ys = jax.tree.leaves(_READ_BITS[params["name"]](*map(_promote, operands)))
        is_float = {jnp.issubdtype(v.aval.dtype, jnp.floating) for v in eqn.outvars}
        return [y for y in ys if jnp.issubdtype(y.dtype, jnp.floating) in is_float]  # if used
    match jaxprs.wiring(eqn):
        case Call(program):
            return in_double(program, *operands)
        case Solve(program, consts, b):
            return in_double(program, *operands[consts], *operands[b])
    if name in _DEFINED_IN_JAX:
        impl = functools.partial(eqn.primitive.impl, **params)
        jaxpr, closed_over = trace(impl, [v.aval for v in eqn.invars])
        return in_double(jaxpr, *closed_over, *operands)
    if name == "reduce_precision":
        return operands
    if name == "bitcast_convert_type" and jnp.issubdtype(operands[0].dtype, jnp.integer):
        return [*map(_promote, jaxprs.apply(eqn, operands))]  # random bits: the same draws
    if jaxprs.is_foreign(eqn) or name == "bitcast_convert_type":
        raise TypeError(f"{name} cannot run in double precision")
    promoted = eqn.replace(params={key: _parameter(p) for key, p in params.items()})
    return jaxprs.apply(promoted, [*map(_promote, operands)])


def _has_bitcast(program: Program) -> bool:
    return any(eqn.primitive.name == "bitcast_convert_type" for eqn in jaxprs.equations(program))


def _parameter(p: object) -> object:
    if isinstance(p, np.dtype):
        return _double(p)
    if isinstance(p, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return None
    if type(p) is tuple:
        return tuple(map(_parameter, p))
    if isinstance(p, Program):
        types = [double_type(v.aval) for v in jaxprs.opened(p)[0].invars]
        return jaxprs.retrace(p, functools.partial(in_double, p), types)
    return p
