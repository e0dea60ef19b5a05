"""Checking both modes against finite differences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thunks.testing._differences import differentiate
from thunks.testing._problem import Arrays, Problem, largest, wide
from thunks.testing._verdict import RuleError, excess, likely_cause, mismatch, require_close

_ONE_BY_ONE = 9  # a leaf with more entries is probed in groups


@dataclass(frozen=True)
class Probe:
    """How the outputs move when one input leaf moves in one direction."""

    direction: np.ndarray
    slopes: list[np.ndarray]
    errors: list[np.ndarray]


def probe(problem: Problem, i: int, direction: np.ndarray) -> Probe:
    x, dtype = wide(problem.xs[i]), problem.xs[i].dtype

    def along(t: float) -> np.ndarray:
        moved = np.asarray(x + t * direction).astype(dtype)
        try:
            ys = problem.compiled(*problem.xs[:i], moved, *problem.xs[i + 1 :])
            return np.concatenate([wide(y).ravel() for y in ys])
        except Exception:  # the step left the function's domain
            return np.full(sum(y.size for y in problem.ys), np.nan)

    scale = largest(x[direction != 0]) or largest(x) or 1.0
    results = differentiate(along, max(scale, 1e-3 * largest(x)), problem.eps)
    if not all(np.isfinite(r).all() for r in results):
        raise RuleError(
            f"{problem.name}: the finite differences for `{problem.leaves[i].label}` are NaN or "
            f"infinite, so {problem.mode('either')} cannot be checked. Choose a point inside the "
            "function's domain, or name the input's structure with structure=."
        )
    ends = np.cumsum([y.size for y in problem.ys])[:-1]
    slopes, errors = (
        [part.reshape(y.shape) for part, y in zip(np.split(r, ends), problem.ys)] for r in results
    )
    return Probe(direction, slopes, errors)


def probes(problem: Problem, i: int, claimed: np.ndarray | None) -> list[Probe]:
    """Moves each entry alone, or in groups whose claimed cotangents are of one magnitude.

    Grouping keeps a large cotangent from drowning a small one.
    """
    x = problem.xs[i]
    if x.size <= _ONE_BY_ONE:
        groups: np.ndarray = np.arange(x.size).reshape(x.shape)
    elif claimed is None:
        groups = np.zeros(x.shape)
    else:
        groups = np.nan_to_num(np.log10(largest(claimed) / abs(claimed)) // 3).clip(0, 5)
    weights = np.ones(x.shape) if x.size <= _ONE_BY_ONE else wide(problem.random(x)).real
    directions = [
        v for g in np.unique(groups) for v in _within(problem, i, weights * (groups == g))
    ]
    return [probe(problem, i, v) for v in {v.tobytes(): v for v in directions}.values()]


def _within(problem: Problem, i: int, v: np.ndarray) -> Iterator[np.ndarray]:
    """The real and, for a complex leaf, the imaginary direction, within the leaf's structure."""
    for unit in (1 + 0j, 1j) if np.iscomplexobj(problem.xs[i]) else (1,):
        if (direction := problem.leaves[i].project(np.asarray(unit * v))).any():
            yield direction


def check_forward(problem: Problem, i: int, found: Sequence[Probe], push: Any) -> None:
    still = [np.zeros(x.shape, x.dtype) for x in problem.xs]
    results = [
        [
            wide(dy)
            for dy in push(
                problem.xs, [*still[:i], p.direction.astype(still[i].dtype), *still[i + 1 :]]
            )
        ]
        for p in found
    ]
    for j in range(len(problem.ys)):
        floor = problem.rounding * largest(*(p.slopes[j] for p in found))
        for p, dys in zip(found, results):
            tolerance = problem.rtol * abs(p.slopes[j]) + 2 * p.errors[j] + floor
            what = f"the tangent of output {j} for `{problem.leaves[i].label}`"
            require_close(
                problem.name, what, problem.mode("forward"), p.slopes[j], dys[j], tolerance
            )


def check_reverse(
    problem: Problem, i: int, found: Sequence[Probe], dx: np.ndarray, used: Sequence[int]
) -> None:
    """Checks <dx, v> = <dy, J v> for each probed direction v."""
    dys = [wide(dy) for dy in problem.dys]

    def expected(p: Probe) -> float:
        return sum((dys[j] * p.slopes[j]).sum().real for j in used)

    def wrongness(p: Probe, dx: np.ndarray) -> float:
        terms = np.where(p.direction != 0, dx * p.direction, 0).real
        tolerance = (
            problem.rtol * max(abs(expected(p)), _norm([terms]))
            + 4 * _norm([dys[j] * p.errors[j] for j in used])
            + problem.rounding * largest(dx) * _norm([p.direction])
        )
        return float(excess(expected(p), terms.sum(), tolerance))

    worst = max(found, key=lambda p: wrongness(p, dx))
    if wrongness(worst, dx) <= 1 and np.isfinite(dx).all():
        return

    entries = np.flatnonzero(worst.direction if np.isfinite(dx).all() else ~np.isfinite(dx))
    while len(entries) > 1:  # keep the half that is more wrong
        errors = []
        for half in (halves := np.array_split(entries, 2)):
            part = np.where(_indicator(half, dx.shape), worst.direction, 0)
            p = probe(problem, i, problem.leaves[i].project(part))
            errors.append(abs(expected(p) - (dx * p.direction).sum().real))
        entries = halves[np.argmax(errors)]
    index = np.unravel_index(entries[0], dx.shape)
    right, actual = 0.0, 0.0
    for v in _within(problem, i, _indicator(entries, dx.shape)):
        unit = v[index] / abs(v[index])
        right += expected(probe(problem, i, v)) / unit
        actual += np.where(v != 0, dx * v, 0).sum().real / unit
    factor = np.divide(actual, right)
    cause = likely_cause(dx, factor, lambda dx: all(wrongness(p, dx) <= 1 for p in found))
    mode = problem.mode("reverse")
    if len(used) < len(dys):
        mode += f" when output {used[0]} is used alone"
    raise mismatch(
        problem.name,
        f"the cotangent of `{problem.leaves[i].label}`",
        mode,
        index,
        right,
        actual,
        cause,
    )


def _indicator(entries: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.isin(np.arange(np.prod(shape, dtype=int)), entries).reshape(shape).astype(float)


def _norm(xs: Arrays) -> float:
    return float(np.hypot.reduce(np.concatenate([[0], *(np.abs(x).ravel() for x in xs)])))
