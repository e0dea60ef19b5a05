"""One of the two processes that test_sharding.py joins on loopback."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import thunks

address, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, initialization_timeout=120
)
mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,))
rows = np.arange(8.0).reshape(4, 2)
x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("i")), rows, rows.shape)


def require_rows(y, expected):
    rows = expected[y.addressable_shards[0].index]
    np.testing.assert_allclose(y.addressable_data(0), rows, equal_nan=False)


gradient = jax.jit(jax.grad(lambda cov, x: thunks.linalg.gaussian_logpdf(x, 0.0, cov).sum()))
require_rows(gradient(np.eye(2), x), (rows.T @ rows - 4 * np.eye(2)) / 2)

# In shard_map, each process caches its own shards.
f = thunks.memoize(jnp.sin)
mapped = jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i")))
for _ in range(2):
    require_rows(mapped(x), np.sin(rows))
assert f.cache_info()[:2] == (1, 1)

# On a global array, the first process looks up and the others follow.
f = thunks.memoize(jnp.cos)
for _ in range(2):
    require_rows(jax.jit(f)(x), np.cos(rows))
assert f.cache_info()[:2] == ((1, 1) if rank == 0 else (0, 0))

# A device table belongs to its process, and a folder to all.
local = thunks.memoize(jnp.exp, store="device", maxsize=2)
shared = thunks.memoize(jnp.exp, store=folder)
for turn in range(2):
    if turn == rank:
        assert local(0.0) == shared(0.0) == 1
    sync_global_devices(f"turn {turn}")
assert (local.cache_info().hits, shared.cache_info().hits) == (0, rank)
jax.distributed.shutdown()
