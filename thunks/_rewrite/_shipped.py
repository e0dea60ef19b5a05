"""Which of JAX's linear algebra is replaced, and where that gains."""

import functools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import lax

from thunks._compat import Jaxpr, rewriting
from thunks._compat.rewriting import Equation
from thunks._kernels import is_native
from thunks._kernels.products import is_large
from thunks._rewrite import _replacements as ours
from thunks._rewrite._matching import Function, is_wrapper, match
from thunks._rewrite._patterns import gram_factor, masked_factor, unsymmetrized
from thunks._rewrite._rule import Producers, Verdict

SMALLEST = 32  # below it a call takes microseconds, and tracing a rule costs more than it saves
SMALLEST_LATE = 256  # for ops with a higher fixed cost


class Gain(NamedTuple):
    reason: str
    at_any_size: bool = False
    needs_native: bool = False
    is_late: bool = False


_RULE = Gain("its derivative takes less work")
_LATE_RULE = _RULE._replace(is_late=True)
_KERNEL = Gain("it runs on threaded BLAS and LAPACK", needs_native=True)
_TIES = Gain("it is faster, and ties that the loss does not use give no NaN")
_MISSING = Gain("JAX's has no reverse mode, or none at ties", at_any_size=True)


def _each(function: Function, replacement: Function, **choices: Sequence[Any]) -> list[Any]:
    """The pairs for each value of a static argument."""
    ((key, values),) = choices.items()
    return [[functools.partial(f, **{key: x}) for f in (function, replacement)] for x in values]


# By the name of the function that JAX traces, each spelling of a call with its replacement.
_FUNCTIONS: dict[str, tuple[Gain, list[Any]]] = {
    "solve": (_KERNEL, [(jnp.linalg.solve, ours.solve)]),
    "inv": (_RULE, [(jnp.linalg.inv, ours.inv)]),
    "det": (_LATE_RULE, [(jnp.linalg.det, ours.det)]),
    "slogdet": (_LATE_RULE, [(jnp.linalg.slogdet, ours.slogdet)]),
    "eigvalsh": (
        _RULE,
        [(functools.partial(jnp.linalg.eigvalsh, UPLO=half), ours.eigvalsh) for half in "LU"],
    ),
    "_lstsq": (_TIES, [(jnp.linalg.lstsq, ours.lstsq)]),
    "_pinv": (_RULE, _each(jnp.linalg.pinv, ours.pinv, hermitian=[False, True])),
    "expm": (_LATE_RULE, [(jsl.expm, ours.expm)]),
    "polar": (
        _MISSING,
        _each(jsl.polar, ours.polar_by_qdwh, side=["right", "left"])
        + _each(functools.partial(jsl.polar, method="svd"), ours.polar, side=["right", "left"]),
    ),
    "_sqrtm": (_MISSING, [(jsl.sqrtm, ours.sqrtm)]),
    "solve_sylvester": (
        _MISSING,
        [
            *_each(jsl.solve_sylvester, ours.solve_sylvester, method=["schur", "eigen"]),
            (lambda a, b, c, tol: jsl.solve_sylvester(a, b, c, tol=tol), ours.solve_sylvester),
        ],
    ),
}

_UNMATCHED = "it has options that no replacement has, or is transformed"
_MOST_OPERANDS = 4  # of those functions. A derivative has more
_JAX = str(Path(jax.__file__).parent)
_matches: weakref.WeakKeyDictionary[Jaxpr, Function | None] = weakref.WeakKeyDictionary()


def shipped_rule(eqn: Equation, producers: Producers) -> Verdict | None:
    if rule := _PRIMITIVES.get(eqn.primitive):
        return rule(eqn, producers)
    if (body := rewriting.callee(eqn)) is None:
        return None
    traced_name, _, place = rewriting.source(body).partition(" at ")
    if traced_name == "diagonal" and place.startswith(_JAX):
        return _diagonal(eqn)
    if traced_name not in _FUNCTIONS or not place.startswith(_JAX) or "linalg" not in place:
        return None
    gain, pairs = _FUNCTIONS[traced_name]

    def find() -> Function | str:
        if body not in _matches:
            _matches[body] = (
                match(eqn, pairs, rank=2) if len(eqn.invars) <= _MOST_OPERANDS else None
            )
        return _matches[body] or ("" if is_wrapper(eqn) else _UNMATCHED)

    return _judge(traced_name.lstrip("_"), gain, eqn, find)


def _judge(
    name: str, gain: Gain, eqn: Equation, find: Callable[[], Any], operands: Any = None
) -> Verdict:
    avals = [v.aval for v in eqn.invars]
    sides = avals[0].shape[-2:] if avals else ()
    if len(sides) < 2 or not all(isinstance(n, int) and n for a in avals for n in a.shape):
        return Verdict(name, "its operands are not matrices of a known, positive size")
    if (dtype := avals[0].dtype).itemsize < 4 or jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return Verdict(name, f"nothing is gained in {dtype}")
    least = SMALLEST_LATE if gain.is_late else SMALLEST
    if min(sides) < least and not gain.at_any_size:
        return Verdict(name, f"nothing is gained under {least} x {least}")
    if gain.needs_native and not is_native():
        return Verdict(name, "nothing is gained without the native back end, on a CPU")
    return Verdict(name, gain.reason, find, operands)


def _direct(
    gain: Gain, eqn: Equation, f: Function, operands: Any = None, **options: Any
) -> Verdict:
    replacement = functools.partial(f, **options)
    return _judge(eqn.primitive.name, gain, eqn, lambda: replacement, operands)


def _cholesky(eqn: Equation, producers: Producers) -> Verdict:
    whole = unsymmetrized(eqn.invars[0], producers)
    return _direct(_RULE, eqn, ours.cholesky, whole and [whole], symmetrize=whole is not None)


def _mask(eqn: Equation, producers: Producers) -> Verdict | None:
    """Our factor has its zeros already, and masking it would make a copy."""
    factor = masked_factor(eqn, producers)
    if factor is None or not (verdict := _cholesky(factor, producers)).find:
        return None
    return verdict._replace(find=lambda: lambda l: l, operands=factor.outvars)


def _diagonal(eqn: Equation) -> Verdict | None:
    """Of a large matrix, as in a log-determinant."""
    if len(eqn.invars) != 1:
        return None
    a = eqn.invars[0].aval
    if not jnp.issubdtype(a.dtype, jnp.inexact) or a.ndim < 2 or any(a.sharding.spec):
        return None
    if not is_large(*a.shape[-2:], 16) or a.shape[-2] != a.shape[-1]:
        return None
    pairs = [(functools.partial(jnp.diagonal, axis1=-2, axis2=-1), ours.diagonal)]
    return _judge("diagonal", _RULE, eqn, lambda: match(eqn, pairs, rank=2) or "")


def _triangular_solve(eqn: Equation, _: Producers) -> Verdict:
    return _direct(_KERNEL, eqn, ours.triangular_solve, **eqn.params)


def _lu(eqn: Equation, _: Producers) -> Verdict:
    rows, columns = eqn.invars[0].aval.shape[-2:]
    return _direct(_KERNEL, eqn, ours.lu) if rows == columns else Verdict("lu", "it is not square")


def _is_plain(eqn: Equation) -> bool:
    return eqn.params["subset_by_index"] is None and eqn.params["algorithm"] is None


def _eigh(eqn: Equation, producers: Producers) -> Verdict:
    if not _is_plain(eqn) or not eqn.params["sort_eigenvalues"] or not eqn.params["lower"]:
        return Verdict("eigh", "it names a subset, an algorithm, an order or the upper triangle")
    if (whole := unsymmetrized(eqn.invars[0], producers)) is None:
        return Verdict("eigh", "JAX's derivative reads both triangles where its value reads one")
    return _direct(_TIES, eqn, ours.eigh, [whole])


def _svd(eqn: Equation, _: Producers) -> Verdict:
    if not _is_plain(eqn):
        return Verdict("svd", "it names a subset or an algorithm")
    options = {key: eqn.params[key] for key in ("full_matrices", "compute_uv")}
    return _direct(_TIES, eqn, ours.svd, **options)


def _dot(eqn: Equation, producers: Producers) -> Verdict | None:
    if (factor := gram_factor(eqn, producers)) is None:
        return None
    a, options = factor
    (*_, n, _), k = eqn.outvars[0].aval.shape, a.aval.shape[-2 if options["transpose"] else -1]
    if not jnp.issubdtype(a.aval.dtype, jnp.inexact) or not is_large(n, k, n):
        return Verdict("a @ a.T", "nothing is gained at this size and dtype")
    replacement = functools.partial(ours.gram, precision=eqn.params["precision"], **options)
    gain = Gain("half of it mirrors the rest, and one product gives its gradient", True)
    return _judge("a @ a.T", gain, eqn, lambda: replacement, [a])


_PRIMITIVES: dict[Any, Callable[[Equation, Producers], Verdict | None]] = {
    lax.linalg.cholesky_p: _cholesky,
    lax.linalg.triangular_solve_p: _triangular_solve,
    lax.linalg.lu_p: _lu,
    lax.linalg.eigh_p: _eigh,
    lax.linalg.svd_p: _svd,
    lax.dot_general_p: _dot,
    lax.select_n_p: _mask,
}
