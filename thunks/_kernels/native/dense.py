"""When to run a whole algorithm as one C++ kernel that is written with dense.h."""

import math

from jax import Array

from thunks._kernels.portable.products import is_tiny

LARGEST_SIDE = 128  # beyond it the products take the time, and XLA fuses what is between them
MOST_TINY = 64  # with more tiny matrices in a batch, XLA's elementwise arithmetic is faster


def suits_dense(*matrices: Array) -> bool:
    is_many_tiny = all(map(is_tiny, matrices)) and any(
        math.prod(a.shape[:-2]) > MOST_TINY for a in matrices
    )
    return max(n for a in matrices for n in a.shape[-2:]) <= LARGEST_SIDE and not is_many_tiny
