"""How the native back end lives with the rest of a process. Each test has a process of its own."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.kernels.backends import needs_native
from thunks._kernels.native import loader

pytestmark = [needs_native, pytest.mark.slow]
ROOT = Path(__file__).parents[2]
PRELUDE = (
    "import os, sys, threading, time, jax, numpy as np\njax.config.update('jax_enable_x64', True)\n"
)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def run(program, *args, cwd=ROOT, **env):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program), *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, encoding="utf-8", timeout=240
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@on_linux
def test_kernels_start_no_threads_and_leave_numpys_and_scipys_asleep():
    program = """
    import scipy.linalg
    from pathlib import Path

    def threads():
        return set(os.listdir("/proc/self/task")) - {str(os.getpid())}

    def activity():
        return [Path(f"/proc/self/task/{t}/stat").read_text().split()[13:15] for t in of_blas]

    of_blas = threads()
    from thunks import linalg
    assert threads() == of_blas and "OPENBLAS_NUM_THREADS" not in os.environ

    a = np.random.default_rng(0).normal(size=(200, 64, 64))
    time.sleep(1)  # they spin for a moment after they start
    before = activity()
    for op in linalg.eigh, linalg.svd, linalg.inv:
        jax.block_until_ready([op(a), op(a.reshape(-1)[: 900 * 900].reshape(900, 900))])
    assert activity() == before
    """
    run(program)


def test_numpy_and_scipy_keep_their_thread_settings_while_a_kernel_runs():
    program = """
    import scipy.linalg, threadpoolctl
    threadpoolctl.threadpool_limits(3)
    before = threadpoolctl.threadpool_info()
    from thunks import linalg

    a = np.eye(1000) + 1
    worker = threading.Thread(target=lambda: [linalg.inv(a).block_until_ready() for _ in range(9)])
    worker.start()
    while worker.is_alive():
        assert threadpoolctl.threadpool_info() == before
    assert threadpoolctl.threadpool_info() == before and before[0]["num_threads"] == 3
    """
    run(program)


@on_linux
def test_a_product_of_several_gigabytes():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 14e9:
        pytest.skip("the result takes 4.6 GB, and this machine has under 14")
    program = """
    from thunks import blas
    product = np.asarray(blas.syrk(1.0, np.ones((24000, 256))))
    assert product.shape == (24000, 24000) and product.min() == product.max() == 256
    """
    run(program)


def test_a_fork_while_a_kernel_runs():
    program = """
    from thunks import linalg

    a, errors = np.eye(1000) + 1, []
    linalg.inv_pd(a)

    def work():
        errors.extend(abs(np.asarray(linalg.inv_pd(a)).sum(0) - 1 / 1001).max() for _ in range(9))

    worker, forks = threading.Thread(target=work), 0
    worker.start()
    while worker.is_alive():
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        forks += 1
    assert forks > 1 and len(errors) == 9 and np.max(errors) < 1e-10
    """
    run(program)


def test_more_threads_than_openblas_has_buffers():
    program = """
    from concurrent.futures import ThreadPoolExecutor
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each caller runs its own kernel
    from thunks import linalg

    a = np.random.default_rng(0).normal(size=(512, 64, 64)) / 64 + np.eye(64)
    assert abs(linalg.inv(a) - np.linalg.inv(a)).max() < 1e-13
    large = np.eye(500) + 1
    linalg.inv(large)
    with ThreadPoolExecutor(200) as pool:
        sums = list(pool.map(lambda _: np.asarray(linalg.inv(large)).sum(), range(200)))
    assert abs(np.array(sums) - 500 / 501).max() < 1e-9
    """
    assert "OpenBLAS" not in run(program, NPROC="256").stderr


def test_the_tiles_for_64_cores():
    program = "import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    run(program, "tests/kernels/test_tiles.py", "-k", "complex128", NPROC="64")


def test_an_executable_from_another_process(tmp_path):
    write = """
    import pickle, thunks
    from jax.experimental.serialize_executable import serialize
    compiled = thunks.linalg.inv.lower(np.eye(40)).compile()
    assert "thunks_getri" in compiled.as_text()
    pickle.dump(serialize(compiled), open(sys.argv[1], "wb"))
    """
    read = """
    import pickle, thunks
    from jax.experimental.serialize_executable import deserialize_and_load
    compiled = deserialize_and_load(*pickle.load(open(sys.argv[1], "rb")))
    assert (compiled(2 * np.eye(40)) == np.eye(40) / 2).all()
    """
    for program in write, read:
        run(program, tmp_path / "executable")


def test_the_persistent_compilation_cache(tmp_path):
    program = """
    from thunks import blas

    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    x = blas.trsm(1.0, 2 * np.eye(80), np.ones((80, 2)))
    print(np.asarray(x).sum(), "/jax/compilation_cache/cache_hits" in events)
    """
    assert [run(program, tmp_path).stdout for _ in range(2)] == ["80.0 False\n", "80.0 True\n"]


def test_full_size_from_several_threads():
    program = """
    from concurrent.futures import ThreadPoolExecutor
    from thunks import blas, linalg

    n = 2048
    a = np.random.default_rng(0).normal(size=(n, n)) / n + np.eye(n)

    @jax.jit
    def run(a):  # independent kernels, which XLA may start at once
        b = a[:, :256]
        return linalg.solve(a, b), blas.trsm(1.0, a, b), linalg.cholesky(blas.syrk(1.0, a))

    def error(k):
        x, y, l = map(np.asarray, run(k * a))
        errors = a @ x - a[:, :256], np.tril(a) @ y - a[:, :256], l @ l[:9].T / k**2 - a @ a[:9].T
        return np.max([abs(e).max() for e in errors])

    with ThreadPoolExecutor(3) as pool:
        assert np.max(list(pool.map(error, [1.0, 2.0, 3.0]))) < 1e-12
    """
    run(program)


FALLS_BACK = """
import thunks
thunks.show_config()
for n in 40, 50:
    assert (thunks.linalg.inv(2 * np.eye(n)) == np.eye(n) / 2).all()
"""


def assert_fell_back(done, reason):
    assert "CPU back end: portable" in done.stdout and reason in done.stdout
    assert done.stderr.count("portable back end, because") == 1 and reason in done.stderr


@pytest.mark.parametrize("first", ["pass", "jax.devices()"])
def test_a_binary_that_xla_refuses(first):
    from_long_ago = f"""
import ctypes
{first}
(ctypes.c_int * 2).in_dll(ctypes.CDLL(sys.argv[1]), "thunks_ffi_version")[:] = 0, 0
"""
    assert_fell_back(run(from_long_ago + FALLS_BACK, loader.library()), "XLA refuses")


@pytest.mark.parametrize("reason", ["was not built", "older than its sources", "does not load"])
def test_a_binary_that_is_missing_stale_or_foreign(tmp_path, reason):
    shutil.copytree(ROOT / "thunks", tmp_path / "thunks", ignore=shutil.ignore_patterns("lib"))
    folder = tmp_path / "thunks/_kernels/native/lib"
    folder.mkdir()
    if reason != "was not built":
        name = loader.library().name if reason == "does not load" else "kernels-0.so"
        (folder / name).write_bytes(b"built for another machine")
    ignore_editable_install = "sys.meta_path[:] = [f for f in sys.meta_path if type(f) is type]\n"
    assert_fell_back(run(ignore_editable_install + FALLS_BACK, cwd=tmp_path), reason)
