"""Flat lists of arrays, masks over them, and the pytrees that they come from."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar

import jax

T = TypeVar("T")

# Python's types cannot describe these two, so the names only say what is meant.
PyTree: TypeAlias = Any
Leaf: TypeAlias = Any  # mostly an array. Among tangents and cotangents, None is zero

Arrays = Sequence[Leaf]
Mask = Sequence[bool]
Flat = Callable[..., Arrays]  # takes arrays, one an argument

_HOLE = object()


class TreeDef(Protocol):
    """The structure of a pytree. Type checkers cannot read JAX's own class in JAX 0.10."""

    @property
    def num_leaves(self) -> int: ...
    def unflatten(self, leaves: Iterable[Leaf], /) -> PyTree: ...
    def children(self) -> Sequence["TreeDef"]: ...
    def node_data(self) -> tuple[type, object] | None: ...


def select(xs: Iterable[Leaf], mask: Iterable[bool]) -> list[Leaf]:
    return [*itertools.compress(xs, mask)]


def scatter(xs: Iterable[Leaf], mask: Mask) -> list[Leaf]:
    """The inverse of `select`, with `None` in the gaps."""
    rest = iter(xs)
    return [next(rest) if keep else None for keep in mask]


def present(xs: Iterable[object]) -> list[bool]:
    return [x is not None for x in xs]


def restrict(fn: Callable[..., T], args: Arrays, mask: Mask) -> Callable[..., T]:
    """`fn` as a function of the arguments in `mask`, with the others fixed."""
    return lambda *xs: fn(*(x if m else a for a, x, m in zip(args, scatter(xs, mask), mask)))


def jvp_along(fn: Flat, args: Arrays, moving: Mask, tangents: Arrays) -> tuple[Arrays, Arrays]:
    """`jax.jvp`, with `tangents` for the `moving` arguments and no arrays of zeros for the rest."""
    return jax.jvp(restrict(fn, args, moving), select(args, moving), list(tangents))


@dataclass(frozen=True)
class Template:
    """A pytree with some of its leaves taken out."""

    HOLE: ClassVar["Template"]  # what is left of a single leaf

    tree: TreeDef
    leaves: list[Leaf]

    @staticmethod
    def split(value: PyTree, take: Callable[[Leaf], bool]) -> tuple["Template", list[Leaf]]:
        leaves, tree = jax.tree.flatten(value)
        mask = [*map(take, leaves)]
        holes = [_HOLE if taken else x for x, taken in zip(leaves, mask)]
        return Template(tree, holes), select(leaves, mask)

    @staticmethod
    def whole(value: object) -> "Template":
        """One that gives back the very object."""
        return Template(Template.HOLE.tree, [value])

    @property
    def holes(self) -> list[bool]:
        return [x is _HOLE for x in self.leaves]

    @property
    def rest(self) -> list[Leaf]:
        """The leaves that stayed."""
        return [x for x in self.leaves if x is not _HOLE]

    def fill(self, taken: Iterator[Leaf], rest: Callable[[Leaf], Leaf] = lambda x: x) -> PyTree:
        """The pytree, with `rest` applied to the leaves that stayed."""
        return self.tree.unflatten([next(taken) if x is _HOLE else rest(x) for x in self.leaves])


Template.HOLE = Template(jax.tree.structure(0), [_HOLE])
