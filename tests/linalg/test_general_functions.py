"""expm, sqrtm and the matrix equations."""

import jax
import mpmath
import numpy as np
import pytest
import scipy.linalg as sl

from tests.catalog import arguments
from tests.helpers import adjoint, assert_close, normal
from thunks import linalg
from thunks.linalg._schur import by_qr_iteration
from thunks.testing import check_rule


def test_expm_closed_forms():
    assert_close(linalg.expm(np.float32([[7.8]])), [[2440.602]], 1e-6)
    assert_close(linalg.expm(np.float32([[0, 7.8], [7.8, 0]])).sum(0), [2440.602] * 2, 1e-5)
    assert_close(linalg.expm(1e6 * np.array([[-1, 1], [2, -2]])), [[2 / 3, 1 / 3]] * 2, 1e-9)
    assert_close(linalg.expm(np.diag([-1e20, 1])), np.diag([0, np.e]), 1e-15)
    assert_close(jax.grad(lambda a: linalg.expm(a)[0, 1])(np.zeros((2, 2))), [[0, 1], [0, 0]])


def hard_matrices(rng):
    x = normal(rng, (4, 4))
    yield from (k * x for k in np.logspace(-20, 2, 12))
    yield from (k * (x - x.T) for k in (1e2, 1e4, 1e6))
    yield from (k * np.triu(x, 1) + np.diag([1.0, -1, -30, 2]) for k in (1, 1e4, 1e8))
    yield from (sl.block_diag([[1, k], [1 / k, -1]], x[:2, :2]) for k in (1e4, 1e8))
    yield sl.block_diag([[-49, 24], [-64, 31]], [[101, -100], [100, -99]])


def test_expm_is_as_accurate_as_scipy(rng):
    matrices, e = np.stack(list(hard_matrices(rng))), normal(rng, (4, 4))
    for a, *ours in zip(matrices, *jax.jvp(linalg.expm, (matrices,), (e + 0 * matrices,))):
        with mpmath.workdps(80):
            block = np.array(
                mpmath.expm(mpmath.matrix(np.block([[a, e], [0 * a, a]]).tolist())).tolist(), float
            )
        for got, theirs, exact in zip(
            ours, (sl.expm(a), sl.expm_frechet(a, e)[1]), (block[:4, :4], block[:4, 4:])
        ):
            assert_close(got, exact, max(1e-14, 10 * abs(theirs - exact).max() / abs(exact).max()))


@pytest.mark.slow
def test_expm_with_many_squarings(rng):
    x = normal(rng, (3, 3))
    check_rule(linalg.expm, 20 * (x - x.T) + x, modes="rev")


def test_closed_form_gradients():
    assert_close(
        jax.grad(lambda a: linalg.sqrtm(a).sum())(np.diag([4.0, 9])),
        [[1 / 4, 1 / 5], [1 / 5, 1 / 6]],
    )
    gradient = jax.grad(lambda a: linalg.solve_sylvester(a, np.diag([3, 4]), np.ones((2, 2))).sum())
    assert_close(gradient(np.array([[1.0, 1], [0, 2]])), [[-1 / 12] * 2, [-47 / 900] * 2])


def test_sqrtm_of_awkward_matrices():
    check_rule(linalg.sqrtm, np.array([[4.0, 1], [0, 4]]), modes="rev")
    assert_close(linalg.sqrtm(np.diag([-4 + 0j, 1])), np.diag([2j, 1]))
    assert_close(linalg.sqrtm([[0, -4], [4, 0]]), np.sqrt(2) * np.array([[1, -1], [1, 1]]))
    assert_close(linalg.sqrtm(np.diag([0, 0, 4])), np.diag([0, 0, 2]))
    assert np.isnan(linalg.sqrtm([[0, 1], [0, 0]])).any()


@pytest.mark.parametrize(
    ("name", "dtype"), [("solve_sylvester", float), ("solve_discrete_lyapunov", complex)]
)
def test_equations_large_enough_for_schur(name, dtype, rng):
    args = arguments(name, rng, dtype, n=9)
    if name == "solve_sylvester":
        args = [args[0], 2 * np.eye(8) + np.eye(8, k=1), args[2][:, :8]]
    check_rule(getattr(linalg, name), *args, modes="rev")


@pytest.mark.parametrize("kind", ["random", "cycle", "jordan", "zero", "tiny"])
def test_schur_without_lapack(kind, rng):
    x = normal(rng, (12, 12))
    a = {
        "random": x,
        "cycle": np.roll(np.eye(12), 1, 0),
        "jordan": np.eye(12, k=-1),
        "zero": 0 * x,
        "tiny": 1e-200 * x,
    }[kind] + 0j
    t, u = jax.jit(by_qr_iteration)(a)
    assert not np.tril(t, -1).any()
    assert_close(u @ adjoint(u), np.eye(12), 1e-13)
    assert_close(u @ t @ adjoint(u), a, 1e-13)
