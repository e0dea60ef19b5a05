"""Pairs of functions that look alike. `likes/<commit>` has what each release stored for the first.

Entries are never written again. To add a pair, or a version of JAX or Python, run this from the
root of the repository with each commit:

    PYTHONPATH=<a checkout of the commit>:. python -P -m tests.caching.likes_writer <commit>

For the second, that also stores the calls of `released_writer.py`. The third keys on bytecode, so
an edit to a function here loses its entry.
"""

import dataclasses
import functools
import sys
from pathlib import Path

import jax
import numpy as np

import thunks

FOLDER = Path(__file__).with_name("likes")
COMMITS = FIRST, SECOND, THIRD = "224a63d", "8e0e4cc", "edc5d3d"
PYTHONS = (3, 11), (3, 12)  # whose bytecode the third has stored
SCALAR = jax.ShapeDtypeStruct((), np.float32)
HOST, TRACED = {"result_shape": SCALAR, "version": 1}, {"version": 1}


def number(k):
    def over_a_number(x):
        return k * x

    return over_a_number


def array(k):
    k = np.array([k])

    def over_an_array(x):
        return k[0] * x

    return over_an_array


def dictionary(k):
    k = {"k": k}

    def over_a_dictionary(x):
        return k["k"] * x

    return over_a_dictionary


def function(k):
    k = number(k)

    def over_a_function(x):
        return k(x)

    return over_a_function


def logging(k):
    log = []

    def with_a_log(x):
        log.append(x)
        return k * x

    return with_a_log


def default(k):
    def with_a_default(x, k=k):
        return k * x

    return with_a_default


def branch(k):
    if k == 2:

        def twin(x):
            return 2 * x
    else:

        def twin(x):
            return 3 * x

    return twin


def literal(k):
    def with_a_literal(x, k=2):
        return k * x

    return with_a_literal if k == 2 else functools.partial(with_a_literal, k=k)


def calling_back(k):
    def calls_back(x):
        return jax.pure_callback(lambda x: np.float32(k * x), SCALAR, x)

    return calls_back


def caller(k):
    inner = number(k)
    inner.__module__ = "released"
    memoized = thunks.memoize(inner, **HOST)
    return lambda x: memoized(x)


def times(k):
    return lambda fn: functools.wraps(fn)(lambda x: k * fn(x))


def plain(x):
    return x


@times(2)
def decorated(x):
    return x


decorated.__wrapped__.__module__ = "released"


@dataclasses.dataclass
class Model:
    k: float

    def predict(self, x):
        return self.k * x


Model.__module__ = "released"


def local_class(k):
    class Local:
        factor = k

        def apply(self, x):
            return self.factor * x

    return Local().apply


# A function of k that gives x ↦ k x, memoize's options, and the first release whose key for it
# left nothing open.
LIKES = {
    "number": (number, HOST, SECOND),
    "array": (array, HOST, SECOND),
    "dictionary": (dictionary, HOST, THIRD),
    "function": (function, HOST, THIRD),
    "log": (logging, HOST, SECOND),
    "default": (default, HOST, SECOND),
    "literal default": (literal, HOST, FIRST),
    "lambda": (lambda k: (lambda x: 2 * x) if k == 2 else (lambda x: 3 * x), HOST, THIRD),
    "two defs": (branch, HOST, THIRD),
    "callback": (calling_back, TRACED, SECOND),
    "caller": (caller, TRACED, SECOND),
    "wrapper": (lambda k: times(k)(plain), HOST, THIRD),
    "decorator": (lambda k: decorated if k == 2 else times(k)(decorated.__wrapped__), HOST, FIRST),
    "method": (lambda k: Model(k).predict, HOST, SECOND),
    "local class": (local_class, HOST, THIRD),
}

if __name__ == "__main__":
    from tests.caching import likes_writer as likes  # by the name that the tests know it by
    from tests.caching import released_writer as writer

    folder = FOLDER / sys.argv[1]
    for make, options, _ in likes.LIKES.values():
        assert writer.memoized(make(2), folder, options)(writer.X) == 1
    if sys.argv[1] == SECOND:
        for fn, options, use, expected in writer.CALLS.values():
            np.testing.assert_allclose(use(writer.memoized(fn, folder, options)), expected, 1e-6)
        for fn, _, options, _ in writer.LOOKALIKES.values():
            writer.memoized(fn, folder, options)(writer.X)
