"""JAX's gradients, with our rules under them and `lazy` on both sides."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from thunks._jaxprs import Function
from thunks._lazy import lazy
from thunks._rewrite._with_rules import with_rules


def grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    ties: str = "nan",
) -> Function:
    """The gradient of `fun`. Use it in the place of `jax.grad`, with no change to `fun`.

    The linear algebra in `fun` gets this library's rules and kernels, and large arrays that are not
    needed are not formed. At tied eigenvalues or singular values, the gradient is exact, or NaN if
    there is none. This is short for `lazy(jax.grad(with_rules(fun)))`.

    Args:
        fun: A function with a scalar result, which `jax.jit` could trace.
        argnums: Which arguments are differentiated.
        has_aux: Whether `fun` returns a pair, whose second part is not differentiated.
        holomorphic: Whether `fun` is holomorphic, and may have a complex result.
        allow_int: Whether integer arguments may be differentiated.
        ties: What the gradient does at tied eigenvalues or singular values, as in `with_rules`.

    >>> print(thunks.grad(jnp.linalg.det)(jnp.diag(jnp.array([0.0, 2, 3, 5])))[0, 0])  # JAX gives 0
    30.0
    """
    return _of("grad", jax.grad, fun, ties, argnums, has_aux, holomorphic, allow_int)


def value_and_grad(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    ties: str = "nan",
) -> Callable[..., tuple[Any, Any]]:
    """The value of `fun` and its `thunks.grad`. Use it in the place of `jax.value_and_grad`.

    Args:
        fun: A function with a scalar result, which `jax.jit` could trace.
        argnums: Which arguments are differentiated.
        has_aux: Whether `fun` returns a pair, whose second part is not differentiated.
        holomorphic: Whether `fun` is holomorphic, and may have a complex result.
        allow_int: Whether integer arguments may be differentiated.
        ties: What the gradient does at tied eigenvalues or singular values, as in `with_rules`.

    >>> print(*thunks.value_and_grad(lambda x: x**2)(3.0))
    9.0 6.0
    """
    options = argnums, has_aux, holomorphic, allow_int
    return _of("value_and_grad", jax.value_and_grad, fun, ties, *options)


def _of(name: str, transform: Function, fun: Function, ties: str, *options: object) -> Function:
    if not callable(fun):
        raise TypeError(f"{name}: fun is a {type(fun).__name__}. Pass a function.")
    return lazy(transform(with_rules(fun, ties=ties), *options))
