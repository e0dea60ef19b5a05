"""Derivatives of a solver, from the equation that it solves."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from thunks._functions import accepted
from thunks._rules._custom_vjp import custom_vjp
from thunks._thunk import CachedThunk, Thunk


def implicit(
    solve: Callable[..., Any],
    residual: Callable[..., Any],
    *,
    linear_solve: Callable[..., Any],
    name: str | None = None,
) -> Any:
    solver = custom_vjp(solve, name=name)

    @solver.defrule
    def rule(*args: Any, **options: Any) -> Any:
        x = solver(*args, **options)

        def r(x: Any, *args: Any) -> Any:
            return residual(x, *args, **accepted(residual, options))

        def inverse(transpose: bool) -> Callable[..., Any]:
            extra = accepted(linear_solve, options | {"transpose": transpose})
            return lambda matvec, b: linear_solve(matvec, b, **extra)

        def pullback(dx: Any) -> Any:
            @CachedThunk
            def dr() -> Any:
                _, vjp = jax.vjp(lambda x: r(x, *args), x)
                minus = jax.tree.map(lambda d: -d, dx)
                return lax.custom_linear_solve(
                    lambda g: vjp(g)[0], minus, inverse(True), inverse(False)
                )

            def through(i: int) -> Any:
                return jax.vjp(lambda arg: r(x, *args[:i], arg, *args[i + 1 :]), args[i])[1](dr())[
                    0
                ]

            return [Thunk(lambda i=i: through(i)) for i in range(len(args))]

        return x, pullback

    return solver
