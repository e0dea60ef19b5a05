"""The primitives that hold programs, and how each one runs them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from thunks._compat import Jaxpr, Primitive
from thunks._compat.programs import (
    Equation,
    Program,
    has_jit_options,
    is_third_party,
    opened,
    scan_counts,
)

T = TypeVar("T")


class Call(NamedTuple):
    """The program takes the equation's operands and gives its results."""

    program: Program


class Branches(NamedTuple):
    """The first operand chooses the program, which takes the others."""

    programs: Sequence[Program]


class Loop(NamedTuple):
    """`body(*consts, *carry, *rows)` gives the next carry, and then what is stacked.

    The slices are of the equation's operands. Any before `consts` belong to the test.
    """

    body: Program
    consts: slice
    carry: slice
    rows: slice
    test: Program | None = None


class Solve(NamedTuple):
    """`program(*consts, *b)` gives the results. The slices are of the equation's operands."""

    program: Program
    consts: slice
    b: slice


Wiring = Call | Branches | Loop | Solve


def _call(key: str) -> Callable[[Equation], Call]:
    return lambda eqn: Call(eqn.params[key])


def _cond(eqn: Equation) -> Branches:
    return Branches(eqn.params["branches"])


def _scan(eqn: Equation) -> Loop:
    consts, carries = scan_counts(eqn)
    end = consts + carries
    return Loop(eqn.params["jaxpr"], slice(0, consts), slice(consts, end), slice(end, None))


def _while(eqn: Equation) -> Loop:
    start = eqn.params["cond_nconsts"]
    end = start + eqn.params["body_nconsts"]
    body, test = eqn.params["body_jaxpr"], eqn.params["cond_jaxpr"]
    return Loop(body, slice(start, end), slice(end, None), slice(0, 0), test)


def _linear_solve(eqn: Equation) -> Solve:
    counts = eqn.params["const_lengths"]  # the constants of its four programs come before b
    start = counts.matvec + counts.vecmat
    consts = slice(start, start + counts.solve)
    return Solve(eqn.params["jaxprs"].solve, consts, slice(sum(counts), None))


class _Entry(NamedTuple):
    wiring: Callable[[Equation], Wiring | None]
    is_open: bool  # JAX transforms it by transforming its programs, so a pass may edit them


_TABLE = {
    "jit": _Entry(_call("jaxpr"), is_open=True),
    "closed_call": _Entry(_call("call_jaxpr"), is_open=True),
    "remat2": _Entry(_call("jaxpr"), is_open=True),
    "cond": _Entry(_cond, is_open=True),
    "scan": _Entry(_scan, is_open=True),
    "while": _Entry(_while, is_open=True),
    "custom_linear_solve": _Entry(_linear_solve, is_open=True),
    "shard_map": _Entry(lambda _: None, is_open=True),  # its program sees only a shard
    "custom_jvp_call": _Entry(_call("call_jaxpr"), is_open=False),
    "custom_vjp_call": _Entry(_call("call_jaxpr"), is_open=False),
    "custom_vmap_call": _Entry(_call("call"), is_open=False),
}


def wiring(eqn: Equation) -> Wiring | None:
    """How its values pass through its programs, if that is known."""
    entry = _TABLE.get(eqn.primitive.name)
    return entry.wiring(eqn) if entry else None


def is_open(primitive: Primitive) -> bool:
    """Whether a pass may edit its programs. That excludes a function with a rule of its own."""
    return primitive.name in _TABLE and _TABLE[primitive.name].is_open


def map_programs(f: Callable[[Program], object], value: T) -> T:
    """An equation's parameters, or one of them, with `f` applied to each program."""
    new: object = value
    if isinstance(value, Program):
        new = f(value)
    elif isinstance(value, dict):
        new = {key: map_programs(f, x) for key, x in value.items()}
    elif isinstance(value, tuple) and any(isinstance(x, Program) for x in value):
        parts = [map_programs(f, x) for x in value]
        new = type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return new  # type: ignore[return-value]


def programs(eqn: Equation) -> list[Program]:
    """All that it holds, whatever its primitive, in the order of `map_programs`."""
    values = (x for p in eqn.params.values() for x in (p if isinstance(p, tuple) else [p]))
    return [x for x in values if isinstance(x, Program)]


def bodies(eqn: Equation) -> list[Program]:
    """The programs that a pass may edit."""
    return programs(eqn) if is_open(eqn.primitive) else []


def equations(program: Program) -> Iterator[Equation]:
    """Every equation, at any depth, each before those inside it."""
    for eqn in opened(program)[0].eqns:
        yield eqn
        for inner in programs(eqn):
            yield from equations(inner)


def called(eqn: Equation) -> Program | None:
    """The program that gives a call's values. A rule or a checkpoint around it is not included."""
    way = wiring(eqn)
    return way.program if isinstance(way, Call) else None


def callee(eqn: Equation) -> Jaxpr | None:
    """The body of a call to a jitted function or to one with a `custom_jvp`."""
    program = called(eqn) if eqn.primitive.name in ("jit", "custom_jvp_call") else None
    return None if program is None else opened(program)[0]


def inlined(eqn: Equation) -> tuple[Program, int] | None:
    """A program that can take its place with nothing lost, and how many leading operands it skips.

    For `lax.platform_dependent` that is the default branch, if the others are only for Pallas.
    """
    name = eqn.primitive.name
    if name == "closed_call" or (name == "jit" and not has_jit_options(eqn)):
        return programs(eqn)[0], 0
    if name == "cond" and eqn.params.get("branches_platforms") in ((None,), (("mosaic",), None)):
        return programs(eqn)[-1], 1
    return None


def has_own_rule(eqn: Equation) -> bool:
    """Whether it is a call to a function with a `jax.custom_jvp` or a `jax.custom_vjp`."""
    return eqn.primitive.name.startswith(("custom_jvp", "custom_vjp"))


def is_checkpoint(eqn: Equation) -> bool:
    return eqn.primitive.name == "remat2"


def repeats(eqn: Equation) -> int:
    """How often it runs its body, as far as that is known."""
    return eqn.params["length"] if eqn.primitive.name == "scan" else 1


def is_callback(eqn: Equation) -> bool:
    return "callback" in eqn.primitive.name


def is_foreign(eqn: Equation) -> bool:
    """Whether its results come from code that is not JAX's operations on arrays."""
    words = "callback", "ffi_call", "pallas_call", "thunks_memoize"
    return bool(eqn.outvars) and any(word in eqn.primitive.name for word in words)


def hides_its_code(eqn: Equation) -> bool:
    """Whether it is a callback, a foreign call or another library's primitive, with no jaxpr."""
    return (is_foreign(eqn) or is_third_party(eqn.primitive)) and not programs(eqn)
