"""`compare`: its options, and the check that the functions agree."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from thunks._base.flags import boolean
from thunks._base.flat import PyTree
from thunks._base.functions import Function
from thunks._compat.errors import lacks_forward_mode
from thunks.testing import _work
from thunks.testing._comparison import Comparison, Progress
from thunks.testing._pose import default_rtol, is_inexact
from thunks.testing._problem import coarsest_eps
from thunks.testing._timing import FEWEST_ROUNDS, Contender, interleave, rounds_within
from thunks.testing._verdict import likely_cause
from thunks.testing._work import Arguments, Parts


class _Mode(NamedTuple):
    title: str
    work: Function
    has_cotangent: bool = False
    has_direction: bool = False


_MODES = {
    "value": _Mode("Value", _work.value),
    "value_and_grad": _Mode("Value and gradient", _work.value_and_grad, has_cotangent=True),
    "jvp": _Mode("Value and Jacobian-vector product", _work.jvp, has_direction=True),
    "hvp": _Mode("Value, gradient and Hessian-vector product", _work.hvp, True, True),
}
_SECONDS = 2.0  # of timing, unless the number of rounds is given


def compare(
    functions: Mapping[str, Function],
    *args: PyTree,
    argnums: int | Sequence[int] = 0,
    mode: str = "value_and_grad",
    jit: bool = True,
    rtol: float | None = None,
    kwargs: Mapping[str, PyTree] | None = None,
    rounds: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Checks that several functions agree, and then times them against each other.

    Print the result, or leave it last in a notebook's cell, to see a table of times, ratios,
    compile times and temporary memory. If the functions disagree in value or derivative, or one
    gives NaN, it raises an `AssertionError` and times nothing.

    The result maps each name to a record. Its `seconds` is the time of one call, `ratio` is that
    time over the first function's, and `interval` is a 95% confidence interval for the ratio. It
    also has `compile_seconds` and `temp_bytes`, which are None if `jit` is false.

    Args:
        functions: A dictionary from names to functions. The first is the baseline for the others.
        *args: Their positional arguments, which may be pytrees or modules.
        argnums: The arguments to differentiate. Leaves that are not floating-point are held fixed.
        mode: What to time: "value_and_grad", "value", "jvp" (forward mode) or "hvp" (a
            Hessian-vector product). A result that is not a real scalar gets a random cotangent.
            Use "value" for functions that take derivatives themselves, such as `jax.grad(f)`.
        jit: Whether to compile the work. If not, it runs eagerly.
        rtol: The difference allowed in each array, relative to its largest entry. The default is
            1e-6 in double precision, 5e-4 in single, 3e-2 in float16 and 1e-1 in bfloat16, for
            the lowest precision among the arguments and results.
        kwargs: The functions' keyword arguments, which are held fixed.
        rounds: How many turns each function gets, at least 6. The default is as many as fit in
            about two seconds. More rounds give narrower intervals.
        progress: Whether a run of more than three seconds shows its progress on stderr.

    >>> naive = lambda x: jnp.log(jnp.exp(x).sum())
    >>> functions = {"naive": naive, "stable": jax.nn.logsumexp}
    >>> result = thunks.testing.compare(functions, jnp.ones(1000), rounds=6)
    >>> list(result), result["naive"].ratio
    (['naive', 'stable'], 1.0)
    """
    mode, jit = str(mode).lower(), boolean("compare", "jit", jit)
    _check_options(functions, mode, rtol, kwargs, rounds)
    positions = [] if mode == "value" else _positions(argnums, len(args))
    first, *others = functions
    arguments = Arguments.of([*functions.values()], args, dict(kwargs or {}), positions)
    if mode != "value" and not arguments.moving:
        raise ValueError(
            f"compare: argnums is {argnums}, which has no floating-point number to differentiate. "
            "Choose another argument, or pass floats, such as 2.0 for 2."
        )
    flat = {name: arguments.flatten(f) for name, f in functions.items()}
    paths: list[str] = []
    with _naming(first, jit):
        baseline = arguments.flatten(functions[first], paths)
        ys = jax.eval_shape(baseline, *arguments.arrays) if jit else baseline(*arguments.arrays)
    if not any(mode == "value" or is_inexact(y) for y in ys):
        kind = "array" if mode == "value" else "floating-point number, so it has no derivative"
        raise ValueError(f"compare: {first!r} returns no {kind}. Return one.")

    how, rng = _MODES[mode], np.random.default_rng(0)
    dys = _work.cotangents(rng, ys) if how.has_cotangent else []
    dxs = _work.random_like(rng, arguments.arrays[0]) if how.has_direction else []
    inputs = *arguments.arrays, dys, dxs
    labels = _labels(mode, paths, ys, [arguments.labels[place] for place in arguments.moving])
    Contender.compiled(jnp.negative, [1.0])  # starting the compiler is no function's compile time

    with Progress(progress) as bar:
        contenders = {}

        def first_call(name: str) -> Parts:
            bar.show(f"{'compiling' if jit else 'running'} {name}")
            work = functools.partial(how.work, _with_shapes(flat[name], name, first, ys))
            with _naming(name, jit):
                contenders[name] = (Contender.compiled if jit else Contender.eager)(work, inputs)
                return contenders[name].call()

        expected = first_call(first)
        _refuse_nan(first, expected, labels)
        for name in others:
            actual = first_call(name)
            _refuse_nan(name, actual, labels)
            eps = coarsest_eps([np.zeros(()), *jax.tree.leaves((inputs, expected, actual))])
            _require_agreement(first, name, expected, actual, labels, eps, rtol)
        expected = actual = ()  # their memory is free while the functions are timed

        for name, contender in contenders.items():
            bar.show(f"warming up {name}")
            contender.warm_up()
        count = rounds or rounds_within(_SECONDS, contenders.values())
        timings = interleave(
            contenders,
            dict.fromkeys(contenders, count),
            lambda number: bar.show(f"round {number + 1} of {count}", may_skip=True),
        )
    return Comparison(timings, count, f"{how.title}, {'under' if jit else 'without'} jit")


def _check_options(
    functions: object, mode: str, rtol: object, kwargs: object, rounds: object
) -> None:
    example = "Pass a dictionary of functions, such as {'plain': f, 'with a rule': g}."
    if not isinstance(functions, Mapping):
        raise TypeError(f"compare: functions is of type {type(functions).__name__}. {example}")
    if not functions:
        raise ValueError(f"compare: functions is empty. {example}")
    for name, f in functions.items():
        if not callable(f):
            raise TypeError(
                f"compare: functions[{name!r}] is of type {type(f).__name__}. {example}"
            )
    if mode not in _MODES:
        raise ValueError(f"compare: mode is {mode!r}. Choose from {', '.join(map(repr, _MODES))}.")
    if rtol is not None and not (isinstance(rtol, numbers.Real) and float(rtol) >= 0):
        raise ValueError(f"compare: rtol is {rtol!r}. Choose a number from 0 up, or None.")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"compare: kwargs is {kwargs!r}. Pass a dictionary, such as {{'axis': 0}}.")
    if rounds is not None and not (
        isinstance(rounds, numbers.Integral) and int(rounds) >= FEWEST_ROUNDS
    ):
        raise ValueError(
            f"compare: rounds is {rounds!r}. Choose None, or an integer of at least "
            f"{FEWEST_ROUNDS}, since fewer rounds give no 95% interval."
        )


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    positions = np.atleast_1d(argnums).tolist()
    if not all(type(i) is int and -count <= i < count for i in positions):
        raise ValueError(
            f"compare: argnums is {argnums!r}, but the functions were given {count} positional "
            "arguments. Pass a position or a tuple of them, counted from 0."
        )
    return [i % count for i in positions]


@contextlib.contextmanager
def _naming(name: str, jit: bool) -> Iterator[None]:
    """Says which function raised, and which option would avoid it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, AssertionError) and str(error).startswith("compare:"):
            raise
        advice = ""
        if isinstance(error, TypeError) and lacks_forward_mode(error):
            advice = " It has no forward mode, so choose mode='value_and_grad'."
        elif isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            fix = "traced, pass jit=False" if jit else "differentiated, choose mode='value'"
            advice = f" If it cannot be {fix}."
        error.add_note(f"compare: this came from the function {name!r}.{advice}")
        raise


def _with_shapes(f: Function, name: str, first: str, expected: Sequence[PyTree]) -> Function:
    """`f`, which raises unless its results have the shapes of the first function's."""
    shapes = [*map(np.shape, expected)]

    def checked(*arrays: PyTree) -> PyTree:
        ys = f(*arrays)
        if (actual := [*map(np.shape, ys)]) != shapes:
            raise AssertionError(
                f"compare: {name!r} returns arrays of shapes {actual}, but {first!r} returns "
                f"{shapes}. Make them return the same."
            )
        return ys

    return checked


def _labels(
    mode: str, paths: list[str], ys: Sequence[PyTree], inputs: list[str]
) -> list[list[str]]:
    """What to call each leaf of each part."""
    places = [f" of `result{path}`" if path else "" for path in paths]
    values = [f"the value{place}" for place in places]
    if mode == "jvp":
        moving = [place for place, y in zip(places, ys) if is_inexact(y)]
        return [values, [f"the Jacobian-vector product{place}" for place in moving]]
    kinds = "gradient", "Hessian-vector product"
    return [values, *([f"the {kind} for `{x}`" for x in inputs] for kind in kinds)]


def _on_host(x: PyTree) -> np.ndarray:
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(x))
    if getattr(x, "dtype", None) == jax.dtypes.float0:  # the gradient for an integer
        return np.zeros(x.shape)
    return np.asarray(x, complex if np.iscomplexobj(x) else float if is_inexact(x) else None)


def _refuse_nan(name: str, parts: Parts, labels: list[list[str]]) -> None:
    for leaves, names in zip(parts, labels):
        for x, label in zip(leaves, names):
            if np.isnan(_on_host(x)).any():
                raise AssertionError(
                    f"compare: {name!r} gives NaN in {label}, so the functions cannot be shown to "
                    "agree. Choose arguments at which all of them work."
                )


def _require_agreement(
    first: str,
    name: str,
    expected: Parts,
    actual: Parts,
    labels: list[list[str]],
    eps: float,
    rtol: float | None,
) -> None:
    rtol = default_rtol(eps) if rtol is None else rtol
    for part, (xs, ys, names) in enumerate(zip(expected, actual, labels)):
        # A derivative that should be zero, like that of a bias before a normalization, holds only
        # the rounding errors of the larger ones.
        noise = min(rtol, 16 * eps) * max(map(_largest, map(_on_host, xs))) if part else 0
        for x, y, label in zip(map(_on_host, xs), map(_on_host, ys), names):
            if difference := _difference(x, y, rtol, noise):
                raise AssertionError(
                    f"compare: {name!r} and {first!r} disagree in {label}.\n{difference}"
                )


def _largest(x: np.ndarray) -> float:
    return float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def _difference(expected: np.ndarray, actual: np.ndarray, rtol: float, noise: float) -> str:
    """What is wrong, or nothing. Integers must be equal, and so must infinities."""
    is_exact = not (is_inexact(expected) or is_inexact(actual))
    size = max(_largest(expected), _largest(actual)) or math.ulp(0)

    def errors(x: np.ndarray) -> np.ndarray:
        differs = x != expected
        return differs if is_exact else np.where(differs, abs(x - expected), 0)

    def agrees(x: np.ndarray) -> bool:
        return bool((errors(x) <= (0 if is_exact else max(rtol * size, noise))).all())

    with np.errstate(all="ignore"):
        if agrees(actual):
            return ""
        index = np.unravel_index(errors(actual).argmax(), actual.shape)
        x, y = expected[index], actual[index]
        lines = [f"worst entry {tuple(map(int, index))}: {y:.10g} against {x:.10g}"]
        if not is_exact:
            lines.append(
                f"that is {abs(y - x) / size:.2g} of the largest entry, and rtol is {rtol:g}"
            )
            if cause := likely_cause(actual, y / x, agrees) or _asymmetry(expected, actual, agrees):
                lines.append(f"likely cause: {cause}")
    return "\n".join(f"  {line}" for line in lines)


def _asymmetry(
    expected: np.ndarray, actual: np.ndarray, agrees: Callable[[np.ndarray], bool]
) -> str:
    """Functions that agree on Hermitian matrices have gradients with the same Hermitian part."""
    error = actual - expected
    if error.ndim < 2 or error.shape[-1] != error.shape[-2]:
        return ""
    if not agrees(expected + (error + error.mT.conj()) / 2):
        return ""
    return "they agree only on symmetric matrices, so let both start with a = (a + a.T) / 2"
