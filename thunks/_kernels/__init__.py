"""Every way of computing a product, a solve or a factorization."""

import jax

from thunks._kernels.native.loader import why_unavailable


def is_native() -> bool:
    """Whether kernels run on the native back end by default. Only speed may depend on it."""
    return jax.default_backend() == "cpu" and why_unavailable() is None
