"""Computes a form from its terms, and as written wherever that could change the answer.

Three things can. A product in another order may overflow or underflow, NaN and infinity may go
elsewhere, and terms that cancel may lose more digits. Each is checked when the program runs.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thunks._compat import Aval, Tracer, vary_as
from thunks._kernels.branches import any_in_batch
from thunks._lazy._expressions import (
    Apply,
    Constant,
    Expr,
    Inverse,
    Iota,
    Label,
    Labels,
    Leaf,
    NotLazy,
    OneHot,
    Product,
    Sum,
    Term,
    Usually,
    count_terms,
    leaves,
    relabel,
    shape_of,
    size_of,
    terms,
    times,
    union,
    usually,
)
from thunks._lazy._forms import Block, Form
from thunks._lazy._primitives import is_real
from thunks._lazy._tensors import MOVE, Reader, Tensor, as_written, contract, entrywise

Arrays = Mapping[Hashable, Array]
R = TypeVar("R")

SCOPE = "thunks_shortcut"  # by which a later pass knows this code from the user's
MOST_TERMS = 32  # for each block of an operand
BRANCHING = 2**19  # the cost of the checks' branches, as measured in _tensors.py

# A square whose terms' own squares add up to κ² times as much has an error of κ² eps.
MOST_CANCELLATION_IN_A_SQUARE = 8
MOST_CANCELLATION = 16


class Shortcut:
    """It or its `costs` raise NotLazy if the form has none."""

    def __init__(self, form: Form, aval: Aval) -> None:
        if aval.weak_type or not is_real(aval.dtype):
            raise NotLazy
        self._axis, self._aval = form.axis, aval
        self._blocks = [_Block(block, aval.dtype) for block in form.blocks]
        self.sources = list(dict.fromkeys(leaf.source for leaf in form.leaves))

    def costs(self) -> Iterator[float]:
        """Its cost, piece by piece. Planning takes time, so a loser is planned no further."""
        for block in self._blocks:
            yield from block.costs()

    def __call__(self, *operands: Array) -> Array:
        """Takes the arrays for `sources`."""

        @jax.named_scope(SCOPE)
        def run(*operands: Array) -> Array:
            parts = [block(dict(zip(self.sources, operands))) for block in self._blocks]
            return lax.concatenate(parts, self._axis) if parts[1:] else parts[0]

        if (mesh := self._aval.sharding.mesh).explicit_axes:  # XLA places the intermediates
            with jax.sharding.use_abstract_mesh(mesh):
                return jax.sharding.auto_axes(run, out_sharding=self._aval.sharding)(*operands)
        return vary_as(run(*operands), self._aval)


class _Block:
    def __init__(self, block: Block, dtype: np.dtype) -> None:
        self._expr, self._labels, self._shape = block.expr, block.labels, block.shape
        self._dtype = dtype
        dtypes = {dtype, *(x.dtype for x in self._expr.nodes if isinstance(x, Leaf | Apply))}
        widths = [max(4, dtype.itemsize) for dtype in dtypes if is_real(dtype)]
        self._narrowest, self._widest = (np.dtype(f"f{f(widths)}") for f in (min, max))
        if any(count_terms(part) > MOST_TERMS for part in _summands(self._expr)):
            raise NotLazy

    @functools.cached_property
    def _terms(self) -> list[Tensor]:
        return [_product(term, self._labels) for term in terms(self._expr)]

    @functools.cached_property
    def _squares(self) -> list[Tensor]:
        return [_square(sums, self._labels) for sums in _squared(self._expr)]

    def costs(self) -> Iterator[float]:
        if not _is_plain(self._expr, self._labels):
            sizes = {leaf.source: size_of(leaf.own) for leaf in leaves(self._expr)}
            yield BRANCHING + MOVE / 4 * sum(sizes.values())
        yield MOVE * size_of(self._labels) * max(count_terms(self._expr) - 1, 0)
        yield from (_product(term, self._labels).cost for term in terms(self._expr))
        # XLA merges the check of a norm with the norm.
        yield sum(s.cost for s in self._squares if set(s.labels) != set(self._labels))

    def __call__(self, arrays: Arrays) -> Array:
        arrays = {leaf.source: arrays[leaf.source] for leaf in leaves(self._expr)}
        sources, types = list(arrays), [*map(jax.typeof, arrays.values())]

        def finish(y: Array) -> Array:
            y = jnp.broadcast_to(y, shape_of(self._labels)).reshape(self._shape)
            return vary_as(y.astype(self._dtype), *types)

        def reader(xs: Sequence[Array]) -> Reader:
            return Reader(dict(zip(sources, xs)), self._widest)

        def by_terms(xs: Sequence[Array]) -> tuple[Array, Array]:
            y, has_cancelled = self._by_terms(reader(xs))
            return finish(y), vary_as(has_cancelled, *types)

        def written(xs: Sequence[Array]) -> Array:
            parts = (_in_slices(x, self._labels, reader(xs)) for x in _summands(self._expr))
            return finish(functools.reduce(jnp.add, parts))

        xs = list(arrays.values())
        if _is_plain(self._expr, self._labels):
            return by_terms(xs)[0]
        is_unsafe = ~self._is_in_range(reader(lax.stop_gradient(xs)))
        if len(self._terms) < 2 and not self._squares:
            return _branch(is_unsafe, written, lambda xs: by_terms(xs)[0], xs)
        nothing = finish(jnp.zeros(())), vary_as(jnp.array(True), *types)
        y, has_failed = _branch(is_unsafe, lambda xs: nothing, by_terms, xs)
        return _branch(has_failed, lambda xs: written(xs[1:]), lambda xs: xs[0], [y, *xs])

    def _by_terms(self, read: Reader) -> tuple[Array, Array]:
        parts = [read.full(term, self._labels) for term in self._terms]
        y = functools.reduce(jnp.add, parts) if parts else jnp.zeros((), read.dtype)
        is_accurate = [read(square).all() for square in self._squares]
        if len(parts) > 1:
            peak = _largest(sum((abs(part) for part in parts), jnp.zeros((), read.dtype)))
            is_accurate.append(jnp.isfinite(peak) & (peak <= MOST_CANCELLATION * _largest(y)))
        return y, ~functools.reduce(jnp.logical_and, is_accurate, jnp.array(True))

    def _is_in_range(self, read: Reader) -> Array:
        """Whether every factor is finite, and no product of some of them can leave the range."""
        known: dict[Expr, Tensor] = {}

        @functools.cache
        def bounds(expr: Expr, is_strict: bool) -> tuple[Array, Array]:
            """The most by which the factors can raise a number, and lower it."""
            one, parts = jnp.ones((), read.dtype), expr.parts
            if isinstance(expr, Usually):
                parts, is_strict = parts[1:], is_strict or len(parts) > 2
            elif isinstance(expr, Sum) and not is_strict:
                parts = tuple(p for p in parts if type(p) is not Leaf or p.labels != expr.labels)
            elif not isinstance(expr, Sum | Product):
                if isinstance(expr, Inverse):  # a solve is as safe as the inverse
                    return one, one
                if not (
                    isinstance(expr, Constant) or is_real(getattr(expr, "dtype", np.dtype(int)))
                ):
                    return one, one
                peak = _largest(read.number(as_written(expr, known)))
                return jnp.maximum(peak, 1), jnp.where(peak == 0, 1, jnp.minimum(peak, 1))
            ups, downs = zip((one, one), *(bounds(part, is_strict) for part in parts))
            up, down = (
                (jnp.multiply,) * 2 if isinstance(expr, Product) else (jnp.maximum, jnp.minimum)
            )
            return functools.reduce(up, ups), functools.reduce(down, downs)

        # NaN in a dense summand shows in the result, unless a one-hot factor passes it over.
        has_one_hot = any(isinstance(node, OneHot) for node in self._expr.nodes)
        up, down = bounds(self._expr, has_one_hot or len(self._terms) < 2)
        info = np.finfo(self._narrowest)
        # What underflows is lost as written too, unless other factors would have raised it again.
        return (up <= np.sqrt(info.max)) & ((down >= info.tiny / info.eps) | (up <= 16))


def _largest(x: Array) -> Array:
    """The largest magnitude. As bits, NaN is larger still, where XLA's `max` may skip it."""
    bits = lax.bitcast_convert_type(abs(x), np.dtype(f"i{x.dtype.itemsize}"))
    return lax.bitcast_convert_type(bits.max(), x.dtype)


def _branch(
    flag: Array,
    if_true: Callable[[Sequence[Array]], R],
    if_false: Callable[[Sequence[Array]], R],
    xs: Sequence[Array],
) -> R:
    """A `cond` that stays one under `vmap`, and that keeps only `xs` for a backward pass."""
    if not isinstance(flag, Tracer):
        return (if_true if flag else if_false)(xs)
    choose = jax.checkpoint(
        lambda flag, xs: lax.cond(flag, if_true, if_false, xs), prevent_cse=False
    )
    return choose(any_in_batch(flag), xs)


def _summands(expr: Expr) -> Sequence[Expr]:
    return expr.parts if isinstance(expr, Sum) else [expr]


def _product(term: Term, kept: Labels) -> Tensor:
    product = contract(term.factors, kept)
    return product if term.scale == 1 else entrywise(lambda x: float(term.scale) * x, product)


def _is_plain(expr: Expr, kept: Labels) -> bool:
    """Whether it is one product of two arrays, which multiplies just what the program does."""
    if count_terms(expr) != 1 or any(isinstance(x, Usually) and x.parts[2:] for x in expr.nodes):
        return False
    ((scale, factors),) = terms(expr)
    arrays = [f for f in factors if not (isinstance(f, OneHot) and isinstance(f.parts[0], Iota))]
    lone = [
        l for l in union(*(f.labels for f in arrays)) if sum(l in f.labels for f in factors) < 2
    ]
    return (
        scale == 1
        and len(arrays) <= 2
        and all(isinstance(f, Leaf) for f in arrays)
        and len(leaves(expr)) <= len(arrays)
        and set(lone) <= set(kept)
    )


def _is_a_sum(expr: Expr) -> bool:
    expr = usually(expr)
    if isinstance(expr, Product):
        return bool(expr.summed) or any(map(_is_a_sum, expr.parts))
    return isinstance(expr, Sum) and (count_terms(expr) > 1 or any(map(_is_a_sum, expr.parts)))


def _squared(expr: Expr) -> Iterator[list[Expr]]:
    """The sums that are multiplied by another sum. Multiplying out squares their cancellation.

    The blocks of one concatenated array come together, since only their total norm matters.
    """
    expr, blocks = usually(expr), []
    if isinstance(expr, Product):
        yield from ([part] for part in [*filter(_is_a_sum, expr.parts)][1:])
    if isinstance(expr, Sum | Product):
        for part in dict.fromkeys(expr.parts):
            if isinstance(expr, Sum) and _is_a_square(part):
                blocks.append(part.parts[1])
                yield from _squared(part.parts[1])
            else:
                yield from _squared(part)
    if any(map(_is_a_sum, blocks)):
        yield blocks


def _is_a_square(expr: Expr) -> bool:
    sources = [[leaf.source for leaf in leaves(part)] for part in expr.parts]
    return isinstance(expr, Product) and len(sources) == 2 and sources[0] == sources[1]


def _square(blocks: Sequence[Expr], kept: Labels) -> Tensor:
    """For each kept index, whether the norm of the blocks is near that of their terms apart."""

    def squared(factor: Expr) -> Expr:
        if isinstance(factor, OneHot):
            return factor
        if isinstance(factor, Inverse):
            raise NotLazy
        return times(factor, factor)

    apart: list[Term] = []
    together: list[Term] = []
    for expr in blocks:
        rest = tuple(label for label in expr.labels if label not in kept)
        spans = [{*kept} & {*union(*(f.labels for f in t.factors))} for t in terms(expr)]
        if any(x - y and y - x for x in spans for y in spans):
            raise NotLazy  # as in the distances between points, of which some pair will be near
        together += terms(times(expr, expr, over=rest))
        for scale, factors in terms(expr):
            repeats = size_of(set(rest).difference(*(f.labels for f in factors)))
            apart.append(Term(repeats * scale**2, tuple(map(squared, factors))))

    def total(expanded: Sequence[Term]) -> Tensor:
        return entrywise(lambda *xs: sum(xs, jnp.zeros(())), *(_product(t, kept) for t in expanded))

    return entrywise(
        lambda x, y: x <= MOST_CANCELLATION_IN_A_SQUARE * y, total(apart), total(together)
    )


def _in_slices(expr: Expr, kept: Labels, read: Reader) -> Array:
    """`expr` as written, in slices, since XLA reserves memory for both sides of a `cond`."""
    label, step = _slicing(expr)
    if label is None:
        return read.number(as_written(expr), kept)

    @jax.checkpoint
    def one_slice(start: Array) -> Array:
        part = Label(step)
        new = {label: (part,)}
        if label in expr.summed:
            inner = relabel(replace(expr, summed=()), new, {label: start})
            sliced = replace(inner, summed=tuple(part if l is label else l for l in expr.summed))
        else:
            sliced = relabel(expr, new, {label: start})
        labels = tuple(part if l is label else l for l in kept)
        return Reader(read.arrays, read.dtype).number(as_written(sliced), labels)

    def add_slice(i: Array, y: Array) -> Array:
        if label in kept:
            return lax.dynamic_update_slice_in_dim(
                y, one_slice(i * step), i * step, kept.index(label)
            )
        return y + one_slice(i * step)

    zeros = jnp.zeros([l.size if l in expr.labels else 1 for l in kept], read.dtype)
    start = vary_as(zeros, *map(jax.typeof, read.arrays.values()))
    return lax.fori_loop(0, label.size // step, add_slice, start)


def _slicing(expr: Expr) -> tuple[Label | None, int]:
    """The label to slice, and a width at which nothing is much larger than the arrays at hand.

    A batch, which may be split between devices, is on all of the arrays, and so is the last choice.
    """
    largest = max((node.labels for node in expr.nodes), key=size_of)
    rigid = union(*(node.own for node in expr.nodes if isinstance(node, OneHot | Inverse)))
    options = [l for l in largest if l in expr.labels + expr.summed and l not in rigid]
    arrays = leaves(expr)
    room = max([2**14, *(n for x in arrays if (n := size_of(x.own)) < size_of(largest))])
    if not options or size_of(largest) <= room:
        return None, 0
    label = max(options, key=lambda l: (any(l not in x.own for x in arrays if x.own[1:]), l.size))
    widest = max(1, room * label.size // size_of(largest))
    return label, next(n for n in range(widest, 0, -1) if label.size % n == 0)
