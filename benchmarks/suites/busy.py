"""Value and gradient while other processes want the cores, as on a shared node."""

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import multivariate_normal

from benchmarks.cases import Row, normal, positive_definite
from benchmarks.harness import Case
from benchmarks.suites import equations, gaussian, linalg, spectral
from thunks import with_rules
from thunks.linalg import gaussian_logpdf

CHAINS = 4
DENSITIES = {"thunks": with_rules(multivariate_normal.logpdf), "plain": multivariate_normal.logpdf}
TWICE_AS_FAST = "wrapped logpdf", "gaussian_logpdf", "cholesky", "logdet_pd"
SPECTRAL = "eigvalsh", "eigh", "svd", "sqrtmh"
EQUATIONS = "expm", "sqrtm", "solve_sylvester"


@contextlib.contextmanager
def every_core_busy() -> Iterator[None]:
    """The competitors also end by themselves if this process is killed."""
    program = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count() or 1):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", program]))
            stack.callback(process.kill)
        yield


def rows(n: int) -> dict[str, Row]:
    args = [normal(n), normal(n, seed=1), positive_definite(n)]
    others = spectral.rows(n) | equations.rows(n)
    return {
        "wrapped logpdf": Row(DENSITIES["thunks"], args, {"unwrapped": DENSITIES["plain"]}),
        "gaussian_logpdf": Row(gaussian_logpdf, args, gaussian.SPELLINGS),
        **linalg.rows(n),
        **{name: others[name] for name in SPECTRAL + EQUATIONS * (n <= 300)},
    }


@functools.cache
def _gradient(side: str, n: int) -> Callable[[], Array]:
    jax.config.update("jax_enable_x64", True)
    args = jax.device_put([normal(n), normal(n, seed=1), positive_definite(n)])
    gradient = jax.jit(jax.grad(DENSITIES[side], 2)).lower(*args).compile()
    return lambda: gradient(*args).block_until_ready()


def _compile(n: int) -> None:
    for side in DENSITIES:
        _gradient(side, n)()


def _chain(side: str, n: int) -> float:
    for _ in range(min(3000 // n, 10)):
        result = _gradient(side, n)()
    return float(np.trace(np.asarray(result)))


def chains(n: int) -> Iterator[Case]:
    """Each process takes the same number of gradients, so the ratio is that of the throughputs."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, _compile, (n,)))
            for _ in range(CHAINS)
        ]

        def together(side: str) -> Array:
            started = [worker.submit(_chain, side, n) for worker in workers]
            return jnp.array([chain.result() for chain in started])

        ours, plain = (functools.partial(together, side) for side in DENSITIES)
        name = f"{CHAINS} processes, wrapped logpdf, n = {n}"
        yield Case(name, ours, {"unwrapped": plain}, [], 2, jit=False)


def run(quick: bool) -> Iterator[Case]:
    sizes = [40] if quick else [100, 300, 1000, 2048]
    with every_core_busy():
        for n in sizes:
            for name, row in list(rows(n).items())[: 1 if quick else None]:
                target = 2 if name in TWICE_AS_FAST and n >= 300 else 0.95
                yield row._replace(target=target).case(f"{name}, n = {n}")
    for n in sizes:
        yield from chains(n)
