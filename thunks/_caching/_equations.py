"""What an equation means to a fingerprint. Each answer is part of format 1 of the keys on disk."""

from thunks._compat import Literal
from thunks._jaxprs import Equation, Program, is_callback

# Beside a program, their parameters only say how to transform it. This is not read from the table
# in `_jaxprs`, because a new row there must not change a key.
_KEYED_ON_PROGRAM = (
    "jit",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
    "remat",
    "checkpoint",
)


def only_reports(eqn: Equation) -> bool:
    """Whether it prints or calls back, and cannot change a result."""
    return not eqn.outvars and (is_callback(eqn) or eqn.primitive.name == "debug_print")


def only_weakens(eqn: Equation) -> bool:
    """Whether it changes nothing but a variable's weak type."""
    return (
        eqn.primitive.name == "convert_element_type"
        and not isinstance(eqn.invars[0], Literal)
        and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype
    )


def defining_params(eqn: Equation) -> dict[str, object]:
    """The parameters that say what it computes, rather than how to transform it."""
    if eqn.primitive.name.startswith(_KEYED_ON_PROGRAM):
        return {k: x for k, x in eqn.params.items() if isinstance(x, Program)}
    return eqn.params


def only_names_its_code(eqn: Equation) -> bool:
    """Whether it runs code that its parameters name, but do not show."""
    return eqn.primitive.name in ("ffi_call", "call_exported")


def spells_out_its_functions(eqn: Equation) -> bool:
    """Whether a key's dtype, or a jaxpr, stands for the Python functions among its parameters."""
    return eqn.primitive.name in ("random_seed", "random_wrap", "reduce")
