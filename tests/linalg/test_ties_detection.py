"""Which values count as tied."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import assert_close, normal
from tests.linalg.tied_matrices import (
    E01,
    errors_of,
    gradient_of_function,
    hermitian_function,
    pair,
    rotated,
)
from thunks import linalg

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "op", ["eigh", pytest.param("svd", marks=slow), pytest.param("polar", marks=slow)]
)
def test_the_small_values_of_a_graded_matrix_are_not_tied(op):
    losses = {
        "eigh": lambda a: linalg.eigh(a).eigenvectors[:2, 0].prod(),
        "svd": lambda a: linalg.svd(a).U[:2, 2].prod(),
        "polar": lambda a: linalg.polar(a)[0][0, 1],
    }
    direction = np.float32(-3 * E01 if op == "polar" else pair(0, 1))
    slope = jax.jit(lambda a: (jax.grad(losses[op])(a) * direction).sum())
    for top in 1e6, 1e12:
        assert_close(slope(np.diag(np.float32([1, 2, top]))), -1.0, 1e-6)


@slow
def test_a_tie_that_a_larger_block_has_blurred(rng):
    """Two rows of zeros are an exact null space, where LAPACK finds noise of the others' size."""
    x, c = normal(rng, (8, 8)), normal(rng, (8, 8))
    x[[2, 5]] = 0

    def by_vectors(a):
        v = linalg.eigh(a, ties="drop").eigenvectors[:, :2]
        return (v @ v.T * c).sum()

    p, pinv = np.diag(1.0 * ~x.any(1)), np.linalg.pinv(x @ x.T)
    half = p @ (c + c.T) @ pinv / 2
    assert_close(jax.jit(jax.grad(by_vectors))(x @ x.T), -half - half.T, 1e-9)


def covariances(x):
    return x.mT @ x / x.shape[-2]


@pytest.mark.parametrize("op", ["eigh", pytest.param("svd", marks=slow)])
def test_graded_covariances_have_no_false_ties(op, rng):
    a = covariances(normal(rng, (200, 200, 5)) * [1, 1.5, 2, 3, 1000]).astype(np.float32)

    def loss(module, a):
        v = module.eigh(a)[1][..., 0] if op == "eigh" else module.svd(a)[0][..., -1]
        return (v[:, 0] * v[:, 1]).sum()

    ours, plain = (jax.jit(jax.grad(functools.partial(loss, m))) for m in (linalg, jnp.linalg))
    exact = plain(a.astype(float))
    got, jaxs = errors_of(ours(a), exact), errors_of(plain(a), exact)
    # Two builds of LAPACK round each draw differently, so only the errors' spread compares.
    levels = [0.5, 0.9, 1]
    assert (np.quantile(got, levels) <= 2 * np.quantile(jaxs, levels) + 1e-3).all()
    assert (got < 0.5).mean() > 0.95


@slow
@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_the_small_values_of_an_ill_conditioned_matrix(op, rng):
    """Their gaps are under their errors, but the quotients by those gaps have digits."""
    a, c = rotated(rng, np.geomspace(1e-5, 1, 100), 2, np.float32), normal(rng, (2, 100, 100))

    def loss(a):
        if op == "eigh":
            return (hermitian_function(jnp.sqrt, a) * np.float32(c)).sum()
        u, s, vh = linalg.svd((a + a.mT) / 2)
        return ((u * jnp.sqrt(s)[:, None]) @ vh * np.float32(c)).sum()

    expected = gradient_of_function(np.sqrt, lambda w: 0.5 / np.sqrt(w), a, c)
    assert errors_of(jax.jit(jax.grad(loss))(a), expected).max() < 5e-3
