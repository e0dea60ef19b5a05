"""Checking that every way of taking a first derivative gives the same one."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from thunks.testing._problem import Arrays, Problem, largest, pick, wide
from thunks.testing._verdict import RuleError, blame, require_close

_ALL_SUBSETS = 6  # beyond this many arguments, subsets are sampled


class Baseline:
    """The eager derivative in one mode, and how far rounding may move it."""

    def __init__(self, problem: Problem, mode: str) -> None:
        self.problem, self.mode = problem, mode
        self.is_reverse = mode == "reverse"
        self.along = problem.dys if self.is_reverse else problem.dxs
        if self.is_reverse:
            self.labels = [f"the cotangent of `{leaf.label}`" for leaf in problem.leaves]
        else:
            self.labels = [f"the tangent of output {j}" for j in range(len(problem.ys))]

        self.values, self.raw = self.take(problem.fn, problem.xs, self.along)
        self.results = [wide(x) for x in self.raw]
        shaken = self.take(problem.fn, problem.nearby(2 * problem.eps), self.along)
        self.value_slack = self._slack(self.values, shaken[0], 0)
        resolution = largest(*problem.ys) / max(1, min(map(largest, problem.xs)))
        self.slack = self._slack(self.results, shaken[1], resolution)

    def take(self, fn: Callable[..., Any], xs: Arrays, along: Arrays) -> tuple[Arrays, Arrays]:
        """The value and the derivative."""
        if self.is_reverse:
            ys, pullback = jax.vjp(fn, *xs)
            return ys, pullback(list(along))
        return jax.jvp(fn, tuple(xs), tuple(along))

    def _slack(self, results: Arrays, shaken: Arrays, resolution: float) -> list[float]:
        """Rounding in the computation, plus what rounding the inputs does to the result."""
        return [
            self.problem.rounding * (largest(x) + resolution)
            + 16 * largest(np.nan_to_num(wide(x) - wide(s)))
            for x, s in zip(results, shaken)
        ]

    def require(
        self,
        when: str,
        actual: Arrays,
        expected: Arrays | None = None,
        only: Sequence[int] | None = None,
    ) -> None:
        indices = range(len(self.results)) if only is None else only
        for k, got in zip(indices, actual):
            want = wide((self.results if expected is None else expected)[k])
            tolerance = self.problem.rtol * abs(want) + self.slack[k]
            require_close(
                self.problem.name,
                self.labels[k],
                f"{self.mode} mode {when}",
                want,
                wide(got),
                tolerance,
            )

    def check_value(self) -> None:
        """The value under differentiation is the plain call's."""
        problem, mode = self.problem, f"{self.mode} mode, against the plain call"
        if (got := _types(self.values)) != (want := _types(problem.ys)):
            raise RuleError(f"{problem.name}: the value has type {got} in {mode}'s {want}.")
        for j, (y, value) in enumerate(zip(problem.ys, self.values)):
            tolerance = problem.rtol * abs(wide(y)) + self.value_slack[j]
            require_close(
                problem.name, f"the value of output {j}", mode, wide(y), wide(value), tolerance
            )

    def check_types(self) -> None:
        models = self.problem.xs if self.is_reverse else self.problem.ys
        for label, got, want in zip(self.labels, _types(self.raw), _types(models)):
            if got != want:
                raise RuleError(
                    f"{self.problem.name}: {label} has the wrong dtype or shape in {self.mode} "
                    f"mode: expected {want}, actual {got}."
                )

    def check_linearity(self) -> None:
        """Also that a pullback has no memory."""
        problem = self.problem
        apply: Callable[[list[Any]], Arrays] = functools.partial(problem.push, problem.xs)
        if self.is_reverse:
            apply = jax.vjp(problem.fn, *problem.xs)[1]
        for label, *calls in zip(self.labels, apply(self.along), apply(self.along)):
            first, second = map(wide, calls)
            mode = f"{self.mode} mode when it is called twice"
            require_close(
                problem.name, label, mode, first, second, problem.rounding * largest(first)
            )
        other = [
            np.roll(u, 1, 0) * 0.5 if u.ndim and self.is_reverse else u * 0.5 for u in self.along
        ]
        other = [np.asarray(w, u.dtype) for u, w in zip(self.along, other)]
        both = apply([np.asarray(u + w, u.dtype) for u, w in zip(self.along, other)])
        self.require(
            "for a sum: it is not linear", [wide(s) - wide(w) for s, w in zip(both, apply(other))]
        )
        big = 2.0**20 if problem.eps < 1e-6 else 4.0
        for k in -big, 1 / big:
            scaled = apply([np.asarray(k * u, u.dtype) for u in self.along])
            self.require(
                f"for a multiple by {k:g}: it is not linear", [wide(x) / k for x in scaled]
            )

    def check_subsets(self) -> None:
        problem = self.problem
        subsets = _subsets(problem)

        def restricted(xs: Arrays, along: Arrays, subset: Sequence[int]) -> Arrays:
            def fn(*moving: Any) -> Arrays:
                given = dict(zip(subset, moving))
                return problem.fn(*(given.get(i, x) for i, x in enumerate(xs)))

            with blame(problem.name, f"{self.mode} mode {_when(problem, subset)}"):
                return self.take(
                    fn, pick(xs, subset), along if self.is_reverse else pick(along, subset)
                )[1]

        run = problem.jit(lambda xs, along: [restricted(xs, along, s) for s in subsets])
        for subset, results in zip(subsets, run(problem.xs, self.along)):
            if self.is_reverse:
                self.require(_when(problem, subset), results, only=subset)
            else:
                dxs = [dx if i in subset else np.zeros_like(dx) for i, dx in enumerate(self.along)]
                self.require(_when(problem, subset), results, problem.push(problem.xs, dxs))

    def check_leaks(self) -> None:
        problem = self.problem
        with (
            blame(problem.name, f"{self.mode} mode, checked for leaked tracers,"),
            jax.checking_leaks(),
        ):
            jax.eval_shape(
                lambda xs: self.take(jax.jit(lambda *xs: problem.fn(*xs)), xs, self.along),
                problem.xs,
            )

    def check_jit(self) -> None:
        problem = self.problem

        def both(xs: Arrays, along: Arrays) -> list[Arrays]:
            return [self.take(fn, xs, along)[1] for fn in (problem.fn, problem.compiled)]

        with blame(problem.name, f"{self.mode} mode under jit"):
            inside, outside = jax.jit(both)(problem.xs, self.along)
        self.require("under jit", inside)
        self.require("of the jitted function, as in grad(jit(f))", outside)

    def check_vmap(self) -> None:
        """The point under test is the second row of four, which most mix-ups of rows move."""
        problem = self.problem
        try:
            jax.eval_shape(jax.vmap(problem.fn), *(np.stack([x] * 4) for x in problem.xs))
        except Exception:  # then vmap is no concern of the rule's
            return
        xs = [
            np.stack(rows)
            for rows in zip(
                problem.nearby(0.01), problem.xs, problem.nearby(0.02), problem.nearby(0.03)
            )
        ]
        along = [
            np.stack([problem.random(u), u, problem.random(u), problem.random(u)])
            for u in self.along
        ]

        def both(xs: Arrays, along: Arrays) -> list[Arrays]:
            inside = jax.vmap(lambda xs, along: self.take(problem.fn, xs, along)[1])(xs, along)
            return [inside, self.take(jax.vmap(problem.fn), xs, along)[1]]

        with blame(problem.name, f"{self.mode} mode under vmap"):
            results = jax.jit(both)(xs, along)
        for when, rows in zip(["under vmap", "of the vmapped function"], results):
            self.require(when, [wide(x)[1] for x in rows])


def _types(xs: Arrays) -> list[str]:
    return [f"{jnp.result_type(x)}{list(jnp.shape(x))}" for x in xs]


def _subsets(problem: Problem) -> list[tuple[int, ...]]:
    """The leaves of each proper subset of the arguments, and a few single leaves."""
    argnums = sorted({leaf.argnum for leaf in problem.leaves})
    count = len(argnums)
    if count <= _ALL_SUBSETS:
        masks: Any = itertools.product([False, True], repeat=count)
    else:
        masks = [*np.eye(count, dtype=bool), *(problem.rng.random((32, count)) < 0.5)]
    subsets = [
        tuple(i for i, leaf in enumerate(problem.leaves) if mask[argnums.index(leaf.argnum)])
        for mask in masks
    ]
    subsets += [(int(i),) for i in problem.rng.permutation(len(problem.leaves))[:8]]
    return sorted(
        {s for s in subsets if 0 < len(s) < len(problem.leaves)}, key=lambda s: (len(s), s)
    )


def _when(problem: Problem, subset: Sequence[int]) -> str:
    labels = ", ".join(problem.leaves[i].label for i in subset)
    return f"when only the subset ({labels}) is differentiated"
