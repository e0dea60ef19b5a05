import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from jax import lax

import thunks
from tests.helpers import assert_close, normal
from thunks import implicit


def newton(a):
    def step(x):
        return x - (x**3 - a) / (3 * x**2)

    return lax.while_loop(lambda x: abs(x**3 - a) > 1e-14 * a, step, jnp.asarray(a))


def brent(a):
    def host(a):
        return np.float64(scipy.optimize.brentq(lambda x: x**3 - float(a), 0, 10, xtol=1e-15))

    return jax.pure_callback(host, jax.ShapeDtypeStruct((), float), a, vmap_method="sequential")


@pytest.mark.slow
@pytest.mark.parametrize("solve", [newton, brent])
@pytest.mark.parametrize("modes", ["r", "f", "rr", "fr", "rf", "ff", "rfr"])
def test_any_order_in_any_mode(solve, modes):
    f = implicit(solve, lambda x, a: x**3 - a)
    for mode in modes:
        f = {"r": jax.grad, "f": jax.jacfwd}[mode](f)
    a, order = np.array([8.0, 0.5]), len(modes)
    assert_close(jax.jit(jax.vmap(f))(a), np.prod(1 / 3 - np.arange(order)) * a ** (1 / 3 - order))


@pytest.mark.slow
def test_eagerly_and_inside_a_loop():
    f = implicit(newton, lambda x, a: x**3 - a)
    assert_close(jax.grad(f)(8.0), 1 / 12)
    ninth_root = functools.partial(lax.fori_loop, 0, 2, lambda _, a: f(a))
    assert_close(jax.grad(jax.grad(ninth_root))(1.0), -8 / 81)


@pytest.mark.slow
def test_pytrees_complex_numbers_and_a_count_of_steps(rng):
    def plain(p, b):
        z = (b - p["k"] * b.conj()) / (1 - p["k"] ** 2)  # solves z + k conj(z) = b
        return {"z": z, "s": abs(z).sum() * p["c"], "steps": 3}

    def residual(x, p, b):
        return x["z"] + p["k"] * x["z"].conj() - b, x["s"] - abs(x["z"]).sum() * p["c"]

    def derivatives(f):
        def loss(k, c, re):
            x = f({"k": k, "c": c}, re + 1j * re**2)
            return x["s"] * x["z"].imag.sum()

        return jax.jit(jax.hessian(loss, (0, 1, 2)))(0.3, 2.0, re)

    re = normal(rng, 2)
    ours = implicit(lambda *args: lax.stop_gradient(plain(*args)), residual)
    for got, expected in zip(*(jax.tree.leaves(derivatives(f)) for f in (ours, plain))):
        np.testing.assert_allclose(got, expected, rtol=1e-11, atol=1e-13)


@pytest.mark.slow
def test_one_adjoint_solve_and_only_the_wanted_cotangents(rng):
    def gmres(matvec, b):
        jax.debug.callback(lambda: solves.append(1))
        return jax.scipy.sparse.linalg.gmres(matvec, b, tol=1e-14)[0]

    def residual(x, a, b, c):
        return a @ x - b - jnp.sin(c)

    def solve(a, b, c):
        return jax.pure_callback(lambda a, b, c: np.linalg.solve(a, b + np.sin(c)), b, a, b, c)

    a = np.eye(3) + normal(rng, (3, 3)) / 4
    args = a, *normal(rng, (2, 3))
    f, dr = implicit(solve, residual, linear_solve=gmres), np.linalg.solve(a.T, np.ones(3))
    for argnums in (1,), (0, 1, 2):
        gradient, solves = jax.grad(lambda *args: f(*args).sum(), argnums), []
        assert_close(jax.jit(gradient)(*args)[argnums.index(1)], dr)
        jax.effects_barrier()
        assert len(solves) == 1
        assert ("cos" in str(jax.make_jaxpr(gradient)(*args))) == (2 in argnums)


def test_options_reach_the_residual_and_the_linear_solver():
    def linear_solve(matvec, b, *, a, transpose):
        return jnp.linalg.solve(a.T if transpose else a, b)

    f = implicit(
        lambda b, *, a: jnp.linalg.solve(a, b),
        lambda x, b, *, a: a @ x - b,
        linear_solve=linear_solve,
    )
    a = np.array([[2.0, 1.0], [0.0, 1.0]])
    for jacobian in jax.jacrev, jax.jacfwd:
        assert_close(jax.jit(jacobian(f))(np.ones(2), a=a), np.linalg.inv(a))


def test_bad_input():
    with pytest.raises(TypeError, match="implicit: `residual` must be a function, got float"):
        implicit(newton, 0.0)
    f = implicit(newton, lambda x, a: jnp.stack([x, a]))
    with pytest.raises(
        ValueError, match=r"newton: the residual has 2 real numbers.*solution has 1"
    ):
        jax.grad(f)(8.0)


def test_explain_names_the_solver():
    f = implicit(newton, lambda x, a: x**3 - a, name="cube_root")
    assert "cube_root" in str(thunks.explain(f, 8.0))


def gmres(matvec, b):
    return jax.scipy.sparse.linalg.gmres(matvec, b)[0]


modes = pytest.mark.parametrize("d", [jax.jacrev, jax.jacfwd])
solvers = pytest.mark.parametrize("linear_solve", [None, gmres], ids=["dense", "gmres"])


@pytest.mark.slow
@modes
def test_aux_has_no_derivative(d):
    f = implicit(
        lambda a: (jnp.cbrt(a), {"error": a, "steps": 3}), lambda x, a: x**3 - a, has_aux=True
    )
    assert f(8.0)[1] == {"error": 8, "steps": 3}
    assert_close(jax.jit(d(lambda a: f(a)[0] + f(a)[1]["error"]))(8.0), 1 / 12)
    with pytest.raises(TypeError, match=r"cbrt: with has_aux=True .*`return x, aux`"):
        d(implicit(jnp.cbrt, lambda x, a: x**3 - a, has_aux=True))(8.0)


@pytest.mark.slow
@modes
def test_what_is_no_root_has_no_derivative(d):
    f = implicit(lambda a: a, lambda x, a: x - a**2, name="stuck")
    with pytest.raises(ValueError, match=r"stuck: .*no root.* 6\. .*check=False"):
        d(f)(3.0)
    assert np.isnan(jax.jit(d(f))(3.0))
    assert jax.jit(d(implicit(lambda a: a, lambda x, a: x - a**2, check=False)))(3.0) == 6


@solvers
def test_a_usual_tolerance_passes_at_any_scale(linear_solve):
    @jax.jit
    def slope(x, a, scale, linear):
        def residual(x, a):
            return scale * (linear * x + x**3 - a)

        return jax.grad(implicit(lambda a: x, residual, linear_solve=linear_solve))(a)

    for scale in 1e-9, 1.0, 1e9:
        for root, error, linear in (2, 1e-3, 0), (1e6, 10, 0), (1e-6, 1e-10, 0), (0, 1e-5, 1):
            got = slope(root + error, float(linear * root + root**3), scale, linear)
            slope_in_x = linear + 3 * root**2
            if not (linear_solve and scale * slope_in_x < 1e-15 and np.isnan(got)):  # gmres gave up
                np.testing.assert_allclose(got, 1 / slope_in_x, 2e-3)
        for x, a in (2.5, 8.0), (0.0, 8.0), (3e-6, 1e-18), (np.nan, 8.0), (np.inf, 8.0):
            assert np.isnan(slope(x, a, scale, 0))


def test_a_huge_leaf_hides_no_wrong_small_one():
    @jax.jit
    def slope(x):
        def residual(x, a):
            return x[0] - 1e6 * a, x[1] ** 3 - a, x[2] - x[1], x[3] + x[3] ** 3

        return jax.grad(lambda a: implicit(lambda a: x, residual)(a)[1])(8.0)

    # The third equation's terms cancel, and the last unknown's root is zero.
    for x in (8e6, 2.0, 2.0, 0.0), (8e6 + 100, 2.001, 1.999, 1e-5):
        np.testing.assert_allclose(slope(x), 1 / 12, 2e-3)
    for x in (8e6, 3.0, 3.0, 0.0), (8e6, 2.0, 3.0, 0.0), (8e6, 2.0, 2.0, 0.1):
        assert np.isnan(slope(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "dtype"), [(jax.jacrev, np.float64), (jax.jacfwd, np.float32), (jax.jacrev, np.complex64)]
)
@pytest.mark.parametrize(
    ("second", "root", "slope", "wrong"),
    [
        (lambda x, a: x[1] ** 3 - a, 2.0, 1 / 12, 1e-3),
        (lambda x, a: 1e9 * x[1] ** 3 - a, 2e-3, 1 / 12e3, 1e-3),
        (lambda x, a: x[1] ** 3 - x[0] / 1.25e7, 2.0, 1 / 12, 1.0),
        (lambda x, a: a * x[1] - 1, 1 / 8, -1 / 64, 1e-3),
    ],
    ids=["curved", "tiny", "coupled", "straight"],
)
def test_a_huge_entry_hides_no_wrong_small_one(d, dtype, second, root, slope, wrong):
    def derivative(x):
        f = implicit(lambda a: x, lambda x, a: jnp.stack([x[0] - 1.25e7 * a, second(x, a)]))
        return d(lambda a: f(a)[1].real)(dtype(8).real)

    xs = np.array([[1e8, root], [1e8, wrong]], dtype)
    got = jax.jit(jax.vmap(derivative))(xs)
    np.testing.assert_allclose(got[0], slope, 1e-5)
    assert np.isnan(got[1])
    if dtype is np.float64:
        with pytest.raises(ValueError, match="no root"):
            derivative(xs[1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_solver_that_measures_its_error_by_a_norm_passes(dtype):
    """The solution decays from a point source, so its small entries have no correct digits."""
    n = 60
    laplacian = (2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)).astype(dtype)

    @jax.jit
    def gradient(source, spread, tol):
        def times(x):
            return x + spread * (laplacian @ x)

        def solve(b):
            return jax.scipy.sparse.linalg.cg(times, b, tol=tol)[0]

        f = implicit(solve, lambda x, b: times(x) - b)
        return jax.grad(lambda b: f(b)[2])(jnp.zeros(n, dtype).at[0].set(source))

    for source, spread, tol in itertools.product([1, 1e3, 1e8], [1e-3, 1, 10], [1e-3, 1e-5]):
        expected = np.linalg.inv(np.eye(n) + spread * laplacian.astype(float))[2]
        got = gradient(*np.array([source, spread, tol], dtype))
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.slow
def test_independent_roots_near_zero_pass_at_a_usual_tolerance(rng):
    @jax.jit
    def gradient(root, error):
        f = implicit(lambda a: root + error, lambda x, a: x + jnp.tanh(x) - a)
        return jax.grad(lambda a: f(a).sum())(root + jnp.tanh(root))

    for scale in 1, 1e3, 1e8:
        root = scale * normal(rng, 200) * (np.arange(200) % 2)
        got = gradient(root, 1e-3 * normal(rng, 200))
        np.testing.assert_allclose(got, 1 / (2 - np.tanh(root) ** 2), 1e-2)


def test_a_failed_row_spoils_a_shared_gradient_only_if_it_is_used():
    f = implicit(lambda a, w: jnp.minimum(a * w, 5), lambda x, a, w: x - a * w)
    rows = jax.jit(jax.grad(lambda w, dy: dy @ jax.vmap(f, (0, None))(np.array([2.0, 9.0]), w)))
    assert rows(1.0, np.array([1.0, 0.0])) == 2
    assert np.isnan(rows(1.0, np.ones(2)))


def sinkhorn(pinned, **options):
    """The potentials, which are fixed only up to a constant unless the residual pins the first."""

    def sweep(g, cost):
        f = -jax.nn.logsumexp(g[None] - cost, 1)
        return -jax.nn.logsumexp(f[:, None] - cost, 0)

    def solve(cost):
        g = lax.fori_loop(0, 100, lambda _, g: sweep(g, cost), jnp.zeros_like(cost[0]))
        return g - g[0]

    def residual(g, cost):
        return g - sweep(g, cost) + pinned * g[0]

    return solve, implicit(solve, residual, name="sinkhorn", **options)


@pytest.mark.slow
@modes
@solvers
def test_a_singular_jacobian_is_loud(d, linear_solve, rng):
    @jax.jit
    def jacobians(cost, pinned):
        return [d(f)(cost) for f in sinkhorn(pinned, linear_solve=linear_solve)]

    for cost in normal(rng, (10, 4, 4)):
        expected, got = jacobians(cost, 1.0)
        np.testing.assert_allclose(got, expected, atol=1e-4 if linear_solve else 1e-12)
        assert np.isnan(jacobians(cost, 0.0)[1]).all()


@pytest.mark.slow
def test_eagerly_the_error_names_the_singular_jacobian(rng):
    with pytest.raises(ValueError, match=r"sinkhorn: .*Jacobian in x is singular"):
        jax.grad(lambda cost: sinkhorn(0.0)[1](cost)[1])(normal(rng, (4, 4), np.float32))


@modes
def test_badly_scaled_is_not_singular(d):
    rows, columns = np.float32([[1e-9], [1], [1e9]]), np.float32([1e6, 1e-6, 1])
    a = np.float32([[2, 1, 0], [1, 3, 1], [1, 0, 2]])
    inverse = np.linalg.inv(a) / columns[:, None]
    f = implicit(
        lambda b: inverse @ b, lambda x, b: (rows * a * columns[None]) @ x - rows[:, 0] * b
    )
    np.testing.assert_allclose(jax.jit(d(f))(np.ones(3, np.float32)), inverse, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("check", [True, False])
def test_an_iterative_solve_for_a_loss_of_any_size(check):
    f = implicit(jnp.cbrt, lambda x, a: x**3 - a, linear_solve=gmres, check=check)
    gradient = jax.jit(jax.grad(lambda a, scale: scale * f(a).sum()))
    for scale in np.float32([0, 1e-30, 1e-9, 1e30]):
        np.testing.assert_allclose(gradient(np.float32([1, 8]), scale), scale / [3, 12], 1e-5)


@modes
def test_a_linear_solve_that_failed_is_loud(d):
    f = implicit(jnp.cbrt, lambda x, a: x**3 - a, linear_solve=lambda matvec, b: b / 11)
    assert np.isnan(jax.jit(d(f))(8.0))


def test_too_many_unknowns_for_a_dense_jacobian():
    def gradient(count, **options):
        f = implicit(jnp.cbrt, lambda x, a: x**3 - a, **options)
        return jax.eval_shape(jax.grad(lambda a: f(a).sum()), np.ones(count))

    assert gradient(10_000).shape == gradient(10_000, linear_solve=gmres).shape
    assert gradient(20_000, linear_solve=gmres).shape == (20_000,)
    with pytest.raises(ValueError, match=r"cbrt: .*10,001 .*at most 10,000.*linear_solve"):
        gradient(10_001)


@pytest.mark.slow
@pytest.mark.parametrize("solve", [None, lambda matvec, b: b / matvec(b * 0 + 1)])
def test_inside_shard_map(solve):
    f = implicit(lambda a, w: jnp.cbrt(a * w), lambda x, a, w: x**3 - a * w, linear_solve=solve)
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    a = np.array([1.0, 8.0])
    for d in jax.grad, jax.jacfwd:
        assert_close(jax.jit(d(jax.grad(lambda w: mapped(a, w).sum())))(1.0), -2 / 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision(dtype):
    f = implicit(jnp.cbrt, lambda x, a: x**3 - a)
    got = jax.jit(jax.grad(lambda a: f(a).sum()))(jnp.array([2, 9], dtype))
    np.testing.assert_allclose(got.astype(float), np.array([2, 9]) ** (-2 / 3) / 3, 0.03)
