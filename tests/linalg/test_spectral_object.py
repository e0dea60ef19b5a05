"""`Spectral`, `projector` and `low_rank`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from jax import lax

from tests.helpers import adjoint, assert_close, count_primitives, normal, with_spectrum
from tests.linalg.curves import assert_derivatives
from thunks import linalg

ORDER = 3 if int(os.environ.get("THUNKS_SWEEP", "1")) > 1 else 2  # the third takes a minute


def free_energy(h):
    return h.trace(jnp.exp) + h.apply(jnp.exp)[0, 1] + h.projector(1)[0, 0] + h.eigenvalues[0]


def free_energy_by_scipy(a):
    (w, v), e = sl.eigh((a + a.T) / 2), sl.expm((a + a.T) / 2)
    return e.trace() + e[0, 1] + v[0, 0] ** 2 + w[0]


@pytest.mark.slow
def test_one_factorization_serves_every_method(rng):
    a = with_spectrum(rng, [0.0, 1, 1])
    step = jax.value_and_grad(lambda a: free_energy(linalg.Spectral(a)))
    assert count_primitives(step, a)["thunks_heevd"] == 1
    assert_derivatives(lambda a: free_energy(linalg.Spectral(a)), free_energy_by_scipy, a, rng, 1)


@pytest.mark.slow
def test_it_crosses_jit_scan_and_vmap(rng):
    def f(a):
        hs = jax.jit(jax.vmap(linalg.Spectral))(jnp.stack([a, 2 * a]))
        first = jax.tree.map(lambda x: x[0], hs)
        _, ys = lax.scan(lambda last, h: (h, last.trace(jnp.exp) * h.eigenvalues[0]), first, hs)
        return ys.sum()

    def reference(a):
        w = sl.eigvalsh(a + a.T) / 2
        return 3 * np.exp(w).sum() * w[0]

    a = with_spectrum(rng, [-1.0, 1, 1])
    assert count_primitives(jax.grad(f), a)["thunks_heevd"] == 1
    assert_derivatives(f, reference, a, rng)


def projector_by_scipy(a):
    v = sl.eigh(a + adjoint(a))[1][:, 2:]
    return v @ adjoint(v)


@pytest.mark.slow
def test_projector_with_ties_on_both_sides(rng):
    a = with_spectrum(rng, [0, 0, 2, 2, 3], complex)
    assert_derivatives(
        lambda a: linalg.projector(a, 3, largest=True), projector_by_scipy, a, rng, ORDER
    )


def low_rank_by_scipy(a):
    u, s, vh = sl.svd(a)
    return u[:, :2] * s[:2] @ vh[:2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "order"), [((6, 4), complex, ORDER), ((4, 5), float, 1)]
)
def test_low_rank_with_ties_on_both_sides(shape, dtype, order, rng):
    u, _, vh = np.linalg.svd(normal(rng, shape, dtype), full_matrices=False)
    a = u * [3, 3, 1, 1] @ vh
    assert_derivatives(lambda a: linalg.low_rank(a, 2), low_rank_by_scipy, a, rng, order)


@pytest.mark.parametrize("op", [linalg.projector, linalg.low_rank])
@pytest.mark.slow
def test_a_cut_through_a_tie_has_no_derivative(op, rng):
    def value_and_gradient(a):
        y, pullback = jax.vjp(lambda a: op(a, 2), a)
        return y, pullback(jnp.ones_like(y))[0]

    run = jax.jit(value_and_gradient)
    y, gradient = run(with_spectrum(rng, [1, 2, 2, 3], np.float32))
    assert np.isfinite(y).all() and np.isnan(gradient).all()

    a = with_spectrum(rng, [1, 2, 3, 4], np.float32)
    y, gradient = run(a)
    for k in np.float32([1e-25, 1e25]):
        size = k if op is linalg.low_rank else 1
        jax.tree.map(
            lambda *xs: assert_close(*xs, 1e-4), run(k * a), (y * size, gradient * (size / k))
        )


def test_a_step_or_an_edit_off_the_diagonal_gives_nan():
    h = linalg.Spectral(np.diag([1.0, 2, 3]))
    loss = jax.jit(lambda h: h.apply(jnp.square)[0, 1])
    gradient = jax.grad(loss)(h)
    assert_close(jax.tree.leaves(gradient)[0], [[0, 1.5, 0], [1.5, 0, 0], [0, 0, 0]])
    assert np.isnan(loss(jax.tree.map(lambda x, dx: x - 1e-6 * dx, h, gradient)))
    leaves, tree = jax.tree.flatten(h)
    for i in 0, 2:  # the matrix and the vectors
        edited = [x.at[0, 1].add(0.01) if j == i else x for j, x in enumerate(leaves)]
        assert np.isnan(loss(tree.unflatten(edited)))


def test_keeping_none_or_all(rng):
    def f(a):
        ends = (
            linalg.projector(a, 0),
            linalg.projector(a, 2),
            linalg.low_rank(a, 0),
            linalg.low_rank(a, 5),
        )
        return jnp.stack(ends)

    a, zero = np.ones((2, 2)), np.zeros((2, 2))
    value, tangent = jax.jit(lambda a: jax.jvp(f, (a,), (a,)))(a)
    assert_close(value, [zero, np.eye(2), zero, a])
    assert_close(tangent, [zero, zero, zero, a])


@pytest.mark.parametrize("n", [3, pytest.param(300, marks=pytest.mark.slow)])
def test_changed_leaves_are_not_believed(n, rng):
    w = np.linspace(1, 2, n)
    skew = np.triu(normal(rng, (n, n), np.float32))
    h = linalg.Spectral(with_spectrum(rng, w, np.float32) + (skew - skew.T))
    loss = jax.jit(lambda h: h.trace(jnp.log))
    assert_close(loss(h), np.log(w).sum(), 1e-5)
    assert np.isnan(loss(jax.tree.map(lambda x, dx: x - 1e-3 * dx, h, jax.grad(loss)(h))))
    assert np.isnan(loss(jax.tree.map(lambda x: 0.99 * x, h)))
    with pytest.raises(ValueError, match="Spectral: it was rebuilt"):
        loss(jax.tree.map(lambda x: x[1:] if x.ndim else x, h))
