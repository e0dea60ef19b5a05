"""What a kernel is being compiled for. It is known only while JAX lowers the kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Target(NamedTuple):
    is_cpu: bool = False
    is_partitioned: bool = False  # whether XLA may split the operands between devices
    batch_rank: int = 0
    by_columns: tuple[bool, ...] = ()  # for each operand, whether it is a transpose, as in `a.mT`


_target: ContextVar[Target] = ContextVar("target")


def target() -> Target:
    """Outside a lowering, the default. No result may depend on it, only the way to it."""
    return _target.get(Target())


@contextmanager
def compiling_for(value: Target) -> Iterator[None]:
    token = _target.set(value)
    try:
        yield
    finally:
        _target.reset(token)
