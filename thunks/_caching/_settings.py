"""The JAX settings that a cache must key on."""

import operator
from collections.abc import Hashable

import jax

from thunks._compat import is_eager

_NUMERICAL = operator.attrgetter(
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_random_seed_offset",
)
_OTHERS = operator.attrgetter(
    "jax_default_device", "jax_numpy_dtype_promotion", "jax_numpy_rank_promotion"
)


def numerical_settings() -> Hashable:
    """Those that change the numbers in a result."""
    return _NUMERICAL(jax.config)


def all_settings() -> Hashable:
    """Also those that change where a result lives, or whether it is an error."""
    mesh = jax.sharding.get_abstract_mesh()
    devices = jax.sharding.get_mesh() if not mesh.empty and is_eager() else None
    return numerical_settings(), _OTHERS(jax.config), mesh, devices
