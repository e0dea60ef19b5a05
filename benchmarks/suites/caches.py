"""The cost of a hit in memoize: eagerly, inside jit, on the device, and as the table grows."""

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
    entries = 1000 if quick else 100_000
    yield Case(
        f"Eager hit among {entries} entries",
        filled(entries),
        {"among 100": filled(100)},
        [X],
        0.9,
        jit=False,
    )
