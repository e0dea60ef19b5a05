"""What each choice of `ties=` gives for a loss that uses a tie."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from jax.scipy.special import entr

from tests.helpers import assert_close, normal
from tests.linalg.tied_matrices import (
    E01,
    forward,
    pair,
)
from thunks import linalg

slow = pytest.mark.slow


def truncation(a, ties):
    u, s, vh = linalg.svd(a, ties=ties)
    return (u[:, :2] * s[None, :2]) @ vh[:2]


def by_eigh(f, a, ties):
    w, v = linalg.eigh(a, ties=ties)
    return (v * f(w)[None]) @ v.T


def lowest_two(a, ties):
    v = linalg.eigh(a, ties=ties).eigenvectors[:, :2]
    return v @ v.T


def hencky(f, ties):
    return (jnp.log(linalg.svdvals(f, ties=ties)) ** 2).sum()


# The loss through a decomposition and through an exact op, a diagonal and a direction, the order,
# and the derivative. A matrix stands for its entry (0, 1), or in "projector" (1, 2).
CASES = {
    "truncation": (truncation, lambda a: linalg.low_rank(a, 2), [3, 3, 1], E01, 1, 1),
    "root": (functools.partial(by_eigh, jnp.sqrt), linalg.sqrtmh, [9, 9, 9], E01, 1, 1 / 12),
    "log at its zero": (functools.partial(by_eigh, jnp.log), linalg.logmh, [1, 1, 1], E01, 1, 0.5),
    "logdet": (
        lambda a, ties: jnp.log(linalg.eigvalsh(a, ties=ties)).sum(),
        lambda a: linalg.trace_funmh(jnp.log, a),
        [2, 2, 2], pair(0, 1), 2, -0.5,
    ),
    "shear": (
        hencky, lambda f: linalg.trace_funmh(lambda w: jnp.log(w) ** 2 / 4, f.T @ f),
        [1, 1, 1], E01, 2, 1,
    ),
    "projector": (
        lowest_two, lambda a: linalg.projector(a, 2), [1, 1, 3], pair(0, 1) + pair(0, 2), 2, -0.5,
    ),
    "entropy": (
        lambda a, ties: entr(linalg.eigvalsh(a, ties=ties)).sum(),
        lambda a: linalg.trace_funmh(entr, a, rtol=1e-12),
        [0.25, 0.75, 0], np.diag([1.0, -1, 0]), 1, np.log(3),
    ),
}  # fmt: skip


def derivatives(name, f, modes, rng):
    """In the given basis and in a rotated one. `modes` go from the innermost derivative out."""
    *_, w, direction, order, _ = CASES[name]

    def derivative(q):
        def loss(t):
            y = f(q @ (np.diag(w) + t * direction) @ q.T)
            return (q.T @ y @ q)[(1, 2) if name == "projector" else (0, 1)] if y.ndim else y

        return functools.reduce(lambda g, mode: mode(g), modes[:order], loss)(0.0)

    return np.array([*map(jax.jit(derivative), [np.eye(3), np.linalg.qr(normal(rng, (3, 3)))[0]])])


def cases(*quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in CASES]


@pytest.mark.slow
@pytest.mark.parametrize("name", cases("truncation", "entropy"))
def test_an_exact_op_is_right(name, rng):
    got = derivatives(name, CASES[name][1], [jax.grad, forward], rng)
    assert_close(got, [CASES[name][-1]] * 2)


@pytest.mark.parametrize("name", cases("root"))
def test_split_is_nearly_right(name, rng):
    f = functools.partial(CASES[name][0], ties="split")
    assert_close(derivatives(name, f, [jax.grad, forward], rng), [CASES[name][-1]] * 2, 2e-4)


@pytest.mark.parametrize("name", cases("log at its zero"))
def test_nan_is_never_wrong(name, rng):
    got = derivatives(name, functools.partial(CASES[name][0], ties="nan"), [jax.grad, forward], rng)
    assert (np.isnan(got) | (abs(got - CASES[name][-1]) < 1e-10)).all()


@slow
@pytest.mark.parametrize("name", ["log at its zero", "shear"])
def test_nan_where_the_cotangents_happen_to_vanish(name, rng):
    f = functools.partial(CASES[name][0], ties="nan")
    modes = [jax.grad] * 2 if name == "shear" else [forward]
    assert np.isnan(derivatives(name, f, modes, rng)).all()


@slow
def test_nan_spares_what_does_not_need_the_tie():
    def losses(t):
        a = np.diag([2.0, 2, 5]) + t * (pair(0, 1) + pair(0, 2))
        (w, v), (u, s, _) = linalg.eigh(a, ties="nan"), linalg.svd(a, ties="nan")
        return w[2] * v[0, 2] * v[2, 2] + s[0] * u[0, 0] * u[2, 0], linalg.eigvalsh(a, ties="nan")

    @jax.jit
    def run(t):
        top, determinant = (lambda t: losses(t)[0]), (lambda t: losses(t)[1].prod() * (1 + t))
        return (
            jax.grad(top)(t),
            jax.grad(determinant)(t),
            forward(jax.grad(lambda t: losses(t)[1][2]))(t),
        )

    assert_close(run(0.0), [10 / 3, 20, 2 / 3])


@slow
def test_nan_reaches_the_third_derivative_of_a_linear_loss():
    def energy(t):
        a = np.diag([1.0, 1, 3]) + t * (pair(0, 1) + pair(0, 2) + pair(1, 2))
        return linalg.eigvalsh(a, ties="nan")[:2].sum()

    second = forward(jax.grad(energy))
    got = jax.jit(lambda t: jax.jvp(second, (t,), (1.0,)))(0.0)
    assert_close(got[0], -2.0)
    assert np.isnan(got[1])


@pytest.mark.parametrize("ties", ["nan", "SPLIT"])
def test_values_do_not_depend_on_ties(ties):
    a = np.diag([2.0, 2, 0])
    got, expected = jax.jit(
        lambda a: [(linalg.eigh(a, ties=t), linalg.svd(a, ties=t)) for t in (ties, "drop")]
    )(a)
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@slow
def test_split_hardly_moves_a_dense_spectrum(rng):
    a = normal(rng, (200, 200), np.float32)
    value, _ = jax.jit(lambda a: jax.vjp(lambda a: linalg.eigvalsh(a, ties="split"), a))(a)
    assert_close(value, np.linalg.eigvalsh(a + a.T) / 2, 1e-2)


@slow
def test_split_at_a_triple_tie():
    a, e = np.eye(4) + 1, np.diag([1.0, 2, 3, 4])

    def root(t):
        return by_eigh(jnp.sqrt, a + t * e, "split")[0, 1]

    # The root X solves X Ẋ + Ẋ X = E, and X Ẍ + Ẍ X = -2 Ẋ².
    x = sl.sqrtm(a)
    dx = sl.solve_sylvester(x, x, e)
    expected = sl.solve_sylvester(x, x, -2 * dx @ dx)[0, 1]
    assert abs(jax.jit(forward(jax.grad(root)))(0.0) - expected) < 5e-5
