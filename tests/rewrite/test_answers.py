"""Size may choose a kernel, but never an answer. These tests use the real thresholds."""

import logging
from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax

import thunks
from tests.helpers import assert_close, mostly_slow, normal, positive_definite
from tests.rewrite.helpers import decisions
from thunks import with_rules

la, slow = jnp.linalg, pytest.mark.slow


def gradient(f, *args, **options):
    return jax.jit(jax.grad(with_rules(f, **options)))(*args)


def unit(n, i, j):
    return np.outer(np.eye(n)[i], np.eye(n)[j])


def differences(f, a, v, h=1e-6):
    f = jax.jit(f)
    return (f(a + h * v) - f(a - h * v)) / (2 * h)


@pytest.mark.slow
@pytest.mark.parametrize("n", mostly_slow([1, 2, 3, 4], 4))
def test_det_of_a_singular_matrix(n):
    d = np.array([0.0, 2, 3, 5])[:n]
    assert_close(gradient(la.det, np.diag(d)), d[1:].prod() * unit(n, 0, 0))


@slow
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_det_under_vmap(axis):
    a = np.stack([np.diag([0.0, 2, 3, 5])] * 2, axis)
    expected = np.stack([30 * unit(4, 0, 0)] * 2, axis)
    assert_close(gradient(lambda a: jax.vmap(la.det, axis)(a).sum(), a), expected)


@slow
@pytest.mark.parametrize("n", [1, 2, 3])
def test_slogdet_where_the_determinant_overflows(n):
    a = 1e200 * np.eye(n)
    assert_close(gradient(lambda a: la.slogdet(a)[1], a), 1e-200 * np.eye(n))


TOP_VECTORS = {
    "eigh": lambda a: la.eigh(a)[1][:, -1],
    "upper": lambda a: la.eigh(a, "U")[1][:, -1],
    "svd": lambda a: la.svd((a + a.T) / 2)[0][:, 0],
}


@pytest.mark.parametrize("n", mostly_slow([3, 31], 3))
@pytest.mark.parametrize("name", mostly_slow(TOP_VECTORS, "eigh"))
def test_an_unused_tie(name, n):
    found = gradient(lambda a: TOP_VECTORS[name](a)[:2].prod(), np.eye(n) + unit(n, 0, 0))
    assert_close(found, (unit(n, 0, 1) + unit(n, 1, 0)) / 2)


@slow
def test_ties_can_be_chosen():
    def root(a):
        w, v = la.eigh(a)
        return ((v * jnp.sqrt(w[None])) @ v.T)[0, 1]

    f, a = jax.jit(root), 9 * np.eye(4)  # one trace of it serves every choice
    assert_close(gradient(f, a)[0, 1], 1 / 12)
    assert gradient(f, a, ties="drop")[0, 1] == 0
    assert_close(gradient(f, a, ties="Split")[0, 1], 1 / 12, 1e-4)


def test_an_unknown_choice_of_ties_raises_at_once():
    with pytest.raises(ValueError, match="with_rules: ties is 'keep'"):
        with_rules(la.eigh, ties="keep")


@slow
@pytest.mark.parametrize("n", [2, 3])
def test_a_large_batch_of_tiny_matrices_has_jaxs_signs(n, rng):
    def f(a):
        return la.eigh(a), la.eigh(a, "U"), la.svd(a)

    a = normal(rng, (512, n, n))
    jax.tree.map(partial(assert_close, tolerance=1e-9), jax.jit(jax.vmap(with_rules(f)))(a), f(a))


CUTS = {
    "pinv": lambda a, t: la.pinv(a, rtol=0.3),
    "traced rtol": lambda a, t: la.pinv(a, rtol=t),
    "NumPy rtol": lambda a, t: la.pinv(a[None], rtol=np.array([0.3]))[0],
    "hermitian": lambda a, t: la.pinv(a @ a.T, rtol=0.09, hermitian=True),
    "vmap": lambda a, t: jax.vmap(partial(la.pinv, rtol=0.3))(a[None])[0],
    "in jit": lambda a, t: jax.jit(la.pinv)(a, t),
    "lstsq": lambda a, t: la.lstsq(a, jnp.eye(len(a)), t)[0],
}


@pytest.mark.parametrize(
    ("name", "n"),
    [("pinv", 4), *(pytest.param(*x, marks=slow) for x in [("pinv", 32), *((k, 3) for k in CUTS)])],
)
def test_singular_values_on_both_sides_of_a_cut(name, n, rng):
    (u, v), (weights, along) = np.linalg.qr(normal(rng, (2, n, n)))[0], normal(rng, (2, n, n))
    a = u @ np.diag(np.linspace(1, 0.1, n)) @ v

    def loss(a, t=0.3):
        return (weights * CUTS[name](a, t)).sum()

    assert_close((gradient(loss, a, 0.3) * along).sum(), differences(loss, a, along), 1e-6)


@slow
def test_the_default_cuts_are_jaxs():
    def f(a):
        return la.pinv(a), la.lstsq(a, jnp.ones(1000))

    a = np.eye(1000, 2) * np.array([[1, 1e-13]])
    jax.tree.map(assert_close, jax.jit(with_rules(f))(a), jax.jit(f)(a))


@slow
def test_lstsq_at_tied_singular_values():
    found = gradient(lambda a: la.lstsq(a, jnp.array([1.0, 2, 3]))[0][0], np.eye(3))
    assert_close(found, -np.outer([1, 0, 0], [1, 2, 3]))


@slow
def test_a_nearly_singular_sylvester_equation():
    a, b, c = np.float32([[[1]], [[-0.999999]], [[1]]])
    assert_close(jax.jit(with_rules(jsl.solve_sylvester))(a, b, c), c / (a + b), 1e-6)


@slow
def test_expm_of_an_imaginary_matrix():
    flip = np.array([[0.0, 1], [1, 0]])
    assert_close(
        jax.jit(with_rules(jsl.expm))(1j * flip), np.cos(1) * np.eye(2) + 1j * np.sin(1) * flip
    )


@slow
def test_expm_keeps_its_digits():
    t = 10.7  # just short of where JAX would square
    found = jax.jit(with_rules(jsl.expm))(np.array([[0, t], [-t, 0]]))
    assert_close(found, [[np.cos(t), np.sin(t)], [-np.sin(t), np.cos(t)]], 1e-13)


@pytest.mark.parametrize("dtype", mostly_slow([float, complex], float))
def test_a_cholesky_factor_of_one_triangle(dtype, rng):
    def loss(a):
        return jsl.cholesky(a, lower=True)[1:].sum().real

    a, along = positive_definite(rng, (3, 3), dtype), normal(rng, (3, 3), dtype)
    assert_close((gradient(loss, a) * along).sum().real, differences(loss, a, along), 1e-7)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("f", [lambda a: a @ a.T, la.inv, la.det, la.cholesky, la.eigh, la.pinv])
def test_weak_types_are_jaxs(f, wrap):
    def g(x):
        return jax.tree.map(lambda y: (y, y * jnp.bfloat16(1)), wrap(f)(jnp.full((128, 128), x)))

    assert jax.make_jaxpr(with_rules(g))(1.0).out_avals == jax.make_jaxpr(g)(1.0).out_avals


@slow
@pytest.mark.parametrize(
    "a",
    [
        np.int32([[2, 1], [1, 3]]),
        np.eye(2, dtype=bool),
        np.float32([[3]]),
        np.complex64([[2, 1 + 1j], [1 - 1j, 2]]),
        np.zeros((2, 2)),
    ],
    ids=["integer", "boolean", "1 x 1", "complex", "zero"],
)
def test_small_input_as_users_pass_it(a):
    def f(a):
        b = jnp.arange(len(a))
        spectral = la.eigh(a), la.svd(a), la.norm(a, 2), la.matrix_rank(a), la.svd(a[:, :1])
        return spectral, la.det(a), jsl.expm(a), la.pinv(a), la.lstsq(a, b)[::2], la.slogdet(a)

    ours, theirs = jax.jit(lambda a: (with_rules(f)(a), f(a)))(a)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6, equal_nan=False)
    jax.tree.map(close, ours, theirs)


@slow
@pytest.mark.parametrize(
    "f", [jsl.sqrtm, jsl.polar, la.pinv, la.eigh, lambda a: jsl.solve_sylvester(a, a, a)]
)
def test_an_eager_call_compiles_once(f, caplog):
    counts = []
    for _ in range(2):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            with_rules(f)(np.diag([1.0, 2, 3, 4, 5, 6, 7]))
        counts.append(caplog.text.count("Compiling"))
    assert counts[0] and not counts[1]


def test_what_has_no_replacement_or_cannot_be_seen_is_listed():
    own = jax.custom_jvp(lambda a: lax.linalg.hessenberg(a)[0])
    own.defjvps(lambda da, q, a: da)

    def f(a):
        hidden = jax.pure_callback(np.sin, jax.typeof(a), a)
        return la.eigvals(a), own(a), hidden, jax.nn.relu(a), jnp.sort(a)

    done, left = decisions(with_rules(f), np.eye(4))
    assert not done and set(left) == {"hessenberg", "eig", "pure_callback"}
    assert "no replacement" in left["eig"] and "does not look inside" in left["pure_callback"]


def test_a_replacement_that_is_not_differentiated_is_not_called_absent():
    f = with_rules(lambda a: (a * la.cholesky(lax.stop_gradient(a))).sum())
    text = str(thunks.explain(f, np.eye(32)))
    assert "give values here" in text and "No thunks rule" not in text
