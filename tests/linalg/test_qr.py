from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl

from tests.helpers import adjoint, assert_close, normal
from thunks import with_rules
from thunks.linalg import qr
from thunks.testing import check_rule

SLOW = pytest.mark.slow
SCIPY = {"reduced": "economic", "complete": "full"}


def reference(a, mode):
    if mode == "raw":
        packed, tau = sl.qr(a, mode="raw")[0]
        return [packed.T, tau]
    return [sl.qr(a, mode="economic")[1]] if mode == "r" else sl.qr(a, mode=SCIPY[mode])


def differences(f, a, da, h=1e-4):
    values = [f(a + k * h * da) for k in (-2, -1, 1, 2)]
    return [np.tensordot([1, -8, 8, -1], ys, 1) / (12 * h) for ys in zip(*values)]


@pytest.mark.parametrize(
    ("shape", "dtype", "modes"),
    [
        ((7, 4), float, "reduced"),
        *(
            pytest.param(shape, dtype, "reduced r complete raw", marks=SLOW)
            for shape, dtype in [
                ((1, 1), complex), ((5, 1), float), ((3, 9), complex), ((6, 6), float),
                ((40, 23), complex), ((300, 150), float), ((140, 290), float), ((70, 70), complex),
            ]
        ),
    ],
)  # fmt: skip
def test_values_and_both_modes_against_scipy(shape, dtype, modes, rng):
    a, da = normal(rng, (2, *shape), dtype)
    a += np.eye(*shape) * 3 * np.sqrt(max(shape))  # far from where a reflector changes its sign
    for mode in modes.split():
        expected = reference(a, mode)
        slopes = differences(partial(reference, mode=mode), a, da)
        dys = [normal(rng, y.shape, dtype) for y in expected]

        @jax.jit
        def run(a, da, dys, mode=mode):
            def f(a):
                return jax.tree.leaves(qr(a, mode))

            return *jax.jvp(f, [a], [da]), jax.vjp(f, a)[1](dys)[0]

        ys, tangents, cotangent = run(a, da, dys)
        for y, tangent, value, slope in zip(ys, tangents, expected, slopes, strict=True):
            assert_close(y, value)
            np.testing.assert_allclose(tangent, slope, atol=1e-8)
        change = sum((dy * slope).real.sum() for dy, slope in zip(dys, slopes))
        np.testing.assert_allclose((cotangent * da).real.sum(), change, rtol=1e-7)


@SLOW
@pytest.mark.parametrize(
    ("mode", "shape", "dtype"),
    [("r", (3, 5), float), ("complete", (4, 2), complex), ("raw", (3, 3), float)],
)
def test_second_order(mode, shape, dtype, rng):
    check_rule(partial(qr, mode=mode), normal(rng, shape, dtype), modes="rev")


def gram_loss(a, s):
    r = qr(a, mode="r")
    return (s * (adjoint(r) @ r)).real.sum()


def deficient(rng, m, n, dtype):
    """Matrices of one shape, so that one compiled function serves them all."""
    a, low = normal(rng, (m, n), dtype), normal(rng, (m, 2), dtype) @ normal(rng, (2, n), dtype)
    column, row = np.arange(n), np.arange(m)[:, None]
    found = [0 * a, np.ones_like(a), low, a * (column > 0), a * (column != 1), a * (row == m - 1)]
    found += [a[:, np.maximum(column, 1)], low * np.geomspace(1e-4, 1e4, n)]
    return [x.astype(dtype) for x in found]


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [(6, 4, np.float64)]
    + [
        pytest.param(*case, marks=SLOW)
        for case in [(5, 5, np.complex128), (4, 7, np.float32), (300, 140, np.float64)]
    ],
)
def test_a_loss_of_the_gram_matrix_is_right_at_any_rank(m, n, dtype, rng):
    s, direction = normal(rng, (n, n), dtype), normal(rng, (m, n), dtype)
    f, eps = partial(gram_loss, s=s), np.finfo(dtype).eps
    both = jax.jit(lambda a, da: (jax.grad(f)(a), jax.jvp(f, [a], [da])[1]))
    for a in deficient(rng, m, n, dtype):
        da = direction * np.where(a.any(0), abs(a).max(0), 1)  # in each column's own unit
        gradient, slope = both(a, da)
        expected = a.conj() @ (s + adjoint(s))
        assert_close(gradient, expected, 1e3 * eps)
        assert abs(slope - (expected * da).real.sum()) <= 1e3 * eps * abs(expected * da).sum()
    for scale in np.sqrt(np.finfo(dtype).tiny) * np.geomspace(0.1, 1e3, 9):  # the loss underflows
        a = (scale * deficient(rng, m, n, dtype)[3]).astype(dtype)
        assert_close(both(a, direction)[0], a.conj() @ (s + adjoint(s)), 1e3 * eps)
    for gap in np.geomspace(eps, 1, 12):  # and on the way there
        a = normal(rng, (m, n), dtype)
        a[:, 1] = a[:, 0] + gap * a[:, 1]
        assert_close(both(a, direction)[0], a.conj() @ (s + adjoint(s)), 1e3 * eps)


@pytest.mark.parametrize("f", [qr, with_rules(jnp.linalg.qr)], ids=["op", "with_rules"])
def test_the_smallest_deficient_case(f):
    def loss(t):
        r = f(t * np.array([[0.0, 1], [0, 1], [0, 1]]), mode="r")
        return (r.T @ r).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(1.0), 6)


@SLOW
def test_other_losses_are_nan_at_deficient_rank(rng):
    w = normal(rng, (6, 4))
    losses = {
        "q": lambda a: (qr(a).Q * w).sum(),
        "r": lambda a: (qr(a).R * w[:4]).sum(),
        "pivots": lambda a: qr(a, "r").trace(),
        "second order": lambda a: jax.grad(gram_loss)(a, w[:4]).sum(),
    }
    last = normal(rng, (6, 3))[:, [0, 1, 2, 2]]
    for name, loss in losses.items():
        gradient = jax.jit(jax.grad(loss))
        for a in *deficient(rng, 6, 4, float), last:
            assert np.isnan(gradient(a)).any(), name


@SLOW
def test_a_masked_factor_is_right_or_nan(rng):
    gradient = jax.jit(jax.grad(lambda a, s: (s * ((r := jnp.triu(qr(a, "r"))).T @ r)).sum()))
    for a in deficient(rng, 6, 4, float):
        units = np.where(a.any(0), abs(a).max(0), 1)  # or the mask costs digits at any rank
        s = normal(rng, (4, 4)) / np.outer(units, units)
        if not np.isnan(got := gradient(a, s)).any():
            assert_close(got, a @ (s + s.T), 1e-9)


@SLOW
def test_the_independent_columns_keep_their_derivatives(rng):
    def loss(a):
        q, r = qr(a)
        return jnp.sin(q[:, :2]).sum() + jnp.sin(r[:2]).sum() + r[-1, -1] ** 2 * (a.shape[1] == 3)

    for columns in [0, 1, 1], [0, 1, 0, 2]:
        a = normal(rng, (6, 3))[:, columns]
        da = normal(rng, a.shape)
        (slope,) = differences(lambda a: [loss(a)], a, da)
        np.testing.assert_allclose((jax.grad(loss)(a) * da).sum(), slope, rtol=1e-8)


@SLOW
def test_small_pivots_that_are_accurate_are_no_deficiency(rng):
    gradient = jax.jit(jax.grad(lambda a: jnp.log(abs(qr(a, "r").diagonal())).sum()))
    a, scales = normal(rng, (4, 4)), np.geomspace(1, 1e-60, 4)
    assert_close(gradient(a * scales) * scales[None], np.linalg.inv(a).T)
    assert_close(gradient(scales[:, None] * a), np.linalg.inv(a).T / scales[:, None])
    triangle = np.triu(a, 1) + np.diag([1, 1e-20, 1, 1])
    assert_close(gradient(triangle), sl.solve_triangular(triangle, np.eye(4)).T)


@SLOW
def test_a_real_square_matrix_may_have_a_last_pivot_of_zero(rng):
    a, da = normal(rng, (2, 3, 3))
    a[:, 2] = 0
    (slope,) = differences(lambda a: [sum(np.sin(y).sum() for y in sl.qr(a))], a, da)
    gradient = jax.grad(lambda a: sum(jnp.sin(y).sum() for y in qr(a)))(a)
    np.testing.assert_allclose((gradient * da).sum(), slope, rtol=1e-8)


@SLOW
def test_the_complement_of_a_triangular_matrix(rng):
    """Its reflectors are the identity, and JAX gives NaN."""
    a, w = np.triu(normal(rng, (4, 2))), normal(rng, (4, 4))
    got = jax.grad(lambda a: (w * ((q := qr(a, "complete").Q[:, 2:]) @ q.T)).sum())(a)
    assert_close(got, jax.grad(lambda a: -(w * (a @ jnp.linalg.solve(a.T @ a, a.T))).sum())(a))


def test_the_pullback_keeps_only_the_factors_and_r_alone_needs_no_q(rng):
    a = normal(rng, (9, 5))
    kept = jax.tree.leaves(jax.eval_shape(lambda a: jax.vjp(qr, a)[1], a))
    assert sorted(x.shape for x in kept if x.ndim == 2) == [(5, 5), (9, 5)]
    assert "orgqr" in qr.lower(a).compile().as_text()
    assert "orgqr" not in qr.lower(a, "r").compile().as_text()


@pytest.mark.parametrize("mode", ["reduced", "r", "complete", "raw"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 3, 2), (2, 3, 5)])
def test_shapes_and_dtypes_are_those_of_jax(shape, mode):
    a = np.ones(shape, np.int32)
    ours, theirs = (jax.eval_shape(partial(f, mode=mode), a) for f in (qr, jnp.linalg.qr))
    assert jax.tree.leaves(ours) == jax.tree.leaves(theirs)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"qr: mode is 'economic'\. Choose from 'reduced'"):
        qr(np.eye(2), "economic")
    with pytest.raises(ValueError, match=r"qr: a has shape \(3,\). Pass a \(..., m, n\)"):
        qr(np.ones(3))
