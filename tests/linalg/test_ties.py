"""What `ties=` gives for losses that use a tie, and which values count as tied."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg as sl
from jax.scipy.special import entr

import thunks
from tests.helpers import adjoint, assert_close, normal
from thunks import linalg

slow = pytest.mark.slow


def pair(i, j):
    return np.outer(np.eye(3)[i], np.eye(3)[j]) + np.outer(np.eye(3)[j], np.eye(3)[i])


def truncation(a, ties):
    u, s, vh = linalg.svd(a, ties=ties)
    return (u[:, :2] * s[None, :2]) @ vh[:2]


def by_eigh(f, a, ties):
    w, v = linalg.eigh(a, ties=ties)
    return (v * f(w)[None]) @ v.T


def lowest_two(a, ties):
    v = linalg.eigh(a, ties=ties).eigenvectors[:, :2]
    return v @ v.T


def hencky(f, ties):
    return (jnp.log(linalg.svdvals(f, ties=ties)) ** 2).sum()


E01 = np.outer(np.eye(3)[0], np.eye(3)[1])

# The loss through a decomposition and through an exact op, a diagonal and a direction, the order,
# and the derivative. A matrix stands for its entry (0, 1), or in "projector" (1, 2).
CASES = {
    "truncation": (truncation, lambda a: linalg.low_rank(a, 2), [3, 3, 1], E01, 1, 1),
    "root": (functools.partial(by_eigh, jnp.sqrt), linalg.sqrtmh, [9, 9, 9], E01, 1, 1 / 12),
    "log at its zero": (functools.partial(by_eigh, jnp.log), linalg.logmh, [1, 1, 1], E01, 1, 0.5),
    "logdet": (
        lambda a, ties: jnp.log(linalg.eigvalsh(a, ties=ties)).sum(),
        lambda a: linalg.trace_funmh(jnp.log, a),
        [2, 2, 2], pair(0, 1), 2, -0.5,
    ),
    "shear": (
        hencky, lambda f: linalg.trace_funmh(lambda w: jnp.log(w) ** 2 / 4, f.T @ f),
        [1, 1, 1], E01, 2, 1,
    ),
    "projector": (
        lowest_two, lambda a: linalg.projector(a, 2), [1, 1, 3], pair(0, 1) + pair(0, 2), 2, -0.5,
    ),
    "entropy": (
        lambda a, ties: entr(linalg.eigvalsh(a, ties=ties)).sum(),
        lambda a: linalg.trace_funmh(entr, a, rtol=1e-12),
        [0.25, 0.75, 0], np.diag([1.0, -1, 0]), 1, np.log(3),
    ),
}  # fmt: skip


def forward(f):
    return lambda t: jax.jvp(f, (t,), (1.0,))[1]


def derivatives(name, f, modes, rng):
    """In the given basis and in a rotated one. `modes` go from the innermost derivative out."""
    *_, w, direction, order, _ = CASES[name]

    def derivative(q):
        def loss(t):
            y = f(q @ (np.diag(w) + t * direction) @ q.T)
            return (q.T @ y @ q)[(1, 2) if name == "projector" else (0, 1)] if y.ndim else y

        return functools.reduce(lambda g, mode: mode(g), modes[:order], loss)(0.0)

    return np.array([*map(jax.jit(derivative), [np.eye(3), np.linalg.qr(normal(rng, (3, 3)))[0]])])


def cases(*quick):
    return [name if name in quick else pytest.param(name, marks=slow) for name in CASES]


@pytest.mark.slow
@pytest.mark.parametrize("name", cases("truncation", "entropy"))
def test_an_exact_op_is_right(name, rng):
    got = derivatives(name, CASES[name][1], [jax.grad, forward], rng)
    assert_close(got, [CASES[name][-1]] * 2)


@pytest.mark.parametrize("name", cases("root"))
def test_split_is_nearly_right(name, rng):
    f = functools.partial(CASES[name][0], ties="split")
    assert_close(derivatives(name, f, [jax.grad, forward], rng), [CASES[name][-1]] * 2, 2e-4)


@pytest.mark.parametrize("name", cases("log at its zero"))
def test_nan_is_never_wrong(name, rng):
    got = derivatives(name, functools.partial(CASES[name][0], ties="nan"), [jax.grad, forward], rng)
    assert (np.isnan(got) | (abs(got - CASES[name][-1]) < 1e-10)).all()


@slow
@pytest.mark.parametrize("name", ["log at its zero", "shear"])
def test_nan_where_the_cotangents_happen_to_vanish(name, rng):
    f = functools.partial(CASES[name][0], ties="nan")
    modes = [jax.grad] * 2 if name == "shear" else [forward]
    assert np.isnan(derivatives(name, f, modes, rng)).all()


@slow
def test_nan_spares_what_does_not_need_the_tie():
    def losses(t):
        a = np.diag([2.0, 2, 5]) + t * (pair(0, 1) + pair(0, 2))
        (w, v), (u, s, _) = linalg.eigh(a, ties="nan"), linalg.svd(a, ties="nan")
        return w[2] * v[0, 2] * v[2, 2] + s[0] * u[0, 0] * u[2, 0], linalg.eigvalsh(a, ties="nan")

    @jax.jit
    def run(t):
        top, determinant = (lambda t: losses(t)[0]), (lambda t: losses(t)[1].prod() * (1 + t))
        return (
            jax.grad(top)(t),
            jax.grad(determinant)(t),
            forward(jax.grad(lambda t: losses(t)[1][2]))(t),
        )

    assert_close(run(0.0), [10 / 3, 20, 2 / 3])


@slow
def test_nan_reaches_the_third_derivative_of_a_linear_loss():
    def energy(t):
        a = np.diag([1.0, 1, 3]) + t * (pair(0, 1) + pair(0, 2) + pair(1, 2))
        return linalg.eigvalsh(a, ties="nan")[:2].sum()

    second = forward(jax.grad(energy))
    got = jax.jit(lambda t: jax.jvp(second, (t,), (1.0,)))(0.0)
    assert_close(got[0], -2.0)
    assert np.isnan(got[1])


@pytest.mark.parametrize("ties", ["nan", "SPLIT"])
def test_values_do_not_depend_on_ties(ties):
    a = np.diag([2.0, 2, 0])
    got, expected = jax.jit(
        lambda a: [(linalg.eigh(a, ties=t), linalg.svd(a, ties=t)) for t in (ties, "drop")]
    )(a)
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.parametrize(
    "op", ["eigh", pytest.param("svd", marks=slow), pytest.param("polar", marks=slow)]
)
def test_the_small_values_of_a_graded_matrix_are_not_tied(op):
    losses = {
        "eigh": lambda a: linalg.eigh(a).eigenvectors[:2, 0].prod(),
        "svd": lambda a: linalg.svd(a).U[:2, 2].prod(),
        "polar": lambda a: linalg.polar(a)[0][0, 1],
    }
    direction = np.float32(-3 * E01 if op == "polar" else pair(0, 1))
    slope = jax.jit(lambda a: (jax.grad(losses[op])(a) * direction).sum())
    for top in 1e6, 1e12:
        assert_close(slope(np.diag(np.float32([1, 2, top]))), -1.0, 1e-6)


@slow
def test_a_tie_that_a_larger_block_has_blurred(rng):
    """Two rows of zeros are an exact null space, where LAPACK finds noise of the others' size."""
    x, c = normal(rng, (8, 8)), normal(rng, (8, 8))
    x[[2, 5]] = 0

    def by_vectors(a):
        v = linalg.eigh(a, ties="drop").eigenvectors[:, :2]
        return (v @ v.T * c).sum()

    p, pinv = np.diag(1.0 * ~x.any(1)), np.linalg.pinv(x @ x.T)
    half = p @ (c + c.T) @ pinv / 2
    assert_close(jax.jit(jax.grad(by_vectors))(x @ x.T), -half - half.T, 1e-9)


@slow
def test_split_hardly_moves_a_dense_spectrum(rng):
    a = normal(rng, (200, 200), np.float32)
    value, _ = jax.jit(lambda a: jax.vjp(lambda a: linalg.eigvalsh(a, ties="split"), a))(a)
    assert_close(value, np.linalg.eigvalsh(a + a.T) / 2, 1e-2)


def covariances(x):
    return x.mT @ x / x.shape[-2]


def hermitian_function(f, a, module=linalg):
    w, v = module.eigh(a)
    return (v * f(w)[..., None, :]) @ v.mT.conj()


def gradient_of_function(f, slope, a, c):
    """Of Re sum(c * f(a)), by Daleckii and Krein's formula in double precision."""
    w, v = np.linalg.eigh(a.astype(np.promote_types(a.dtype, float)))
    x, y = w[..., None], w[..., None, :]
    is_near = abs(x - y) <= 1e-7 * (abs(x) + abs(y)) + 1e-14
    table = np.where(is_near, slope((x + y) / 2), (f(x) - f(y)) / np.where(is_near, 1, x - y))
    g = v @ (table * (adjoint(v) @ c.conj() @ v)) @ adjoint(v)
    return (g + adjoint(g)).conj() / 2


def rotated(rng, w, count, dtype=float):
    q = np.linalg.qr(normal(rng, (count, len(w), len(w)), np.promote_types(dtype, float)))[0]
    return (q * np.array(w) @ adjoint(q)).astype(dtype)


def errors_of(got, expected):
    """Relative, for each of a batch."""
    got, expected = (np.reshape(x, (len(x), -1)) for x in (got, expected))
    return np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("op", ["eigh", pytest.param("svd", marks=slow)])
def test_graded_covariances_have_no_false_ties(op, rng):
    a = covariances(normal(rng, (200, 200, 5)) * [1, 1.5, 2, 3, 1000]).astype(np.float32)

    def loss(module, a):
        v = module.eigh(a)[1][..., 0] if op == "eigh" else module.svd(a)[0][..., -1]
        return (v[:, 0] * v[:, 1]).sum()

    ours, plain = (jax.jit(jax.grad(functools.partial(loss, m))) for m in (linalg, jnp.linalg))
    exact = plain(a.astype(float))
    got, jaxs = errors_of(ours(a), exact), errors_of(plain(a), exact)
    # Two builds of LAPACK round each draw differently, so only the errors' spread compares.
    levels = [0.5, 0.9, 1]
    assert (np.quantile(got, levels) <= 2 * np.quantile(jaxs, levels) + 1e-3).all()
    assert (got < 0.5).mean() > 0.95


@slow
@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_the_small_values_of_an_ill_conditioned_matrix(op, rng):
    """Their gaps are under their errors, but the quotients by those gaps have digits."""
    a, c = rotated(rng, np.geomspace(1e-5, 1, 100), 2, np.float32), normal(rng, (2, 100, 100))

    def loss(a):
        if op == "eigh":
            return (hermitian_function(jnp.sqrt, a) * np.float32(c)).sum()
        u, s, vh = linalg.svd((a + a.mT) / 2)
        return ((u * jnp.sqrt(s)[:, None]) @ vh * np.float32(c)).sum()

    expected = gradient_of_function(np.sqrt, lambda w: 0.5 / np.sqrt(w), a, c)
    assert errors_of(jax.jit(jax.grad(loss))(a), expected).max() < 5e-3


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
    a, e = rotated(rng, [1, 1 + 1e-6, 2, 3, 4], 20, dtype), normal(rng, (20, 5, 5), dtype)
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
def test_split_at_a_triple_tie():
    a, e = np.eye(4) + 1, np.diag([1.0, 2, 3, 4])

    def root(t):
        return by_eigh(jnp.sqrt, a + t * e, "split")[0, 1]

    # The root X solves X Ẋ + Ẋ X = E, and X Ẍ + Ẍ X = -2 Ẋ².
    x = sl.sqrtm(a)
    dx = sl.solve_sylvester(x, x, e)
    expected = sl.solve_sylvester(x, x, -2 * dx @ dx)[0, 1]
    assert abs(jax.jit(forward(jax.grad(root)))(0.0) - expected) < 5e-5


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
