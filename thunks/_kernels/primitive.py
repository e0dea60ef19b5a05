"""A kernel: one JAX primitive, with a portable implementation and perhaps a native one.

The choice between them waits until JAX lowers the program, when the platform is known. Until then
every transformation sees the same primitive, whose parameters are plain data.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thunks._compat import Aval, Primitive, ad, batching, mlir, vary_as, varying_axes
from thunks._compat.lowering import array_type, is_export, is_partitioned, is_transpose, unvarying
from thunks._kernels.native.loader import is_available
from thunks._kernels.target import Target, compiling_for

Function = TypeVar("Function", bound=Callable[..., object])
Groups = tuple[tuple[int, ...], ...]
Results = Any  # an array or a pytree of arrays, as each kernel's own signature says
Parameters = Mapping[str, object]
Operands = Sequence[Array]
Tangents = Sequence[Array | None]  # None stands for zero
Implementation = Callable[..., Results]

_LAPACK_DTYPES = [*map(np.dtype, "fdFD")]


def kernel(
    signature: str, *, linear_in: Groups = (), like: Implementation | None = None, tiny: int = 4
) -> Callable[[Implementation], "Kernel"]:
    """Makes a kernel of its portable implementation, `f(*operands, **parameters)`.

    That gets operands with equally many leading batch axes, where a size of 1 is shared. It
    returns an array or a tuple of arrays, each with the whole batch.

    Args:
        signature: A letter for each axis that is not a batch axis, as in "nn,nk" for a solve. Axes
            with the same letter must have the same size. Native code relies on that check.
        linear_in: Groups of operands in which the kernel is linear: `((0,), (1,))` for a product.
        like: A cheaper function whose results have the same dtypes and trailing axes.
        tiny: Up to this size, the portable implementation is faster, because XLA fuses it.
    """
    return lambda portable: Kernel(portable, signature, linear_in, like or portable, tiny)


class Kernel:
    def __init__(
        self,
        portable: Implementation,
        signature: str,
        linear_in: Groups,
        like: Implementation,
        tiny: int,
    ) -> None:
        self.portable, self.signature, self._like, self._tiny = portable, signature, like, tiny
        self._ranks = [len(axes) for axes in signature.split(",")]
        self.__doc__, self.__name__ = portable.__doc__, portable.__name__.lstrip("_")
        self._native: Implementation | None = None
        self._jvp: Implementation | None = None
        self._transposes: dict[int, Implementation] = {}
        self._results = functools.lru_cache(256)(self._trace_results)

        p: Any = Primitive(f"thunks_{self.__name__}")
        self.primitive = p
        p.multiple_results, p.linear_in = True, linear_in
        p.def_impl(self._eager)
        p.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[p] = self._differentiate
        ad.primitive_transposes[p] = self._transpose
        batching.primitive_batchers[p] = self._batch
        mlir.register_lowering(p, functools.partial(self._lower, False))
        # A cached lowering would not see how its operands are stored.
        mlir.register_lowering(p, functools.partial(self._lower, True), "cpu", cacheable=False)

    def __call__(self, *operands: Array, **parameters: object) -> Results:
        """Leading axes broadcast."""
        avals = [*map(jax.typeof, operands)]
        self._check(avals)
        rank = max(a.ndim - r for a, r in zip(avals, self._ranks))
        aligned = [
            vary_as(lax.expand_dims(x, range(rank + r - a.ndim)), *avals)
            for x, a, r in zip(operands, avals, self._ranks)
        ]
        return self._pack(self.primitive.bind(*aligned, **parameters), aligned, parameters)

    def defnative(self, native: Function) -> Function:
        """Sets the implementation for CPUs, which takes the same arguments and uses `native.call`.

        It may return NotImplemented to choose the portable one. It is not asked if the first
        operand's dtype is not LAPACK's, or if the operands are empty, tiny or too large.
        """
        self._native = native
        return native

    def defjvp(self, rule: Function) -> Function:
        """Sets `rule(result, operands, tangents, **parameters)`, which gives the result's tangent.

        None stands for zero. Without a rule, the kernel is its own derivative in its linear
        operands, and in the others the portable implementation is differentiated.
        """
        self._jvp = rule
        return rule

    def deftranspose(self, position: int) -> Callable[[Function], Function]:
        """Sets `rule(cotangent, *operands, **parameters)` for the linear operand at `position`.

        In that operand's place the rule gets its type. Shared batch axes are summed afterwards.
        Without a rule, the portable implementation is transposed.
        """

        def define(rule: Function) -> Function:
            self._transposes[position] = rule
            return rule

        return define

    def _check(self, avals: Sequence[Aval]) -> None:
        sizes: dict[str, int] = {}
        for a, axes in zip(avals, self.signature.split(","), strict=True):
            pairs = zip(reversed(axes), reversed(a.shape))
            if a.ndim < len(axes) or any(sizes.setdefault(axis, n) != n for axis, n in pairs):
                shapes = ", ".join(str(a.shape) for a in avals)
                raise ValueError(
                    f"{self.primitive.name}: the shapes {shapes} do not end in the axes "
                    f"{self.signature!r}, where equal letters stand for equal sizes."
                )

    def _trace_results(
        self,
        types: Sequence[tuple[tuple[int, ...], np.dtype]],
        parameters: Iterable[tuple[str, object]],
    ) -> Results:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            operands = (jax.ShapeDtypeStruct(*t) for t in types)
            return jax.eval_shape(functools.partial(self._like, **dict(parameters)), *operands)

    def _describe(self, operands: Sequence[Array | Aval], parameters: Parameters) -> Results:
        types = tuple((x.shape, x.dtype) for x in operands)
        return self._results(types, tuple(sorted(parameters.items())))

    def _pack(
        self, flat: Operands, operands: Sequence[Array | Aval], parameters: Parameters
    ) -> Results:
        return jax.tree.unflatten(jax.tree.structure(self._describe(operands, parameters)), flat)

    def _flat(self, f: Implementation, parameters: Parameters) -> Callable[..., list[Array]]:
        return lambda *operands: jax.tree.leaves(f(*operands, **parameters))

    def _eager(self, *operands: Array, **parameters: object) -> list[Array]:
        with jax.disable_jit(False):
            return _compiled(self.primitive, tuple(parameters.items()), *operands)

    def _abstract_eval(self, *avals: Aval, **parameters: object) -> list[Aval]:
        self._check(avals)  # again, for an interpreter that binds the primitive itself
        rank = avals[0].ndim - self._ranks[0]
        batch = jnp.broadcast_shapes(*(a.shape[:rank] for a in avals))
        spec = [next(filter(None, (a.sharding.spec[i] for a in avals)), None) for i in range(rank)]
        like = max(avals, key=lambda a: (len(varying_axes(a)), not a.sharding.mesh.empty))
        results = jax.tree.leaves(self._describe(avals, parameters))
        return [array_type(like, batch + y.shape[rank:], y.dtype, spec) for y in results]

    def _batch(
        self, operands: Operands, dims: Sequence[int | None], **parameters: object
    ) -> tuple[Operands, list[int]]:
        moved = [
            lax.expand_dims(x, [0]) if d is None else jnp.moveaxis(x, d, 0)
            for x, d in zip(operands, dims)
        ]
        results = self.primitive.bind(*moved, **parameters)
        return results, [0] * len(results)

    def _differentiate(
        self, operands: Operands, tangents: Operands, **parameters: object
    ) -> tuple[Operands, Sequence[Array | ad.Zero]]:
        dxs = [None if type(t) is ad.Zero or t.dtype == jax.dtypes.float0 else t for t in tangents]
        moving = [i for i, dx in enumerate(dxs) if dx is not None]
        groups = [group for group in self.primitive.linear_in if set(group) & set(moving)]
        if self._jvp is None and not set(moving) <= {i for group in groups for i in group}:
            f = of_some(self._flat(self.portable, parameters), operands, moving)
            return jax.jvp(f, [operands[i] for i in moving], [dxs[i] for i in moving])

        ys = self.primitive.bind(*operands, **parameters)
        dys: list[Array | None] = [None] * len(ys)
        if moving and self._jvp is not None:
            dy = self._jvp(self._pack(ys, operands, parameters), operands, dxs, **parameters)
            dys = jax.tree.leaves(dy, lambda leaf: leaf is None)
        elif moving:
            f = self._flat(self, parameters)
            terms = [
                of_some(f, operands, group)(*(ad.instantiate_zeros(tangents[i]) for i in group))
                for group in groups
            ]
            dys = [functools.reduce(jnp.add, parts) for parts in zip(*terms)]
        return ys, [
            ad.Zero(jax.typeof(y).to_tangent_aval()) if dy is None else dy for y, dy in zip(ys, dys)
        ]

    def _transpose(
        self, cotangents: Operands, *operands: Any, **parameters: object
    ) -> list[Array | None]:
        linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
        known = [x.aval if i in linear else x for i, x in enumerate(operands)]
        if all(type(dy) is ad.Zero for dy in cotangents):
            return [None] * len(operands)
        dys = [*map(ad.instantiate_zeros, cotangents)]
        if set(linear) <= set(self._transposes):
            dy = self._pack(dys, known, parameters)
            dxs = [sum_to(self._transposes[i](dy, *known, **parameters), known[i]) for i in linear]
        else:
            f = of_some(self._flat(self.portable, parameters), known, linear)
            dxs = jax.vjp(f, *(ad.zeros_like_aval(known[i]) for i in linear))[1](dys)
        return [dict(zip(linear, dxs)).get(i) for i in range(len(operands))]

    def _lower(
        self, is_cpu: bool, ctx: mlir.LoweringRuleContext, *values: object, **parameters: object
    ) -> Results:
        first: Aval = ctx.avals_in[0]
        rank = first.ndim - self._ranks[0]
        native = self._native if is_cpu and _suits_lapack(ctx, rank, self._tiny) else None
        target = Target(is_cpu, is_partitioned(ctx), rank, (*map(is_transpose, values),))

        def run(*operands: Array) -> list[Array]:
            with compiling_for(target):
                result = native(*operands, **parameters) if native else NotImplemented
                if result is NotImplemented:
                    result = self.portable(*operands, **parameters)
            return jax.tree.leaves(result)

        def placed(*operands: Array) -> list[Array]:
            if not (mesh := ctx.avals_out[0].sharding.mesh).explicit_axes:
                return run(*operands)
            with jax.sharding.use_abstract_mesh(mesh):
                shardings = [a.sharding for a in ctx.avals_out]
                return jax.sharding.auto_axes(run, out_sharding=shardings)(*operands)

        return mlir.lower_fun(placed)(
            ctx.replace(avals_in=[*map(unvarying, ctx.avals_in)]), *values
        )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(
    primitive: Primitive, parameters: Iterable[tuple[str, object]], *operands: Array
) -> list[Array]:
    return primitive.bind(*operands, **dict(parameters))


def _suits_lapack(ctx: mlir.LoweringRuleContext, rank: int, tiny: int) -> bool:
    """An export must run without this library, and LAPACK counts in 32 bits."""
    avals: list[Aval] = [*ctx.avals_in, *ctx.avals_out]
    shapes = [a.shape for a in avals]
    return (
        not is_export(ctx)
        and avals[0].dtype in _LAPACK_DTYPES
        and all(isinstance(n, int) and n > 0 for shape in shapes for n in shape)
        and any(n > tiny for shape in shapes for n in shape[rank:])
        and all(math.prod(shape[rank:]) < 2**31 for shape in shapes)
        and is_available()
    )


def of_some(
    f: Implementation, operands: Sequence[object], positions: Sequence[int]
) -> Implementation:
    """`f` as a function of the operands at `positions`."""
    return lambda *xs: f(*(dict(zip(positions, xs)).get(i, x) for i, x in enumerate(operands)))


def sum_to(dx: Array, aval: Aval) -> Array:
    shared = [i for i, (m, n) in enumerate(zip(aval.shape, dx.shape)) if m == 1 and n != 1]
    return dx.sum(shared, keepdims=True) if shared else dx
