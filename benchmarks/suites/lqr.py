"""Shares out actuators along a chain of masses and springs, to make optimal control cheap."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize

from benchmarks.cases import normal
from benchmarks.harness import Case, Function, require_agreement
from benchmarks.suites.equations import discrete_are
from thunks.linalg import expm, solve_discrete_are


def chain(masses: int, dt: float = 0.5) -> tuple[Any, Any]:
    """x' = A x + B u: positions and velocities, with a force on every other mass."""
    eye = np.eye(masses)
    springs = np.eye(masses, k=1) + np.eye(masses, k=-1) - 2 * eye
    a = expm(dt * np.block([[0 * eye, eye], [springs, -0.2 * eye]]))
    return np.asarray(a), dt * np.vstack([0 * eye, eye])[:, ::2]


def cost(logits: Any, a: Any, b: Any, solve: Function = solve_discrete_are) -> Any:
    """The least sum over time of |x|² + |u|², for actuators whose strengths have a mean of 1."""
    strengths = len(logits) * jax.nn.softmax(logits)
    return solve(a, b * strengths[None], jnp.eye(len(a)), jnp.eye(len(logits))).trace()


def run(quick: bool) -> Iterator[Case | str]:
    a, b = chain(5 if quick else 20)
    start, direction = np.zeros(b.shape[1]), normal(b.shape[1])
    step = functools.partial(jax.jit(jax.value_and_grad(cost)), a=a, b=b)
    in_scipy = functools.partial(cost, a=a, b=b, solve=scipy.linalg.solve_discrete_are)

    first, gradient = step(start)
    slope = (in_scipy(start + 1e-5 * direction) - in_scipy(start - 1e-5 * direction)) / 2e-5
    result = scipy.optimize.minimize(step, start, jac=True, method="L-BFGS-B")
    errors = (
        require_agreement("The cost and SciPy's", in_scipy(result.x), result.fun, 1e-10),
        require_agreement("The slope and SciPy's differences", slope, gradient @ direction, 1e-6),
    )
    yield (
        f"In {result.nit} steps the cost falls from {first:.2f} to {result.fun:.2f}. It matches "
        f"SciPy's Riccati solver to {errors[0]:.0e}, and its slope to {errors[1]:.0e}."
    )

    # Eight doublings are enough for this system, and prove nothing for another.
    doubling = jax.value_and_grad(
        functools.partial(cost, solve=functools.partial(discrete_are, steps=8))
    )
    name = f"LQR cost, {len(a)} states"
    yield Case(name, jax.value_and_grad(cost), {"doubling": doubling}, [start, a, b], 0.95)
