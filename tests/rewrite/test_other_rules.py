"""Functions with a `jax.custom_jvp` or a `jax.custom_vjp`: their rules stay, and are entered."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero

import thunks
from tests.helpers import assert_close, mostly_slow, normal, positive_definite
from tests.rewrite.helpers import decisions, scalar
from thunks import with_rules

pytestmark = pytest.mark.usefixtures("at_any_size")
la = jnp.linalg


# Each rule is wrong on purpose, so a result shows whether it was kept.
@jax.custom_jvp
def forward(a, b):
    return la.inv(a) @ b


@partial(forward.defjvp, symbolic_zeros=True)
def _(primals, tangents):
    (a, b), (da, db) = primals, tangents
    assert type(da) is not SymbolicZero
    change = -da @ b if type(db) is SymbolicZero else db - da @ b
    return forward(a, b), 7 * la.solve(a, change)


@jax.custom_vjp
def backward(a, b):
    return la.inv(a) @ b


backward.defvjp(
    lambda a, b: (la.inv(a) @ b, (a, la.det(a))),
    lambda saved, dy: (jnp.outer(la.solve(saved[0], dy), dy) * saved[1], None),
)

CONTEXTS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda a, b: jax.vmap(f, (0, None))(jnp.stack([a, 2 * a]), b),
    "scan": lambda f: lambda a, b: lax.scan(lambda b, _: (f(a, b), None), b, length=2)[0],
    "checkpoint": jax.checkpoint,
    "closure": lambda f: lambda a, b: jax.jit(lambda a: f(a, lax.stop_gradient(b)))(a),
}


@pytest.fixture
def system(rng):
    return positive_definite(rng, (5, 5)), normal(rng, (5,))


@pytest.mark.parametrize("context", mostly_slow(CONTEXTS, "jit"))
@pytest.mark.parametrize("function", [forward, backward])
def test_the_rule_is_kept(function, context, system):
    f = CONTEXTS[context](function)

    def run(f, *args):
        return jax.value_and_grad(lambda *xs: scalar(f(*xs)), (0, 1))(*args)

    ours, theirs = jax.jit(lambda *xs: [run(g, *xs) for g in (with_rules(f), f)])(*system)
    jax.tree.map(assert_close, ours, theirs)


@pytest.mark.parametrize(("f", "names"), [(forward, ""), (backward, "det")])
def test_the_function_and_its_rule_are_entered(f, names, system):
    assert decisions(with_rules(f), *system) == (["inv"], {})
    done = decisions(jax.grad(lambda *xs: with_rules(f)(*xs).sum()), *system)[0]
    assert set(done) == {"inv", "solve", *names.split()}


@pytest.mark.slow
@pytest.mark.parametrize("f", [forward, backward])
def test_second_derivatives_and_vmap_from_outside(f, system):
    def run(f, a, b):
        second = jax.jacrev(jax.grad(lambda a: scalar(f(a, b))))
        return jax.vmap(second)(jnp.stack([a, 2 * a]))

    assert_close(*jax.jit(lambda *xs: [run(g, *xs) for g in (with_rules(f), f)])(*system))


LINEAR = {
    "solve": la.solve,
    "solve_triangular": jsl.solve_triangular,
    "cho_solve": lambda a, b: jsl.cho_solve(jsl.cho_factor(a + a.T), b),
    "lu_solve": lambda a, b: jsl.lu_solve(jsl.lu_factor(a), b, trans=1),
    "lstsq": lambda a, b: la.lstsq(a, b)[0],
    "pinv": lambda a, b: la.pinv(a) @ b,
    "inv": lambda a, b: la.inv(a) @ b,
    "solve_sylvester": lambda a, b: jsl.solve_sylvester(a, a, jnp.outer(b, a[0]), method="eigen")[
        0
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LINEAR)
def test_a_replacement_that_a_rule_applies_to_a_tangent_is_transposed(name, system):
    f = jax.custom_jvp(lambda a, b: b)
    f.defjvp(lambda xs, dxs: (xs[1], LINEAR[name](xs[0], dxs[1])))
    assert thunks.explain(with_rules(f), *system, argnums=1).replacements

    def run(f, a, b):
        def first(a):
            return scalar(jax.grad(lambda b: scalar(f(a, b)))(b))

        # JAX has no derivative of the eigenvectors with which it solves Sylvester's equation.
        return first(a) if name == "solve_sylvester" else jax.value_and_grad(first)(a)

    ours, theirs = jax.jit(lambda *xs: [run(g, *xs) for g in (with_rules(f), f)])(*system)
    jax.tree.map(partial(assert_close, tolerance=1e-10), ours, theirs)


def test_a_solve_is_differentiated_after_it_is_transposed(system):
    def gradient(solve, a, b):
        return jax.grad(lambda a: jax.linear_transpose(partial(solve, a), b)(b)[0][0])(a)

    a, b = system
    x, row = np.linalg.solve(a.T, b), np.linalg.inv(a)[:, 0]
    assert_close(jax.jit(partial(gradient, with_rules(la.solve)))(a, b), -np.outer(x, row))


def test_an_eager_backward_rule_may_read_values():
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, dy: (float(dy) * 2 if x > 0 else dy,))
    assert jax.grad(with_rules(f))(1.0) == 2


def test_a_program_with_only_jaxs_simple_rules_is_not_traced_again():
    f = jax.jit(lambda x: jax.nn.relu(x) + jnp.logaddexp(x, 0))
    ours, theirs = (jax.make_jaxpr(g)(np.ones(2)).eqns[0] for g in (with_rules(f), lambda x: f(x)))
    assert ours.params["jaxpr"] is theirs.params["jaxpr"]


def test_explain_says_when_a_derivative_was_taken_too_early(system):
    def loss(a):
        return la.cholesky(a).sum()

    assert "Wrap the function that is differentiated" in str(
        thunks.explain(with_rules(lambda a: a - jax.grad(loss)(a)), system[0])
    )
    assert "Wrap the" not in str(thunks.explain(jax.grad(with_rules(loss)), system[0]))
