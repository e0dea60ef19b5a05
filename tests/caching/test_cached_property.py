import collections
import contextlib
import copy
import dataclasses
import gc
import logging
import operator
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cloudpickle
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import thunks

runs = []


@pytest.fixture(autouse=True)
def _no_runs():
    runs.clear()


def square(self):
    runs.append(1)
    return jnp.square(self.x)


@jax.tree_util.register_pytree_node_class
class Plain:
    square = thunks.cached_property(square)
    __hash__ = None

    def __init__(self, x):
        self.x = x

    def __eq__(self, other):
        return vars(self) == vars(other)

    def tree_flatten(self):
        return (self.x,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frozen:
    x: jax.Array
    square = thunks.cached_property(square)


class Module(equinox.Module):
    x: jax.Array
    square = thunks.cached_property(square)


CLASSES = [Plain, Frozen, Module]

with contextlib.suppress(ImportError):
    import flax.struct

    @flax.struct.dataclass
    class Struct:
        x: jax.Array
        square = thunks.cached_property(square)

    CLASSES.append(Struct)

classes = pytest.mark.parametrize("cls", CLASSES)


@classes
def test_reading_changes_nothing(cls):
    obj = cls(3.0)
    before = jax.tree.flatten(obj), pickle.dumps(obj), dict(vars(obj))
    assert (obj.square, obj.square, len(runs)) == (9, 9, 1)
    assert (jax.tree.flatten(obj), pickle.dumps(obj), vars(obj)) == before
    assert obj == cls(3.0) == copy.copy(obj) == copy.deepcopy(obj)
    assert jax.tree.map(lambda x: x + 1, obj).square == 16


@classes
def test_transformations(cls):
    obj = cls(jnp.array(3.0))
    assert obj.square == 9
    with jax.checking_leaks():
        assert jax.jit(jax.grad(lambda o: o.square + o.square))(obj).x == 12
    assert len(runs) == 2
    np.testing.assert_array_equal(jax.vmap(lambda o: o.square)(cls(jnp.arange(3.0))), [0, 1, 4])
    _, squares = lax.scan(lambda o, _: (cls(o.square), o.square), obj, length=2)
    np.testing.assert_array_equal(squares, [9, 81])


@classes
def test_a_concrete_object_first_read_inside_a_trace(cls):
    obj = cls(jnp.array(3.0))
    with jax.checking_leaks():
        assert jax.jit(lambda k: lax.cond(k > 0, lambda: obj.square, lambda: k))(1.0) == 9
    assert (obj.square, len(runs)) == (9, 1)


def test_a_traced_object_first_read_inside_a_branch():
    f = jax.grad(lambda o: lax.cond(o.x > 0, lambda: o.square, lambda: o.x) + o.square)
    assert jax.jit(f)(Frozen(3.0)).x == 12


class NoPytree:
    square = thunks.cached_property(square)

    def __init__(self, x):
        self.x = x


def test_changing_a_static_field_or_a_reference():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Power:
        x: jax.Array
        n: int = dataclasses.field(metadata={"static": True})
        value = thunks.cached_property(lambda self: self.x[...] ** self.n)

    obj = Power(jnp.array(2.0), 2)
    assert obj.value == 4
    obj.n = 3
    assert obj.value == 8
    obj.x = jax.new_ref(jnp.array(3.0))
    assert obj.value == 27
    obj.x[...] = 4.0
    assert obj.value == 64


@pytest.mark.parametrize("cls", [Plain, NoPytree])
def test_replacing_a_leaf_starts_afresh(cls):
    obj = cls(2.0)
    assert obj.square == 4

    def f(x):
        obj.x = x
        return obj.square

    assert (jax.grad(f)(3.0), f(5.0)) == (6, 25)


class Slotted:
    __slots__ = ("__weakref__", "x")
    square = thunks.cached_property(square)
    __init__ = NoPytree.__init__


@pytest.mark.parametrize("cls", [Plain, NoPytree, Slotted])
def test_assigning_and_deleting(cls):
    obj = cls(2.0)
    del obj.square
    for x in 2.0, np.array(3.0), np.array(4.0), 0.0, -0.0:
        obj.x = x
        assert obj.square == obj.square == x * x
    assert len(runs) == 5
    del obj.square
    assert (obj.square, len(runs)) == (0, 6)
    if cls is not Slotted:
        obj.square = 7
        assert obj.square == 7
        del obj.square
        assert obj.square == 0


class Reader:
    def __init__(self, data, read):
        self.data, self.read, self.logger = data, read, logging.getLogger(__name__)

    @thunks.cached_property
    def value(self):
        runs.append(1)
        return float(self.read(self.data))


def assign(index):
    return lambda data: operator.setitem(data, index, 3)


def read_only_view(x):
    (view := x.view()).flags.writeable = False
    return view


# Each reads 2, and 3 after the edit.
EDITS = {
    "list": ([1, 1], sum, lambda data: data.append(1)),
    "deque": (collections.deque([2]), sum, assign(0)),
    "set": ({0, 1}, len, lambda data: data.add(2)),
    "dict": ({"k": jnp.array(2)}, lambda data: data["k"], assign("k")),
    "bytearray": (bytearray([2]), sum, assign(0)),
    "NumPy array": (np.array([0.0, 1.0, 2.0])[::2], sum, assign(1)),
    "NumPy scalar array": (np.array(2.0), float, assign(())),
    "array of objects": (np.array([2], object), sum, assign(0)),
    "read-only view": (read_only_view(np.array([2])), sum, lambda data: data.base.fill(3)),
    "object": (Slotted(2), lambda data: data.x, lambda data: setattr(data, "x", 3)),
    "deep": (types.SimpleNamespace(k=([2],)), lambda d: d.k[0][0], lambda d: assign(0)(d.k[0])),
    "shared": ([two := [2], [3], two], lambda d: d[2][0], lambda d: operator.setitem(d, 2, d[1])),
}


@pytest.mark.parametrize(("data", "read", "edit"), EDITS.values(), ids=EDITS)
def test_an_edit_inside_an_attribute_starts_afresh(data, read, edit):
    obj = Reader(data, read)
    assert obj.value == 2
    obj.logger.getChild(str(id(data))).debug("another logger is no edit")
    assert (obj.value, len(runs)) == (2, 1)
    edit(data)
    assert (obj.value, obj.value, len(runs)) == (3, 3, 2)


@classes
def test_an_edit_inside_a_leaf_starts_afresh(cls):
    obj = cls(x := np.array(2.0))
    assert obj.square == 4
    x[...] = 3
    assert obj.square == 9


def test_an_object_that_is_in_its_own_list_dies():
    obj = Reader([], len)
    obj.data.append(obj)
    assert obj.value == 1
    ref = weakref.ref(obj)
    del obj
    gc.collect()
    assert ref() is None


def test_an_object_that_counts_and_refers_to_itself():
    class Counter:
        def __init__(self):
            self.count, self.me, self.children = 0, self, [self]

        @thunks.cached_property
        def value(self):
            self.count += 1
            return self.count

    obj = Counter()
    assert obj.value == obj.value == 1
    assert pickle.loads(cloudpickle.dumps(obj)).value == 2
    ref = weakref.ref(obj)
    del obj
    gc.collect()
    assert ref() is None


def test_each_setting_has_its_own_value():
    obj = Frozen(3.0)
    for x64 in True, False, True:
        with jax.enable_x64(x64):
            assert obj.square.dtype.itemsize == 4 + 4 * x64
    assert len(runs) == 2


@classes
def test_the_value_dies_with_the_object(cls):
    gc.disable()
    try:
        obj = cls(jnp.ones(2))
        ref = weakref.ref(obj.square)
        assert ref() is not None
        del obj
        assert ref() is None
    finally:
        gc.enable()


def test_threads():
    both = threading.Barrier(2, timeout=20)

    class Slow:
        @thunks.cached_property
        def value(self):
            runs.append(1)
            return both.wait()

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda o: o.value, [Slow(), Slow()] * 4)) == [0] * 4 + [1] * 4
    assert len(runs) == 2


def test_an_unsupported_object():
    class Point(NamedTuple):
        x: float
        square = thunks.cached_property(square)

    with pytest.raises(TypeError, match=r"Point\.square.*weak references"):
        _ = Point(1.0).square
