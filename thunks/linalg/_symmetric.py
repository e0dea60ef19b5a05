"""Brings a user's function of the eigenvalues into the elementwise form that `_funmh` needs.

A symmetric function such as w / Σ w is elementwise once its sums are given, and each sum is the
trace of an elementwise function. So the sums become parameters, and the chain rule does the rest.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from thunks._compat import Jaxpr, eval_jaxpr, trace
from thunks._compat.composites import is_softmax
from thunks._jaxprs import Atom, Equation, apply, callee, interpret, is_checkpoint, programs
from thunks.linalg import _ties
from thunks.linalg._divided_differences import Params
from thunks.linalg._eigh import Basis, eigenpairs, eigenvalue_rounding
from thunks.linalg._elementwise import reductions
from thunks.linalg._funmh import compose, matrix_function, trace_function
from thunks.linalg._null import on_range

Function = Callable[[Array], Array]
Sum = Callable[[Function], Array]


def evaluate(
    name: str, f: Function, a: Array, basis: Basis, is_zero: Array | None, *, summed: bool
) -> Array:
    """f(A), or if `summed` its trace. Where `is_zero`, f is given a zero and its result is one."""
    w = basis[0]
    jaxpr, consts = _program(name, f, w)
    known: dict[Atom, Array] = {}  # the results of the reductions so far

    def zeroed(x: Array) -> Array:
        return x if is_zero is None else jnp.where(is_zero, 0, x)

    def step(eqn: Equation, xs: list[Array]) -> list[Array]:
        return [known[v] for v in eqn.outvars if v in known] or apply(eqn, xs)

    def part(before: Equation | None = None) -> Function:
        """f, or only as much of it as gives the operand of a reduction."""
        program = jaxpr
        if before is not None:
            eqns = [*itertools.takewhile(lambda eqn: eqn is not before, jaxpr.eqns)]
            program = jaxpr.replace(eqns=eqns, outvars=before.invars)
        return lambda w: interpret(program, [*consts, w], step)[0]

    def of_matrix(rule: Callable[..., Array], h: Function) -> Array:
        closed, params = _close(h, w)
        return rule(
            a, params, f=closed if is_zero is None else on_range(closed, is_zero), basis=basis
        )

    def total(h: Function) -> Array:
        y = of_matrix(trace_function, h)
        if is_zero is None:
            return y
        return y + jnp.where(is_zero, h(zeroed(w)), 0).sum(-1).astype(y.dtype)

    found = reductions(jaxpr)
    if found is None:  # only the eigenvectors' own derivatives can serve, which are NaN at a tie
        moving, v = eigenpairs(a, None, basis, "nan")
        values = zeroed(part()(zeroed(moving)))
        return values.sum(-1) if summed else compose(v, values)
    for eqn in found:
        h = part(eqn)
        known[eqn.outvars[0]] = _reduce(eqn, h, lax.stop_gradient(h(zeroed(w))), total, a, basis)
    return of_matrix(trace_function if summed else matrix_function, part())


def _reduce(eqn: Equation, h: Function, at: Array, total: Sum, a: Array, basis: Basis) -> Array:
    """The reduction of h(w), by way of sums. `at` is h(w) as a constant."""
    name, dtype = eqn.primitive.name, at.dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return apply(eqn, [at])[0]
    if name == "reduce_sum":
        y = total(h)
    elif name == "reduce_prod":
        y = _product(h, at, total)
    else:
        extreme = at.max(-1) if name == "reduce_max" else at.min(-1)
        is_tied = _ties.are_tied(basis[0], eigenvalue_rounding(a, None, basis).errors())
        # Tied values count alike, so that a maximum that cancels, as in softmax, leaves no kink.
        chosen = (is_tied & (at == extreme[..., None])[..., None, :]).any(-1)
        share = total(lambda w: jnp.where(chosen, h(w) - at, 0)).astype(dtype)
        y = extreme + (share - lax.stop_gradient(share)) / chosen.sum(-1, dtype=dtype)
    batch_axes = tuple(k for k in eqn.params["axes"] if k < y.ndim)
    return apply(eqn.replace(params=eqn.params | {"axes": batch_axes}), [y.astype(dtype)])[0]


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


def _program(name: str, f: Function, w: Array) -> tuple[Jaxpr, list[Array]]:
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


def _spelled_out(eqn: Equation, xs: list[Array]) -> Sequence[Array]:
    """Steps into a `jit` and JAX's softmax, and writes a product of vectors as a sum.

    Any other function with a rule is kept whole, since its rule may differ from its body.
    """
    if eqn.primitive.name == "jit" or is_checkpoint(eqn):
        return interpret(programs(eqn)[0], xs, _spelled_out)
    if (body := callee(eqn)) is not None and is_softmax(body):
        return interpret(body, xs, _with_constant_shift)
    if eqn.primitive.name == "dot_general" and jnp.shape(xs[0]) == jnp.shape(xs[1]):
        *batch, last = range(jnp.ndim(xs[0]) or 1)
        if eqn.params["dimension_numbers"] == (((last,),) * 2, (tuple(batch),) * 2):
            dtype = eqn.outvars[0].aval.dtype
            return [jnp.multiply(*(jnp.asarray(x, dtype) for x in xs)).sum(-1, dtype)]
    return apply(eqn, xs)


def _with_constant_shift(eqn: Equation, xs: list[Array]) -> Sequence[Array]:
    ys = _spelled_out(eqn, xs)
    return lax.stop_gradient(ys) if eqn.primitive.name == "reduce_max" else ys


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
