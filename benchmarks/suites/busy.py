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
from benchmarks.suites import linalg, spectral
from thunks import with_rules

CHAINS = 4
DENSITIES = {"thunks": with_rules(multivariate_normal.logpdf), "plain": multivariate_normal.logpdf}
TWICE_AS_FAST = "wrapped logpdf", "cholesky"
OPS = {300: ["wrapped logpdf", "cholesky", "solve", "eigh", "svd"], 1000: ["wrapped logpdf"]}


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
    density = Row(DENSITIES["thunks"], args, {"unwrapped": DENSITIES["plain"]})
    return {"wrapped logpdf": density} | linalg.rows(n) | spectral.rows(n)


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
    for _ in range(3):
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
    with every_core_busy():
        for n, names in ({40: ["wrapped logpdf"]} if quick else OPS).items():
            for name in names:
                target = 2 if name in TWICE_AS_FAST else 0.95
                yield rows(n)[name]._replace(target=target).case(f"{name}, n = {n}")
    yield from chains(40 if quick else 300)
