"""With `ties="nan"`, a derivative is right or NaN, and finite if the tie is not used."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.helpers import adjoint, assert_close, normal
from tests.linalg.tied_matrices import (
    errors_of,
    forward,
    gradient_of_function,
    hermitian_function,
    pair,
    rotated,
)
from thunks import linalg

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("eigh", float),
        *(
            pytest.param(*case, marks=slow)
            for case in [("eigh", np.float32), ("eigh", complex), ("svd", float), ("tall", complex)]
        ),
    ],
)
def test_a_tie_with_noise_for_cotangents_is_unused(op, dtype, rng):
    """Whitening in a null space, to which the data are orthogonal."""
    x, dx = normal(rng, (2, 40, 8, 16), dtype)

    def whitened(x):
        if op == "eigh":
            w, v = linalg.eigh(x.mT.conj() @ x + 1e-2 * np.eye(16, dtype=dtype)[None])
        else:
            a = x.mT.conj() @ x
            v, s, _ = linalg.svd(a if op == "svd" else x.mT.conj() @ x[..., :12])
            w = 1e-2 + (s if op == "svd" else jnp.pad(s, ((0, 0), (0, 4))))
        return (x @ (v / jnp.sqrt(w)[:, None]) @ v.mT.conj())[:, 0, 1].real

    def reference(x):
        if op == "tall":
            v, s, _ = np.linalg.svd(adjoint(x) @ x[..., :12])
            return (x @ (v[..., :8] / np.sqrt(1e-2 + s[:, None, :8])) @ adjoint(v[..., :8]))[
                :, 0, 1
            ]
        w, u = np.linalg.eigh(x @ adjoint(x) + 1e-2 * np.eye(8))
        return ((u / np.sqrt(w)[:, None]) @ adjoint(u) @ x)[:, 0, 1]

    @jax.jit
    def slopes(x):
        reverse = (jax.grad(lambda x: whitened(x).sum())(x) * dx).real.sum((1, 2))
        return reverse, jax.jvp(whitened, (x,), (dx,))[1]

    step = 1e-6 * dx.astype(np.promote_types(dtype, float))
    expected = (reference(x + step) - reference(x - step)).real / 2e-6
    for got in slopes(x):
        assert_close(got, expected, 2e-3 if dtype == np.float32 else 1e-7)


FUNCTIONS = {
    "sqrt": (lambda xp, w: xp.sqrt(w + 0.5), lambda w: 0.5 / np.sqrt(w + 0.5)),
    "identity": (lambda xp, w: w, np.ones_like),
    "square": (lambda xp, w: w**2, lambda w: 2 * w),
    "zero at 0": (lambda xp, w: xp.log(1 + w), lambda w: 1 / (1 + w)),
    "zero at 1": (lambda xp, w: xp.sqrt(3 + w) - 2, lambda w: 0.5 / np.sqrt(3 + w)),
}


@slow
@pytest.mark.parametrize(("dtype", "count"), [(float, 10), (np.complex64, 10), (np.float32, 30)])
def test_a_used_tie_is_right_or_nan(dtype, count, rng):
    """The largest batch takes Jacobi's method."""
    spectra = [1, 1, 1], [1, 1, 3], [0, 0, 2], [1e-3, 1e-3, 1], [0.5, 2, 2]
    a = np.concatenate(
        [
            x
            for w in spectra
            for x in (rotated(rng, w, count, dtype), np.diag(w) + np.zeros((count, 1, 1), dtype))
        ]
    ).astype(dtype)
    c, da = normal(rng, (2, *a.shape), dtype)
    c[::2] *= 1 - np.eye(3, dtype=dtype)

    def loss(which, a):
        fs = [functools.partial(f, jnp) for f, _ in FUNCTIONS.values()]
        y = hermitian_function(lambda w: jax.lax.switch(which, fs, w), a)
        return (y * c).real.sum((1, 2))

    @jax.jit
    def derivatives(which):
        f = functools.partial(loss, which)
        return jax.grad(lambda a: f(a).sum())(a), jax.jvp(f, (a,), (da,))[1]

    tolerance = 1e-6 if dtype is float else 1e-2
    for which, (f, slope) in enumerate(FUNCTIONS.values()):
        expected = gradient_of_function(functools.partial(f, np), slope, a, c)
        gradient, change = derivatives(which)
        assert not (errors_of(gradient, expected) > tolerance).any()
        assert not (abs(change - (expected * da).real.sum((1, 2))) > tolerance).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 3), float),
        *(pytest.param(*c, marks=slow) for c in [((4, 2), float), ((2, 2), complex)]),
    ],
)
def test_a_used_zero_is_right_or_nan(shape, dtype, rng):
    m, n = shape
    a = normal(rng, (6, m, 1), dtype) @ normal(rng, (6, 1, n), dtype)
    a[0], a[1] = 0, np.eye(m, 1) @ np.eye(1, n)
    c = normal(rng, a.shape, dtype)
    c[:2] *= 1 - np.eye(m, n)

    def loss(a):
        u, s, vh = linalg.svd(a, full_matrices=False)
        return ((u * s[:, None]) @ vh * c).real.sum((1, 2))

    gradient, change = jax.jit(
        lambda a: (jax.grad(lambda a: loss(a).sum())(a), jax.jvp(loss, (a,), (c.conj(),))[1])
    )(a)
    assert not (errors_of(gradient, c) > 1e-9).any()
    assert not (errors_of(change, (abs(c) ** 2).sum((1, 2))) > 1e-9).any()


@slow
def test_a_vector_of_a_tie_has_no_gradient(rng):
    a = rotated(rng, [1, 1, 2, 3], 20)
    gradient = jax.jit(jax.grad(lambda a: (linalg.eigh(a)[1][:, 0, 0] ** 2).sum()))(a)
    assert np.isnan(gradient).all()


@slow
def test_all_the_values_may_be_used_beside_an_untied_vector(rng):
    a = rotated(rng, [1, 1, 1, 3], 20)
    a = a[(np.diff(linalg.eigvalsh(a)) != 0).all(1) & (np.diff(linalg.eigh(a)[0]) != 0).all(1)]

    def loss(a):
        w, v = linalg.eigh(a)
        return jnp.log(w).sum() + (w[:, -1] * v[:, 0, -1] ** 2).sum()

    top = gradient_of_function(
        lambda w: w * (w > 2), lambda w: w > 2, a, np.diag([1.0, 0, 0, 0]) + 0 * a
    )
    assert len(a) > 2
    assert_close(jax.jit(jax.grad(loss))(a), np.linalg.inv(a) + top)


@slow
@pytest.mark.parametrize("modes", [(jax.grad, forward), (jax.grad, jax.grad), (forward, forward)])
@pytest.mark.parametrize(("op", "dtype"), [("eigh", float), ("svd", complex)])
def test_second_derivatives_near_a_tie(op, dtype, modes, rng):
    """The error is eps / gap², as JAX's is."""
    a, e = rotated(rng, [1, 1 + 1e-6, 2, 3, 4], 400, dtype), normal(rng, (400, 5, 5), dtype)
    e += adjoint(e)

    def curvature(module, a, e):
        def square(t):
            if op == "eigh":
                return hermitian_function(jnp.square, a + t * e, module)[0, 1].real
            u, s, vh = module.svd(a + t * e)
            return ((u * s[None] ** 2) @ vh)[0, 1].real

        return modes[1](modes[0](square))(0.0)

    ours, jaxs = (
        jax.jit(jax.vmap(functools.partial(curvature, m)))(a, e) - 2 * (e @ e)[:, 0, 1].real
        for m in (linalg, jnp.linalg)
    )
    assert np.linalg.norm(ours) < 2 * np.linalg.norm(jaxs) < 0.1


@slow
def test_the_pullback_can_be_transposed(rng):
    """As `implicit` does, here in forward mode through a self-consistent top eigenvector."""

    def update(x, t):
        return linalg.eigh(np.diag([1.0, 1, 3]) + t * pair(0, 2) + jnp.diag(x))[1][:, -1] ** 2 / 4

    def iterate(t):
        return jax.lax.fori_loop(0, 60, lambda _, x: update(x, t), jnp.zeros(3))

    solver = thunks.implicit(iterate, lambda x, t: x - update(x, t))
    expected = (jax.jit(iterate)(0.5 + 1e-6) - jax.jit(iterate)(0.5 - 1e-6)) / 2e-6
    assert_close(jax.jit(jax.jacfwd(solver))(0.5), expected, 1e-7)


@slow
@pytest.mark.parametrize("dtype", [float, np.complex64])
def test_the_matrix_itself_at_a_tie_of_zeros(dtype, rng):
    """The values are noise, but the quotients have all their digits, as JAX's have."""
    a, c = rotated(rng, [0, 0, 0, 1, 2], 20, dtype), normal(rng, (20, 5, 5), dtype)
    w = jax.jit(lambda a: linalg.eigh(a)[0])(a)
    usable = (np.diff(w) != 0).all(1) & (w != 0).all(1)
    gradient = jax.jit(jax.grad(lambda a: (hermitian_function(lambda w: w, a) * c).real.sum()))(a)
    assert usable.sum() > 10
    assert errors_of(gradient, (c + adjoint(c)) / 2)[usable].max() < 1e3 * np.finfo(dtype).eps
