"""Expressions that take several equations."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from thunks._compat import Literal, Primitive
from thunks._jaxprs import Atom, Equation, is_call_of
from thunks._rewrite._rule import Producers


class _Image(NamedTuple):
    """A variable, perhaps transposed and conjugated."""

    of: Atom
    transposed: bool = False
    conjugated: bool = False


def _producer(atom: Atom | None, producers: Producers, primitive: Primitive) -> Equation | None:
    eqn = None if atom is None or isinstance(atom, Literal) else producers.get(atom)
    return eqn if eqn and eqn.primitive is primitive else None


def _image(atom: Atom, producers: Producers) -> _Image:
    if (eqn := _producer(atom, producers, lax.conj_p)) and eqn.invars[0].aval == atom.aval:
        of, transposed, conjugated = _image(eqn.invars[0], producers)
        return _Image(of, transposed, not conjugated)
    if eqn := _producer(atom, producers, lax.transpose_p):
        n = atom.aval.ndim
        if tuple(eqn.params["permutation"]) == (*range(n - 2), n - 1, n - 2):
            of, transposed, conjugated = _image(eqn.invars[0], producers)
            return _Image(of, not transposed, conjugated)
    return _Image(atom)


def _doubled(atom: Atom, producers: Producers) -> Atom | None:
    """The `x` of `x / 2`. Newer versions of JAX halve a complex number part by part."""
    if joined := _producer(atom, producers, lax.complex_p):
        real, imag = (
            _producer(_doubled(v, producers), producers, part)
            for v, part in zip(joined.invars, (lax.real_p, lax.imag_p))
        )
        return real.invars[0] if real and imag and real.invars[0] is imag.invars[0] else None
    if not (half := _producer(atom, producers, lax.div_p)):
        return None
    x, two = half.invars
    return x if _is_number(two, 2) else None


def _is_number(atom: Atom, value: float) -> bool:
    return isinstance(atom, Literal) and not jnp.ndim(atom.val) and atom.val == value


def _is_index(atom: Atom, producers: Producers, axis: int) -> bool:
    if (plus := _producer(atom, producers, lax.add_p)) and _is_number(plus.invars[1], 0):
        atom = plus.invars[0]
    iota = _producer(atom, producers, lax.iota_p)
    return iota is not None and (atom.aval.ndim, iota.params["dimension"]) == (2, axis)


def masked_factor(eqn: Equation, producers: Producers) -> Equation | None:
    """For a `select_n` that is `tril(cholesky(a))`, the factorization."""
    if len(eqn.invars) != 3 or not (
        factor := _producer(eqn.invars[2], producers, lax.linalg.cholesky_p)
    ):
        return None
    mask, rest = eqn.invars[:2]
    while spread := _producer(mask, producers, lax.broadcast_in_dim_p):
        n = mask.aval.ndim
        if tuple(spread.params["broadcast_dimensions"][-2:]) != (n - 2, n - 1):
            return None
        mask = spread.invars[0]
    while spread := _producer(rest, producers, lax.broadcast_in_dim_p):
        rest = spread.invars[0]
    below = _producer(mask, producers, lax.ge_p)
    is_lower = below and all(_is_index(v, producers, i) for i, v in enumerate(below.invars))
    return factor if is_lower and _is_number(rest, 0) else None


def unsymmetrized(atom: Atom, producers: Producers) -> Atom | None:
    """The `a` of `(a + aᴴ) / 2`."""
    if not (total := _producer(_doubled(atom, producers), producers, lax.add_p)):
        return None
    x, y = (_image(v, producers) for v in total.invars)
    is_complex = jnp.issubdtype(atom.aval.dtype, jnp.complexfloating)
    differences = x.transposed != y.transposed, x.conjugated != y.conjugated
    return total.invars[0] if x.of is y.of and differences == (True, is_complex) else None


def symmetrized_elsewhere(atom: Atom, producers: Producers) -> Atom | None:
    """`atom`, if it is `(a + aᴴ) / 2` as `vmap` over a later axis writes that."""
    if not (total := _producer(_doubled(atom, producers), producers, lax.add_p)):
        return None
    x, y = total.invars
    if jnp.issubdtype(atom.aval.dtype, jnp.complexfloating):
        y = conjugate.invars[0] if (conjugate := _producer(y, producers, lax.conj_p)) else x
    first, second = (_producer(v, producers, lax.transpose_p) for v in (x, y))
    if not (first and second and first.invars[0] is second.invars[0]):
        return None
    *batch, i, j = first.params["permutation"]
    return atom if tuple(second.params["permutation"]) == (*batch, j, i) else None


def gram_factor(eqn: Equation, producers: Producers) -> tuple[Atom, dict[str, Any]] | None:
    """For a `dot_general` that is `x xᵀ` or `x xᴴ`, the variable behind `x`, and how."""
    x, y = (_image(v, producers) for v in eqn.invars)
    (left, right), batches = eqn.params["dimension_numbers"]
    n, result = x.of.aval.ndim, eqn.outvars[0].aval
    if x.of is not y.of or n < 2 or len(left) != 1 or result.dtype != x.of.aval.dtype:
        return None
    if any(tuple(batch) != tuple(range(n - 2)) for batch in batches):
        return None
    transpose = x.transposed != (left[0] == n - 2)
    if transpose != (y.transposed != (right[0] == n - 2)):
        return None
    hermitian = x.conjugated != y.conjugated
    return x.of, {"transpose": transpose, "conjugate": x.conjugated, "hermitian": hermitian}


def density_operands(eqn: Equation, producers: Producers) -> list[Atom] | None:
    """For a `sub` that is -|L⁻¹ r|² / 2 - c - Σ log diag L, with L = cholesky(a): a, r and c.

    That is how `jax.scipy.stats` spells the normal density, if each `r` has its own `a`.
    """
    if not (shifted := _producer(eqn.invars[0], producers, lax.sub_p)):
        return None
    half = _producer(shifted.invars[0], producers, lax.mul_p)
    if not (half and _is_number(half.invars[0], -0.5)):
        return None
    solve, r = _whitening(half.invars[1], producers) or (None, None)
    if solve is None or r is None or not jnp.issubdtype(r.aval.dtype, jnp.floating):
        return None
    l = solve.invars[0]
    masked = _producer(l, producers, lax.select_n_p)
    factor = masked and masked_factor(masked, producers)
    if not factor or (a := unsymmetrized(factor.invars[0], producers)) is None:
        return None
    return [a, r, shifted.invars[1]] if _is_log_diagonal(eqn.invars[1], producers, l) else None


def _whitening(atom: Atom, producers: Producers) -> tuple[Equation, Atom] | None:
    """For |L⁻¹ r|², the triangular solve and `r`."""
    batch = tuple(range(last := atom.aval.ndim))
    dot = _producer(atom, producers, lax.dot_general_p)
    if not dot or dot.invars[0] is not dot.invars[1] or dot.invars[0].aval.dtype != atom.aval.dtype:
        return None
    if dot.params["dimension_numbers"] != (((last,), (last,)), (batch, batch)):
        return None
    row = _producer(dot.invars[0], producers, lax.squeeze_p)
    if not row or tuple(row.params["dimensions"]) != (last,):
        return None
    solve = _producer(row.invars[0], producers, lax.linalg.triangular_solve_p)
    flags = "left_side", "lower", "transpose_a", "unit_diagonal"
    if not solve or [solve.params[key] for key in flags] != [False, True, True, False]:
        return None
    spread = _producer(solve.invars[1], producers, lax.broadcast_in_dim_p)
    if not spread or spread.invars[0].aval.shape != dot.invars[0].aval.shape:
        return None
    is_row = tuple(spread.params["broadcast_dimensions"]) == (*batch, last + 1)
    return (solve, spread.invars[0]) if is_row else None


def _is_log_diagonal(atom: Atom, producers: Producers, l: Atom) -> bool:
    """Whether it is Σ log diag L."""
    total = _producer(atom, producers, lax.reduce_sum_p)
    if not total or tuple(total.params["axes"]) != (l.aval.ndim - 2,):
        return False
    log = _producer(total.invars[0], producers, lax.log_p)
    call = log and not isinstance(log.invars[0], Literal) and producers.get(log.invars[0])
    if not call or len(call.invars) != 1 or call.invars[0] is not l:
        return False
    return is_call_of(call, partial(jnp.diagonal, axis1=-1, axis2=-2), rank=2)
