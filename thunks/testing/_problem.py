"""The function under test, as a map between flat lists of floating-point arrays."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from thunks._jaxprs import is_callback, is_foreign
from thunks.testing._compiled import Compiled, NoDoubleForm
from thunks.testing._structure import Projection
from thunks.testing._verdict import Reservations, blame

Array = jax.Array | np.ndarray
Arrays = Sequence[Any]  # of `Array`s, or of their types
Function = Callable[..., list[Any]]
Run = Callable[[Arrays, Arrays], Arrays]  # from the inputs and a direction to a derivative

DOUBLE_EPS = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Leaf:
    label: str
    argnum: int
    project: Projection


@dataclass
class Problem:
    name: str
    fn: Function
    xs: list[jax.Array]
    leaves: list[Leaf]
    rng: np.random.Generator
    reservations: Reservations
    eps: float  # of the coarsest floating-point type that the function computes in
    rtol: float
    traceable: bool
    eager: bool  # whether plain derivatives are taken op by op
    max_step: float | None  # the caller's limit on how far a probe moves an entry
    may_hang: bool  # whether it might never return from a distant point
    promoted_from: float = 0  # if its traces are run in double precision, their own eps
    inner_mode: str = ""  # how `fn` itself differentiates the user's function

    def mode(self, outer: str) -> str:
        if self.inner_mode:
            order = self.inner_mode.count("-over-") + 2
            return f"{outer}-over-{self.inner_mode} mode (order {order})"
        return f"{outer} mode"

    def labels(self, mode: str) -> list[str]:
        """What the results of a derivative in this mode are called."""
        if mode == "reverse":
            return [f"the cotangent of `{leaf.label}`" for leaf in self.leaves]
        return [f"the tangent of output {j}" for j in range(len(self.ys))]

    def stage(self, fn: Callable[..., object], *example: Array | Arrays) -> Compiled:
        return Compiled(fn, example, promoted=bool(self.promoted_from))

    def survey(self, mode: str) -> None:
        """Notes whether this mode's program has a `while` loop, or code that could hide one."""
        self.may_hang = self.may_hang or any(
            eqn.primitive.name == "while" or is_foreign(eqn) or is_callback(eqn)
            for eqn in self.program(mode).equations
        )

    def in_double(self, modes: Sequence[str]) -> "Problem | None":
        """The same problem where rounding hides no fault. None if it is there, or cannot be."""
        if self.eps <= DOUBLE_EPS or not self.traceable:
            return None
        promoted = dataclasses.replace(self, eps=DOUBLE_EPS, eager=False, promoted_from=self.eps)
        promoted.follow(self)
        try:
            for mode in modes:
                promoted.program(mode)
        except NoDoubleForm:
            return None
        return promoted

    def together(self, runs: Mapping[str, Run], along: Arrays) -> list[Arrays]:
        """Each named run's results, from one program, in which XLA compiles shared work once."""

        def run_all(xs: Arrays, along: Arrays) -> list[Arrays]:
            results = []
            for mode, run in runs.items():
                with blame(self.name, mode):
                    results.append(run(xs, along))
            return results

        if not (runs and self.traceable):
            return run_all(self.xs, along)
        with blame(self.name, f"compiling or running {', or '.join(runs)}"):
            return self.stage(run_all, self.xs, along)(self.xs, along)

    def program(self, mode: str) -> Compiled:
        """The value and the derivative, from the inputs and a cotangent or a tangent."""
        if mode not in self._programs:
            fn = functools.partial(take, mode, self.fn)
            self._programs[mode] = self.stage(fn, self.xs, self.along(mode))
        return self._programs[mode]

    def apply(
        self, mode: str, xs: Arrays | None = None, along: Arrays | None = None
    ) -> tuple[Arrays, Arrays]:
        """The value and the derivative, by default at the point and in the direction under test."""
        run = functools.partial(take, mode, self.fn) if self.eager else self.program(mode)
        return run(xs or self.xs, along or self.along(mode))

    def cotangents(self, uses: Sequence[tuple[int, ...]]) -> list[Arrays]:
        """For each set of outputs, the cotangents of all inputs when only that set is used."""

        def pull(used: Sequence[int], xs: Arrays, dys: Arrays) -> Arrays:
            return take("reverse", lambda *xs: pick(self.fn(*xs), used), xs, pick(dys, used))[1]

        runs = {
            f"reverse mode when output {used[0]} is used alone": functools.partial(pull, used)
            for used in uses
        }
        return self.together(runs, self.dys)

    def dys_of(self, used: Sequence[int]) -> list[np.ndarray]:
        """The outputs' cotangents, with zeros for those that are not used."""
        return [dy if j in used else np.zeros_like(dy) for j, dy in enumerate(self.dys)]

    @functools.cached_property
    def _programs(self) -> dict[str, Compiled]:
        return {}

    @functools.cached_property
    def compiled(self) -> Function:
        """The function, for the thousands of calls that finite differences make."""
        return self.stage(self.fn, *self.xs) if self.traceable else self.fn

    @functools.cached_property
    def ys(self) -> Arrays:
        return self.fn(*self.xs) if self.eager else self.compiled(*self.xs)

    @functools.cached_property
    def dys(self) -> list[np.ndarray]:
        return [self.random(y) for y in self.output_types]

    @functools.cached_property
    def dxs(self) -> list[np.ndarray]:
        return [
            leaf.project(wide(self.random(x))).astype(x.dtype)
            for leaf, x in zip(self.leaves, self.xs)
        ]

    @functools.cached_property
    def output_types(self) -> Arrays:
        """As `fn` returns them, before any promotion."""
        return self.ys if self.eager else jax.eval_shape(self.fn, *self.xs)

    def along(self, mode: str) -> list[np.ndarray]:
        return self.dys if mode == "reverse" else self.dxs

    def follow(self, other: "Problem") -> "Problem":
        """Takes the random directions of the same problem in another form, and returns itself."""
        self.dys = [dy.astype(y.dtype) for dy, y in zip(other.dys, self.output_types)]
        self.dxs = [dx.astype(x.dtype) for dx, x in zip(other.dxs, self.xs)]
        return self

    def random(self, like: Array | jax.ShapeDtypeStruct) -> np.ndarray:
        """Entries near ±1, so that none is overlooked, with few bits, so that steps are exact."""

        def draw() -> np.ndarray:
            k = self.rng.integers(-64, 64, like.shape, np.int8)
            return np.where(k < 0, k - 31, k + 32) / np.float32(64)

        is_complex = jnp.issubdtype(like.dtype, jnp.complexfloating)
        return np.asarray(draw() + 1j * draw() if is_complex else draw()).astype(like.dtype)

    def as_input(self, i: int, x: np.ndarray) -> np.ndarray:
        """`x`, in the precision in which leaf `i` is computed."""
        return np.asarray(x) if self.promoted_from else np.asarray(x).astype(self.xs[i].dtype)

    def reach(self, scale: float) -> float:
        """The furthest that a probe may move entries of this size.

        A solver may converge only near the point. Differences of fourth order are sharpest at
        eps^(1/5) of the scale, so little is lost by staying within that.
        """
        if self.max_step is not None:
            return self.max_step
        return scale * self.eps**0.2 if self.may_hang else max(scale, 1)

    def nearby(self, distance: float) -> list[np.ndarray]:
        """The inputs, with each entry moved by about this fraction of itself, within reach."""

        def moved(x: np.ndarray, leaf: Leaf) -> np.ndarray:
            step = distance * leaf.project(abs(x) * wide(self.random(x)))
            return x + step * min(1, self.reach(largest(x)) / (largest(step) or 1))

        return [self.as_input(i, moved(wide(x), self.leaves[i])) for i, x in enumerate(self.xs)]

    @functools.cached_property
    def shaken(self) -> list[np.ndarray]:
        """The inputs, moved by the rounding of the function's own precision."""
        return self.nearby(2 * max(self.eps, self.promoted_from))

    def derivative(self, mode: str) -> "Problem":
        """The problem whose function is this one's derivative."""
        along = self.along(mode)
        derivative = dataclasses.replace(
            self,
            fn=lambda *xs: take(mode, self.fn, xs, along)[1],
            eager=not self.traceable,
            inner_mode=f"{mode}-over-{self.inner_mode}" if self.inner_mode else mode,
        )
        if self.traceable:  # spare it the traces and the program that this problem has already
            program = self.program(mode)
            derivative.ys = program(self.xs, along)[1]
            derivative.output_types = self.xs if mode == "reverse" else self.output_types
            derivative.compiled = lambda *xs: program(xs, along)[1]
        return derivative

    @property
    def rounding(self) -> float:
        """How far a sound computation may stray, relative to the largest number in it."""
        return min(256 * self.eps, self.rtol)

    @property
    def resolution(self) -> float:
        """The size of the terms whose sum is a derivative that cancels to zero."""
        return largest(*self.ys) / max(1, min(map(largest, self.xs)))

    def audit(self, what: str, size: float, doubt: float, zero_passes: bool, flat: bool) -> None:
        """Records what a comparison that found no fault could not have seen.

        The derivative has this `size`, and may be off by `doubt`. `flat` says that the function
        did not move at all.
        """
        if doubt <= max(0.1, self.rtol) * size + 1e-200 and not (zero_passes and size):
            return
        negligible = self.eps <= DOUBLE_EPS and doubt <= 1e-6
        blurred = f"cannot tell {what} from zero"
        if negligible or self.inner_mode:
            if zero_passes and not (negligible and (self.inner_mode or not size)):
                self.reservations.skip(f"{blurred}, since it is lost in rounding")
        elif not zero_passes:
            self.reservations.doubt(f"cannot tell whether single entries of {what} are right")
        elif flat and not size:
            self.reservations.doubt(blurred)
        else:
            self.reservations.give_up(blurred)


def take(
    mode: str, fn: Function, xs: Arrays, along: Arrays
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The value and the derivative."""
    if mode == "reverse":
        ys, pullback = jax.vjp(fn, *xs)
        return ys, list(pullback(list(along)))
    return jax.jvp(fn, tuple(xs), tuple(along))


def pick(xs: Arrays, indices: Sequence[int]) -> list[Array]:
    return [xs[i] for i in indices]


def wide(x: ArrayLike) -> np.ndarray:
    """As a NumPy array in double precision."""
    x = np.asarray(x)
    return x.astype(complex if x.dtype.kind == "c" else float, copy=False)


def largest(*xs: ArrayLike) -> float:
    return max((abs(wide(x)).max(initial=0) for x in xs), default=0)


def norm(*xs: ArrayLike) -> float:
    scale = largest(*xs) or 1.0
    return scale * float(np.sqrt(sum(np.sum(abs(wide(x) / scale) ** 2) for x in xs)))


def coarsest_eps(arrays: Arrays) -> float:
    dtypes = {getattr(x, "dtype", bool) for x in arrays}
    return max(float(jnp.finfo(d).eps) for d in dtypes if jnp.issubdtype(d, jnp.inexact))
