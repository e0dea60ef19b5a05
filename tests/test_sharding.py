import re
import socket
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.catalog import BLAS, OPS, arguments, function
from tests.helpers import assert_close, mostly_slow, normal
from thunks import blas, linalg

kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def sizes(tiny, other):
    """Each op at a size, and at a tiny one if it has other code for that."""
    unrolled = [name for name in OPS if name not in BLAS or name in ("trsm", "trsv")]
    return [(name, other) for name in OPS] + [(name, tiny) for name in unrolled]


def value_and_vjp(f):
    def run(*args):
        y, pullback = jax.vjp(f, *args)
        return y, pullback(y)

    return jax.jit(run)


def collectives(compiled):
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return Counter(re.findall(rf" ({names})(?:-start)?\(", compiled.as_text()))


@pytest.mark.parametrize("name", mostly_slow(OPS, "trsm", "solve_pd", "eigh"))
def test_a_sharded_batch_is_never_gathered(name, rng):
    """Explicit sharding runs the op with automatic axes, so this covers both."""
    args = arguments(name, rng, batch=(4,), n=8)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,))):
        compiled = value_and_vjp(function(name)).lower(*jax.device_put(args, P("i"))).compile()
    assert set(collectives(compiled)) <= {"all-reduce"}
    assert all(s.spec[0] == "i" for s in jax.tree.leaves(compiled.output_shardings))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n"), sizes(3, 32))
def test_vmap_over_an_explicitly_sharded_axis(name, n, rng):
    args, f = arguments(name, rng, batch=(4,), n=n, k=n - 1), function(name)
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,))):
        shapes = value_and_vjp(jax.vmap(f)).lower(*jax.device_put(args, P("i"))).out_info
    assert all(y.sharding.spec[0] == "i" for y in jax.tree.leaves(shapes))


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 8])
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in ["solve", "solve_pd", "least_squares", "solve_discrete_lyapunov"]]
    + [("least_squares", {"rcond": 0.6})],
)
def test_second_derivatives_of_a_replicated_matrix_in_shard_map(name, options, n, rng):
    (a, _), b = arguments(name, rng, batch=(2,), n=n)
    f, mesh = partial(function(name), **options), jax.make_mesh((2,), ("i",), (AxisType.Auto,))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))

    def second(f):
        gradient = jax.grad(lambda a, b: (f(a, b) ** 2).sum(), (0, 1))
        return jax.jit(lambda *args: jax.jvp(gradient, args, (args[0], -args[1])))(a, b)

    jax.tree.map(lambda x, y: assert_close(x, y, 1e-9), second(mapped), second(f))


@kinds
@pytest.mark.parametrize(
    "specs",
    [
        pytest.param((P("i"), P()), marks=pytest.mark.slow),
        (P("i"), P(None, "j")),
        pytest.param((P(None, "i"), P("i")), marks=pytest.mark.slow),
    ],
    ids=["rows", "tiles", "inner"],
)
def test_gemm_needs_no_more_collectives_than_plain_jax(kind, specs, rng):
    a, b = normal(rng, (2, 128, 128))  # large enough for a kernel
    out = {"out_sharding": P()} if kind == AxisType.Explicit and specs[1] == P("i") else {}
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (kind, kind))):
        args = 2.0, *jax.device_put((a, b), specs)
        ours, plain = (
            value_and_vjp(f).lower(*args).compile()
            for f in (blas.gemm, lambda k, a, b: k * jnp.matmul(a, b, **out))
        )
        y, (_, da, db) = ours(*args)
    assert collectives(ours).total() <= collectives(plain).total()
    assert_close([y, da, db], [2 * a @ b, 4 * a @ b @ b.T, 4 * a.T @ a @ b])


@pytest.mark.parametrize(
    "how", mostly_slow(["auto", "explicit", "explicit vmap", "shard_map"], "explicit")
)
def test_a_shared_covariance(how, rng):
    x, mean, cov = normal(rng, (8, 6)), *arguments("gaussian_logpdf", rng)[1:]
    f = linalg.gaussian_logpdf
    expected = value_and_vjp(f)(x, mean, cov)
    kind = AxisType.Auto if how == "auto" else AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (kind,))):
        if how == "shard_map":
            f = jax.shard_map(f, in_specs=(P("i"), P(), P()), out_specs=P("i"))
        elif how == "explicit vmap":
            f = jax.vmap(f, (0, None, None))
        args = jax.device_put(x, P("i")), mean, cov
        compiled = value_and_vjp(f).lower(*args).compile()
        jax.tree.map(assert_close, compiled(*args), expected)
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.parametrize("name", mostly_slow(["solve", "solve_pd", "trsv"], "trsv"))
def test_a_shared_matrix_gathers_no_right_hand_sides(name, rng):
    a, b = arguments(name, rng, batch=(4,))
    f, mesh = value_and_vjp(function(name)), jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    sharded = jax.device_put(b, jax.NamedSharding(mesh, P("i")))
    compiled = f.lower(a[0], sharded).compile()
    jax.tree.map(assert_close, compiled(a[0], sharded), f(a[0], b))
    assert set(collectives(compiled)) == {"all-reduce"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["det", "expm", "least_squares", "sqrtm", "solve_discrete_lyapunov", "svd", "sqrtmh"]
)
def test_ops_with_loops_in_shard_map(name, rng):
    args, f = arguments(name, rng, batch=(2,), n=18, k=17), function(name)
    mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,))
    mapped = jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    jax.tree.map(
        lambda x, y: assert_close(x, y, 1e-9), value_and_vjp(mapped)(*args), value_and_vjp(f)(*args)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "n"), [case for case in sizes(3, 8) if " " in OPS[case[0]]])
def test_each_argument_replicated_in_shard_map(name, n, rng):
    args, f = arguments(name, rng, batch=(2,), n=n), function(name)
    mesh, whole = jax.make_mesh((2,), ("i",), (AxisType.Auto,)), value_and_vjp(f)
    for sharded in range(1 if name == "funmh" else len(args)):  # its parameters have no batch
        given = [x if i == sharded else x[:1] for i, x in enumerate(args)]
        specs = tuple(P("i") if i == sharded else P() for i in range(len(args)))
        mapped = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P("i"))
        y, dxs = whole(*(np.broadcast_to(x, full.shape) for x, full in zip(given, args)))
        dxs = [dx if i == sharded else np.sum(np.asarray(dx), 0)[None] for i, dx in enumerate(dxs)]
        jax.tree.map(assert_close, value_and_vjp(mapped)(*given), (y, tuple(dxs)))


@pytest.mark.slow
def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.distributed_worker", f"127.0.0.1:{port}", str(tmp_path)]
    workers = [
        subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[1]) for rank in range(2)
    ]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
