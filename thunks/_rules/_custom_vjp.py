"""Defines `custom_vjp`, the decorator that gives a function its own derivative rule."""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax

from thunks._base.flat import PyTree
from thunks._base.functions import Function, name_of
from thunks._base.registry import register
from thunks._compat.rules import JAXCustomVJP
from thunks._rules._bind import Parameters
from thunks._rules._call import BoundCall
from thunks._rules._closures import HoldsFunctions
from thunks._rules._defjvp import run_defjvp
from thunks._rules._defrule import run_defrule
from thunks._rules._defvjp import run_defvjp
from thunks._rules._engine import apply
from thunks._thunk import unthunk

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
F = TypeVar("F", bound=Function)


class custom_vjp(HoldsFunctions, Generic[P, R]):
    """Gives a function its own derivative rule, whose cotangents may be thunks.

    Decorate the function, and then set its rule with `defrule`, or with `defvjp` as in JAX. A thunk
    runs only if its argument is being differentiated. If the pullback is linear, you also get
    forward mode. Keyword-only arguments are options, and get no cotangent. Nor do the leaves of an
    argument that are not arrays, such as a module's activation function.

    Args:
        fun: The function. If you leave it out, you get a decorator with the other options.
        nondiff_argnums: The positions of the arguments that get no cotangent.
        nondiff_argnames: The names of the arguments that get no cotangent.
        name: The name that errors and `explain` use for the function.
        strict: Whether to raise if a cotangent does not have its argument's shape. By default, it
            is summed over the axes along which the argument was broadcast.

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

    @overload
    def __init__(
        self,
        fun: Callable[P, R],
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
        *,
        name: str | None = None,
        strict: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self: "custom_vjp[[Function], custom_vjp[..., Any]]", **options: object
    ) -> None: ...
    def __init__(  # type: ignore[misc]
        self,
        fun: Callable[P, R] | None = None,
        nondiff_argnums: Sequence[int] = (),
        nondiff_argnames: Sequence[str] = (),
        *,
        name: str | None = None,
        strict: bool = False,
    ) -> None:
        if fun is None:  # as in `@custom_vjp(strict=True)`, which makes this a decorator
            options = nondiff_argnums, nondiff_argnames
            self._decorate = lambda fun: type(self)(fun, *options, name=name, strict=strict)
            return
        if not callable(fun):
            raise TypeError(f"custom_vjp: `fun` must be a function, got {type(fun).__name__}.")
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        self.__name__ = name or name_of(fun)
        self.fwd: Function | None = None
        self.bwd: Function | None = None
        self.symbolic_zeros = self.optimize_remat = False
        self._strict = strict
        self._parameters = Parameters(fun)
        # Each is a rule and its options. `memoize` looks for rules in tuples, to key on them.
        self._pullback_rule: tuple[Function, bool, bool] | None = None
        self._jvp_rule: tuple[Function, bool] | None = None
        self._in_jax: Any = None  # a `jax.custom_vjp`, once there is a rule that only it knows

        parameters = self._parameters.signature.parameters
        positions: set[int] = (
            {nondiff_argnums} if isinstance(nondiff_argnums, int) else {*nondiff_argnums}
        )
        for key in [nondiff_argnames] if isinstance(nondiff_argnames, str) else nondiff_argnames:
            if key not in parameters:
                raise ValueError(
                    f"{self.__name__}: nondiff_argnames has {key!r}, which is no argument. "
                    f"Choose from {', '.join(parameters)}."
                )
            if parameters[key].kind is not parameters[key].KEYWORD_ONLY:
                positions.add(list(parameters).index(key))
        self.nondiff_argnums = tuple(sorted(positions))
        register(self)

    @overload
    def defrule(self, rule: F, symbolic_zeros: bool = False, *, wanted: bool = False) -> F: ...
    @overload
    def defrule(
        self, rule: None = None, symbolic_zeros: bool = False, *, wanted: bool = False
    ) -> Callable[[F], F]: ...
    def defrule(
        self, rule: Function | None = None, symbolic_zeros: bool = False, *, wanted: bool = False
    ) -> Function:
        """Sets a rule that takes the function's arguments and returns `(value, pullback)`.

        `pullback(dy)` returns a tuple with a cotangent for each differentiable argument. That is
        an array, a pytree, `None` for zero, or a thunk of any of these. The pullback may close
        over anything. An array is kept for the backward pass only if a wanted cotangent reads it.

        Args:
            rule: The rule, which is also returned. If you leave it out, you get a decorator.
            symbolic_zeros: Whether the pullback receives `None` for an output that nothing used.
            wanted: Whether the rule takes an extra first argument that says which cotangents are
                wanted. It is a tuple like the positional arguments, with a bool for each leaf.
        """
        if rule is None:
            return functools.partial(self.defrule, symbolic_zeros=symbolic_zeros, wanted=wanted)
        self._pullback_rule = self._function("defrule", rule), symbolic_zeros, wanted
        self.fwd = self.bwd = self._in_jax = None
        return rule

    def defvjp(
        self,
        fwd: Callable[..., tuple[R, PyTree]],
        bwd: Function,
        symbolic_zeros: bool = False,
        optimize_remat: bool = False,
        *newer: object,
        **newer_options: object,
    ) -> None:
        """Sets a rule as `jax.custom_vjp.defvjp` does. `bwd` may return thunks.

        If `bwd` has a parameter with the name of a keyword-only option, it gets that option. If you
        pass an argument that only a newer JAX has, such as `generic_batching`, JAX runs the rule.
        """
        if symbolic_zeros and optimize_remat:
            raise NotImplementedError(
                f"{self.__name__}: JAX cannot combine optimize_remat with symbolic_zeros. "
                "Choose one."
            )
        if self._in_jax or any([*newer, *newer_options.values()]):
            args = fwd, bwd, symbolic_zeros, optimize_remat, *newer
            self._hand_over("defvjp", *args, **newer_options)
        self.fwd, self.bwd, self._pullback_rule = fwd, bwd, None
        self.symbolic_zeros, self.optimize_remat = symbolic_zeros, optimize_remat

    @overload
    def defjvp(self, rule: F, symbolic_zeros: bool = False) -> F: ...
    @overload
    def defjvp(self, rule: None = None, symbolic_zeros: bool = False) -> Callable[[F], F]: ...
    def defjvp(self, rule: Function | None = None, symbolic_zeros: bool = False) -> Function:
        """Sets a forward rule as `jax.custom_jvp.defjvp` does.

        You need one only if the pullback is not linear JAX code. Reverse mode still runs the
        pullback, but a compiled function then also keeps the arguments for the backward pass.

        Args:
            rule: The rule, which is also returned. If you leave it out, you get a decorator.
            symbolic_zeros: Whether the tangent of an argument that does not move is a
                `jax.custom_derivatives.SymbolicZero`. The rule may return one too.
        """
        if rule is None:
            return functools.partial(self.defjvp, symbolic_zeros=symbolic_zeros)
        self._jvp_rule = self._function("defjvp", rule), symbolic_zeros
        return rule

    def clear_cache(self) -> None:
        """Drops what was traced or compiled for this function, and for no other."""
        # JAX keys these caches on the function, not on the `jit` around it.
        for jitted in jax.jit(self), self.fun:
            if isinstance(jitted, jax.stages.Wrapped):
                jitted.clear_cache()  # type: ignore[attr-defined]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if "fun" not in vars(self):
            return self._decorate(*args, **kwargs)  # type: ignore[arg-type, return-value]
        if self._in_jax and self._jvp_rule:
            raise TypeError(
                f"{self.__name__}: its reverse rule is of a kind that only jax.custom_vjp can run, "
                "and that has no place for defjvp. Remove defjvp, or set the reverse rule with "
                "defrule or a plain defvjp."
            )
        if self._in_jax:
            return self._in_jax(*args, **kwargs)
        name = self.__name__
        forward = functools.partial(run_defjvp, *self._jvp_rule) if self._jvp_rule else None
        reverse = functools.partial(run_defrule, *rule) if (rule := self._pullback_rule) else None
        if self.fwd and self.bwd:
            options = self.symbolic_zeros, self.optimize_remat
            reverse = functools.partial(run_defvjp, self.fwd, self.bwd, *options)
        if not reverse and not forward:
            raise AttributeError(
                f"{name} has no rule. Define one with @{name}.defrule or {name}.defvjp(fwd, bwd) "
                "before calling it."
            )
        arguments, defaults, operands = self._parameters.split(
            name, args, kwargs, self.nondiff_argnums
        )
        avals = [*map(jax.typeof, operands)]
        call = BoundCall(name, self.fun, reverse, forward, self._strict, arguments, defaults, avals)
        return apply(call, operands)

    def __getattr__(self, key: str) -> Any:
        """Looks for an attribute that this class lacks in `jax.custom_vjp` and in the function."""
        if key.startswith("__") or "fun" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {key!r}")
        if key.startswith("def") and hasattr(JAXCustomVJP, key):
            return functools.partial(self._hand_over, key)
        if key.startswith("def") or key in getattr(self.fun, "__dict__", ()):
            return getattr(self.fun, key)
        return getattr(self._in_jax or JAXCustomVJP(self.fun), key)

    def _hand_over(self, method: str, /, *args: object, **kwargs: object) -> object:
        """Sets a rule that only `jax.custom_vjp` can run. JAX gets it with every thunk forced."""
        if not self._in_jax:
            self._in_jax = JAXCustomVJP(self.fun, self.nondiff_argnums)
            if self.fwd and self.bwd:
                self.defvjp(self.fwd, self.bwd, self.symbolic_zeros, self.optimize_remat)
        define = getattr(self._in_jax, method)
        bound = inspect.signature(define).bind(*args, **kwargs)
        if bwd := bound.arguments.get("bwd"):
            bound.arguments["bwd"] = functools.wraps(bwd)(lambda *args: unthunk(bwd(*args)))
        return define(*bound.args, **bound.kwargs)

    def _function(self, method: str, rule: F) -> F:
        if not callable(rule):
            raise TypeError(
                f"{self.__name__}.{method}: `rule` must be a function, got {rule!r}. Pass options "
                "by keyword."
            )
        return rule

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "custom_vjp[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> Callable[Q, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<thunks.custom_vjp {vars(self).get('__name__', 'decorator')}>"
