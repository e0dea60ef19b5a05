"""What a kernel learns from JAX's lowering."""

import jax
import numpy as np
from jax.sharding import AxisType

from thunks._kernels.primitive import kernel
from thunks._kernels.target import target

seen = []
x = np.ones((4, 3, 3))


@kernel("mn", like=lambda a: a)
def probe(a):
    seen.append(target())
    return a


def test_transposes_are_seen_at_each_call():
    seen.clear()
    jax.jit(lambda x: [probe(y) for y in (x, x.mT, x.mT.mT, x.swapaxes(0, 1))]).lower(x)
    assert [t.by_columns for t in seen] == [(False,), (True,), (False,), (False,)]


def test_the_platform_is_that_of_the_export():
    seen.clear()
    for platform in "cpu", "cuda":
        jax.export.export(jax.jit(lambda x: probe(x)), platforms=[platform])(x)
    assert [t.is_cpu for t in seen] == [True, False]


def test_only_automatic_axes_partition():
    seen.clear()
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))
    mapped = jax.shard_map(lambda x: probe(x), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    for f, arg in (probe, x), (probe, sharded), (mapped, sharded):
        jax.jit(lambda x, f=f: f(x)).lower(arg)
    assert [t.is_partitioned for t in seen] == [False, True, False]
