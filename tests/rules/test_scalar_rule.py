import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.custom_derivatives import SymbolicZero

import thunks
from tests.helpers import assert_close, normal
from thunks import not_implemented, scalar_rule

power = scalar_rule(jnp.power, lambda y, x, p: p * x ** (p - 1), lambda y, x, p: y * jnp.log(x))
modes = pytest.mark.parametrize("d", [jax.grad, jax.jacfwd])


@pytest.mark.slow
@modes
@pytest.mark.parametrize("inside", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_partial_that_is_not_wanted_brings_no_nan(d, inside):
    assert d(inside(power))(-2.0, 2.0) == -4
    assert d(d(inside(power)))(-2.0, 2.0) == 2
    assert_close(d(d(inside(power)), 1)(2.0, 3.0), 4 + 12 * np.log(2))


def test_the_same_by_hand():
    f = thunks.custom_vjp(jnp.power)

    @f.defjvp(symbolic_zeros=True)
    def rule(primals, tangents):
        (x, p), (dx, dp) = primals, tangents
        assert type(dp) is SymbolicZero
        return f(x, p), p * x ** (p - 1) * dx

    assert jax.jacfwd(f)(-2.0, 2.0) == jax.grad(f)(-2.0, 2.0) == -4


@pytest.mark.parametrize("d", [jax.jacrev, jax.jacfwd])
def test_broadcasting_and_complex_numbers(d, rng):
    def plain(x, z):
        return x * jnp.exp(z)

    ours = scalar_rule(plain, lambda y, x, z: jnp.exp(z), lambda y, x, z: y)

    def jacobian(f):
        return d(lambda x, a, b: f(x, a + 1j * b).imag, (0, 1, 2))

    args = normal(rng, (2, 1)), normal(rng, (1, 3)), 0.5
    for got, expected in zip(*(jax.jit(jacobian(f))(*args) for f in (ours, plain))):
        assert_close(got, expected)


@modes
def test_a_special_function_on_the_host(d):
    def bessel(v, x):
        x = jnp.asarray(x, float)
        return jax.pure_callback(scipy.special.jv, x, v, x, vmap_method="expand_dims")

    jv = scalar_rule(
        bessel, not_implemented("no closed form"), lambda y, v, x: (jv(v - 1, x) - jv(v + 1, x)) / 2
    )
    assert_close(d(d(jv, 1), 1)(1.5, 2.0), scipy.special.jvp(1.5, 2.0, 2))
    with pytest.raises(NotImplementedError, match=r"bessel: .*`v`.*no closed form.*stop_gradient"):
        d(jv)(1.5, 2.0)


@modes
def test_zeros_options_and_several_outputs(d):
    f = scalar_rule(
        lambda x, step, *, k=1.0: (k * x + jnp.floor(step), x**2),
        lambda y, x, step, *, k: (k, 2 * x),
        None,
    )
    assert d(lambda x, s: sum(f(x, s, k=5.0)), (0, 1))(3.0, 0.5) == (11, 0)
    assert d(lambda s: f(3.0, s)[0])(0.5) == 0


def test_bad_partials():
    with pytest.raises(TypeError, match=r"scalar_rule: partial 0 of sin is 1.0"):
        scalar_rule(jnp.sin, 1.0)
    with pytest.raises(TypeError, match=r"takes 2 positional arguments, but has 1 partials"):
        jax.grad(scalar_rule(lambda x, y: x * y, None))(1.0, 2.0)


@pytest.mark.slow
@pytest.mark.parametrize("d", [jax.jacrev, jax.jacfwd])
def test_a_partial_has_the_values_shape(d):
    x = jnp.zeros(3)
    for wrong in lambda y, x: jnp.cos(x)[:, None], lambda y, x: jnp.ones(2), lambda y, x: y[None]:
        with pytest.raises(ValueError, match=r"sin: the partial for `x` has shape.*\(3,\)"):
            d(scalar_rule(jnp.sin, wrong))(x)
    with pytest.raises(TypeError, match="sin: the partial for `x` has structure"):
        d(scalar_rule(jnp.sin, lambda y, x: (y, y)))(x)
    with pytest.raises(ValueError, match=r"`a` has shape \(3,\).*not elementwise"):
        d(scalar_rule(lambda a: a.sum(), lambda y, a: 1.0))(x)
    assert_close(d(scalar_rule(lambda x: 2 * x, lambda y, x: 2))(x), 2 * np.eye(3))


@modes
def test_outputs_of_different_shapes(d):
    f = scalar_rule(lambda x, s: (x * s, s**2), lambda y, x, s: (s, 0), lambda y, x, s: (x, 2 * s))
    dx, ds = d(lambda x, s: f(x, s)[0].sum() + f(x, s)[1], (0, 1))(jnp.ones(3), 5.0)
    assert (dx == 5).all() and ds == 13
