"""Linear algebra in mpmath, on NumPy arrays of its numbers, under SciPy's names."""

import mpmath as mp
import numpy as np
import scipy.linalg as sl


def lift(x):
    return np.asarray(np.frompyfunc(mp.mpmathify, 1, 1)(np.asarray(x).astype(object)), object)


def rounded(x):
    return np.asarray(x, object).astype(complex)


def _each(name):
    return np.frompyfunc(getattr(mp, name), 1, 1)


exp, log, sin, sqrt, real, imag = map(_each, ["exp", "log", "sin", "sqrt", "re", "im"])


def _matrix(a):
    return mp.matrix(a.tolist())


def _array(m):
    return np.array(m.tolist(), object)


def _at_unit_scale(fn, a):
    """mpmath's pivots and iterations have absolute thresholds."""
    scale = abs(a).max()
    return fn(_matrix(a / scale)), scale


def norm(x):
    return mp.norm(list(x))


def inv(a):
    x, scale = _at_unit_scale(mp.inverse, a)
    return _array(x) / scale


def solve(a, b):
    return inv(a) @ b


def solve_triangular(a, b, lower):
    x = b.copy()
    for i in range(len(a)):
        x[i] = (b[i] - a[i, :i] @ x[:i]) / a[i, i]
    return x


def det(a):
    d, scale = _at_unit_scale(mp.det, a)
    return d * scale ** len(a)


def slogdet(a):
    d = det(a)
    return d / abs(d), mp.log(abs(d))


def cholesky(a):
    l = np.tril(a)
    for j in range(len(a)):
        column = a[j:, j] - l[j:, :j] @ l[j, :j].conj()
        l[j:, j] = column / mp.sqrt(mp.re(column[0]))
    return l


def cho_solve(l, b):
    return solve(l @ l.T.conj(), b)


def pinv(a):
    return solve(a.T.conj() @ a, a.T.conj())


def lstsq(a, b):
    return pinv(a) @ b


def qr(a):
    r = cholesky(a.T.conj() @ a).T.conj()  # there are digits to spare
    return a @ inv(r), r


def eigh(a):
    (w, v), scale = _at_unit_scale(mp.eigh, a)
    return _array(w)[:, 0] * scale, _array(v)


def svd(a):
    w, v = eigh(a.T.conj() @ a)  # there are digits to spare
    s, v = sqrt(w[::-1]), v[:, ::-1]
    return a @ v / s, s, v.T.conj()


def eig(a):
    (w, v), scale = _at_unit_scale(mp.eig, a)
    return np.array(w, object) * scale, _array(v)


def expm(a):
    return _array(mp.expm(_matrix(a)))


def logm(a):
    w, v = eig(a)
    return (v * log(w)) @ inv(v)


def _refine(x, residual, correction):
    """Iterative refinement: the residual is exact, and SciPy solves for each correction."""
    for _ in range(60):
        r = residual(x)
        size = abs(r).max() or 1
        step = lift(correction(rounded(r / size))) * size
        x = x - step
        if abs(step).max() <= 1e20 * mp.eps * abs(x).max():
            return x
    raise ArithmeticError("the reference did not converge")


def _sylvester(a, b):
    scale = max(abs(a).max(), abs(b).max())
    a, b = rounded(a / scale), rounded(b / scale)
    return lambda r: lift(sl.solve_sylvester(a, b, r)) / scale


def _stein(a):
    """Solves a x aᴴ - x = r."""
    scale = max(abs(a).max(), mp.mpf(1))
    a = rounded(a / scale)
    lu = sl.lu_factor(np.kron(a, a.conj()) - np.eye(a.size) * float(scale**-2))
    return lambda r: lift(sl.lu_solve(lu, r.ravel()).reshape(r.shape)) / scale**2


def solve_sylvester(a, b, q):
    return _refine(0 * q, lambda x: a @ x + x @ b - q, _sylvester(a, b))


def solve_continuous_lyapunov(a, q):
    return solve_sylvester(a, a.T.conj(), q)


def solve_discrete_lyapunov(a, q):
    return _refine(0 * q, lambda x: a @ x @ a.T.conj() - x + q, _stein(a))


def sqrtm(a):
    scale = abs(a).max()
    root = lift(sl.sqrtm(rounded(a / scale))) * mp.sqrt(scale)
    return _refine(root, lambda x: x @ x - a, _sylvester(root, root))


def solve_continuous_are(a, b, q, r):
    x = lift(sl.solve_continuous_are(*map(rounded, (a, b, q, r))))
    g = b @ solve(r, b.T.conj())
    closed = a - g @ x
    return _refine(
        x, lambda x: a.T.conj() @ x + x @ a - x @ g @ x + q, _sylvester(closed.T.conj(), closed)
    )


def solve_discrete_are(a, b, q, r):
    def closed(x):
        return a - b @ solve(r + b.T.conj() @ x @ b, b.T.conj() @ x @ a)

    x = lift(sl.solve_discrete_are(*map(rounded, (a, b, q, r))))
    return _refine(x, lambda x: a.T.conj() @ x @ closed(x) - x + q, _stein(closed(x).T.conj()))
