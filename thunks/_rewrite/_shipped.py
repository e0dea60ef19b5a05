"""Which of JAX's linear algebra is replaced, and where.

Size may choose a kernel, but never an answer. So only a replacement that gives JAX's own answers,
faster, may depend on the size or on the back end.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
from jax import lax

from thunks import _jaxprs as jaxprs
from thunks._compat import Jaxpr, Primitive
from thunks._compat.linalg import CHOLESKY_MIRRORS_TANGENTS, LINEAR_ALGEBRA
from thunks._jaxprs import Atom, Equation, Function, is_wrapper, match
from thunks._kernels import is_native
from thunks._kernels.products import is_large
from thunks._rewrite import _replacements as ours
from thunks._rewrite._patterns import (
    density_operands,
    gram_factor,
    masked_factor,
    symmetrized_elsewhere,
    unsymmetrized,
)
from thunks._rewrite._pinv import pinv
from thunks._rewrite._qr import qr, unmasked
from thunks._rewrite._rule import Producers, Rule, Trait, Verdict

# Without the native kernels for small matrices, a rule gains only from these sizes.
SMALLEST = 32
SMALLEST_LATE = 256  # for ops with a higher fixed cost


Pairs = list[tuple[Function, Function]]  # each function of JAX's, with its replacement


class Gain(NamedTuple):
    reason: str
    at_any_size: bool = False
    needs_native: bool = False
    is_late: bool = False
    traits: Trait = Trait.NONE


_RULE = Gain("its derivative takes less work")
_KERNEL = Gain("it runs on a faster kernel", needs_native=True)
_TIES = Gain("ties that the loss does not use give no NaN", at_any_size=True)
_RANK = Gain("its derivatives are right at any rank", at_any_size=True)
_DIGITS = Gain("JAX's loses digits or overflows", at_any_size=True)
_TRIANGLE = Gain("JAX's derivative reads both triangles", at_any_size=True)
_MISSING = Gain("JAX's has no reverse mode, or none at ties", at_any_size=True)


def _fusible(gain: Gain) -> Gain:
    return gain._replace(traits=Trait.FUSIBLE)


def _each(function: Function, replacement: Function, **choices: Sequence[object]) -> Pairs:
    """The pairs for each value of a static argument."""
    ((key, values),) = choices.items()
    return [(partial(function, **{key: x}), partial(replacement, **{key: x})) for x in values]


def _pinv_body(a: jax.Array, rtol: jax.Array | None = None, *, hermitian: bool) -> list[jax.Array]:
    """The jitted function under JAX's rule, which has `rtol` as an operand in every version."""
    given = [a] if rtol is None else [a, rtol]
    call = jax.make_jaxpr(partial(jnp.linalg.pinv, hermitian=hermitian))(*given).eqns[-1]
    return jaxprs.apply(jaxprs.callee(call).eqns[-1], given)  # type: ignore[union-attr]


def _functions(ties: str) -> dict[str, tuple[Gain, Pairs]]:
    """By the name of the function that JAX traces, each spelling of a call with its replacement."""
    eigvalsh, lstsq = (partial(f, ties=ties) for f in (ours.eigvalsh, ours.lstsq))
    return {
        "solve": (_KERNEL, [(jnp.linalg.solve, ours.solve)]),
        "inv": (_RULE, [(jnp.linalg.inv, ours.inv)]),
        "det": (_RANK, [(jnp.linalg.det, ours.det)]),
        "slogdet": (_RULE._replace(is_late=True), [(jnp.linalg.slogdet, ours.slogdet)]),
        "eigvalsh": (
            _TIES,
            [(partial(jnp.linalg.eigvalsh, UPLO=half), eigvalsh) for half in "LU"],
        ),
        "_lstsq": (_RANK._replace(traits=Trait.NOT_TRANSPOSABLE), [(jnp.linalg.lstsq, lstsq)]),
        "_pinv": (_RANK, _each(_pinv_body, pinv, hermitian=[False, True])),
        "expm": (_DIGITS, [(jsl.expm, ours.expm)]),
        "polar": (
            _MISSING,
            _each(jsl.polar, ours.polar_by_qdwh, side=["right", "left"])
            + _each(partial(jsl.polar, method="svd"), ours.polar, side=["right", "left"]),
        ),
        "_sqrtm": (_MISSING, [(jsl.sqrtm, ours.sqrtm)]),
        "solve_sylvester": (
            _MISSING._replace(traits=Trait.NOT_TRANSPOSABLE),
            [
                *_each(jsl.solve_sylvester, ours.solve_sylvester, method=["schur", "eigen"]),
                (lambda a, b, c, tol: jsl.solve_sylvester(a, b, c, tol=tol), ours.solve_sylvester),
            ],
        ),
    }


_UNMATCHED = "it has options that no replacement has, or is transformed"
_MOST_OPERANDS = 4  # of those functions. A derivative has more


class Shipped:
    """The rule that holds all the shipped replacements, for one choice of `ties`."""

    def __init__(self, ties: str) -> None:
        self._ties, self._functions = ties, _functions(ties)
        self._matches: weakref.WeakKeyDictionary[Jaxpr, Function | None]
        self._matches = weakref.WeakKeyDictionary()
        self._primitives: dict[Primitive, Rule] = {
            lax.linalg.cholesky_p: _cholesky,
            lax.linalg.triangular_solve_p: _triangular_solve,
            lax.linalg.lu_p: _lu,
            lax.linalg.qr_p: lambda eqn, _: _direct(_RANK, eqn, qr, **eqn.params),
            lax.linalg.eigh_p: partial(_eigh, ties=ties),
            lax.linalg.svd_p: partial(_svd, ties=ties),
            lax.dot_general_p: _dot,
            lax.select_n_p: _mask,
            lax.sub_p: _density,
        }

    def __reduce__(self) -> tuple[type["Shipped"], tuple[str]]:
        return Shipped, (self._ties,)

    def __call__(self, eqn: Equation, producers: Producers) -> Verdict | None:
        if rule := self._primitives.get(eqn.primitive):
            return rule(eqn, producers)
        if (body := jaxprs.callee(eqn)) is None:
            return _unknown(eqn)
        traced_name, _, place = jaxprs.source(body).partition(" at ")
        if jaxprs.library_of(body) != "jax":
            return None
        if traced_name == "diagonal":
            return _diagonal(eqn)
        if traced_name in ("triu", "tril"):
            return unmasked(eqn, producers, traced_name)
        if traced_name not in self._functions or "linalg" not in place:
            return None
        gain, pairs = self._functions[traced_name]
        if traced_name == "_pinv" and jaxprs.has_own_rule(eqn):
            return self._under_rule(eqn)
        if traced_name == "slogdet" and eqn.invars and eqn.invars[0].aval.shape[-2:] == (2, 2):
            gain = _DIGITS  # its derivative divides by the determinant itself

        def find() -> Function | str:
            if body not in self._matches:
                self._matches[body] = (
                    match(eqn, pairs, rank=2) if len(eqn.invars) <= _MOST_OPERANDS else None
                )
            return self._matches[body] or ("" if is_wrapper(eqn) else _UNMATCHED)

        return _judge(traced_name.lstrip("_"), gain, eqn, find)

    def _under_rule(self, eqn: Equation) -> Verdict | None:
        """For a `custom_jvp` of JAX's around one call: that call replaced, and the rule dropped."""
        (body,) = jaxprs.programs(eqn)
        call = jaxprs.opened(body)[0].eqns[-1]
        if not (verdict := self(call, {})) or not (find_call := verdict.find):
            return verdict

        def find() -> Function | str:
            if not callable(found := find_call()):
                return found

            def step(eqn: Equation, xs: list[jax.Array]) -> list[jax.Array]:
                return [found(*xs)] if eqn is call else jaxprs.apply(eqn, xs)

            return lambda *xs: jaxprs.interpret(body, xs, step)

        return verdict._replace(find=find)


def _unknown(eqn: Equation) -> Verdict | None:
    name = eqn.primitive.name
    if name in LINEAR_ALGEBRA:
        return Verdict(name, "with_rules has no replacement for it")
    if jaxprs.hides_its_code(eqn):
        return Verdict(name, f"with_rules does not look inside {name}")
    return None


def _judge(
    name: str,
    gain: Gain,
    eqn: Equation,
    find: Callable[[], Function | str],
    operands: Sequence[Atom] | None = None,
) -> Verdict:
    avals = [v.aval for v in eqn.invars]
    sides = avals[0].shape[-2:] if avals else ()
    if len(sides) < 2 or not all(isinstance(n, int) and n for a in avals for n in a.shape):
        return Verdict(name, "its operands are not matrices of a known, positive size")
    if (dtype := avals[0].dtype).itemsize < 4 or jax.dtypes.canonicalize_dtype(dtype) != dtype:
        return Verdict(name, f"nothing is gained in {dtype}")
    least = SMALLEST_LATE if gain.is_late else SMALLEST
    if gain.at_any_size or is_native() or (min(sides) >= least and not gain.needs_native):
        return Verdict(name, gain.reason, find, operands, gain.traits)
    size = "" if gain.needs_native else f" under {least} x {least}"
    return Verdict(name, f"nothing is gained{size} without the native back end, on a CPU")


def _direct(
    gain: Gain,
    eqn: Equation,
    f: Function,
    operands: Sequence[Atom] | None = None,
    **options: object,
) -> Verdict:
    replacement = partial(f, **options)
    return _judge(eqn.primitive.name, gain, eqn, lambda: replacement, operands)


def _cholesky(eqn: Equation, producers: Producers) -> Verdict:
    if (whole := unsymmetrized(eqn.invars[0], producers)) is not None:
        return _direct(_fusible(_RULE), eqn, ours.cholesky, [whole], symmetrize=True)
    verdict = _direct(_fusible(_RULE), eqn, ours.cholesky, symmetrize=False)
    if CHOLESKY_MIRRORS_TANGENTS:
        return verdict
    mended = _direct(_TRIANGLE, eqn, ours.mirrored_cholesky)
    return verdict._replace(otherwise=mended) if verdict.find else mended


def _mask(eqn: Equation, producers: Producers) -> Verdict | None:
    """Our factor has its zeros already, and masking it would make a copy."""
    factor = masked_factor(eqn, producers)
    if factor is None or not (verdict := _cholesky(factor, producers)).find:
        return None
    return verdict._replace(find=lambda: lambda l: l, operands=factor.outvars, otherwise=None)


def _density(eqn: Equation, producers: Producers) -> Verdict | None:
    if (operands := density_operands(eqn, producers)) is None:
        return None
    gain = _fusible(Gain("one inverse gives its gradient, with no derivative of the factor"))
    whole = eqn.replace(invars=operands)
    verdict = _judge("normal density", gain, whole, lambda: ours.normal_density, operands)
    return verdict if verdict.find else None


def _diagonal(eqn: Equation) -> Verdict | None:
    """Of a large matrix, as in a log-determinant."""
    if len(eqn.invars) != 1:
        return None
    a = eqn.invars[0].aval
    if not jnp.issubdtype(a.dtype, jnp.inexact) or a.ndim < 2 or any(a.sharding.spec):
        return None
    if not is_large(*a.shape[-2:], 16) or a.shape[-2] != a.shape[-1]:
        return None
    pairs = [(partial(jnp.diagonal, axis1=-2, axis2=-1), ours.diagonal)]
    return _judge("diagonal", _RULE, eqn, lambda: match(eqn, pairs, rank=2) or "")


def _triangular_solve(eqn: Equation, _: Producers) -> Verdict:
    return _direct(_fusible(_KERNEL), eqn, ours.triangular_solve, **eqn.params)


def _lu(eqn: Equation, _: Producers) -> Verdict:
    rows, columns = eqn.invars[0].aval.shape[-2:]
    return _direct(_KERNEL, eqn, ours.lu) if rows == columns else Verdict("lu", "it is not square")


def _has_subset(eqn: Equation) -> bool:
    subset = eqn.params["subset_by_index"]
    return subset is not None and subset != (0, min(eqn.invars[0].aval.shape[-2:]))


def _eigh(eqn: Equation, producers: Producers, *, ties: str) -> Verdict:
    if _has_subset(eqn):
        return Verdict("eigh", "it names a subset")
    (a,), options = eqn.invars, {key: eqn.params[key] for key in ("lower", "algorithm")}
    if (whole := unsymmetrized(a, producers) or symmetrized_elsewhere(a, producers)) is None:
        return _direct(_TRIANGLE, eqn, ours.mirrored_eigh, ties=ties, **options)
    return _direct(_TIES, eqn, ours.eigh, [whole], ties=ties, **options)


def _svd(eqn: Equation, _: Producers, *, ties: str) -> Verdict:
    if _has_subset(eqn):
        return Verdict("svd", "it names a subset")
    options = {key: eqn.params[key] for key in ("full_matrices", "compute_uv", "algorithm")}
    return _direct(_TIES, eqn, ours.svd, ties=ties, **options)


def _dot(eqn: Equation, producers: Producers) -> Verdict | None:
    if (factor := gram_factor(eqn, producers)) is None:
        return None
    a, options = factor
    (*_, n, _), k = eqn.outvars[0].aval.shape, a.aval.shape[-2 if options["transpose"] else -1]
    if not jnp.issubdtype(a.aval.dtype, jnp.inexact) or not is_large(n, k, n):
        return Verdict("a @ a.T", "nothing is gained at this size and dtype")
    replacement = partial(ours.gram, precision=eqn.params["precision"], **options)
    gain = Gain("half of it mirrors the rest, and one product gives its gradient", True)
    return _judge("a @ a.T", gain, eqn, lambda: replacement, [a])
