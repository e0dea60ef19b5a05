"""A lazy attribute for pytree classes."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

import jax

from thunks._compat import Tracer, eval_context, flatten, is_eager
from thunks._registry import register
from thunks._slot import Slot, arrays_in, holds_tracers

T = TypeVar("T")

_VALUES = int, float, complex, str, jax.tree_util.PyTreeDef


class _Entry(NamedTuple):
    sources: list[Any]  # what the value was computed from
    slot: Slot[Any]
    owner: weakref.ref[Any]  # removes this entry when the object dies


class cached_property(Generic[T]):
    """A property that is computed once for each object, and is safe under `jit`, `grad` and `vmap`.

    The value is kept beside the object, not in it, so its leaves, structure, equality, pickle and
    copies are unchanged, and frozen classes work. It dies with the object, unless it refers back
    to the object. Replacing a leaf or a static field makes it start afresh.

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
            in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
            if is_eager() or in_shard_map or holds_tracers(instance):
                return self._fn(instance)
            with eval_context():  # a concrete value outlives the trace
                return self._fn(instance)

        sources = _sources(instance)
        if any(isinstance(x, jax.Ref) for x in sources):  # which may change unseen
            return self._fn(instance)
        return self._slot(instance, sources, name).get(compute, name)

    def _slot(self, instance: object, sources: list[Any], name: str) -> Slot[T]:
        key, entries = id(instance), self._entries
        if (entry := entries.get(key)) is None:
            try:
                owner = weakref.ref(instance, lambda _: entries.pop(key, None))
            except TypeError:
                raise TypeError(
                    f"{name}: cached_property needs an object that supports weak references. Add "
                    "'__weakref__' to its __slots__, or use a dataclass in place of a NamedTuple."
                ) from None
            entry = entries.setdefault(key, _Entry(sources, Slot(), owner))
        if len(sources) != len(entry.sources) or not all(map(_is_same, sources, entry.sources)):
            entry = entries[key] = _Entry(sources, Slot(), entry.owner)
        return entry.slot

    def clear_cache(self) -> None:
        """Forgets this property's value on every object."""
        self._entries.clear()


def _sources(instance: object) -> list[Any]:
    """A pytree's structure and leaves. Of another object, the tracers that a value must follow."""
    leaves, tree = flatten(instance)
    if tree.node_data() is not None:
        return [tree, *leaves]
    return [] if is_eager() else [x for x in arrays_in(instance) if isinstance(x, Tracer)]


def _is_same(x: object, y: object) -> bool:
    return x is y or (type(x) is type(y) and isinstance(x, _VALUES) and x == y)
