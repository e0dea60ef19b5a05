"""Programs as their users write them, whose largest array `lazy` must never form."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import thunks
from tests.helpers import count_primitives, mostly_slow
from tests.lazy.helpers import assert_same, assert_spares, weights
from thunks import CachedThunk, Thunk, blas, lazy, linalg


def network(params, x):
    for w, b in params:
        x = jnp.tanh(x @ w + b.reshape((1,) * (x.ndim - 1) + b.shape))
    return x


def loss(params, x):
    return (network(params, x) ** 2).sum()


def each(loss):
    return jax.vmap(jax.grad(loss), (None, 0))


def clipped(loss):
    def step(params, batch):
        gradients = jax.tree.leaves(each(loss)(params, batch))
        norms = jnp.sqrt(sum((g**2).reshape(len(g), -1).sum(1) for g in gradients))
        return norms, [jnp.tensordot(jnp.minimum(1, 0.1 / norms), g, 1) for g in gradients]

    return step


@pytest.fixture
def mlp(rng):
    params = [(weights(rng, m, n), weights(rng, n)) for m, n in [(160, 128), (128, 96)]]
    return params, weights(rng, 64, 160)


def test_clipping(mlp):
    assert_spares(clipped(loss), *mlp)


@pytest.mark.slow
def test_eager_clipping(mlp):
    assert_same(lazy(clipped(loss))(*mlp), clipped(loss)(*mlp))


def test_weight_decay(mlp):
    assert_spares(clipped(lambda p, x: loss(p, x) + 1e-3 * (p[0][0] ** 2).sum()), *mlp)


def test_a_checkpoint(mlp):
    assert_spares(clipped(jax.checkpoint(loss)), *mlp)


def test_bfloat16(mlp):
    def mixed(params, x):
        return loss(*jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, x))).astype("float32")

    assert_spares(clipped(mixed), *mlp, tolerance=1e-2)


def test_microbatches_in_a_while_loop(mlp):
    def step(params, batch):
        def add(state):
            i, total = state
            part = clipped(loss)(params, lax.dynamic_slice_in_dim(batch, 32 * i, 32))[1]
            return i + 1, total + part[0]

        return lax.while_loop(lambda s: s[0] < 2, add, (0, jnp.zeros_like(params[0][0])))

    assert_spares(step, *mlp)


def test_scanned_layers(rng):
    def deep(w, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0].sum()

    assert_spares(clipped(deep), weights(rng, 3, 128, 128), weights(rng, 64, 128))


def test_a_recurrent_network(rng):
    def recurrent(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    assert_spares(clipped(recurrent), weights(rng, 128, 128), weights(rng, 32, 4, 128))


LOOKUPS = {
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "one at a time": lambda table, ids: jax.vmap(lambda i: table[i])(ids),
    "one_hot": lambda table, ids: jax.nn.one_hot(ids, len(table), dtype=table.dtype) @ table,
    "with padding": lambda table, ids: table.at[ids].get(mode="fill", fill_value=0),
}


@pytest.mark.slow
@pytest.mark.parametrize("lookup", mostly_slow(LOOKUPS, "take"))
@pytest.mark.parametrize("is_tied", [False, True])
def test_embeddings(rng, lookup, is_tied):
    def model(table, ids):
        h = jnp.tanh(LOOKUPS[lookup](table, ids))
        return jax.nn.logsumexp(h @ table.T, -1).sum() if is_tied else jnp.sin(h).sum()

    ids = rng.integers(-3, 12, (16, 8))  # so that many repeat
    if lookup != "take":  # which gives NaN there
        ids[0, :2] = 1000, -2000
    assert_spares(clipped(model), weights(rng, 1000, 128), ids)


def test_the_layers_around_a_convolution(rng):
    def model(params, image):
        h = lax.conv(image[None], params[0], (1, 1), "SAME")
        return jnp.tanh(jnp.tanh(h).ravel() @ params[1]).sum()

    params = weights(rng, 4, 1, 3, 3), weights(rng, 256, 128)
    assert_spares(clipped(model), params, weights(rng, 32, 1, 8, 8))


def test_the_diagonal_of_the_fisher_matrix(mlp):
    assert_spares(lambda *a: jax.tree.map(lambda g: (g**2).mean(0), each(loss)(*a)), *mlp)


@pytest.mark.slow
@pytest.mark.parametrize("is_centred", [False, True])
def test_raveled_jacobians(mlp, is_centred):
    def kernel(params, batch):
        j = jax.vmap(lambda x: ravel_pytree(jax.grad(loss)(params, x))[0])(batch)
        j = (j - j.mean(0, keepdims=True)) / 8 if is_centred else j
        return j @ j.T, j.T @ batch[:, 0], j @ ravel_pytree(params)[0]

    assert_spares(kernel, *mlp)


@pytest.mark.slow
def test_a_merged_low_rank_update(rng):
    def merged(a, b, w, x):
        return jnp.tanh(x @ (w + 0.5 * a @ b)).sum()

    args = [weights(rng, *shape) for shape in [(512, 4), (4, 512), (512, 512), (8, 512)]]
    ours, plain = (
        jax.jit(g(merged, (0, 1))).lower(*args).compile() for g in (thunks.grad, jax.grad)
    )
    assert (
        4 * ours.memory_analysis().temp_size_in_bytes < plain.memory_analysis().temp_size_in_bytes
    )
    assert_same(ours(*args), plain(*args))
    assert_same(thunks.grad(merged, (0, 1, 2, 3))(*args), jax.grad(merged, (0, 1, 2, 3))(*args))


@pytest.mark.slow
@pytest.mark.parametrize("inv", [jnp.linalg.inv, linalg.inv, linalg.inv_pd])
def test_an_inverse_times_a_vector_is_a_solve(rng, inv):
    def f(k, v):
        return jnp.sin(inv(k) @ v).sum() + v @ inv(k) @ v

    k, v = weights(rng, 256, 256) / 4 + jnp.eye(256, dtype="float32"), weights(rng, 256)
    assert not any("inv" in name for name in _calls(jax.make_jaxpr(lazy(f))(k, v)))
    assert "inv" in " ".join(_calls(jax.make_jaxpr(f)(k, v)))
    assert_same(jax.jit(thunks.grad(f, (0, 1)))(k, v), jax.jit(jax.grad(f, (0, 1)))(k, v))


def _calls(jaxpr):
    return [eqn.params["name"] for eqn in jaxpr.eqns if eqn.primitive.name == "jit"]


@pytest.mark.parametrize("reduce", [jnp.trace, jnp.diagonal, lambda x: x[3], lambda x: x.sum(0)])
def test_part_of_a_product(rng, reduce):
    def f(a, k):
        return reduce(a @ k)

    a, k = weights(rng, 2, 512, 512)
    assert thunks.explain(lazy(f), a, k).saved_bytes == a.nbytes
    assert_same(jax.jit(lazy(f))(a, k), f(a, k))


@thunks.custom_vjp
def layer(w, x):
    return jnp.tanh(x @ w)


@layer.defrule
def _(w, x):
    y = layer(w, x)

    def pullback(dy):
        dz = CachedThunk(lambda: dy * (1 - y**2))
        return Thunk(lambda: jnp.outer(x, dz())), Thunk(lambda: w @ dz())

    return y, pullback


@thunks.custom_vjp
def layer_on_blas(w, x):
    return x @ w


@layer_on_blas.defrule
def _(w, x):
    return x @ w, lambda dy: (Thunk(lambda: blas.ger(1.0, x, dy)), Thunk(lambda: w @ dy))


PRODUCTS = {
    "a rule": layer,
    "a rule that calls blas": layer_on_blas,
    "gemv": lambda w, x: blas.gemv(1.0, w, x, trans="T"),
    "gemm": lambda w, x: blas.gemm(2.0, x[None], w),
    "solve": lambda w, x: linalg.solve(w + 3 * jnp.eye(128, dtype=w.dtype), x),
    "solve_pd": lambda w, x: linalg.solve_pd(w + 3 * jnp.eye(128, dtype=w.dtype), x),
}


@pytest.mark.parametrize("name", mostly_slow(PRODUCTS, "a rule", "gemm"))
def test_a_thunk_stays_lazy_as_far_as_its_consumer(rng, name):
    step = clipped(lambda w, x: jnp.sin(PRODUCTS[name](w, x)).sum())
    assert_spares(step, weights(rng, 128, 128), weights(rng, 64, 128))


def test_programs_with_nothing_to_gain_stay_as_they_are(rng, mlp):
    long_sequences = mlp[0], weights(rng, 4, 512, 160)
    for f, args in (jax.grad(loss), mlp), (clipped(loss), long_sequences):
        assert count_primitives(lazy(f), *args) == count_primitives(f, *args)
