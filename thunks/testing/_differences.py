"""Sixth-order finite differences that choose their own step and know their own error."""

from collections.abc import Callable

import numpy as np


def shortest_reach(scale: float, eps: float) -> float:
    """Below this, the smallest of the four steps that an estimate needs is lost in rounding."""
    return 2 * scale * eps * _ratio(eps) ** 3


def _ratio(eps: float) -> int:
    return 4 if eps < 1e-10 else 2


def differentiate(
    along: Callable[[float], np.ndarray], scale: float, eps: float, reach: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The derivative of the vector `along(t)` at 0, a bound on each entry's error, and its kink.

    No one step suits every function: `log` at 1e-6 needs a tiny one, `exp` there a large one,
    and `sin` at 1e6 one far below its input's `scale`. So take central differences on a ladder
    of steps, extrapolate each three neighbours (Richardson), and climb from the smallest step
    for as long as the estimates get sharper and stay consistent. No step exceeds `reach`.
    """
    ratio = _ratio(eps)
    smallest = 2.0 ** np.floor(np.log2(min(2 * scale * eps**0.8, reach / ratio**3)))
    count = 1 + int(np.log2(reach / smallest) / np.log2(ratio))
    steps = smallest * float(ratio) ** np.arange(count)[:, None]
    above, below = (np.array([along(sign * h) for h in steps[:, 0]]) for sign in (1, -1))
    slopes = (above - below) / (2 * steps)
    size = np.maximum(abs(above), abs(below))
    rounding = eps * (size + scale * abs(slopes)) + np.finfo(float).tiny
    noise = np.maximum(rounding, _observed_noise(slopes, steps, size, eps))

    estimates = slopes
    for order in 2, 4:
        estimates = estimates[:-1] + (estimates[:-1] - estimates[1:]) / (ratio**order - 1)
    errors = abs(np.diff(estimates, axis=0)) + 4 * (noise / steps)[:-3]
    errors[1:] = np.maximum(errors[1:], abs(np.diff(estimates, axis=0))[:-1])

    best, bound = estimates[0], errors[0]
    climbing = np.isfinite(bound)
    for estimate, error in zip(estimates[1:], errors[1:]):
        climbing &= (abs(estimate - best) <= 2 * (bound + error)) & (error < 100 * bound)
        sharper = climbing & (error < bound)
        best, bound = np.where(sharper, estimate, best), np.where(sharper, error, bound)

    # Large steps that saw nothing may have stepped over something.
    unresolved = abs(best) < 10 * bound
    bound = np.where(unresolved, np.maximum(bound, 4 * noise[0] / min(scale, 1)), bound)
    return best, bound, _kink((above + below) / 2, steps, noise)


def _kink(even: np.ndarray, steps: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """How far the slopes on either side are from their mean.

    The even part of a function grows like h² where it is smooth, and like h at a kink.
    """
    growth = np.diff(even, axis=0) / np.diff(steps, axis=0)
    visible = (abs(growth) > 40 * (noise / steps)[1:])[:-1]
    is_first = visible & (visible.cumsum(axis=0) == 1)
    is_steady = abs(np.diff(growth, axis=0)) < 0.1 * abs(growth[:-1])
    return 1.1 * np.where(is_first & is_steady, abs(growth[:-1]), 0).sum(axis=0)


def _observed_noise(
    slopes: np.ndarray, steps: np.ndarray, size: np.ndarray, eps: float
) -> np.ndarray:
    """The noise that the smallest steps reveal, which cancellation makes far more than eps * size.

    Rounding may leave the function flat for a while. The jump that ends such a plateau is noise
    too, unless it is so large that it must be a kink.
    """
    jumps = abs(np.diff(slopes, axis=0)) * steps[1:]
    plausible = 1e3 * eps * np.maximum(1, size[0])
    is_noise = (jumps > 0) & ((np.arange(len(jumps)) < 3)[:, None] | (jumps <= plausible))
    since_first = np.logical_or.accumulate(is_noise).cumsum(axis=0)
    first = is_noise & (since_first <= 3)
    return np.where(first, jumps, 0).max(axis=0)
