"""Products with a symmetric or Hermitian matrix: the general rules, on the mirrored triangle."""

from jax import Array
from jax.typing import ArrayLike

from thunks._flags import boolean, letter
from thunks._kernels.matrices import mirror
from thunks._kernels.products import Precision
from thunks._op import op, operands
from thunks.blas._general import matvec, optional, product


def _times_matrix(
    name: str,
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike,
    c: ArrayLike | None,
    side: str,
    lower: bool,
    precision: Precision,
) -> Array:
    left = letter(name, "side", side, "LR") == "L"
    k, half, other, scale, start = operands(
        name,
        alpha=(alpha, "11"),
        a=(a, "mm" if left else "nn"),
        b=(b, "mn"),
        beta=optional(beta, c),
        c=(c, "mn"),
    )
    full = mirror(half, boolean(name, "lower", lower), hermitian=name == "hemm")
    first, second = (full, other) if left else (other, full)
    return product(k, first, second, scale, start, precision=precision)


def _times_vector(
    name: str,
    alpha: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    beta: ArrayLike,
    y: ArrayLike | None,
    lower: bool,
    precision: Precision,
) -> Array:
    k, half, vector, scale, start = operands(
        name, alpha=(alpha, "11"), a=(a, "nn"), x=(x, "n"), beta=optional(beta, y), y=(y, "n")
    )
    full = mirror(half, boolean(name, "lower", lower), hermitian=name == "hemv")
    return matvec(k, full, vector, scale, start, "N", precision)


@op
def symm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    side: str = "L",
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """`alpha * a @ b + beta * c` for symmetric `a`, or with `b @ a` if `side` is "R".

    >>> print(thunks.blas.symm(1.0, jnp.array([[1.0, 0.0], [2.0, 3.0]]), jnp.eye(2))[0])
    [1. 2.]
    """
    return _times_matrix("symm", alpha, a, b, beta, c, side, lower, precision)


@op
def hemm(
    alpha: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    beta: ArrayLike = 0,
    c: ArrayLike | None = None,
    *,
    side: str = "L",
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """`alpha * a @ b + beta * c` for Hermitian `a`, or with `b @ a` if `side` is "R".

    >>> print(thunks.blas.hemm(1.0, jnp.array([[1, 0], [2 + 1j, 3]]), jnp.eye(2))[0])
    [1.+0.j 2.-1.j]
    """
    return _times_matrix("hemm", alpha, a, b, beta, c, side, lower, precision)


@op
def symv(
    alpha: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    beta: ArrayLike = 0,
    y: ArrayLike | None = None,
    *,
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """`alpha * a @ x + beta * y` for symmetric `a`.

    >>> print(thunks.blas.symv(1.0, jnp.array([[1.0, 0.0], [2.0, 3.0]]), jnp.ones(2)))
    [3. 5.]
    """
    return _times_vector("symv", alpha, a, x, beta, y, lower, precision)


@op
def hemv(
    alpha: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    beta: ArrayLike = 0,
    y: ArrayLike | None = None,
    *,
    lower: bool = True,
    precision: Precision = None,
) -> Array:
    """`alpha * a @ x + beta * y` for Hermitian `a`.

    >>> print(thunks.blas.hemv(1.0, jnp.array([[1, 0], [2 + 1j, 3]]), jnp.ones(2)))
    [3.-1.j 5.+1.j]
    """
    return _times_vector("hemv", alpha, a, x, beta, y, lower, precision)
