"""Hermitian matrix functions against mpmath and closed forms."""

import functools
import os
import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, normal, with_spectrum
from tests.linalg.curves import assert_derivatives
from thunks import linalg

slow = pytest.mark.slow

FUNCTIONS = {
    "exp": (linalg.expmh, mpmath.exp, 4),
    "log": (linalg.logmh, mpmath.log, 4),
    "log near 1": (linalg.logmh, mpmath.log, 1),
    "sqrt": (linalg.sqrtmh, mpmath.sqrt, 4),
    "invsqrt": (linalg.invsqrtmh, lambda x: x**-0.5, 0.1),
    "pow": (lambda a: linalg.powmh(a, 2.5), lambda x: x**2.5, 4),
    "steep": (
        lambda a: linalg.funmh(lambda w: jnp.tanh(50 * w), a),
        lambda x: mpmath.tanh(50 * x),
        0.01,
    ),
    "cancelling": (
        lambda a: linalg.funmh(lambda w: jnp.exp(w) - 1, a),
        lambda x: mpmath.exp(x) - 1,
        0,
    ),
}


def inverse_by_power(a):
    return linalg.powmh(a, -1)


def exact_derivatives(f, a, e):
    """The first two along `e`, by differences in 80 digits."""

    def at(t):
        w, v = mpmath.eigsy(mpmath.matrix(a.tolist()) + t * mpmath.matrix(e.tolist()))
        return v * mpmath.diag([f(x) for x in w]) * v.T

    with mpmath.workdps(80):
        h = mpmath.mpf(10) ** -25
        up, here, down = at(h), at(0), at(-h)
        return [
            np.array(x.tolist(), float)
            for x in ((up - down) / (2 * h), (up - 2 * here + down) / h**2)
        ]


@functools.partial(jax.jit, static_argnums=0)
def derivatives(f, a, e):
    """The first two along `e`, by reverse mode, since both are self-adjoint."""
    first, pullback = jax.vjp(lambda a: jax.vjp(f, a)[1](e)[0], a)
    return first, pullback(e)[0]


@slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_at_every_gap(name, rng):
    ours, exact, x = FUNCTIONS[name]
    e = normal(rng, (4, 4))
    e += e.T
    for gap in [0, *np.logspace(-16, 0, 33)]:
        a = with_spectrum(rng, [x, x + gap, x + 2.5 * gap, x + 1.5])
        a = (a + a.T) / 2
        for got, expected, tolerance in zip(
            derivatives(ours, a, e), exact_derivatives(exact, a, e), [1e-11, 1e-8]
        ):
            assert_close(got, expected, tolerance)


def test_closed_forms_at_ties():
    corner = jax.jit(jax.grad(lambda a: linalg.sqrtmh(a)[0, 1]))
    c, s = np.cos(0.3), np.sin(0.3)
    rotation = np.array([[c, -s], [s, c]])
    for a in 4 * np.eye(2), rotation @ np.diag([4, 4 + 4e-15]) @ rotation.T:
        assert_close(corner(a), [[0, 0.125], [0.125, 0]], 1e-14)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (jax.jacfwd, jax.jacrev),
        *(pytest.param(m, jax.jacfwd, marks=slow) for m in (jax.jacfwd, jax.jacrev)),
    ],
)
def test_a_second_derivative_at_a_tie(outer, inner):
    f = outer(inner(lambda t: linalg.logmh(4 * np.eye(2) + t * np.eye(2)[::-1]).trace()))
    assert_close(jax.jit(f)(0.0), -0.125)


@slow
def test_a_large_second_derivative_with_ties_and_clusters(rng):
    """That of the inverse is 2 A⁻¹ E A⁻¹ E A⁻¹. The spectrum has gaps of every size."""
    w = np.concatenate([np.ones(6), 2 + np.logspace(-15, 0, 30), np.linspace(3, 9, 24)])
    a, e = with_spectrum(rng, w), normal(rng, (60, 60))
    e, inverse = e + e.T, np.linalg.inv(a)
    _, second = derivatives(functools.partial(linalg.funmh, jnp.reciprocal), a, e)
    assert_close(second, 2 * inverse @ e @ inverse @ e @ inverse, 1e-11)


@slow
def test_a_hessian_product_needs_quadratic_memory():
    def product(a, e):
        return jax.jvp(jax.grad(lambda a: (linalg.expmh(a) ** 2).sum()), (a,), (e,))[1]

    a = jax.ShapeDtypeStruct((1000, 1000), float)
    assert jax.jit(product).lower(a, a).compile().memory_analysis().temp_size_in_bytes < 0.5e9


@slow
def test_a_complex_function_with_a_closure_at_ties(rng):
    def evolve(x):
        return [
            f(lambda w: jnp.exp(-1j * x[1] * w), x[0]) for f in (linalg.funmh, linalg.trace_funmh)
        ]

    def reference(x):
        u = sl.expm(-1j * x[1] * (x[0] + x[0].T) / 2)
        return u, u.trace()

    assert_derivatives(evolve, reference, (np.diag([1.0, 1, 2]), 0.7), rng, modes="rr")


@slow
def test_kinks_and_periods():
    def corner(f, w):
        return jax.jit(jax.grad(lambda a: linalg.funmh(f, a)[0, 1]))(np.diag(w))[0, 1] * 2

    assert_close(corner(jax.nn.relu, [-1e-9, 3e-9]), 0.75)
    assert_close(corner(jnp.sign, [-1e-3, 1e-3]), 1000)
    assert abs(corner(jnp.sin, [0, 2 * np.pi])) < 1e-15


def softplus(x):
    return mpmath.log1p(mpmath.exp(x))


# Each looks smooth at every eigenvalue, and bends or steps between two of them.
BENDS = {
    "hinge": (lambda w: jax.nn.softplus(50 * w), lambda x: softplus(50 * x), [-1, 2, 3]),
    "ridge and hinge": (
        lambda w: w**2 + jax.nn.softplus(30 * w),
        lambda x: x**2 + softplus(30 * x),
        [-1, 1, 1.1],
    ),
    "shrinkage": (
        lambda w: jax.nn.softplus(20 * (w - 1)) - jax.nn.softplus(-20 * (w + 1)),
        lambda x: softplus(20 * (x - 1)) - softplus(-20 * (x + 1)),
        [-2, 2, 2.1],
    ),
    "jump": (lambda w: jnp.exp(w) + (w > 0), lambda x: mpmath.exp(x) + (x > 0), [-1e-6, 1e-6, 1]),
}


@slow
@pytest.mark.parametrize("name", BENDS)
def test_a_bend_between_eigenvalues(name, rng):
    ours, exact, w = BENDS[name]
    a, e = np.diag(np.array(w, float)), normal(rng, (3, 3))
    e += e.T
    both = derivatives(functools.partial(linalg.funmh, ours), a, e)
    for got, expected in zip(both, exact_derivatives(exact, a, e)):
        assert_close(got, expected, 1e-9)


def test_a_power_near_one_at_a_singular_matrix():
    gradient = jax.jit(jax.grad(lambda a: linalg.powmh(a, 1 + 1e-6)[0, 1]))(np.diag([0.0, 1]))
    assert_close(gradient, [[0, 0.5], [0.5, 0]])


@slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_mixed_derivatives_at_whole_powers(outer):
    """There wᵖ is a polynomial, and its derivative in p is not."""

    def corner(x):
        return linalg.powmh(jnp.array([[0.1, x[0]], [x[0], 1]]), x[1])[0, 1]

    hessian = jax.jit(outer(jax.grad(corner)))
    for p in 0.0, 1.0, 2.0, 1 + 1e-9:
        mixed = 0.1**p * np.log(0.1) / (0.1 - 1)
        assert_close(hessian(np.array([0, p])), [[0, mixed], [mixed, 0]])


@slow
def test_third_derivative_on_a_symmetric_spectrum():
    """On a symmetric spectrum, the series of an even or odd function is right only by chance."""
    a, e = np.diag([-1.0, 0, 1]), np.array([[1.0, 2, 3], [2, -1, 1], [3, 1, 2]])

    def exact(f, t):
        w, v = mpmath.eigsy(mpmath.matrix(a.tolist()) + t * mpmath.matrix(e.tolist()))
        return (v * mpmath.diag([f(x) for x in w]) * v.T)[0, 2]

    def corner(t, a, i):
        def f(w):
            return jnp.where(i == 0, jnp.exp(w), jnp.where(i == 1, jnp.cos(w), jnp.tanh(w)))

        return linalg.funmh(f, a + t * e)[0, 2]

    third = jax.jit(jax.grad(jax.grad(jax.grad(corner))))
    for i, f in enumerate([mpmath.exp, mpmath.cos, mpmath.tanh]):
        assert_close(third(0.0, a, i), float(mpmath.diff(functools.partial(exact, f), 0, 3)), 1e-9)


@slow
@pytest.mark.parametrize("name", ["log", "steep"])
def test_third_derivative_at_every_gap(name, rng):
    ours, f, x = FUNCTIONS[name]
    e, weights = normal(rng, (2, 4, 4))
    e += e.T

    def exact(a, t):
        w, v = mpmath.eigsy(mpmath.matrix(a.tolist()) + t * mpmath.matrix(e.tolist()))
        y = v * mpmath.diag([f(x) for x in w]) * v.T
        return sum(y[i, j] * weights[i, j] for i in range(4) for j in range(4))

    third = jax.jit(jax.grad(jax.grad(jax.grad(lambda t, a: (ours(a + t * e) * weights).sum()))))
    for gap in [0, *np.logspace(-16, 0, 33)]:
        a = with_spectrum(rng, [x, x + gap, x + 2.5 * gap, x + 1.5])
        a = (a + a.T) / 2
        assert_close(third(0.0, a), float(mpmath.diff(functools.partial(exact, a), 0, 3)), 1e-7)


@slow
def test_higher_derivatives_at_a_tie():
    """The eigenvalues of [[4, t], [t, 4]] are 4 ± t."""

    def trace(t, p, op):
        return op(lambda w: w**p, 4 * np.eye(2) + t * np.eye(2)[::-1]).sum()

    def mixed(f):
        return jax.jit(jax.jacfwd(jax.grad(jax.jacfwd(f), 1)))(0.0, 2.5)

    assert_close(
        mixed(lambda t, p: trace(t, p, linalg.funmh)), mixed(lambda t, p: 2 * (4 + t) ** p)
    )
    expected = mixed(lambda t, p: (4 + t) ** p + (4 - t) ** p)
    assert_close(mixed(lambda t, p: trace(t, p, linalg.trace_funmh)), expected)


@slow
@pytest.mark.parametrize(
    ("f", "p"), [(linalg.invsqrtmh, -0.5), (lambda a: linalg.powmh(a, 0.3, rtol=1e-10), 0.3)]
)
def test_singular_input_at_fixed_rank(f, p, rng):
    def reference(x):
        u, s, _ = sl.svd(x, full_matrices=False)
        return u * s ** (2 * p) @ u.T

    assert_derivatives(lambda x: f(x @ x.T), reference, normal(rng, (4, 2)), rng, modes="rr")


@slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_a_power_that_has_no_derivative_spoils_no_other(outer):
    """With a negative eigenvalue there is none for p."""
    f = jax.grad(lambda t: linalg.powmh(jnp.array([[1, t], [t, -1]]), 2).trace())
    assert_close(jax.jit(outer(f))(0.5), 4)


def test_rtol():
    a = np.diag([1, 1e-6, -1e-6])
    assert_close(linalg.sqrtmh(a, rtol=1e-5), np.diag([1, 0, 0]))
    assert np.isnan(linalg.sqrtmh(a)).any()
    assert not jax.jit(jax.grad(lambda a: linalg.sqrtmh(a).sum()))(np.zeros((2, 2))).any()


@pytest.mark.parametrize(
    ("n", "dtype", "count"),
    [
        (2, complex, 255),
        *(pytest.param(*case, marks=slow) for case in [(3, np.complex64, 5000), (5, float, 5000)]),
    ],
)
def test_the_default_rtol_covers_rounding(n, dtype, count, rng):
    x = normal(rng, (count, n, 1), dtype)
    if n == 2:
        x[0, :, 0] = 0.6 + 0.9j, 0.7 + 1j
    a, norm = x @ adjoint(x), np.linalg.norm(x, axis=1, keepdims=True)
    assert_close(linalg.sqrtmh(a), a / norm, 30 * np.finfo(dtype).eps)


def test_clear_cache():
    a = np.eye(2)
    for f in linalg.funmh, linalg.trace_funmh:
        before = f(jnp.negative, a)
        f.clear_cache()
        assert_close(f(jnp.negative, a), before)


@slow
def test_digits_covariances():
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    roots = linalg.sqrtmh(np.stack([np.cov(images[labels == d].T) for d in range(10)]))
    gradient = jax.vmap(jax.grad(lambda x, r: linalg.sqrtmh(r @ x @ r).trace()), (None, 0))
    assert_close(jax.jit(gradient)(np.eye(64), roots), roots / 2, 1e-8)


def test_lower_and_its_kin():
    a = np.diag([1.0, 2])
    assert_close(linalg.funmh.lower(jnp.power, a, 2.0).compile()(a, 3.0), a**3)
    assert linalg.trace_funmh.eval_shape(jnp.exp, a, rtol=0.1).shape == ()
    assert linalg.trace_funmh.trace(f=jnp.exp, a=a).jaxpr.in_avals[0].shape == (2, 2)
    assert pickle.loads(pickle.dumps(linalg.funmh)) is linalg.funmh


@pytest.mark.parametrize(
    ("f", "p"),
    [(linalg.invsqrtmh, -0.5), (linalg.sqrtmh, 0.5), (lambda a: linalg.powmh(a, -1), -1)],
)
def test_a_small_eigenvalue_that_is_no_noise_is_kept(f, p):
    for small in 1e-7, 1e-20:
        w = np.float32([1, small])
        np.testing.assert_allclose(f(np.diag(w)), np.diag(w**p), 1e-6)
    # A negative one is noise, unless the power is whole.
    assert_close(f(np.diag(np.float32([1, -1e-7]))), np.diag([1, -1e7 * (p == -1)]), 1e-6)


@pytest.mark.parametrize(
    ("n", "rank"), [(3, 1), *(pytest.param(*case, marks=slow) for case in [(4, 1), (8, 1), (6, 2)])]
)
def test_a_matrix_made_singular_by_cancellation(n, rank, rng):
    q = np.float32(np.linalg.qr(normal(rng, (250, n, n - rank)))[0])
    a = np.eye(n, dtype=np.float32) - q @ adjoint(q)
    assert_close(linalg.invsqrtmh(a), a, 1e-5)


@pytest.mark.parametrize(
    "f",
    [linalg.invsqrtmh, *(pytest.param(f, marks=slow) for f in (linalg.pinv, inverse_by_power))],
)
def test_a_projector_whose_null_vector_is_nearly_an_axis(f, rng):
    x = np.float32(normal(rng, (2000, 2, 1)))
    x[:, 1, 0] *= np.geomspace(1e-5, 1, 2000)
    q = x / np.linalg.norm(x, axis=1, keepdims=True)
    a = np.eye(2, dtype=np.float32) - q @ q.mT
    assert_close(f(a), a, 1e-5)


@slow
def test_pinv_of_a_markov_chain_with_a_sticky_state(rng):
    p = np.float32(rng.uniform(0.5, 1, (500, 3, 3)))
    p[:, 0, 0] *= np.geomspace(10, 1000, 500)
    a = np.eye(3, dtype=np.float32) - p / p.sum(-1, keepdims=True)
    assert_close(linalg.pinv(a), np.linalg.pinv(a.astype(float), 1e-5), 1e-3)


@slow
@pytest.mark.parametrize("f", [linalg.pinv, inverse_by_power])
def test_graded_correlations_are_no_remainder(f):
    d = np.array([[1, x] for x in (*2.0 ** np.arange(-16, 17), *np.geomspace(1e-6, 1e6, 25))])
    scales = d[:, :, None] * d[:, None]
    for rho in 0.1, 0.5, 0.9:
        c = np.array([[1, rho], [rho, 1]])
        for got, expected in zip(f(np.float32(scales * c)), np.linalg.inv(c) / scales):
            assert_close(got, expected, 1e-4)


def test_correlated_small_variances_are_kept():
    block = np.array([[1, 0.999], [0.999, 1]])
    a = np.float32(sl.block_diag(1e-8 * block, 1))
    expected = sl.block_diag(1e4 * sl.inv(sl.sqrtm(block)), 1)
    assert_close(linalg.invsqrtmh(np.stack([a] * 250))[0], expected, 1e-3)


@slow
@pytest.mark.parametrize(("f", "p"), [(linalg.sqrtmh, 0.5), (linalg.invsqrtmh, -0.5)])
def test_higher_derivatives_of_a_root_at_ties_and_zeros(f, p, rng):
    """Along any direction, the zeros are left out however they move."""
    a, e = np.diag([0.0, 0, 2, 2]), normal(rng, (4, 4))
    e += e.T

    def exact(t):
        w, v = mpmath.eigsy(mpmath.matrix(a.tolist()) + t * mpmath.matrix(e.tolist()))
        y = v * mpmath.diag([x**p if x > 1 else 0 for x in w]) * v.T
        return sum(y[i, j] * e[i, j] for i in range(4) for j in range(4))

    order = 3 if int(os.environ.get("THUNKS_SWEEP", "1")) > 1 else 2  # the third takes a minute
    derivative = jax.grad(jax.grad(lambda t: (f(a + t * e) * e).sum()))
    derivative = jax.grad(derivative) if order == 3 else derivative
    assert_close(jax.jit(derivative)(0.0), float(mpmath.diff(exact, 0, order)), 1e-12)


@slow
def test_the_cut_off_does_not_grow_with_the_size(rng):
    n = 512
    q = np.linalg.qr(normal(rng, (n, n)))[0]
    for w in np.geomspace(1, 1e-5, n), np.linspace(1, 1e-5, n):
        got = linalg.invsqrtmh(np.float32((q * w) @ q.T))
        assert_close(got, (q * w**-0.5) @ q.T, 0.02)
    for rank in 1, n // 2, n - 1:
        x = np.float32(q[:, :rank])
        assert_close(linalg.invsqrtmh(x @ x.T), x @ x.T, 1e-4)
    assert_close(linalg.invsqrtmh(np.ones((n, n), np.float32)), np.full((n, n), n**-1.5), 1e-4)


@slow
def test_a_whole_power_has_its_derivatives_at_a_singular_matrix(rng):
    e = normal(rng, (3, 3))
    e += e.T
    both = jax.jit(lambda a, p: derivatives(lambda a: linalg.powmh(a, p), a, e))
    for a in np.zeros((3, 3)), with_spectrum(rng, [0, 0, 1]):
        assert_close(both(a, 1.0), [e, 0 * e])
        assert_close(both(a, 2.0), [a @ e + e @ a, 2 * e @ e])
