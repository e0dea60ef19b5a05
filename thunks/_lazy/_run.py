"""Runs a program by its plan. A call that the plan does not touch stays as it is."""

from collections.abc import Sequence

from jax import Array, lax

from thunks import _jaxprs as jaxprs
from thunks._lazy._graph import Scope, Step, Value, walk
from thunks._lazy._plan import Plan, factors
from thunks._lazy._primitives import SHRINKING

Arrays = dict[Value, Array]


class Runner:
    def __init__(self, top: Scope, plan: Plan) -> None:
        self._top, self._plan = top, plan
        self._absent = set(plan.spared)
        replaced = []
        for step in walk(top):  # what reads a spared value and has no shortcut is dead code
            if not self._absent.isdisjoint(step.operands):
                self._absent.update(v for v in step.results if v not in plan.readers)
            if step.replacement:
                replaced.append(step)
        self.changes_anything = bool(plan.shortcuts or replaced)

        changed = [*replaced, *(v.step for v in (*self._absent, *plan.shortcuts))]
        changed += [_hiding(v) for way in plan.shortcuts.values() for v in factors(way)]
        self._opened: set[Step] = set()
        for call in changed:
            while call and call not in self._opened:
                self._opened.add(call)
                call = call.scope.caller

    def __call__(self, *args: Array) -> list[Array]:
        return self._evaluate(self._top, dict(zip(self._top.inputs, args)), self._top.outputs)

    def _function(self, scope: Scope, outputs: Sequence[Value]) -> jaxprs.Body:
        return lambda *args: self._evaluate(scope, dict(zip(scope.inputs, args)), outputs)

    def _evaluate(self, scope: Scope, arrays: Arrays, outputs: Sequence[Value]) -> list[Array]:
        for step in scope.steps:
            lacks_operand = not self._absent.isdisjoint(step.operands)
            is_opened = bool(step.bodies) and (step in self._opened or lacks_operand)
            if is_opened and step.is_transparent:
                self._evaluate(step.bodies[0], arrays, [])
            elif is_opened:
                arrays.update(self._call(step, arrays))
            elif step.name in SHRINKING and (way := self._plan.shortcuts.get(step.results[0])):
                with jaxprs.context(step.eqn):
                    arrays[step.results[0]] = way(*_read(arrays, factors(way)))
            elif not lacks_operand and self._absent.isdisjoint(step.results):
                arrays.update(self._as_written(step, arrays))
        return _read(arrays, outputs)

    def _as_written(self, step: Step, arrays: Arrays) -> Arrays:
        operands = _read(arrays, step.operands)
        ys = step.replacement(*operands) if step.replacement else jaxprs.apply(step.eqn, operands)
        return dict(zip(step.results, ys))

    def _call(self, step: Step, arrays: Arrays) -> Arrays:
        """A step with bodies of its own, which returns just what the plan needs if it can."""
        needed = self._plan.readers
        exposed = {inner: outer for inner, outer in step.exposed.items() if outer in needed}
        if not (step.eqn.effects or exposed or any(v in needed for v in step.results)):
            return {}
        if not step.can_expose:
            bodies = [self._function(body, body.outputs) for body in step.bodies]
            ys = jaxprs.apply(step.eqn, _read(arrays, step.operands), bodies)
            return dict(zip(step.results, ys))

        (body,) = step.bodies
        fixed, carries = jaxprs.scan_counts(step.eqn) if step.name == "scan" else (0, 0)
        dropped = [i for i in step.totals if step.results[i] not in needed]
        self._absent.update(body.outputs[i] for i in dropped)
        kept = [
            i
            for i, v in enumerate(step.results)
            if v in needed or (i < carries and i not in dropped)
        ]
        results = [*(step.results[i] for i in kept), *exposed.values()]
        outputs = [*(body.outputs[i] for i in kept), *exposed]
        if step.name != "scan":
            operands = _read(arrays, step.operands)
            return dict(
                zip(results, jaxprs.apply(step.eqn, operands, [self._function(body, outputs)]))
            )

        carried = [fixed + i for i in kept if i < carries]
        inputs = [
            *body.inputs[:fixed],
            *(body.inputs[i] for i in carried),
            *body.inputs[fixed + carries :],
        ]
        constants = _read(arrays, step.operands[:fixed])

        def one_step(state: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            ys = self._evaluate(body, dict(zip(inputs, [*constants, *state, *xs])), outputs)
            return ys[: len(carried)], ys[len(carried) :]

        options = {key: step.eqn.params[key] for key in ("length", "reverse", "unroll")}
        init = _read(arrays, [step.operands[i] for i in carried])
        with jaxprs.context(step.eqn):
            state, ys = lax.scan(
                one_step, init, _read(arrays, step.operands[fixed + carries :]), **options
            )
        return dict(zip(results, [*state, *ys]))


def _hiding(value: Value) -> Step | None:
    """The innermost call that must change, so that a shortcut can read `value`."""
    if value.step is None or value in value.step.exposed.values():
        return value.step
    call = value.step.scope.caller
    while call and call.is_transparent and value in call.results:
        call = call.scope.caller
    return call


def _read(arrays: Arrays, values: Sequence[Value]) -> list[Array]:
    return [arrays[v] if v.constant is None else v.constant for v in values]
