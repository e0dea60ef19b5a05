"""What each primitive does to forms. A rule takes the equation, and the forms of its operands."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thunks._compat import vary_as
from thunks._jaxprs import Equation
from thunks._lazy import _forms as forms
from thunks._lazy._expressions import (
    Apply,
    Constant,
    Expr,
    Iota,
    Labels,
    Leaf,
    NotLazy,
    OneHot,
    Usually,
    plus,
    rebuild,
    size_of,
    times,
    usually,
)
from thunks._lazy._forms import Form, Names

Rule = Callable[..., Form]
RULES: dict[str, Rule] = {}

# These can be far smaller than an operand, so computing them in another order may pay.
SHRINKING = {"dot_general", "reduce_sum", "gather", "slice", "thunks_gemm"}
MATRIX_PRODUCTS = {"dot_general", "thunks_gemm", "thunks_gemms", "thunks_syrk", "thunks_syr2k"}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def define(f: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, f))
        return f

    return define


def is_real(dtype: np.dtype) -> bool:
    """Integers wrap, and a narrower range than float32's overflows too easily to reorder."""
    return dtype in (jnp.bfloat16, jnp.float32, jnp.float64)


def _shape(eqn: Equation) -> tuple[int, ...]:
    return tuple(eqn.outvars[0].aval.shape)


# Moving entries


@rule("copy", "name")
def _same(eqn: Equation, x: Form) -> Form:
    return x


@rule("stop_gradient")
def _stop_gradient(eqn: Equation, x: Form) -> Form:
    def held(node: Expr) -> Expr:
        if not isinstance(node, Leaf):
            return node
        return replace(node, view=lambda x: node.view(lax.stop_gradient(x)))

    return x._replace(blocks=tuple(b._replace(expr=rebuild(b.expr, held)) for b in x.blocks))


@rule("transpose")
def _transpose(eqn: Equation, x: Form) -> Form:
    return forms.move_axes(x, eqn.params["permutation"], _shape(eqn))


@rule("broadcast_in_dim")
def _broadcast(eqn: Equation, x: Form) -> Form:
    origins = {axis: i for i, axis in enumerate(eqn.params["broadcast_dimensions"])}
    return forms.move_axes(x, [*map(origins.get, range(len(_shape(eqn))))], _shape(eqn))


@rule("reshape", "squeeze")
def _reshape(eqn: Equation, x: Form) -> Form:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        raise NotLazy
    return forms.reshape(x, _shape(eqn))


@rule("concatenate")
def _concatenate(eqn: Equation, *xs: Form) -> Form:
    return forms.concatenate(xs, eqn.params["dimension"])


@rule("stack")
def _stack(eqn: Equation, *xs: Form) -> Form:
    axis, shape = eqn.params["axis"], _shape(eqn)
    return forms.concatenate(
        [forms.reshape(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in xs], axis
    )


@rule("slice")
def _slice(eqn: Equation, x: Form) -> Form:
    if set(eqn.params["strides"] or ()) - {1}:
        raise NotLazy
    for axis, span in enumerate(zip(eqn.params["start_indices"], eqn.params["limit_indices"])):
        x = forms.cut(x, axis, *span)
    return x


@rule("iota")
def _iota(eqn: Equation) -> Form:
    axes = forms.axes_for(_shape(eqn))
    if eqn.params["dtype"] not in (np.int32, np.int64) or not (
        own := axes[eqn.params["dimension"]]
    ):
        raise NotLazy
    return forms.single(Iota(own=own), axes)


# Sums of products


def _sum_to(result: Names) -> forms.Build:
    def build(parts: list[Expr], labels: Mapping[Hashable, Labels]) -> Expr:
        summed = itertools.chain(*(ls for name, ls in labels.items() if name not in result))
        return times(*parts, over=tuple(summed))

    return build


def _einsum(eqn: Equation, xs: Sequence[Form], names: Sequence[Names], result: Names) -> Form:
    precision = eqn.params.get("precision")
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset) or not all(
        is_real(v.aval.dtype) for v in (*eqn.invars, *eqn.outvars)
    ):
        raise NotLazy

    return forms.combine(_sum_to(result), xs, names, result)


@rule("dot_general")
def _dot(eqn: Equation, x: Form, y: Form) -> Form:
    (x_summed, y_summed), (x_batch, y_batch) = eqn.params["dimension_numbers"]
    m, n = (v.aval.ndim for v in eqn.invars)
    shared = dict(zip([*y_summed, *y_batch], [*x_summed, *x_batch]))
    left, right = [*range(m)], [shared.get(i, m + i) for i in range(n)]
    free = [name for name in left + right if name not in shared.values()]
    return _einsum(eqn, [x, y], [left, right], [*x_batch, *free])


@rule("reduce_sum")
def _sum(eqn: Equation, x: Form) -> Form:
    names = range(eqn.invars[0].aval.ndim)
    return _einsum(eqn, [x], [names], [i for i in names if i not in eqn.params["axes"]])


@rule("thunks_gemm", "thunks_gemms")
def _matmul(eqn: Equation, x: Form, y: Form) -> Form:
    batch = range(len(_shape(eqn)) - 2)
    return _einsum(eqn, [x, y], [[*batch, *"ik"], [*batch, *"kj"]], [*batch, *"ij"])


@rule("thunks_syrk")
def _gram(eqn: Equation, x: Form) -> Form:
    batch = range(len(_shape(eqn)) - 2)
    return _einsum(eqn, [x, x], [[*batch, *"ik"], [*batch, *"jk"]], [*batch, *"ij"])


@rule("thunks_symmetrize")
def _plus_transpose(eqn: Equation, x: Form) -> Form:
    if not is_real(eqn.outvars[0].aval.dtype):
        raise NotLazy
    *batch, i, j = range(len(_shape(eqn)))
    names = [*batch, i, j], [*batch, j, i]
    return forms.combine(lambda parts, _: plus(*parts), [x, x], names, names[0])


@rule("thunks_syr2k")
def _symmetrized_product(eqn: Equation, x: Form, y: Form) -> Form:
    return _plus_transpose(eqn, _matmul(eqn, x, y))


# Entry by entry. These rules take expressions whose labels agree.


def entrywise(*names: str) -> Callable[[Callable[..., Expr]], Callable[..., Expr]]:
    def define(f: Callable[..., Expr]) -> Callable[..., Expr]:
        @rule(*names)
        def of_forms(eqn: Equation, *xs: Form) -> Form:
            axes = [range(v.aval.ndim) for v in eqn.invars]
            return forms.combine(lambda parts, _: f(eqn, *parts), xs, axes, range(len(_shape(eqn))))

        return f

    return define


def _written(eqn: Equation, *parts: Expr) -> Apply:
    def f(*xs: Array) -> Array:
        xs = tuple(x.astype(v.aval.dtype) for x, v in zip(xs, eqn.invars))
        if eqn.primitive.name == "convert_element_type":
            return xs[0].astype(eqn.params["new_dtype"])
        types = [*map(jax.typeof, xs)]
        return eqn.primitive.bind(*(vary_as(x, *types) for x in xs), **eqn.params)

    return Apply(f, eqn.outvars[0].aval.dtype, parts=parts)


# Any function of a broadcast array is a broadcast.
OF_BROADCASTS = {"abs", "exp", "log", "max", "min", "rsqrt", "sign", "sqrt", "tanh"}
OF_BROADCASTS |= {"and", "or", "not", "ge", "gt", "le", "lt"}


@entrywise(*OF_BROADCASTS)
def _of_broadcasts(eqn: Equation, *parts: Expr) -> Expr:
    expr = _written(eqn, *parts)
    is_broadcast = size_of(expr.labels) < math.prod(_shape(eqn)) or not expr.labels
    if not is_broadcast or any(node.summed for node in expr.nodes):
        raise NotLazy
    return expr


def arithmetic(*names: str) -> Callable[[Callable[..., Expr]], Callable[..., Expr]]:
    def define(f: Callable[..., Expr]) -> Callable[..., Expr]:
        def of_reals(eqn: Equation, *parts: Expr) -> Expr:
            if all(is_real(v.aval.dtype) for v in (*eqn.invars, *eqn.outvars)):
                return f(eqn, *parts)
            if eqn.primitive.name == "add" and plus(*parts) in parts:
                return plus(*parts)  # as in `iota + 0`, with which JAX makes an identity matrix
            return _of_broadcasts(eqn, *parts)

        return entrywise(*names)(of_reals)

    return define


arithmetic("add", "add_any")(lambda eqn, x, y: plus(x, y))
arithmetic("sub")(lambda eqn, x, y: plus(x, times(Constant(-1), y)))
arithmetic("neg")(lambda eqn, x: times(Constant(-1), x))
arithmetic("mul")(lambda eqn, x, y: times(x, y))
arithmetic("square")(lambda eqn, x: times(x, x))


@arithmetic("integer_pow")
def _power(eqn: Equation, x: Expr) -> Expr:
    return times(*[x] * eqn.params["y"]) if eqn.params["y"] in (1, 2) else _of_broadcasts(eqn, x)


@arithmetic("pow")
def _real_power(eqn: Equation, x: Expr, y: Expr) -> Expr:
    return times(x, x) if isinstance(y, Constant) and y.value == 2 else _of_broadcasts(eqn, x, y)


@arithmetic("div")
def _divide(eqn: Equation, x: Expr, y: Expr) -> Expr:
    _of_broadcasts(eqn, y)  # or else it is no small factor
    dtype = np.promote_types(eqn.outvars[0].aval.dtype, np.float32)
    reciprocal = Apply(lambda y: 1 / y.astype(dtype), dtype, parts=(y,))
    return Usually(parts=(_written(eqn, x, y), times(x, reciprocal)))


@entrywise("convert_element_type")
def _convert(eqn: Equation, x: Expr) -> Expr:
    old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if old == new:
        return x
    if is_real(new) and isinstance(x, Constant):
        return Constant(float(np.asarray(x.value).astype(new)))
    if not (is_real(new) and (is_real(old) or old == np.bool_)):
        return _of_broadcasts(eqn, x)
    return Usually(parts=(_written(eqn, x), x))


@entrywise("eq", "ne", "is_finite")
def _compare(eqn: Equation, x: Expr, y: Expr = Constant(math.inf)) -> Expr:  # noqa: B008
    """The tests of `nan_to_num` have known answers while x is finite."""
    name, dtype = eqn.primitive.name, eqn.invars[0].aval.dtype
    written = _written(eqn, *[x, y][: len(eqn.invars)])
    if is_real(dtype) and x is y:
        return Usually(parts=(written, Constant(name == "eq"), x))
    if is_real(dtype) and isinstance(y, Constant) and math.isinf(y.value):
        return Usually(parts=(written, Constant(name != "eq"), x))
    for index, iota in (x, y), (y, x):
        if name == "eq" and isinstance(iota, Iota) and iota.own[0] not in index.labels:
            return Usually(parts=(written, OneHot(parts=(index,), own=iota.own)))
    return _of_broadcasts(eqn, *written.parts)


@entrywise("select_n")
def _select(eqn: Equation, which: Expr, *cases: Expr) -> Expr:
    if eqn.invars[0].aval.dtype != np.bool_ or not is_real(eqn.outvars[0].aval.dtype) or cases[2:]:
        return _of_broadcasts(eqn, which, *cases)
    written = _written(eqn, which, *cases)
    if isinstance(known := usually(which), Constant):
        return Usually(parts=(written, cases[int(known.value)], which))
    masks = Apply(jnp.logical_not, np.dtype(bool), parts=(which,)), which
    return Usually(parts=(written, plus(*map(times, masks, cases))))


# Gathers and scatters are products with one-hot arrays.


def _lookup(
    eqn: Equation, indices: Form, other: Form, numbers: lax.GatherDimensionNumbers, sizes: Names
) -> Form:
    """Sums δ[rows, positions] times `other`, which is a gather's table or a scatter's updates."""
    table, index_type = eqn.invars[0].aval, eqn.invars[1].aval
    looked_up = [axis for axis in numbers.start_index_map if sizes[axis] != table.shape[axis]]
    clips = eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP
    is_gather = eqn.primitive.name == "gather"
    if (
        not is_real(table.dtype)
        or not looked_up
        or any(n != 1 if i in looked_up else n != table.shape[i] for i, n in enumerate(sizes)
               if i not in numbers.operand_batching_dims)
        or (not clips and len(looked_up) < len(numbers.start_index_map))
        or (not clips and is_gather and eqn.params["fill_value"] != 0)
        or index_type.dtype not in (np.int32, np.int64)
    ):  # fmt: skip
        raise NotLazy
    clips &= is_gather or eqn.params["mode"] == lax.GatherScatterMode.CLIP

    rows = [f"row {i}" for i in range(index_type.ndim - 1)]
    batch = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    of_table = [rows[batch[i]] if i in batch else i for i in range(table.ndim)]
    windows = (
        f"one {i}" if i in looked_up else i
        for i in range(table.ndim)
        if i not in batch and i not in numbers.collapsed_slice_dims
    )
    rest, rank = iter(rows), len(rows) + len(numbers.offset_dims)
    of_slices = [next(windows if i in numbers.offset_dims else rest) for i in range(rank)]

    def one_hot(axis: int) -> Form:
        position, n = numbers.start_index_map.index(axis), table.shape[axis]
        index = forms.cut(indices, len(rows), position, position + 1).only_block()
        expr = index.expr
        if clips:
            expr = Apply(lambda i: jnp.clip(i, 0, n - 1), index_type.dtype, parts=(expr,))
        (own,) = forms.axes_for([n])
        return forms.single(OneHot(parts=(expr,), own=own), (*index.axes[:-1], own))

    given, result = (of_table, of_slices) if is_gather else (of_slices, of_table)

    names: list[Names] = [given, *([*rows, i] for i in looked_up)]
    return forms.combine(_sum_to(result), [other, *map(one_hot, looked_up)], names, result)


@rule("gather")
def _gather(eqn: Equation, table: Form, indices: Form) -> Form:
    return _lookup(eqn, indices, table, eqn.params["dimension_numbers"], eqn.params["slice_sizes"])


@rule("scatter-add")
def _scatter_add(eqn: Equation, start: Form, indices: Form, updates: Form) -> Form:
    numbers = lax.GatherDimensionNumbers(*eqn.params["dimension_numbers"])  # of its transpose
    hidden = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    windows = (eqn.invars[2].aval.shape[i] for i in numbers.offset_dims)
    axes = range(len(_shape(eqn)))
    sizes = [1 if i in hidden else next(windows) for i in axes]
    added = _lookup(eqn, indices, updates, numbers, sizes)
    return forms.combine(lambda parts, _: plus(*parts), [start, added], [axes, axes], axes)
