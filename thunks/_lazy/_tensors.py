"""How to compute an expression, and what that costs. Nothing runs until a `Reader` asks.

Costs are times, in multiplications inside a large matrix product.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
import opt_einsum
from jax import Array, lax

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
    Usually,
    relabel,
    shape_of,
    size_of,
    union,
    usually,
)

MOVE = 24  # the cost of bringing an entry from memory, or of storing it


@dataclass(frozen=True, eq=False)
class Tensor:
    labels: Labels
    cost: float
    compute: Callable[["Reader"], Array]


@dataclass
class Reader:
    """Computes each tensor once, from the program's arrays, with arithmetic in `dtype`."""

    arrays: Mapping[Hashable, Array]
    dtype: np.dtype
    done: dict[Tensor, Array] = field(default_factory=dict)

    def __call__(self, tensor: Tensor, labels: Labels | None = None) -> Array:
        """With `labels`, it has those axes, of size 1 where it is constant."""
        if tensor not in self.done:
            self.done[tensor] = tensor.compute(self)
        x = self.done[tensor]
        if labels is None:
            return x
        order = [tensor.labels.index(label) for label in labels if label in tensor.labels]
        return x.transpose(order).reshape([l.size if l in tensor.labels else 1 for l in labels])

    def source(self, key: Hashable) -> Array:
        """A leaf that has no source makes its own entries."""
        return jnp.zeros(()) if key is None else self.arrays[key]

    def number(self, tensor: Tensor, labels: Labels | None = None) -> Array:
        return self(tensor, labels).astype(self.dtype)

    def full(self, tensor: Tensor, labels: Labels) -> Array:
        return jnp.broadcast_to(self(tensor, labels), shape_of(labels))


def entrywise(f: Callable[..., Array], *tensors: Tensor) -> Tensor:
    labels = union(*(t.labels for t in tensors))
    cost = sum(t.cost for t in tensors) + size_of(labels)
    return Tensor(labels, cost, lambda read: f(*(read.full(t, labels) for t in tensors)))


def as_written(expr: Expr, known: dict[Expr, Tensor] | None = None) -> Tensor:
    """The entries of `expr`, with its brackets where the program has them."""
    known = {} if known is None else known
    if expr not in known:
        known[expr] = _as_written(expr, functools.partial(as_written, known=known))
    return known[expr]


def _as_written(expr: Expr, of: Callable[[Expr], Tensor]) -> Tensor:
    labels = expr.labels
    match expr:
        case Inverse():
            eye = Leaf(None, expr.dtype, lambda _: jnp.eye(labels[-1].size), own=labels[-2:])
            inner = Label(labels[-1].size)
            pair = relabel(expr, {labels[-1]: (inner,)}), relabel(eye, {labels[-2]: (inner,)})
            return contract(pair, labels)
        case Leaf(source, _, view):
            return Tensor(
                labels, 0, lambda read: view(read.source(source)).reshape(shape_of(labels))
            )
        case Constant(value):
            return Tensor((), 0, lambda read: jnp.asarray(value))
        case Iota():
            return Tensor(labels, 0, lambda read: jnp.arange(size_of(labels)))
        case Apply(f):
            return entrywise(f, *map(of, expr.parts))
        case Usually():
            return of(expr.written)
        case Sum():
            return entrywise(
                lambda *xs: functools.reduce(jnp.add, xs), *map(_number, map(of, expr.parts))
            )
        case Product():
            product = contract(expr.parts, labels, of)
            absent = set(expr.summed).difference(*(part.labels for part in expr.parts))
            return entrywise(lambda x: x * size_of(absent), product) if absent else product
    return contract([expr], labels)


def _number(tensor: Tensor) -> Tensor:
    return Tensor(tensor.labels, tensor.cost, lambda read: read.number(tensor))


def contract(
    factors: Sequence[Expr], kept: Labels, of: Callable[[Expr], Tensor] = as_written
) -> Tensor:
    """The product of `factors`, summed over all labels but `kept`, in a cheap order.

    The result lacks a kept label that no factor has.
    """
    factors = _without_identities(factors, kept)
    spikes = [(of(f.parts[0]), f.own[0]) for f in factors if isinstance(f, OneHot)]
    inverses = [f for f in factors if isinstance(f, Inverse)]
    dense = [of(f) for f in factors if not isinstance(f, OneHot | Inverse)]
    kept = tuple(label for label in kept if any(label in f.labels for f in factors))
    if inverses and (spikes or len(inverses) > 1 or not dense):
        dense, inverses = [*dense, *map(as_written, inverses)], []
    if inverses:
        dense = _solve(inverses[0], dense, kept)

    # δ[i, v] y[v] = δ[i, v] y[i]. After that only δ has v, so it is a mask or a scatter.
    places: dict[Label, Tensor] = {}
    while spikes:
        (index, label), *spikes = spikes
        if any(
            label in other.labels for other in (index, *places.values(), *(s for s, _ in spikes))
        ):
            dense.append(entrywise(jnp.equal, index, as_written(Iota(own=(label,)))))
            continue
        dense = [_take(t, label, index) if label in t.labels else t for t in dense]
        dense += [entrywise(jnp.equal, index, other) for other, l in spikes if l is label]
        spikes = [spike for spike in spikes if spike[1] is not label]
        if label in kept:
            places[label] = index
        else:
            dense.append(entrywise(lambda i, n=label.size: (i >= 0) & (i < n), index))
    return _scatter(dense, places, kept) if places else _einsum(dense, kept)


def _without_identities(factors: Sequence[Expr], kept: Labels) -> Sequence[Expr]:
    """A sum with δ[i, j] only renames an index."""
    for f in factors:
        if isinstance(f, OneHot) and isinstance(usually(f.parts[0]), Iota) and len(f.labels) == 2:
            old, new = sorted(f.labels, key=lambda label: label in kept)
            rest = [other for other in factors if other is not f]
            is_square = old.size == new.size and old not in kept
            has_both = any({old, new} <= set(other.labels) for other in rest)
            if is_square and not has_both and any(old in other.labels for other in rest):
                return _without_identities([relabel(x, {old: (new,)}) for x in rest], kept)
    return factors


def _einsum(tensors: Sequence[Tensor], kept: Labels) -> Tensor:
    if not tensors:
        return Tensor((), 0, lambda read: jnp.ones((), read.dtype))
    counts = Counter(label for t in tensors for label in t.labels)
    shared = union(kept, (label for label, count in counts.items() if count > 1))
    tensors = [t if set(t.labels) <= set(shared) else _multiply([t], shared) for t in tensors]
    every = union(*(t.labels for t in tensors))
    inputs = tuple(tuple(map(every.index, t.labels)) for t in tensors)
    output = tuple(i for i, label in enumerate(every) if label in kept)
    rest = list(tensors)
    for positions in _best_order(inputs, output, shape_of(every)):
        now = [rest.pop(i) for i in sorted(positions, reverse=True)][::-1]
        rest.append(_multiply(now, union(kept, *(t.labels for t in rest))))
    return rest[0]


@functools.lru_cache(1024)
def _best_order(
    inputs: tuple[tuple[int, ...], ...], output: tuple[int, ...], sizes: tuple[int, ...]
) -> Sequence[Sequence[int]]:
    """Which tensors to multiply at each step. Their product goes to the end of the list."""
    if len(inputs) < 3:
        return [(0, 1)][: len(inputs) - 1]
    letters = [frozenset(map(chr, axes)) for axes in (*inputs, output)]
    return opt_einsum.paths.auto(
        letters[:-1], letters[-1], {chr(i): n for i, n in enumerate(sizes)}
    )


def _multiply(tensors: Sequence[Tensor], needed: Labels) -> Tensor:
    """The product of one tensor or two, summed over the labels that are not needed."""
    every = union(*(t.labels for t in tensors))
    labels = tuple(label for label in needed if label in every)
    widest = max((t.labels for t in tensors), key=size_of)
    is_matrix_product = len(labels) < len(every) and len(widest) < len(every)

    def by_dot(read: Reader) -> Array:
        operands = [x for t in tensors for x in (read.number(t), [*map(every.index, t.labels)])]
        return jnp.einsum(*operands, [*map(every.index, labels)], precision=lax.Precision.HIGHEST)

    def by_entries(read: Reader) -> Array:
        """XLA fuses this into one pass, where a `dot_general` would copy its operands."""
        product = functools.reduce(jnp.multiply, (read.number(t, order) for t in tensors))
        return product.sum([i for i, label in enumerate(order) if label not in labels])

    order = union(widest, every)
    moved = size_of(labels) + sum(size_of(t.labels) for t in tensors)
    cost = sum(t.cost for t in tensors) + size_of(every) + MOVE * moved
    if is_matrix_product:
        return Tensor(labels, cost, by_dot)
    return Tensor(tuple(label for label in order if label in labels), cost, by_entries)


def _coordinates(read: Reader, label: Label, labels: Labels, index: Tensor | None) -> Array:
    """Positions along `label`: those that `index` names, or else all. None is negative."""
    i = read(index or as_written(Iota(own=(label,))), labels)
    return jnp.where(i < 0, label.size, i) if index else i


def _take(tensor: Tensor, label: Label, index: Tensor) -> Tensor:
    """`tensor` at `label = index`, or zero where that is out of range."""
    paired = tuple(l for l in tensor.labels if l in index.labels)
    whole = tuple(l for l in tensor.labels if l is not label and l not in paired)

    def compute(read: Reader) -> Array:
        at = [_coordinates(read, l, index.labels, None) for l in paired]
        at.append(_coordinates(read, label, index.labels, index))
        x = read.number(tensor, (*paired, label, *whole))
        return x.at[tuple(at)].get(mode="fill", fill_value=0)

    labels = index.labels + whole
    return Tensor(labels, tensor.cost + index.cost + 2 * MOVE * size_of(labels), compute)


def _scatter(dense: Sequence[Tensor], places: Mapping[Label, Tensor], kept: Labels) -> Tensor:
    """Adds the product of `dense` into zeros, at the places that the indices name."""
    rows = union(*(index.labels for index in places.values()))
    paired = tuple(l for l in kept if l in rows)
    whole = tuple(l for l in kept if l not in places and l not in rows)
    updates, labels = _einsum(dense, rows + whole), (*paired, *places, *whole)

    def compute(read: Reader) -> Array:
        at = tuple(_coordinates(read, l, rows, places.get(l)) for l in (*paired, *places))
        zeros = jnp.zeros(shape_of(labels), read.dtype)
        return zeros.at[at].add(read.full(updates, rows + whole), mode="drop")

    return Tensor(
        labels, updates.cost + MOVE * (size_of(labels) + 2 * size_of(rows + whole)), compute
    )


def _solve(inverse: Inverse, dense: Sequence[Tensor], kept: Labels) -> list[Tensor]:
    """Solves with the factors on one side of the inverse, in place of multiplying by it."""
    batch, sides = inverse.own[:-2], inverse.own[-2:]
    for turned in False, True:
        row, column = sides[::-1] if turned else sides
        near = [t for t in dense if column in t.labels]
        if column not in kept and near and not any(row in t.labels for t in near):
            break
    else:
        raise NotLazy
    far = [t for t in dense if t not in near]
    later = union(kept, *(t.labels for t in far))
    free = tuple(l for l in union(*(t.labels for t in near)) if l in later and l not in batch)
    b, n = _einsum(near, (*batch, column, *free)), row.size

    def compute(read: Reader) -> Array:
        a = inverse.view(read.arrays[inverse.source]).reshape(shape_of(inverse.own))
        columns = read.full(b, (*batch, column, *free)).reshape(*shape_of(batch), n, -1)
        x = inverse.solve((a.mT if turned else a).astype(read.dtype), columns)
        return x.reshape(shape_of((*batch, row, *free)))

    cost = b.cost + size_of(batch) * n * n * (n / 3 + size_of(free) + MOVE)
    return [*far, Tensor((*batch, row, *free), cost, compute)]
