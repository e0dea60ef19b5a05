"""sqrtm and the matrix equations, where their iterations converge and where they do not."""

import jax
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, count_primitives, normal, with_eigenvalues
from thunks import linalg
from thunks.linalg._sqrtm import principal_root
from thunks.linalg._sylvester import SeriesOrSchur
from thunks.testing import check_rule

N = 9  # too large for the Kronecker form


@pytest.mark.slow
def test_closed_form_gradients():
    assert_close(
        jax.grad(lambda a: linalg.sqrtm(a).sum())(np.diag([4.0, 9])),
        [[1 / 4, 1 / 5], [1 / 5, 1 / 6]],
    )
    gradient = jax.grad(lambda a: linalg.solve_sylvester(a, np.diag([3, 4]), np.ones((2, 2))).sum())
    assert_close(gradient(np.array([[1.0, 1], [0, 2]])), [[-1 / 12] * 2, [-47 / 900] * 2])


@pytest.mark.slow
def test_sqrtm_of_awkward_matrices():
    check_rule(linalg.sqrtm, np.array([[4.0, 1], [0, 4]]), modes="rev")
    assert_close(linalg.sqrtm(np.diag([-4 + 0j, 1])), np.diag([2j, 1]))
    assert_close(linalg.sqrtm([[0, -4], [4, 0]]), np.sqrt(2) * np.array([[1, -1], [1, 1]]))
    assert_close(linalg.sqrtm(np.diag([0, 0, 4])), np.diag([0, 0, 2]))
    assert np.isnan(linalg.sqrtm([[0, 1], [0, 0]])).any()


def test_a_root_that_only_rounding_made_is_nan(rng):
    turn = np.linalg.qr(normal(rng, (2, 2)))[0]
    for t in [[0, 1], [0, 0]], [[0, 3], [0, 0]], [[0, -7], [0, 0]]:
        assert np.isnan(linalg.sqrtm(turn @ t @ turn.T)).all()
    for x in np.array([[0.01, 5], [0, 0.01]]), np.array([[0, 9.0], [0, 1]]):
        assert_close(linalg.sqrtm(turn @ x @ x @ turn.T), turn @ x @ turn.T, 1e-6)


def systems(rng, dtype):
    """Stable in both senses, barely so, and in neither."""
    spectra = np.linspace(-0.9, -0.1, N), -np.geomspace(1e-3, 0.999, N), np.linspace(-1.3, 2.4, N)
    return np.stack([with_eigenvalues(rng, w, dtype) for w in spectra])


EQUATIONS = {
    "solve_sylvester": lambda m, a, q: m.solve_sylvester(a, a[1:, 1:].T / 2, q[:, 1:]),
    "solve_continuous_lyapunov": lambda m, a, q: m.solve_continuous_lyapunov(a, q),
    "solve_discrete_lyapunov": lambda m, a, q: m.solve_discrete_lyapunov(a, q),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float, pytest.param(complex, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", EQUATIONS)
def test_any_system_alone_and_in_a_batch(name, dtype, rng):
    equation, matrices = EQUATIONS[name], systems(rng, dtype)
    q, da, dq, weights = normal(rng, (4, N, N), dtype)

    def loss(module, a, q):
        x = equation(module, a, q)
        return (x * weights[:, : x.shape[1]]).sum().real

    f = jax.jit(jax.value_and_grad(lambda a, q: loss(linalg, a, q), (0, 1)))
    batched = jax.vmap(f, (0, None))(matrices, q)
    for i, a in enumerate(matrices):
        value, (ga, gq) = alone = f(a, q)
        ahead, behind = (loss(sl, a + h * da, q + h * dq) for h in (1e-8, -1e-8))
        assert_close(value, loss(sl, a, q), 1e-10)
        assert_close((ga * da + gq * dq).sum().real, (ahead - behind) / 2e-8, 1e-5)
        jax.tree.map(lambda x, y, i=i: assert_close(x[i], y, 1e-10), batched, alone)


@pytest.mark.slow
@pytest.mark.parametrize("name", EQUATIONS)
def test_second_derivatives(name, rng):
    """By the series and by the Schur form, with one compilation."""
    q, da, dq, weights = normal(rng, (4, N, N), complex)

    def loss(t, a, module=linalg):
        x = EQUATIONS[name](module, a + t * da, q + t * dq)
        return (x * weights[:, : x.shape[1]]).sum().real

    @jax.jit
    def second(a):
        slope = lambda t: jax.grad(loss)(t, a)  # noqa: E731
        return jax.jvp(slope, (0.0,), (1.0,))[1]

    points, step = np.arange(-4, 5), 1e-4
    for a in systems(rng, complex)[::2]:
        series = np.polyfit(points, [loss(step * i, a, sl) for i in points], 8)
        assert_close(second(a), 2 * series[-3] / step**2, 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("discrete", [False, True])
def test_only_an_unstable_system_needs_the_schur_form(discrete, dtype, rng):
    @jax.jit
    def needs_schur(a):
        return SeriesOrSchur.of(a, adjoint(a), discrete, "C").has_forms

    stable, _, unstable = systems(rng, dtype).astype(dtype)
    assert not needs_schur(stable) and needs_schur(unstable)


def test_an_unstable_mode_that_only_the_cotangent_excites():
    w = np.array([0.5] * (N - 1) + [1.01])
    q = np.diag(w < 1).astype(float)
    gradient = jax.grad(lambda q: linalg.solve_discrete_lyapunov(np.diag(w), q).sum())(q)
    assert_close(gradient, 1 / (1 - np.outer(w, w)), 1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("smallest", [1e-3, 1e-5, 1e-9, 1e-14])
def test_graded_matrices_keep_every_entry_accurate(smallest):
    w = np.geomspace(smallest, 1, N)
    x = linalg.solve_continuous_lyapunov(np.diag(w), np.ones((N, N)))
    np.testing.assert_allclose(x, 1 / np.add.outer(w, w), rtol=1e-13)
    gradient = jax.grad(lambda a: linalg.sqrtm(a).sum())(np.diag(w))
    np.testing.assert_allclose(gradient, 1 / np.add.outer(w**0.5, w**0.5), rtol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_error_cannot_hide_behind_a_small_residual(dtype):
    tolerance = np.finfo(dtype).eps ** (5 / 6)
    for small in np.geomspace(1e-16, 1, 33):
        w = np.array([*[1] * (N - 1), small], dtype)
        for q in np.outer(w, w) ** 0.5, np.maximum.outer(w, w), np.ones_like(w)[:, None] * w:
            x = linalg.solve_sylvester(np.diag(w), np.diag(w), q)
            np.testing.assert_allclose(x, q / np.add.outer(w, w), tolerance)
        root = linalg.sqrtm(np.array([[small, 1], [0, 1]], dtype))
        np.testing.assert_allclose(root[0, 0], small**0.5, tolerance)
    assert linalg.sqrtm(np.array([[0, 1], [0, 1]], dtype))[0, 0] == 0


def test_the_sign_of_a_zero_does_not_choose_the_root():
    a = np.array([[complex(-1, 0.0), 1], [0, complex(-1, -0.0)]])
    assert_close(linalg.sqrtm(a), [[1j, -0.5j], [0, 1j]])


def test_sqrtm_is_principal_near_the_negative_axis(rng):
    root = jax.jit(principal_root)
    for angle, is_hard in (1, False), (np.pi - 1e-2, None), (np.pi - 1e-9, True):
        w = np.linspace(1, 2, N) * np.exp(0.5j * angle * (-1) ** np.arange(N))
        w[1::2] *= 3  # so that no two roots nearly cancel
        x = with_eigenvalues(rng, w, complex)
        got, solver = root(x @ x)
        assert_close(got, x, 1e-13)
        assert is_hard in (None, solver.has_forms)


@pytest.mark.slow
def test_second_derivatives_of_sqrtm_by_schur(rng):
    a = sl.block_diag(with_eigenvalues(rng, [1, 2, 3]), 1e-12, 1, 1)
    assert principal_root(a)[1].has_forms
    check_rule(lambda b: linalg.sqrtm(jax.scipy.linalg.block_diag(b, a[3:, 3:])), a[:3, :3])


@pytest.mark.parametrize("n", [3, pytest.param(N, marks=pytest.mark.slow)])
def test_a_singular_equation_gives_nan_and_spares_the_rest_of_its_batch(n, rng):
    q, rest = normal(rng, (n, n)), np.linspace(3, 4, n - 2)
    regular, opposite, reciprocal = (
        with_eigenvalues(rng, [*pair, *rest]) for pair in [(0.4, 2), (1, -1), (0.5, 2)]
    )
    for name, singular in [
        ("solve_continuous_lyapunov", opposite),
        ("solve_discrete_lyapunov", reciprocal),
    ]:
        x = getattr(linalg, name)(np.stack([singular, regular]), q)
        assert np.isnan(x[0]).all()
        assert_close(x[1], getattr(sl, name)(regular, q), 1e-10)
    assert np.isnan(linalg.solve_sylvester(regular, -reciprocal, q)).all()


@pytest.mark.parametrize("n", [1, 3, pytest.param(N, marks=pytest.mark.slow)])
def test_diagonals_that_nearly_cancel_are_not_singular(n):
    def triangular(corner, first, last):
        a = np.diag(np.linspace(first, last, n)) + np.eye(n, k=1) / 8
        a[0, 0] = corner
        return a.astype(np.float32)

    def check(name, *args, rtol=1e-5):
        expected = getattr(sl, name)(*(x.astype(float) for x in args))
        assert_close(getattr(linalg, name)(*args), expected, rtol)

    q, a = np.ones((n, n), np.float32), triangular(1, 2, 3)
    for near in -0.999999, -0.99999994, -1.0000001:
        check("solve_sylvester", a, triangular(near, 4, 5), q)
    check("solve_discrete_lyapunov", triangular(0.999999, 0.1, 0.5), q)
    if n > 1:
        a[1, 1] = -0.999999
        check("solve_continuous_lyapunov", a, q)
    assert np.isnan(linalg.solve_sylvester(a, triangular(-1, 4, 5), q)).all()


@pytest.mark.parametrize("n", [2, pytest.param(N, marks=pytest.mark.slow)])
def test_an_undamped_rotation_is_singular_however_it_is_rounded(n):
    rest = np.eye(n - 2) / 2
    angles = np.geomspace(1e-4, 3, 200)
    a = np.stack([sl.block_diag(sl.expm([[0, -t], [t, 0]]), rest) for t in angles])
    assert np.isnan(linalg.solve_discrete_lyapunov(a.astype("f"), np.eye(n, dtype="f"))).all()


@pytest.mark.parametrize("name", EQUATIONS)
def test_the_pullback_reuses_the_schur_forms(name, rng):
    def forward(a, q):
        return jax.vjp(lambda a, q: EQUATIONS[name](linalg, a, q), a, q)

    args = systems(rng, float)[2], normal(rng, (N, N))
    y, pullback = jax.eval_shape(forward, *args)
    assert count_primitives(forward, *args)["thunks_gees"]
    counts = count_primitives(lambda pullback, y: pullback(y), pullback, y)
    assert counts["thunks_gees"] == counts["thunks_getrf"] == 0
    assert counts["custom_linear_solve"] == 1  # for all the arguments
