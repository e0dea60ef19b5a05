"""How expressions stand for an array's axes, through reshapes and concatenations."""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from thunks._lazy._expressions import (
    Expr,
    Label,
    Labels,
    Leaf,
    NotLazy,
    leaves,
    plus,
    relabel,
    shape_of,
    size_of,
)

Names = Sequence[Hashable]  # one for each axis, as the letters of an einsum
Build = Callable[[list[Expr], Mapping[Hashable, Labels]], Expr]


class Block(NamedTuple):
    expr: Expr
    axes: tuple[Labels, ...]  # an axis of size 1 has no label, and a merged one has several

    @property
    def labels(self) -> Labels:
        return tuple(itertools.chain(*self.axes))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(size_of, self.axes))


class Form(NamedTuple):
    """An array, as blocks that are concatenated along `axis`."""

    blocks: tuple[Block, ...]
    axis: int = 0

    @property
    def leaves(self) -> list[Leaf]:
        return [leaf for block in self.blocks for leaf in leaves(block.expr)]

    def edges(self) -> list[int]:
        return [0, *itertools.accumulate(block.shape[self.axis] for block in self.blocks)]

    def only_block(self) -> Block:
        if len(self.blocks) > 1:
            raise NotLazy
        return self.blocks[0]


def axes_for(shape: Iterable[int]) -> tuple[Labels, ...]:
    return tuple(() if n == 1 else (Label(n),) for n in shape)


def single(expr: Expr, axes: Iterable[Labels]) -> Form:
    return Form((Block(expr, tuple(axes)),))


def dense(source: Hashable, shape: Sequence[int], dtype: np.dtype) -> Form:
    axes = axes_for(shape)
    return single(Leaf(source, dtype, own=tuple(itertools.chain(*axes))), axes)


def move_axes(form: Form, origins: Sequence[int | None], shape: Sequence[int]) -> Form:
    """Axis i of the result is axis `origins[i]`. It is constant along those that are new."""

    def move(block: Block) -> Block:
        new = axes_for(shape)
        is_cut = [len(form.blocks) > 1 and i == form.axis for i in origins]
        axes = (
            block.axes[i] if i is not None and (block.axes[i] or cut) else labels
            for i, labels, cut in zip(origins, new, is_cut)
        )
        return Block(block.expr, tuple(axes))

    return Form(tuple(map(move, form.blocks)), origins.index(form.axis) if form.blocks[1:] else 0)


def reshape(form: Form, shape: Sequence[int]) -> Form:
    if len(form.blocks) == 1:
        (block,) = form.blocks
        flat = _finest([shape_of(block.labels), shape])
        expr = relabel(block.expr, dict(zip(block.labels, _group(flat, shape_of(block.labels)))))
        return single(expr, _group(flat, shape))
    before, length = size_of(itertools.chain(*form.blocks[0].axes[: form.axis])), form.edges()[-1]
    for axis, n in enumerate(shape):  # the concatenated axis must come through whole
        if n == length and np.prod(shape[:axis], dtype=int) == before:
            shapes = ([*shape[:axis], b.shape[form.axis], *shape[axis + 1 :]] for b in form.blocks)
            return concatenate([reshape(Form((b,)), s) for b, s in zip(form.blocks, shapes)], axis)
    raise NotLazy


def concatenate(forms: Sequence[Form], axis: int) -> Form:
    if any(form.blocks[1:] and form.axis != axis for form in forms):
        raise NotLazy
    return Form(tuple(block for form in forms for block in form.blocks), axis)


def cut(form: Form, axis: int, start: int, stop: int) -> Form:
    """The slice `start:stop` along an axis."""

    def of_block(block: Block, start: int, stop: int) -> Block:
        if (start, stop) == (0, block.shape[axis]):
            return block
        old, *inner = block.axes[axis]
        if start % (step := size_of(inner)) or stop % step:
            raise NotLazy
        (new,) = axes_for([(stop - start) // step])
        expr = relabel(block.expr, {old: new}, {old: start // step})
        return Block(expr, (*block.axes[:axis], (*new, *inner), *block.axes[axis + 1 :]))

    if axis != form.axis:
        return form._replace(blocks=tuple(of_block(b, start, stop) for b in form.blocks))
    blocks = (
        of_block(block, max(start, low) - low, min(stop, high) - low)
        for block, (low, high) in zip(form.blocks, itertools.pairwise(form.edges()))
        if low < stop and start < high
    )
    return Form(tuple(blocks), axis)


def combine(build: Build, forms: Sequence[Form], names: Sequence[Names], result: Names) -> Form:
    """`build(expressions, labels)` with the operands' axes matched by name, as in an einsum.

    An axis of size 1 broadcasts. `build` must sum over the labels of a name that `result` lacks.
    """
    pieces = [(ns[form.axis], form.edges()) for form, ns in zip(forms, names) if form.blocks[1:]]
    if not pieces:
        return _combine_blocks(build, [form.blocks[0] for form in forms], names, result)
    name = pieces[0][0]
    if any(other != name for other, _ in pieces):
        raise NotLazy

    def part(form: Form, ns: Names, start: int, stop: int) -> Block:
        is_long = name in ns and (form.blocks[1:] or form.blocks[0].axes[ns.index(name)])
        return (cut(form, ns.index(name), start, stop) if is_long else form).only_block()

    parts = [
        _combine_blocks(build, [part(*x, *span) for x in zip(forms, names)], names, result)
        for span in itertools.pairwise(sorted({edge for _, edges in pieces for edge in edges}))
    ]
    if name in result:
        return concatenate(parts, result.index(name))
    return combine(lambda exprs, _: plus(*exprs), parts, [result] * len(parts), result)


def _combine_blocks(
    build: Build, blocks: Sequence[Block], names: Sequence[Names], result: Names
) -> Form:
    given: dict[Hashable, list[Labels]] = {name: [] for name in result}
    for block, ns in sorted(zip(blocks, names), key=lambda x: -len(x[0].expr.nodes)):
        for name, labels in zip(ns, block.axes, strict=True):
            given.setdefault(name, []).extend([labels] if labels else [])

    # The largest operand keeps its labels if it can, so that `where(x != x, 0, x)` holds x once.
    common: dict[Hashable, Labels] = {}
    for name, options in given.items():
        fresh = _finest(map(shape_of, options))
        is_free = options and set(options[0]).isdisjoint(itertools.chain(*common.values()))
        keeps = name in result and is_free and len(options[0]) == len(fresh)
        common[name] = options[0] if keeps else fresh

    def align(block: Block, ns: Names) -> Expr:
        new: dict[Label, Labels] = {}
        for name, labels in zip(ns, block.axes):
            new.update(zip(labels, _group(common[name], shape_of(labels))))
        return relabel(block.expr, new)

    return single(build([*map(align, blocks, names)], common), (common[name] for name in result))


def _finest(shapes: Iterable[Sequence[int]]) -> Labels:
    """New labels that can be grouped into each of these shapes of one size."""
    strides = sorted({1}.union(*(itertools.accumulate(shape, operator.mul) for shape in shapes)))
    if any(high % low for low, high in itertools.pairwise(strides)):
        raise NotLazy
    return tuple(Label(high // low) for low, high in itertools.pairwise(strides))


def _group(labels: Labels, shape: Sequence[int]) -> list[Labels]:
    """Consecutive runs of `labels` with these sizes."""
    rest, groups = iter(labels), []
    for n in shape:
        group: Labels = ()
        while size_of(group) < n:
            group += (next(rest),)
        groups.append(group)
    return groups
