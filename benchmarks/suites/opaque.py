"""A user's five-argument rule around an opaque kernel, whose work the compiler cannot drop."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import thunks
from benchmarks.cases import gradient_case, normal
from benchmarks.harness import Case, require_agreement
from thunks import CachedThunk, Thunk


def kernel(a: Any, b: Any) -> Any:
    """Stands for a foreign routine that has effects, such as using a workspace or a licence."""
    shape = jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype)
    return jax.experimental.io_callback(lambda a, b: np.asarray(a) @ np.asarray(b), shape, a, b)


def gated(x: Any, gate: Any, u: Any, v: Any, bias: Any) -> Any:
    return kernel(kernel(x * gate, u), v) + bias[None]


def cotangents(args: Any, hidden: Any, dy: Any) -> Any:
    x, gate, u, v, _ = args
    dhidden = CachedThunk(lambda: kernel(dy, v.T))
    dgated = CachedThunk(lambda: kernel(dhidden(), u.T))
    return (
        Thunk(lambda: dgated() * gate),
        Thunk(lambda: dgated() * x),
        Thunk(lambda: kernel((x * gate).T, dhidden())),
        Thunk(lambda: kernel(hidden.T, dy)),
        Thunk(lambda: dy.sum(0)),
    )


def forward(*args: Any) -> Any:
    x, gate, u, v, bias = args
    hidden = kernel(x * gate, u)
    return kernel(hidden, v) + bias[None], (args, hidden)


lazy, eager = thunks.custom_vjp(gated), jax.custom_vjp(gated)
lazy.defvjp(forward, lambda saved, dy: cotangents(*saved, dy))
eager.defvjp(forward, lambda saved, dy: thunks.unthunk(cotangents(*saved, dy)))


def _fwd(*args: Any) -> Any:
    y, saved = forward(*(x.value for x in args))
    return y, (saved, [() if x.perturbed else None for x in args])


def _only_perturbed(saved: Any, dy: Any) -> Any:
    dxs = cotangents(*saved[0], dy)
    return tuple(None if flag is None else dx() for dx, flag in zip(dxs, saved[1]))


by_hand = jax.custom_vjp(gated)
by_hand.defvjp(_fwd, _only_perturbed, symbolic_zeros=True)


def run(quick: bool) -> Iterator[Case | str]:
    n = 8 if quick else 512
    _, gate, u, v, _ = args = [*(normal(n, n, seed=i) for i in range(4)), normal(n)]
    gradient = jax.jit(jax.grad(lambda *args: jnp.sum(lazy(*args))))(*args)
    error = require_agreement("The rule and NumPy", (u @ v).sum(1) * gate, gradient, 1e-10)
    yield f"The gradient for x matches its closed form to {error:.0e}."
    for wanted, argnums in {"v": [3], "x gate": [0, 1], "all five": range(5)}.items():
        name = f"Opaque kernel, n = {n}, for {wanted}"
        baselines = {"eager rule": eager, "perturbed": by_hand}
        yield gradient_case(name, lazy, baselines, args, argnums=argnums)
