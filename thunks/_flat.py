"""Flat lists of arrays, and masks over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

Arrays = Sequence[Any]  # among cotangents, None is zero

_HOLE = object()


def restrict(
    fn: Callable[..., Any], args: Sequence[Any], mask: Sequence[bool]
) -> Callable[..., Any]:
    """`fn` as a function of the arguments in `mask`, with the others fixed."""
    return lambda *xs: fn(*(x if m else a for a, x, m in zip(args, scatter(xs, mask), mask)))


def select(xs: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [x for x, keep in zip(xs, mask) if keep]


def scatter(xs: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    """The inverse of `select`, with `None` in the gaps."""
    rest = iter(xs)
    return [next(rest) if keep else None for keep in mask]


@dataclass(frozen=True)
class Template:
    """A pytree with some of its leaves taken out."""

    tree: Any
    leaves: list[Any]

    @staticmethod
    def split(value: Any, take: Callable[[Any], bool]) -> tuple["Template", list[Any]]:
        leaves, tree = jax.tree.flatten(value)
        taken = [x for x in leaves if take(x)]
        if not taken:  # keep the very object
            return Template(jax.tree.structure(0), [value]), []
        return Template(tree, [_HOLE if take(x) else x for x in leaves]), taken

    def fill(self, taken: Iterator[Any]) -> Any:
        return self.tree.unflatten([next(taken) if x is _HOLE else x for x in self.leaves])
