"""Running a small jaxpr on the host, which takes about a hundredth of the time to compile it.

The commonest primitives run in NumPy. Each of the others is an eager call, which JAX compiles once
for all programs that have it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from thunks._compat import Jaxpr, apply_equation
from thunks._compat.jaxprs import Equation, Walker, equations

_MOST_ENTRIES = 50_000
_MOST_ITERATIONS = 300  # of all loops together
_DTYPES = {np.dtype(code) for code in "?ilqfdFD"}


class TooLong(Exception):
    """The program's loops make it cheaper to compile."""


def is_small(jaxpr: Jaxpr) -> bool:
    """Whether it is a pure function of small arrays on one device."""
    avals = (v.aval for eqn in equations(jaxpr) for v in eqn.outvars)
    return not jaxpr.effects and all(
        isinstance(a, jax.core.ShapedArray) and a.size <= _MOST_ENTRIES and a.sharding.mesh.empty
        for a in {*avals, *jaxpr.in_avals}
    )


class Interpreter:
    """Calling it evaluates a jaxpr that `is_small`, or raises `TooLong`."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr, self._walk, self._iterations = jaxpr, Walker(self._apply), 0

    def __call__(self, *args: Any) -> list[Any]:
        self._iterations = 0
        with np.errstate(all="ignore"):
            return self._walk(self._jaxpr, *args)

    def _apply(self, eqn: Equation, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            return self._walk(params["branches"][int(operands[0])], *operands[1:])
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return self._while(operands, **params)
        if name == "scan" and params["length"]:
            return self._scan(eqn, operands, **params)
        if name in NUMPY and all(v.aval.dtype in _DTYPES for v in (*eqn.invars, *eqn.outvars)):
            result = NUMPY[name](*map(np.asarray, operands), **params)
            if result is not None:
                results = result if eqn.primitive.multiple_results else [result]
                return [np.asarray(y, v.aval.dtype) for y, v in zip(results, eqn.outvars)]
        return apply_equation(eqn, operands)

    def _iterate(self, body: Any, *args: Any) -> list[Any]:
        self._iterations += 1
        if self._iterations > _MOST_ITERATIONS:
            raise TooLong
        return self._walk(body, *args)

    def _while(
        self, xs: list[Any], cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int
    ) -> list[Any]:
        end = cond_nconsts + body_nconsts
        carry = xs[end:]
        while self._walk(cond_jaxpr, *xs[:cond_nconsts], *carry)[0]:
            carry = self._iterate(body_jaxpr, *xs[cond_nconsts:end], *carry)
        return carry

    def _scan(
        self, eqn: Equation, xs: list[Any], jaxpr: Any, length: int, reverse: bool, **_: Any
    ) -> list[Any]:
        """The operands are constants, the carry, then arrays with one more axis than the body's."""
        end = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.invars, jaxpr.in_avals))
        count = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, jaxpr.out_avals))
        consts, carry, rows = xs[: end - count], xs[end - count : end], {}
        for t in range(length)[:: -1 if reverse else 1]:
            results = self._iterate(jaxpr, *consts, *carry, *(_host(x)[t] for x in xs[end:]))
            carry, rows[t] = results[:count], results[count:]
        columns = zip(*(rows[t] for t in range(length)))
        return [*carry, *((np if c[0].dtype in _DTYPES else jax.numpy).stack(c) for c in columns)]


def _host(x: Any) -> Any:
    return np.asarray(x) if x.dtype in _DTYPES else x


def _elementwise(fn: Callable[..., Any], kinds: str = "bifc") -> Callable[..., Any]:
    """NumPy's function, for the kinds of dtype where it is XLA's. None declines."""
    return lambda *xs, **_: fn(*xs) if xs[0].dtype.kind in kinds else None


def _reduction(fn: Callable[..., Any], kinds: str = "bifc") -> Callable[..., Any]:
    return lambda x, axes, **_: fn(x, tuple(axes)) if x.size and x.dtype.kind in kinds else None


def _broadcast(x: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape))
    x = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(x.reshape([sizes.get(d, 1) for d in range(len(shape))]), shape)


def _convert(x: Any, new_dtype: Any, **_: Any) -> Any:
    if x.dtype.kind in "fc" and new_dtype.kind in "bi":
        return None
    return x if new_dtype.kind == "c" else x.real


def _dot(a: Any, b: Any, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Any:
    if a.dtype != b.dtype or a.dtype != (preferred_element_type or a.dtype):
        return None
    contracted, batch = dimension_numbers
    shared = {j: i for pairs in (contracted, batch) for i, j in zip(*pairs)}
    left, right = [*range(a.ndim)], [shared.get(j, a.ndim + j) for j in range(b.ndim)]
    free = [i for i in left + right if i not in shared.values()]
    return np.einsum(a, left, b, right, [*batch[0], *free])


def _pad(x: Any, value: Any, padding_config: Any) -> Any:
    if any(low < 0 or high < 0 or between for low, high, between in padding_config):
        return None
    y = np.full([low + n + high for n, (low, high, _) in zip(x.shape, padding_config)], value)
    y[tuple(slice(low, low + n) for n, (low, _, _) in zip(x.shape, padding_config))] = x
    return y


def _select(which: Any, *cases: Any) -> Any:
    return functools.reduce(
        lambda y, i: np.where(which == i, cases[i], y), range(1, len(cases)), cases[0]
    )


_ELEMENTWISE: dict[str, dict[str, Any]] = {
    "bifc": {
        "add": np.add, "add_any": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs,
        "sign": np.sign, "square": np.square, "eq": np.equal, "ne": np.not_equal, "conj": np.conj,
        "real": np.real, "imag": np.imag, "stop_gradient": np.asarray, "copy": np.asarray,
    },
    "bif": {
        "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
        "max": np.maximum, "min": np.minimum, "is_finite": np.isfinite,
    },
    "bi": {"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    "fc": {"div": np.divide, "exp": np.exp, "sin": np.sin, "cos": np.cos},
    "f": {
        "sqrt": np.sqrt, "log": np.log, "log1p": np.log1p, "expm1": np.expm1, "tanh": np.tanh,
        "rsqrt": lambda x: 1 / np.sqrt(x), "floor": np.floor, "ceil": np.ceil,
        "complex": lambda x, y: np.stack(np.broadcast_arrays(x, y), -1).view(
            x.dtype.char.upper()
        )[..., 0],
    },
}  # fmt: skip

NUMPY: dict[str, Callable[..., Any]] = {
    **{k: _elementwise(fn, kinds) for kinds, fns in _ELEMENTWISE.items() for k, fn in fns.items()},
    "mul": lambda x, y, out_dtype=None: x * y if out_dtype is None else None,
    "integer_pow": lambda x, y: x**y if x.dtype.kind in "fc" else None,
    "reduce_sum": _reduction(np.sum),
    "reduce_max": _reduction(np.max, "bif"),
    "reduce_min": _reduction(np.min, "bif"),
    "reduce_and": _reduction(np.all, "b"),
    "reduce_or": _reduction(np.any, "b"),
    "broadcast_in_dim": _broadcast,
    "convert_element_type": _convert,
    "dot_general": _dot,
    "pad": _pad,
    "select_n": _select,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x.transpose(dimensions or range(x.ndim)).reshape(new_sizes)
    ),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": lambda x, start_indices, limit_indices, strides: (
        x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]
    ),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes, dtype=int)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
}  # fmt: skip
