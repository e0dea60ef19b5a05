"""What `blas` and `linalg` write their ops with."""
