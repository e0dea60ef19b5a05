"""What the caches need to know about the equations of a jaxpr."""

from collections.abc import Iterator
from typing import Any

from thunks._compat import CALLS, ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params
from thunks._compat.jaxprs import is_callback


def only_reports(eqn: Any) -> bool:
    """Whether it prints or calls back, and cannot change a result."""
    return not eqn.outvars and (is_callback(eqn) or eqn.primitive.name == "debug_print")


def only_weakens(eqn: Any) -> bool:
    """Whether it changes nothing but a variable's weak type."""
    return (
        eqn.primitive.name == "convert_element_type"
        and not isinstance(eqn.invars[0], Literal)
        and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype
    )


def defining_params(eqn: Any) -> dict[str, Any]:
    """The parameters that say what it computes, rather than how to transform it."""
    if eqn.primitive.name.startswith(CALLS):
        return {k: x for k, x in eqn.params.items() if isinstance(x, ClosedJaxpr | Jaxpr)}
    return eqn.params


def is_foreign(eqn: Any) -> bool:
    """Whether it runs code that its parameters only name."""
    return eqn.primitive.name in ("ffi_call", "call_exported")


def spells_out_its_functions(eqn: Any) -> bool:
    """Whether a key's dtype, or a jaxpr, stands for the Python functions among its parameters."""
    return eqn.primitive.name in ("random_seed", "random_wrap", "reduce")


def has_checks(jaxpr: Jaxpr) -> bool:
    """Whether it calls `checkify.check`. A `debug_check` does nothing when it is compiled."""
    return any(e.primitive.name == "check" and not e.params["debug"] for e in _with_effects(jaxpr))


def _with_effects(jaxpr: Jaxpr) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        if eqn.effects:
            yield eqn
            for inner in jaxprs_in_params(eqn.params):
                yield from _with_effects(inner)


def outward_effects(jaxpr: Jaxpr) -> set[Any]:
    """Its effects, but for the use of references that it makes itself."""
    return {e for e in jaxpr.effects if type(e).__name__ != "InternalMutableArrayEffect"}
