"""A rule's derivative at a point, as a map between flat lists of arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from thunks._compat import CALLS, Aval, Jaxpr, eval_jaxpr, jaxprs_in_params, trace
from thunks._flat import Arrays, select
from thunks._linear._record import Record

# JAX raises one of these, often without a message, when it cannot transpose a function.
NOT_LINEAR = (AssertionError, RuntimeError, TypeError, ValueError)

Used = tuple[bool, ...]  # which outputs have a cotangent


@dataclass(frozen=True, eq=False, repr=False)
class Derivative:
    """Holds no traced value: those are the residuals, which `pull` and `push` are given."""

    name: str
    residual_avals: list[Aval]
    in_avals: list[Aval]  # the tangents of the wanted operands
    out_avals: list[Aval]  # the tangents of the floating-point outputs
    pull: Callable[[Arrays, Arrays], Arrays]  # reverse mode: (residuals, dys) -> dxs
    push: Callable[[Arrays, Arrays], Arrays]  # forward mode: (residuals, dxs) -> dys
    has_jvp: bool  # whether `push` is the author's, rather than the transpose of `pull`
    record: Callable[[Used], Record] = lambda used: Record({}, ())
    # Whether `pull` is known to be pure and zero at zero.
    is_homogeneous: Callable[[Used], bool] = lambda used: False
    wanted: Sequence[int] = ()  # the positions of the operands that the input tangents belong to
    is_staged: bool = False  # whether JAX has already fixed the types of the function's outputs
    # Whether the function communicates along a `vmap` axis.
    is_collective: Callable[[Any], bool] = lambda axis: False

    @property
    def residual_count(self) -> int:
        return len(self.residual_avals)

    def __call__(self, *operands: Any) -> Arrays:
        # Being callable also makes JAX's caches hold this object weakly.
        return self.push(operands[: self.residual_count], operands[self.residual_count :])

    def __repr__(self) -> str:
        return self.name


def without_nones(fn: Callable[[Arrays], Arrays]) -> tuple[Callable[..., Arrays], list[bool]]:
    """`fn` in a form that JAX can trace, and which of its results are arrays once it has run."""
    present: list[bool] = []

    def dense(*xs: Any) -> Arrays:
        ys = fn(xs)
        present.extend(y is not None for y in ys)
        return select(ys, present)

    return dense, present


def transpose(
    linear: Callable[[Arrays], Arrays], avals: Sequence[Aval]
) -> Callable[[Arrays], Arrays]:
    """`jax.linear_transpose` for a function that may return `None` for zero."""
    dense, present = without_nones(linear)
    jaxpr, consts = trace(dense, avals)

    def transposed(dys: Arrays) -> Arrays:
        if _rounds(jaxpr, jaxpr.invars[len(consts) :]):
            raise TypeError("It casts its argument to integers.")
        of_xs = jax.linear_transpose(lambda *xs: eval_jaxpr(jaxpr, (), *consts, *xs), *avals)
        return list(of_xs(select(dys, present)))

    return transposed


def _rounds(jaxpr: Jaxpr, inputs: Sequence[Any]) -> bool:
    """Whether the inputs pass through integers. JAX would silently transpose that to zero."""
    reached = {*map(id, inputs)}
    for eqn in jaxpr.eqns:
        if not any(mask := [id(atom) in reached for atom in eqn.invars]):
            continue
        if not jnp.issubdtype(eqn.params.get("new_dtype", float), jnp.inexact):
            return True
        if eqn.primitive.name.startswith((*CALLS, "scan", "cond")) and any(
            _rounds(body, select(body.invars[::-1], mask[::-1]))
            for body in jaxprs_in_params(eqn.params)
        ):
            return True
        dtypes = {id(v): getattr(v.aval, "dtype", bool) for v in eqn.outvars}
        reached.update(v for v, dtype in dtypes.items() if jnp.issubdtype(dtype, jnp.inexact))
    return False


def derive_push(
    name: str, pull: Callable[[Arrays, Arrays], Arrays], out_avals: Sequence[Aval]
) -> Callable[[Arrays, Arrays], Arrays]:
    """Forward mode, as the transpose of reverse mode."""
    problem = (
        f"{name}: forward mode is derived by transposing the pullback, but this pullback is not "
        "linear JAX code: it may clip, round, call back to the host, use NumPy or run a "
        f"while_loop. Add a forward rule with {name}.defjvp, or use reverse mode."
    )

    def push(residuals: Arrays, dxs: Arrays) -> Arrays:
        try:
            transposed = transpose(
                lambda dys: pull(residuals, dys), [a.to_ct_aval() for a in out_avals]
            )
        except jax.errors.JAXTypeError as error:
            raise TypeError(problem) from error
        try:
            return transposed(dxs)
        except NOT_LINEAR as error:
            raise TypeError(problem) from error

    return push
