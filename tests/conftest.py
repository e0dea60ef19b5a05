import functools
import gc
import hashlib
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


def refusing_nan(check):
    """NumPy takes NaN for equal to NaN, so two computations that both fail would agree.

    A test that expects NaN says so: it writes `np.nan` in the expected list, or `equal_nan=True`.
    """

    @functools.wraps(check)
    def strict(actual, desired, *args, **options):
        __tracebackhide__ = True
        check(actual, desired, *args, **options)
        leaves = jax.tree.leaves(desired)
        if not options.get("equal_nan") and not any(x is np.nan for x in leaves):
            assert not any(np.any(np.asarray(x) != np.asarray(x)) for x in leaves), "both have NaN"

    return strict


for name in "allclose", "array_equal", "equal", "almost_equal", "array_almost_equal":
    setattr(np.testing, f"assert_{name}", refusing_nan(getattr(np.testing, f"assert_{name}")))


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, metavar="SEED", help="run one case of each slow test")


def left_out(items, seed):
    slow = [item for item in items if item.get_closest_marker("slow")]
    slow.sort(key=lambda item: hashlib.sha1(f"{seed} {item.nodeid}".encode()).digest())
    return set(slow) - set({item.function: item for item in slow}.values())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("sample")) is not None:
        others = left_out(items, seed)
        config.hook.pytest_deselected(items=list(others))
        items[:] = [item for item in items if item not in others]
    for item in items:
        if item.path.parent.name in ("caching", "clients", "compat", "lazy", "rewrite", "rules"):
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
