"""On disk, functions whose code cannot be seen are never served each other's results."""

import dataclasses
import functools
import operator
import subprocess
import sys
import threading
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import pytest

from thunks import custom_vjp, memoize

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


def holding(k):
    return lambda x: last(k) * x


def assigning(k):
    def run(x):
        nonlocal k
        k = float(k)
        return k * x

    return run


def of_a_local_class(k):
    class Local:
        factor = k

        def __call__(self, x):
            return self.factor * x

    return Local()


class Scaled:
    def __init__(self, fn, k):
        functools.update_wrapper(self, fn)
        self.k = k

    def __call__(self, x):
        return self.k * self.__wrapped__(x)


class Unpicklable(Slotted):
    def __init__(self, k):
        self.held = k

    k = property(lambda self: self.held)

    def __reduce__(self):
        raise TypeError("no")

    def __repr__(self):
        return "Unpicklable()"


def from_script(source, **variables):
    exec(source, space := {"__name__": "script", **variables})
    return space["f"]


def with_attribute(x, k):
    x.k = k
    return x


def reading_its_attribute(k):
    def run(x):
        return run.k * x

    return with_attribute(run, k)


def calling(fn):
    return lambda x: fn(x)


def named_partial(k):
    return functools.update_wrapper(functools.partial(scale, k), scale)


class Forgetful:
    def __init__(self, k):
        self.k = lambda: k

    def __getstate__(self):
        return {}

    def __call__(self, x):
        return self.k() * x


def differentiating(k):
    f = custom_vjp(lambda x: x)
    f.defrule(lambda x: (x, lambda dy: (k * dy,)))
    return lambda x: jax.grad(f)(1.0) * x


LIKES = {
    "lambda": lambda k: (lambda x: 2.0 * x) if k == 2 else (lambda x: (2 + 1e-10) * x),
    "def of the same name": lambda k: from_script(f"def f(x): return {k!r} * x"),
    "global": lambda k: from_script("f = lambda x: k['k'] * x", k={"k": k}),
    "helper's global": lambda k: from_script("def g(): return k\ndef f(x): return g() * x", k=k),
    "closure over a dict": lambda k: holding({"k": k}),
    "closure over a list": lambda k: holding([k]),
    "closure over an object": lambda k: holding(Slotted(k)),
    "closure over a function": lambda k: holding(lambda: k),
    "closure over a jitted function": lambda k: holding(jax.jit(lambda: k)),
    "closure over a memoized function": lambda k: holding(memoize(lambda: k)),
    "closure over an unpicklable object": lambda k: holding(Unpicklable(k)),
    "closure that it assigns": assigning,
    "mutable default": lambda k: lambda x, k=[k]: k[0] * x,
    "local class": of_a_local_class,
    "wrapper with state": lambda k: Scaled(abs, k),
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
    "partial with a name": named_partial,
    "closure over a partial with a name": lambda k: calling(named_partial(k)),
    "its own attribute": reading_its_attribute,
    "attribute of a function": lambda k: lambda x, f=with_attribute(lambda: 0, k): f.k * x,  # noqa: B008
    "closure over a loaded module": lambda k: holding(with_attribute(ModuleType("config"), k)),
    "closure over a view": lambda k: lambda x, v={0: np.array([k])}.values(): last([*v]) * x,  # noqa: B008
    "ufunc from a lambda": lambda k: np.frompyfunc(lambda x: k * x, 1, 1),
    "methodcaller": lambda k: lambda x, f=operator.methodcaller("sum", initial=k): f(0 * x),
    "static __call__": lambda k: type("C", (), {"__call__": staticmethod(holding(k))})(),
    "metaclass": lambda k: lambda x, c=type("M", (type,), {"k": k})("C", (), {}): c.k * x,  # noqa: B008
    "lambda that pickling drops": Forgetful,
    "closure over a rule": differentiating,
    "closure": lambda k: lambda x: k * x,
    "default": lambda k: lambda x, k=Hidden(k): k.k * x,
}


@pytest.mark.parametrize("make", LIKES.values(), ids=LIKES)
def test_each_has_its_own_entries(make, tmp_path):
    for hits in 0, 1:
        for k in 2.0, 2 + 1e-10:
            f = on_disk(make(k), tmp_path)
            assert (f(1.0), f.cache_info().hits) == (k, hits)


def test_lambdas_that_differ_in_one_name(tmp_path):
    for fn in lambda x: np.sin(x), lambda x: np.cos(x), holding(np.e), np.sin, np.cos:
        assert on_disk(fn, tmp_path)(1.0) == fn(1.0)


def test_compiled_functions_of_one_name(tmp_path):
    a = np.arange(8.0).reshape(2, 2, 2)
    for trace, expected in (np.trace, 6), (np.linalg.trace, 3):
        assert on_disk(lambda x, trace=trace: trace(a)[0] * x, tmp_path)(1.0) == expected


@pytest.mark.parametrize(
    "source", ["def f(x): return {} * x", "class f: __call__ = lambda _, x: {} * x"]
)
def test_a_scripts_code_in_the_hands_of_another_module(source, tmp_path, monkeypatch):
    for k, hits in (2, 0), (3, 0), (2, 1):
        f = from_script(source.format(k), __name__="__main__")
        monkeypatch.setattr(sys.modules["__main__"], "f", f, raising=False)
        memoized = on_disk(calling(f() if isinstance(f, type) else f), tmp_path)
        assert (memoized(1.0), memoized.cache_info().hits) == (k, hits)


def test_a_method_that_calls_back(tmp_path):
    for k, hits in (2.0, 0), (3.0, 0), (2.0, 1):
        f = on_disk(Sim(k).traced, tmp_path, result_shape=None)
        assert (f(1.0), f.cache_info().hits) == (k, hits)


def test_a_callback_in_a_rule(tmp_path):
    for k in [2.0], [3.0]:
        f = jax.custom_vjp(lambda x: x)
        f.defvjp(
            lambda x: (x, None), lambda _, dy, k=k: (jax.pure_callback(holding(k), SCALAR, dy),)
        )
        assert jax.grad(on_disk(f, tmp_path, result_shape=None))(1.0) == k[0]


def test_lambdas_that_it_calls_in_another_order(tmp_path):
    f, g = (memoize(holding([k]), result_shape=SCALAR) for k in (2.0, 3.0))
    for order, expected in ([f, g, f], 8), ([f, g, g], 9):
        outer = lambda x, fs=order: fs[0](x) * fs[1](x) + fs[2](x)  # noqa: E731
        assert on_disk(outer, tmp_path, result_shape=None)(1.0) == expected


def test_a_tally_that_it_keeps_and_another_functions_log_do_not_make_it_miss(tmp_path):
    tally, log = {"runs": 0}, []

    def run(x):
        tally["runs"] += 1
        log.append(x)
        return x

    for _ in range(2):
        assert on_disk(run, tmp_path)(1.0) == 1
        log.append("another")
    assert tally == {"runs": 1}


SCRIPT = """
import ctypes, logging, multiprocessing.pool, pathlib, sys, equinox, jax, numpy as np, thunks
library, pool, logger = ctypes.CDLL(None), multiprocessing.pool.ThreadPool(1), logging.getLogger()
options = {"store": pathlib.Path(sys.argv[1]), "version": 1}
words, vectorized = {"a", "b", "c"}, np.vectorize(lambda x: x + (x in {"p", "q", "r"}))

@thunks.memoize(result_shape=jax.ShapeDtypeStruct((), np.float32), **options)
def f(x):
    logger.debug("%s", library)
    return pool.apply(vectorized, [x]) + len(words)

g = thunks.memoize(lambda x: equinox.error_if(f(x), x < 0, "negative"), **options)
print(f(1.0), f.cache_info().hits, g(2.0), g.cache_info().hits)
pool.close()
"""


@pytest.mark.slow
def test_another_process_finds_the_same_identity(tmp_path):
    command, root = [sys.executable, "-c", SCRIPT, tmp_path], Path(__file__).parents[2]
    for hits in 0, 1:
        printed = subprocess.check_output(command, cwd=root, text=True, timeout=120)
        assert printed.split() == ["4.0", str(hits), "5.0", str(hits)]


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


def test_nor_is_one_in_the_functions_attributes(tmp_path):
    def run(x):
        run.count += 1
        run.log.append(x)
        return x

    for count in 0, 10:
        run.count, run.log = count, [count]
        assert on_disk(run, tmp_path)(1.0) == 1
    assert run.count == 10


def test_a_closure_does_not_fall_back_on_a_new_entry(tmp_path):
    for k in [2.0], 3.0:
        assert on_disk(lambda x, k=k: scale(k, x), tmp_path)(1.0) == last(k)


def test_an_object_without_a_value_is_refused(tmp_path):
    for fn in Sim(x for x in ()).run, holding(x for x in ()):
        with pytest.raises(ValueError, match=r"calls code.*generator.*version of its own"):
            on_disk(fn, tmp_path)(1.0)
    fixed = from_script("def f(x): return x if k else -x", k=(x for x in ()))
    assert [(f := on_disk(fixed, tmp_path))(1.0) for _ in range(2)] == [1, 1]
    assert f.cache_info().hits == 1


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
