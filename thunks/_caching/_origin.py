"""What tells two computations apart when their jaxprs do not show all of their code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from thunks._base.functions import without_partial
from thunks._base.objects import walk
from thunks._base.slot import Sealed
from thunks._compat import Aval
from thunks._compat.settings import settings

TreeDef = Any  # a `PyTreeDef`, which type checkers cannot read in JAX 0.10
Statics = tuple[tuple[int | str, object, str], ...]  # position or keyword, value and repr


def qualified_name(fn: Callable[..., object]) -> str:
    fn = without_partial(fn)
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


class Structure(NamedTuple):
    """A tree structure whose repr is ours, so that it stays the same between JAX versions."""

    tree: TreeDef

    def __repr__(self) -> str:
        if (node := self.tree.node_data()) is None:
            return "*"
        return f"{node[0].__name__}({node[1]!r}, {[*map(Structure, self.tree.children())]})"


class CallOrigin(Sealed):
    """The Python side of one traced call: the function, what it is bound to, and static data."""

    def __init__(
        self,
        fn: Callable[..., object],
        version: str | None,
        tree: TreeDef,
        statics: Statics,
        is_opaque: bool,
        avals: list[Aval],
    ) -> None:
        self.name, self.version = qualified_name(fn), version
        self.settings = settings()
        self.call = Structure(tree), statics
        partial = (repr(fn.args), repr(fn.keywords)) if isinstance(fn, functools.partial) else ()
        self.printed = *self.call, partial
        self.is_opaque = is_opaque
        # With a version, a derivative may be opaque although the function is not.
        self.fn = fn if is_opaque or version is not None else None
        self.module = getattr(without_partial(fn), "__module__", None)
        shows_x64 = any(str(a.dtype) in ("int64", "uint64", "float64", "complex128") for a in avals)
        self.x64 = jax.enable_x64.value and not shows_x64

    @property
    def static(self) -> list[object]:
        """The static arguments, and the static data in the others."""
        structure, statics = self.call
        nodes = [tree.node_data() for tree in walk(structure.tree, lambda tree: tree.children())]
        return [*(x for _, x, _ in statics), *(node[1] for node in nodes if node is not None)]
