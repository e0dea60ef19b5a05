"""Checking both modes against finite differences."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from thunks.testing._differences import differentiate, shortest_reach
from thunks.testing._problem import DOUBLE_EPS, Arrays, Problem, largest, norm, wide
from thunks.testing._verdict import Bound, RuleError, excess, likely_cause, mismatch, require_close

_ONE_BY_ONE = 9  # a leaf with more entries is probed in groups
_SUSPICIOUS = 1e-6  # a group with this relative error may hold one entry that is far off


@dataclass(frozen=True)
class Probe:
    """How the outputs move when one input leaf moves in one direction."""

    direction: np.ndarray
    slopes: list[np.ndarray]
    errors: list[np.ndarray]
    kinks: list[np.ndarray]
    is_aligned: bool  # with the cotangent, so that the terms add up, and so do their errors


@dataclass(frozen=True)
class Comparison:
    """What a probe measured, beside what the rule claims."""

    expected: np.ndarray
    actual: np.ndarray
    size: Bound  # what `rtol` is relative to
    noise: Bound  # of the differences
    rounding: Bound  # of the rule
    kink: Bound

    def tolerance(self, rtol: float) -> Bound:
        return rtol * self.size + self.noise + self.rounding

    def wrongness(self, rtol: float, allowance: Bound = 0) -> float:
        tolerance = self.tolerance(rtol) + allowance
        return float(excess(self.expected, self.actual, tolerance).max(initial=0))

    @property
    def residual(self) -> np.ndarray:
        return self.actual - self.expected

    @property
    def doubt(self) -> float:
        """How far the claim may be from the truth."""
        return largest(self.residual) + largest(self.noise)


def check_against_differences(
    problem: Problem, cotangents: Mapping[tuple[int, ...], Arrays], forward: bool
) -> None:
    """`cotangents` holds the rule's, for each set of used outputs, and first for all of them."""
    blurs = {used: _blurs(problem, used, dxs) for used, dxs in cotangents.items()}
    for i in range(len(problem.xs)):
        claims = [(used, wide(dxs[i])) for used, dxs in cotangents.items()]
        found = _probes(problem, i, claims[0][1] if claims else None)
        for used, dx in claims:
            _check_reverse(problem, i, found, dx, used, blurs[used][i])
        if forward:
            _check_forward(problem, i, found)


def _blurs(problem: Problem, used: Sequence[int], dxs: Arrays) -> list[float]:
    """How far rounded constants may move a typical entry of each cotangent.

    A promoted function and its rule each keep constants, such as 1/3, of the lower precision.
    That acts like rounding the inputs and the result.
    """
    if not problem.promoted_from:
        return [0] * len(dxs)
    shaken = problem.apply("reverse", problem.shaken, problem.dys_of(used))[1]
    return [
        (problem.promoted_from * norm(dx) + norm(np.nan_to_num(dx - other, posinf=0, neginf=0)))
        / np.sqrt(dx.size)
        for dx, other in zip(dxs, shaken)
    ]


def _probe(problem: Problem, i: int, direction: np.ndarray, is_aligned: bool = False) -> Probe:
    x = wide(problem.xs[i])

    def along(t: float) -> np.ndarray:
        moved = problem.as_input(i, x + t * direction)
        try:
            ys = problem.compiled(*problem.xs[:i], moved, *problem.xs[i + 1 :])
            return np.concatenate([wide(y).ravel() for y in ys])
        except Warning:
            raise
        except Exception:  # the step left the function's domain
            return np.full(sum(y.size for y in problem.ys), np.nan)

    scale = max(largest(x[direction != 0]) or largest(x) or 1.0, 1e-3 * largest(x))
    reach, shortest = problem.reach(scale), shortest_reach(scale, problem.eps)
    if reach < shortest:
        raise ValueError(
            f"check_rule: max_step is {problem.max_step}, which is lost in the rounding of "
            f"`{problem.leaves[i].label}`. Choose more than {shortest:.2g}, or pass reference=."
        )
    results = differentiate(along, scale, problem.eps, reach / largest(direction))
    if not all(np.isfinite(r).all() for r in results):
        raise RuleError(
            f"{problem.name}: the finite differences for `{problem.leaves[i].label}` are NaN or "
            f"infinite, so {problem.mode('either')} cannot be checked. Choose a point inside the "
            "function's domain, or name the input's structure with structure=."
        )
    ends = np.cumsum([y.size for y in problem.ys])[:-1]
    slopes, errors, kinks = (
        [part.reshape(y.shape) for part, y in zip(np.split(r, ends), problem.ys)] for r in results
    )
    return Probe(direction, slopes, errors, kinks, is_aligned)


def _probes(problem: Problem, i: int, claimed: np.ndarray | None) -> list[Probe]:
    """Moves each entry alone, or in groups whose claimed cotangents are of one magnitude.

    Grouping keeps a large cotangent from drowning a small one. In low precision, one more probe
    goes uphill in every entry, where n terms stand √n times higher above the noise.
    """
    x = wide(problem.xs[i])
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
    found = [_probe(problem, i, v) for v in {v.tobytes(): v for v in directions}.values()]
    if problem.eps > DOUBLE_EPS and x.size > _ONE_BY_ONE:
        uphill = claimed if claimed is not None and claimed.any() else x
        signs = np.sign(np.nan_to_num(uphill.real))
        found += [_probe(problem, i, v, True) for v in _within(problem, i, signs)]
    return found


def _within(problem: Problem, i: int, v: np.ndarray) -> Iterator[np.ndarray]:
    """The real and, for a complex leaf, the imaginary direction, within the leaf's structure."""
    for unit in (1 + 0j, 1j) if np.iscomplexobj(problem.xs[i]) else (1,):
        if (direction := problem.leaves[i].project(np.asarray(unit * v))).any():
            yield direction


def _worst_entry(problem: Problem, i: int, p: Probe, compare: Callable[[Probe], Comparison]) -> int:
    """Halves the entries that `p` moves, and keeps the half that is more wrong."""
    entries, whole = np.flatnonzero(p.direction), compare(p).residual
    while len(entries) > 1:
        first, second = np.array_split(entries, 2)
        v = problem.leaves[i].project(p.direction * _at(first, p.direction.shape))
        part = compare(_probe(problem, i, v)).residual
        rest = whole - part
        entries, whole = (first, part) if largest(part) >= largest(rest) else (second, rest)
    return int(entries[0])


def _alone(problem: Problem, i: int, entry: int) -> list[Probe]:
    return [_probe(problem, i, v) for v in _within(problem, i, _at([entry], problem.xs[i].shape))]


def _suspects(
    problem: Problem, found: Sequence[Probe], compare: Callable[[Probe], Comparison]
) -> Iterator[Probe]:
    """The groups within `rtol` that are not exact: `rtol` of a long sum exceeds a whole term."""
    for p in found:
        is_group = np.count_nonzero(p.direction) > 2 and not p.is_aligned
        if is_group and compare(p).wrongness(min(problem.rtol, _SUSPICIOUS)) > 1:
            yield p


def _check_forward(problem: Problem, i: int, found: Sequence[Probe]) -> None:
    still = [np.zeros(x.shape, x.dtype) for x in problem.xs]
    scales = [largest(*(p.slopes[j] for p in found)) for j in range(len(problem.ys))]
    floor = _joined(problem.rounding * s + np.zeros(y.shape) for s, y in zip(scales, problem.ys))
    ends = np.cumsum([y.size for y in problem.ys])[:-1]
    tangents: dict[bytes, np.ndarray] = {}

    def tangent(p: Probe, xs: Arrays | None = None) -> np.ndarray:
        dxs = [*still[:i], p.direction.astype(still[i].dtype), *still[i + 1 :]]
        return _joined(map(wide, problem.apply("forward", xs, dxs)[1]))

    def compare(p: Probe) -> Comparison:
        if (key := p.direction.tobytes()) not in tangents:
            tangents[key] = tangent(p)
        slopes, errors = _joined(p.slopes), _joined(p.errors)
        return Comparison(slopes, tangents[key], abs(slopes), 2 * errors, floor, _joined(p.kinks))

    def per_entry(p: Probe) -> float:
        """How far the outputs typically move for one entry of the input."""
        return norm(compare(p).actual) / norm(p.direction)

    size = max(map(per_entry, found))

    def require(p: Probe) -> None:
        c = compare(p)
        tolerance = c.tolerance(problem.rtol) + c.kink
        if problem.promoted_from:  # as in `_blurs`
            tolerance += problem.promoted_from * min(size * norm(p.direction), largest(c.expected))
            tolerance += np.nan_to_num(abs(tangent(p, problem.shaken) - c.actual), posinf=0)
        for j, parts in enumerate(zip(*(np.split(x, ends) for x in (c.actual, tolerance)))):
            what = f"the tangent of output {j} for `{problem.leaves[i].label}`"
            actual, allowed = (x.reshape(problem.ys[j].shape) for x in parts)
            actual = actual if np.iscomplexobj(problem.ys[j]) else actual.real
            require_close(problem.name, what, problem.mode("forward"), p.slopes[j], actual, allowed)

    for p in found:
        require(p)
    for p in _suspects(problem, found, compare):
        for single in _alone(problem, i, _worst_entry(problem, i, p, compare)):
            require(single)

    comparisons = [compare(p) for p in found]
    problem.audit(
        f"the tangent for `{problem.leaves[i].label}` in {problem.mode('forward')}",
        size,
        max(c.doubt for p, c in zip(found, comparisons) if not p.is_aligned),
        all((abs(c.expected) <= c.tolerance(problem.rtol)).all() for c in comparisons),
        flat=not any(c.expected.any() for c in comparisons),
    )


def _compare_reverse(problem: Problem, used: Sequence[int], dx: np.ndarray, p: Probe) -> Comparison:
    """<dx, v> = <dy, J v> for the probed direction v."""
    dys = {j: wide(problem.dys[j]) for j in used}
    expected = sum((dy * p.slopes[j]).sum().real for j, dy in dys.items())
    terms = np.where(p.direction != 0, dx * p.direction, 0).real
    errors = [abs(dy * p.errors[j]) for j, dy in dys.items()]
    return Comparison(
        np.asarray(expected),
        terms.sum(),
        size=max(abs(expected), norm(terms)),
        noise=max(4 * norm(*errors), p.is_aligned * sum(map(np.sum, errors))),
        rounding=problem.rounding * largest(dx) * norm(p.direction),
        kink=sum(abs(dy * p.kinks[j]).sum() for j, dy in dys.items()),
    )


def _check_reverse(
    problem: Problem,
    i: int,
    found: Sequence[Probe],
    dx: np.ndarray,
    used: Sequence[int],
    blur: float,
) -> None:
    compare = functools.partial(_compare_reverse, problem, used, dx)
    what, mode = problem.labels("reverse")[i], problem.mode("reverse")
    if len(used) < len(problem.ys):
        mode += f" when output {used[0]} is used alone"

    def wrongness(p: Probe, dx: np.ndarray = dx) -> float:
        c = _compare_reverse(problem, used, dx, p)
        return c.wrongness(problem.rtol, c.kink + blur * norm(p.direction))

    def fault(entry: int, singles: Sequence[Probe]) -> RuleError:
        index = np.unravel_index(entry, dx.shape)
        units = [p.direction[index] / abs(p.direction[index]) for p in singles]
        right = sum(compare(p).expected / unit for p, unit in zip(singles, units))
        actual = sum(compare(p).actual / unit for p, unit in zip(singles, units))
        cause = likely_cause(
            dx,
            np.divide(actual, right),
            lambda dx: all(wrongness(p, dx) <= 1 for p in [*found, *singles]),
        )
        return mismatch(problem.name, what, mode, index, right, actual, cause)

    if not np.isfinite(dx).all():
        entry = int(np.flatnonzero(~np.isfinite(dx))[0])
        raise fault(entry, _alone(problem, i, entry))
    failed = wrongness(worst := max(found, key=wrongness)) > 1
    for p in [worst] if failed else _suspects(problem, found, compare):
        entry = _worst_entry(problem, i, p, compare)
        singles = _alone(problem, i, entry)
        if failed or any(wrongness(single) > 1 for single in singles):
            raise fault(entry, singles)

    if len(used) == len(problem.ys):
        of_zero = [_compare_reverse(problem, used, 0 * dx, p) for p in found]
        problem.audit(
            f"{what} in {mode}",
            largest(dx),
            max(compare(p).doubt for p in found if not p.is_aligned),
            all(c.wrongness(problem.rtol) <= 1 for c in of_zero),
            flat=not any(c.expected for c in of_zero),
        )


def _at(entries: np.ndarray | Sequence[int] | int, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape)
    mask.flat[entries] = 1
    return mask


def _joined(xs: Iterable[ArrayLike]) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in xs])
