"""Checking that every way of taking a first derivative gives the same one."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from thunks.testing._problem import DOUBLE_EPS, Arrays, Problem, Run, largest, pick, take, wide
from thunks.testing._reference import Reference
from thunks.testing._verdict import RuleError, blame, require_close

_ALL_SUBSETS = 6  # beyond this many arguments, subsets are sampled


class Variant(NamedTuple):
    """Another way to take the first derivative."""

    when: str
    run: Run
    subset: Sequence[int] | None = None  # the leaves that it differentiates, if not all


class Baseline:
    """The plain derivative in one mode, and how far rounding may move it."""

    def __init__(self, problem: Problem, mode: str, reference: Reference | None) -> None:
        self.problem, self.mode, self.reference = problem, mode, reference
        self.is_reverse = mode == "reverse"
        self.along, self.labels = problem.along(mode), problem.labels(mode)
        self.take = functools.partial(take, mode)
        self.values, self.raw = problem.apply(mode)
        self.results = [wide(x) for x in self.raw]

    @functools.cached_property
    def shakes(self) -> list[list[float]]:
        """What rounding the inputs does to each value, and to each result."""
        shaken = self.problem.apply(self.mode, self.problem.shaken)
        return [
            [largest(np.nan_to_num(wide(x) - wide(s))) for x, s in zip(*pair)]
            for pair in zip((self.values, self.results), shaken)
        ]

    def compare(self, k: int, when: str, want: np.ndarray, got: np.ndarray) -> bool:
        """Raises unless rounding explains the difference, and returns whether that is small."""
        problem = self.problem
        size = largest(self.results[k], want)
        tolerance = problem.rtol * abs(want) + problem.rounding * size
        if not (abs(got - want) <= tolerance).all():
            tolerance += problem.rounding * problem.resolution + 16 * self.shakes[1][k]
            mode = f"{self.mode} mode {when}"
            require_close(problem.name, self.labels[k], mode, want, got, tolerance)
        return largest(got - want) <= max(0.2, 2 * problem.rtol) * max(size, largest(got))

    def require(
        self,
        when: str,
        actual: Arrays,
        expected: Arrays | None = None,
        only: Sequence[int] | None = None,
    ) -> None:
        problem = self.problem
        for k, got in zip(range(len(self.results)) if only is None else only, actual):
            if self.reference and expected is None:
                self.reference.check(problem, self.mode, k, got, when)
                continue
            want = wide((self.results if expected is None else expected)[k])
            if not self.compare(k, when, want, wide(got)) and problem.eps > DOUBLE_EPS:
                problem.reservations.doubt(
                    f"cannot tell whether {self.labels[k]} is right in {self.mode} mode {when}"
                )

    def check_precision(self, exact: "Baseline") -> None:
        """Against the same rule in double precision."""
        problem, when = self.problem, "against the same rule in double precision"
        for k, (want, got) in enumerate(zip(exact.results, self.results)):
            if not self.compare(k, when, want, got):
                problem.reservations.skip(
                    f"cannot tell {self.labels[k]} in {self.mode} mode from rounding: it is right "
                    "in double precision, but has no correct digit in its own"
                )

    def check_value(self) -> None:
        """The value under differentiation is the plain call's."""
        problem, mode = self.problem, f"{self.mode} mode, against the plain call"
        if (got := _types(self.values)) != (want := _types(problem.ys)):
            raise RuleError(f"{problem.name}: the value has type {got} in {mode}'s {want}.")
        for j, (y, value) in enumerate(zip(map(wide, problem.ys), map(wide, self.values))):
            tolerance = problem.rtol * abs(y) + problem.rounding * largest(value)
            if not (abs(value - y) <= tolerance).all():
                tolerance += 16 * self.shakes[0][j]
                require_close(problem.name, f"the value of output {j}", mode, y, value, tolerance)

    def check_types(self) -> None:
        models = self.problem.xs if self.is_reverse else self.problem.ys
        for label, got, want in zip(self.labels, _types(self.raw), _types(models)):
            if got != want:
                raise RuleError(
                    f"{self.problem.name}: {label} has the wrong dtype or shape in {self.mode} "
                    f"mode: expected {want}, actual {got}."
                )

    @functools.cached_property
    def _linear(self) -> Callable[[list[Any]], Arrays]:
        """The derivative, as a function of the cotangent or the tangent."""
        problem = self.problem
        if self.is_reverse and problem.eager:
            return jax.vjp(problem.fn, *problem.xs)[1]
        return lambda along: problem.apply(self.mode, along=along)[1]

    def check_repetition(self) -> None:
        """A pullback has no memory."""
        problem, mode = self.problem, f"{self.mode} mode when it is called twice"
        for label, *calls in zip(self.labels, self._linear(self.along), self._linear(self.along)):
            first, second = map(wide, calls)
            tolerance = problem.rounding * largest(first)
            require_close(problem.name, label, mode, first, second, tolerance)

    def check_linearity(self) -> None:
        def apply(along: Arrays) -> list[np.ndarray]:
            if not self.problem.promoted_from:
                along = [np.asarray(w).astype(u.dtype) for u, w in zip(self.along, along)]
            return [wide(x) for x in self._linear([*map(np.asarray, along)])]

        along = [wide(u) for u in self.along]
        other = [np.roll(u, 1, 0) / 2 if u.ndim and self.is_reverse else u / 2 for u in along]
        both = apply([u + w for u, w in zip(along, other)])
        differences = [s - w for s, w in zip(both, apply(other))]
        self.require("for a sum: it is not linear", differences, self.results)
        big = 2.0**20 if self.problem.eps < 1e-6 else 4.0
        for k in -big, 1 / big:
            scaled = [x / k for x in apply([k * u for u in along])]
            self.require(f"for a multiple by {k:g}: it is not linear", scaled, self.results)

    def check_jit(self) -> None:
        problem = self.problem
        with blame(problem.name, f"{self.mode} mode under jit"):
            results = problem.program(self.mode)(problem.xs, self.along)[1]
        self.require("under jit", results)

    def check(self, variants: Sequence[Variant]) -> None:
        runs = {f"{self.mode} mode {variant.when}": variant.run for variant in variants}
        for (when, _, subset), results in zip(variants, self.problem.together(runs, self.along)):
            if subset is None or self.is_reverse:
                self.require(when, results, only=subset)
            else:
                dxs = [dx if i in subset else np.zeros_like(dx) for i, dx in enumerate(self.along)]
                self.require(when, results, self._linear(dxs))

    def subsets(self, singly: bool = False) -> list[Variant]:
        """With `singly`, only each argument alone."""
        problem = self.problem

        def restricted(subset: Sequence[int]) -> Variant:
            def run(xs: Arrays, along: Arrays) -> Arrays:
                def fn(*moving: jax.Array) -> list[jax.Array]:
                    given = dict(zip(subset, moving))
                    return problem.fn(*(given.get(i, x) for i, x in enumerate(xs)))

                along = along if self.is_reverse else pick(along, subset)
                return self.take(fn, pick(xs, subset), along)[1]

            labels = ", ".join(problem.leaves[i].label for i in subset)
            return Variant(f"when only the subset ({labels}) is differentiated", run, subset)

        return [*map(restricted, _subsets(problem, singly))]

    def jitted(self) -> Variant:
        def run(xs: Arrays, along: Arrays) -> Arrays:
            with jax.checking_leaks():
                return self.take(jax.jit(lambda *xs: self.problem.fn(*xs)), xs, along)[1]

        return Variant("of the jitted function, as in grad(jit(f)), checked for leaks", run)

    def vmapped(self) -> list[Variant]:
        """The point under test is the second row of four, which most mix-ups of rows move."""
        problem = self.problem
        points = [problem.nearby(distance) for distance in (0.01, 0.02, 0.03)]
        directions = [[*map(problem.random, self.along)] for _ in points]

        def batch(second: Arrays, others: Sequence[Arrays]) -> list[jax.Array]:
            return [
                jnp.stack([first.astype(x.dtype), x, *(y.astype(x.dtype) for y in rest)])
                for x, first, *rest in zip(second, *others)
            ]

        def second_row(way: Run) -> Run:
            return lambda xs, us: [y[1] for y in way(batch(xs, points), batch(us, directions))]

        try:
            jax.eval_shape(lambda xs: jax.vmap(problem.fn)(*batch(xs, points)), problem.xs)
        except Warning:
            raise
        except Exception as error:
            reason = type(error).__name__
            problem.reservations.skip(f"vmap, which the function itself refuses: {reason}")
            return []
        ways: dict[str, Run] = {
            "under vmap": jax.vmap(lambda xs, along: self.take(problem.fn, xs, along)[1]),
            "of the vmapped function": lambda *args: self.take(jax.vmap(problem.fn), *args)[1],
        }
        return [Variant(when, second_row(way)) for when, way in ways.items()]


def _types(xs: Arrays) -> list[str]:
    return [
        f"{x.dtype if hasattr(x, 'dtype') else jnp.result_type(x)}{list(jnp.shape(x))}" for x in xs
    ]


def _subsets(problem: Problem, singly: bool) -> list[tuple[int, ...]]:
    """The leaves of each proper subset of the arguments, and a few single leaves."""
    argnums = sorted({leaf.argnum for leaf in problem.leaves})
    count = len(argnums)
    masks: Any = np.eye(count, dtype=bool)
    if not singly and count <= _ALL_SUBSETS:
        masks = itertools.product([False, True], repeat=count)
    elif not singly:
        masks = [*masks, *(problem.rng.random((32, count)) < 0.5)]
    subsets = [
        tuple(i for i, leaf in enumerate(problem.leaves) if mask[argnums.index(leaf.argnum)])
        for mask in masks
    ]
    subsets += [
        (int(i),) for i in problem.rng.permutation(len(problem.leaves))[: 0 if singly else 8]
    ]
    return sorted(
        {s for s in subsets if 0 < len(s) < len(problem.leaves)}, key=lambda s: (len(s), s)
    )
