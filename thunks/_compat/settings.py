"""JAX's settings, as the keys of caches."""

import enum
from collections.abc import Hashable
from typing import NamedTuple

import jax
from jax.api_util import debug_info
from jax.extend import linear_util

from thunks._compat import is_eager

# Within a process, JAX says when its settings differ. It does not keep their defaults, which a key
# on disk needs. These are the settings that can change the numbers of one and the same jaxpr, or of
# code that is not traced, with the values that a key leaves unsaid.
NUMERICAL = {
    "jax_accurate_erf_inv": True,
    "jax_accurate_logistic": False,
    "jax_cpu_flush_subnormals": True,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_high_dynamic_range_gumbel": False,
    "jax_legacy_random_uniform": True,
    "jax_random_normal_mode": "low",
    "jax_random_seed_offset": 0,
    "jax_tanh_sech_jvp": False,
    "jax_threefry_partitionable": True,
    "jax_use_hlo_logistic_lowering": None,
}

Numerical = tuple[tuple[str, object], ...]


class Settings(NamedTuple):
    context: Hashable  # everything that makes `jit` trace again, meshes and named axes included
    options: Hashable  # the part of that which is numbers and words
    numerical: Numerical  # the same in every process, and empty by default
    devices: Hashable = None  # of the mesh, in eager code


def settings() -> Settings:
    """Those in force in this thread."""
    # `jit` overlooks the default generator of random numbers.
    found, has_mesh = _settings(_ANYTHING, jax.config.jax_default_prng_impl)  # type: ignore[attr-defined]
    return found._replace(devices=jax.sharding.get_mesh()) if has_mesh and is_eager() else found


def numerical_settings() -> Numerical:
    now = ((name, getattr(jax.config, name, usual)) for name, usual in NUMERICAL.items())
    return tuple((name, value) for name, value in now if value != NUMERICAL[name])


def records_errors() -> bool:
    """Whether `jax.numpy` writes its errors, such as a NaN, to a global reference."""
    kinds = "nan", "divide", "oob"
    return any(getattr(jax.config, f"jax_error_checking_behavior_{k}") != "ignore" for k in kinds)


_ANYTHING = linear_util.wrap_init(is_eager, debug_info=debug_info("thunks", is_eager, (), {}))
_first_seen: dict[int, Hashable] = {}


@linear_util.cache
def _settings(_: object, prng: str) -> tuple[Settings, bool]:
    """JAX keys this cache on its trace context, so the body runs once for each."""
    # An import can lengthen the context. That is no change, so only differences are kept.
    changed = [(i, x) for i, x in enumerate(_trace_context()) if x != _first_seen.setdefault(i, x)]
    options = [(i, x) for i, x in changed if isinstance(x, int | float | str | enum.Enum)]
    found = Settings(frozenset(changed), frozenset(options), numerical_settings())
    return found, not jax.sharding.get_abstract_mesh().empty


def _trace_context() -> tuple[Hashable, ...]:
    """A cache shows its key, which ends in the context, to whoever explains its misses."""
    keys = []
    probe = linear_util.cache(lambda _: None, explain=lambda *args: keys.append(args[3]))
    with jax.explain_cache_misses(True):
        probe(_ANYTHING)
    return keys[0][-1]
