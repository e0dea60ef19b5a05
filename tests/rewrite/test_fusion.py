"""The body of a loop over small matrices is one native call, with JAX's answers."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
import scipy.stats
from jax import lax
from jax.scipy.stats import multivariate_normal
from jax.sharding import AxisType

import thunks
from tests.helpers import assert_close, mostly_slow, normal, positive_definite
from tests.kernels.backends import each_width, native_calls, needs_native
from tests.rewrite.helpers import decisions, scalar
from thunks import _jaxprs as jaxprs
from thunks import with_rules
from thunks._rewrite.fusion import _choice

pytestmark = needs_native
la = jnp.linalg


@pytest.fixture
def however_short(monkeypatch):
    monkeypatch.setattr(_choice, "FEWEST_CALLS", 1)


def kalman(f, q, ys):
    """The likelihood of noisy observations of the whole state."""

    def step(state, y):
        mean, p = state
        s = p + jnp.eye(len(y), dtype=y.dtype)
        gain = jsl.cho_solve((la.cholesky(s), True), p).T
        state = f @ (mean + gain @ (y - mean)), f @ (p - gain @ p) @ f.T + q
        return state, multivariate_normal.logpdf(y, mean, s)

    return lax.scan(step, (jnp.zeros_like(ys[0]), q), ys)[1].sum()


def model(rng, n=3, batch=(), dtype=float):
    f, ys = (normal(rng, (*batch, rows, n), dtype) for rows in (n, 4))
    return f / n, positive_definite(rng, (*batch, n, n), dtype), ys


def assert_same(transform, f, *args, tolerance=1e-11):
    """Returns the native calls."""
    lowered = jax.jit(transform(with_rules(f))).lower(*args)
    ours, theirs = lowered.compile()(*args), jax.jit(transform(f))(*args)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    jax.tree.map(partial(assert_close, tolerance=tolerance), ours, theirs)
    return native_calls(lowered)


def gradient(f):
    return lambda *xs: jax.value_and_grad(lambda xs: scalar(f(*xs)))(xs)


def test_a_filter_is_one_call_each_way_and_gives_the_joint_density(rng):
    f, q, ys = model(rng)
    powers = [
        [np.linalg.matrix_power(f, abs(i - j)) * (i >= j) for j in range(4)] for i in range(4)
    ]

    def exact(f, q, spread=np.block(powers)):  # noqa: B008
        cov = spread @ np.kron(np.eye(4), q) @ spread.T + np.eye(12)
        return scipy.stats.multivariate_normal.logpdf(ys.ravel(), cov=cov)

    lowered = jax.jit(jax.value_and_grad(with_rules(kalman), 1)).lower(f, q, ys)
    assert native_calls(lowered) == ["fused"] * 2 and "lapack" not in lowered.as_text()
    compiled, e = lowered.compile(), positive_definite(rng, (3, 3))
    for _ in each_width():
        value, dq = compiled(f, q, ys)
        assert_close(value, exact(f, q))
        assert_close((dq * e).sum(), (exact(f, q + 1e-5 * e) - exact(f, q - 1e-5 * e)) / 2e-5, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "batch", "dtype"),
    [(1, 5, "f8"), (7, 19, "f4"), (9, 11, "f8"), (19, 3, "f4"), (33, 5, "f8"), (64, 2, "f8")],
)
def test_each_size_batch_and_width(n, batch, dtype, rng):
    args = model(rng, n, (batch,), np.dtype(dtype))
    ours, theirs = (jax.jit(jax.vmap(gradient(f))) for f in (with_rules(kalman), kalman))
    assert set(native_calls(ours.lower(*args))) == {"fused"}
    tolerance = 300 * np.finfo(dtype).eps
    for _ in each_width():
        jax.tree.map(partial(assert_close, tolerance=tolerance), ours(*args), theirs(*args))


def stacked(x, axis=0, count=5):
    return jnp.stack([x * (1 + i / 9) for i in range(count)], axis)


def of_q(transform):
    return lambda g: lambda f, q, ys: transform(lambda q: g(f, q, ys))(q)


def over(*axes):
    """A `vmap`, with the batch made inside."""

    def transform(g):
        def mapped(*xs):
            return jax.vmap(g, axes)(*(x if i is None else stacked(x, i) for x, i in zip(xs, axes)))

        return mapped

    return transform


TRANSFORMS = {
    "jvp": lambda g: lambda *xs: jax.jvp(g, xs, xs),
    "jacfwd": of_q(jax.jacfwd),
    "hessian": of_q(jax.hessian),
    "reverse twice": lambda g: gradient(gradient(g)),
    "checkpoint": lambda g: gradient(jax.checkpoint(g)),
    "shared model": lambda g: gradient(over(None, None, 0)(g)),
    "shared model, each gradient": lambda g: over(None, None, 1)(gradient(g)),
    "shared data": lambda g: gradient(over(2, None, None)(g)),
    "nested vmap": lambda g: gradient(over(0, None, None)(over(None, 0, None)(g))),
    "nested, shared outside": lambda g: gradient(over(None, None, 0)(over(0, 0, None)(g))),
    "empty batch": lambda g: lambda f, q, ys: jax.vmap(lambda f: g(f, q, ys))(f[None][:0]).sum(),
    "lazy": lambda g: thunks.lazy(gradient(g)),
    "twice wrapped": lambda g: gradient(with_rules(g) if g is not kalman else g),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name, rng):
    calls = assert_same(TRANSFORMS[name], kalman, *model(rng))
    assert "fused" in calls or name == "empty batch"


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 2, None), (1, None, 1)])
def test_a_vmap_inside_the_wrapped_function(axes, rng):
    assert set(assert_same(gradient, over(*axes)(kalman), *model(rng))) == {"fused"}


@pytest.mark.slow
@pytest.mark.usefixtures("however_short")
@pytest.mark.parametrize("is_inside", [True, False])
def test_the_data_are_not_stored_for_each_step(is_inside):
    def f(a, ys):
        def step(a, t):
            return a + 1, jsl.solve_triangular(la.cholesky(a), ys[t]).sum()

        return lax.scan(step, a, jnp.arange(len(ys)))[1].sum()

    g = with_rules(jax.vmap(f)) if is_inside else jax.vmap(with_rules(f), (0, 1))
    args = np.ones((5, 3, 3)), np.ones((5, 2000, 3) if is_inside else (2000, 5, 3))
    lowered = jax.jit(jax.grad(lambda *xs: g(*xs).sum())).lower(*args)
    assert "fused" in native_calls(lowered)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 20 * args[1].nbytes


# Each has a batch of 3 matrices of 3 x 3, so a shape does not tell which axis is the batch's.
APART = {
    "transposed": lambda a, b: (a.transpose(1, 0, 2) * 2).reshape(1, 3, 3, 3, 1)[0, 1:, :, ::2],
    "products": lambda a, b: (jnp.einsum("bij,bj->bi", a, b), jnp.concatenate([a, a], 2).sum(1)),
    "diagonal": lambda a, b: a.diagonal(0, 1, 2) - b,
}
MIXED = {
    "summed": lambda a, b: a.sum(0),
    "outer": lambda a, b: a * b[None],
    "contracted": lambda a, b: b @ b,
    "crossed": lambda a, b: b @ b.T,
    "counted": lambda a, b: b * jnp.arange(3.0)[:, None],
    "sliced": lambda a, b: a[1:],
    "joined": lambda a, b: jnp.concatenate([a, a]),
    "reshaped": lambda a, b: a.reshape(9, 3),
    "factorized": lambda a, b: jsl.solve_triangular(b + 4 * jnp.eye(3), b),
    "gathered": lambda a, b: b.diagonal(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", APART | MIXED)
@pytest.mark.usefixtures("however_short")
def test_only_a_batch_whose_elements_stay_apart_is_fused(name, rng):
    def f(a, b):
        def step(carry, _):
            return (carry[0] + 1, 2 * carry[1]), (
                la.cholesky(carry[0]),
                (APART | MIXED)[name](*carry),
            )

        return lax.scan(step, (a, b), length=2)[1]

    args = positive_definite(rng, (3, 3, 3)), normal(rng, (3, 3))
    assert ("scan" in decisions(with_rules(f), *args)[0]) == (name in APART)
    if name in APART:
        assert_same(lambda g: g, f, *args)


def in_loop(g):
    """`g(a, b)` in each step, where `a` is positive definite and `b` is tall."""

    def step(carry, _):
        a, b = carry
        l = la.cholesky(a)
        return (a + l @ l.T / 3, b * 1.25), g(a, b)

    return lambda a, b: lax.scan(step, (a, b), length=2)[1]


def every_solve(a, b):
    return [
        lax.linalg.triangular_solve(
            a + jnp.tri(5, k=-1),
            b if left else b.T,
            left_side=left,
            lower=lower,
            transpose_a=transpose,
            unit_diagonal=left == lower != transpose,
        )
        for left, lower, transpose in np.ndindex(2, 2, 2)
        for left, lower, transpose in [map(bool, (left, lower, transpose))]
    ]


@jax.custom_vjp
def halved_gradient(a):
    return a * a


halved_gradient.defvjp(lambda a: (a * a, a), lambda a, dy: (a * dy,))

# What the interpreter runs whole, and then what it shares with XLA.
WHOLE = {
    "solves": every_solve,
    "moves": lambda a, b: (
        jnp.block([[a, b], [b.T, jnp.eye(3)]])[::-2, 1:] * 2,
        lax.pad(b, a[0, 1], [(2, -1, 1), (-1, 3, 2)]),
        [x + 1 for x in jnp.split(b.reshape(3, 5), [1, 4], 1)],
        jnp.stack([*b.T], 1) - b[:1] * b[:, 1:2],
        lax.reshape(b, (15,), (1, 0)) * 3,
        jnp.triu(a, 1) + jnp.diag(jnp.diag(a)),
    ),
    "indices": lambda a, b: (
        a.at[np.array([3, 0]), np.array([1, 1])].set(b[0, :2]),
        a.at[np.array([4, 2])].add(b.T[1:]),
        b.at[np.array([1, 7, 1])].get(mode="fill", fill_value=3.0)[:2],
    ),
    "arithmetic": lambda a, b: (
        jnp.sqrt(abs(b)) * b**3 / b**-2 - b**0,
        jnp.log(abs(b)) + jnp.exp(-b) * jnp.sin(b) / (2 + jnp.cos(b)) + jnp.tanh(b),
        jnp.maximum(b, 0.1) + jnp.minimum(b, b[0, 0] / 2) + jnp.square(b),
        [
            jnp.where(m, b, -b) + m
            for m in (b > 0, b >= b[0, 0], b < 0, b <= 1, b == b[1, 1], b != 0)
        ],
        b > 0,
    ),
    "products": lambda a, b: (
        (a @ b[:, 0], b[:, 0] @ a, b[0] @ b[1], jnp.outer(b[0], a[0]), b.T @ a.T),
        jnp.tensordot(a[:, :, None] * b[:, None], b, ((2, 0), (1, 0))),
        (b.sum(), b.sum(0), b.sum(1), (a[:, :, None] * b[None]).sum((0, 2))),
        jnp.einsum("bij,bjk->bik", a[None], b[None]),
    ),
    "qr": lambda a, b: (*la.qr(a @ b), la.qr(b.T, mode="r"), la.qr(a[None], mode="r")),
    "a rule": lambda a, b: (halved_gradient(a), jax.nn.relu(b)),
}
SHARED = {
    "sorting": lambda a, b: a[jnp.argsort(b[:, 0])] @ jnp.cumsum(b, 0),
    "updates that meet": lambda a, b: a[np.array([1, 1, 2])].at[np.array([0, 0])].add(a[:2]),
    "another dtype": lambda a, b: (a > 1).sum(0) * (a @ a)[0] + (b > 0).astype("f4").sum(1),
    "a batch of products": lambda a, b: jnp.einsum("ij,ik->ijk", a, b).max(1),
    "nothing": lambda a, b: a[:, :0] @ b[:0] + b,
    "lu": lambda a, b: (la.solve(a + b[:, :1], b), la.inv(a), la.slogdet(a)[1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE | SHARED)
@pytest.mark.usefixtures("however_short")
def test_operations(name, rng):
    f = in_loop((WHOLE | SHARED)[name])
    args = positive_definite(rng, (5, 5)), normal(rng, (5, 3))
    calls = assert_same(lambda g: lambda *xs: (g(*xs), over(0, 0)(gradient(g))(*xs)), f, *args)
    assert "fused" in calls
    if name in WHOLE:
        assert native_calls(jax.jit(with_rules(f)).lower(*args)) == ["fused"]


@pytest.mark.slow
def test_a_matrix_that_fails_spoils_only_its_own_row(rng):
    f, q, ys = model(rng, batch=(9,))
    q[4], ys[6, 1, 0] = -9 * q[4], np.nan
    ours, theirs = (jax.jit(jax.vmap(g))(f, q, ys) for g in (with_rules(kalman), kalman))
    assert np.flatnonzero(np.isnan(ours)).tolist() == [4, 6]
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, equal_nan=True)


@pytest.mark.slow
@pytest.mark.usefixtures("however_short")
def test_one_triangle_has_no_gradient_in_the_other(rng):
    f = with_rules(in_loop(lambda a, b: jsl.cholesky(a + b, lower=True)))
    a = positive_definite(rng, (3, 3))
    db = jax.jit(jax.grad(lambda b: scalar(f(a, b))))(np.zeros((3, 3)))
    assert not np.triu(db, 1).any() and db[1, 0]


@pytest.mark.slow
@pytest.mark.usefixtures("however_short")
def test_a_loop_that_is_linear_in_part_of_its_carry_is_transposed(rng):
    def f(a, b):
        def step(carry, _):
            a, b = carry
            return (a @ a.T, jsl.solve_triangular(a, b)), None

        return lax.scan(step, (a, b), length=2)[0][1]

    @jax.custom_jvp
    def own(a, b):
        return f(a, b)

    own.defjvp(lambda xs, dxs: (own(*xs), 2 * f(xs[0], dxs[1])))
    assert "fused" in assert_same(gradient, own, positive_definite(rng, (3, 3)), np.ones(3))


@pytest.mark.slow
@pytest.mark.usefixtures("however_short")
def test_a_while_loop_an_eager_call_and_other_platforms(rng):
    def f(a):
        return lax.while_loop(lambda a: a[0, 0] < 9, lambda a: a + la.cholesky(a) @ a / 9, a)

    a = positive_definite(rng, (3, 3))
    assert assert_same(lambda g: g, f, a) == ["fused"]
    with jax.disable_jit():
        assert_close(with_rules(jax.jit(kalman))(*(args := model(rng))), kalman(*args))
    for platform in "cpu", "cuda":
        exported = jax.export.export(jax.jit(gradient(with_rules(kalman))), platforms=[platform])
        assert "@thunks_fused(" not in exported(*args).mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(kind, rng):
    args = model(rng, batch=(8,))
    expected = jax.jit(jax.vmap(kalman))(*args)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("i",), (kind,)), jax.P("i"))
    assert_close(jax.jit(jax.vmap(with_rules(kalman)))(*jax.device_put(args, sharding)), expected)


@pytest.mark.usefixtures("however_short")
def test_what_does_not_change_is_left_for_jax_to_hoist(rng):
    def f(cov, ys):
        return lax.map(lambda y: multivariate_normal.logpdf(y, 0 * y, cov), ys).sum()

    eqns = [*jaxprs.equations(jax.make_jaxpr(with_rules(f))(*model(rng)[1:]))]
    (call,) = (str(eqn.params["jaxpr"]) for eqn in eqns if eqn.primitive.name == "thunks_fused")
    assert "triangular_solve" in call and "cholesky" not in call


UNFUSED = {
    "large": lambda a, b: jnp.ones((65, 65)) * a[0, 0],
    "iterative": lambda a, b: la.eigvalsh(a),
    "a batch": lambda a, b: la.cholesky(jnp.stack([a, a])),
    "complex": lambda a, b: a * 1j,
    "an effect": lambda a, b: jax.debug.print("{}", a),
    "an inner loop": lambda a, b: lax.fori_loop(0, 99, lambda _, b: a @ b, b),
    "a checkpoint": lambda a, b: jax.checkpoint(jnp.sin)(a),
}


@pytest.mark.parametrize("name", mostly_slow(UNFUSED, "large", "an effect"))
@pytest.mark.usefixtures("however_short")
def test_what_is_costly_to_repeat_is_not_fused(name):
    args = np.eye(5), np.ones((5, 3))
    assert "scan" in decisions(with_rules(in_loop(lambda a, b: a)), *args)[0]
    assert "scan" not in decisions(with_rules(in_loop(UNFUSED[name])), *args)[0]


@pytest.mark.slow
def test_single_precision_mode_with_jaxs_checks_on(rng):
    with jax.enable_x64(False):
        args = jax.device_put(model(rng, dtype=np.float32))
        with jax.transfer_guard("disallow"), jax.debug_nans():
            lowered = jax.jit(gradient(with_rules(kalman))).lower(*args)
        assert native_calls(lowered) == ["fused"] * 2
        results = lowered.compile()(*args), jax.jit(gradient(kalman))(*args)
    jax.tree.map(partial(assert_close, tolerance=1e-5), *results)


def test_a_short_body_is_left_to_the_other_kernels():
    done = decisions(with_rules(in_loop(lambda a, b: a)), np.eye(5), np.ones(5))[0]
    assert set(done) == {"cholesky"}


def test_a_fused_body_factorizes_a_matrix_once(rng):
    eqns = jaxprs.equations(jax.make_jaxpr(with_rules(kalman))(*model(rng)))
    assert [eqn.primitive.name for eqn in eqns].count("cholesky") == 1


@pytest.mark.usefixtures("however_short")
@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.slow)], ids=["f8", "f4"]
)
def test_qr_keeps_its_care_at_deficient_rank(dtype, rng):
    """The gradient of |r|² is 2a at any rank, and an entry of r after a zero pivot has none."""

    def loss(a, weight):
        def step(total, _):
            r = la.qr(total * a, mode="r")
            return (r**2).sum() + weight * r[1, 1], None

        return lax.scan(step, jnp.ones((), dtype), length=1)[0]

    a, weights = normal(rng, (9, 4, 3), dtype), np.zeros(9, dtype)
    a[3:5, :, 0], weights[4] = 0, 1
    lowered = jax.jit(jax.vmap(jax.value_and_grad(with_rules(loss)))).lower(a, weights)
    assert set(native_calls(lowered)) == {"fused"}
    compiled = lowered.compile()
    for _ in each_width():
        da = np.asarray(compiled(a, weights)[1])
        assert np.isnan(da[4]).all()
        assert_close(np.delete(da, 4, 0), np.delete(2 * a, 4, 0), 30 * np.finfo(dtype).eps)
