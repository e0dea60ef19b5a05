"""How JAX represents a program, and how that differs between its versions."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, Protocol, Self

import jax
from jax import Array
from jax.extend import linear_util, source_info_util
from jax.extend.core import Var

from thunks._base.functions import without_partial
from thunks._compat import Aval, ClosedJaxpr, Jaxpr, Primitive

# A jaxpr, with or without the values of its constants. From JAX 0.12, one class serves for both.
Program = Jaxpr | ClosedJaxpr
Params = dict[str, Any]
Body = Callable[..., Sequence[Array]]  # a Python function in the place of a program

_FRAME = re.compile(r"(.*?):(\d+)(?::\d+)? \(.*\)")  # "file:line:column (function)"
_PACKAGE, _JAX = Path(__file__).parents[1], Path(jax.__file__).parent


class Atom(Protocol):
    """A variable or a literal."""

    @property
    def aval(self) -> Aval: ...


class Equation(Protocol):
    """The parts of JAX's `JaxprEqn` that we use."""

    primitive: Primitive
    params: Params
    ctx: Any
    source_info: Any

    @property
    def invars(self) -> Sequence[Atom]: ...
    @property
    def outvars(self) -> Sequence[Atom]: ...
    @property
    def effects(self) -> Set[object]: ...
    def replace(self, *, invars: Any = None, params: Any = None) -> Self: ...


def opened(program: Program) -> tuple[Jaxpr, Sequence[Array]]:
    """The jaxpr, and the values of its `constvars`."""
    return (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, ())


def closed_like(original: Program, jaxpr: Jaxpr, consts: Sequence[Array]) -> Program:
    """`jaxpr`, whose leading inputs are `consts`, with the class and the name of `original`."""
    new: Any
    if Jaxpr is ClosedJaxpr:  # type: ignore[comparison-overlap]
        new = ClosedJaxpr(jaxpr, consts)
    else:
        count = len(consts)
        new = jaxpr.replace(constvars=jaxpr.invars[:count], invars=jaxpr.invars[count:])
    old = opened(original)[0]
    fits = len(old.outvars) == len(new.outvars)
    new = new.replace(debug_info=old.debug_info if fits else old.debug_info.with_unknown_names())
    return new if isinstance(original, Jaxpr) else ClosedJaxpr(new, consts)


def source(jaxpr: Jaxpr) -> str:
    """As in "name at file:line". A transformed jaxpr keeps that of the function it came from."""
    return jaxpr.debug_info.func_src_info or ""


def library_of(jaxpr: Jaxpr) -> str:
    """Whose function it came from: "jax", "thunks", or "" for anybody else's."""
    place = source(jaxpr).partition(" at ")[2]
    if jaxpr.debug_info.traced_for == "thunks" or _PACKAGE in Path(place).parents:
        return "thunks"
    return "jax" if _JAX in Path(place).parents else ""


def is_third_party(primitive: Primitive) -> bool:
    """Whether it is evaluated by code that is neither JAX's nor ours."""
    module = getattr(without_partial(primitive.impl), "__module__", None) or ""
    return module.partition(".")[0] not in ("jax", "thunks")


def is_differentiated(eqn: Equation) -> bool:
    """Whether `grad` or `jvp` made it. In a call, only the outermost equation is so marked."""
    return "jvp(" in str(eqn.source_info.name_stack)


def argument_names(jaxpr: Jaxpr) -> Sequence[str]:
    """For each input, a path such as "params['w']", or "" where it is not known."""
    return jaxpr.debug_info.arg_names or [""] * len(jaxpr.invars)


def source_line(eqn: Equation) -> str:
    """The innermost line outside JAX and this library that led to it, as "file.py:12", or ""."""
    for frame in reversed(source_info_util.summarize(eqn.source_info, 100).splitlines()):
        if (found := _FRAME.fullmatch(frame)) and _PACKAGE not in Path(found[1]).parents:
            return f"{Path(found[1]).name}:{found[2]}"
    return ""


def scope_names(eqn: Equation) -> str:
    """The `jax.named_scope`s around it, within its own jaxpr."""
    return str(eqn.source_info.name_stack)


@contextlib.contextmanager
def context(eqn: Equation) -> Iterator[None]:
    """What is bound inside has the equation's mesh, metadata, name stack and traceback."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def bind(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
    ys = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(ys) if eqn.primitive.multiple_results else [ys]


def bind_shard_map(eqn: Equation, operands: Sequence[Array], body: Body) -> list[Array]:
    """Binds it with another body, which JAX calls inside the mesh.

    JAX wants the results in a private container, so they pass through an empty jaxpr of its own.
    """
    jaxpr = eqn.params["jaxpr"]
    ys = [Var(v.aval) for v in jaxpr.outvars]
    empty = jaxpr.replace(invars=ys, outvars=ys, eqns=[], effects=frozenset())
    params = eqn.primitive.get_bind_params({**eqn.params, "jaxpr": empty})
    (pack,) = params["subfuns"]
    params |= {"subfuns": (lambda *xs: pack(*body(*xs)),), "debug_info": jaxpr.debug_info}
    return list(eqn.primitive.bind(*operands, **params))


def bind_with_rules(
    eqn: Equation, operands: Sequence[Array], wrap: Callable[..., Any]
) -> list[Array]:
    """Binds a `custom_jvp` or a `custom_vjp` with `wrap(rule, *args)` in the place of each rule.

    The arguments and results of a rule are pytrees, whose leaves are arrays and marks for zero.
    """
    params = eqn.primitive.get_bind_params(eqn.params)
    function, *rules = params["subfuns"]
    rules = [
        linear_util.wrap_init(functools.partial(wrap, r.call_wrapped), debug_info=r.debug_info)
        for r in rules
    ]
    return list(eqn.primitive.bind(*operands, **{**params, "subfuns": (function, *rules)}))


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many constants and how many carries lead a scan's operands."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def has_jit_options(eqn: Equation) -> bool:
    """Whether a `jit` names shardings, layouts, donated arguments or compiler options."""
    params = eqn.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    return (
        any(type(sharding).__name__ != "UnspecifiedValue" for sharding in shardings)
        or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
        or any(params["donated_invars"])
        or bool(params["compiler_options_kvs"])
    )


def called_back(parameter: object) -> object:
    """The user's function, if this is the parameter of a callback that holds it."""
    return getattr(parameter, "callback_func", None)
