"""What `explain` is told about a plan."""

from collections.abc import Iterator, Mapping

from thunks._compat.programs import scope_names
from thunks._jaxprs import source_line
from thunks._lazy._analysis import has_product, is_inverse
from thunks._lazy._graph import LARGE, Scope, Step, Value, walk
from thunks._lazy._plan import Plan
from thunks._lazy._primitives import MATRIX_PRODUCTS, RULES, SHRINKING
from thunks._lazy._shortcut import SCOPE
from thunks._rules.linear._record import LargeArray, Replacement


def report(
    top: Scope, plan: Plan, forcers: Mapping[Value, Step | None]
) -> Iterator[LargeArray | Replacement]:
    """Each large product once, where it is made, and not again for each sum or transpose of it."""
    for step in walk(top):
        if _is_generated(step):
            continue
        if step.replacement:
            yield Replacement(_site(step), True, step.gain)
        if not _is_product(step) or (value := step.results[0]).size < LARGE:
            continue
        if value in plan.spared:
            reason = None
        elif value in plan.shortcuts or value not in plan.readers:
            continue
        elif value in forcers:
            reason = _site(forcers[value])
        else:
            reason = _site(_forcer(value, plan))
        nbytes = value.size * value.aval.dtype.itemsize * step.scope.repeats
        yield LargeArray(value.aval.shape, str(value.aval.dtype), nbytes, _site(step), reason)


def _is_generated(step: Step | None) -> bool:
    return step is not None and (SCOPE in scope_names(step.eqn) or _is_generated(step.scope.caller))


def _is_product(step: Step) -> bool:
    if step.name in (*MATRIX_PRODUCTS, "scatter-add", "conv_general_dilated"):
        return True
    if step.name == "mul":  # an outer product
        expands = all(2 * v.size <= step.results[0].size for v in step.operands)
        return expands and not any(has_product(v.form) for v in step.operands)
    return is_inverse(step.eqn)


def _forcer(value: Value, plan: Plan) -> Step | None:
    """The first of its readers, and of theirs, that did not pass its form on."""
    while isinstance(reader := plan.readers[value], Value) and (step := reader.step):
        if step.name in SHRINKING or step.name not in RULES or reader.form is None:
            return step
        value = reader
    return reader if isinstance(reader, Step) else None


def _site(step: Step | None) -> str:
    if step is None:
        return "the function's result"
    name = step.eqn.params["name"] if step.name == "jit" else step.name
    return f"{name} at {line}" if (line := source_line(step.eqn)) else name
