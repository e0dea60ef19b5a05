"""The ops that rest on Cholesky, LU or QR factors."""

OPS = {
    "gaussian_logpdf": "n n P", "solve_pd": "P nk", "logdet_pd": "P", "inv_pd": "P",
    "cholesky": "P", "solve": "A nk", "det": "nn", "least_squares": "nk nm",
}  # fmt: skip
