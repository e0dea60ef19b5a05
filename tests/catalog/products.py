"""The ops of `thunks.blas`."""

OPS = {
    "dot": "n n", "dotc": "n n", "nrm2": "n", "asum": "n", "scal": "s n", "axpy": "s n n",
    "gemv": "s nk k s n", "symv": "s nn n s n", "hemv": "s nn n s n",
    "ger": "s n k nk", "gerc": "s n k nk", "trmv": "A n", "trsv": "A n",
    "gemm": "s nk km s nm", "symm": "s nn nk s nk", "hemm": "s nn nk s nk",
    "syrk": "s nk s nn", "herk": "r nk r nn", "syr2k": "s nk nk s nn", "her2k": "s nk nk r nn",
    "trmm": "s A nk", "trsm": "s A nk",
}  # fmt: skip
