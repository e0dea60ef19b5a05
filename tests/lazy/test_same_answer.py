"""Where another order of the products would go wrong, and under other transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from tests.helpers import count_primitives, mostly_slow
from tests.lazy.helpers import assert_as_accurate, assert_same, assert_spares, weights
from thunks import lazy


def outer(x, dy, **options):
    return jnp.einsum("bti,btj->bij", x, dy, **options)


def norms(x, dy):
    return (outer(x, dy) ** 2).sum((1, 2))


def weighted(x, dy):
    return jnp.tensordot(jnp.arange(len(x), dtype=x.dtype), outer(x, dy), 1)


def cleaned(x, dy):
    g = jnp.nan_to_num(outer(x, dy), nan=0, posinf=1, neginf=0)
    return (g**2).sum((1, 2)), jnp.where(jnp.arange(len(x))[:, None, None] == 1, 0, g).sum(0)


def together(x, dy):
    return norms(x, dy), weighted(x, dy), cleaned(x, dy)


@pytest.fixture
def factors(rng):
    return [np.array(weights(rng, 32, 2, 192)) for _ in range(2)]


def test_the_programs_here_take_their_shortcuts(factors):
    assert_spares(together, *factors)


@pytest.mark.parametrize("closeness", [1, 0.3, 1e-1, 1e-2, 1e-4, 0])
def test_terms_that_cancel(factors, closeness):
    x, dy = factors
    x[3, 1], dy[3, 1] = x[3, 0] + closeness * x[3, 1], -dy[3, 0]
    assert_as_accurate(lambda x, dy: [*norms(x, dy)[2:5]], x, dy)
    assert jax.jit(lazy(norms))(x, dy).min() >= 0


@pytest.mark.slow
@pytest.mark.parametrize("rows", [np.s_[:], np.s_[3]])
@pytest.mark.parametrize("scales", [(1e25, 1e-25), (1e15, 1e-25), (1e-25, 1e-25), (1e25, 1e25)])
def test_factors_that_overflow_or_underflow(factors, scales, rows):
    for x, scale in zip(factors, scales):
        x[rows] *= scale
    ours, plain = (jax.jit(f)(*factors) for f in (lazy(together), together))
    for x, y in zip(*(map(np.asarray, jax.tree.leaves(z)) for z in (ours, plain))):
        is_finite = np.isfinite(y)
        np.testing.assert_equal(np.isfinite(x), is_finite)
        scale = abs(y[is_finite]) if y.ndim == 1 else abs(y[is_finite]).max(initial=0)
        assert (abs(x[is_finite] - y[is_finite]) <= 1e-5 * scale).all()


@pytest.mark.slow
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 1, 5])  # a weight of zero, a masked row, and a plain one
def test_nan_and_infinity_go_where_they_did(factors, bad, row):
    factors[0][row, 0, 7] = bad
    assert_as_accurate(together, *factors)


def test_a_dense_summand_that_cancels_or_is_not_finite(rng):
    a, b, x = weights(rng, 512, 2), weights(rng, 2, 512), weights(rng, 4, 512)
    for w in -(a @ b) + 1e-4 * weights(rng, 512, 512), weights(rng, 512, 512).at[3, 4].set(np.inf):
        assert_as_accurate(lambda x, w, a, b: x @ (w + a @ b), x, w, a, b)


@pytest.mark.parametrize("dtype", ["int8", "int32", "float16", "complex64"])
def test_other_dtypes_are_computed_as_written(factors, dtype):
    args = [(100 * x).astype(dtype) for x in factors]
    assert count_primitives(lazy(norms), *args) == count_primitives(norms, *args)


def test_a_named_algorithm_is_kept(factors):
    def f(x, dy):
        return (outer(x, dy, precision=lax.DotAlgorithmPreset.F32_F32_F32) ** 2).sum()

    assert count_primitives(lazy(f), *factors) == count_primitives(f, *factors)


def test_another_librarys_rule_is_kept(factors):
    @jax.custom_jvp
    def doubled_slope(x, dy):
        return outer(x, dy)

    doubled_slope.defjvps(lambda dx, _, x, dy: 2 * outer(dx, dy), None)

    def f(x, dy):
        return (doubled_slope(x, dy) ** 2).sum()

    assert_same(jax.grad(lazy(f))(*factors), jax.grad(f)(*factors))


def test_effects_happen_once_and_see_the_entries(factors):
    seen = []

    def f(x, dy):
        g = outer(x, dy)
        jax.debug.callback(lambda g: seen.append(g.shape), g)
        jax.debug.callback(lambda n: seen.append(n.shape), norms(dy, x))
        return (g**2).sum()

    jax.block_until_ready(jax.jit(lazy(f))(*factors))
    jax.effects_barrier()
    assert sorted(seen) == [(32,), (32, 192, 192)]


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1e25])
def test_derivatives_of_a_shortcut_and_of_its_fallback(factors, scale):
    def f(x, dy):
        return norms(scale * x, dy / scale).sum() + jnp.sin(weighted(scale * x, dy / scale)).sum()

    for transform in jax.grad, lambda f: lambda *xs: jax.jvp(f, xs, xs):
        assert_same(jax.jit(transform(lazy(f)))(*factors), jax.jit(transform(f))(*factors), 1e-4)


def test_vmap_and_grad_form_nothing_large(factors):
    stacked = [np.stack([x, x]) for x in factors]
    for transform in jax.vmap, lambda f: jax.vmap(jax.grad(lambda *xs: f(*xs).sum())):
        ours, plain = (
            jax.jit(transform(f)).lower(*stacked).compile() for f in (lazy(norms), norms)
        )
        assert_same(ours(*stacked), plain(*stacked))
        assert 4 * ours.memory_analysis().temp_size_in_bytes < 2 * 32 * 192**2 * 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_a_batch_that_is_split_stays_split(factors, kind):
    def f(x, dy):
        g = outer(x, dy)
        n = (g**2).sum((1, 2))
        total = (g / n[:, None, None]).sum(0)
        return n, lax.psum(total, "i") if kind == "shard_map" else total

    mesh = jax.make_mesh((4,), ("i",), (AxisType.Explicit if kind == "shard_map" else kind,))
    with jax.set_mesh(mesh):
        g = jax.shard_map(f, out_specs=(jax.P("i"), jax.P())) if kind == "shard_map" else f
        args = jax.device_put([np.tile(x, (4, 1, 1)) for x in factors], jax.P("i"))
        compiled = jax.jit(lazy(g)).lower(*args).compile()
        assert "all-gather" not in compiled.as_text() and "32,192,192]" not in compiled.as_text()
        assert compiled(*args)[0].sharding.shard_shape((128,)) == (32,)
        assert_same(compiled(*args), jax.jit(g)(*args))


def random_program(rng):
    """A chain of the steps that `lazy` follows, from a product to a small result."""
    b, n = 24, 64
    arrays = [weights(rng, b, 2, n) for _ in range(4)] + [weights(rng, n, n), weights(rng, b)]
    ids = rng.integers(-1, n + 1, (b, 2))
    steps = [
        lambda g, a: g.mT,
        lambda g, a: g + outer(a[2], a[3]),
        lambda g, a: g - g.mean(0, keepdims=True),
        lambda g, a: g + g.mT,
        lambda g, a: 0.3 * a[4][None] - g,
        lambda g, a: g * a[5][:, None, None] / 3,
        lambda g, a: g / (2 + jnp.tanh(a[2][:, :1])),
        lambda g, a: jnp.where(a[5][:, None, None] > 0, g, 0.5),
        lambda g, a: jnp.nan_to_num(g),
        lambda g, a: jax.vmap(lambda g, i, u: g.at[i].add(u))(g, ids, a[3]),
        lambda g, a: jnp.concatenate([g[:, 16:], outer(a[2], a[3])[:, :16]], 1),
        lambda g, a: g.reshape(b, 4, 16, n).swapaxes(1, 2).reshape(b, n, n),
        lambda g, a: jax.jit(lambda g: -g)(g),
        lambda g, a: g + jax.checkpoint(outer)(a[3], a[0]),
        lambda g, a: g + lax.map(lambda x: x[0].T @ x[1], (a[1], a[2])),
        lambda g, a: lax.scan(lambda s, x: (s + outer(x, x), 0), g, jnp.stack(a[2:4]))[0],
        lambda g, a: g + jnp.eye(n, dtype=g.dtype)[None],
    ]  # fmt: skip
    ends = [
        lambda g, a: (g**2).sum((1, 2)),
        lambda g, a: jnp.vdot(g, g),
        lambda g, a: g.reshape(b, -1) @ g.reshape(b, -1).T,
        lambda g, a: jnp.tensordot(a[5], g, 1),
        lambda g, a: g @ a[4][0],
        lambda g, a: (g * a[4][None]).sum((1, 2)),
        lambda g, a: jnp.trace(g, axis1=1, axis2=2),
        lambda g, a: g[:, ids[0] % n, 3:9],
        lambda g, a: g[2],
    ]
    chain, last = rng.choice(steps, rng.integers(4)), rng.choice(ends, rng.integers(1, 3))

    def program(*a):
        g = outer(a[0], a[1])
        for step in chain:
            g = step(g, a)
        return [end(g, a) for end in last]

    return program, arrays


@pytest.mark.slow
@pytest.mark.parametrize("seed", mostly_slow(range(40), *range(4)))
def test_random_programs(seed, monkeypatch):
    monkeypatch.setattr("thunks._lazy._plan.MARGIN", 1e-30)  # so that every shortcut is taken
    rng = np.random.default_rng(seed)
    program, arrays = random_program(rng)
    if seed % 4 == 3:
        arrays[seed % 3] = arrays[seed % 3].at[2, 1, 5].set(np.nan)
    assert_as_accurate(program, *arrays)


SQUARES = {
    "abs": lambda g: abs(g) ** 2,
    "pow": lambda g: g**2.0,
    "stop_gradient": lambda g: g * lax.stop_gradient(g),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SQUARES)
def test_other_spellings_of_a_square(factors, name):
    def f(x, dy):
        return SQUARES[name](outer(x, dy)).sum()

    assert_spares(f, *factors)
    assert_same(jax.jit(jax.grad(lazy(f)))(*factors), jax.grad(f)(*factors))
