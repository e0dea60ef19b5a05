"""The products as calls to BLAS. A transposed operand becomes a flag rather than a copy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import adjoint, shared_axes, with_shared_as_rows
from thunks._kernels.native import Result, as_stored, call
from thunks._kernels.target import target

SMALL_SIDES = range(6, 65)
FEWEST_SMALL = 16  # matrices in a batch. With fewer, XLA's products are as fast


def _product(f: Callable[..., Result]) -> Callable[..., Result]:
    """Leaves to XLA a product that it can split between devices, or that names an algorithm."""

    @functools.wraps(f)
    def native(*operands: Array, precision: lax.PrecisionLike = None, **flags: bool) -> Result:
        is_plain = precision is None or isinstance(precision, lax.Precision)
        if target().is_partitioned or not (is_plain or precision in _PRECISIONS):
            return NotImplemented
        return f(*operands, **flags)

    return native


# A CPU computes all of these in full precision.
_PRECISIONS = "default", "high", "highest", "fastest", "bfloat16", "tensorfloat32", "float32"


def _one(kernel: str, operands: list[Array], shape: tuple[int, ...], **options: Any) -> Array:
    return call(kernel, operands, [(shape, operands[0].dtype)], **options)[0]


def _general(kernel: str, x: Array, y: Array, **flags: bool) -> Array:
    (left, transpose_x), (right, transpose_y) = as_stored(x, 0), as_stored(y, 1)
    flags |= {"transpose_x": transpose_x, "transpose_y": transpose_y}
    return _one(kernel, [left, right], (x.shape[-2], y.shape[-1]), **flags)


def is_small(x: Array, y: Array) -> bool:
    """Whether a batch of such products suits the kernels that hold a matrix in each lane."""
    return (
        all(isinstance(n, int) and n in SMALL_SIDES for n in (*x.shape[-2:], y.shape[-1]))
        and x.dtype == y.dtype
        and x.dtype in (jnp.float32, jnp.float64)
    )


def _unless_few(kernel: str, x: Array, y: Array, **flags: bool) -> Result:
    if is_small(x, y) and math.prod(map(max, x.shape[:-2], y.shape[:-2])) < FEWEST_SMALL:
        return NotImplemented
    return _general(kernel, x, y, **flags)


gemm, gemmt, gemms = (
    _product(functools.partial(_unless_few, kernel)) for kernel in ("gemm", "gemmt", "gemms")
)


@_product
def syr2k(x: Array, y: Array, *, hermitian: bool) -> Array:
    """BLAS takes `x` and the adjoint of `y`, and stores both alike."""
    if target().by_columns[0] == target().by_columns[1]:  # a pass is cheaper than a copy
        product = _general("gemm", x, y)
        return _one(
            "symmetrize", [product], product.shape[-2:], overwrite={0: 0}, hermitian=hermitian
        )
    left, transpose = as_stored(x, 0)
    right = adjoint(y, hermitian)
    operands = [left, right.mT if transpose else right]
    return _one("syr2k", operands, (x.shape[-2],) * 2, transpose=transpose, hermitian=hermitian)


@_product
def syrk(a: Array, *, hermitian: bool) -> Array:
    stored, transpose = as_stored(a, 0)
    return _one("syrk", [stored], (a.shape[-2],) * 2, transpose=transpose, hermitian=hermitian)


@_product
def symm(a: Array, b: Array, *, lower: bool, hermitian: bool) -> Array:
    (half, turned), (other, rows) = as_stored(a, 0), as_stored(b, 1)
    if hermitian and turned != rows:  # hemm has no flag for the transpose, which is the conjugate
        half = half.conj()
    flags = {"lower": lower != turned, "rows": rows, "hermitian": hermitian}
    y = _one("symm", [half, other], other.shape[-2:], **flags)
    return y.mT if rows else y


@_product
def symmetrize(a: Array, *, hermitian: bool) -> Array:
    stored, turned = as_stored(a, 0)
    y = _one("symmetrize", [stored], a.shape[-2:], hermitian=hermitian)
    return y.conj() if turned and hermitian else y


@_product
def trmm(a: Array, b: Array, **flags: bool) -> Result:
    return with_triangle("trmm", a, b, transpose=False, **flags)


def with_triangle(
    kernel: str, a: Array, b: Array, *, lower: bool, transpose: bool, unit_diagonal: bool
) -> Result:
    """trmm or trsm. A batch that shares `a` makes one call."""
    half, turned = as_stored(a, 0)

    def run(b: Array, rows: bool) -> Array:
        flags = {"lower": lower != turned, "transpose": transpose != turned, "rows": rows}
        return _one(
            kernel, [half, b], b.shape[-2:], overwrite={1: 0}, unit_diagonal=unit_diagonal, **flags
        )

    if shared_axes(a, b):
        if target().is_partitioned:
            return NotImplemented
        return with_shared_as_rows(lambda b: run(b, True), a, b.mT).mT
    other, rows = as_stored(b, 1)
    return run(other, True).mT if rows else run(other, False)
