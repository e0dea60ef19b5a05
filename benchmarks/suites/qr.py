"""The QR factors, value and gradient: large matrices, a batch of small ones, and one at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp

from benchmarks.cases import gradient_case, in_scan, normal
from benchmarks.harness import Case
from thunks import linalg


def _factors(library: Any, a: Any, mode: str = "reduced") -> Any:
    return library.qr(a, mode) if mode == "r" else tuple(library.qr(a, mode))


def _in_torch(t: Any, a: Any, mode: str) -> Any:
    q, r = t.linalg.qr(a)  # its mode "r" has no derivative
    return r if mode == "r" else (q, r)


def run(quick: bool) -> Iterator[Case]:
    scale = 64 if quick else 1
    for m, n, mode, target in [
        (4096, 512, "reduced", 1.5),
        (1024, 1024, "reduced", 1.5),
        (4096, 512, "r", None),
        (512, 2048, "reduced", None),
    ]:
        yield gradient_case(
            f"qr, {m // scale} x {n // scale}, {mode}",
            partial(_factors, linalg, mode=mode),
            {"plain": partial(_factors, jnp.linalg, mode=mode)},
            [normal(m // scale, n // scale)],
            target,
            torch=partial(_in_torch, mode=mode),
            peer_target=1,
            tolerance=1e-6,
        )
    for m, n in [(8, 4), (32, 16), (128, 64)][: 1 if quick else None]:
        args = [normal(256 // scale, m, n)]
        for how, wrap in ("a batch", lambda f: f), ("a scan", in_scan):
            ours, plain = (wrap(partial(_factors, library)) for library in (linalg, jnp.linalg))
            yield gradient_case(f"qr, {how} of {m} x {n}", ours, {"plain": plain}, args)
