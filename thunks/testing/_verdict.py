"""Saying what went wrong."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import SupportsInt

import numpy as np

from thunks.testing._compiled import NoDoubleForm

Bound = np.ndarray | float  # for each entry, or one for all


class RuleError(AssertionError):
    """A derivative rule failed a check.

    >>> square = thunks.scalar_rule(jnp.square, lambda y, x: -2 * x)
    >>> try:
    ...     thunks.testing.check_rule(square, 3.0)
    ... except thunks.testing.RuleError as error:
    ...     print(str(error).splitlines()[0])
    square: the cotangent of `x` is wrong in reverse mode.
    """


class InconclusiveError(RuleError):
    """`check_rule` cannot tell whether a rule is right, because one returning zero would pass.

    >>> try:
    ...     thunks.testing.check_rule(lambda x: 1e20 + jnp.sin(x), 1.0)
    ... except thunks.testing.InconclusiveError:
    ...     print("The change is lost in the value's rounding.")
    The change is lost in the value's rounding.
    """


class CheckWarning(UserWarning):
    """`check_rule` found no fault, but one of its checks could not run or was too coarse.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True) as said:
    ...     warnings.simplefilter("always")
    ...     thunks.testing.check_rule(lambda x: x**2 if x > 0 else -x, 1.0)  # which jit refuses
    >>> said[0].category.__name__
    'CheckWarning'
    """


class Reservations:
    """What stands between finding no fault and a pass. It is said last, as a fault says more."""

    def __init__(self) -> None:
        self._skipped: list[str] = []
        self._doubts: list[str] = []
        self._blind: list[str] = []

    def skip(self, reason: str) -> None:
        self._skipped.append(reason)

    def doubt(self, reason: str) -> None:
        self._doubts.append(reason)

    def give_up(self, reason: str) -> None:
        self._blind.append(reason)

    def declare(self, name: str, advice: str) -> None:
        """Raises or warns, on behalf of the caller's caller."""

        def message(heading: str, reasons: list[str], *ending: str) -> str:
            lines = [f"  {reason}" for reason in dict.fromkeys(reasons)]
            return "\n".join([f"{name}: {heading}", *lines, *ending])

        heading = "no fault was found, but rounding or a kink may hide one."
        if self._blind:
            raise InconclusiveError(message(heading, self._blind, advice))
        if self._doubts:
            warnings.warn(message(heading, self._doubts, advice), CheckWarning, stacklevel=3)
        if self._skipped:
            text = message("no fault was found, but not every check could run.", self._skipped)
            warnings.warn(text, CheckWarning, stacklevel=3)


@contextlib.contextmanager
def blame(name: str, mode: str, advice: str = "") -> Iterator[None]:
    """Reports an exception in the rule as a failed check. A warning made an error stays itself."""
    try:
        yield
    except (RuleError, NoDoubleForm, Warning):
        raise
    except Exception as error:
        raise RuleError(
            f"{name}: {mode} raised {type(error).__name__}: {error}\n{advice}".rstrip()
        ) from error


def mismatch(
    name: str,
    what: str,
    mode: str,
    index: Sequence[SupportsInt],
    expected: complex,
    actual: complex,
    cause: str,
) -> RuleError:
    lines = [
        f"{name}: {what} is wrong in {mode}.",
        f"  worst entry {tuple(map(int, index))}: expected {expected:.10g}, actual {actual:.10g}",
    ]
    return RuleError("\n".join([*lines, *([f"  likely cause: {cause}"] if cause else [])]))


def excess(expected: np.ndarray, actual: np.ndarray, tolerance: Bound) -> np.ndarray:
    """The error as a multiple of the tolerance. NaN is infinitely wrong."""
    error = np.abs(actual - expected)
    return np.nan_to_num(np.where(error == 0, 0, error / tolerance), nan=np.inf, posinf=np.inf)


def likely_cause(actual: np.ndarray, factor: complex, agrees: Callable[[np.ndarray], bool]) -> str:
    """Tries the usual slips in reverse. `factor` is actual over expected at the worst entry."""
    if not np.isfinite(actual).all():
        return "NaN or infinity; look for 0 * inf, 0 / 0, or a `where` that hides one"
    if not actual.any():
        return "it is zero everywhere, so a term is missing"
    repairs = {"the sign is flipped": -actual}
    if np.iscomplexobj(actual):
        repairs["a conjugate is missing or extra; JAX's cotangents take none"] = actual.conj()
    if actual.ndim > 1 and actual.shape[-1] == actual.shape[-2]:
        repairs["a transpose is missing or extra"] = actual.mT
        repairs["a conjugate transpose is missing or extra"] = actual.mT.conj()
    if np.isfinite(factor) and factor:
        repairs[f"it is off by a constant factor of {np.real_if_close(factor, 1e7):.6g}"] = (
            actual / factor
        )
    return next((cause for cause, repaired in repairs.items() if agrees(repaired)), "")


def require_close(
    name: str, what: str, mode: str, expected: np.ndarray, actual: np.ndarray, tolerance: Bound
) -> None:
    if (abs(actual - expected) <= tolerance).all():
        return
    ratio = excess(expected, actual, tolerance)
    if (ratio > 1).any():
        index = np.unravel_index(ratio.argmax(), ratio.shape)
        factor = actual[index] / expected[index]
        cause = likely_cause(
            actual, factor, lambda x: bool((excess(expected, x, tolerance) <= 1).all())
        )
        raise mismatch(name, what, mode, index, expected[index], actual[index], cause)
