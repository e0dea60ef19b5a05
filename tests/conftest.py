import gc
import os

import jax
import numpy as np
import pytest

# The tests compile thousands of tiny programs, and run each once.
FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *(["--xla_cpu_use_fusion_emitters=false"] if jax.__version_info__ < (0, 11) else []),
]
os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("caching", "clients", "compat", "rewrite", "rules"):
            item.add_marker("internals")


@pytest.fixture(autouse=True)
def _small_heap():
    """Hides earlier tests' objects from the collector, and from JAX's leak checker."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()
    gc.unfreeze()
    gc.collect()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
