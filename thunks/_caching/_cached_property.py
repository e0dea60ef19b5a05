"""A lazy attribute for pytree classes."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

import jax

from thunks._jax import eval_context, is_eager
from thunks._registry import register
from thunks._slot import Slot, holds_tracers

T = TypeVar("T")


class _Entry(NamedTuple):
    leaves: list[Any]  # what the value was computed from
    slot: Slot[Any]
    owner: weakref.ref[Any]  # removes this entry when the object dies


class cached_property(Generic[T]):
    """A property that is computed once for each object, and is safe under `jit`, `grad` and `vmap`.

    The value is kept beside the object, not in it, so its leaves, structure, equality, pickle and
    copies are unchanged, and frozen classes work. It dies with the object, unless it refers back
    to the object. Replacing a leaf makes it start afresh.

    >>> @jax.tree_util.register_dataclass
    ... @dataclasses.dataclass(frozen=True)
    ... class Normal:
    ...     variance: jax.Array
    ...     @thunks.cached_property
    ...     def deviation(self):
    ...         return jnp.sqrt(self.variance)
    >>> print(jax.grad(lambda d: d.deviation)(Normal(4.0)).variance)
    0.25
    """

    def __init__(self, fn: Callable[[Any], T]) -> None:
        if not callable(fn):
            raise TypeError(f"cached_property: `fn` is a {type(fn).__name__}. Decorate a method.")
        self._fn = fn
        self._entries: dict[int, _Entry] = {}
        self.__doc__ = fn.__doc__
        register(self)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        name = f"{type(instance).__name__}.{getattr(self._fn, '__name__', 'property')}"

        def compute() -> T:
            # An object that holds no tracer gets a concrete value, which outlives any trace.
            with (
                contextlib.nullcontext()
                if is_eager() or holds_tracers(instance)
                else eval_context()
            ):
                return self._fn(instance)

        return self._slot(instance, name).get(compute, name)

    def _slot(self, instance: object, name: str) -> Slot[T]:
        key, entries = id(instance), self._entries
        leaves = [x for x in jax.tree.leaves(instance) if x is not instance]
        if (entry := entries.get(key)) is None:
            try:
                owner = weakref.ref(instance, lambda _: entries.pop(key, None))
            except TypeError:
                raise TypeError(
                    f"{name}: cached_property needs an object that supports weak references. Add "
                    "'__weakref__' to its __slots__, or use a dataclass in place of a NamedTuple."
                ) from None
            entry = entries.setdefault(key, _Entry(leaves, Slot(), owner))
        if len(leaves) != len(entry.leaves) or not all(map(_is_same, leaves, entry.leaves)):
            entry = entries[key] = _Entry(leaves, Slot(), entry.owner)
        return entry.slot

    def clear_cache(self) -> None:
        """Forgets this property's value on every object."""
        self._entries.clear()


def _is_same(x: object, y: object) -> bool:
    return x is y or (type(x) is type(y) and isinstance(x, int | float | complex | str) and x == y)
