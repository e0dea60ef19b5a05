"""An array as a formula in index notation, such as G[b, i, j] = Σₜ x[b, t, i] dy[b, t, j].

An expression can be read in two ways. Its tree is the program as written, and gives the same
entries. Its `terms` multiply the brackets out, so that each product can be taken in its best order.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class NotLazy(Exception):
    """The result has no structure that can be kept, so its operands must be formed."""


@dataclass(frozen=True, eq=False)
class Label:
    """An index. An expression that lacks it is constant along it."""

    size: int


Labels = tuple[Label, ...]


def shape_of(labels: Iterable[Label]) -> tuple[int, ...]:
    return tuple(label.size for label in labels)


def size_of(labels: Iterable[Label]) -> int:
    return math.prod(shape_of(labels))


def union(*groups: Iterable[Label]) -> Labels:
    return tuple(dict.fromkeys(itertools.chain(*groups)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Expr:
    parts: tuple["Expr", ...] = ()
    own: Labels = ()  # the labels that it has beside those of its parts
    summed: Labels = ()  # these appear nowhere outside it

    @cached_property
    def labels(self) -> Labels:
        found = union(*(part.labels for part in self.parts), self.own)
        return tuple(label for label in found if label not in self.summed)

    @cached_property
    def nodes(self) -> tuple["Expr", ...]:
        """It and all that it is made of, once each."""
        return tuple(dict.fromkeys(itertools.chain([self], *(p.nodes for p in self.parts))))


@dataclass(frozen=True, eq=False)
class Leaf(Expr):
    """`view` of an array that the program has. It is reshaped to its labels."""

    source: Hashable
    dtype: np.dtype
    view: Callable[[Array], Array] = lambda x: x


@dataclass(frozen=True, eq=False)
class Inverse(Leaf):
    """The inverse of its source, whose rows and columns are its last two labels."""

    solve: Callable[[Array, Array], Array] = jnp.linalg.solve


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    value: float


@dataclass(frozen=True, eq=False)
class Iota(Expr):
    """The value of its one label."""


@dataclass(frozen=True, eq=False)
class OneHot(Expr):
    """1 where its own label has the value of its one part, and 0 elsewhere."""


@dataclass(frozen=True, eq=False)
class Sum(Expr):
    pass


@dataclass(frozen=True, eq=False)
class Product(Expr):
    """The product of its parts, summed over the labels `summed`."""


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """`f` of its parts, entry by entry. In a term it is a factor like any other."""

    f: Callable[..., Array]
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Usually(Expr):
    """`written`, which equals `usual` to rounding if that and any further parts are finite."""

    written = property(lambda self: self.parts[0])
    usual = property(lambda self: self.parts[1])


def plus(*parts: Expr) -> Expr:
    kept = tuple(p for p in parts if not (isinstance(p, Constant) and p.value == 0))
    return Sum(parts=kept) if len(kept) > 1 else kept[0] if kept else Constant(0)


def times(*parts: Expr, over: Labels = ()) -> Expr:
    if not over and all(isinstance(p, Constant) and p.value == 0 for p in parts):
        return Constant(0)
    return parts[0] if len(parts) == 1 and not over else Product(parts=parts, summed=over)


def usually(expr: Expr) -> Expr:
    return usually(expr.usual) if isinstance(expr, Usually) else expr


def rebuild(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` with `change` applied to each node, from the leaves up. Shared nodes stay shared."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            parts = tuple(map(visit, node.parts))
            done[node] = change(node if parts == node.parts else replace(node, parts=parts))
        return done[node]

    return visit(expr)


def relabel(
    expr: Expr, new: Mapping[Label, Labels], starts: Mapping[Label, int | Array] | None = None
) -> Expr:
    """Renames labels, or splits them. One that has a start is first cut to its new size."""
    new = {old: labels for old, labels in new.items() if labels != (old,) and old in expr.labels}
    cuts = starts or {}

    def change(node: Expr) -> Expr:
        if not any(label in new for label in node.own):
            return node
        own = tuple(x for label in node.own for x in new.get(label, (label,)))
        if shape_of(own) == shape_of(node.own) and not cuts:
            return replace(node, own=own)
        if isinstance(node, Iota):
            count = node.own[0].size
            node = Leaf(None, np.dtype("int32"), lambda _: jnp.arange(count), own=node.own)
        if type(node) is not Leaf:
            raise NotLazy
        leaf = node

        def view(x: Array) -> Array:
            x = leaf.view(x).reshape(shape_of(leaf.own))
            for axis, label in enumerate(leaf.own):
                if label in cuts:
                    x = lax.dynamic_slice_in_dim(x, cuts[label], size_of(new[label]), axis)
            return x

        return replace(leaf, own=own, view=view)

    return rebuild(expr, change) if new else expr


def leaves(expr: Expr) -> list[Leaf]:
    return [node for node in expr.nodes if isinstance(node, Leaf) and node.source is not None]


class Term(NamedTuple):
    """A product. Each label that the reader does not keep is summed."""

    scale: float
    factors: tuple[Expr, ...]


def terms(expr: Expr) -> Iterator[Term]:
    match expr:
        case Constant(value):
            if value != 0:
                yield Term(value, ())
        case Usually():
            yield from terms(expr.usual)
        case Sum():
            for part in expr.parts:
                yield from terms(part)
        case Product():
            # In a square, each copy of a sum needs an index of its own.
            fresh = {label: (Label(label.size),) for label in expr.summed}
            for choice in itertools.product(*map(terms, expr.parts)):
                factors = [factor for term in choice for factor in term.factors]
                absent = set(expr.summed).difference(*(factor.labels for factor in factors))
                scale = math.prod(term.scale for term in choice) * size_of(absent)
                yield Term(scale, tuple(relabel(factor, fresh) for factor in factors))
        case _:
            yield Term(1, (expr,))


def count_terms(expr: Expr) -> int:
    match usually(expr):
        case Constant(value):
            return int(value != 0)
        case Sum(parts=parts):
            return sum(map(count_terms, parts))
        case Product(parts=parts):
            return math.prod(map(count_terms, parts))
    return 1
