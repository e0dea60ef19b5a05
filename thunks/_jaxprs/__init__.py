"""The one way to walk, evaluate and rebuild jaxprs.

`_table` says how each primitive runs the programs that it holds, and `_interpreter` is the loop
over equations. A pass is a `step` for `interpret`, or for `Flow` if it only gathers facts. One that
changes a program calls `apply` with new bodies.
"""

from thunks._compat.programs import (
    Atom,
    Body,
    Equation,
    Program,
    argument_names,
    context,
    opened,
    scan_counts,
    source,
    source_line,
)
from thunks._jaxprs._building import (
    ClosesOverTracer,
    TracedCall,
    apply,
    is_traced_when_bound,
    retrace,
    trace_call,
)
from thunks._jaxprs._interpreter import Flow, interpret
from thunks._jaxprs._matching import Function, equation_of, is_call_of, is_wrapper, match
from thunks._jaxprs._table import (
    Branches,
    Call,
    Loop,
    Solve,
    bodies,
    called,
    callee,
    equations,
    has_own_rule,
    inlined,
    is_callback,
    is_checkpoint,
    is_foreign,
    is_open,
    map_programs,
    programs,
    repeats,
    wiring,
)

__all__ = [
    "Atom",
    "Body",
    "Branches",
    "Call",
    "ClosesOverTracer",
    "Equation",
    "Flow",
    "Function",
    "Loop",
    "Program",
    "Solve",
    "TracedCall",
    "apply",
    "argument_names",
    "bodies",
    "called",
    "callee",
    "context",
    "equation_of",
    "equations",
    "has_own_rule",
    "inlined",
    "interpret",
    "is_call_of",
    "is_callback",
    "is_checkpoint",
    "is_foreign",
    "is_open",
    "is_traced_when_bound",
    "is_wrapper",
    "map_programs",
    "match",
    "opened",
    "programs",
    "repeats",
    "retrace",
    "scan_counts",
    "source",
    "source_line",
    "trace_call",
    "wiring",
]
