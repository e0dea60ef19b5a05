"""Triangular solves."""

from jax import Array

from thunks._kernels import native
from thunks._kernels.matrices import orient, triangle
from thunks._kernels.native.products import with_triangle
from thunks._kernels.portable import substitution as portable
from thunks._kernels.portable.substitution import quotient as quotient
from thunks._kernels.primitive import Operands, Tangents, kernel
from thunks._kernels.products import matmul


def solve_triangular(
    a: Array,
    b: Array,
    lower: bool,
    *,
    transpose: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """`a⁻¹ b` or `a⁻ᵀ b`, reading one triangle."""
    return trsm(a, b, lower=lower, transpose=transpose, unit_diagonal=unit_diagonal)


@kernel("nn,nk", linear_in=((1,),), like=lambda a, b, **_: b, tiny=2)
def trsm(a: Array, b: Array, **flags: bool) -> Array:
    return portable.solve_triangular(a, b, **flags)


@trsm.defnative
def _(a: Array, b: Array, **flags: bool) -> native.Result:
    return NotImplemented if native.is_better_unrolled(a) else with_triangle("trsm", a, b, **flags)


# T X = B, so T Ẋ = Ḃ - Ṫ X.
@trsm.defjvp
def _(x: Array, operands: Operands, tangents: Tangents, **flags: bool) -> Array:
    da, db = tangents
    if da is not None:
        dt = triangle(da, flags["lower"], strict=flags["unit_diagonal"])
        change = matmul(orient(dt, "NT"[flags["transpose"]]), x)
        db = -change if db is None else db - change
    assert db is not None
    return trsm(operands[0], db, **flags)


@trsm.deftranspose(1)
def _(dx: Array, a: Array, _: object, *, transpose: bool, **flags: bool) -> Array:
    return trsm(a, dx, transpose=not transpose, **flags)
