"""Every BLAS op, value and gradient for all arguments, small and large.

On real input, a Hermitian op runs the code of its symmetric twin, so only the twin is timed.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from benchmarks.cases import gradient_case, normal
from benchmarks.harness import Case
from thunks import blas


def _mirror(xp: Any, a: Any) -> Any:
    return xp.tril(a) + xp.tril(a, -1).T


def _both_ways(p: Any) -> Any:
    return p + p.T


def _solve(xp: Any, a: Any, b: Any) -> Any:
    if xp is jnp:
        return solve_triangular(a, b, lower=True)
    return xp.linalg.solve_triangular(a, b.reshape(len(a), -1), upper=False).reshape(b.shape)


# Each op, its arguments (scalar, vector, matrix, triangular), and one spelling for JAX and PyTorch.
PLAIN = [
    ("dot", "vv", lambda xp, x, y: x @ y),
    ("nrm2", "v", lambda xp, x: xp.linalg.norm(x)),
    ("asum", "v", lambda xp, x: abs(x).sum()),
    ("scal", "sv", lambda xp, k, x: k * x),
    ("axpy", "svv", lambda xp, k, x, y: k * x + y),
    ("gemv", "smvsv", lambda xp, k, a, x, j, y: k * (a @ x) + j * y),
    ("symv", "smvsv", lambda xp, k, a, x, j, y: k * (_mirror(xp, a) @ x) + j * y),
    ("ger", "svvm", lambda xp, k, x, y, a: xp.outer(k * x, y) + a),
    ("trmv", "tv", lambda xp, a, x: xp.tril(a) @ x),
    ("trsv", "tv", _solve),
    ("gemm", "smmsm", lambda xp, k, a, b, j, c: k * (a @ b) + j * c),
    ("symm", "smmsm", lambda xp, k, a, b, j, c: k * (_mirror(xp, a) @ b) + j * c),
    ("syrk", "sm", lambda xp, k, a: k * (a @ a.T.conj())),
    ("syr2k", "smm", lambda xp, k, a, b: _both_ways(k * (a @ b.T))),
    ("trmm", "stm", lambda xp, k, a, b: k * (xp.tril(a) @ b)),
    ("trsm", "stm", lambda xp, k, a, b: k * _solve(xp, a, b)),
]
TARGETS = {"syrk": 2.0, "herk": 2.0, "trmm": 1.8, "trsm": 1.6}


def _case(name: str, kinds: str, plain: Any, n: int, dtype: type = float) -> Case:
    shapes = {"s": (), "v": (n,), "m": (n, n), "t": (n, n)}
    args = [
        normal(*shapes[k], dtype=float if k == "s" else dtype, seed=i) for i, k in enumerate(kinds)
    ]
    args = [x / n + np.eye(n) if k == "t" else x for x, k in zip(args, kinds)]
    return gradient_case(
        f"{name}, n = {n}" + (", complex" if dtype is complex else ""),
        getattr(blas, name),
        {"plain": lambda *args: plain(jnp, *args)},
        args,
        TARGETS.get(name, 0.95) if n >= 1024 else 0.95,
        torch=plain,
        peer_target=None,
    )


def run(quick: bool) -> Iterator[Case]:
    for n in [8] if quick else [32, 1024]:
        for name, kinds, plain in PLAIN:
            yield _case(name, kinds, plain, n)
    plain = {name: spelling for name, _, spelling in PLAIN}
    yield _case("herk", "sm", plain["syrk"], n, complex)
    yield _case("nrm2", "v", plain["nrm2"], n * n)
