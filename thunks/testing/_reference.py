"""Checking every entry against plain autodiff of a naive version of the function."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from thunks.testing._pose import intermediates, traced
from thunks.testing._problem import (
    Array,
    Arrays,
    Function,
    Problem,
    coarsest_eps,
    largest,
    norm,
    wide,
)
from thunks.testing._verdict import Bound, InconclusiveError, RuleError, require_close

_LARGE = 5_000_000  # entries computed in all, from which a run costs more than a compile
_SHORTEST_ROW = 8


class Reference:
    """The naive function as written, and its `truth`: in double precision where it can be."""

    def __init__(self, naive: Problem, truth: Problem, is_large: bool) -> None:
        self.naive, self.truth, self.is_large = naive, truth, is_large
        self._results: dict[tuple[str, tuple[int, ...]], tuple[Arrays, Arrays]] = {}

    @staticmethod
    def of(problem: Problem, fn: Function, mode: str) -> "Reference":
        eqns = traced(fn, problem.xs)
        types, traceable = intermediates(eqns), eqns is not None
        naive = dataclasses.replace(problem, fn=fn, traceable=traceable, eager=not traceable)
        if (got := _shapes(naive.output_types)) != (want := _shapes(problem.ys)):
            raise ValueError(
                f"check_rule: the outputs of reference have shapes {got}, but those of "
                f"{problem.name} have {want}. Return the same values from both."
            )
        eps = coarsest_eps([*problem.xs, *naive.output_types, *types])
        naive = dataclasses.replace(naive, eps=eps).follow(problem)
        is_large = sum(getattr(t, "size", 0) for t in types) > _LARGE
        return Reference(naive, naive.in_double([mode]) or naive, is_large)

    def derivative(self, mode: str, like: Problem) -> "Reference":
        """The reference for `like`, which is the derivative of this one's problem."""
        naive = self.naive.derivative(mode).follow(like)
        truth = naive if self.truth is self.naive else self.truth.derivative(mode).follow(like)
        return Reference(naive, truth, self.is_large)

    def check_value(self, problem: Problem, mode: str) -> None:
        for j, y in enumerate(problem.ys):
            self._require(problem, f"the value of output {j}", "the plain call", y, mode, (), 0, j)

    def check(
        self,
        problem: Problem,
        mode: str,
        k: int,
        actual: Array,
        when: str = "",
        used: tuple[int, ...] = (),
    ) -> None:
        """Result `k` of a derivative. `used` are the outputs that have a cotangent, if not all."""
        where = f"{problem.mode(mode)} {when}".rstrip()
        self._require(problem, problem.labels(mode)[k], where, actual, mode, used, 1, k)

    def _run(
        self, problem: Problem, mode: str, used: Sequence[int], xs: Arrays | None = None
    ) -> tuple[Arrays, Arrays]:
        return problem.apply(mode, xs, problem.dys_of(used) if used else None)

    def _require(
        self,
        problem: Problem,
        what: str,
        where: str,
        actual: Array,
        mode: str,
        used: tuple[int, ...],
        part: int,  # 0 for a value, 1 for a derivative
        k: int,
    ) -> None:
        # Only a cotangent's part within its input's structure means anything.
        is_cotangent = part == 1 and mode == "reverse"
        restrict = problem.leaves[k].project if is_cotangent else np.asarray
        if (mode, used) not in self._results:
            self._results[mode, used] = self._run(self.truth, mode, used)
        want, got = restrict(wide(self._results[mode, used][part][k])), restrict(wide(actual))
        if not np.isfinite(want).all():
            raise InconclusiveError(
                f"{problem.name}: cannot tell whether {what} is right in {where}, since the "
                "reference's is NaN or infinite. Choose another point, or leave out reference=."
            )

        eps = max(problem.eps, self.truth.eps)
        constants = max(problem.promoted_from, self.truth.promoted_from)
        rounding = max(min(256 * eps, max(4 * eps, 1e-4)), constants)
        underflow = float(jax.numpy.finfo(actual.dtype).tiny)
        tolerance = problem.rtol * abs(want) + rounding * _scale(want) + underflow
        if part and largest(want) <= 1e-12 * min(problem.resolution, 1e3):  # it cancels to zero
            tolerance = tolerance + rounding * problem.resolution
            if (abs(got - want) <= tolerance).all():
                return

        if not (abs(got - want) <= tolerance).all():
            # Allow what rounding the inputs does, and what the naive function loses itself.
            points = (self.truth.nearby(max(eps, constants) / 2) for _ in range(2))
            others = [self._run(self.truth, mode, used, xs) for xs in points]
            others += [self._run(self.naive, mode, used)] if self.naive.eps <= eps else []
            errors = [np.nan_to_num(restrict(wide(x[part][k])) - want, posinf=0) for x in others]
            noise = functools.reduce(np.maximum, map(abs, errors))
            if norm(got - want) <= norm(tolerance) + 4 * norm(noise):
                tolerance = tolerance + 4 * _scale(noise)
            try:
                require_close(problem.name, what, where, want, got, tolerance)
            except RuleError as error:
                raise RuleError(f"{error}\n  expected values are the reference's") from None
        if part and not used:
            zero_passes = bool((abs(want) <= tolerance).all())
            doubt = largest(got - want) / 2
            problem.audit(f"{what} in {where}", largest(got), doubt, zero_passes, not want.any())


def _scale(x: np.ndarray) -> Bound:
    """For each entry, the size of its neighbours: rows and columns often have scales of their own.

    One that is smaller than most may have cancelled, so it counts as typical.
    """
    sizes = abs(x)
    rows = [sizes.max(d, keepdims=True) for d, n in enumerate(x.shape) if n >= _SHORTEST_ROW]
    if not rows or not x.size:
        return sizes.max(initial=0)
    return functools.reduce(np.minimum, (np.maximum(row, np.median(row)) for row in rows))


def _shapes(xs: Arrays) -> list[tuple[int, ...]]:
    return [x.shape for x in xs]
