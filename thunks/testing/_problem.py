"""The function under test, as a map between flat lists of floating-point arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from thunks._compat import Jaxpr, jaxprs_in_params
from thunks.testing._structure import Projection

Arrays = Sequence[Any]


@dataclass(frozen=True)
class Leaf:
    label: str
    argnum: int
    project: Projection


@dataclass(frozen=True)
class Problem:
    name: str
    fn: Callable[..., list[Any]]
    xs: list[jax.Array]
    leaves: list[Leaf]
    rng: np.random.Generator
    eps: float  # of the coarsest floating-point type that the function computes in
    rtol: float
    traceable: bool
    inner_mode: str = ""  # how `fn` itself differentiates the user's function

    def mode(self, outer: str) -> str:
        if self.inner_mode:
            return (
                f"{outer}-over-{self.inner_mode} mode (order {self.inner_mode.count('-over-') + 2})"
            )
        return f"{outer} mode"

    def jit(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(fn) if self.traceable else fn

    @functools.cached_property
    def compiled(self) -> Callable[..., list[Any]]:
        return self.jit(self.fn)

    @functools.cached_property
    def ys(self) -> list[Any]:
        return (self.compiled if self.inner_mode else self.fn)(*self.xs)

    @functools.cached_property
    def dys(self) -> list[np.ndarray]:
        return [self.random(y) for y in self.ys]

    @functools.cached_property
    def dxs(self) -> list[np.ndarray]:
        return [
            leaf.project(wide(self.random(x))).astype(x.dtype)
            for leaf, x in zip(self.leaves, self.xs)
        ]

    def random(self, like: Any) -> np.ndarray:
        """Entries near ±1, so that none is overlooked, with few bits, so that steps are exact."""
        re, im = (
            self.rng.integers(32, 96, (2, *like.shape))
            / 64
            * self.rng.choice([-1, 1], (2, *like.shape))
        )
        return np.asarray(re + 1j * im if jnp.iscomplexobj(like) else re).astype(like.dtype)

    def nearby(self, distance: float) -> list[np.ndarray]:
        """The inputs, with each entry moved by about this fraction of itself."""
        moves = (
            leaf.project(abs(wide(x)) * wide(self.random(x)))
            for leaf, x in zip(self.leaves, self.xs)
        )
        return [
            np.asarray(wide(x) + distance * move).astype(x.dtype) for x, move in zip(self.xs, moves)
        ]

    def pull(self, xs: Arrays, dys: Arrays, outputs: Sequence[int] | None = None) -> list[Any]:
        """The cotangents of all inputs, when only the given outputs are used."""
        used = range(len(dys)) if outputs is None else outputs
        _, pullback = jax.vjp(lambda *xs: pick(self.fn(*xs), used), *xs)
        return list(pullback(pick(dys, used)))

    def push(self, xs: Arrays, dxs: Arrays) -> list[Any]:
        return jax.jvp(self.fn, tuple(xs), tuple(dxs))[1]

    def derivative(self, mode: str) -> "Problem":
        """The problem whose function is this one's derivative."""
        apply, along = (self.pull, self.dys) if mode == "reverse" else (self.push, self.dxs)
        inner_mode = f"{mode}-over-{self.inner_mode}" if self.inner_mode else mode
        return dataclasses.replace(self, fn=lambda *xs: apply(xs, along), inner_mode=inner_mode)

    @property
    def rounding(self) -> float:
        """How far a sound computation may stray, relative to the largest number in it."""
        return min(256 * self.eps, self.rtol)


def pick(xs: Arrays, indices: Sequence[int]) -> list[Any]:
    return [xs[i] for i in indices]


def wide(x: Any) -> np.ndarray:
    """A NumPy copy in double precision."""
    x = np.asarray(x)
    return x.astype(complex if np.iscomplexobj(x) else float)


def largest(*xs: Any) -> float:
    return max((abs(wide(x)).max(initial=0) for x in xs), default=0)


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from equations(body)


def coarsest_eps(arrays: Arrays) -> float:
    dtypes = {getattr(x, "dtype", bool) for x in arrays}
    return max(float(jnp.finfo(d).eps) for d in dtypes if jnp.issubdtype(d, jnp.inexact))
