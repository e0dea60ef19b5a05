"""`check_rule`: its options, and the order of its checks."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from thunks._compat.errors import lacks_derivative, lacks_forward_mode
from thunks.testing._compiled import NoDoubleForm
from thunks.testing._consistency import Baseline
from thunks.testing._pose import pose, read
from thunks.testing._probes import check_against_differences
from thunks.testing._problem import Arrays, Problem
from thunks.testing._reference import Reference
from thunks.testing._structure import Structure
from thunks.testing._verdict import blame

_MODES = {"rev": "reverse", "fwd": "forward"}
_MOST_OUTPUTS_ALONE = 8
_ADVICE = "If the rule is not meant to have this derivative, narrow argnums=, modes= or order=."


def check_rule(
    f: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    argnums: int | Sequence[int] | None = None,
    only: str | Sequence[str] | None = None,
    order: int | None = None,
    modes: str | Sequence[str] = ("rev", "fwd"),
    structure: Structure = None,
    rtol: float | None = None,
    seed: int = 0,
    reference: Callable[..., Any] | None = None,
    max_step: float | None = None,
) -> None:
    """Checks the derivatives of any JAX function at `args`, and raises `RuleError` if one is wrong.

    It compares the derivative for each argument with finite differences, or with a reference, in
    each mode and up to the given order. It also checks that the first derivative is linear, has
    the right types and leaks no tracer. That derivative must be the same under `jit` and `vmap`,
    and whichever arguments are differentiated.

    If rounding hides so much that a rule returning zero would pass too, it raises
    `InconclusiveError`. If a check could not run, or was too coarse to judge single entries, a
    `CheckWarning` says which.

    Args:
        f: The function.
        *args: Its positional arguments, which may be pytrees or modules. Leaves that are not
            floating-point are held fixed.
        kwargs: Its keyword arguments, which are held fixed.
        argnums: The arguments to differentiate. The default is all but its `nondiff_argnums`.
        only: The parts of those arguments to differentiate, such as "layer.lora_a".
        order: The highest order of derivative to check. The default is 2, or 1 for a large
            computation with a reference.
        modes: "rev" for reverse mode, "fwd" for forward mode, or both. Given both, it skips what
            the function does not have, such as the forward mode of a `jax.custom_vjp`.
        structure: The structure that a matrix keeps as it is moved: "hermitian", "symmetric",
            "positive_definite", "lower", "upper" or "triangular". Give a dictionary by position
            or by name, such as {"a": "lower"}, or a list with an entry for each argument. A
            structure alone applies to all the inputs that fit it.
        rtol: The error allowed, relative to the derivative's own size. The default is 1e-6 in
            double precision, 5e-4 in single, 3e-2 in float16 and 1e-1 in bfloat16.
        seed: Seeds the random directions.
        reference: The same function in plain JAX. Its value and autodiff, in double precision,
            take the place of finite differences. Use it at real sizes, and for kernels that run
            only in low precision.
        max_step: The furthest that the finite differences move any entry of an argument. The
            default is the argument's size, or 1 if that is more. A function with a `while_loop`,
            a callback or code that cannot be traced might hang so far away. Its default is 0.1% of
            the argument's size, or more if it must be checked in lower precision.

    >>> thunks.testing.check_rule(lambda x, y: jnp.sin(x) * y, jnp.arange(3.0), 2.0)
    >>> naive = lambda x: jnp.log(1 + jnp.exp(x))
    >>> thunks.testing.check_rule(jax.nn.softplus, jnp.arange(3.0), reference=naive)
    """
    names = [str(m).lower() for m in ([modes] if isinstance(modes, str) else modes)]
    if not names or not set(names) <= set(_MODES):
        raise ValueError(f"check_rule: modes is {modes!r}. Choose 'rev', 'fwd' or both.")
    if order is not None and order < 1:
        raise ValueError(f"check_rule: order is {order}. Choose 1 or more.")
    if rtol is not None and not rtol > 0:
        raise ValueError(f"check_rule: rtol is {rtol}. Choose a positive number, or None.")
    if max_step is not None and not 0 < max_step < np.inf:
        raise ValueError(
            f"check_rule: max_step is {max_step}. Choose a positive, finite number, or None."
        )
    if reference is not None and not callable(reference):
        raise TypeError(
            f"check_rule: reference is of type {type(reference).__name__}. Pass a function that "
            "takes the same arguments."
        )
    wanted = [mode for name, mode in _MODES.items() if name in names]

    inputs = read(f, args, kwargs or {}, argnums, only, structure)
    problem, inputs = pose(f, inputs, rtol, seed, max_step)
    with np.errstate(all="ignore"):  # probes may leave the function's domain
        oracle = reference and Reference.of(problem, inputs.flatten(reference), wanted[0])
        if oracle and oracle.is_large:
            _check_large(problem, oracle, order or 1, wanted)
        else:
            _check_small(problem, oracle or None, order or 2, wanted)
    advice = "Try another point, or higher precision." if reference else "Pass reference=."
    if not reference and (problem.may_hang or max_step):
        advice = "Pass reference=, or a larger max_step=."
    problem.reservations.declare(
        problem.name, f"{advice} If an argument has no effect here, leave it out with argnums=."
    )


def _check_small(
    problem: Problem, reference: Reference | None, order: int, modes: Sequence[str]
) -> None:
    baselines = _baselines(problem, reference, modes)
    first = [b.mode for b in baselines]
    if reference:
        reference.check_value(problem, first[0])
    for mode in first if problem.traceable else ():
        with blame(problem.name, f"{mode} mode under jit"):
            problem.survey(mode)
    if promoted := problem.in_double(first):
        with contextlib.suppress(NoDoubleForm):  # in a higher derivative, or under `vmap`
            exact = [_baseline(promoted, mode, reference) for mode in first]
            _check(promoted, exact, reference, order, modes)
            for baseline, double in zip(baselines, exact):
                baseline.check_precision(double)
                baseline.check_repetition()
                if reference:
                    baseline.require("", baseline.raw)
            return
    _check(problem, baselines, reference, order, modes)


def _check_large(problem: Problem, reference: Reference, order: int, modes: Sequence[str]) -> None:
    """Only what costs a few gradients."""
    staged = dataclasses.replace(problem, eager=not problem.traceable)
    staged.ys = staged.output_types = problem.ys
    baselines = _baselines(staged.follow(problem), reference, modes)
    reference.check_value(staged, baselines[0].mode)
    for baseline in baselines:
        baseline.require("", baseline.raw)
    for variant in baselines[0].subsets(singly=True):
        baselines[0].check([variant])  # one at a time, to spare memory
    _check_higher_orders(staged, reference, [b.mode for b in baselines], order, modes)
    problem.reservations.skip(
        f"at this size, only derivatives to order {order} were checked, for all arguments and for "
        "each alone: check a small size too"
    )


def _baselines(
    problem: Problem, reference: Reference | None, modes: Sequence[str]
) -> list[Baseline]:
    """For each mode that the function has."""
    baselines = []
    for mode in modes:
        with blame(problem.name, problem.mode(mode), _ADVICE):
            try:
                baselines.append(_baseline(problem, mode, reference))
            except TypeError as error:
                if not (baselines and lacks_forward_mode(error)):
                    raise
                problem.reservations.skip("forward mode, which a jax.custom_vjp does not have")
    return baselines


def _baseline(problem: Problem, mode: str, reference: Reference | None) -> Baseline:
    baseline = Baseline(problem, mode, reference)
    baseline.check_value()
    if not problem.promoted_from:
        baseline.check_types()
    return baseline


def _check(
    problem: Problem,
    baselines: Sequence[Baseline],
    reference: Reference | None,
    order: int,
    modes: Sequence[str],
) -> None:
    for baseline in baselines:
        if all(np.isfinite(x).all() for x in baseline.results):  # NaN is reported below
            baseline.check_repetition()
            baseline.check_linearity()
    _check_derivatives(problem, reference, {b.mode: b.raw for b in baselines})
    for baseline in baselines:
        variants = baseline.subsets()
        if problem.traceable:
            baseline.check_jit()
            variants = [baseline.jitted(), *baseline.vmapped(), *variants]
        baseline.check(variants)
    if not problem.traceable:
        problem.reservations.skip("jit, vmap and leaks, since the function cannot be traced")
    _check_higher_orders(problem, reference, [b.mode for b in baselines], order, modes)


def _check_higher_orders(
    problem: Problem,
    reference: Reference | None,
    inner_modes: Sequence[str],
    order: int,
    modes: Sequence[str],
) -> None:
    for inner in inner_modes if order > 1 else ():
        derivative, results = problem.derivative(inner), {}
        for mode in modes:
            with blame(problem.name, derivative.mode(mode), _ADVICE):
                try:
                    results[mode] = derivative.apply(mode)[1]
                except (TypeError, ValueError, NotImplementedError) as error:
                    if len(modes) == 1 or not lacks_derivative(error):
                        raise
                    problem.reservations.skip(f"{derivative.mode(mode)}, which JAX cannot take")
        if results:
            higher = reference and reference.derivative(inner, derivative)
            _check_derivatives(derivative, higher, results)
            _check_higher_orders(derivative, higher, list(results), order - 1, modes)


def _check_derivatives(
    problem: Problem, reference: Reference | None, results: Mapping[str, Arrays]
) -> None:
    """`results` holds the rule's derivative in each mode."""
    everything = tuple(range(len(problem.ys)))
    cotangents = {everything: results["reverse"]} if "reverse" in results else {}
    if cotangents and len(everything) > 1 and not problem.inner_mode:
        alone = problem.rng.permutation(everything)[:_MOST_OUTPUTS_ALONE]
        uses = [(j,) for j in sorted(alone.tolist())]
        cotangents.update(zip(uses, problem.cotangents(uses)))
    if reference is None:
        check_against_differences(problem, cotangents, "forward" in results)
        return
    for mode, actual in results.items():
        for k, x in enumerate(actual):
            reference.check(problem, mode, k, x)
    for used, dxs in list(cotangents.items())[1:]:
        for k, dx in enumerate(dxs):
            reference.check(problem, "reverse", k, dx, f"when output {used[0]} is used alone", used)
