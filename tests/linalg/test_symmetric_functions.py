"""`funmh` with an `f` that is not elementwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from jax import lax

import thunks
from tests.helpers import adjoint, assert_close, mostly_slow, normal, with_spectrum
from tests.linalg.curves import assert_derivatives
from thunks import linalg
from thunks.linalg._elementwise import reductions
from thunks.linalg._symmetric import _program

slow = pytest.mark.slow


def shifted_softmax(w):
    e = jnp.exp(w - w.max())
    return e / e.sum()


def normalized(x):
    return x / x.trace()


# Each beside the same function of the matrix.
SYMMETRIC = {
    "share": (lambda w: w / w.sum(), normalized),
    "softmax": (jax.nn.softmax, lambda a: normalized(sl.expm(a))),
    "softmax by hand": (shifted_softmax, lambda a: normalized(sl.expm(a))),
    "logsumexp": (
        lambda w: w - jax.nn.logsumexp(w),
        lambda a: a - np.log(sl.expm(a).trace()) * np.eye(4),
    ),
    "nested": (
        lambda w: (w - w.mean()) / jnp.sqrt(1 + w.var()),
        lambda a: (b := a - a.trace() / 4 * np.eye(4)) / np.sqrt(1 + (b @ b).trace() / 4),
    ),
    "dot": (lambda w: w / (1 + w @ w), lambda a: a / (1 + (a @ a).trace())),
    "product": (lambda w: w * w.prod(), lambda a: a * sl.det(a)),
}


def exact_line(f, a, e):
    """Two derivatives along `e`, by a polynomial through nine points."""
    points, step = np.arange(-4, 5), 3e-3
    series = np.polynomial.polynomial.polyfit(points, [f(a + step * k * e) for k in points], 8)
    return series[0].real, series[1].real / step, 2 * series[2].real / step**2


def line(f, outer=jax.jacfwd):
    def derivatives(a, e):
        def along(t):
            return f(a + t.astype(a.dtype) * e).real

        return along(jnp.zeros(())), jax.grad(along)(0.0), outer(jax.grad(along))(0.0)

    return jax.jit(derivatives)


@pytest.mark.internals
@pytest.mark.parametrize("name", SYMMETRIC)
def test_the_sums_are_found_however_jax_spells_the_function(name):
    assert reductions(_program("funmh", SYMMETRIC[name][0], jnp.ones(4))[0])


def test_the_gradient_of_a_share():
    a = np.diag([1.0, 3])
    corner = jax.jit(jax.grad(lambda a: linalg.funmh(lambda w: w / w.sum(), a)[0, 0]))
    assert_close(corner(a), np.diag([0.1875, -0.0625]))
    purity = jax.jit(jax.grad(lambda a: linalg.Spectral(a).trace(lambda w: (w / w.sum()) ** 2)))
    assert_close(purity(a), np.diag([-0.1875, 0.0625]))


@slow
@pytest.mark.parametrize(("k", "name"), list(enumerate(SYMMETRIC)))
def test_two_derivatives_at_and_near_ties(k, name, rng):
    (f, reference), dtype = SYMMETRIC[name], complex if k % 3 == 1 else float
    weights, e = normal(rng, (2, 4, 4), dtype)
    e = (e + adjoint(e)) / 2

    def ours(a):
        return (linalg.funmh(f, a) * weights).sum() + linalg.trace_funmh(lambda w: f(w) ** 2, a)

    def theirs(a):
        y = reference(a)
        return (y * weights).sum() + (y @ y).trace()

    derivatives = line(ours, jax.jacrev if k % 2 else jax.jacfwd)
    spectra = [1, 2, 3, 4], [1, 1, 2, 2], [0, 1, 1, 1], [-1, 1, 1 + 1e-9, 1 + 1e-5], [2] * 4
    for a in np.eye(4, dtype=dtype), *(with_spectrum(rng, w, dtype) for w in spectra):
        assert_close(derivatives(a, e), exact_line(theirs, a, e), 1e-7)


OTHERS = {
    "cumulative": lambda w: w.cumsum(),
    "reversed": lambda w: w[::-1] ** 2,
    "weighted": lambda w: w * np.array([1.0, 2, 3]),
    "pairwise": lambda w: ((w[:, None] - w[None]) ** 2).sum(1) + w,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", mostly_slow(OTHERS, "cumulative"))
def test_any_other_function_is_right_away_from_ties_and_nan_at_them(name, rng):
    def reference(a):
        w, v = sl.eigh((a + a.T) / 2)
        return (v * OTHERS[name](w)) @ v.T

    def ours(a):
        return linalg.funmh(OTHERS[name], a)

    assert_derivatives(ours, reference, with_spectrum(rng, [1, 2, 4]), rng, 1)
    assert np.isnan(jax.jit(jax.grad(lambda a: ours(a)[0, 1]))(np.diag([1.0, 1, 2]))).any()


@slow
@pytest.mark.parametrize("axis", [-1, None, 0])
def test_sums_over_a_batch(axis, rng):
    def f(w):
        return w / w.sum(axis, keepdims=True)

    def reference(a):
        w, v = np.linalg.eigh((a + a.mT) / 2)
        return (v * f(w)[:, None]) @ v.mT

    a = np.stack([with_spectrum(rng, w) for w in ([1, 2 if axis == 0 else 1], [2, 5])])
    assert_derivatives(lambda a: linalg.funmh(f, a), reference, a, rng, 1)


@slow
def test_zeros_count_as_zeros_in_the_sums(rng):
    def ours(x):
        return linalg.trace_funmh(lambda w: -jnp.log(jax.nn.softmax(w) * w), x @ x.T, rtol=1e-9)

    def reference(x):
        w = sl.svdvals(x) ** 2
        return -np.log(w * np.exp(w) / (np.exp(w).sum() + 2)).sum()

    assert_derivatives(ours, reference, normal(rng, (4, 2)), rng, modes="rr")


def newton(w):
    return lax.while_loop(lambda x: (abs(x * x - w) > 1e-9).any(), lambda x: (x + w / x) / 2, w)


def swapping_loop(w):
    return lax.fori_loop(0, 3, lambda _, c: (c[1], c[2], c[2] + jnp.arange(3.0)[None]), (w,) * 3)[0]


def test_what_is_taken_for_elementwise():
    """A miss among the first would cost them their derivatives at ties."""
    special, table = jax.scipy.special, jnp.arange(3.0)
    elementwise = [
        *(getattr(jax.nn, f) for f in ["relu", "softplus", "gelu", "elu", "silu", "hard_tanh"]),
        *(getattr(special, f) for f in ["entr", "gamma", "ndtri", "log_ndtr", "i0", "spence"]),
        *(getattr(jnp, f) for f in ["sinc", "log2", "exp2", "log10", "nan_to_num", "ones_like"]),
        jax.checkpoint(jnp.sin),
        jax.vmap(jax.vmap(lambda x: lax.cond(x > 0, jnp.sin, jnp.cos, x))),
        thunks.implicit(newton, lambda x, w: x * x - w),
        lambda w: jnp.polyval(table, w),
        lambda w: jnp.interp(w, table, table**2),
        lambda w: (w[..., None] ** table[None, None]) @ table,
        lambda w: jnp.stack([w, -w]).max(0),
        lambda w: jnp.sin(w.T).T.reshape(2, 1, 3)[:, 0] * table[:2, None],
        lambda w: lax.cond(table[0] > 0, jnp.sin, jnp.cos, w),
    ]
    others = [
        jnp.sort,
        swapping_loop,
        lambda w: w / w[:, -1:],
        lambda w: w[::-1],
        lambda w: w @ jnp.ones((3, 3)),
        lambda w: w.T.reshape(2, 3),
        lambda w: jnp.roll(w, 1, -1),
        lambda w: jnp.where(jnp.arange(3)[None] > 0, w, 0),
        lambda w: w * (w * table[None]).sum(),
        lambda w: lax.scan(lambda c, x: (c + x, c), w[:, 0], w.T)[1].T,
        lambda w: lax.cond(table[0] > 0, jnp.sin, jnp.sort, w),
    ]
    found = [reductions(_program("f", f, jnp.ones((2, 3)))[0]) for f in elementwise + others]
    assert found == [[]] * len(elementwise) + [None] * len(others)


def test_the_sums_in_jax_s_own_functions_are_found():
    for f in jax.nn.softmax, jax.nn.log_softmax, jax.nn.standardize:
        assert reductions(_program("f", f, jnp.ones(3))[0])
