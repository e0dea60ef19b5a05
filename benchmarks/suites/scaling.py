"""How time, compile time and memory grow at ten times the size."""

import gc
import tracemalloc
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import thunks
from benchmarks.cases import gradient_case, normal, positive_definite
from benchmarks.harness import Case
from benchmarks.suites.gaussian import SPELLINGS


def _sines(xs: list[Any]) -> list[Any]:
    return [jnp.sin(x) for x in xs]


def _pullback(xs: list[Any], dys: list[Any]) -> Any:
    return ([thunks.Thunk(lambda x=x, dy=dy: dy * jnp.cos(x)) for x, dy in zip(xs, dys)],)


ours, theirs = thunks.custom_vjp(_sines), jax.custom_vjp(_sines)
ours.defrule(lambda xs: (_sines(xs), lambda dys: _pullback(xs, dys)))
theirs.defvjp(lambda xs: (_sines(xs), xs), lambda xs, dys: thunks.unthunk(_pullback(xs, dys)))


def _one_call_each(f: Any) -> Any:
    """Side by side rather than in a chain, which XLA takes minutes to compile for any rule."""
    return lambda xs: [f([x])[0] for x in xs]


def _growth(calls: int) -> str:
    a = jnp.asarray(positive_definite(4))
    gradient, sizes = jax.grad(thunks.linalg.logdet_pd), []
    tracemalloc.start()
    for count in calls // 4, calls:  # the first round fills JAX's bounded caches
        for _ in range(count):
            gradient(a)
        gc.collect()
        sizes.append((tracemalloc.get_traced_memory()[0], len(jax.live_arrays())))
    tracemalloc.stop()
    nbytes, arrays = (after - before for before, after in zip(*sizes))
    return f"{calls} gradients of logdet_pd add {nbytes} Python bytes and {arrays} arrays."


def run(quick: bool) -> Iterator[Case | str]:
    for n in (4, 40) if quick else (100, 1000):
        args = [normal(n), normal(n, seed=1), positive_definite(n)]
        yield gradient_case(
            f"gaussian_logpdf, n = {n}", thunks.linalg.gaussian_logpdf, SPELLINGS, args, None
        )
    for count in (2, 20) if quick else (30, 300):
        xs = list(normal(count, 4))
        for kind, wrap in ("leaves", lambda f: f), ("calls", _one_call_each):
            name, f, g = f"{count} {kind}", wrap(ours), wrap(theirs)
            yield gradient_case(name, f, {"jax.custom_vjp": g}, [xs], None)
    yield _growth(20 if quick else 1000)
