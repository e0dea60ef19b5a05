"""The replacement of JAX's QR factorization."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from thunks import _jaxprs as jaxprs
from thunks import linalg
from thunks._compat import Literal
from thunks._jaxprs import Atom, Equation
from thunks._rewrite._rule import Producers, Verdict


def qr(a: Array, *, pivoting: bool, full_matrices: bool, use_magma: bool | None) -> list[Array]:
    """Only JAX can choose the pivots. Once they are chosen, the factors are the plain ones."""
    mode = "complete" if full_matrices else "reduced"
    if not pivoting:
        return [*linalg.qr(a, mode)]
    *_, order = lax.linalg.qr(lax.stop_gradient(a), pivoting=True, use_magma=use_magma)
    return [*linalg.qr(jnp.take_along_axis(a, order[..., None, :], -1), mode), order]


def unmasked(eqn: Equation, producers: Producers, name: str) -> Verdict | None:
    """For `triu(r)` or `tril(r.T)`. At deficient rank the zeros of R have a derivative that
    `rᴴ r` needs, so the mask would change no value, but would spoil a tangent."""
    if len(eqn.invars) != 1 or not _is_factor(eqn.invars[0], producers, name == "tril"):
        return None
    pairs = [(getattr(jnp, name), lambda r: r)]
    reason = "the factor of qr has its zeros already"
    return Verdict(name, reason, lambda: jaxprs.match(eqn, pairs, rank=2) or "")


def _is_factor(atom: Atom, producers: Producers, transposed: bool) -> bool:
    """Whether it is R, or a block of R that starts on its diagonal."""
    if isinstance(atom, Literal) or not (eqn := producers.get(atom)) or (n := atom.aval.ndim) < 2:
        return False
    name, params, position = eqn.primitive.name, eqn.params, list(eqn.outvars).index(atom)
    if name == "transpose" and tuple(params["permutation"][-2:]) == (n - 1, n - 2):
        return _is_factor(eqn.invars[0], producers, not transposed)
    if name == "slice" and set(params["strides"] or [1]) == {1}:
        row, column = params["start_indices"][-2:]
        return row == column and _is_factor(eqn.invars[0], producers, transposed)
    if name == "conj":
        return _is_factor(eqn.invars[0], producers, transposed)
    if name != "jit" or (body := jaxprs.callee(eqn)) is None:
        return name == "qr" and position == 1 and not transposed
    if jaxprs.library_of(body) == "thunks":
        ours = (partial(linalg.qr, mode=mode) for mode in ("r", "reduced", "complete"))
        is_r = params["name"] == "qr" and position == len(eqn.outvars) - 1 and not transposed
        return is_r and any(jaxprs.is_call_of(eqn, f, 2) for f in ours)
    inside: Producers = {v: inner for inner in body.eqns for v in inner.outvars}
    return _is_factor(body.outvars[position], inside, transposed)
