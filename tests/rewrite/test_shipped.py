"""Each shipped replacement keeps the conventions of what it replaces."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax
from jax.scipy.stats import multivariate_normal

import thunks
from tests.helpers import adjoint, assert_close, mostly_slow, normal, positive_definite
from tests.kernels.backends import needs_native
from tests.rewrite.helpers import decisions, scalar
from thunks import with_rules
from thunks._rewrite import _shipped

pytestmark = pytest.mark.usefixtures("at_any_size")
la = jnp.linalg
right_solve = partial(lax.linalg.triangular_solve, conjugate_a=True, unit_diagonal=True)


def without_phases(u, s, vh):
    """The phases of complex singular vectors have no derivative that two rules must share."""
    return u * vh[None, :, 0], s


# Functions of a nearly Hermitian matrix and a tall one, and what is replaced in each.
CALLS = {
    "cholesky": (lambda a, b: la.cholesky(a, upper=True), "cholesky"),
    "one triangle": (lambda a, b: jsl.cholesky(a + adjoint(a) + np.tri(6, k=-1)), "cholesky"),
    "solve_triangular": (lambda a, b: jsl.solve_triangular(a, b, "C"), "triangular_solve"),
    "from the right": (lambda a, b: right_solve(a, b.T), "triangular_solve"),
    "solve": (lambda a, b: (la.solve(a, b), jsl.solve(a, b[:, 0])), "solve"),
    "positive": (lambda a, b: jsl.solve(a, b, assume_a="pos"), "cholesky triangular_solve"),
    "lu_solve": (lambda a, b: jsl.lu_solve(jsl.lu_factor(a[::-1]), b), "lu triangular_solve"),
    "inv": (lambda a, b: jsl.inv(a), "inv"),
    "det": (lambda a, b: la.det(a), "det"),
    "slogdet": (lambda a, b: la.slogdet(a[::-1]), "slogdet"),
    "eigh": (lambda a, b: la.eigh(a), "eigh"),
    "eigvalsh": (lambda a, b: la.eigvalsh(a), "eigvalsh"),
    "svd": (lambda a, b: (la.svd(b.real, full_matrices=False), without_phases(*la.svd(a))), "svd"),
    "svdvals": (lambda a, b: la.svdvals(b.T), "svd"),
    "lstsq": (lambda a, b: (la.lstsq(b, a), la.lstsq(b, a[0], 1e-9)), "lstsq"),
    "pinv": (lambda a, b: la.pinv(b), "pinv"),
    "polar": (
        lambda a, b: (jsl.polar(b, method="svd"), jsl.polar(a, "left", method="svd")),
        "polar",
    ),
    "expm": (lambda a, b: jsl.expm(a / 4), "expm"),
    "gram": (lambda a, b: (b @ b.T, adjoint(b) @ b, jnp.einsum("ij,kj->ik", b, b.conj())), "a@a.T"),
    "logpdf": (
        lambda a, b: multivariate_normal.logpdf(b[:, 0].real, b[:, 0].imag, a.real),
        "normaldensity",
    ),
    "a batch of densities": (
        lambda a, b: jax.vmap(multivariate_normal.logpdf, (0, None, 0))(
            b.T[:2].real, b[:, 0].imag, jnp.stack([a, 2 * a]).real
        ),
        "normaldensity",
    ),
    "many points": (
        lambda a, b: jax.vmap(multivariate_normal.logpdf, (1, None, None))(
            b.real, b[:, 0].imag, a.real
        ),
        "cholesky triangular_solve",
    ),
    "square pinv": (lambda a, b: (la.pinv(a.real), la.pinv(b.real @ b.imag.T)), "pinv"),
    "vmap": (lambda a, b: jax.vmap(la.solve, (None, 0))(a, b.T), "solve"),
    "nested vmap": (lambda a, b: jax.vmap(jax.vmap(la.det))(jnp.stack([a, 2 * a])[None]), "det"),
}


def matrices(rng, dtype):
    a = positive_definite(rng, (6, 6), dtype) + normal(rng, (6, 6), dtype) / 20
    return a, normal(rng, (6, 5), dtype)


def replaced(f, *args):
    return " ".join(sorted({name.replace(" ", "") for name in decisions(with_rules(f), *args)[0]}))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", mostly_slow([np.complex128, np.float32], np.complex128))
@pytest.mark.parametrize("name", mostly_slow(CALLS, "one triangle", "solve", "eigh", "gram"))
def test_value_and_gradient(name, dtype, rng):
    (f, expected), args = CALLS[name], matrices(rng, dtype)
    assert replaced(f, *args) == expected

    def run(f, *args):
        return jax.grad(lambda *xs: (scalar(y := f(*xs)), y), (0, 1), has_aux=True)(*args)

    ours, theirs = jax.jit(lambda *xs: [run(g, *xs) for g in (with_rules(f), f)])(*args)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    jax.tree.map(partial(assert_close, tolerance=2000 * np.finfo(dtype).eps), ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "name"),
    [
        (jsl.sqrtm, "sqrtm"),
        (jsl.polar, "polar"),
        # JAX 0.10 differentiates these as if they read both triangles.
        (lambda a: jsl.cholesky(a + 0.1j * a.T), "cholesky"),
        (partial(jsl.cholesky, lower=True), "cholesky"),
        (lambda a: jsl.solve_sylvester(a, a.T, a * a), "solve_sylvester"),
        (lambda a: jsl.solve_sylvester(a, a.T, a * a, tol=1e-3, method="schur"), "solve_sylvester"),
    ],
)
def test_derivatives_that_jax_lacks(f, name, rng):
    a, v = matrices(rng, float)[0], normal(rng, (6, 6))
    assert replaced(f, a) == name
    plain = jax.jit(lambda a: scalar(f(a)))
    value, gradient = jax.jit(jax.value_and_grad(with_rules(plain)))(a)
    assert_close(value, plain(a))
    assert_close((gradient * v).sum(), (plain(a + 1e-5 * v) - plain(a - 1e-5 * v)) / 2e-5, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda a: la.cholesky(-a),
        lambda a: jsl.expm(-1e7 * a),
        lambda a: jsl.solve_sylvester(a, 1e-10 * jnp.eye(6) - a, a),
        lambda a: la.slogdet(0 * a),
    ],
)
def test_failures_look_the_same(f, rng):
    a = positive_definite(rng, (6, 6))
    assert replaced(f, a)
    ours, theirs = jax.jit(lambda a: (with_rules(f)(a), f(a)))(a)
    assert not np.isfinite(theirs).all()
    np.testing.assert_allclose(ours, theirs, rtol=0, equal_nan=True)


@pytest.mark.slow
def test_ties_give_the_right_gradient_or_nan():
    def gradient(f):
        return jax.jit(jax.grad(with_rules(f)))(np.diag([1.0, 1, 1, 1, 2, 4]))

    def root(a):
        w, v = la.eigh(a)
        return ((v * jnp.sqrt(w[None])) @ v.T)[0, 1]

    assert_close(gradient(root)[0, 1], 0.25)
    assert_close(gradient(lambda a: la.eigh(a)[1][4:, -1].prod())[4, 5], 0.25)
    for values in la.eigvalsh, la.svdvals, lambda a: la.eigh(a)[0]:
        logdet = gradient(lambda a, values=values: jnp.log(values(a)).sum())
        assert_close(logdet, np.diag([1, 1, 1, 1, 0.5, 0.25]))


def test_what_only_looks_like_a_match_stays(rng):
    @jax.jit
    def det(a):
        return a.trace()

    def f(a, b):
        return det(a), a @ a, b @ (2 * b).T, a @ lax.stop_gradient(a).T, jnp.vdot(b, b)

    assert decisions(with_rules(f), *matrices(rng, float)) == ([], {})


def test_reasons(rng, monkeypatch):
    own = thunks.custom_vjp(lambda a: la.eigvalsh(a))
    own.defrule(lambda a: (own(a), lambda dw: (jnp.diag(dw),)))

    def f(a, b):
        return own(a), la.inv(a[:3, :3]), lax.linalg.lu(b)

    monkeypatch.setattr(_shipped, "is_native", lambda: False)
    done, left = decisions(with_rules(f), *matrices(rng, float))
    assert not done and set(left) == {"<lambda>", "inv", "lu"}
    assert "rule of its own" in left["<lambda>"] and "under 32 x 32 without" in left["inv"]


def test_a_differentiated_function_is_not_taken_for_the_function(rng):
    a, f = matrices(rng, float)[0], jax.value_and_grad(lambda a: la.inv(a)[0, 1])
    done, left = decisions(with_rules(f), a)
    assert "inv" not in done and "transformed" in left["inv"]
    jax.tree.map(assert_close, *jax.jit(lambda a: (with_rules(f)(a), f(a)))(a))


def density(a, r, *, half=-0.5, lower=True, offset=0, other=1):
    l = lax.linalg.cholesky(a)
    y = lax.linalg.triangular_solve(l, r, lower=lower, transpose_a=True)
    diagonal = (l if other == 1 else other * l).diagonal(offset, -1, -2)
    return half * jnp.einsum("i,i", y, y) - 3.0 - jnp.log(diagonal).sum(-1)


@pytest.mark.parametrize(
    "change", [{}, {"half": -0.25}, {"lower": False}, {"offset": 1}, {"other": 2}]
)
def test_only_the_density_itself_is_taken_for_it(change):
    f, args = partial(density, **change), (np.eye(3) + 1, np.arange(3.0))
    assert (replaced(f, *args) == "normaldensity") == (not change)
    if not change:
        assert_close(jax.jit(with_rules(f))(*args), -2.75 / 2 - 3 - np.log(4) / 2)


SAME_MATRIX = {
    "potrf": lambda s, b: (
        jsl.cho_solve((la.cholesky(s), True), b),
        jsl.solve_triangular(lax.linalg.cholesky(s), b, lower=True),
    ),
    "getrf": lambda s, b: (la.solve(s, b), la.slogdet(s)[1], la.inv(s)),
}


@needs_native
@pytest.mark.slow
@pytest.mark.parametrize("name", SAME_MATRIX)
def test_a_matrix_is_factorized_once(name):
    loss = with_rules(lambda s, b: scalar(SAME_MATRIX[name](s, b)))
    compiled = jax.jit(jax.value_and_grad(loss)).lower(np.eye(9), np.ones((9, 2))).compile()
    assert compiled.as_text().count(f'custom_call_target="thunks_{name}"') == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [1, 6, 40])
def test_a_square_pseudo_inverse_drops_just_what_is_under_the_cut_off(n, dtype, rng):
    eps, (u, v) = np.finfo(dtype).eps, np.linalg.qr(normal(rng, (2, n, n)))[0]
    f = jax.jit(with_rules(lambda a, rtol: la.pinv(a, rtol=rtol)))
    far = float(np.finfo(dtype).max) ** 0.8
    for last, rtol, scale in [
        (0.5, 100 * n * eps, 1),
        (0, 100 * n * eps, far),
        (0, 100 * n * eps, 1 / far),
        (0.0099, 0.01, 1),
        (0.0101, 0.01, 1),
        (0.0001, 0.01, 1),
    ]:
        s = np.where(np.arange(n) > n // 2, last, 1)
        exact = v @ np.diag(np.divide(1, s, np.zeros(n), where=s > rtol)) @ u.T
        x = f((scale * u * s @ v.T).astype(dtype), dtype(rtol))
        assert_close(x * dtype(scale), exact, 20 * n * eps * np.linalg.norm(exact, 2))
    zero = np.zeros((n, n), dtype)
    assert not f(zero, eps).any() and np.isnan(f(zero + np.inf, eps)).all()
