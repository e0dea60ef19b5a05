"""Calls that a sanitizer must stop, to show that it can. `.ci/sanitize` runs them."""

import sys

import jax
import numpy as np

from thunks._kernels.native.loader import PREFIX


def call(kernel, a, *shapes):
    results = [jax.ShapeDtypeStruct(shape, a.dtype) for shape in shapes]
    f = jax.ffi.ffi_call(PREFIX + kernel, results)
    jax.block_until_ready(f(a, kernel=kernel, batch_rank=np.int32(1), hermitian=np.int32(0)))


def address():
    """The result is too small."""
    call("symmetrize", np.ones((1, 300, 300), np.float32), (1, 299, 300))


def thread():
    """Every element of the batch writes its diagonal to one place."""
    a = np.tile(np.eye(200, dtype=np.float32), (200, 1, 1))
    for _ in range(20):
        call("potrf", a, a.shape, (1, 200))


if __name__ == "__main__":
    {"address": address, "thread": thread}[sys.argv[1]]()
