from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import assert_close, normal
from thunks import linalg, with_rules

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "options"),
    [((5, 3), {}), ((3, 5), {"pivoting": True}), ((5, 3), {"pivoting": True, "mode": "economic"})],
)
def test_the_options_of_jax(shape, options, rng):
    a, da = normal(rng, (2, *shape))
    ys, dys = jax.jvp(with_rules(partial(jsl.qr, **options)), [a], [da])
    near = [sl.qr(a + h * da, **options) for h in (0, -1e-6, 1e-6)]
    for y, dy, value, before, after in zip(ys, dys, *near, strict=True):
        assert_close(y, value)
        if y.ndim == 2:
            assert_close(dy, (after - before) / 2e-6, 1e-7)


def square_root(f, h, w, v, u, ys):
    """With the triangular solve and the two factorizations of each step."""
    p, n = h.shape

    def step(state, y):
        x, u = state
        r = jnp.linalg.qr(jnp.block([[v, jnp.zeros_like(h)], [u @ h.T, u]]), mode="r")
        z = jsl.solve_triangular(r[:p, :p], y - h @ x, trans="T")
        u = jnp.linalg.qr(jnp.concatenate([r[p:, p:] @ f.T, w]), mode="r")
        return (f @ (x + z @ r[:p, p:]), u), z @ z + jnp.log(r.diagonal()[:p] ** 2).sum()

    return jax.lax.scan(step, (jnp.zeros(n, f.dtype), u), ys)[1].sum()


def joseph(f, h, w, v, u, ys):
    """With lower factors, and an update that factorizes a matrix of zeros at a known start."""

    def lower(*blocks):
        return jsl.qr(jnp.concatenate(blocks, 1).T, mode="economic")[1].T

    def step(state, y):
        x, l = state
        s = lower(h @ l, v.T)
        gain = jsl.cho_solve((s, True), h @ l @ l.T).T
        z = jsl.solve_triangular(s, y - h @ x, lower=True)
        l = lower(f @ lower(l - gain @ h @ l, gain @ v.T), w.T)
        return (f @ (x + gain @ (y - h @ x)), l), z @ z + jnp.log(s.diagonal() ** 2).sum()

    return jax.lax.scan(step, (jnp.zeros(len(f), f.dtype), u.T), ys)[1].sum()


def covariances(f, h, w, v, u, ys):
    def step(state, y):
        x, p = state
        s, e = h @ p @ h.T + v.T @ v, y - h @ x
        gain = jnp.linalg.solve(s, h @ p).T
        state = f @ (x + gain @ e), f @ (p - gain @ s @ gain.T) @ f.T + w.T @ w
        return state, e @ jnp.linalg.solve(s, e) + jnp.linalg.slogdet(s)[1]

    return jax.lax.scan(step, (jnp.zeros(len(f)), u.T @ u), ys)[1].sum()


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (square_root, np.float64),
        (square_root, np.float32),
        (joseph, np.float64),
        (joseph, np.float32),
    ],
)
def test_a_square_root_filter_from_a_known_start(form, dtype, rng):
    n, p, eps = 6, 2, np.finfo(dtype).eps
    ours, truth = (jax.jit(jax.grad(g, range(5))) for g in (with_rules(form), covariances))
    for trial in range(48):
        f = normal(rng, (n, n)) / 4 if trial % 2 else np.eye(n) * 0.9 + np.eye(n, k=1) / 2
        w = normal(rng, (n, n)) * (np.arange(n)[:, None] <= trial % 3)  # of rank 1 to 3
        if trial % 8 >= 4:  # and some states have no noise
            w[:, rng.random(n) < 0.5] = 0
        u = np.diag(rng.random(n) < (trial >= 24) / 2).astype(float)
        ys = normal(rng, (12, p)) * (np.arange(12)[:, None] >= trial % 5)
        args = [f, normal(rng, (p, n)), w, np.eye(p), u, ys]
        for got, expected in zip(ours(*(x.astype(dtype) for x in args)), truth(*args)):
            np.testing.assert_allclose(got, expected, atol=1e4 * eps * max(1, abs(expected).max()))


MASKED = {
    "triu": lambda a: jnp.triu(jnp.linalg.qr(a, mode="r")),
    "tril of a block": lambda a: jnp.tril(jsl.qr(a)[1][:2].T).T,
    "ours": lambda a: jnp.triu(linalg.qr(a).R),
}


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_a_mask_on_r_spoils_nothing_at_deficient_rank(name, derivative):
    a = jnp.array([[0.0, 1], [0, 2], [0, 3]])
    gram = with_rules(lambda a: (MASKED[name](a).T @ MASKED[name](a))[0, 1])
    assert_close(derivative(gram)(a), a[:, ::-1])


def test_a_mask_that_removes_entries_stays(rng):
    def masks(a):
        q, r = jnp.linalg.qr(a)
        return jnp.triu(q), jnp.tril(r), jnp.triu(r, 1), jnp.triu(r[:, 1:]), jnp.triu(r.T)

    a = normal(rng, (4, 4))
    jax.tree.map(assert_close, with_rules(masks)(a), masks(a))
