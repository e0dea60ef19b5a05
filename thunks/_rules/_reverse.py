"""What the two kinds of reverse rule, `defrule` and `defvjp`, have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from thunks._compat import Aval, trace, valid_jaxtype
from thunks._flat import Arrays, scatter, select
from thunks._linear._derivative import Used
from thunks._linear._record import Record
from thunks._rules._call import Call


@dataclass(frozen=True)
class Outputs:
    """The structure and types of a function's value. Only its inexact leaves have cotangents."""

    tree: Any
    avals: list[Aval]
    inexact: list[bool]

    @staticmethod
    def of(call: Call, value: Any) -> "Outputs":
        leaves, tree = jax.tree.flatten(value)
        for leaf in leaves:
            if not valid_jaxtype(leaf):
                raise TypeError(
                    f"{call.name}: the rule's value must hold only arrays, but holds a "
                    f"{type(leaf).__name__}. Return the value first, as the function gives it."
                )
        avals = [jax.typeof(x) for x in leaves]
        return Outputs(tree, avals, [jnp.issubdtype(a.dtype, jnp.inexact) for a in avals])

    @property
    def cotangent_avals(self) -> list[Aval]:
        return [a.to_ct_aval() for a in select(self.avals, self.inexact)]


class Forward(NamedTuple):
    """The result of a rule's forward pass."""

    value: Any
    outputs: Outputs
    residuals: Arrays
    pull: Callable[[Arrays, Arrays], Arrays]
    record: Callable[[Used], Record]
    is_homogeneous: Callable[[Used], bool] = lambda used: False


Run = Callable[[Arrays, Arrays], tuple[Arrays, Record]]


def deferred(value: Any, outputs: Outputs, residuals: Arrays, run: Run) -> Forward:
    """A forward pass that leaves `run(residuals, dys)` to the backward pass."""
    avals, count = [jax.typeof(x) for x in residuals], len(residuals)

    def record(used: Used) -> Record:
        records = []

        def rehearse(*xs: Any) -> Arrays:
            records.append(run(xs[:count], scatter(xs[count:], used))[1])
            return []

        trace(rehearse, [*avals, *select(outputs.cotangent_avals, used)])
        return records[0]

    return Forward(value, outputs, residuals, lambda res, dys: run(res, dys)[0], record)


def pair(call: Call, result: Any, rule: str, second: str) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{call.name}: {rule} must return a pair, but returned {jax.tree.structure(result)}. "
            f"End it with `return value, {second}`."
        )
    return result
