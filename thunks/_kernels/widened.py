"""A function of single-precision arrays that works in double precision, derivatives and all.

A program may have 64-bit numbers turned off, so they can exist only inside a kernel. The kernel's
derivative and its transpose are therefore kernels of the same kind.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from thunks._compat import ad, mlir
from thunks._kernels.primitive import Groups, Kernel, Operands, Results, Tangents, of_some, sum_to

Axes = Sequence[str]  # for each array, a letter for each axis
Function = Callable[..., list[Array]]


class Widened(Kernel):
    """`f`, which takes and gives arrays of one dtype, with these axes and no batch axes.

    The name must tell `f` from every other function.
    """

    def __init__(
        self, f: Function, name: str, inputs: Axes, outputs: Axes, linear_in: Groups = ()
    ) -> None:
        self._f, self._inputs, self._outputs = f, inputs, outputs
        self._along, self._back = map(functools.cache, (self._derivative, self._transposed))
        axes = (",".join(f"({','.join(x)})" for x in side) for side in (inputs, outputs))
        batched = jnp.vectorize(lambda *xs: _bare(f(*xs)), signature="->".join(axes))

        def as_given(*operands: Array) -> list[Array]:
            return jax.tree.leaves(batched(*operands))

        def portable(*operands: Array) -> list[Array]:
            dtype = operands[0].dtype
            wide = jnp.complex128 if dtype.kind == "c" else jnp.float64
            return [y.astype(dtype) for y in as_given(*(x.astype(wide) for x in operands))]

        def like(*operands: Array) -> list[Array]:
            return _zeros(outputs, operands, inputs)

        portable.__name__ = name
        super().__init__(portable, ",".join(inputs), linear_in, like, tiny=0)
        self.defjvp(self._tangents)
        # A TPU cannot factorize in double precision.
        mlir.register_lowering(self.primitive, mlir.lower_fun(as_given), "tpu")

    def _lower(
        self, is_cpu: bool, ctx: mlir.LoweringRuleContext, *values: object, **_: object
    ) -> Results:
        with jax.enable_x64(True):
            return super()._lower(is_cpu, ctx, *values)

    def _tangents(self, _: object, operands: Operands, tangents: Tangents) -> list[Array]:
        moving = tuple(i for i, dx in enumerate(tangents) if dx is not None)
        return self._along(moving)(*operands, *(dx for dx in tangents if dx is not None))

    def _transpose(self, cotangents: Operands, *operands: Any, **_: object) -> list[Array | None]:
        linear = tuple(i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
        known = [x for i, x in enumerate(operands) if i not in linear]
        dxs = dict(zip(linear, self._back(linear)(*known, *map(ad.instantiate_zeros, cotangents))))
        return [sum_to(dxs[i], x.aval) if i in dxs else None for i, x in enumerate(operands)]

    def _derivative(self, moving: tuple[int, ...]) -> "Widened":
        count = len(self._inputs)

        def f(*xs: Array) -> list[Array]:
            of_moving = of_some(self._f, xs[:count], moving)
            return jax.jvp(of_moving, tuple(xs[i] for i in moving), xs[count:])[1]

        name, tangents = self._name("along", moving), [self._inputs[i] for i in moving]
        return _linear(f, name, self._inputs, tangents, self._outputs)

    def _transposed(self, linear: tuple[int, ...]) -> "Widened":
        known = [i for i in range(len(self._inputs)) if i not in linear]
        inputs = [*(self._inputs[i] for i in known), *self._outputs]
        outputs = [self._inputs[i] for i in linear]

        def f(*xs: Array) -> list[Array]:
            given, zeros = dict(zip(known, xs)), _zeros(outputs, xs, inputs)
            of_linear = of_some(self._f, [*map(given.get, range(len(self._inputs)))], linear)
            return [*jax.vjp(of_linear, *zeros)[1]([*xs[len(known) :]])]

        return _linear(f, self._name("back", linear), inputs[: len(known)], self._outputs, outputs)

    def _name(self, kind: str, positions: Sequence[int]) -> str:
        return "_".join([self.__name__, kind, *map(str, positions)])


def _linear(f: Function, name: str, fixed: Axes, linear: Axes, outputs: Axes) -> Widened:
    group = tuple(range(len(fixed), len(fixed) + len(linear)))
    return Widened(f, name, [*fixed, *linear], outputs, (group,))


def _zeros(wanted: Axes, xs: Sequence[Array], axes: Axes) -> list[Array]:
    """Arrays with the `wanted` axes, whose sizes and batch axes are those of `xs`."""
    sizes = {k: n for x, ks in zip(xs, axes) for k, n in zip(ks[::-1], x.shape[::-1])}
    batch = xs[0].shape[: xs[0].ndim - len(axes[0])]
    return [jnp.zeros((*batch, *(sizes[k] for k in ks)), xs[0].dtype) for ks in wanted]


def _bare(ys: list[Array]) -> Array | tuple[Array, ...]:
    return ys[0] if len(ys) == 1 else tuple(ys)
