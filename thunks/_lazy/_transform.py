"""The function transform."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from jax import Array

from thunks._base.functions import name_of
from thunks._compat.replay import replay
from thunks._jaxprs import Equation, TracedCall, trace_call
from thunks._lazy._analysis import analyze, is_inverse
from thunks._lazy._columns import choose_subsets, may_be_eigh
from thunks._lazy._graph import read
from thunks._lazy._plan import plan
from thunks._lazy._report import report
from thunks._lazy._run import Runner
from thunks._rules.linear._record import is_collecting, note

P = ParamSpec("P")
R = TypeVar("R")


def lazy(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, with its large products left as thunks until something needs their entries.

    A norm, a sum or a product with a vector is then computed from the factors. The values are those
    of `f`, to rounding. Put `jit` outside. `thunks.explain` lists what was formed, and why.

    Args:
        f: Any function that `jax.jit` could trace, with any arguments. It may take derivatives.

    >>> @thunks.lazy
    ... def squared_norms(x, dy):  # of 128 matrices of 512 x 512, none of which is formed
    ...     return ((x[:, :, None] * dy[:, None, :]) ** 2).sum((1, 2))
    >>> print(jax.jit(squared_norms)(jnp.ones((128, 512)), jnp.ones((128, 512)))[0])
    262144.0
    """

    def run(call: TracedCall[R]) -> Sequence[Array]:
        runner = lazily(call)
        return runner(*call.operands) if runner else replay(call.jaxpr, call.operands)

    wrapped = transformed("lazy", f, run)
    vars(wrapped)["is_lazy"] = True  # so `explain` takes no derivative of it
    return wrapped


def lazily(
    call: TracedCall[R], is_claimed: Callable[[Equation], bool] = lambda _: False, ties: str = "nan"
) -> Runner | None:
    """A function of the call's operands that gives its results, or None if nothing gains.

    An equation that `is_claimed` stays as it is, unless it is an inverse that is never formed.
    """
    top = read(
        call.jaxpr, call.operands, lambda e: is_inverse(e) or may_be_eigh(e) or is_claimed(e)
    )
    if top is None:
        return None
    choose_subsets(top, is_claimed, ties)
    forcers = analyze(top)
    chosen = plan(top)
    if is_collecting():
        for entry in report(top, chosen, forcers):
            note(entry)
    runner = Runner(top, chosen)
    return runner if runner.changes_anything else None


def transformed(
    name: str,
    f: Callable[P, R],
    run: Callable[[TracedCall[R]], Sequence[Array]],
    must_trace: bool = False,
) -> Callable[P, R]:
    """`f`, traced on each call and given to `run`. If it cannot be traced, it runs as it is."""
    if not callable(f):
        raise TypeError(f"{name}: f is a {type(f).__name__}. Pass a function.")

    @functools.wraps(f, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            call = trace_call(f, *args, **kwargs)
        except Exception as error:  # if `f` itself is at fault, it raises again below
            problem = f"{name}: {name_of(f)} cannot be traced ({type(error).__name__})."
            if must_trace:
                error.add_note(f"{problem} Wrap only the part of it that jax.jit accepts.")
                raise
        else:
            return call.result(run(call))

        result = f(*args, **kwargs)
        warnings.warn(
            f"{problem} It ran unchanged. Wrap the part that jax.jit accepts.", stacklevel=2
        )
        return result

    return wrapped
