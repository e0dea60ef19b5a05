"""A function's derivative at a point, as a linear map between flat lists of arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from thunks._base.flat import Arrays
from thunks._compat import Aval, cotangent_type
from thunks._compat.traces import BatchAxis
from thunks._rules.linear._traced import TracedMap

Map = Callable[[Arrays, Arrays], Arrays]  # (residuals, tangents or cotangents) -> the other ones

# JAX raises one of these, often without a message, when it cannot transpose a function.
NOT_LINEAR = AssertionError, RuntimeError, TypeError, ValueError


@dataclass(frozen=True)
class Origin:
    """The call of a rule that a derivative belongs to."""

    wanted: Sequence[int]  # the positions of the operands that the input tangents belong to
    is_staged: bool  # whether JAX has already fixed the types of the function's outputs
    is_traced: bool  # whether `pull` replays a trace, so that a trial run is harmless
    is_collective: Callable[[BatchAxis], bool]  # whether the function communicates along the axis


@dataclass(frozen=True, eq=False, repr=False)
class Derivative:
    """Holds no traced value: those are the residuals, which `pull` and `push` are given."""

    name: str
    residual_avals: list[Aval]
    in_avals: list[Aval]  # the tangents of the wanted operands
    out_avals: list[Aval]  # the tangents of the outputs that have one
    pull: Map  # reverse mode
    push: Map  # forward mode
    has_jvp: bool  # whether `push` is the author's, rather than the transpose of `pull`
    origin: Origin | None = None  # only an author's `pull` may give something for zeros

    @property
    def residual_count(self) -> int:
        return len(self.residual_avals)

    def __call__(self, *operands: jax.Array) -> Arrays:
        # Being callable also makes JAX's caches hold this object weakly.
        return self.push(operands[: self.residual_count], operands[self.residual_count :])

    def __repr__(self) -> str:
        return self.name


def push_from(pull: Map, name: str, out_avals: Sequence[Aval], label: Callable[[int], str]) -> Map:
    """Forward mode, as the transpose of reverse mode. `label` names an input tangent."""

    def refusal(culprits: Sequence[int]) -> TypeError:
        return TypeError(
            f"{name}: forward mode is derived by transposing the pullback, but the cotangent of "
            f"{' or '.join(f'`{label(i)}`' for i in culprits)} is not linear JAX code. It may "
            "add a term that does not depend on the output's cotangent, clip, round, use NumPy, "
            "assign to a reference, call back to the host, or run a Pallas kernel, a foreign call "
            f"or a while_loop. Add a forward rule with {name}.defjvp, or use reverse mode."
        )

    def is_linear(i: int, residuals: Arrays, dxs: Arrays) -> bool:
        try:
            alone, consts = TracedMap.trace(lambda dys: [pull(residuals, dys)[i]], avals)
            alone.transposed(consts, [dxs[i]])
        except Exception:
            return False
        return True

    def push(residuals: Arrays, dxs: Arrays) -> Arrays:
        everything = range(len(dxs))
        try:
            traced, consts = TracedMap.trace(lambda dys: pull(residuals, dys), avals)
        except jax.errors.JAXTypeError as error:
            raise refusal(everything) from error
        try:
            return traced.transposed(consts, dxs)
        except Exception as error:  # a primitive's rule may raise anything
            culprits = [i for i in everything if not is_linear(i, residuals, dxs)]
            raise refusal(culprits or everything) from error

    avals = [cotangent_type(a) for a in out_avals]
    return push
