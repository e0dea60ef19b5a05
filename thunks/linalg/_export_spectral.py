from thunks.linalg._eigh import eigh, eigvalsh
from thunks.linalg._funmh import expmh, funmh, invsqrtmh, logmh, powmh, sqrtmh
from thunks.linalg._polar import polar
from thunks.linalg._svd import svd, svdvals

__all__ = [
    "eigh",
    "eigvalsh",
    "expmh",
    "funmh",
    "invsqrtmh",
    "logmh",
    "polar",
    "powmh",
    "sqrtmh",
    "svd",
    "svdvals",
]
