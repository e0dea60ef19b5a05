"""Flat lists of arrays, and masks over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

Arrays = Sequence[Any]  # among tangents and cotangents, None is zero
Mask = Sequence[bool]

_HOLE = object()


def select(xs: Sequence[Any], mask: Mask) -> list[Any]:
    return [x for x, keep in zip(xs, mask) if keep]


def scatter(xs: Sequence[Any], mask: Mask) -> list[Any]:
    """The inverse of `select`, with `None` in the gaps."""
    rest = iter(xs)
    return [next(rest) if keep else None for keep in mask]


def present(xs: Sequence[Any]) -> list[bool]:
    return [x is not None for x in xs]


def restrict(fn: Callable[..., Any], args: Sequence[Any], mask: Mask) -> Callable[..., Any]:
    """`fn` as a function of the arguments in `mask`, with the others fixed."""
    return lambda *xs: fn(*(x if m else a for a, x, m in zip(args, scatter(xs, mask), mask)))


@dataclass(frozen=True)
class Template:
    """A pytree with some of its leaves taken out."""

    tree: Any
    leaves: list[Any]

    @staticmethod
    def split(value: Any, take: Callable[[Any], bool]) -> tuple["Template", list[Any]]:
        leaves, tree = jax.tree.flatten(value)
        mask = [*map(take, leaves)]
        holes = [_HOLE if taken else x for x, taken in zip(leaves, mask)]
        return Template(tree, holes), select(leaves, mask)

    @staticmethod
    def whole(value: Any) -> "Template":
        """One that gives back the very object."""
        return Template(jax.tree.structure(0), [value])

    @property
    def holes(self) -> list[bool]:
        return [x is _HOLE for x in self.leaves]

    def fill(self, taken: Iterator[Any], rest: Callable[[Any], Any] = lambda x: x) -> Any:
        """The pytree, with `rest` applied to the leaves that stayed."""
        return self.tree.unflatten([next(taken) if x is _HOLE else rest(x) for x in self.leaves])
