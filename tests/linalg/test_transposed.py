"""JAX transposes a function without its rule, as it does a `custom_jvp` rule that calls ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.helpers import assert_close, mostly_slow, positive_definite
from thunks import linalg

SOLVES = {
    "solve": linalg.solve,
    "solve_pd": linalg.solve_pd,
    "Cholesky": lambda a, b: linalg.Cholesky(a).solve(b),
    "LU": lambda a, b: linalg.LU(a).solve(b, trans="T"),
    "solve_banded": lambda a, b: linalg.solve_banded((1, 1), a[:3] + np.c_[[0, 5, 0]], b),
    "BandedCholesky": lambda a, b: linalg.BandedCholesky(a[:2] + np.c_[[0, 9]]).solve(b),
    "with_rules": thunks.with_rules(jnp.linalg.solve),
}


def transposed(solve, c):
    """The sum of `c * solve(a, ones)`, by way of the transpose."""
    return lambda a: jax.linear_transpose(lambda b: solve(a, b), c)(c)[0].sum()


@pytest.mark.parametrize("name", mostly_slow(SOLVES, "solve"))
def test_a_transposed_solve_keeps_its_derivative_in_the_matrix(name, rng):
    a, (da, c) = positive_definite(rng, (5, 5)), rng.normal(size=(2, 5, 5))
    ahead, behind = ((c * SOLVES[name](a + h * da, np.ones((5, 5)))).sum() for h in (1e-6, -1e-6))
    found = jax.grad(transposed(SOLVES[name], c))(a)
    assert_close((found * da).sum(), (ahead - behind) / 2e-6, 1e-7)


@pytest.mark.slow
def test_transposed_least_squares_refuses_its_derivative(rng):
    a, c = rng.normal(size=(2, 5, 5))
    f = transposed(linalg.least_squares, c)
    assert_close(f(a), np.linalg.solve(a.T, c).sum())
    with pytest.raises(NotImplementedError, match=r"least_squares: .* Use jax\.vjp"):
        jax.grad(f)(a)
