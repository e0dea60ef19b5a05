"""Brings a user's function of the eigenvalues into the elementwise form that `_funmh` needs.

A symmetric function such as w / Σ w is elementwise once its sums are given, and each sum is the
trace of an elementwise function. So the sums become parameters, and the chain rule does the rest.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from thunks._compat import Jaxpr, Literal, apply_equation, eval_jaxpr, interpret, trace
from thunks._compat.jaxprs import Equation
from thunks._compat.rewriting import callee, opened, source
from thunks.linalg import _ties
from thunks.linalg._eigh import Basis, eigenpairs, eigenvalue_errors
from thunks.linalg._elementwise import reductions
from thunks.linalg._funmh import Params, compose, matrix_function, trace_function
from thunks.linalg._null import on_range

Function = Callable[[Array], Array]
Sum = Callable[[Function], Array]

# A `custom_jvp` in JAX 0.12. Any other is kept whole, since its rule may differ from its body.
_SOFTMAX = re.compile(r"_softmax at .*jax[/\\]_src")


def evaluate(
    name: str, f: Function, a: Array, basis: Basis, is_zero: Array | None, *, summed: bool
) -> Array:
    """f(A), or if `summed` its trace. Where `is_zero`, f is given a zero and its result is one."""
    w = basis[0]
    jaxpr, consts = _program(name, f, w)
    known = dict(zip(jaxpr.invars, consts))

    def zeroed(x: Array) -> Array:
        return x if is_zero is None else jnp.where(is_zero, 0, x)

    def part(v: Any) -> Function:
        return lambda w: _value(v, jaxpr, known | {jaxpr.invars[-1]: w})

    def apply(rule: Callable[..., Array], h: Function) -> Array:
        closed, params = _close(h, w)
        return rule(
            a, params, f=closed if is_zero is None else on_range(closed, is_zero), basis=basis
        )

    def total(h: Function) -> Array:
        y = apply(trace_function(name), h)
        if is_zero is None:
            return y
        return y + jnp.where(is_zero, h(zeroed(w)), 0).sum(-1).astype(y.dtype)

    found = reductions(jaxpr)
    if found is None:  # only the eigenvectors' own derivatives can serve, which are NaN at a tie
        moving, v = eigenpairs(name, a, None, basis, "nan")
        values = zeroed(part(jaxpr.outvars[0])(zeroed(moving)))
        return values.sum(-1) if summed else compose(v, values)
    for eqn in found:
        h = part(eqn.invars[0])
        known[eqn.outvars[0]] = _reduce(eqn, h, lax.stop_gradient(h(zeroed(w))), total, a, basis)
    return apply((trace_function if summed else matrix_function)(name), part(jaxpr.outvars[0]))


def _reduce(eqn: Equation, h: Function, at: Array, total: Sum, a: Array, basis: Basis) -> Array:
    """The reduction of h(w), by way of sums. `at` is h(w) as a constant."""
    name, dtype = eqn.primitive.name, at.dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return apply_equation(eqn, [at])[0]
    if name == "reduce_sum":
        y = total(h)
    elif name == "reduce_prod":
        y = _product(h, at, total)
    else:
        extreme = at.max(-1) if name == "reduce_max" else at.min(-1)
        is_tied = _ties.are_tied(basis[0], eigenvalue_errors(a, None, basis))
        # Tied values count alike, so that a maximum that cancels, as in softmax, leaves no kink.
        chosen = (is_tied & (at == extreme[..., None])[..., None, :]).any(-1)
        share = total(lambda w: jnp.where(chosen, h(w) - at, 0)).astype(dtype)
        y = extreme + (share - lax.stop_gradient(share)) / chosen.sum(-1, dtype=dtype)
    batch_axes = tuple(k for k in eqn.params["axes"] if k < y.ndim)
    return apply_equation(eqn, [y.astype(dtype)], eqn.params | {"axes": batch_axes})[0]


def _product(h: Function, at: Array, total: Sum) -> Array:
    """As exp Σ log. A factor far below all others stays outside, where it may even be zero."""
    is_least = (64 * abs(at[..., None]) >= abs(at[..., None, :])).sum(-1) == 1
    is_least &= abs(at) == abs(at).min(-1, keepdims=True)
    scale = jnp.where(is_least | (at == 0), 1, at)
    least = total(lambda w: jnp.where(is_least, h(w), 0))
    rest = jnp.exp(total(lambda w: jnp.log(jnp.where(is_least, 1, h(w) / scale))))
    return (jnp.where(is_least.any(-1), least, 1) * rest).astype(at.dtype) * scale.prod(-1)


def like(x: Array, real: Array) -> np.dtype:
    """The dtype that is complex if `x` is, with the precision of `real`."""
    return np.promote_types(real.dtype, np.complex64) if jnp.iscomplexobj(x) else real.dtype


def _program(name: str, f: Function, w: Array) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of `f` with its sums in plain sight, and its leading arguments."""

    def checked(w: Array) -> list[Array]:
        values = jnp.asarray(f(w))
        if values.shape != w.shape:
            raise ValueError(
                f"{name}: f maps eigenvalues of shape {w.shape} to shape {values.shape}. Return a "
                "value for each, as an elementwise function does, and give `a` the batch axes of "
                "the parameters."
            )
        return [values.astype(like(values, w))]

    jaxpr, consts = trace(checked, [jax.typeof(w)])
    return trace(lambda w: interpret(jaxpr, [*consts, w], _spelled_out), [jax.typeof(w)])


def _spelled_out(eqn: Equation, xs: list[Any]) -> Sequence[Any]:
    """Steps into a `jit` and JAX's softmax, and writes a product of vectors as a sum."""
    if eqn.primitive.name in ("jit", "remat2"):
        body, consts = opened(eqn.params["jaxpr"])
        known = dict(zip([*body.constvars, *body.invars], [*consts, *xs]))
        return [_value(v, body, known, _spelled_out) for v in body.outvars]
    if (called := callee(eqn)) is not None and _SOFTMAX.match(source(called)):
        return interpret(called, xs, _with_constant_shift)
    if eqn.primitive.name == "dot_general" and jnp.shape(xs[0]) == jnp.shape(xs[1]):
        *batch, last = range(jnp.ndim(xs[0]) or 1)
        if eqn.params["dimension_numbers"] == (((last,),) * 2, (tuple(batch),) * 2):
            dtype = eqn.outvars[0].aval.dtype
            return [jnp.multiply(*(jnp.asarray(x, dtype) for x in xs)).sum(-1, dtype)]
    return apply_equation(eqn, xs)


def _with_constant_shift(eqn: Equation, xs: list[Any]) -> Sequence[Any]:
    ys = _spelled_out(eqn, xs)
    return lax.stop_gradient(ys) if eqn.primitive.name == "reduce_max" else ys


def _value(
    v: Any,
    jaxpr: Jaxpr,
    known: dict[Any, Any],
    step: Callable[[Equation, list[Any]], Sequence[Any]] = apply_equation,
) -> Any:
    """Evaluates as far as the variable `v`, skipping what is `known` and adding to it."""

    def read(v: Any) -> Any:
        return v.val if isinstance(v, Literal) else known[v]

    for eqn in jaxpr.eqns:
        if isinstance(v, Literal) or v in known:
            break
        if not (eqn.outvars and eqn.outvars[0] in known):
            known.update(zip(eqn.outvars, step(eqn, [*map(read, eqn.invars)])))
    return read(v)


def _close(f: Function, w: Array) -> tuple[Partial, list[Array]]:
    """Makes an argument of everything that `f` closes over, so that it is differentiated too."""

    def typed(w: Array) -> list[Array]:
        values = jnp.asarray(f(w))
        return [values.astype(like(values, w))]

    jaxpr, consts = trace(typed, [jax.typeof(w)])
    inexact = [jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in consts]

    def closed(others: list[Array], params: Params, w: Array) -> Array:
        sources = iter(others), iter(params)
        return eval_jaxpr(jaxpr, (), *(next(sources[i]) for i in inexact), w)[0]

    others, params = ([x for x, i in zip(consts, inexact) if i == kind] for kind in (False, True))
    return Partial(closed, others), params
