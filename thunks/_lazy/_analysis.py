"""Finds the form of each value that has one."""

import contextlib
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from thunks import _jaxprs as jaxprs
from thunks._compat import unmapped_aval
from thunks._lazy import _forms as forms
from thunks._lazy._expressions import (
    Constant,
    Expr,
    Inverse,
    Label,
    Leaf,
    NotLazy,
    Product,
    plus,
    rebuild,
    size_of,
    times,
)
from thunks._lazy._forms import Block, Form
from thunks._lazy._graph import LARGE, Scope, Step, Value, walk
from thunks._lazy._primitives import MATRIX_PRODUCTS, OF_BROADCASTS, RULES, SHRINKING, is_real
from thunks.linalg import inv, inv_pd, solve, solve_pd

MOST_NODES = 96  # in one block. A longer formula starts afresh, which keeps the time linear
SMALLEST_INVERSE = 32
SOLVERS: dict[jaxprs.Function, jaxprs.Function] = {
    jnp.linalg.inv: jnp.linalg.solve,
    inv: solve,
    inv_pd: solve_pd,
}


def is_inverse(eqn: jaxprs.Equation) -> bool:
    if eqn.primitive.name != "jit" or eqn.params["name"] not in ("inv", "inv_pd"):
        return False
    shapes = [v.aval.shape for v in (*eqn.invars, *eqn.outvars)]
    return len(shapes) == 2 and all(
        len(shape) > 1 and isinstance(shape[-1], int) and shape[-1] >= SMALLEST_INVERSE
        for shape in shapes
    )


def has_product(form: Form | None) -> bool:
    """Whether forming it is work. XLA never stores a mere broadcast."""
    nodes = (node for block in form.blocks for node in block.expr.nodes) if form else ()
    return any(isinstance(node, Product | Inverse) for node in nodes)


def analyze(top: Scope) -> dict[Value, Step | None]:
    """Sets the forms, and returns what `_certainly_formed` does."""
    steps = list(walk(top))
    formed = _certainly_formed(top, steps)
    for step in steps:
        if step.bodies and step.can_expose:
            _expose(step)
        elif step.is_opaque and is_inverse(step.eqn):
            step.results[0].form = _inverse(step)
        elif step.name in RULES and not (step.is_opaque or step.bodies):
            step.results[0].form = _form(step, formed)
    return formed


def _certainly_formed(top: Scope, steps: list[Step]) -> dict[Value, Step | None]:
    """Values whose entries are needed whatever is decided, with the step that needs them."""
    formed: dict[Value, Step | None] = dict.fromkeys(top.outputs)
    read = {*top.outputs, *(v for step in steps for v in step.operands)}
    for step in reversed(steps):
        if step.name == "abs" and step.results[0] not in read:
            continue
        if step.name not in RULES or step.name in OF_BROADCASTS:
            formed |= dict.fromkeys(step.operands, step)
        elif step.results[0] in formed and step.name not in SHRINKING:
            formed |= dict.fromkeys(step.operands, formed[step.results[0]])
    return formed


def _as_it_is(value: Value) -> Form:
    aval, x = value.aval, value.constant
    if not aval.shape and isinstance(x, int | float | np.ndarray | np.generic) and np.isrealobj(x):
        return forms.single(Constant(np.asarray(x, aval.dtype).item()), ())
    return forms.dense(value, aval.shape, aval.dtype)


def _expands(value: Value) -> bool:
    """Whether it is far larger than what it is made of."""
    sizes = {leaf.source: size_of(leaf.own) for leaf in value.form.leaves} if value.form else {}
    return value.form is not None and value.size >= 2 * sum(sizes.values())


def _form(step: Step, formed: Container[Value]) -> Form | None:
    if not all(v.size and isinstance(v.aval.dtype, np.dtype) for v in step.operands + step.results):
        return None
    kept = [v.form if _passes_on(v, step, formed) else None for v in step.operands]
    if not _has_structure(step, kept, formed):
        return None
    blocks = sum(len(form.blocks) for form in kept if form) or 1
    for given in (kept, [None] * len(kept))[: 1 + any(kept)]:
        operands = (form or _as_it_is(v) for form, v in zip(given, step.operands))
        with contextlib.suppress(NotLazy):
            form = RULES[step.name](step.eqn, *operands)
            if sum(len(block.expr.nodes) for block in form.blocks) <= MOST_NODES * blocks:
                return form
    return None


def _passes_on(operand: Value, step: Step, formed: Container[Value]) -> bool:
    """Whether its form is worth more to the step than its entries.

    A layer's cotangent is a product too. But to a gradient that is larger still, it is one factor.
    """
    if not has_product(operand.form):
        return True
    least = step.results[0].size * (2 if step.name in MATRIX_PRODUCTS else 1)
    is_worthwhile = _expands(operand) or operand.size >= least
    return operand.size >= LARGE and operand not in formed and is_worthwhile


def _has_structure(step: Step, kept: Sequence[Form | None], formed: Container[Value]) -> bool:
    """Whether its result can have a form that some shortcut could use."""
    (result,) = step.results
    if any(map(has_product, kept)):
        return step.name in SHRINKING or result not in formed
    if step.name in MATRIX_PRODUCTS:
        return result.size >= LARGE and result not in formed
    is_known = all(form or v.constant is not None for form, v in zip(kept, step.operands))
    if result.size == 1 or step.name in SHRINKING:
        return is_known
    # What is computed entry by entry from dense arrays is dense.
    arrays = [(v, form) for v, form in zip(step.operands, kept) if v.aval.shape]
    return not arrays or any(form or v.aval.shape != result.aval.shape for v, form in arrays)


def _inverse(step: Step) -> Form | None:
    (a,), dtype = step.operands[:1], step.results[0].aval.dtype
    for inverse, solver in SOLVERS.items():
        if is_real(dtype) and a.aval.dtype == dtype and jaxprs.is_call_of(step.eqn, inverse, 2):
            (block,) = forms.dense(a, a.aval.shape, dtype).blocks
            return forms.single(Inverse(a, dtype, solve=solver, own=block.labels), block.axes)
    return None


def _expose(step: Step) -> None:
    """Gives forms to the results of a `scan` or a checkpoint, which can return factors instead.

    A scan stacks the factors along one more label. A carry that only adds sums over that label.
    """
    (body,) = step.bodies
    fixed, carries = jaxprs.scan_counts(step.eqn) if step.name == "scan" else (len(body.inputs), 0)
    along = (Label(step.eqn.params["length"]),) if step.name == "scan" else ()
    if size_of(along) < 2 and along:
        return
    step.totals = _totals(body, fixed, carries)
    state = [v for i, v in enumerate(body.outputs[:carries]) if i not in step.totals]
    always = [v for i, v in enumerate(step.operands) if i - fixed not in step.totals] + state
    outer = dict(zip(body.inputs, step.operands))

    def outside(node: Expr) -> Expr:
        if not isinstance(node, Leaf) or not isinstance(source := node.source, Value):
            return node
        if source.constant is not None:
            return node
        if source in body.inputs[:fixed]:
            return replace(node, source=outer[source])
        if source in body.inputs[fixed + carries :]:
            stacked = outer[source]
        else:
            aval = unmapped_aval(along[0].size, 0, source.aval) if along else source.aval
            stacked = step.exposed.setdefault(source, Value(aval, step, [*always, source]))
        view = jax.vmap(node.view) if along else node.view
        return replace(node, source=stacked, own=along + node.own, view=view)

    for i, (result, output) in enumerate(zip(step.results, body.outputs)):
        inner = step.totals.get(i, output)
        result.sources = [*always, output, *step.operands[fixed + i :][: i in step.totals]]
        if (
            inner.form is None
            or not has_product(inner.form)
            or (i < carries and i not in step.totals)
        ):
            continue
        blocks = [Block(rebuild(b.expr, outside), b.axes) for b in inner.form.blocks]
        if i not in step.totals:
            stacks = (Block(b.expr, (along, *b.axes)) if along else b for b in blocks)
            result.form = Form(tuple(stacks), inner.form.axis + len(along))
            continue
        init, axes = step.operands[fixed + i], range(result.aval.ndim)
        total = inner.form._replace(blocks=tuple(Block(times(e, over=along), a) for e, a in blocks))
        with contextlib.suppress(NotLazy):
            start = _as_it_is(init) if init.form is None or has_product(init.form) else init.form
            result.form = forms.combine(lambda xs, _: plus(*xs), [start, total], [axes, axes], axes)


def _totals(body: Scope, fixed: int, carries: int) -> dict[int, Value]:
    """What is added to each carry that nothing else in the loop reads."""
    reads = Counter([*body.outputs, *(v for step in walk(body) for v in step.operands)])
    totals = {}
    for i, (old, new) in enumerate(zip(body.inputs[fixed:], body.outputs[:carries])):
        step = new.step
        if step and step.name in ("add", "add_any") and old in step.operands:
            addend = step.operands[step.operands[0] is old]
            if reads[old] == reads[new] == 1 and addend.aval.shape == old.aval.shape:
                totals[i] = addend
    return totals
