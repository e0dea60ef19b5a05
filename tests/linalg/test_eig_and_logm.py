"""`eig`, `eigvals` and `logm`, at the points that a random matrix misses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import assert_close, normal, with_eigenvalues
from tests.linalg.curves import assert_derivatives
from thunks import implicit, linalg


@pytest.mark.slow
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


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(complex, marks=pytest.mark.slow)])
def test_eigenvalues_at_extreme_scales(dtype):
    top = np.finfo(dtype).maxexp
    scales = 2.0 ** np.array([8 - top, -top // 2 - 3, 0, top // 2 + 3, top - 3])[:, None]
    a = (scales[..., None] * [[1, 2], [0, 3]]).astype(dtype)
    w, v = linalg.eig(a)
    for values in w, linalg.eigvals(a):
        assert_close(np.asarray(values) / scales, [[1, 3]] * 5, 1e-6)
    assert_close(abs(v), [[[1, 0.5**0.5], [0, 0.5**0.5]]] * 5, 1e-6)


@pytest.mark.slow
def test_a_gradient_of_eigenvalues_as_a_residual():
    """The gradient of Σ w² is 2 Xᵀ, and `implicit` transposes its pullback."""
    gradient = jax.grad(lambda x: (linalg.eigvals(x) ** 2).sum().real)
    solve = implicit(lambda b: b.T / 2, lambda x, b: gradient(x) - b)
    corner = jax.jit(jax.grad(lambda b: solve(b)[0, 1]))
    assert_close(corner(np.array([[1.0, 2], [0.5, 3]])), [[0, 0], [0.5, 0]])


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


@pytest.mark.slow
def test_a_tie_whose_cotangents_cancel_is_not_taken_for_unused():
    def corner(a):
        w, v = linalg.eig(a)
        return ((v * jnp.exp(w)[None]) @ jnp.linalg.inv(v))[0, 1].real

    gradient = jax.jit(jax.grad(corner))
    assert np.isnan(gradient(np.diag([1.0, 1, 2]))[0, 1])
    assert_close(gradient(np.diag([1.0, 3, 2]))[0, 1], (np.e**3 - np.e) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("eigvals", jax.grad),
        pytest.param("eigvals", jax.jacfwd, marks=pytest.mark.slow),
        pytest.param("eig", jax.grad, marks=pytest.mark.slow),
    ],
)
def test_gradients_at_defective_matrices_are_right_or_nan(name, mode, rng):
    """Those of Σ w² and Σ exp w are 2 Aᵀ and exp Aᵀ."""
    values = linalg.eigvals if name == "eigvals" else lambda a: linalg.eig(a).eigenvalues

    @jax.jit
    def gradients(a):
        return [mode(lambda a, f=f: f(values(a)).sum().real)(a) for f in (jnp.square, jnp.exp)]

    blocks = [[[2, 1], [-1, 0]], [[0, 1], [0, 0]]]
    for gap in np.logspace(-20, 0, 21):
        blocks += [[[1, 1], [0, 1 + gap]], [[0, 1], [0, gap]], [[1, gap], [0, 1]]]
    for a in [*(sl.block_diag(b, 3.0) for b in blocks), np.eye(3, k=1)]:
        for got, expected in zip(gradients(a), [2 * a.T, sl.expm(a.T)]):
            if not np.isnan(got).any():
                assert_close(got, expected, 1e-5)

    scales = np.array([1, 1e6, 1e12])
    graded = normal(rng, (3, 3)) * scales / scales[:, None]
    for a in [graded] if name == "eig" else [graded, np.eye(3), with_eigenvalues(rng, [1, 1, 2])]:
        assert_close(gradients(a)[0], 2 * a.T)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_a_defective_block_spoils_no_other_eigenvalue(mode):
    radius = jax.jit(mode(lambda a: abs(w := linalg.eigvals(a))[abs(w).argmax()]))
    assert_close(radius(sl.block_diag([[1.0, 1], [0, 1]], 3)), np.diag([0, 0, 1]))


def test_logm_of_a_matrix_that_is_singular_but_for_rounding(rng):
    singular = [with_eigenvalues(rng, [0, 1, 2]) for _ in range(50)]
    graded = np.diag([1e-30, 1, 2])
    *lost, kept = linalg.logm(np.array([*singular, np.ones((3, 3)), graded], complex))
    assert np.isnan(lost).all()
    assert_close(kept, np.diag(np.log([1e-30, 1, 2])))


def test_sqrtm_forgives_only_rounding_for_a_negative_eigenvalue(rng):
    root = jax.jit(linalg.sqrtm)
    assert np.isnan(root(np.diag(np.float32([*[1] * 63, -5e-5])))).any()
    for rank in 1, 32, 63:
        x = normal(rng, (64, rank), np.float32)
        y = root(x @ x.T)
        assert_close(y @ y, x @ x.T, 1e-4)
