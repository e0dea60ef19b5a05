"""Calls that `jax.custom_vjp` must make itself, with the thunks forced.

Only it can carry a mutable reference from a staged call to a backward pass, and only it knows the
kinds of rule that it has gained since JAX 0.10.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from thunks._compat import SymbolicZero, has_tangent, is_ref
from thunks._compat.rules import JAXCustomVJP
from thunks._flat import Arrays, restrict, scatter, select
from thunks._rules._call import Call
from thunks._rules._defvjp import VJPRule
from thunks._rules._shard_map import summed_over_devices
from thunks._thunk import unthunk


def hand_over(call: Call, operands: Arrays, rule: VJPRule) -> Any:
    """A call with references. JAX may run `fwd` for several sets of arguments before any `bwd`.

    So `bwd` serves all the arguments that any of them has wanted.
    """
    wanted, passes = [False] * len(operands), []

    @jax.custom_jvp
    def observed(*arrays: Any) -> Arrays:
        return arrays

    @functools.partial(observed.defjvp, symbolic_zeros=True)
    def observe(arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        for i, tangent in zip(positions, tangents):
            wanted[i] |= type(tangent) is not SymbolicZero
        return arrays, tangents

    def fwd(*operands: Any) -> tuple[Any, Arrays]:
        result = summed_over_devices(call, wanted, rule(call, operands, wanted))
        passes.append(result._replace(ys=(), residuals=()))
        return result.outputs.tree.unflatten(result.ys), result.residuals

    def bwd(residuals: Arrays, dy: Any) -> tuple[Any, ...]:
        dys = select(jax.tree.leaves(dy), passes[-1].outputs.inexact)
        return tuple(scatter(passes[-1].pull(residuals, dys), wanted))

    function = JAXCustomVJP(lambda *operands: call.value(operands))
    function.defvjp(fwd, bwd)
    mask = [has_tangent(a) and not is_ref(a) and not s for a, s in zip(call.avals, call.is_static)]
    positions = select(range(len(mask)), mask)
    return restrict(function, operands, mask)(*observed(*select(operands, mask)))


def forcing_thunks(define: Callable[..., Any]) -> Callable[..., Any]:
    """A `def...` method of a `jax.custom_vjp`, whose `bwd` may now return thunks."""

    @functools.wraps(define)
    def forcing(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(define).bind(*args, **kwargs)
        if bwd := bound.arguments.get("bwd"):
            bound.arguments["bwd"] = functools.wraps(bwd)(lambda *args: unthunk(bwd(*args)))
        return define(*bound.args, **bound.kwargs)

    return forcing
