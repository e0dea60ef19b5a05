import functools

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


@pytest.mark.parametrize("solve", [newton, brent])
@pytest.mark.parametrize("modes", ["r", "f", "rr", "fr", "rf", "ff", "rfr"])
def test_any_order_in_any_mode(solve, modes):
    f = implicit(solve, lambda x, a: x**3 - a)
    for mode in modes:
        f = {"r": jax.grad, "f": jax.jacfwd}[mode](f)
    a, order = np.array([8.0, 0.5]), len(modes)
    assert_close(jax.jit(jax.vmap(f))(a), np.prod(1 / 3 - np.arange(order)) * a ** (1 / 3 - order))


def test_eagerly_and_inside_a_loop():
    f = implicit(newton, lambda x, a: x**3 - a)
    assert_close(jax.grad(f)(8.0), 1 / 12)
    ninth_root = functools.partial(lax.fori_loop, 0, 2, lambda _, a: f(a))
    assert_close(jax.grad(jax.grad(ninth_root))(1.0), -8 / 81)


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
