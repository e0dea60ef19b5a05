"""Describes a function's derivative at a point, as a linear map between lists of arrays."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from thunks._base.flat import Arrays
from thunks._compat import Aval, cotangent_type
from thunks._compat.traces import BatchAxis
from thunks._rules.linear._traced import NotLinear, transpose

Map = Callable[[Arrays, Arrays], Arrays]  # (residuals, tangents or cotangents) -> the other ones


@dataclass(frozen=True)
class Origin:
    """The call of a rule that a derivative belongs to."""

    wanted: Sequence[int]  # the positions of the operands that the input tangents belong to
    is_staged: bool  # whether JAX has already fixed the types of the function's outputs
    is_traced: bool  # whether `pull` replays a trace, so that a trial run is harmless
    is_collective: Callable[[BatchAxis], bool]  # whether the function communicates along the axis


@dataclass(frozen=True, eq=False, repr=False)
class Derivative:
    """It holds no traced value. Those are the residuals, which `pull` and `push` are given."""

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


def push_from(
    pull: Map, name: str, out_avals: Sequence[Aval], labels: Sequence[str], *operands: Arrays
) -> Arrays:
    """Runs forward mode by transposing `pull`. `labels` name the input tangents in an error."""
    (residuals, dxs), avals = operands, [cotangent_type(a) for a in out_avals]

    def is_linear(i: int) -> bool:
        with contextlib.suppress(NotLinear):
            transpose(lambda dys: [pull(residuals, dys)[i]], avals, [dxs[i]])
            return True
        return False

    try:
        return transpose(lambda dys: pull(residuals, dys), avals, dxs)
    except NotLinear as error:
        culprits = [label for i, label in enumerate(labels) if not is_linear(i)] or labels
        raise TypeError(
            f"{name}: forward mode is derived by transposing the pullback, but the cotangent of "
            f"{' or '.join(f'`{label}`' for label in culprits)} is not linear JAX code. It may "
            "add a term that does not depend on the output's cotangent, clip, round, use NumPy, "
            "assign to a reference, call back to the host, or run a Pallas kernel, a foreign call "
            f"or a while_loop. Add a forward rule with {name}.defjvp, or use reverse mode."
        ) from error
