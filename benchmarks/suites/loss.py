"""A linear layer fused with cross-entropy, in chunks, so that the logits never exist at once."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import thunks
from benchmarks.cases import gradient_case, normal
from benchmarks.harness import Case
from thunks import Thunk

CHUNKS = 8


def plain(h: Any, w: Any, labels: Any) -> Any:
    logits = h @ w
    picked = jnp.take_along_axis(logits, labels[:, None], 1)
    return jnp.sum(jax.nn.logsumexp(logits, 1) - picked[:, 0])


def _chunked(x: Any) -> Any:
    return x.reshape(CHUNKS, -1, *x.shape[1:])


def checkpointed(h: Any, w: Any, labels: Any) -> Any:
    chunk = jax.checkpoint(lambda xs: plain(xs[0], w, xs[1]))
    return lax.map(chunk, (_chunked(h), _chunked(labels))).sum()


def kernel(h: Any, w: Any, labels: Any, with_dh: bool, with_dw: bool) -> Any:
    """The loss, and in the same pass those gradients that are asked for."""

    def step(dw: Any, xs: Any) -> Any:
        h, labels = xs
        logits = h @ w
        total = jax.nn.logsumexp(logits, 1, keepdims=True)
        loss = jnp.sum(total - jnp.take_along_axis(logits, labels[:, None], 1))
        dlogits = jnp.exp(logits - total) - jax.nn.one_hot(labels, w.shape[1], dtype=h.dtype)
        dh = dlogits @ w.T if with_dh else None
        return dw + h.T @ dlogits if with_dw else None, (loss, dh)

    dw = jnp.zeros_like(w) if with_dw else None
    dw, (losses, dh) = lax.scan(step, dw, (_chunked(h), _chunked(labels)))
    return losses.sum(), dh.reshape(h.shape) if with_dh else None, dw


def _value(h: Any, w: Any, labels: Any) -> Any:
    return kernel(h, w, labels, False, False)[0]


lazy, by_hand = thunks.custom_vjp(_value), jax.custom_vjp(_value)


@lazy.defrule(wanted=True)
def _rule(wanted: Any, h: Any, w: Any, labels: Any) -> Any:
    loss, dh, dw = kernel(h, w, labels, *wanted[:2])
    return loss, lambda dy: (Thunk(lambda: dy * dh), Thunk(lambda: dy * dw), None)


def _fwd(h: Any, w: Any, labels: Any) -> Any:
    loss, dh, dw = kernel(h.value, w.value, labels.value, h.perturbed, w.perturbed)
    return loss, (dh, dw)


def _bwd(saved: Any, dy: Any) -> Any:
    if isinstance(dy, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    return *(None if x is None else dy * x for x in saved), None


by_hand.defvjp(_fwd, _bwd, symbolic_zeros=True)


def run(quick: bool) -> Iterator[Case | str]:
    rows, width, classes = (16, 4, 8) if quick else (512, 256, 8192)
    h, w = normal(rows, width, dtype=np.float32), normal(width, classes, dtype=np.float32) / 16
    args = [h, w, np.random.default_rng(0).integers(classes, size=rows)]
    yield f"{rows} rows of width {width}, {classes} classes, float32."
    rivals = {"perturbed": by_hand}, {"autodiff": plain, "chunks under checkpoint": checkpointed}
    for state, argnums in ("frozen", [0]), ("trained", [0, 1]):
        for baselines, target in zip(rivals, (0.97, None)):
            name = f"Cross-entropy, {state}, against {next(iter(baselines))}"
            yield gradient_case(
                name, lazy, baselines, args, target, argnums=argnums, tolerance=1e-4
            )
