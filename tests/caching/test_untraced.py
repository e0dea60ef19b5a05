"""On disk, functions whose code cannot be seen are never served each other's results."""

import dataclasses
import functools
import threading

import jax
import numpy as np
import pytest

from thunks import memoize

SCALAR = jax.ShapeDtypeStruct((), np.float64)


def on_disk(fn, folder, **options):
    return memoize(fn, store=folder, **{"version": 1, "result_shape": SCALAR} | options)


class Sim:
    def __init__(self, k):
        self.k, self.runs, self.lock = k, 0, threading.Lock()

    def run(self, x):
        self.runs += 1
        return last(self.k) * x

    __call__ = run

    def traced(self, x):
        return jax.pure_callback(lambda x: self.k * x, SCALAR, x)


class Slotted:
    __slots__ = ("k",)

    def __init__(self, k):
        self.k = k

    def run(self, x):
        return self.k * x


class Base:
    def run(self, x):
        return self.k * x


@dataclasses.dataclass(frozen=True)
class Hidden:
    k: float = dataclasses.field(repr=False)


def last(k):
    k = k() if callable(k) else getattr(k, "k", k)
    return np.ravel(k["k"] if isinstance(k, dict) else k)[-1]


def scale(k, x):
    return last(k) * x


def decorated(fn):
    return functools.wraps(fn)(lambda x: fn(x))


LIKES = {
    "method": lambda k: Sim(k).run,
    "instance": Sim,
    "slots": lambda k: Slotted(k).run,
    "subclass": lambda k: type(f"Sub{k}", (Base,), {"k": k})().run,
    "nested object": lambda k: Sim(Slotted({"k": k})).run,
    "function in object": lambda k: Sim(lambda: k).run,
    "decorated method": lambda k: decorated(Sim(k).run),
    "builtin method": lambda k: np.array(k).dot,
    "partial over an array": lambda k: functools.partial(scale, np.array([k])),
    "partial over a long array": lambda k: functools.partial(scale, np.full(2000, k)),
    "partial over an object": lambda k: functools.partial(Sim.run, Sim(k)),
    "partial of a method": lambda k: functools.partial(Sim(k).run),
    "decorated partial": lambda k: decorated(functools.partial(scale, k)),
    "closure": lambda k: lambda x: k * x,
    "default": lambda k: lambda x, k=Hidden(k): k.k * x,
}


@pytest.mark.parametrize("make", LIKES.values(), ids=LIKES)
def test_each_has_its_own_entries(make, tmp_path):
    for hits in 0, 1:
        for k in 2.0, 2 + 1e-10:
            f = on_disk(make(k), tmp_path)
            assert (f(1.0), f.cache_info().hits) == (k, hits)


def test_a_method_that_calls_back(tmp_path):
    for k in 2.0, 3.0:
        assert on_disk(Sim(k).traced, tmp_path, result_shape=None)(1.0) == k


def test_static_data_whose_repr_hides_it(tmp_path):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        config: Hidden = dataclasses.field(metadata={"static": True})

    for k in 2.0, 3.0:
        assert on_disk(scale, tmp_path, static_argnames="k")(Hidden(k), 1.0) == k
        assert on_disk(lambda model: model.config.k, tmp_path)(Model(Hidden(k))) == k


def test_an_object_that_is_edited_or_counts_its_runs(tmp_path):
    f = on_disk((sim := Sim(2.0)).run, tmp_path)
    assert (f(1.0), f(2.0)) == (2, 4)
    sim.k = 3.0
    assert f(3.0) == 9
    f = on_disk((sim := Sim(2.0)).run, tmp_path)
    assert (f(1.0), f(2.0), sim.runs, f(3.0)) == (2, 4, 0, 6)


def test_a_log_or_a_counter_in_a_closure_is_no_part_of_the_key(tmp_path):
    log, count = [], 0

    def run(x):
        nonlocal count
        log.append(count := count + 1)
        return x

    assert [on_disk(run, tmp_path)(1.0) for _ in range(2)] == [1, 1] and log == [1]


def test_a_closure_does_not_fall_back_on_a_new_entry(tmp_path):
    for k in [2.0], 3.0:
        assert on_disk(lambda x, k=k: scale(k, x), tmp_path)(1.0) == last(k)


def test_an_object_without_a_value_is_refused(tmp_path):
    fn = Sim(x for x in ()).run
    with pytest.raises(ValueError, match=r"run calls code.*generator.*version of its own"):
        on_disk(fn, tmp_path)(1.0)


@pytest.mark.parametrize("what", ["version", "static", "object"])
def test_a_change_in_a_function_that_it_calls(what, tmp_path):
    holder = {}

    def simulate(x, k=None):
        return (k or holder["k"]) * x

    for k, hits in (2, 0), (3, 0), (2, 1):
        holder["k"] = k
        holder["inner"] = {
            "version": on_disk(simulate, tmp_path, version=k),
            "static": functools.partial(on_disk(simulate, tmp_path, static_argnames="k"), k=k),
            "object": on_disk(Sim(k).run, tmp_path),
        }[what]
        middle = memoize(lambda x: holder["inner"](x))
        outer = memoize(lambda x, middle=middle: middle(x), store=tmp_path, version=1)
        assert (outer(1.0), outer.cache_info().hits) == (k, hits)
