from thunks.linalg._eigh import eigh, eigvalsh
from thunks.linalg._polar import polar
from thunks.linalg._spectral import (
    Spectral,
    expmh,
    funmh,
    invsqrtmh,
    logmh,
    powmh,
    sqrtmh,
    trace_funmh,
)
from thunks.linalg._subspaces import low_rank, projector
from thunks.linalg._svd import svd, svdvals

__all__ = [
    "Spectral",
    "eigh",
    "eigvalsh",
    "expmh",
    "funmh",
    "invsqrtmh",
    "logmh",
    "low_rank",
    "polar",
    "powmh",
    "projector",
    "sqrtmh",
    "svd",
    "svdvals",
    "trace_funmh",
]
