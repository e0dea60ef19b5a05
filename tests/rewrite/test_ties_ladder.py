"""Seeded random smooth losses against mpmath, as the gaps within their ties open from 0 to 0.01."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import thunks
from tests.helpers import normal
from tests.rewrite import tied_losses as losses
from thunks import linalg, with_rules

slow = pytest.mark.slow
SWEEP = int(os.environ.get("THUNKS_SWEEP", 1))
GAPS = {
    8: [0, 1e-15, 1e-13, 1e-11, 1e-9, 1e-8, 3e-8, 1e-7, 1e-6, 1e-4, 1e-2],
    4: [0, 3e-7, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2],
}


def whole(eigh, svd, a, b, c, p):
    return losses.of_eigenpairs(*eigh(a), b, c, p)


def top_three(eigh, svd, a, b, c, p):
    w, v = eigh(a)
    return losses.of_eigenpairs(w[-3:], v[:, -3:], b, c, p)


def triples(eigh, svd, a, b, c, p):
    return losses.of_triples(*svd(a), b, c, p)


def two_triples(eigh, svd, a, b, c, p):
    u, s, vh = svd(a)
    return losses.of_triples(u[:, :2], s[:2], vh[:2], b, c, p)


def chained(eigh, svd, a, b, c, p):
    """The second matrix has the ties of the first."""
    w, v = eigh(a)
    return triples(eigh, svd, (v * 2.0 ** (w / 2)[None]) @ losses.adjoint(v), b, c, p)


def turned(eigh, svd, a, b, c, p):
    """The second matrix turns with the tied vectors of the first, as in canonical correlations."""
    w, v = eigh(a)
    whitened = losses.adjoint(v * 2.0 ** (-w / 2)[None]) @ b
    u, s, vh = svd(whitened)
    return losses.real((v @ u[:, :1] @ vh[:1] * c).sum()) + s[0]


def eigenvalues(eigh, svd, a, b, c, p):
    return losses.of_values(eigh(a)[0], p)


def singular_values(eigh, svd, a, b, c, p):
    return losses.of_values(svd(a)[1] ** 2, p)


# The loss, the shape, and values whose repeats are opened by the gap.
SETTINGS = {
    "eigh": (whole, (5, 5), [[1, 1, 1, 2, 2], [-1, 0, 0, 0, 1], [0] * 5, [1] * 5]),
    "truncated eigh": (top_three, (5, 5), [[0, 0, 1, 1, 2], [-1, -1, 1, 1, 1]]),
    "square svd": (triples, (4, 4), [[2, 2, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0], [0] * 4]),
    "tall svd": (triples, (5, 3), [[1, 1, 1], [2, 1, 0], [1, 0, 0], [0] * 3]),
    "wide svd": (triples, (2, 4), [[1, 1], [1, 0]]),
    "truncated svd": (two_triples, (5, 4), [[2, 2, 1, 1], [1, 1, 0, 0]]),
    "chained": (chained, (4, 4), [[1, 1, 1, 2], [0] * 4]),
    "turned": (turned, (4, 4), [[1, 1, 2, 2]]),
    "eigenvalues": (eigenvalues, (4, 4), [[1, 1, 1, 2], [0, 0, 1, 1], [0] * 4]),
    "singular values": (singular_values, (4, 3), [[1, 1, 1], [1, 0, 0], [2, 1, 0]]),
}


def ladder(name, dtype, rng):
    """Each gap, with the arguments of the loss and two directions."""
    _, shape, spectra = SETTINGS[name]
    is_hermitian = "svd" not in name and "singular" not in name
    for rung, gap in enumerate(GAPS[np.finfo(dtype).dtype.itemsize] * SWEEP):
        for i, values in enumerate(spectra):
            if gap and SWEEP == 1 and i != rung % len(spectra):
                continue
            opened = values + gap * rng.permutation(len(values))
            wide, rotated = np.promote_types(dtype, float), bool(gap or i % 2)
            a = losses.with_values(
                rng, opened, shape, wide, hermitian=is_hermitian, rotated=rotated
            )
            b, c, *directions = normal(rng, (4, *shape), dtype)
            p = rng.uniform(-1, 1, 6).astype(np.finfo(dtype).dtype)
            yield gap, (a.astype(dtype), b, c, p), directions[:SWEEP]


def in_jax(name, module):
    svd = functools.partial(module.svd, full_matrices=False)
    return lambda *args: SETTINGS[name][0](module.eigh, svd, *args).real


def limit(gap, dtype):
    eps = np.finfo(dtype).eps
    return 200 * eps if gap == 0 else 1e-7 if eps < 1e-10 else 1e-3


def cases(*rows):
    first, *others = [(*row, jnp.linalg)[:3] for row in rows]
    name = "{0} {1.__name__} {2.__name__}".format
    marked = (pytest.param(*row, marks=slow, id=name(*row)) for row in others)
    return pytest.mark.parametrize(
        ("name", "dtype", "module"), [pytest.param(*first, id=name(*first)), *marked]
    )


@cases(
    ("eigh", float),
    ("eigh", complex, linalg),
    ("eigh", np.float32),
    ("truncated eigh", np.complex64),
    ("square svd", float),
    ("square svd", np.complex64),
    ("tall svd", complex, linalg),
    ("wide svd", np.float32),
    ("truncated svd", float),
    ("chained", float),
    ("turned", complex),
)
def test_gradients(name, dtype, module, rng):
    gradient = jax.jit(thunks.grad(in_jax(name, module)))
    for gap, args, directions in ladder(name, dtype, rng):
        g = np.asarray(gradient(*args))
        for e in directions:
            expected = losses.derivative(SETTINGS[name][0], args[0], e, *args[1:])
            assert abs((g * e).real.sum() - expected) <= limit(gap, dtype) * np.linalg.norm(g), gap


@slow
@cases(("eigh", complex), ("tall svd", float), ("chained", np.float32))
def test_forward_mode(name, dtype, module, rng):
    def two(a, *others):  # several results take another way than one does
        y = in_jax(name, module)(a, *others)
        return jnp.stack([y, 2 * y])

    @jax.jit
    def slopes(args, e):
        return jax.jvp(lambda a: with_rules(two)(a, *args[1:]), (args[0],), (e,))[1][1] / 2

    for gap, args, (e, *_) in ladder(name, dtype, rng):
        expected = losses.derivative(SETTINGS[name][0], args[0], e, *args[1:])
        assert abs(slopes(args, e) - expected) <= limit(gap, dtype) * max(abs(expected), 1), gap


@slow
@cases(
    ("eigenvalues", complex),
    ("eigenvalues", np.float32),
    ("singular values", float),
    ("singular values", complex, linalg),
)
def test_hessians_of_the_values(name, dtype, module, rng):
    @jax.jit
    def product(args, e):
        gradient = thunks.grad(in_jax(name, module))
        return jax.jvp(lambda a: gradient(a, *args[1:]), (args[0],), (e,))[1]

    for gap, args, (e, *_) in ladder(name, dtype, rng):
        he = np.asarray(product(args, e))
        expected = losses.derivative(SETTINGS[name][0], args[0], e, *args[1:], order=2)
        size = np.linalg.norm(he) * np.linalg.norm(e)
        assert abs((he * e).real.sum() - expected) <= limit(gap, dtype) * size, gap
