import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import thunks
from tests.helpers import assert_close

pytestmark = pytest.mark.slow

X = np.arange(4.0)
kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
stores = pytest.mark.parametrize("store", ["host", "device"])


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("i",), (kind,))


def mapped(f, in_specs=P("i")):  # noqa: B008
    return jax.jit(jax.shard_map(f, mesh=mesh(), in_specs=in_specs, out_specs=P("i")))


@kinds
@stores
def test_memoize_keys_on_the_whole_array(kind, store):
    f = thunks.memoize(jnp.sin, store=store, maxsize=4)
    with jax.set_mesh(mesh(kind)):
        x = jax.device_put(X, P("i"))
        for g in jax.jit(f), jax.jit(f), f:
            assert_close(g(x), np.sin(X))
    assert f.cache_info()[:2] == (2, 1)
    assert_close(y := f(X), np.sin(X))
    assert len(y.devices()) == 1


@kinds
@stores
def test_memoize_under_vmap_of_a_sharded_axis(kind, store):
    f = thunks.memoize(jnp.sin, store=store, maxsize=8)
    with jax.set_mesh(mesh(kind)):
        x = jax.device_put(X, P("i"))
        y, dx = jax.jit(jax.vmap(jax.value_and_grad(f)))(x)
    assert_close([y, dx], [np.sin(X), np.cos(X)])
    assert jax.typeof(y) == jax.typeof(x)


@kinds
def test_memoize_outside_set_mesh(kind):
    x = jax.device_put(X, jax.NamedSharding(mesh(kind), P("i")))
    assert_close(jax.jit(thunks.memoize(jnp.sin))(x), np.sin(X))
    with pytest.raises(ValueError, match="set_mesh"):
        thunks.memoize(jnp.sin, store="device", maxsize=4)(x)


def test_memoize_in_shard_map_keys_on_each_shard():
    f = thunks.memoize(jnp.sin)
    for order in 1, -1:
        assert_close(mapped(f)(X[::order]), np.sin(X[::order]))
    assert f.cache_info()[:2] == (4, 4)
    assert_close(jax.grad(lambda x: mapped(f)(x).sum())(X), np.cos(X))
    with pytest.raises(ValueError, match="store='host'"):
        mapped(thunks.memoize(jnp.sin, store="device", maxsize=4))(X)


@pytest.mark.timeout(60)
def test_a_replicated_arguments_gradient_depends_on_every_shard():
    f = mapped(thunks.memoize(lambda w, x: w * x**2), (P(), P("i")))
    gradient = jax.jit(jax.grad(lambda w, x: f(w, x).sum()))
    for x in X, X[::-1], np.array([0.0, 1, 2, 9]), np.ones(4):
        assert gradient(2.0, x) == (x**2).sum()


def test_an_untraceable_function_with_a_rule_in_shard_map():
    shape = jax.ShapeDtypeStruct((1,), float)
    f = thunks.custom_vjp(thunks.memoize(lambda x: np.sin(x), result_shape=shape))
    f.defrule(lambda x: (f(x), lambda dy: (dy * jnp.cos(x),)))
    assert_close(jax.grad(lambda x: mapped(f)(x).sum())(X), np.cos(X))


def test_a_property_first_read_in_shard_map():
    class Constants:
        ramp = thunks.cached_property(lambda self: jnp.arange(2.0))

    constants = Constants()
    with jax.set_mesh(mesh()):
        assert_close(mapped(lambda x: x * constants.ramp[1])(X), X)
        assert_close(jax.jit(lambda x: x + constants.ramp)(X[:2]), [0, 2])
