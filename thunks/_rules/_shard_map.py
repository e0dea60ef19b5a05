"""Sums a shared argument's cotangent over the devices, for a rule inside `shard_map`.

A cotangent's type says whether each device holds only a part of it. The type misleads if one term
is already whole, or if it comes from a callback, so the traced code is searched for both.
"""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from thunks._base.flat import Arrays, Mask, present, scatter, select
from thunks._compat import Jaxpr, communicates, sum_as, trace, varying_axes
from thunks._jaxprs import Flow, is_callback
from thunks._jaxprs.linearity import SUMS
from thunks._rules._call import BoundCall, ForwardPass
from thunks._rules.linear._traced import TracedMap

_CALLBACK = (
    "{}: inside shard_map, {} comes from a callback and differs between devices, but JAX types a "
    "callback's result as the same on all. Pass that result through "
    "jax.lax.pcast(result, {!r}, to='varying')."
)


def summed_over_devices(call: BoundCall, wanted: Mask, forward: ForwardPass) -> ForwardPass:
    if not (axes := frozenset().union(*map(varying_axes, [*call.avals, *forward.outputs.avals]))):
        return forward
    for axis in axes - frozenset.intersection(axes, *map(varying_axes, forward.outputs.avals)):
        jaxpr, _ = trace(call.evaluate, call.avals)
        if any(y.differs and not y.varies for y in _facts(jaxpr, len(jaxpr.invars), axis)):
            raise TypeError(_CALLBACK.format(call.name, "the value", axis))
    pull_parts = forward.pull  # but not the value, which holds tracers

    def pull(residuals: Arrays, dys: Arrays) -> Arrays:
        given = select(dys, used := present(dys))
        traced, consts = TracedMap.trace(
            lambda xs: pull_parts(residuals, scatter(xs, used)), [*map(jax.typeof, given)]
        )
        jaxpr, positions = traced.jaxpr, select(range(len(wanted)), wanted)
        for axis in axes:
            for i, fact in zip(select(positions, traced.nonzero), _facts(jaxpr, len(consts), axis)):
                if axis not in varying_axes(call.avals[i]):
                    _check(fact, call.name, call.labels[i], axis)
        dxs = zip(traced(consts, given), positions)
        return [None if dx is None else sum_as(dx, call.avals[i]) for dx, i in dxs]

    return forward._replace(pull=pull)


class _Fact(NamedTuple):
    """What is known of a value, along one mesh axis."""

    linear: bool  # it depends on the output's cotangent
    varies: bool  # its type says that it may differ between devices
    differs: bool  # it may really differ
    whole: bool  # it has a linear term that is the same on all devices

    def __or__(self, other: "_Fact") -> "_Fact":
        return _Fact(*map(operator.or_, self, other))


def _check(fact: _Fact, name: str, label: str, axis: Hashable) -> None:
    if fact.differs and not fact.varies:
        raise TypeError(_CALLBACK.format(name, f"the cotangent of `{label}`", axis))
    if fact.varies and fact.whole:
        raise TypeError(
            f"{name}: inside shard_map, the cotangent of the replicated `{label}` has a term that "
            "is the same on all devices, and summing would count it once for each. Sum the other "
            f"terms in the pullback, with jax.lax.psum(term, {axis!r})."
        )


def _seed(atom: Any, axis: Hashable, linear: bool = False) -> _Fact:
    varies = axis in varying_axes(atom.aval)
    return _Fact(linear, varies, varies, linear and not varies)


def _facts(jaxpr: Jaxpr, fixed: int, axis: Hashable) -> list[_Fact]:
    """Returns what is known of each result. The inputs after the first `fixed` are cotangents."""

    def step(eqn: Any, xs: list[_Fact]) -> list[_Fact]:
        linear = any(x.linear for x in xs)
        is_collective = communicates(eqn, axis)
        is_sum = eqn.primitive.name.startswith(SUMS)
        scaled = not is_sum and any(x.differs and not x.linear for x in xs)

        def of_result(v: Any) -> _Fact:
            differs = varies = _seed(v, axis).varies
            if not is_collective:
                differs = any(
                    x.differs and (varies or not x.varies or is_callback(eqn)) for x in xs
                )
            whole = not differs or (any(x.whole for x in xs) and not scaled and not is_collective)
            return _Fact(linear, varies, differs, linear and whole)

        return [*map(of_result, eqn.outvars)]

    def choose(predicate: _Fact, x: _Fact) -> _Fact:
        return x._replace(differs=x.differs or predicate.differs)

    inputs = [_seed(v, axis, linear=i >= fixed) for i, v in enumerate(jaxpr.invars)]
    return Flow(lambda v: _seed(v, axis), step, choose)(jaxpr, inputs)
