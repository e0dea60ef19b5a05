"""The function transform."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from jax import Array

from thunks._compat import trace
from thunks._jaxprs import TracedCall
from thunks._lazy import lazily, transformed
from thunks._rewrite._given import given_rule
from thunks._rewrite._numpyro import refusing_models
from thunks._rewrite._rewriter import Rewriter
from thunks._rewrite._shipped import Shipped
from thunks._rewrite._ties import decomposes, exact_at_ties
from thunks._rules.linear._record import Decomposition, note
from thunks.linalg._ties import policy

P = ParamSpec("P")
R = TypeVar("R")


@functools.cache
def _shipped(ties: str) -> Rewriter:
    return Rewriter([], Shipped(ties))


def with_rules(
    f: Callable[P, R], rules: Mapping[Any, Callable[..., Any]] | None = None, *, ties: str = "nan"
) -> Callable[P, R]:
    """Gives the linear algebra in `f` this library's rules and kernels, with no change to `f`.

    Wrap first, and then differentiate in any way. The wrapped function returns the values of `f`,
    to rounding, and `lazy` is applied to it too. If `f` is smooth, its first derivatives are exact
    at tied eigenvalues and singular values. `thunks.explain` lists what was replaced and what was
    left alone.

    Args:
        f: Any function that `jax.jit` could trace, with any arguments.
        rules: More replacements, which come before the shipped ones. A key is a primitive or a
            jitted function. Its replacement takes the same arguments, and returns arrays of the
            same shapes and dtypes. For a primitive, it also gets the parameters that it names.
        ties: With "nan", a derivative at a tie is exact, or NaN if there is none or it cannot be
            known. "drop" and "split" apply to JAX's `eigh` and `svd` in `f`, as in `linalg.eigh`.

    >>> loss = thunks.with_rules(lambda a: jax.scipy.linalg.sqrtm(a)[0, 0].real)
    >>> print(jax.grad(loss)(4 * jnp.eye(2))[0, 0])  # JAX has no derivative for sqrtm
    0.25
    """
    if not isinstance(rules, Mapping | None):
        raise TypeError(
            f"with_rules: rules is a {type(rules).__name__}. Pass {{function: replacement}}."
        )
    given = [given_rule(key, replacement) for key, replacement in (rules or {}).items()]
    ties = policy("with_rules", ties)
    rewriter = Rewriter(given, Shipped(ties)) if given else _shipped(ties)

    def run(call: TracedCall[R]) -> list[Array]:
        jaxpr, operands = call.jaxpr, call.operands
        if runner := lazily(call, rewriter.claims, ties):
            jaxpr, operands = trace(lambda: runner(*call.operands), [], prune=False)

        def rewritten() -> list[Array]:
            results, log = rewriter.run(jaxpr, operands)
            for entry in log:
                note(entry)
                if entry.name in ("eigh", "eigvalsh", "svd") and (
                    ties != "nan" or not entry.replaced
                ):
                    reason = f'it has ties="{ties}"' if entry.replaced else entry.reason
                    note(Decomposition(entry.name, False, reason))
            return results

        return exact_at_ties(rewritten) if given or decomposes(jaxpr) else rewritten()

    return refusing_models(transformed("with_rules", f, run, must_trace=bool(given)))
