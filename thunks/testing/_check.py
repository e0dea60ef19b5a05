"""`check_rule`: reading its arguments, and the order of its checks."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from thunks._functions import name_of, signature_of
from thunks._rules import custom_vjp
from thunks.testing._consistency import Baseline
from thunks.testing._problem import Leaf, Problem, coarsest_eps, equations, wide
from thunks.testing._reference import check_forward, check_reverse, probes
from thunks.testing._structure import by_position, projection
from thunks.testing._verdict import RuleError, blame

_DEFAULT_MODES = ("rev", "fwd")
_MODES = {"rev": "reverse", "fwd": "forward"}
_MOST_OUTPUTS_ALONE = 8
_RULED = custom_vjp, jax.custom_vjp, jax.custom_jvp
_ADVICE = "If the rule is not meant to have this derivative, narrow argnums=, modes= or order=."


def check_rule(
    f: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    argnums: int | Sequence[int] | None = None,
    order: int = 2,
    modes: str | Sequence[str] = _DEFAULT_MODES,
    structure: str | Mapping[Any, str | None] | Sequence[str | None] | None = None,
    rtol: float | None = None,
    seed: int = 0,
) -> None:
    """Checks the derivatives of any JAX function at `args`, and raises `RuleError` if one is wrong.

    Each argument is checked against finite differences, in each mode and to the given order. The
    first derivative must also be the same for every subset of arguments and under `jit` and
    `vmap`, be linear, have the right types, and leak no tracer.

    Args:
        f: The function.
        *args: Its positional arguments. Leaves that are not floating-point are held fixed.
        kwargs: Its keyword arguments, which are held fixed.
        argnums: The arguments to differentiate; by default, all but its `nondiff_argnums`.
        order: The highest order of derivative to check.
        modes: "rev", "fwd" or both. The default skips what a `jax.custom_vjp` does not have.
        structure: "hermitian", "symmetric", "positive_definite", "lower", "upper" or
            "triangular": such an input is moved only within its structure. Give a mapping from
            positions or names, an entry for each argument, or one name for all inputs that fit it.
        rtol: The error allowed, relative to the derivative's own size. The default is 1e-6 in
            double precision, 5e-4 in single, 3e-2 in float16 and 1e-1 in bfloat16.
        seed: Seeds the random directions.

    >>> thunks.testing.check_rule(lambda x, y: jnp.sin(x) * y, jnp.arange(3.0), 2.0)
    """
    names = [str(m).lower() for m in ([modes] if isinstance(modes, str) else modes)]
    if not names or not set(names) <= set(_MODES):
        raise ValueError(f"check_rule: modes is {modes!r}. Choose 'rev', 'fwd' or both.")
    if order < 1:
        raise ValueError(f"check_rule: order is {order}. Choose 1 or more.")
    if rtol is not None and not rtol > 0:
        raise ValueError(f"check_rule: rtol is {rtol}. Choose a positive number, or None.")
    wanted = [mode for name, mode in _MODES.items() if name in names]

    with np.errstate(all="ignore"):
        problem = _pose(f, args, kwargs or {}, argnums, structure, rtol, seed)
        lenient = modes is _DEFAULT_MODES and _lacks_forward_mode(problem)
        baselines = _baselines(problem, ["reverse"] if lenient else wanted)
        # Differences in single precision would miss small errors, so use double where `f` allows.
        with jax.enable_x64(True):
            if (widened := _widen(problem)) is not None:
                exact = _baselines(widened, [b.mode for b in baselines])
                _check(widened, exact, order, wanted, lenient)
        if widened is None:
            _check(problem, baselines, order, wanted, lenient)
            return
        for baseline, reference in zip(baselines, exact):
            baseline.require(
                "against the same rule in double precision", baseline.raw, reference.results
            )


def _baselines(problem: Problem, modes: Sequence[str]) -> list[Baseline]:
    baselines = []
    for mode in modes:
        with blame(problem.name, problem.mode(mode), _ADVICE):
            baseline = Baseline(problem, mode)
        baseline.check_value()
        baseline.check_types()
        baselines.append(baseline)
    return baselines


def _check(
    problem: Problem, baselines: Sequence[Baseline], order: int, modes: Sequence[str], lenient: bool
) -> None:
    for baseline in baselines:
        if all(np.isfinite(x).all() for x in baseline.results):  # NaN is reported below
            baseline.check_linearity()
    first = [b.mode for b in baselines]
    _check_against_differences(problem, first, lenient)
    for baseline in baselines:
        if problem.traceable:
            baseline.check_leaks()
            baseline.check_jit()
            baseline.check_vmap()
        baseline.check_subsets()

    problems = [(problem, first)]
    for _ in range(order - 1):
        derivatives = [p.derivative(mode) for p, available in problems for mode in available]
        problems = [(p, _check_against_differences(p, modes, lenient)) for p in derivatives]


def _check_against_differences(problem: Problem, modes: Sequence[str], lenient: bool) -> list[str]:
    """Returns the modes that were checked."""
    everything = list(range(len(problem.ys)))
    uses = [everything]
    if len(everything) > 1 and not problem.inner_mode:
        uses += [[j] for j in sorted(problem.rng.permutation(everything)[:_MOST_OUTPUTS_ALONE])]

    cotangents: list[Any] = []
    checked = []
    push, pull = problem.push, problem.pull
    if problem.inner_mode:
        push, pull = problem.jit(push), lambda xs, dys, _: problem.jit(problem.pull)(xs, dys)  # type: ignore[assignment, misc]
    for mode in modes:
        with blame(problem.name, problem.mode(mode), _ADVICE):
            try:
                if mode == "reverse":
                    cotangents = [
                        [wide(dx) for dx in pull(problem.xs, problem.dys, used)] for used in uses
                    ]
                else:
                    push(problem.xs, problem.dxs)
                checked.append(mode)
            except (TypeError, ValueError, NotImplementedError) as error:
                if not (lenient and problem.inner_mode and _is_absent(error)):
                    raise

    for i in range(len(problem.xs) if checked else 0):
        found = probes(problem, i, cotangents[0][i] if cotangents else None)
        for used, dxs in zip(uses, cotangents):
            check_reverse(problem, i, found, dxs[i], used)
        if "forward" in checked:
            check_forward(problem, i, found, push)
    return checked


def _is_absent(error: Exception) -> bool:
    """Whether JAX says that a derivative does not exist, rather than that a rule failed."""
    phrases = (
        "to a custom_vjp function",
        "do not support JVP",
        "Reverse-mode differentiation does not work",
    )
    return any(phrase in str(error) for phrase in phrases)


def _lacks_forward_mode(problem: Problem) -> bool:
    try:
        problem.push(problem.xs, problem.dxs)
    except Exception as error:
        return "custom_vjp function" in str(error)
    return False


def _is_inexact(x: Any) -> bool:
    return isinstance(x, float | complex) or (
        hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)
    )


def _pose(
    f: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: int | Sequence[int] | None,
    structure: Any,
    rtol: float | None,
    seed: int,
) -> Problem:
    name, count = name_of(f), len(args)
    if argnums is None:
        fixed = f.nondiff_argnums if isinstance(f, _RULED) else ()
        argnums = [i for i in range(count) if i not in fixed and i - count not in fixed]
    positions = np.atleast_1d(argnums).tolist()
    if any(not -count <= i < count for i in positions):
        raise ValueError(
            f"check_rule: argnums is {argnums}, but {name} was given {count} positional "
            "arguments. Positions count from 0."
        )
    parameters = signature_of(f).parameters.values()
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][:count]
    names += [f"args[{i}]" for i in range(len(names), count)]
    kinds = by_position([structure] * count if isinstance(structure, str) else structure, names)

    flat, tree = jax.tree.flatten_with_path(tuple(args))
    places, xs, leaves, structured = [], [], [], set()
    for place, (path, x) in enumerate(flat):
        i = path[0].idx
        if (i in positions or i - count in positions) and _is_inexact(x) and np.size(x):
            x = jnp.asarray(x, jnp.result_type(x))
            project = projection(kinds[i], wide(x), coarsest_eps([x])) if i in kinds else None
            label = names[i] + jax.tree_util.keystr(path[1:])
            if project is not None:
                structured.add(i)
            elif i in kinds and not isinstance(structure, str):
                raise ValueError(
                    f"check_rule: structure says that `{label}` is {kinds[i]}, but it is not. "
                    "Pass a matrix with that structure."
                )
            places.append(place)
            xs.append(x)
            leaves.append(Leaf(label, i, project or np.asarray))
    if not xs:
        raise ValueError(
            f"check_rule: {name} has no floating-point argument to differentiate. Pass floats, "
            "such as 2.0 for 2."
        )
    if isinstance(structure, str) and not structured:
        raise ValueError(
            f"check_rule: structure is {structure!r}, but no input is such a matrix. Pass one."
        )

    def fn(*xs: Any) -> list[Any]:
        given = dict(zip(places, map(jnp.asarray, xs)))
        value = f(
            *jax.tree.unflatten(tree, (given.get(place, x) for place, (_, x) in enumerate(flat))),
            **kwargs,
        )
        return [jnp.asarray(y) for y in jax.tree.leaves(value) if _is_inexact(y)]

    ys = fn(*xs)
    if not ys:
        raise ValueError(
            f"check_rule: {name} has no floating-point output, so no derivative. Return one."
        )
    if not all(np.isfinite(wide(y)).all() for y in ys):
        raise RuleError(
            f"{name}: the value is NaN or infinite. Choose a point inside the function's domain."
        )
    try:
        intermediates = [
            v.aval for eqn in equations(jax.make_jaxpr(fn)(*xs).jaxpr) for v in eqn.outvars
        ]
        traceable = True
    except jax.errors.JAXTypeError:  # Python control flow, or NumPy
        intermediates, traceable = [], False
    eps = coarsest_eps([*xs, *ys, *intermediates])
    if rtol is None:
        rtol = 1e-6 if eps < 1e-10 else 5e-4 if eps < 1e-5 else 3e-2 if eps < 5e-3 else 1e-1
    return Problem(name, fn, xs, leaves, np.random.default_rng(seed), eps, rtol, traceable)


def _widen(problem: Problem) -> Problem | None:
    """The same problem in double precision, if it is not already, and `f` and its rule follow."""
    eps = float(np.finfo(float).eps)
    if problem.eps <= eps or not problem.traceable:
        return None
    widened = dataclasses.replace(problem, xs=[jnp.asarray(wide(x)) for x in problem.xs], eps=eps)
    vars(widened).update(dys=[*map(wide, problem.dys)], dxs=[*map(wide, problem.dxs)])
    with contextlib.suppress(Exception):
        jaxpr = jax.make_jaxpr(widened.pull)(widened.xs, widened.dys).jaxpr
        opaque = any(
            "callback" in (n := eqn.primitive.name) or "ffi" in n for eqn in equations(jaxpr)
        )
        avals = [v.aval for eqn in equations(jaxpr) for v in eqn.outvars]
        is_random = any("random" in eqn.primitive.name for eqn in equations(jaxpr))
        if not opaque and not is_random and coarsest_eps([*avals, *widened.xs]) <= eps:
            return widened
    return None
