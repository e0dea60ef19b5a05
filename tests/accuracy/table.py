"""Each op beside its formula, which is written once for JAX, SciPy and mpmath."""

import dataclasses
import functools
from types import SimpleNamespace

import jax.numpy as jnp
import jax.scipy.linalg as jsl
import mpmath as mp
import numpy as np
import scipy.linalg as sl

from thunks import blas, linalg


def _missing(*args):
    raise NotImplementedError


def _library(xp, matrices, general, slogdet):
    equations = "sylvester continuous_lyapunov discrete_lyapunov continuous_are discrete_are"
    names = ["expm", "sqrtm", "logm", "eigh", *(f"solve_{e}" for e in equations.split())]
    return SimpleNamespace(
        **{name: getattr(xp, name) for name in ["exp", "log", "sin", "sqrt", "real", "imag"]},
        **{name: getattr(matrices, name, _missing) for name in names},
        **{name: getattr(general, name) for name in ["norm", "inv", "solve", "det", "pinv", "eig"]},
        solve_triangular=matrices.solve_triangular,
        cholesky=lambda a: matrices.cholesky(a, lower=True),
        cho_solve=lambda l, b: matrices.cho_solve((l, True), b),
        svd=lambda a: matrices.svd(a, full_matrices=False),
        qr=lambda a: matrices.qr(a, mode="economic"),
        lstsq=lambda a, b: general.lstsq(a, b)[0],
        slogdet=slogdet,
    )


def _slogdet(a):
    """SciPy has none, and NumPy's computes in double precision whatever it is given."""
    packed, pivots = sl.lu_factor(a)
    d = np.where(pivots == np.arange(len(a)), packed.diagonal(), -packed.diagonal())
    return (d / abs(d)).prod(), np.log(abs(d)).sum()


JAX, SCIPY = _library(jnp, jsl, jnp.linalg, jnp.linalg.slogdet), _library(np, sl, sl, _slogdet)


@dataclasses.dataclass(frozen=True)
class Row:
    """`words` are as in the catalog. The first matrix, or else the first vector, is made hard."""

    words: str
    formula: object
    ours: object = None  # if not the op of the row's name
    sizes: tuple = ()  # beyond the usual ones: the first at which each other algorithm runs
    has_batch_path: bool = False  # many 2 x 2 or 3 x 3 matrices take another algorithm
    without: tuple = ()  # the kinds of matrix for which no digit can be right


def H(a):
    return a.T.conj()


def tril(a, k=0):
    return a * np.tri(len(a), k=k, dtype=bool)


def symmetric(a):
    return tril(a) + tril(a, -1).T


def hermitian(la, a):
    return tril(a, -1) + H(tril(a, -1)) + la.real(a) * np.eye(len(a), dtype=bool)


def ends(a):
    """The first and last rows, so that mpmath can afford a large product."""
    return a[:: len(a) - 1]


def product(name, words, formula):
    return Row(words, formula, lambda *args: ends(getattr(blas, name)(*args)), sizes=(104,))


def spectral(words, formula, ours=None, **options):
    return Row(words, formula, ours, has_batch_path=True, **options)


def funmh(la, f, a):
    w, v = la.eigh(a)
    return (v * f(w)) @ H(v)


def logdet(la, a):
    return 2 * la.log(la.real(la.cholesky(a).diagonal())).sum()


def inv_pd(la, a):
    return la.cho_solve(la.cholesky(a), a * 0 + np.eye(len(a), dtype=bool))


def logpdf(la, x, mean, cov):
    z = la.solve_triangular(la.cholesky(cov), x - mean, lower=True)
    total = (abs(z) ** 2).sum() + logdet(la, cov)
    if np.iscomplexobj(cov) or isinstance(cov[1, 0], mp.mpc):
        return -total - len(x) * float(np.log(np.pi))
    return -(total + len(x) * float(np.log(2 * np.pi))) / 2


def positive(la, q, r):
    """The QR factors with a positive diagonal, which are unique."""
    signs = (2 * (la.real(r.diagonal()) > 0) - 1).astype(r.dtype)
    return q * signs[None], r * signs[:, None]


def updated(la, l, x):
    """By QR factors, which square nothing."""
    n, k = x.shape
    both = tril(l) @ np.eye(n, n + k, dtype=bool) + x @ np.eye(k, n + k, n, dtype=bool)
    return H(positive(la, *la.qr(H(both)))[1])


def band(a, upper=0):
    """All the diagonals from `upper` down, so that a hard matrix stays hard."""
    row, j = np.indices((upper + len(a), len(a)))
    i = row + j - upper
    return a[i % len(a), j] * ((i >= 0) & (i < len(a)))


def banded_methods(k, b):
    return k.solve(b), k.logdet(), k.inverse_band()


def eigenpairs(w, v):
    return w, v * v[:1].conj()  # which does not depend on the vectors' phases


def triplets(u, s, vh):
    return s, u * vh.T[:1]


def recomposed(w, v):
    """The matrix squared. It is smooth at a tie, so the vectors' large derivatives must cancel."""
    return (v * (w * w)[None]) @ H(v)


def recomposed_from_svd(u, s, vh):
    return (u * (s * s * s)[None]) @ vh


def power_sums(w):
    """Functions of the eigenvalues that do not depend on their order."""
    size = abs(w).sum()
    return size, w.sum() / size, ((w / size) ** 2).sum()


def eigensystem(w, v):
    """Each eigenpair in a set order, whatever its vector's phase and length.

    A sum over the pairs would cancel their large derivatives, which no decomposition could match.
    """
    key = w.astype(complex) if w.dtype == object else w
    order = (key.real + 1e-3 * key.imag).argsort()
    w, v = w[order], v[:, order]
    return w, v * v[:1].conj() / (v * v.conj()).sum(0)[None]


def polar(la, a):
    u, s, vh = la.svd(a)
    return u @ vh, (H(vh) * s) @ vh


def low_rank(la, a):
    u, s, vh = la.svd(a)
    return (u[:, :2] * s[:2]) @ vh[:2]


def projector(la, a):
    v = la.eigh(a)[1][:, :1]
    return v @ H(v)


def same(name):
    return lambda la, *args: getattr(la, name)(*args)


def methods(factorization, use):
    return lambda a, *args: use(getattr(linalg, factorization)(a), *args)


def with_sin(name):
    return lambda a: getattr(linalg, name)(jnp.sin, a)


BLAS = {
    "dot": Row("n n", lambda la, x, y: x @ y),
    "dotc": Row("n n", lambda la, x, y: x.conj() @ y),
    "nrm2": Row("n", same("norm")),
    "asum": Row("n", lambda la, x: (abs(la.real(x)) + abs(la.imag(x))).sum()),
    "scal": Row("s n", lambda la, s, x: s * x),
    "axpy": Row("s n n", lambda la, s, x, y: s * x + y),
    "gemv": Row("s nn n s n", lambda la, s, a, x, t, y: s * (a @ x) + t * y),
    "symv": Row("s nn n s n", lambda la, s, a, x, t, y: s * (symmetric(a) @ x) + t * y),
    "hemv": Row("s nn n s n", lambda la, s, a, x, t, y: s * (hermitian(la, a) @ x) + t * y),
    "ger": Row("s n n nn", lambda la, s, x, y, a: s * x[:, None] * y[None] + a),
    "gerc": Row("s n n nn", lambda la, s, x, y, a: s * x[:, None] * y[None].conj() + a),
    "trmv": Row("A n", lambda la, a, x: tril(a) @ x),
    "trsv": Row("A n", lambda la, a, x: la.solve_triangular(a, x, lower=True)),
    "trsm": Row("s A nk", lambda la, s, a, b: s * la.solve_triangular(a, b, lower=True)),
    "gemm": product("gemm", "s nn nn", lambda la, s, a, b: s * (ends(a) @ b)),
    "symm": product("symm", "s nn nn", lambda la, s, a, b: s * (ends(symmetric(a)) @ b)),
    "hemm": product("hemm", "s nn nn", lambda la, s, a, b: s * (ends(hermitian(la, a)) @ b)),
    "trmm": product("trmm", "s nn nn", lambda la, s, a, b: s * (ends(tril(a)) @ b)),
    "syrk": product("syrk", "s nn", lambda la, s, a: s * (ends(a) @ a.T)),
    "herk": product("herk", "r nn", lambda la, s, a: s * (ends(a) @ H(a))),
    "syr2k": product("syr2k", "s nn nn", lambda la, s, a, b: s * (ends(a) @ b.T + ends(b) @ a.T)),
    "her2k": product("her2k", "r nn nn", lambda la, s, a, b: s * (ends(a) @ H(b) + ends(b) @ H(a))),
}

BOUNDED = {"without": ("huge",)}  # exp overflows, and sin is lost
LINALG = {
    "gaussian_logpdf": Row("n n P", logpdf),
    "cholesky": Row("P", same("cholesky")),
    "solve_pd": Row("P nk", lambda la, a, b: la.cho_solve(la.cholesky(a), b)),
    "logdet_pd": Row("P", logdet),
    "inv_pd": Row("P", inv_pd),
    "Cholesky": Row(
        "P nk",
        lambda la, a, b: (la.cho_solve(la.cholesky(a), b), logdet(la, a), inv_pd(la, a)),
        methods("Cholesky", lambda k, b: (k.solve(b), k.logdet(), k.inverse())),
    ),
    "solve": Row("nn nk", same("solve")),
    "inv": Row("nn", same("inv")),
    "det": Row("nn", same("det"), sizes=(2,)),
    "slogdet": Row("nn", same("slogdet")),
    "LU": Row(
        "nn nk",
        lambda la, a, b: (la.solve(H(a), b), *la.slogdet(a), la.inv(a)),
        methods("LU", lambda lu, b: (lu.solve(b, "C"), *lu.slogdet(), lu.inverse())),
    ),
    "least_squares": Row("mn mk", same("lstsq"), sizes=(17,)),
    "pinv": Row("mn", same("pinv"), sizes=(17,)),
    "qr": Row(
        "mn", lambda la, a: positive(la, *la.qr(a)), lambda a: positive(JAX, *linalg.qr(a)), (17,)
    ),
    "cholesky_update": Row("A nk", updated, sizes=(17,), without=("tiny",)),
    "solve_banded": Row(
        "nn nk",
        same("solve"),
        lambda a, b: linalg.solve_banded((len(a) - 1,) * 2, band(a, len(a) - 1), b),
    ),
    "BandedCholesky": Row(
        "P nk",
        lambda la, a, b: (la.cho_solve(la.cholesky(a), b), logdet(la, a), band(inv_pd(la, a))),
        lambda a, b: banded_methods(linalg.BandedCholesky(band(a), lower=True), b),
    ),
    "eigh": spectral(
        "P", lambda la, a: eigenpairs(*la.eigh(a)), lambda a: eigenpairs(*linalg.eigh(a))
    ),
    "eigvalsh": spectral("P", lambda la, a: la.eigh(a)[0]),
    "svd": spectral("nn", lambda la, a: triplets(*la.svd(a)), lambda a: triplets(*linalg.svd(a))),
    "svdvals": spectral("nn", lambda la, a: la.svd(a)[1]),
    "polar": spectral("nn", polar),
    "low_rank": spectral("nn", low_rank, lambda a: linalg.low_rank(a, 2)),
    "projector": spectral("P", projector, lambda a: linalg.projector(a, 1)),
    "funmh": spectral("P", lambda la, a: funmh(la, la.sin, a), with_sin("funmh"), **BOUNDED),
    "trace_funmh": Row(
        "P", lambda la, a: la.sin(la.eigh(a)[0]).sum(), with_sin("trace_funmh"), **BOUNDED
    ),
    "expmh": Row("P", lambda la, a: funmh(la, la.exp, a), **BOUNDED),
    "logmh": spectral("P", lambda la, a: funmh(la, la.log, a)),
    "sqrtmh": spectral("P", lambda la, a: funmh(la, la.sqrt, a)),
    "invsqrtmh": Row("P", lambda la, a: funmh(la, lambda w: 1 / la.sqrt(w), a)),
    "powmh": Row(
        "P", lambda la, a: funmh(la, lambda w: w**0.75, a), lambda a: linalg.powmh(a, 0.75)
    ),
    "Spectral": Row(
        "P",
        lambda la, a: (funmh(la, la.log, a), la.sqrt(la.eigh(a)[0]).sum(), projector(la, a)),
        methods("Spectral", lambda h: (h.apply(jnp.log), h.trace(jnp.sqrt), h.projector(1))),
    ),
    "eig": Row("nn", lambda la, a: eigensystem(*la.eig(a)), lambda a: eigensystem(*linalg.eig(a))),
    "eigvals": Row(
        "nn", lambda la, a: power_sums(la.eig(a)[0]), lambda a: power_sums(linalg.eigvals(a))
    ),
    "expm": Row("nn", same("expm"), sizes=(32,), **BOUNDED),
    "sqrtm": Row("A", same("sqrtm"), sizes=(8,)),
    "logm": Row("A", same("logm")),
    "solve_sylvester": Row("A A nn", same("solve_sylvester"), sizes=(8,)),
    "solve_continuous_lyapunov": Row("A nn", same("solve_continuous_lyapunov"), sizes=(8,)),
    "solve_discrete_lyapunov": Row("nn nn", same("solve_discrete_lyapunov"), sizes=(8,)),
    "solve_continuous_are": Row(
        "nn nk P K", same("solve_continuous_are"), without=("huge", "tiny")
    ),
    "solve_discrete_are": Row("nn nk P K", same("solve_discrete_are"), **BOUNDED),
}
ROWS = BLAS | LINALG
COMPOSED = {
    "eigh_recomposed": Row(
        "P", lambda la, a: recomposed(*la.eigh(a)), lambda a: recomposed(*linalg.eigh(a))
    ),
    "svd_recomposed": Row(
        "nn",
        lambda la, a: recomposed_from_svd(*la.svd(a)),
        lambda a: recomposed_from_svd(*linalg.svd(a)),
    ),
}
TABLE = ROWS | COMPOSED
# These have no derivative at a tie.
NEEDS_GAPS = "eigh", "eigvalsh", "svd", "svdvals", "projector", "low_rank", "Spectral"


def ours(name):
    return TABLE[name].ours or getattr(blas if name in BLAS else linalg, name)


def theirs(name, library):
    return functools.partial(TABLE[name].formula, library)
