"""A kink in the values alone gives NaN, unless the input cannot reach it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from jax import lax
from jax.scipy.special import entr

import thunks
from tests.helpers import assert_close, normal, with_spectrum
from thunks import linalg, with_rules

pytestmark = pytest.mark.slow
la = jnp.linalg

C = normal(np.random.default_rng(1), (4, 4))


def root_and_top(a):
    w, v = la.eigh(a)
    return ((v * jnp.sqrt(w)[None]) @ v.T * C).sum() + w.max()


def rank_two(a):
    u, s, vh = la.svd(a)
    return ((u[:, :2] * s[None, :2]) @ vh[:2] * C).sum()


def top_in_a_scan(a):
    return lax.map(lambda x: linalg.eigvalsh(x)[-1], jnp.stack([a, 2 * a])).sum()


def quotient(a):
    v = la.eigh(a)[1][:, -1]
    return v @ a @ v


def normalized(a):
    w, v = la.eigh(a / la.norm(a, 2))
    return ((v * jnp.exp(w)[None]) @ v.T * C).sum()


# Each loss, with values at which it has a kink, and tied ones at which it has none.
KINKS = {
    "the largest": (lambda a: la.eigvalsh(a)[-1], [1, 2, 3, 3], [1, 1, 1, 3]),
    "max": (lambda a: jnp.sqrt(linalg.eigvalsh(a)).max(), [1, 3, 3, 3], [1, 1, 1, 3]),
    "max of zeros": (lambda a: la.eigvalsh(a).max(), [-2, -1, 0, 0], [0, 0, 0, 1]),
    "a gap": (lambda a: jnp.diff(la.eigh(a)[0])[0], [1, 1, 2, 3], [1, 2, 3, 3]),
    "the range": (lambda a: jnp.ptp(la.eigvalsh(a)), [1, 1, 1, 1], [0, 1, 1, 2]),
    "weights": (lambda a: la.eigvalsh(a) @ np.array([1.0, 1, 2, 1]), [1, 2, 2, 2], [1, 1, 2, 3]),
    "the top two": (lambda a: la.eigvalsh(a)[2:].sum(), [1, 2, 2, 3], [1, 1, 2, 2]),
    "spectral norm": (lambda a: la.norm(a, 2), [1, 2, 3, 3], [0, 0, 1, 3]),
    "nuclear norm": (lambda a: la.norm(a, "nuc"), [0, 1, 2, 3], [1, 1, 1, 2]),
    "two zeros": (lambda a: linalg.svdvals(a[:, 1:]).sum(), [0, 0, 0, 1], [1, 1, 1, 1]),
    "with vectors": (root_and_top, [1, 2, 3, 3], [1, 1, 2, 3]),
    "a cut among zeros": (rank_two, [0, 0, 0, 1], [0, 0, 1, 1]),
    "a Rayleigh quotient": (quotient, [1, 2, 3, 3], [1, 1, 2, 3]),
    "before a second tie": (normalized, [1, 1, 3, 3], [1, 1, 2, 3]),
    "scan": (top_in_a_scan, [1, 2, 3, 3], [1, 1, 1, 3]),
}


def difference(f, x, e):
    f = jax.jit(f)
    return (f(x + 1e-6 * e) - f(x - 1e-6 * e)) / 2e-6


@pytest.mark.parametrize("name", KINKS)
def test_nan_at_a_kink_and_nowhere_else(name, rng):
    f, kinked, smooth = KINKS[name]
    e = normal(rng, (4, 4))

    @jax.jit
    def slopes(a):
        return jnp.stack([(thunks.grad(f)(a) * e).sum(), jax.jvp(with_rules(f), (a,), (e,))[1]])

    for matrix in np.diag, lambda w: with_spectrum(rng, w):
        assert np.isnan(slopes(matrix(np.array(kinked, float)))).all()
        a = matrix(np.array(smooth, float))
        assert_close(slopes(a), [difference(f, a, e)] * 2, 1e-7)
    beside = with_spectrum(rng, kinked + 1e-4 * np.arange(1, 5))
    assert_close(slopes(beside)[0], (jax.grad(f)(beside) * e).sum(), 1e-7)


Q = np.linalg.qr(C)[0]
X = normal(np.random.default_rng(2), (4, 2))


def fixed_rank(t):
    return (X + t * C[:, :2]) @ (t * X + C[:, 2:]).T


CLOSED = {
    "a multiple of the identity": lambda t: la.eigvalsh(t * jnp.eye(4))[-1],
    "under jit": lambda t: jax.jit(lambda a: la.eigvalsh(a).max())(t * jnp.eye(4)),
    "a multiple of a rotation": lambda t: la.norm(t * Q, 2),
    "a gap that stays closed": lambda t: t + jnp.diff(la.eigvalsh(t * Q @ Q.T))[0],
    "a doubled spectrum": lambda t: la.eigvalsh(jnp.kron(C + t * Q, jnp.eye(2)))[0],
    "a doubled ground state": lambda t: quotient(jnp.kron(C + C.T + t * X @ X.T, jnp.eye(2))),
    "a product of low rank": lambda t: la.norm(fixed_rank(t), "nuc"),
}


@pytest.mark.parametrize("name", CLOSED)
def test_an_input_that_cannot_open_the_tie(name):
    f = CLOSED[name]
    slopes = jax.jit(lambda t: (thunks.grad(f)(t), jax.jacfwd(with_rules(f))(t)))
    for t in 0.3, 1.0, 2.5:
        assert_close(slopes(t), [difference(f, t, 1.0)] * 2, 1e-7)


def test_only_the_derivatives_that_do_not_exist_are_nan():
    def top(x):
        return la.eigvalsh(x[0] * jnp.eye(2) + x[1] * (1 - jnp.eye(2)))[-1]

    points = np.array([[1.0, 0], [1, 1]])
    for gradient in (
        jax.vmap(thunks.grad(top)),
        jax.grad(lambda x: jax.vmap(with_rules(top))(x).sum()),
    ):
        found = np.ravel(jax.jit(gradient)(points))
        assert np.isnan(found[1])
        assert_close(found[[0, 2, 3]], np.ones(3))


def test_second_derivatives_and_transposes():
    top = with_rules(lambda a: la.eigvalsh(a).max())
    assert np.isnan(jax.jit(jax.hessian(top))(np.diag([1.0, 2, 2]))[1, 2, 1, 2])
    a = np.diag([1.0, 1, 2])
    (gradient,) = jax.linear_transpose(jax.linearize(top, a)[1], a)(1.0)
    assert_close(gradient, np.diag([0.0, 0, 1]))
    assert "wasted" not in str(thunks.explain(top, a))


def test_a_kink_in_the_auxiliary_data_does_no_harm():
    def f(a):
        w = la.eigvalsh(a)
        return (w**2).sum(), w.max()

    assert_close(thunks.grad(f, has_aux=True)(np.eye(3))[0], 2 * np.eye(3))


def entropy_of_the_top(a):
    w = la.eigvalsh(a)[1:]
    return jnp.where(w > 1e-6, entr(jnp.where(w > 1e-6, w, 1)), 0).sum()


def hencky_term_by_term(a):
    x, y, z, t = jnp.log(la.svdvals(a))
    return x**2 + y**2 + z**2 + t**2 + (x + y + z + t) ** 2


@pytest.mark.parametrize("dtype", [float, np.float32])
@pytest.mark.parametrize(
    ("f", "w", "slopes"),
    [
        (entropy_of_the_top, [0, 0, 0, 1], [0, 0, 0, -1]),
        (hencky_term_by_term, [1, 1, 1, 1], [0, 0, 0, 0]),
    ],
)
def test_ties_that_rounding_has_split(f, w, slopes, dtype, rng):
    q = np.linalg.qr(normal(rng, (200, 4, 4)))[0]
    q[0] = np.eye(4)
    a, expected = (q * np.array(x) @ q.mT for x in (w, slopes))
    found = jax.jit(jax.vmap(thunks.grad(f)))(a.astype(dtype))
    assert abs(found - expected).max() < 100 * np.finfo(dtype).eps


def test_the_small_values_of_a_graded_matrix_have_no_kink():
    def f(a):
        return jnp.log(la.eigvalsh(a)[0]) + 1e20 * la.norm(a, "nuc")

    found = jax.jit(thunks.grad(f))(np.diag([1e-20, 2e-20, 1]))
    assert_close(found, 1e20 * np.diag([2.0, 1, 1]))


def by_quotients(a):
    """exp(a), with the values computed again from the vectors."""
    v = la.eigh(a)[1]
    return ((v * jnp.exp(jnp.diag(v.T @ a @ v))[None]) @ v.T * C).sum()


def test_values_that_the_loss_computes_again_are_right_or_nan(rng):
    gradient = jax.jit(thunks.grad(by_quotients))
    for gap in 0, 1e-14, 1e-12, 1e-10, 1e-9, 1e-8, 1e-6:
        a = with_spectrum(rng, [1, 1 + gap, 2, 3])
        expected = sl.expm_frechet(a, (C + C.T) / 2)[1]
        error = np.linalg.norm(gradient(a) - expected) / np.linalg.norm(expected)
        assert not error > 1e-6, gap
    assert error < 1e-9
