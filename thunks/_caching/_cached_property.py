"""A lazy attribute for pytree classes."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar, overload

import jax

from thunks._base.registry import register
from thunks._base.slot import Slot, holds_tracers
from thunks._caching._contents import Contents
from thunks._compat import eval_context, is_eager
from thunks._compat.settings import Settings, settings

T = TypeVar("T")


@dataclass(slots=True)
class _Entry(Generic[T]):
    slot: Slot[T] = field(default_factory=Slot)
    # The object after the method ran, since what the method itself assigns is no reason to run it
    # again. It is `None` until then, so that other threads wait for that run.
    contents: Contents | None = None


class cached_property(Generic[T]):
    """A property that is computed once for each object, and is safe under `jit`, `grad` and `vmap`.

    The value is computed again after you assign an attribute of the object, edit one in place, or
    run `del obj.name`. It is also computed again under other settings of JAX, such as 64-bit mode.

    The value is kept beside the object, not in it. So frozen classes work, and the object's leaves,
    structure, equality, pickle and copies are unchanged. The value is freed with the object, unless
    it refers back to the object.

    Args:
        fn: The method, which takes only `self`.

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
        # By the object's id, with the weak reference that removes them when it dies.
        self._entries: dict[int, tuple[dict[Settings, _Entry[T]], weakref.ref[object]]] = {}
        self.__doc__ = fn.__doc__
        self._attribute: str | None = None
        register(self)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._fn,)

    def _name_on(self, instance: object) -> str | None:
        if self._attribute is None:
            members = (item for cls in type(instance).__mro__ for item in vars(cls).items())
            self._attribute = next((name for name, x in members if x is self), None)
        return self._attribute

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: object, owner: type | None = None) -> T | Self:
        if instance is None:
            return self
        if (attribute := self._name_on(instance)) in getattr(instance, "__dict__", ()):
            return vars(instance)[attribute]  # type: ignore[index]
        name = f"{type(instance).__name__}.{getattr(self._fn, '__name__', 'property')}"

        entries, now = self._entries_of(instance, name), settings()
        entry = entries.get(now) or entries.setdefault(now, _Entry())
        before, contents = entry.contents, Contents(instance)
        if contents.has_refs:  # which may change unseen
            return self._fn(instance)
        if before and not before.is_same_as(contents):
            entry = entries[now] = _Entry()

        def compute() -> T:
            in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
            is_concrete = not (is_eager() or in_shard_map or holds_tracers(instance))
            with eval_context() if is_concrete else contextlib.nullcontext():  # outlives the trace
                value = self._fn(instance)
            entry.contents = Contents(instance)
            return value

        return entry.slot.get(compute, name)

    def __set__(self, instance: object, value: T) -> None:
        """An assigned value is served in place of the computed one, until it is deleted."""
        if not hasattr(instance, "__dict__"):
            raise AttributeError(
                f"{type(instance).__name__}.{self._name_on(instance)} is read-only."
            )
        vars(instance)[self._name_on(instance)] = value  # type: ignore[index]

    def __delete__(self, instance: object) -> None:
        getattr(instance, "__dict__", {}).pop(self._name_on(instance), None)
        self._entries.pop(id(instance), None)

    def _entries_of(self, instance: object, name: str) -> dict[Settings, _Entry[T]]:
        key, entries = id(instance), self._entries
        if (found := entries.get(key)) is None:
            try:
                owner = weakref.ref(instance, lambda _: entries.pop(key, None))
            except TypeError:
                raise TypeError(
                    f"{name}: cached_property needs an object that supports weak references. Add "
                    "'__weakref__' to its __slots__, or use a dataclass in place of a NamedTuple."
                ) from None
            found = entries.setdefault(key, ({}, owner))
        return found[0]

    def clear_cache(self) -> None:
        """Forgets this property's value on every object."""
        self._entries.clear()
