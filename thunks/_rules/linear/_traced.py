"""Traces, replays and transposes a function between flat lists, in which `None` is zero."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from thunks._base.flat import Arrays, present, scatter, select
from thunks._compat import Aval, Jaxpr, Tracer, eval_jaxpr, trace, writes_refs
from thunks._jaxprs.linearity import Terms, eval_with_zeros, terms_of, zero_results


class NotLinear(TypeError):
    """A function that was to be transposed is not linear JAX code."""


@dataclass(frozen=True)
class TracedMap:
    """A traced function. The arrays that it closed over are kept apart from it, as `consts`."""

    jaxpr: Jaxpr
    nonzero: list[bool]  # which results the jaxpr computes

    @staticmethod
    def trace(fn: Callable[[Arrays], Arrays], avals: Sequence[Aval]) -> tuple["TracedMap", Arrays]:
        nonzero: list[bool] = []

        def dense(*xs: jax.Array) -> Arrays:
            nonzero.extend(present(ys := fn(xs)))
            return select(ys, nonzero)

        jaxpr, consts = trace(dense, avals)
        return TracedMap(jaxpr, nonzero), consts

    def __call__(self, consts: Arrays, xs: Arrays) -> Arrays:
        """Returns the results, and skips the work that a zero among `xs` makes needless."""
        if all(given := present(xs)):
            return scatter(eval_jaxpr(self.jaxpr, (), *consts, *xs), self.nonzero)
        if not any(given) and self.is_zero_at_zero(len(consts), in_any_call=True):
            return [None] * len(self.nonzero)
        lean, read = TracedMap.trace(
            lambda xs: eval_with_zeros(self.jaxpr, [*consts, *scatter(xs, given)]),
            select([v.aval for v in self.jaxpr.invars[len(consts) :]], given),
        )
        return scatter(lean(read, select(xs, given)), self.nonzero)

    def is_zero_at_zero(self, fixed: int, *, in_any_call: bool = False) -> bool:
        """Says whether it is pure, and plainly zero when all but the first `fixed` inputs are."""
        is_zero = [i >= fixed for i in range(len(self.jaxpr.invars))]
        return not self.jaxpr.effects and all(
            zero_results(self.jaxpr, is_zero, in_any_call=in_any_call)
        )


def transpose(
    linear: Callable[[Arrays], Arrays], avals: Sequence[Aval], dys: Arrays, evidently: bool = False
) -> Arrays:
    """Applies the transpose of `linear`, which may return `None` for zero, or raises `NotLinear`.

    With `evidently`, it also raises unless the function plainly is zero at zero.
    """
    try:
        traced, consts = TracedMap.trace(linear, avals)
    except jax.errors.JAXTypeError as error:
        raise NotLinear("It needs concrete values.") from error
    if evidently and not traced.is_zero_at_zero(len(consts)):
        raise NotLinear("It may add a constant or call another rule.")
    jaxpr, terms = traced.jaxpr, terms_of(traced.jaxpr, len(consts))
    if Terms.NUMBER in terms or writes_refs(jaxpr):
        raise NotLinear("It adds a constant, casts to integers or assigns to a reference.")
    try:
        of_dys = jax.linear_transpose(functools.partial(eval_jaxpr, jaxpr, (), *consts), *avals)
        dxs = list(of_dys(select(dys, traced.nonzero)))
    except Exception as error:  # a primitive's rule may raise anything
        raise NotLinear("JAX cannot transpose it.") from error
    if Terms.DATA not in terms:
        return dxs

    # What it adds may be zero, like an array that it scatters into. Only the values tell.
    at_zero = eval_with_zeros(jaxpr, [*consts, *[None] * len(avals)])
    is_affine = jnp.array([(y != 0).any() for y in at_zero if y is not None]).any()
    if not isinstance(is_affine, Tracer) and is_affine:
        raise NotLinear("It adds a constant.")
    return [dx * jnp.where(is_affine, jnp.nan, 1).astype(dx.dtype) for dx in dxs]
