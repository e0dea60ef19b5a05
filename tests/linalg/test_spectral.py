"""Eigenvectors, singular vectors and polar factors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from jax import lax
from scipy.spatial.transform import Rotation

import thunks
from tests.helpers import adjoint, assert_close, normal, positive_definite, with_spectrum
from tests.linalg.curves import assert_derivatives
from thunks import linalg

slow = pytest.mark.slow


def unit(n, i, j):
    return np.outer(np.eye(n)[i], np.eye(n)[j])


def hermitian(a):
    return (a + adjoint(a)) / 2


def top_eigenpair(w, v):
    return w[-1] * v[:, -1] * v[:, -1].sum().conj()


def top_triple(u, s, vh):
    return s[0] * u[:, :1] * vh[:1]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [pytest.param(jax.jacfwd, marks=slow), jax.jacrev])
def test_closed_forms(mode):
    a = np.arange(6.0).reshape(3, 2)
    u, _, vh = np.linalg.svd(a)
    cases = [
        (
            lambda a: linalg.eigh(a)[1][::2, -1].prod(),
            np.diag([2.0, 2, 5]),
            hermitian(unit(3, 0, 2)) / 3,
        ),
        (lambda a: linalg.polar(a)[0][0, 1], 3 * np.eye(2), [[0, 1 / 6], [-1 / 6, 0]]),
        (lambda a: top_triple(*linalg.svd(a))[1, 0], np.diag([3.0, 0, 0]), unit(3, 1, 0)),
        (lambda a: linalg.svd(a)[1][0], a, np.outer(u[:, 0], vh[0])),
    ]
    for f, x, expected in cases:
        assert_close(jax.jit(mode(f))(x), expected)


@slow
def test_svd_squares_nothing():
    @jax.jit
    @jax.grad
    def gradient(a):
        u, _, vh = linalg.svd(a)
        return (u @ vh)[0, 1]

    for k in 1e-20, 1e20:
        expected = np.array([[0, 0.25], [-0.25, 0]]) / k
        assert_close(gradient(np.float32(k * np.diag([3, 1]))), expected, 1e-5)


@slow
@pytest.mark.parametrize(("rotate", "modes"), [(False, "ff"), (True, "rr")])
def test_eigh_with_unused_ties(rotate, modes, rng):
    w = [2.0, 2, 0, 0, 5]
    assert_derivatives(
        lambda a: top_eigenpair(*linalg.eigh(a)),
        lambda a: top_eigenpair(*sl.eigh(hermitian(a))),
        with_spectrum(rng, w, complex) if rotate else np.diag(w),
        rng,
        modes=modes,
    )


@slow
@pytest.mark.parametrize(
    ("shape", "dtype", "modes"),
    [((5, 5), complex, "rf"), ((7, 5), float, "ff"), ((5, 6), complex, "rr")],
)
def test_svd_with_unused_ties_and_zeros(shape, dtype, modes, rng):
    a = np.eye(*shape, dtype=dtype) @ np.diag([3.0, 1, 1, 0, 0, 0][: shape[1]])
    ours, reference = (lambda a: top_triple(*linalg.svd(a))), (lambda a: top_triple(*sl.svd(a)))
    assert_derivatives(ours, reference, a, rng, modes=modes)


@slow
@pytest.mark.parametrize(
    ("shape", "dtype", "modes"),
    [((3, 3), float, "rfr"), ((4, 2), complex, "ff"), ((2, 4), complex, "rr")],
)
def test_polar_at_ties(shape, dtype, modes, rng):
    a = 2 * np.eye(*shape, dtype=dtype)
    assert_derivatives(linalg.polar, sl.polar, a, rng, len(modes), modes=modes)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_polar_from_the_left(shape, rng):
    ours, reference = (lambda a: linalg.polar(a, "left")), (lambda a: sl.polar(a, "left"))
    assert_derivatives(ours, reference, normal(rng, shape, complex), rng, 1)


@slow
def test_third_derivatives_away_from_ties(rng):
    assert_derivatives(
        lambda a: (top_eigenpair(*linalg.eigh(a[:2])), top_triple(*linalg.svd(a))),
        lambda a: (top_eigenpair(*sl.eigh(hermitian(a[:2]))), top_triple(*sl.svd(a))),
        np.array([[3.0, 1], [0, 1], [1, 0]]),
        rng,
        3,
        modes="rff",
    )


@slow
def test_subspaces_have_gradients(rng):
    """The extra columns of a full SVD, and the vectors of a tie."""

    def spans(module, a, h, **options):
        rest, tied = module.svd(a)[0][:, 2:], module.eigh(hermitian(h), **options)[1][:, :2]
        return rest @ adjoint(rest), tied @ tied.T

    x = normal(rng, (4, 2), complex), with_spectrum(rng, [1.0, 1, 3])
    assert_derivatives(lambda x: spans(linalg, *x, ties="drop"), lambda x: spans(sl, *x), x, rng, 1)


@slow
@pytest.mark.parametrize("n", [8, 64])
def test_a_large_tie_that_rounding_has_split(n, rng):
    is_top = np.arange(n) >= n // 2
    w = np.where(is_top, 1, np.linspace(0, 1, n))
    q, c = np.linalg.qr(normal(rng, (10, n, n)))[0], normal(rng, (10, n, n))
    a, c = q * w[None, None] @ q.mT, c + c.mT
    across = is_top[:, None] != is_top
    expected = q @ (across / np.where(across, abs(w[:, None] - w), 1) * (q.mT @ c @ q)) @ q.mT

    def loss(a):
        v = linalg.eigh(a, ties="drop").eigenvectors[..., n // 2 :]
        return (v @ v.mT * c).sum()

    assert_close(jax.jit(jax.grad(loss))(a), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("w", "dtype", "order"),
    [([1, 2, 4], float, 1), pytest.param([1, 1, 4], complex, 2, marks=slow)],
)
def test_the_generalized_problem(w, dtype, order, rng):
    def use(w, v, values):
        return top_eigenpair(w, v), values[-1]

    def ours(x):
        return use(*linalg.eigh(x[0], b=x[1]), linalg.eigvalsh(x[0], b=x[1]))

    def reference(x):
        return use(*sl.eigh(*map(hermitian, x)), sl.eigvalsh(*map(hermitian, x)))

    b = positive_definite(rng, (3, 3), dtype)
    l = np.linalg.cholesky(b)
    assert_derivatives(
        ours, reference, (l @ with_spectrum(rng, w, dtype) @ adjoint(l), b), rng, order
    )


@slow
@pytest.mark.parametrize(("ties", "tolerance"), [("drop", 1e-11), ("split", 1e-8)])
def test_generalized_vectors_stay_orthonormal_within_a_tie(ties, tolerance, rng):
    """V Vᵀ is the inverse of b, here for a batch that shares a."""
    b, c = positive_definite(rng, (3, 3)), normal(rng, (2, 3, 3))
    bs = np.stack([b, -b])

    def loss(bs):
        v = linalg.eigh(2 * b, b=bs, ties=ties).eigenvectors
        return (v @ v.mT * c).sum()

    gradient = np.asarray(jax.jit(jax.grad(loss))(bs))
    assert_close(gradient[0], -sl.solve(b, sl.solve(b, hermitian(c[0])).T), tolerance)
    assert np.isnan(gradient[1]).all()  # which is not positive definite


def kabsch(a):
    r = Rotation.align_vectors(a.T, np.eye(3))[0].as_matrix()
    return r, hermitian(r.T @ a)


@pytest.mark.parametrize(("least", "order"), [(-1, 1), pytest.param(0, 2, marks=slow)])
def test_the_nearest_rotation_to_a_mirrored_or_planar_point_set(least, order, rng):
    u, v = Rotation.from_rotvec(normal(rng, (2, 3))).as_matrix()
    assert_derivatives(
        lambda a: linalg.polar(a, proper=True), kabsch, u * [2, 2, least] @ v, rng, order
    )


@slow
def test_a_rotation_that_is_not_unique_has_no_derivative():
    a = np.stack([np.diag([2.0, 1, -1]), np.diag([1.0, 0, 0])])
    u, pullback = jax.jit(lambda a: jax.vjp(lambda a: linalg.polar(a, proper=True)[0], a))(a)
    assert_close(np.linalg.det(u), [1, 1])
    assert np.isnan(jax.jit(lambda f: f(u))(pullback)[0]).any((1, 2)).all()


def every_op(a):
    ties = [
        (linalg.eigh(a, ties=t), linalg.svd(a[:, :2], ties=t)) for t in ("drop", "nan", "split")
    ]
    return [
        *ties,
        *(f(a) for f in (linalg.eigvalsh, linalg.svdvals, linalg.logmh, linalg.sqrtmh)),
        linalg.eigh(a, b=a),
        linalg.svd(a, hermitian=True),
        linalg.polar(a[:2]),
        linalg.polar(a.real, proper=True),
        linalg.powmh(a, 2),
        linalg.projector(a, 1),
        linalg.low_rank(a, 1),
        *(f(lambda w: lax.complex(w, w * w), a) for f in (linalg.funmh, linalg.trace_funmh)),
    ]


def total(a):
    return sum(y.real.sum() for y in jax.tree.leaves(every_op(a)))


@slow
def test_strict_promotion():
    a = jax.ShapeDtypeStruct((3, 3), np.complex64)
    with jax.numpy_dtype_promotion("strict"):
        _, change = jax.eval_shape(lambda a: jax.jvp(jax.grad(total), (a,), (a,)), a)
    assert change.dtype == a.dtype


@slow
def test_an_infinite_entry_gives_nan():
    a = np.eye(3)
    a[1, 0] = np.inf
    assert all(np.isnan(y).all() for y in jax.tree.leaves(jax.jit(every_op)(a)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "call", "arguments"),
    [
        ("eigvalsh", lambda f, a: f(a, b=a), ["a", "b"]),
        ("svdvals", lambda f, a: f(a), ["a"]),
        ("sqrtmh", lambda f, a: f(a), ["a"]),
        ("powmh", lambda f, a: f(a, a[0, 0]), ["a", "params"]),
        ("trace_funmh", lambda f, a: f(jnp.exp, a), ["a"]),
        ("low_rank", lambda f, a: f(a, 1), ["a"]),
    ],
)
def test_explain_names_what_the_user_wrote(name, call, arguments):
    rule, *others = thunks.explain(lambda a: call(getattr(linalg, name), a).sum(), np.eye(2)).rules
    assert (rule.name, [*rule.cotangents]) == (name, arguments)
    assert [x.name for x in others] == ['ties="nan"'] * ("vals" in name)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda a: linalg.eigh(a, a), "eigh: UPLO is an array.*b="),
        (lambda a: linalg.eigh(a, b=a[:1, :1]), r"eigh: .*b has shape \(1, 1\)"),
        (lambda a: linalg.svdvals(a, ties="keep"), "svdvals: ties is 'keep'"),
        (lambda a: linalg.svd(a, subset_by_index=(1, 3)), "svd: subset_by_index"),
        (lambda a: linalg.polar(a[:1], proper=True), "polar: proper.*real square"),
        (lambda a: linalg.projector(a, 3), "projector: k is 3"),
        (lambda a: linalg.low_rank(a, 0.5), "low_rank: k is 0.5"),
        (lambda a: linalg.low_rank(a, -1), "low_rank: k is -1"),
        (lambda a: linalg.Spectral(a[0]), "Spectral: a has shape"),
        (lambda a: linalg.Spectral(a).apply(a), "Spectral.apply: `f` must be a function"),
        (lambda a: linalg.trace_funmh(a, jnp.exp), r"Write trace_funmh\(f, a\)"),
        (lambda a: linalg.sqrtmh(a, rtol=a[0]), r"sqrtmh: rtol has shape \(2,\)"),
    ],
)
def test_bad_input(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(attempt, np.ones((2, 2)))


@slow
def test_a_polar_factor_that_is_not_unique_has_no_derivative():
    a = np.outer([1.0, 2, 2], [3.0, 4]) / 15

    def gradients(a):
        return [jax.grad(lambda a, i=i: (linalg.polar(a)[i] ** 2).sum())(a) for i in range(2)]

    of_u, of_p = jax.jit(gradients)(a)
    assert np.isnan(of_u).all()
    assert_close(of_p, 2 * a)
