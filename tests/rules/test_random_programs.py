"""Wherever `jax.custom_vjp` gives anything, we give the same.

`THUNKS_SWEEP=N` tries N times as many programs.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.rules import programs

QUICK, ALL = len(programs.RULES), 60 * int(os.environ.get("THUNKS_SWEEP", 1))
X, Y = np.array([0.4, -0.9]), np.array([0.2, 1.1])


def outcome(program, cls, argnums, outermost):
    f = programs.build(program, cls, log := [])
    result = outermost(jax.value_and_grad(lambda x, y: jnp.sin(f(x, y)).sum(), argnums))(X, Y)
    result = np.hstack(jax.tree.leaves(result))
    jax.effects_barrier()
    return result, sorted(log)


def compare(seed):
    """Whether JAX gave anything to compare with."""
    rng = np.random.default_rng(seed)
    program = programs.draw(rng, rng.integers(1, 4))
    if seed < QUICK:  # each rule at least once
        program = program[0], programs.RULES[seed].__name__, "product"
    argnums = [0, 1, (0, 1)][rng.integers(3)]
    outermost = (lambda f: f) if rng.random() < 0.3 else jax.jit
    try:
        expected = outcome(program, jax.custom_vjp, argnums, outermost)
    except Exception:
        return False
    for got, wanted in zip(outcome(program, thunks.custom_vjp, argnums, outermost), expected):
        message = f"seed {seed}: {program}"
        np.testing.assert_allclose(got, wanted, 1e-9, 1e-12, equal_nan=False, err_msg=message)
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [pytest.param(i, marks=[pytest.mark.slow] * (i > 0)) for i in range(0, ALL, QUICK)]
)
def test_random_programs(start):
    compared = [compare(seed) for seed in range(start, start + QUICK)]
    assert sum(compared) > QUICK / 2
