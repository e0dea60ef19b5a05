"""The rules that a caller passes to `with_rules`."""

import collections
import functools
import inspect
import re
from ast import literal_eval
from collections.abc import Sequence
from typing import Any

import jax

from thunks import _jaxprs as jaxprs
from thunks._base.functions import accepted, name_of, signature_of
from thunks._compat import Primitive
from thunks._compat.jitted import is_jitted, jit_facts
from thunks._jaxprs import Equation, Function, equation_of, is_wrapper, match
from thunks._rewrite._rule import Producers, Rule, Verdict

Leaves = list[tuple[list[str | int], jax.Array]]  # each with the steps of its path

_GIVEN = "by the rule that was passed"
_STEP = re.compile(r"\[('[^']*'|\d+)\]|\.?(\w+)")  # of a path such as "model.layers[0]['w']"


def given_rule(key: Any, replacement: Function) -> Rule:
    name = key.name if isinstance(key, Primitive) else name_of(key)
    if not callable(replacement):
        raise TypeError(
            f"with_rules: the replacement for {name} is a {type(replacement).__name__}. "
            "Pass a function."
        )
    if problem := _why_unmatchable(key):
        raise TypeError(f"with_rules: calls to {name} cannot be recognized, because {problem}.")

    def for_primitive(eqn: Equation, _: Producers) -> Verdict | None:
        if eqn.primitive is not key:
            return None
        bound = functools.partial(replacement, **accepted(replacement, eqn.params))
        return Verdict(name, _GIVEN, lambda: bound)

    def for_function(eqn: Equation, _: Producers) -> Verdict | None:
        body = None if jaxprs.has_own_rule(eqn) else jaxprs.callee(eqn)
        if body is None or jaxprs.source(body) != jit_facts(key).source:
            return None
        return Verdict(name, _GIVEN, lambda: _find(eqn, key, replacement))

    return for_primitive if isinstance(key, Primitive) else for_function


def _why_unmatchable(key: object) -> str | None:
    if isinstance(key, Primitive):
        if jaxprs.is_open(key) or key.name.startswith("custom_"):
            return "it only runs other code. Name a primitive or a jitted function in that code"
        return None
    if not is_jitted(key):
        return (
            "it is neither a primitive nor a jitted function, and leaves no mark when traced. "
            "Name a primitive or a jitted function that it calls"
        )
    _, is_inlined, static = jit_facts(key)
    if is_inlined:
        return "JAX inlines it. Name the primitive that it calls"
    if static:
        return (
            f"a trace does not record its static argument {static[0]}. Name a primitive or a "
            "jitted function that it calls"
        )
    return None


def _find(eqn: Equation, key: Function, replacement: Function) -> Function | str:
    (body,) = jaxprs.programs(eqn)
    paths = jaxprs.argument_names(jaxprs.opened(body)[0])
    function, flat_replacement = (_of_leaves(f, key, paths) for f in (key, replacement))
    if found := match(eqn, [(function, flat_replacement)]):
        return found
    if is_wrapper(eqn):
        return ""

    # Closures, partials and lambdas may share a line of source with other functions.
    inner = inspect.unwrap(key)
    has_siblings = getattr(inner, "__closure__", True) or name_of(inner) == "<lambda>"
    twin = equation_of(function, [v.aval for v in eqn.invars])
    if has_siblings and twin and [v.aval for v in twin.outvars] == [v.aval for v in eqn.outvars]:
        return "it is another function from the same line of source"
    raise TypeError(
        f"with_rules: a call to {name_of(key)} is not the function itself on arrays, so its rule "
        "cannot be applied. It was given a static argument or an object, closes over a traced "
        "value, or is transformed inside the wrapped function. Apply with_rules before grad, jvp "
        "or vmap, or name a primitive that it calls."
    )


def _of_leaves(f: Function, key: Function, paths: Sequence[str]) -> Function:
    """`f` as a function of the leaves of the arguments that `key` was called with."""

    def call(*leaves: jax.Array) -> object:
        if not all(paths):
            return f(*leaves)
        steps = [[literal_eval(i) if i else "." + a for i, a in _STEP.findall(p)] for p in paths]
        named: dict[str, Any]
        named = {str(k)[1:]: _build(part) for k, part in _grouped([*zip(steps, leaves)]).items()}
        args: list[object] = []
        for name, p in signature_of(key).parameters.items():
            if name != next(iter(named), None) or p.kind is p.KEYWORD_ONLY:
                break
            value = named.pop(name)
            if p.kind is p.VAR_KEYWORD:
                named |= value
            else:
                args += value if p.kind is p.VAR_POSITIONAL else [value]
        return f(*args, **named)

    return call


def _grouped(leaves: Leaves) -> dict[str | int, Leaves]:
    groups = collections.defaultdict(list)
    for (step, *rest), leaf in leaves:
        groups[step].append((rest, leaf))
    return groups


def _build(leaves: Leaves) -> object:
    """The tuples, dicts and named tuples in which the leaves have these paths."""
    if not leaves[0][0]:
        return leaves[0][1]
    parts = {step: _build(part) for step, part in _grouped(leaves).items()}
    if list(parts) == list(range(len(parts))):
        return tuple(parts.values())
    if all(str(step).startswith(".") for step in parts):
        return collections.namedtuple("Fields", [str(step)[1:] for step in parts])(*parts.values())  # type: ignore[misc, arg-type]
    return parts
