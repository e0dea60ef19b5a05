"""Random smooth losses of a decomposition, which run in JAX and in mpmath."""

import mpmath
import numpy as np

from tests.helpers import normal


def adjoint(x):
    return x.conj().T


def real(x):
    return (x + x.conjugate()) / 2


def _bump(x, p):
    return 2.0 ** (p[0] * x) + p[1] * x / (2 + x * x)


def _outer(t, p):
    return real(t + p[2] * t * t / (4 + t * t.conjugate()))


def of_eigenpairs(w, v, b, c, p):
    """A function of the matrix that reads all the values, and sums over pairs and over triples."""
    n, count = len(b), len(w)
    f = _bump(w, p) / (1 + (w * w).sum() / count)
    x, y = (adjoint(v) @ m @ v / n for m in (b, c))
    pairs = _bump(w[:, None] - w[None] / 2, p[3:]) * x * y.T
    triples = ((x * f[None]) @ (y / (3 + w[:, None] * w[None])) * x.T).sum()
    return _outer(((v * f[None]) @ adjoint(v) * c).sum() / n + pairs.sum() + triples, p)


def of_triples(u, s, vh, b, c, p):
    """Odd in each singular value that comes with both of its vectors, and else even."""
    even, m = _bump(s * s / 4, p), len(b)
    x, y = (adjoint(u) @ z @ adjoint(vh) / m for z in (b, c))
    pairs = (s * even)[:, None] * s[None] / (3 + s[:, None] ** 2 + 2 * s[None] ** 2) * x * y.T
    left = ((u * (s * s * even)[None]) @ adjoint(u) @ b * c).sum() / m
    return _outer((((u * (s * even)[None]) @ vh * c).sum() + left) / m + pairs.sum(), p)


def of_values(w, p):
    return _outer(_bump(w, p).sum() + _bump(w[:, None] * w[None] / 8, p[3:]).sum() / len(w), p)


def with_values(rng, values, shape, dtype, *, hermitian, rotated=True):
    def basis(n):
        return np.linalg.qr(normal(rng, (n, n), dtype))[0] if rotated else np.eye(n, dtype=dtype)

    u = basis(shape[0])[:, : len(values)]
    a = u * values @ adjoint(u if hermitian else basis(shape[1])[:, : len(values)])
    return (a + adjoint(a)) / 2 if hermitian else a


def _objects(x):
    return np.array(x.tolist(), object)


def _eigh(a):
    w, v = mpmath.eigh(mpmath.matrix((a + adjoint(a)) / 2))
    return _objects(w)[:, 0], _objects(v)


def _svd(a):
    u, s, vh = mpmath.svd(mpmath.matrix(a))
    return _objects(u), _objects(s)[:, 0], _objects(vh)


def derivative(loss, a, direction, *others, order=1):
    """Of `loss(eigh, svd, a, *others)`, by differences with 80 digits."""
    with mpmath.workdps(80):
        a, direction, *others = map(np.vectorize(mpmath.mpmathify, [object]), [
            np.asarray(x, np.promote_types(x.dtype, float)) for x in (a, direction, *others)
        ])  # fmt: skip
        h = mpmath.mpf(10) ** -20
        up, down = (loss(_eigh, _svd, a + direction * t, *others) for t in (h, -h))
        if order == 1:
            return float(((up - down) / (2 * h)).real)
        return float(((up + down - 2 * loss(_eigh, _svd, a, *others)) / h**2).real)
