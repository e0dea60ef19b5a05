"""Matrix equations, and functions of a general matrix."""

OPS = {
    "expm": "nn", "sqrtm": "A", "solve_sylvester": "A A nn",
    "solve_continuous_lyapunov": "A nn", "solve_discrete_lyapunov": "A nn",
}  # fmt: skip
