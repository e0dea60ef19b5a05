"""A lazy attribute for pytree classes."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar, overload

import jax
from jax.tree_util import PyTreeDef

from thunks._base.registry import register
from thunks._base.slot import Slot, arrays_in, holds_tracers
from thunks._compat import Tracer, eval_context, flatten, is_eager
from thunks._compat.settings import Settings, settings

T = TypeVar("T")


@dataclass(slots=True)
class _Entry:
    sources: list[Any]  # what the values were computed from
    owner: weakref.ref[Any]  # removes this entry when the object dies
    slots: dict[Settings, Slot[Any]] = field(default_factory=dict)


class cached_property(Generic[T]):
    """A property that is computed once for each object, and is safe under `jit`, `grad` and `vmap`.

    The value is kept beside the object, not in it, so its leaves, structure, equality, pickle and
    copies are unchanged, and frozen classes work. It dies with the object, unless it refers back
    to the object. Replacing a leaf, a static field or a plain object's attribute makes it start
    afresh, and so does `del obj.name`. Each of JAX's settings has its own value.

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
        self._entries: dict[int, _Entry] = {}
        self.__doc__ = fn.__doc__
        self._attribute: str | None = None
        register(self)

    def __reduce__(self) -> tuple[Any, ...]:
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
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if (attribute := self._name_on(instance)) in getattr(instance, "__dict__", ()):
            return vars(instance)[attribute]  # type: ignore[index]
        name = f"{type(instance).__name__}.{getattr(self._fn, '__name__', 'property')}"

        sources, is_pytree = _sources(instance)
        if any(isinstance(x, jax.Ref) for x in sources):  # which may change unseen
            return self._fn(instance)
        entry = self._entry(instance, sources, name)

        def compute() -> T:
            in_shard_map = jax.sharding.get_abstract_mesh().manual_axes
            is_concrete = not (is_eager() or in_shard_map or holds_tracers(instance))
            with eval_context() if is_concrete else contextlib.nullcontext():  # outlives the trace
                value = self._fn(instance)
            if not is_pytree:  # what the method itself assigns is no reason to run it again
                entry.sources = [*map(_hold, _sources(instance)[0])]
            return value

        return entry.slots.setdefault(settings(), Slot()).get(compute, name)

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

    def _entry(self, instance: object, sources: list[Any], name: str) -> _Entry:
        key, entries = id(instance), self._entries
        if (entry := entries.get(key)) is None:
            try:
                owner = weakref.ref(instance, lambda _: entries.pop(key, None))
            except TypeError:
                raise TypeError(
                    f"{name}: cached_property needs an object that supports weak references. Add "
                    "'__weakref__' to its __slots__, or use a dataclass in place of a NamedTuple."
                ) from None
            entry = entries.setdefault(key, _Entry([*map(_hold, sources)], owner))
        if len(sources) != len(entry.sources) or not all(map(_is_same, sources, entry.sources)):
            entry = entries[key] = _Entry([*map(_hold, sources)], entry.owner)
        return entry

    def clear_cache(self) -> None:
        """Forgets this property's value on every object."""
        self._entries.clear()


def _sources(instance: object) -> tuple[list[Any], bool]:
    """A pytree's structure and leaves; another object's attributes, and the tracers in them."""
    leaves, tree = flatten(instance)
    if tree.node_data() is not None:
        return [tree, *leaves], True
    state: Any = object.__getstate__(instance)  # its `__dict__`, or that and its slots
    parts = state if isinstance(state, tuple) else [state]
    attributes = [x for part in parts if part for item in part.items() for x in item]
    tracers = [] if is_eager() else [x for x in arrays_in(instance) if isinstance(x, Tracer)]
    return [*attributes, *tracers], False


class _Weak(weakref.ref[Any]):
    """An attribute may refer back to its object, which a strong reference would keep alive."""


def _hold(x: object) -> object:
    return _Weak(x) if type(x).__weakrefoffset__ and not isinstance(x, PyTreeDef) else x


def _is_same(x: object, held: object) -> bool:
    if isinstance(held, _Weak):
        return x is not None and x is held()
    if x is held or type(x) is not type(held):
        return x is held
    if isinstance(x, float | complex):
        return repr(x) == repr(held)  # which tells 0.0 from -0.0
    return isinstance(x, int | str | PyTreeDef) and x == held
