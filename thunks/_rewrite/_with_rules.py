"""The function transform."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from thunks._base.functions import name_of
from thunks._jaxprs import trace_call
from thunks._rewrite._given import given_rule
from thunks._rewrite._rewriter import Rewriter
from thunks._rewrite._shipped import Shipped
from thunks._rules.linear._record import note
from thunks.linalg._ties import policy

P = ParamSpec("P")
R = TypeVar("R")


@functools.cache
def _shipped(ties: str) -> Rewriter:
    return Rewriter([], Shipped(ties))


def with_rules(
    f: Callable[P, R], rules: Mapping[Any, Callable[..., Any]] | None = None, *, ties: str = "nan"
) -> Callable[P, R]:
    """`f`, with this library's rules and kernels under the linear algebra that it calls.

    The values are those of `f`, to rounding. Wrap first, then differentiate. `thunks.explain`
    lists what was replaced and what was left alone.

    Args:
        f: Any function that `jax.jit` could trace, with any arguments.
        rules: More replacements, which come before the shipped ones. A key is a primitive or a
            jitted function. Its replacement takes the same arguments, and returns arrays of the
            same shapes and dtypes. For a primitive, it also gets the parameters that it names.
        ties: "nan", "drop" or "split", for every `eigh` and `svd` in `f`, as in `linalg.eigh`.

    >>> loss = thunks.with_rules(lambda a: jax.scipy.linalg.sqrtm(a)[0, 0].real)
    >>> print(jax.grad(loss)(4 * jnp.eye(2))[0, 0])  # JAX has no derivative for sqrtm
    0.25
    """
    if not callable(f):
        raise TypeError(f"with_rules: f is a {type(f).__name__}. Pass a function.")
    if not isinstance(rules, Mapping | None):
        raise TypeError(
            f"with_rules: rules is a {type(rules).__name__}. Pass {{function: replacement}}."
        )
    given = [given_rule(key, replacement) for key, replacement in (rules or {}).items()]
    ties = policy("with_rules", ties)
    rewriter = Rewriter(given, Shipped(ties)) if given else _shipped(ties)

    @functools.wraps(f, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            call = trace_call(f, *args, **kwargs)
        except Exception as error:  # if `f` itself is at fault, it raises again below
            problem = f"with_rules: {name_of(f)} cannot be traced ({type(error).__name__})."
            if given:
                error.add_note(f"{problem} Wrap only the part of it that jax.jit accepts.")
                raise
        else:
            results, log = rewriter.run(call.jaxpr, call.operands)
            for entry in log:
                note(entry)
            return call.result(results)

        result = f(*args, **kwargs)
        warnings.warn(
            f"{problem} It ran unchanged. Wrap the part that jax.jit accepts.", stacklevel=2
        )
        return result

    return wrapped
