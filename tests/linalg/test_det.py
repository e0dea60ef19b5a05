"""The determinant: pivoting, range, and derivatives at every rank."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import assert_close, normal
from thunks import linalg

value_and_gradient = jax.jit(jax.value_and_grad(linalg.det))


def exact(a, v, order):
    """The derivative of the cofactors of a + t v, by Leibniz's formula on polynomials in t."""
    n, result = len(a), np.zeros_like(v)
    for p in itertools.permutations(range(n)):
        sign = (-1) ** sum(x > y for x, y in itertools.combinations(p, 2))
        for i in range(n):
            term = np.eye(1, n + order)[0]
            for j in {*range(n)} - {i}:
                term = np.convolve(term, [a[j, p[j]], v[j, p[j]]])
            result[i, p[i]] += sign * term[order] * math.factorial(order)
    return result


@jax.jit
def derivatives(a, v):
    """The gradient, and its first two derivatives along `v`."""
    gradient = jax.grad(lambda a: linalg.det(a).real.sum())
    (first, second), (_, third) = jax.jvp(lambda a: jax.jvp(gradient, (a,), (v,)), (a,), (v,))
    return first, second, third


@pytest.mark.slow
@pytest.mark.parametrize("n", [2, 3, pytest.param(4, marks=pytest.mark.slow), 5])
def test_pivoting_and_range_at_every_size(n):
    def det(a):
        return value_and_gradient(np.float32(a))[0]

    assert_close(det(25000 * np.ones((n, n)) + np.eye(n)), 25000 * n + 1, 1e-2)
    assert det(np.eye(n)[::-1]) == (-1) ** (n // 2)
    for d in [1e-20, 1e20, 1e20], [1e20, 1e20, 1e-20], [1e-30, 1e-30, 1e30], [1e30, 0, 1e30]:
        d = np.float32([*d, 1, 1][:n] if n > 2 else d[::2])
        right = np.float64(d).prod()
        assert det(np.diag(d)) == (pytest.approx(right, 2e-7, 0) if right < 1e38 else np.inf)
    for bad in np.inf, np.nan:
        for place in (0, 0), (0, -1), (-1, 0):
            a = np.eye(n, dtype="float32")
            a[place] = bad
            assert np.isnan(value_and_gradient(a)[1]).all()


def test_cofactors_when_the_determinant_is_out_of_range():
    assert value_and_gradient(np.diag(np.float32([0, 2, 3, 4, 1])))[1][0, 0] == 24
    for k in np.float32([1e-9, 1e9]):
        gradient = value_and_gradient(k * np.eye(5, dtype="float32"))[1]
        assert_close(gradient, np.float64(k) ** 4 * np.eye(5), 1e-6)


@pytest.mark.slow
def test_a_long_product_keeps_its_digits():
    d = np.float32([2.0**40] * 200 + [2.0**-40] * 200 + [1.5, 2 / 1.5, 0.5] * 50)
    assert_close(linalg.det(np.diag(d)), np.exp(np.log(np.float64(d)).sum()), 3e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "dtype"), [(3, complex), (5, complex)])
def test_three_derivatives_at_every_rank(n, dtype, rng):
    v = normal(rng, (n, n), dtype)
    matrices = [normal(rng, (n, r), dtype) @ normal(rng, (r, n), dtype) for r in range(n + 1)]
    matrices += [np.diag(np.arange(n) < r) * (1 + 0j) for r in range(n)]
    matrices += [np.eye(n, k=1, dtype=dtype), np.triu(v, 1), np.ones((n, n), dtype)]
    got = derivatives(np.stack(matrices), np.stack([v] * len(matrices)))
    for order in range(3):
        np.testing.assert_allclose(got[order], [exact(a, v, order) for a in matrices], atol=1e-10)


@pytest.mark.slow
def test_derivatives_of_graded_matrices(rng):
    a, v = normal(rng, (2, 5, 5))
    for rows in [1e-8, 1, 1e8, 1e4, 1e-4], [1e15, 1e15, 1e15, 1e-15, 1e-15]:
        x, dx = (np.float32(np.array(rows)[:, None] * m) for m in (a, v))
        scale = np.prod(rows) / np.array(rows)[:, None]
        for order, got in enumerate(derivatives(x, dx)):
            assert_close(got / scale, exact(a, v, order), 1e-4)


@pytest.mark.slow
def test_a_fourth_derivative_is_right_or_not_finite():
    def f(t):
        return linalg.det(t * jnp.eye(4))

    third = jax.grad(jax.jacfwd(jax.grad(f)))
    both = jax.jit(lambda t: jax.jvp(third, (t,), (1.0,)))
    assert_close(both(1.0), [24, 24])
    at_zero, fourth = both(0.0)
    assert at_zero == 0 and not np.isfinite(fourth)
