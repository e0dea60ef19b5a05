"""Runs a program by its plan. A call that the plan does not touch stays as it is."""

from collections.abc import Callable, Sequence

from jax import Array, lax

from thunks import _jaxprs as jaxprs
from thunks._lazy._graph import Scope, Step, Value, walk
from thunks._lazy._plan import Plan

Arrays = dict[Value, Array]


class Runner:
    def __init__(self, top: Scope, plan: Plan) -> None:
        self._top, self._plan = top, plan
        self._absent = set(plan.spared)
        for step in walk(top):  # what reads a spared value and has no shortcut is dead code
            if not self._absent.isdisjoint(step.operands):
                self._absent.update(v for v in step.results if v not in plan.readers)

        factors = {v for way in plan.shortcuts.values() for v in way.sources}
        loops = [v for step in walk(top) if step.replacement for v in step.results]
        self.changes_anything = bool(plan.shortcuts or loops)
        self._opened: set[Step] = set()
        for value in (*self._absent, *plan.shortcuts, *loops, *factors):
            step = value.step if isinstance(value, Value) else None
            if (
                step
                and value in factors
                and not (value in plan.shortcuts or step.bodies or step.replacement)
            ):
                step = _hiding(value, step.scope.caller)
            while step and step not in self._opened:
                self._opened.add(step)
                step = step.scope.caller

    def __call__(self, *args: Array) -> list[Array]:
        return self._function(self._top, self._top.outputs)(*args)

    def _function(self, scope: Scope, outputs: Sequence[Value]) -> Callable[..., list[Array]]:
        def run(*args: Array) -> list[Array]:
            arrays = {v: x for v, x in zip(scope.inputs, args, strict=True) if x is not None}
            self._run(scope, arrays)
            return [_read(arrays, v) for v in outputs]

        return run

    def _run(self, scope: Scope, arrays: Arrays) -> None:
        for step in scope.steps:
            lacks_operand = not self._absent.isdisjoint(step.operands)
            if step.is_transparent and (step in self._opened or lacks_operand):
                self._run(step.bodies[0], arrays)
            elif (
                step.results and step.results[0] in self._plan.shortcuts and not step.is_transparent
            ):
                way = self._plan.shortcuts[step.results[0]]
                with jaxprs.context(step.eqn):
                    operands = (_read(arrays, v) for v in way.sources)
                    arrays[step.results[0]] = way(*operands)
            elif step.bodies and (step in self._opened or lacks_operand):
                arrays.update(self._call(step, arrays))
            elif not lacks_operand and self._absent.isdisjoint(step.results):
                operands = [_read(arrays, v) for v in step.operands]
                run = step.replacement or (lambda *xs, eqn=step.eqn: jaxprs.apply(eqn, xs))
                arrays.update(zip(step.results, run(*operands)))

    def _call(self, step: Step, arrays: Arrays) -> Arrays:
        """A step with bodies of its own, which returns just what the plan needs if it can."""
        needed = self._plan.readers
        exposed = {inner: outer for inner, outer in step.exposed.items() if outer in needed}
        if not (step.eqn.effects or exposed or any(v in needed for v in step.results)):
            return {}
        operands = [None if v in self._absent else _read(arrays, v) for v in step.operands]
        if not step.can_expose:
            bodies = [self._function(body, body.outputs) for body in step.bodies]
            return dict(zip(step.results, jaxprs.apply(step.eqn, operands, bodies)))

        (body,) = step.bodies
        fixed, carries = jaxprs.scan_counts(step.eqn) if step.name == "scan" else (0, 0)
        is_state = [i < carries and i not in step.totals for i in range(len(step.results))]
        kept = [i for i, v in enumerate(step.results) if is_state[i] or v in needed]
        results = [*(step.results[i] for i in kept), *exposed.values()]
        self._absent.update(
            v for i, v in enumerate(body.outputs) if i in step.totals and i not in kept
        )
        run = self._function(body, [*(body.outputs[i] for i in kept), *exposed])
        if step.name != "scan":
            return dict(zip(results, jaxprs.apply(step.eqn, operands, [run])))

        carried = [i for i in kept if i < carries]

        def one_step(state: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            given = dict(zip(carried, state))
            ys = run(*operands[:fixed], *map(given.get, range(carries)), *xs)
            return ys[: len(carried)], ys[len(carried) :]

        options = {key: step.eqn.params[key] for key in ("length", "reverse", "unroll")}
        init = [operands[fixed + i] for i in carried]
        with jaxprs.context(step.eqn):
            state, ys = lax.scan(one_step, init, operands[fixed + carries :], **options)
        return dict(zip(results, [*state, *ys]))


def _hiding(value: Value, call: Step | None) -> Step | None:
    """The innermost transparent call that would not return `value`."""
    while call and call.is_transparent and value in call.results:
        call = call.scope.caller
    return call


def _read(arrays: Arrays, value: Value) -> Array:
    return arrays[value] if value.constant is None else value.constant
