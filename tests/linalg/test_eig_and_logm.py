"""`eig`, `eigvals` and `logm`, at the points that a random matrix misses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import assert_close, normal, with_eigenvalues
from tests.linalg.curves import assert_derivatives
from thunks import linalg


def test_the_hessian_of_the_sum_of_squared_eigenvalues(rng):
    """That sum is the trace of a @ a."""
    hessian = jax.jit(jax.hessian(lambda a: (linalg.eigvals(a) ** 2).sum().real))
    assert_close(hessian(normal(rng, (3, 3))), 2 * np.einsum("il,jk", np.eye(3), np.eye(3)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float, complex])
def test_derivatives_keep_the_normalization_of_the_vectors(dtype, rng):
    def ordered(eig):
        def f(a):
            w, v = eig(a)
            order = (w.real + 1e-3 * w.imag).argsort()
            return w[order], v[:, order] * v[:1, order]  # without LAPACK's sign

        return f

    a = normal(rng, (4, 4), dtype)
    assert_derivatives(ordered(linalg.eig), ordered(np.linalg.eig), a, rng, step=1e-3)


@pytest.mark.slow
def test_a_repeated_eigenvalue_spoils_only_its_own_vectors():
    def slope(a, j):
        v = linalg.eig(a).eigenvectors
        return (v[1, j] / v[j, j]).real

    a, gradient = np.diag([1.0, 1, 3]), jax.jit(jax.grad(slope))
    assert_close(gradient(a, 2)[1], [0, 0, 0.5])
    assert np.isnan(gradient(a, 0)).any()
    assert_close(jax.grad(lambda a: jnp.exp(linalg.eigvals(a)).sum().real)(a), sl.expm(a))


def test_logm_in_and_out_of_its_domain():
    rotation = sl.expm(np.array([[0, -3.0], [3, 0]]))
    matrices = [[[2, 1], [0, 2]], rotation, np.diag([-1, 1]), np.diag([0, 1]), np.diag([np.inf, 1])]
    jordan, turn, *outside = linalg.logm(np.array(matrices))
    assert_close(jordan, [[np.log(2), 0.5], [0, np.log(2)]])
    assert_close(turn, [[0, -3], [3, 0]])
    assert np.isnan(outside).all()


@pytest.mark.slow
def test_logm_keeps_its_digits_near_the_identity_and_on_the_cut():
    assert_close(linalg.logm(np.array([[1, 1e-20], [0, 1]])), [[0, 1e-20], [0, 0]])
    assert_close(linalg.logm(np.diag([-1 + 0j, 1])), np.diag([np.pi * 1j, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("w", [[2, 2, 2], [0.5, 1, 30]])
def test_two_derivatives_of_logm(w, rng):
    assert_derivatives(linalg.logm, sl.logm, with_eigenvalues(rng, w), rng)
