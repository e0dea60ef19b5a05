"""A memoized computation, and the primitive that looks it up at run time.

The primitive takes the references that the store keeps, if any, and then the arguments. It stays
whole under every transformation, so none of them sees a callback or a write to a reference.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from thunks._caching import _bytes
from thunks._caching._fingerprint import Fingerprint
from thunks._caching._table import CacheInfo
from thunks._compat import (
    Aval,
    Jaxpr,
    Primitive,
    ad,
    batching,
    communicates,
    eval_jaxpr,
    expand_before_lowering,
    mlir,
    trace,
    with_spec,
)
from thunks._flat import Arrays, restrict, scatter, select
from thunks._linear import Derivative, derivative_p
from thunks._slot import Sealed


class Store(Protocol):
    def prepare(self, c: "Computation") -> None:
        """Called once for each computation, outside any callback."""

    def eager(self, c: "Computation", args: Arrays) -> Arrays:
        """The results for concrete arguments."""

    def state(self, c: "Computation") -> Sequence[Any]:
        """The references that `step` updates."""

    def step(self, c: "Computation", state: Arrays, args: Arrays) -> Arrays:
        """The results, as traceable code."""

    def info(self) -> CacheInfo: ...
    def clear(self, disk: bool) -> None: ...


@dataclass(eq=False, repr=False)
class Computation(Sealed):
    """A function at fixed argument types, or one of its derivatives."""

    name: str
    store: Store
    jaxpr: Jaxpr
    consts: list[Any]
    fingerprint: Fingerprint
    hidden: Hashable  # what else, unseen by the fingerprint, may change the results
    on_host: Callable[..., Arrays] | None = None  # for a function that JAX cannot trace
    root_key: Hashable = None  # shared by a function and its derivatives, on one mesh
    derived: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # A NumPy constant that changed in place would no longer match the fingerprint.
        self.consts = [x if isinstance(x, jax.Array) else np.array(x) for x in self.consts]
        self.in_avals: list[Aval] = [v.aval for v in self.jaxpr.invars[len(self.consts) :]]
        self.out_avals: list[Aval] = [v.aval.strip_weak_type() for v in self.jaxpr.outvars]
        self.out_layouts = [_bytes.layout(a) for a in self.out_avals]
        self.out_size = _bytes.size(self.out_avals)
        self.key = (
            self.fingerprint.digest
            if self.fingerprint.is_complete
            else (self.fingerprint.digest, self.hidden)
        )
        self.root_key = self.root_key or (self.key, jax.sharding.get_abstract_mesh())
        # Not a bound method: a cycle would keep the executable until the collector ran.
        self.compiled = jax.jit(functools.partial(eval_jaxpr, self.jaxpr, ()))
        self.store.prepare(self)

    def __call__(self, *args: Any) -> Arrays:
        """Computes the results afresh."""
        return eval_jaxpr(self.jaxpr, (), *self.consts, *args)

    def __repr__(self) -> str:
        return self.name

    def lookup(self, *args: Any) -> Arrays:
        return _lookup_p.bind(*self.store.state(self), *args, computation=self)

    def derive(
        self, kind: Hashable, fn: Callable[..., Arrays], avals: Sequence[Aval]
    ) -> "Computation":
        if self.on_host:
            raise TypeError(
                f"{self.name}: JAX cannot differentiate a function that has a result_shape. Wrap "
                "it in thunks.custom_vjp, and give that a rule."
            )
        if kind not in self.derived:
            jaxpr, consts = trace(fn, avals)
            fingerprint = Fingerprint(self, kind, jaxpr, consts)
            self.derived[kind] = Computation(
                self.name,
                self.store,
                jaxpr,
                consts,
                fingerprint,
                self.hidden,
                root_key=self.root_key,
            )
        return self.derived[kind]


_lookup_p = Primitive("thunks_memoize")
_lookup_p.multiple_results = True


def _split(operands: Arrays, c: Computation) -> tuple[Arrays, Arrays]:
    count = len(operands) - len(c.in_avals)
    return operands[:count], operands[count:]


def _step(*operands: Any, computation: Computation) -> Arrays:
    return computation.store.step(computation, *_split(operands, computation))


def _rows(c: Computation, mask: Sequence[bool], *operands: Any) -> Arrays:
    """One row after another, so that each hits or misses alone and equal rows compute once."""
    row = restrict(functools.partial(_lookup_p.bind, computation=c), operands, mask)
    rows = select(operands, mask)
    ys = lax.map(lambda xs: row(*xs), [_leading_axis_on(None, x) for x in rows])
    return [_leading_axis_on(jax.typeof(rows[0]).sharding.spec[0], y) for y in ys]


def _leading_axis_on(mesh_axis: Any, x: jax.Array) -> jax.Array:
    return with_spec(x, mesh_axis, *jax.typeof(x).sharding.spec[1:])


def _impl(*operands: Any, computation: Computation) -> Arrays:
    return computation.store.eager(computation, _split(operands, computation)[1])


def _batch(
    axis: Any, operands: Arrays, dims: Arrays, *, computation: Computation
) -> tuple[Any, Any]:
    if not any(mask := tuple(d is not None for d in dims)):
        results = _lookup_p.bind(*operands, computation=computation)
        return results, [None] * len(results)
    operands = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(operands, dims)]
    rows = computation.derived.setdefault(
        mask, jax.jit(functools.partial(_rows, computation, mask))
    )
    return rows(*operands), [0] * len(computation.out_avals)


def _jvp(operands: Arrays, tangents: Arrays, *, computation: Computation) -> tuple[Arrays, Arrays]:
    """The derivative in each mode is another memoized computation, keyed on its direction too."""
    c, results = computation, _lookup_p.bind(*operands, computation=computation)
    dxs = _split(tangents, c)[1]
    wanted = tuple(type(t) is not ad.Zero and jax.typeof(t).dtype != jax.dtypes.float0 for t in dxs)
    inexact = [jnp.issubdtype(a.dtype, jnp.inexact) for a in c.out_avals]
    in_avals = [a.to_tangent_aval() for a in select(c.in_avals, wanted)]
    out_avals = [a.to_tangent_aval() for a in select(c.out_avals, inexact)]
    count = len(c.in_avals)

    def of_wanted(args: Arrays, used: Sequence[bool]) -> Callable[..., Arrays]:
        return restrict(lambda *args: select(select(c(*args), inexact), used), args, wanted)

    def pull(operands: Arrays, dys: Arrays) -> Arrays:
        used = tuple(dy is not None for dy in dys)

        def vjp(*xs: Any) -> Arrays:
            return jax.vjp(of_wanted(xs[:count], used), *select(xs, wanted))[1](list(xs[count:]))

        reverse = c.derive(("vjp", wanted, used), vjp, [*c.in_avals, *select(out_avals, used)])
        if communicates(reverse.jaxpr):  # it sums over devices, so no one key determines it
            return reverse(*operands, *select(dys, used))
        return _lookup_p.bind(*operands, *select(dys, used), computation=reverse)

    def push(operands: Arrays, dxs: Arrays) -> Arrays:
        def jvp(*xs: Any) -> Arrays:
            return jax.jvp(
                of_wanted(xs[:count], [True] * len(out_avals)), select(xs, wanted), list(xs[count:])
            )[1]

        forward = c.derive(("jvp", wanted), jvp, [*c.in_avals, *in_avals])
        return _lookup_p.bind(*operands, *dxs, computation=forward)

    dys: Arrays = [None] * len(out_avals)
    if in_avals and out_avals:
        pullback = Derivative(
            c.name,
            [*map(jax.typeof, operands)],
            in_avals,
            out_avals,
            pull,
            push,
            has_jvp=True,
        )
        dys = derivative_p.bind(*operands, *select(dxs, wanted), pullback=pullback)
    dys = scatter(dys, inexact)
    return results, [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if dy is None else dy
        for y, dy in zip(results, dys)
    ]


def _abstract_eval(*avals: Aval, computation: Computation) -> tuple[Arrays, Any]:
    return computation.out_avals, computation.jaxpr.effects


_lookup_p.def_impl(_impl)
_lookup_p.def_effectful_abstract_eval(_abstract_eval)
expand_before_lowering(_lookup_p, _step)
mlir.register_lowering(_lookup_p, mlir.lower_fun(_step))
ad.primitive_jvps[_lookup_p] = _jvp
batching.fancy_primitive_batchers[_lookup_p] = _batch
