"""Hermitian matrix functions against mpmath and closed forms."""

import functools
import pickle

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import assert_close, normal, with_spectrum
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
    [(jax.jacfwd, jax.jacrev), (jax.jacfwd, jax.jacfwd), (jax.jacrev, jax.jacfwd)],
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
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_a_power_that_has_no_derivative_spoils_no_other(outer):
    """With a negative eigenvalue there is none for p."""
    f = jax.grad(lambda t: linalg.powmh(jnp.array([[1, t], [t, -1]]), 2).trace())
    assert_close(jax.jit(outer(f))(0.5), 4)


def test_lower_and_its_kin():
    a = np.diag([1.0, 2])
    assert_close(linalg.funmh.lower(jnp.power, a, 2.0).compile()(a, 3.0), a**3)
    assert linalg.trace_funmh.eval_shape(jnp.exp, a, rtol=0.1).shape == ()
    assert linalg.trace_funmh.trace(f=jnp.exp, a=a).jaxpr.in_avals[0].shape == (2, 2)
    assert pickle.loads(pickle.dumps(linalg.funmh)) is linalg.funmh


@slow
def test_a_whole_power_has_its_derivatives_at_a_singular_matrix(rng):
    e = normal(rng, (3, 3))
    e += e.T
    both = jax.jit(lambda a, p: derivatives(lambda a: linalg.powmh(a, p), a, e))
    for a in np.zeros((3, 3)), with_spectrum(rng, [0, 0, 1]):
        assert_close(both(a, 1.0), [e, 0 * e])
        assert_close(both(a, 2.0), [a @ e + e @ a, 2 * e @ e])
