from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import adjoint, assert_close, count_primitives, normal, positive_definite
from thunks.linalg import cholesky_update
from thunks.testing import check_rule

SLOW = pytest.mark.slow


def refactorized(l, x, downdate=False):
    l = jnp.tril(l)
    return jnp.linalg.cholesky(l @ adjoint(l) + (-1 if downdate else 1) * x @ adjoint(x))


def agree(l, x, rng, downdate=False):
    """The value and both modes are those of factorizing again."""
    dy, dl, dx = (normal(rng, z.shape, z.dtype) for z in (l, l, x))

    @partial(jax.jit, static_argnums=0)
    def run(f, l, x):
        y, pullback = jax.vjp(f := partial(f, downdate=downdate), l, x)
        return y, *pullback(dy), jax.jvp(f, (l, x), (dl, dx))[1]

    for got, expected in zip(run(cholesky_update, l, x), run(refactorized, l, x), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize(
    ("n", "k", "dtype", "downdate"),
    [(5, 1, float, False)]
    + [
        pytest.param(*case, marks=SLOW)
        for case in [
            (1, 1, complex, True), (37, 1, complex, False), (70, 3, float, True),
            (19, 25, complex, True), (32, 2, complex, False),
        ]
    ],
)  # fmt: skip
def test_against_factorizing_again(n, k, dtype, downdate, rng):
    """The pivots have any phase, and the upper triangle is never read."""
    x = normal(rng, (n, k), dtype)
    l = np.linalg.cholesky(positive_definite(rng, (n, n), dtype) + downdate * x @ adjoint(x))
    phases = normal(rng, n, dtype)
    agree(l * phases / abs(phases) + np.triu(np.full((n, n), np.nan), 1), x, rng, downdate)


@SLOW
@pytest.mark.parametrize("dtype", [float, complex])
def test_a_singular_factor_may_be_filled(dtype, rng):
    x = normal(rng, (4, 6), dtype)
    x[0, 0] = 0
    agree(np.diag(np.array([0, 0, 2, 0], dtype)), x, rng)
    l = np.tril(normal(rng, (3, 3), dtype), -1) + np.diag([1, 0, 2])
    check_rule(cholesky_update, l, normal(rng, 3, dtype), modes="rev")


@SLOW
def test_a_downdate_to_second_order(rng):
    f = partial(cholesky_update, downdate=True)
    check_rule(f, 9 * np.eye(4) + normal(rng, (4, 4), complex), normal(rng, (4, 2), complex))


def test_a_singular_result_is_a_factor():
    assert_close(cholesky_update(np.zeros((3, 3)), np.array([0, 3.0, 4])).T[1], [0, 3, 4])


def test_a_downdate_that_leaves_the_domain_spoils_only_its_own_matrix():
    x = np.array([[0, 0, 0.6], [0, 0, 1], [0.8, 0, 0.8]])
    y, pullback = jax.vjp(partial(cholesky_update, np.eye(3)[None], downdate=True), x)
    assert_close(y[0], np.diag([1, 1, 0.8]))
    assert (np.isnan(y[1:]) == np.tri(3, dtype=bool)[None]).all()
    (dx,) = pullback(np.ones(y.shape))
    assert np.isfinite(dx[0]).all() and np.isnan(dx[1:]).all()


def test_a_huge_update_keeps_the_small_pivots():
    """The determinant is 1 + |x|², and nothing here can be squared."""
    l = cholesky_update(1e160 * np.eye(3), 1e180 * np.array([3.0, 4, 0]))
    np.testing.assert_allclose(l.diagonal(), [3e180, 5e160 / 3, 1e160], rtol=1e-14)


def test_the_gradient_multiplies_and_factorizes_nothing():
    f = jax.grad(lambda l, x: cholesky_update(l, x).sum(), (0, 1))
    names = count_primitives(f, np.eye(40), np.ones(40))
    assert {name for name in names if name.startswith(("thunks", "dot", "chol", "tri"))} == {
        "thunks_update",
        "thunks_update_pullback",
    }


def test_shapes():
    def shape(l, x):
        return jax.eval_shape(cholesky_update, np.ones(l, int), np.ones(x)).shape

    assert shape((3, 3), (3, 3)) == shape((3, 3), (3, 0)) == (3, 3)
    assert shape((5, 3, 3), (5, 3)) == shape((5, 3, 3), 3) == shape((3, 3), (5, 3, 1)) == (5, 3, 3)
    with pytest.raises(ValueError, match=r"x has shape \(5, 3\).*x\[..., None\]"):
        shape((3, 3), (5, 3))
    with pytest.raises(ValueError, match=r"l has shape \(3, 2\)"):
        shape((3, 2), 3)
    with pytest.raises(ValueError, match="downdate is 'yes'"):
        cholesky_update(np.eye(2), np.ones(2), downdate="yes")
