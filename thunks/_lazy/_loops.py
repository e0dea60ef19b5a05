"""Loops that fill an array, rewritten so that their gradient takes linear time.

The pullback of `y.at[i].set(f(y[i - 1]))` touches all of `y` at every step. But if the indices
depend only on the counter, we know beforehand which write each read sees. So the new loop carries
the last few rows, stacks those that it writes, and puts them into the array when it is done.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thunks._compat import Aval, Jaxpr, Literal, Tracer, trace
from thunks._jaxprs import (
    Atom,
    Equation,
    Program,
    apply,
    context,
    inlined,
    interpret,
    opened,
    scan_counts,
)
from thunks._lazy._indices import Concrete, Indices
from thunks._lazy._rows import Rows
from thunks._lazy._windows import READS, WRITES, Access, Window, window

LEAST_WORK = 2**15  # steps times entries. Less takes the plain pullback only microseconds
MOST_ROWS = 16  # in one window
MOST_STEPS = 4  # for each row, since the new loop holds a row for each step


Uses = dict[Window, int]  # of one array in a step, each with the number of writes that it sees


def filling(
    eqn: Equation, known: Sequence[Concrete | None] | None = None
) -> Callable[..., list[Array]] | None:
    """A function of the operands of a `scan` that gives its results, or None if none is better.

    Args:
        eqn: The `scan`.
        known: The value of each operand, or None where it is known only at run time.
    """
    fixed, carries = scan_counts(eqn)
    length, program = eqn.params["length"], eqn.params["jaxpr"]
    shapes = {v.aval.shape for v in eqn.outvars[:carries] if _is_long(v.aval, length)}
    if not (shapes and _writes(program, shapes)):
        return None
    if not all(_is_plain(v.aval) for v in eqn.invars):
        return None

    avals = [v.aval for v in opened(program)[0].invars]
    body, constants = trace(lambda *xs: interpret(program, xs, _inline), avals, prune=False)
    fixed += len(constants)
    literals = [v.val if isinstance(v, Literal) else None for v in eqn.invars]
    given = [x if y is None else y for x, y in zip(literals, known or literals, strict=True)]
    values = zip(body.invars, [*constants, *given])
    concrete: dict[Atom, Concrete] = {
        v: x for v, x in values if x is not None and not isinstance(x, Tracer)
    }
    indices = Indices(body, fixed, carries, concrete)

    found = {
        i: _looked_up(body, v, indices) if i < fixed else _filled(body, v, i - fixed, indices)
        for i, v in enumerate(body.invars[: fixed + carries])
        if _is_long(v.aval, length)
    }
    arrays = {i: uses for i, uses in found.items() if uses}
    if not any(w.is_write for uses in arrays.values() for w in uses):
        return None

    windows = [w for uses in arrays.values() for w in uses]
    tables = indices.evaluate([w.indices for w in windows], length, eqn.params["reverse"])
    corners = {w: w.corners(table) for w, table in zip(windows, tables)}
    plans = {i: rows for i, uses in arrays.items() if (rows := _plan(uses, corners, length))}
    if not any(w.is_write for i in plans for w in arrays[i]):
        return None
    return functools.partial(_run, eqn, body, fixed, plans, *constants)


def _is_long(aval: Aval, length: int) -> bool:
    return (
        _is_plain(aval)
        and isinstance(length, int)
        and jnp.issubdtype(aval.dtype, jnp.inexact)
        and length <= MOST_STEPS * max(aval.shape, default=0)
        and length * aval.size >= LEAST_WORK
        and length > 2
    )


def _is_plain(aval: Aval) -> bool:
    """An array of a known shape, with no sharding in its type."""
    if not isinstance(aval, jax.core.ShapedArray):
        return False
    mesh = aval.sharding.mesh
    is_sharded = mesh.explicit_axes or mesh.manual_axes
    return all(isinstance(n, int) for n in aval.shape) and not is_sharded


def _writes(program: Program, shapes: set[tuple[int, ...]]) -> bool:
    return any(
        getattr(eqn.outvars[0].aval, "shape", None) in shapes
        if eqn.primitive in WRITES
        else (call := inlined(eqn)) and _writes(call[0], shapes)
        for eqn in opened(program)[0].eqns
    )


def _indexes_an_input(program: Program) -> bool:
    jaxpr = opened(program)[0]
    return any(
        any(eqn.invars[0] is v for v in jaxpr.invars)
        if eqn.primitive in READS or eqn.primitive in WRITES
        else (call := inlined(eqn)) and _indexes_an_input(call[0])
        for eqn in jaxpr.eqns
    )


def _inline(eqn: Equation, operands: list[Array]) -> list[Array]:
    """Opens only the calls that hide an index, as `jnp.take` does. Rules recognize the others."""
    if (call := inlined(eqn)) and _indexes_an_input(call[0]):
        return interpret(call[0], operands[call[1] :], _inline)
    return apply(eqn, operands)


def _known_window(eqn: Equation, indices: Indices) -> Window | None:
    found = window(eqn)
    return (
        found if found and all(found.sizes) and all(v in indices for v in found.indices) else None
    )


def _looked_up(body: Jaxpr, array: Atom, indices: Indices) -> Uses | None:
    """The reads of a constant array that can be made before the loop."""
    reads = [eqn for eqn in body.eqns if eqn.primitive in READS and eqn.invars[0] is array]
    return {w: 0 for eqn in reads if (w := _known_window(eqn, indices))}


def _filled(body: Jaxpr, array: Atom, position: int, indices: Indices) -> Uses | None:
    """The uses of a carry, if all are windows and each write builds on the one before."""
    uses: Uses = {}
    version, writes = {id(array): 0}, 0  # by identity, since a literal has no hash
    for eqn in body.eqns:
        places = [i for i, v in enumerate(eqn.invars) if id(v) in version]
        if not places:
            continue
        if _only_weakens(eqn):
            version[id(eqn.outvars[0])] = version[id(eqn.invars[0])]
            continue
        if places != [0] or not (found := _known_window(eqn, indices)):
            return None
        uses[found] = version[id(eqn.invars[0])]
        if found.is_write:
            if uses[found] != writes:
                return None
            writes += 1
            version[id(eqn.outvars[0])] = writes
    returned = {i: version[id(v)] for i, v in enumerate(body.outvars) if id(v) in version}
    return uses if returned == {position: writes} else None


def _only_weakens(eqn: Equation) -> bool:
    """Indexing changes the weak type of an array such as `jnp.full(n, 1.0)`, and back."""
    is_conversion = eqn.primitive is lax.convert_element_type_p and not eqn.params["sharding"]
    return is_conversion and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype


def _plan(uses: Uses, corners: dict[Window, np.ndarray], length: int) -> Rows | None:
    """Rows are taken along the axis on which the windows move the most."""
    shape = next(iter(uses)).eqn.invars[0].aval.shape
    axes = [
        i
        for i, n in enumerate(shape)
        if length <= MOST_STEPS * n and all(w.sizes[i] <= min(MOST_ROWS, n // 2) for w in uses)
    ]
    visited = {i: len(np.unique([corners[w][:, i] for w in uses])) for i in axes}
    if length > MOST_STEPS * max(visited.values(), default=0):
        return None
    axis = max(axes, key=visited.__getitem__)
    before = np.cumsum([0, *(w.sizes[axis] for w in uses if w.is_write)])
    accesses = {Access(w, corners[w], axis): int(before[i]) for w, i in uses.items()}
    if any(access.breaks_promise for access in accesses):
        return None
    rows = Rows(accesses, axis, length)
    return rows if rows.is_cheap else None


def _run(
    scan: Equation, body: Jaxpr, fixed: int, plans: dict[int, Rows], *operands: Array
) -> list[Array]:
    """The new loop. In the body, the value of a filled array is a list of its latest rows."""
    end = fixed + scan_counts(scan)[1]
    order = slice(None, None, -1 if scan.params["reverse"] else 1)
    initial = {i: jnp.moveaxis(operands[i], rows.axis, 0) for i, rows in plans.items()}
    filled = {i - fixed: rows for i, rows in plans.items() if i >= fixed}
    tables: list = []
    accesses, near = {}, {}
    for i, rows in plans.items():
        for access, reads in rows.reads.items():
            accesses[id(access.window.eqn)] = i, access, len(tables)
            places = None if access.places is None else access.places[order]
            tables.append((places, [read.xs(initial[i], order) for read in reads]))
            near.update({(i, row): initial[i][row] for read in reads for row in read.fixed})

    def run(tables: list, eqn: Equation, values: list) -> list:
        if id(eqn) not in accesses:
            if values and isinstance(values[0], list):  # it only changes the weak type
                return [[apply(eqn, [row])[0] for row in values[0]]]
            return apply(eqn, values)
        i, access, number = accesses[id(eqn)]
        (place, inputs), recent, rows = tables[number], values[0], []
        for read, (scanned, choice) in zip(plans[i].reads[access], inputs):
            sources = [recent[plans[i].carried + slot] for slot in read.slots]
            sources += [near[i, row] for row in read.fixed] if scanned is None else [scanned]
            rows.append(sources[0] if choice is None else lax.select_n(choice, *sources))
        if access.window.is_write:
            return [recent + access.write(rows, place, values[access.window.update])]
        return [access.read(rows, place)]

    def step(carry: list, xs: tuple) -> tuple[list, tuple]:
        args = [*operands[:fixed], *carry, *xs[0]]
        results = interpret(body, args, functools.partial(run, xs[1]))
        written = {i: results[i][rows.carried :] for i, rows in filled.items()}
        for i in filled:
            results[i] = results[i][len(written[i]) :]
        return results[: len(carry)], (written, results[len(carry) :])

    start: list = [*operands[fixed:end]]
    for i, rows in filled.items():
        start[i] = [jnp.zeros_like(start[i], shape=initial[fixed + i].shape[1:])] * rows.carried
    options = {key: scan.params[key] for key in ("length", "reverse", "unroll")}
    with context(scan):
        carry, (written, ys) = lax.scan(step, start, ([*operands[end:]], tables), **options)
    for i, rows in filled.items():
        carry[i] = rows.filled(initial[fixed + i], written[i], order)
    return [*carry, *ys]
