"""What exact gradients at ties cost: with no tie, with one that is not used, and with one that is.

The baseline of a row with a used tie is the same gradient at a matrix without one. Its target of
0.5 is twice the time.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import thunks
from benchmarks.cases import normal
from benchmarks.harness import Case, Function, require_agreement
from thunks import linalg


def logarithm(module: Any, a: Any, c: Any) -> Any:
    w, v = module.eigh(a)
    return jnp.sin((v * jnp.log(w)[..., None, :]) @ v.mT * c).sum()


def shrinkage(module: Any, a: Any, c: Any) -> Any:
    u, s, vh = module.svd(a)
    return jnp.sin((u * jnp.tanh(s)[..., None, :]) @ vh * c).sum()


def top_vector(module: Any, a: Any, c: Any) -> Any:
    return (module.eigh(a)[1][..., -1] ** 2 * c[..., 0]).sum()


def spectral_norm(module: Any, a: Any, c: Any) -> Any:
    return (module.svdvals(a)[..., 0] * c[..., 0, 0]).sum()


def with_values(values: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    q = np.linalg.qr(normal(*batch, len(values), len(values)))[0]
    return q * values @ q.mT


def exact(loss: Function) -> Function:
    return thunks.value_and_grad(functools.partial(loss, linalg))


def guarded(loss: Function) -> Function:
    """The rules that cannot see the rest of the loss, and give NaN at a tie that is used."""
    return jax.value_and_grad(functools.partial(loss, linalg))


def finite_share(loss: Function, a: Any, c: Any) -> Any:
    """The gradients at two matrices differ, so they are compared in this."""
    value, gradient = exact(loss)(a, c)
    return jnp.isfinite(value + gradient).mean()


def several(count: int, a: Any, c: Any) -> Any:
    return sum(logarithm(jnp.linalg, a * (k + 1), c) for k in range(count))


def run(quick: bool) -> Iterator[Case | str]:
    a, c = with_values(np.array([1.0, 1, 1, 2, 2]), ()), normal(5, 5)
    expected = jax.jit(jax.grad(lambda a: jnp.sin(linalg.logmh(a) * c).sum()))(a)
    found = jax.jit(exact(logarithm))(a, c)[1]
    error = require_agreement("The gradients at a tie", expected, found, 1e-13)
    yield f"At a triple and a double tie, the gradient matches that of logmh to {error:.0e}."

    for batch, n in [((), 8)] if quick else [((), 16), ((), 256), ((10_000,), 3)]:
        size = f"{batch[0]:,} of {n} x {n}" if batch else f"n = {n}"
        apart = np.linspace(1, 3, n)
        a, tied = (with_values(w, batch) for w in (apart, np.maximum(apart, apart[1])))
        c = normal(*batch, n, n)
        for name, loss in ("eigh", logarithm), ("svd", shrinkage):
            yield Case(
                f"{name}, no tie, {size}", exact(loss), {"guarded": guarded(loss)}, [a, c], 0.95
            )
            gradient = jax.jit(functools.partial(finite_share, loss))
            x, y, z = jax.device_put((tied, a, c))
            yield Case(
                f"{name}, a tie that is used, {size}",
                functools.partial(gradient, x, z),
                {"no tie": functools.partial(gradient, y, z)},
                [],
                0.5,
                jit=False,
            )
        for name, loss in ("eigh", top_vector), ("spectral norm", spectral_norm):
            name, baselines = f"{name}, a tie that is not used, {size}", {"guarded": guarded(loss)}
            yield Case(name, exact(loss), baselines, [tied, c], 0.95)

    # For their times to compile.
    a, c = with_values(np.linspace(1, 3, 64), ()), normal(64, 64)
    for count in [1] if quick else [1, 2, 4, 8]:
        loss = functools.partial(several, count)
        baselines = {"JAX": jax.value_and_grad(loss)}
        yield Case(f"{count} of eigh, n = 64", thunks.value_and_grad(loss), baselines, [a, c], 0.95)
