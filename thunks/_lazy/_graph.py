"""A program as values and steps. A `jit` is transparent: its variables are those of its caller."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from thunks import _jaxprs as jaxprs
from thunks._compat import Aval, Jaxpr, Tracer, eval_context
from thunks._jaxprs import Equation, Program
from thunks._lazy._forms import Form
from thunks._lazy._loops import filling
from thunks._lazy._tensors import MOVE
from thunks._rules.linear._record import OP_NAMES

LARGE = 2**14  # entries. A smaller array costs less to form than to check
LONG = 16  # steps of a loop
BLAS_PRODUCTS = "gemm", "gemv", "ger", "scal"


@dataclass(eq=False)
class Value:
    """One array of the program: a thunk that runs its step, and the form that it may have."""

    aval: Aval
    step: "Step | None" = None
    sources: Sequence["Value"] = ()  # what is formed first, if it is computed as written
    constant: Array | None = None
    form: Form | None = None

    def __post_init__(self) -> None:
        self.size = size(self.aval)


@dataclass(eq=False)
class Scope:
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    steps: list["Step"] = field(default_factory=list)
    caller: "Step | None" = None
    repeats: int = 1
    is_in_blas: bool = False


@dataclass(eq=False)
class Step:
    eqn: Equation
    scope: Scope
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    bodies: list[Scope] = field(default_factory=list)
    is_transparent: bool = False
    is_opaque: bool = False  # the caller means to replace it, so it stays as it is
    replacement: Callable[..., list[Array]] | None = None
    gain: str = "its gradient now takes linear time"  # of the replacement
    exposed: dict[Value, Value] = field(default_factory=dict)  # a body's factors, as more results
    totals: dict[int, Value] = field(default_factory=dict)  # carries that only add, by position

    def __post_init__(self) -> None:
        self.name: str = self.eqn.primitive.name

    @property
    def can_expose(self) -> bool:
        """Whether it can be given more results."""
        return not self.is_transparent and (self.name == "scan" or jaxprs.is_checkpoint(self.eqn))

    def cost(self) -> float:
        """As written. XLA fuses most steps with their neighbours, but not a product."""
        moved = sum(v.size for v in (*self.operands, *self.results))
        if self.name in ("broadcast_in_dim", "reshape", "squeeze", "iota"):
            return 0
        if self.name == "dot_general":
            (summed, _), _ = self.eqn.params["dimension_numbers"]
            inner = math.prod(self.operands[0].aval.shape[i] for i in summed)
        elif self.name.startswith("thunks_") or (self.name == "jit" and self.operands):
            inner = math.prod(self.operands[0].aval.shape[-1:])  # a product or an inverse
        else:
            return self.scope.repeats * MOVE * moved / (1 if self.name == "reduce_sum" else 4)
        return self.scope.repeats * (inner * self.results[0].size + MOVE * moved)


def size(aval: Aval) -> int:
    """Zero for what is no array of a known size."""
    count = math.prod(getattr(aval, "shape", (0,)))
    return count if isinstance(count, int) else 0


def walk(scope: Scope) -> Iterator[Step]:
    """Every step, after those inside it. A transparent call is only its steps."""
    for step in scope.steps:
        for body in step.bodies:
            yield from walk(body)
        if not step.is_transparent:
            yield step


def read(
    jaxpr: Jaxpr, operands: Sequence[Array], is_opaque: Callable[[Equation], bool]
) -> Scope | None:
    """The graph of `jaxpr`, or None if it has no large array and no long loop."""

    @functools.cache
    def is_large(program: Program) -> bool:
        jaxpr = jaxprs.opened(program)[0]
        return any(size(v.aval) >= LARGE for v in jaxpr.invars) or any(
            jaxprs.repeats(eqn) >= LONG
            or any(size(v.aval) >= LARGE for v in eqn.outvars)
            or any(map(is_large, jaxprs.bodies(eqn)))
            for eqn in jaxpr.eqns
        )

    def read_scope(program: Program, inputs: list[Value], caller: Step | None) -> Scope:
        scope = Scope(inputs, caller=caller, repeats=1)
        if caller:
            scope.repeats = jaxprs.repeats(caller.eqn) * caller.scope.repeats
            scope.is_in_blas = caller.scope.is_in_blas
        scope.is_in_blas |= OP_NAMES.get(jaxprs.source(jaxprs.opened(program)[0])) in BLAS_PRODUCTS

        def read_step(eqn: Equation, operands: list[Value]) -> list[Value]:
            if operands and operands[0].step and operands[0].step.name == "abs":
                operands = _without_abs(eqn, operands[0].step, operands, scope)
            scope.steps.append(step := Step(eqn, scope, operands, is_opaque=is_opaque(eqn)))
            if not jaxprs.is_open(eqn.primitive) and not jaxprs.has_own_rule(eqn):
                step.results = [Value(v.aval, step, operands) for v in eqn.outvars]
                return step.results
            inlined = None if step.is_opaque else _inlined(step)
            if inlined and is_large(inlined[0]):
                step.bodies = [read_scope(inlined[0], operands[inlined[1] :], step)]
                step.is_transparent, step.results = True, step.bodies[0].outputs
                return step.results
            if step.name == "scan" and not step.is_opaque:
                step.replacement = filling(eqn, [*map(_known_index, operands)])
            programs = [] if step.is_opaque or step.replacement else jaxprs.bodies(eqn)
            if any(map(is_large, programs)):
                inputs = ([Value(v.aval) for v in jaxprs.opened(p)[0].invars] for p in programs)
                step.bodies = [read_scope(p, xs, step) for p, xs in zip(programs, inputs)]
            sources = [*operands, *(v for body in step.bodies for v in body.outputs)]
            step.results = [Value(v.aval, step, sources) for v in eqn.outvars]
            return step.results

        scope.outputs = jaxprs.interpret(
            program, inputs, read_step, lambda atom, x: Value(atom.aval, constant=x)
        )
        return scope

    if not is_large(jaxpr):
        return None
    inputs = [
        Value(v.aval, constant=x if _is_index(x) else None) for v, x in zip(jaxpr.invars, operands)
    ]
    return read_scope(jaxpr, inputs, None)


def _without_abs(eqn: Equation, inner: Step, operands: list[Value], scope: Scope) -> list[Value]:
    """The square of a real number needs no `abs`, which would have its operand formed."""
    name = eqn.primitive.name
    is_square = name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)
    is_real = inner.operands[0].aval == operands[0].aval
    return inner.operands if is_square and is_real and inner.scope is scope else operands


def _inlined(step: Step) -> tuple[Program, int] | None:
    """JAX's derivative of a BLAS product is that of its rule, if it adds nothing to the product."""
    if step.scope.is_in_blas and len(step.operands) <= 3 and (body := jaxprs.called(step.eqn)):
        return body, 0
    return jaxprs.inlined(step.eqn)


def _known_index(value: Value, depth: int = 4) -> Array | None:
    """Its entries, if they are integers that a few steps give from constants, as `arange` does."""
    step = value.step
    if not (value.size and jnp.issubdtype(value.aval.dtype, jnp.integer)):
        return None
    if not step or not depth or step.eqn.effects or jaxprs.programs(step.eqn):
        return value.constant
    operands = [x for v in step.operands if (x := _known_index(v, depth - 1)) is not None]
    if len(operands) < len(step.operands):
        return None
    with eval_context():
        return jaxprs.apply(step.eqn, operands)[step.results.index(value)]


def _is_index(x: Array) -> bool:
    """Whether its values are known now, and may say where a loop reads and writes."""
    return not isinstance(x, Tracer) and jnp.issubdtype(jax.typeof(x).dtype, jnp.integer)
