"""A NumPyro model cannot be wrapped, and would fail much later and obscurely.

Its sites reach NumPyro's handlers by a side effect, which is no part of the traced program.
"""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from thunks._base.functions import name_of

P = ParamSpec("P")
R = TypeVar("R")


def refusing_models(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, which raises if it adds a site to a NumPyro trace that was begun outside it."""

    @functools.wraps(f)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        before = _sites()
        result = f(*args, **kwargs)
        if added := _sites() - before:
            raise TypeError(
                f"with_rules: {name_of(f)} is a NumPyro model, with the site {min(added)!r}. Its "
                "densities are computed outside it. Wrap the potential function instead, as in "
                "NUTS(potential_fn=with_rules(initialize_model(key, model).potential_fn)), or a "
                "function that calls log_density or an ELBO's loss."
            )
        return result

    return checked


def _sites() -> set[str]:
    handlers = getattr(sys.modules.get("numpyro.primitives"), "_PYRO_STACK", ())
    return {name for handler in handlers for name in getattr(handler, "trace", ())}
