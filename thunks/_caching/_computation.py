"""A function at fixed argument types, or one of its derivatives, and the store that serves it."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar, cast

import jax

from thunks._base.flat import Arrays
from thunks._base.slot import Sealed
from thunks._caching import _bytes
from thunks._caching._fingerprint import Fingerprint
from thunks._caching._lru import CacheInfo
from thunks._caching._origin import CallOrigin
from thunks._caching._snapshot import snapshot
from thunks._compat import Aval, Jaxpr, eval_jaxpr, trace
from thunks._compat.settings import Settings

T = TypeVar("T")


class Store(Protocol):
    def prepare(self, c: "Computation") -> Sequence[jax.Ref]:
        """The references that `step` updates. Called once, outside any callback."""

    def eager(self, c: "Computation", settings: Settings, args: Arrays) -> Arrays:
        """The results for concrete arguments."""

    def step(self, c: "Computation", state: Arrays, args: Arrays) -> Arrays:
        """The results, as traceable code."""

    def info(self) -> CacheInfo: ...
    def clear(self, disk: bool) -> None: ...


@dataclass(eq=False, repr=False)
class Computation(Sealed):
    name: str
    store: Store
    jaxpr: Jaxpr
    consts: Arrays
    fingerprint: Fingerprint
    origin: CallOrigin
    keeps_residuals: bool = False
    on_host: Callable[..., Arrays] | None = None  # for a function that JAX cannot trace
    inherited: Sequence[jax.Ref] | None = None  # a derivative shares its function's references
    extends: "Computation | None" = None  # one with the same arguments, whose results come first
    derived: dict[Hashable, object] = field(default_factory=dict)  # what `once` has made

    def __post_init__(self) -> None:
        self.jaxpr, self.consts = snapshot((self.jaxpr, self.consts))
        self.in_avals: list[Aval] = [v.aval for v in self.jaxpr.invars[len(self.consts) :]]
        self.out_avals: list[Aval] = [v.aval.strip_weak_type() for v in self.jaxpr.outvars]
        self.out_layouts = [_bytes.layout(a) for a in self.out_avals]
        self.out_size = _bytes.size(self.out_avals)
        self.key = self._key()
        # Not a bound method: a cycle would keep the executable until the collector ran.
        self.compiled = jax.jit(functools.partial(eval_jaxpr, self.jaxpr, ()))
        self.state = self.store.prepare(self)

    def _key(self) -> Hashable:
        """What its entries in memory are filed under."""
        fingerprint, origin = self.fingerprint, self.origin
        if not fingerprint.is_opaque:
            return fingerprint.digest, origin.settings.options
        # A callback may have been given anything that the trace could see, such as an axis's size.
        settings = origin.settings.options if self.on_host else origin.settings.context
        callees = tuple((o.name, o.version, o.call) for o in fingerprint.callees)
        return fingerprint.digest, settings, origin.call, callees

    def __call__(self, *args: jax.Array) -> Arrays:
        """Computes the results afresh."""
        return eval_jaxpr(self.jaxpr, (), *self.consts, *args)

    def __repr__(self) -> str:
        return self.name

    def once(self, kind: Hashable, make: Callable[[], T]) -> T:
        """Keeps what is traced or compiled for this computation, for as long as it lives."""
        if (found := self.derived.get(kind)) is None:
            found = self.derived.setdefault(kind, make())
        return cast(T, found)

    def derive(
        self,
        kind: Hashable,
        fn: Callable[..., Arrays],
        avals: Sequence[Aval],
        extends: "Computation | None" = None,
    ) -> "Computation":
        """`fn`, memoized in the same store. It is traced once for each `kind`."""
        if self.on_host:
            raise TypeError(
                f"{self.name}: JAX cannot differentiate a function that has a result_shape. Wrap "
                "it in thunks.custom_vjp, and give that a rule."
            )

        def make() -> Computation:
            jaxpr, consts = trace(fn, avals)
            fingerprint = Fingerprint(self.fingerprint, kind, jaxpr, consts)
            return Computation(
                self.name,
                self.store,
                jaxpr,
                consts,
                fingerprint,
                self.origin,
                self.keeps_residuals,
                inherited=self.state,
                extends=extends,
            )

        return self.once(kind, make)
