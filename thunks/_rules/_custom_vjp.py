"""The decorator that rule authors use."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax

from thunks._functions import name_of, signature_of
from thunks._registry import register
from thunks._rules._call import bind
from thunks._rules._defrule import PullbackRule
from thunks._rules._defvjp import VJPRule
from thunks._rules._engine import apply

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class custom_vjp(Generic[P, R]):
    """Gives a function its own derivative rule, whose cotangents may be thunks.

    It accepts what `jax.custom_vjp` accepts. Beyond that, only the thunks of arguments being
    differentiated are forced, keyword-only arguments are static options, and a linear pullback
    serves forward mode too.

    Args:
        fun: The function.
        nondiff_argnums: Positions of arguments that get no cotangent.
        nondiff_argnames: Their names.

    >>> @thunks.custom_vjp
    ... def times(x, y):
    ...     return x * y
    >>> @times.defrule
    ... def times_rule(x, y):
    ...     def pullback(dz):
    ...         return thunks.Thunk(lambda: dz * y), thunks.Thunk(lambda: dz * x)
    ...     return times(x, y), pullback
    >>> print(jax.grad(times)(2.0, 3.0), jax.jacfwd(times, 1)(2.0, 3.0))
    3.0 2.0
    """

    def __new__(cls, *args: Any, **options: Any) -> Any:
        if options and not args and "fun" not in options:
            return functools.partial(cls, **options)
        return super().__new__(cls)

    def __init__(
        self,
        fun: Callable[P, R],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
        *,
        name: str | None = None,
    ) -> None:
        if not callable(fun):
            raise TypeError(f"custom_vjp: `fun` must be a function, got {type(fun).__name__}.")
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        self._name = name or name_of(fun)
        self._signature = signature_of(fun)
        self._reverse: PullbackRule | VJPRule | None = None
        self._forward: Callable[..., Any] | None = None

        parameters = self._signature.parameters
        positions: set[int] = (
            {nondiff_argnums} if isinstance(nondiff_argnums, int) else {*nondiff_argnums}
        )
        for name in [nondiff_argnames] if isinstance(nondiff_argnames, str) else nondiff_argnames:
            if name not in parameters:
                raise ValueError(
                    f"{name_of(fun)}: nondiff_argnames has {name!r}, which is no argument. "
                    f"Choose from {', '.join(parameters)}."
                )
            if parameters[name].kind is not parameters[name].KEYWORD_ONLY:
                positions.add(list(parameters).index(name))
        self.nondiff_argnums = tuple(sorted(positions))
        register(self)

    def defrule(self, rule: F, symbolic_zeros: bool = False) -> F:
        """Sets a rule that takes the function's arguments and returns `(value, pullback)`.

        `pullback(dy)` returns a tuple with a cotangent for each differentiable argument: an
        array, a pytree, `None` for zero, or a thunk of any of these. It may close over anything;
        only what the wanted cotangents read is kept. With `symbolic_zeros`, it receives `None`
        for an output that nothing used. Returns `rule`.
        """
        self._reverse = PullbackRule(rule, symbolic_zeros)
        return rule

    def defvjp(
        self,
        fwd: Callable[..., tuple[R, Any]],
        bwd: Callable[..., Any],
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
    ) -> None:
        """Sets a rule as `jax.custom_vjp.defvjp` does. `bwd` may return thunks.

        `bwd` also receives those keyword-only options that its signature names.
        """
        if symbolic_zeros and optimize_remat:
            raise NotImplementedError(
                f"{name_of(self.fun)}: JAX cannot combine optimize_remat with symbolic_zeros. "
                "Choose one."
            )
        self._reverse = VJPRule(fwd, bwd, symbolic_zeros, optimize_remat)

    def defjvp(self, rule: F) -> F:
        """Sets a forward rule as `jax.custom_jvp.defjvp` does, and returns it.

        It is needed only when the pullback is not linear JAX code. Reverse mode still runs the
        pullback, and keeps the arguments beside its residuals.
        """
        self._forward = rule
        return rule

    def clear_cache(self) -> None:
        """Drops what was traced or compiled for this function, and for no other."""
        # JAX keys these caches on the function, not on the `jit` around it.
        for jitted in jax.jit(self), self.fun:
            if isinstance(jitted, jax.stages.Wrapped):
                jitted.clear_cache()  # type: ignore[attr-defined]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        reverse = self._reverse
        if reverse is None and self._forward is None:
            name = name_of(self.fun)
            raise AttributeError(
                f"{name} has no rule. Define one with @{name}.defrule or {name}.defvjp(fwd, bwd) "
                "before calling it."
            )
        call, operands = bind(
            self._name, self.fun, self._signature, self.nondiff_argnums, args, kwargs
        )
        has_refs = any(isinstance(aval, jax.ref.AbstractRef) for aval in call.avals)
        if isinstance(reverse, VJPRule) and has_refs:
            return reverse.apply_with_refs(call, operands)
        return apply(call, operands, reverse, self._forward)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "custom_vjp[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> Callable[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<thunks.custom_vjp {name_of(self.fun)}>"
