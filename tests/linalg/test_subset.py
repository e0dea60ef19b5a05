"""`subset_by_index`, against SciPy and the derivative that all the vectors give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import thunks
from tests.helpers import adjoint, assert_close, count_primitives, mostly_slow, normal
from tests.helpers import with_spectrum as with_values
from thunks import linalg

N = 64
SPREAD = np.linspace(1.0, 3, N)


def weighted_projector(a, subset, weights):
    w, v = linalg.eigh(a, subset_by_index=subset)
    return (v * weights(w)[..., None, :]) @ adjoint(v)


def by_scipy(a, subset, weights):
    w, v = scipy.linalg.eigh((a + adjoint(a)) / 2, subset_by_index=subset)
    return (v * weights(w)[None]) @ adjoint(v)


def slopes(f, a, da, h=1e-4):
    ys = [f(a + t * h * da) for t in (-2, -1, 0, 1, 2)]
    first = (ys[0] - 8 * ys[1] + 8 * ys[3] - ys[4]) / (12 * h)
    return first, (-ys[0] + 16 * ys[1] - 30 * ys[2] + 16 * ys[3] - ys[4]) / (12 * h * h)


def assert_gradient_is_right(rng, a, subset, weights, grad=jax.grad, tolerance=1e-7):
    c, da = normal(rng, (2, N, N), a.dtype) / 8
    found = jax.jit(grad(lambda a: (c * weighted_projector(a, subset, weights)).sum().real))(a)
    expected = slopes(lambda a: (c * by_scipy(a, subset, weights)).sum().real, a, da)[0]
    assert_close((found * da).sum().real, expected, tolerance)


@pytest.mark.parametrize("dtype", mostly_slow("fdFD", "d"))
@pytest.mark.parametrize("subset", mostly_slow([(0, 3), (N - 1, N - 1), (20, 22), (5, 60)], (0, 3)))
def test_values(rng, dtype, subset):
    a = np.stack([with_values(rng, scale * SPREAD, dtype) for scale in (1, 1e30, 1e-30, np.nan)])
    w, v = linalg.eigh(a, subset_by_index=subset)
    assert np.isnan(w[3]).all() and np.isnan(v[3]).all()
    w, v = linalg.eigh(a[:3], subset_by_index=subset)
    tolerance = 100 * np.finfo(dtype).eps
    for x, values, vectors, scale in zip(a, w, np.asarray(v), (1, 1e30, 1e-30)):
        assert_close(values, scale * SPREAD[subset[0] : subset[1] + 1], tolerance)
        assert_close(x @ vectors, vectors * np.asarray(values)[None], tolerance)
        assert_close(adjoint(vectors) @ vectors, np.eye(len(values)), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", "dD")
@pytest.mark.parametrize("subset", [(0, 3), (N - 1, N - 1), (20, 22)])
def test_derivatives(rng, dtype, subset):
    a, da = with_values(rng, SPREAD, dtype), normal(rng, (N, N), dtype) / 8
    assert_gradient_is_right(rng, a, subset, lambda w: w**3)

    def tangent(a):
        return jax.jvp(lambda a: weighted_projector(a, subset, lambda w: w**3), [a], [da])[1]

    first, second = slopes(lambda a: by_scipy(a, subset, lambda w: w**3), a, da)
    found = jax.jit(lambda a: jax.jvp(tangent, [a], [da]))(a)
    assert_close(found[0], first, 1e-7)
    assert_close(found[1], second, 1e-6)


@pytest.mark.slow
def test_a_diagonal_matrix_whose_shifts_are_exactly_singular(rng):
    assert_gradient_is_right(rng, np.diag(SPREAD), (2, 4), lambda w: w**3)


@pytest.mark.slow
def test_ties(rng):
    def grad(weights, grad=jax.grad):
        return jax.jit(grad(lambda a: weighted_projector(a, (0, 3), weights)[0, 1]))

    def mask(*entries):
        return lambda w: np.array(entries) * w

    elsewhere = with_values(rng, [1, 2, 3, 4, *[9] * (N - 4)])
    inside = with_values(rng, [1, 2, 2, 4, *(400 + SPREAD[4:])])
    at_the_cut = with_values(rng, [1, 2, 3, *[9] * (N - 3)])
    for a in elsewhere, inside, at_the_cut:
        assert_gradient_is_right(rng, a, (0, 3), mask(1, 0, 0, 0))
    assert np.isnan(grad(mask(1, 1, 0, 0))(inside)).any()
    assert np.isnan(grad(mask(0, 0, 0, 1))(at_the_cut)).any()
    assert_gradient_is_right(rng, inside, (0, 3), lambda w: w**3, thunks.grad)


@pytest.mark.slow
def test_values_alone_under_vmap_and_with_b(rng):
    a, b = np.stack([with_values(rng, SPREAD) for _ in "ab"]), with_values(rng, SPREAD)
    for options in {}, {"b": b}:
        lowest = jax.grad(lambda a: linalg.eigvalsh(a, subset_by_index=(0, 1), **options).sum())  # noqa: B023
        for x, found in zip(a, jax.vmap(lowest)(a)):
            v = scipy.linalg.eigh(x, subset_by_index=(0, 1), **options)[1]
            assert_close(found, v @ v.T)


def test_indices_as_users_pass_them():
    for subset in [1, 2], np.array([1, 2]), (np.int64(1), 2), range(1, 3):
        assert_close(linalg.eigvalsh(np.diag([4, 3, 2, 1]), subset_by_index=subset), [2, 3])


@pytest.mark.parametrize("subset", [(2, 1), (-1, 2), (0, 4), (0.0, 1.0), 3, (0, 1, 2)])
def test_bad_indices(subset):
    with pytest.raises(ValueError, match=r"eigh: subset_by_index is .* last <= 3"):
        linalg.eigh(np.eye(4), subset_by_index=subset)


SLICES = {
    "first": lambda w, v: v[:, :3],
    "last": lambda w, v: w[-1] * v[:, -1],
    "descending": lambda w, v: v[:, ::-1][:, :2] * jnp.flip(w)[None, :2],
    "rows": lambda w, v: v.T[1:3].T,
    "every other": lambda w, v: v[::3, 4:9:2],
}


@pytest.mark.parametrize("eigh", [jnp.linalg.eigh, jax.scipy.linalg.eigh, linalg.eigh])
@pytest.mark.parametrize("name", mostly_slow(SLICES))
def test_lazy_chooses_it_for_a_constant_slice(rng, eigh, name):
    def loss(a):
        return (SLICES[name](*eigh(a)) ** 4).sum()

    a = with_values(rng, np.linspace(1.0, 3, 128))
    assert count_primitives(thunks.lazy(loss), a)["thunks_stevx"] == 1
    for found, expected in zip(
        jax.jit(thunks.value_and_grad(loss))(a), jax.value_and_grad(loss)(a)
    ):
        assert_close(found, expected, 1e-9)


def test_lazy_finds_every_pair_if_more_are_read():
    def count(use, eigh=jnp.linalg.eigh):
        return count_primitives(thunks.lazy(lambda a: use(*eigh(a))), np.eye(128))["thunks_stevx"]

    assert count(lambda w, v: v[:, 0]) == 1
    assert count(lambda w, v: v[0]) == count(lambda w, v: (w, v[:, 0])) == 0
    assert count(lambda w, v: (v[:, 0], v[:, -1])) == count(lambda w, v: v[:, 0] + v.sum()) == 0
    assert count(lambda w, v: v[:, 0], lambda a: jnp.linalg.eigh(a, symmetrize_input=False)) == 0
