"""The cost of a hit in memoize, wherever it is made, and of a gradient that misses."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases import in_scan
from benchmarks.harness import Case, Function
from thunks import memoize

X = np.arange(4.0)
SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


def identity(x: Any) -> Any:
    return x


def filled(entries: int) -> Function:
    f = memoize(identity, result_shape=SHAPE)
    for i in range(entries):
        f(X + i)
    return f


def gradient(f: Function) -> Function:
    return jax.grad(lambda x: f(x).sum())


def always_missing(steps: int, residuals: bool) -> Function:
    """The value and gradient of a slow function with small residuals, at ever new keys."""

    @jax.custom_jvp
    def fixed_point(x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, steps, lambda _, y: jnp.cos(x * y), x)

    @fixed_point.defjvp
    def fixed_point_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        x, y = primals[0], fixed_point(primals[0])
        return y, -y * jnp.sin(x * y) / (1 + x * jnp.sin(x * y)) * tangents[0]

    f = memoize(lambda x, _: fixed_point(x / 4).sum(), maxsize=8, residuals=residuals)
    step, calls = jax.jit(jax.value_and_grad(f)), itertools.count()
    return lambda x: step(x, next(calls))


def run(quick: bool) -> Iterator[Case | str]:
    yield "A ratio of 0.333x means that a hit takes three times as long as its baseline."
    empty = jax.jit(lambda x: x + 0)
    yield Case(
        "Eager hit", memoize(identity), {"an empty jitted call": empty}, [X], 1 / 3, jit=False
    )
    callback = {"a bare pure_callback": lambda x: jax.pure_callback(identity, SHAPE, x)}
    yield Case("Host hit inside jit", memoize(identity), callback, [X], 1 / 1.5)
    rows = jnp.tile(X + np.arange(50.0)[:, None], (1 if quick else 20, 1))
    device, host = memoize(identity, store="device", maxsize=128), memoize(identity)
    name = f"{len(rows)} device hits inside scan"
    yield Case(name, in_scan(device), {"host hits": in_scan(host)}, [rows], 20)
    entries = 1000 if quick else 10_000
    yield Case(
        f"Eager hit among {entries} entries",
        filled(entries),
        {"among 100": filled(100)},
        [X],
        0.9,
        jit=False,
    )
    readings = [float(i) for i in range(1_000_000)]
    yield Case(
        "Hit under grad, naming a list of a million floats",
        gradient(memoize(lambda x: x * readings[2])),
        {"naming none": gradient(memoize(lambda x: x * 2.0))},
        [X],
        1 / 3,
        jit=False,
    )
    steps = 100 if quick else 1_000_000
    yield Case(
        "Value and gradient at a new point, with residuals",
        always_missing(steps, residuals=True),
        {"without": always_missing(steps, residuals=False)},
        [X],
        1.7,
        jit=False,
    )
