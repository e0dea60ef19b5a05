"""Unchanged libraries."""

import importlib.util
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal

from tests.helpers import assert_close
from tests.kernels.backends import needs_native
from tests.rewrite.helpers import decisions
from thunks import explain, with_rules


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in_tinygp", "in_numpyro", "in_flowjax"])
def test_a_gaussian_process(name):
    from benchmarks.suites import rewrite

    f, args = getattr(rewrite, name), rewrite.regression(40)
    assert "cholesky" in decisions(with_rules(f), *args)[0]
    results = [jax.jit(jax.value_and_grad(g))(*args) for g in (with_rules(f), f)]
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-9), *results)


@pytest.mark.slow
def test_another_librarys_primitive_is_listed():
    import lineax

    def f(a):
        operator = lineax.MatrixLinearOperator(a, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, a[0], lineax.Cholesky()).value.sum()

    text = str(explain(with_rules(f), np.eye(32)))
    assert "does not look inside linear_solve" in text and "No thunks rule" not in text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["checkpointed", "bounded"])
def test_equinoxs_loops_are_entered(kind, at_any_size):
    from equinox.internal import while_loop

    def f(a):
        def step(state):
            return state[0] + 1, a + jnp.linalg.inv(state[1])

        return while_loop(lambda s: s[0] < 3, step, (0, a), max_steps=4, kind=kind)[1][0, 1]

    a = 2 * np.eye(5) + 0.1
    assert "inv" in decisions(with_rules(f), a)[0]
    results = [jax.jit(jax.value_and_grad(g))(a) for g in (with_rules(f), f)]
    jax.tree.map(assert_close, *results)


@pytest.mark.slow
def test_a_numpyro_model_is_refused_and_its_potential_is_not(at_any_size):
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import initialize_model

    def model():
        scale = numpyro.sample("scale", dist.LogNormal(0.0, 1.0))
        cov = with_rules(lambda scale: scale * jnp.eye(5) + 1)(scale)  # this has no site
        numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(5), cov), obs=jnp.ones(5))

    with pytest.raises(TypeError, match=r"model is a NumPyro model.*'scale'.*potential_fn"):
        initialize_model(jax.random.key(0), with_rules(model))
    f, point = initialize_model(jax.random.key(0), model).potential_fn, {"scale": 0.5}
    assert "cholesky" in decisions(with_rules(f), point)[0]
    jax.tree.map(assert_close, *[jax.jit(jax.grad(g))(point) for g in (with_rules(f), f)])


@pytest.mark.slow
def test_explain_names_what_to_wrap_in_blackjax(at_any_size):
    import blackjax

    def log_density(x):
        return multivariate_normal.logpdf(jnp.ones(5), jnp.zeros(5), jnp.diag(jnp.exp(x)) + 1)

    def report(of_density, of_step):
        sampler = blackjax.hmc(of_density(log_density), 0.1, jnp.ones(5), 3)
        state = jax.eval_shape(sampler.init, jnp.zeros(5))
        return str(explain(of_step(sampler.step), jax.random.key(0), state, argnums=1))

    assert "such as the loss or the log-density" in report(lambda f: f, with_rules)
    assert "normal density  replaced" in report(with_rules, lambda f: f)


@pytest.mark.slow
@needs_native
@pytest.mark.parametrize("name", ["in_dynamax", "in_cuthbert"])
def test_a_kalman_filter(name):
    from benchmarks.suites import kalman

    if name == "in_dynamax" and not importlib.util.find_spec("dynamax"):
        pytest.skip("dynamax needs a nightly build of another package, so no extra installs it")
    f, ((a, *rest), ys) = getattr(kalman, name), jax.device_put(kalman.model(4, 5))
    with warnings.catch_warnings(action="ignore"):  # the libraries' own, as they are imported
        jax.eval_shape(f, (a, *rest), ys)
    assert "scan" in decisions(with_rules(f), (a, *rest), ys)[0]
    results = [
        jax.jit(jax.value_and_grad(lambda a, g=g: g((a, *rest), ys)))(a) for g in (with_rules(f), f)
    ]
    jax.tree.map(lambda x, y: assert_close(x, y, 1e-10), *results)
