"""Arguments that are hard in one way each."""

import numpy as np

from tests.helpers import adjoint, normal, positive_definite

KINDS = "plain", "graded", "nearly singular", "huge", "tiny"


def hardest(args):
    """The position of the argument that is made hard."""
    return max(range(len(args)), key=lambda i: args[i].ndim)


def arguments(words, rng, n, dtype, kind="plain", condition=None, rows=None):
    """The words are the catalog's, and "K" is a positive definite k x k matrix."""
    sizes, info = {"n": n, "k": 2, "m": rows or n + 2}, np.finfo(dtype)
    wide = complex if np.issubdtype(dtype, np.complexfloating) else float
    words = words.split()

    def make(word):
        if word in "PK":
            return positive_definite(rng, (n, n) if word == "P" else (2, 2), wide)
        if word == "A":
            return normal(rng, (n, n), wide) / n + 3 * np.eye(n)
        return normal(rng, [sizes[d] for d in word.strip("sr")], float if word == "r" else wide)

    args = [make(word) for word in words]
    k = hardest(args)
    a, smallest = args[k], 1 / (condition or float(info.eps) ** (-2 / 3))
    if kind == "graded":
        a = a * np.geomspace(1, smallest**0.5, n)
        a = (a.T * np.geomspace(1, smallest**0.5, len(a))).T
    elif kind == "nearly singular" and a.ndim == 2:
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        s[-1] = s[0] * smallest
        a = (u * s) @ (adjoint(u) if words[k] == "P" else vh)
        if words[k] == "A":  # its eigenvalues stay in the right half plane
            t = np.triu(args[k], 1) + np.diag(np.linspace(3, 3 * smallest, n))
            a = u @ t @ adjoint(u)
    elif kind in ("graded spectrum", "small gap"):
        u, _, vh = np.linalg.svd(a, full_matrices=False)
        s = np.geomspace(1, smallest, n) if kind == "graded spectrum" else np.linspace(2, 1, n)
        if kind == "small gap":  # above the smallest, and where there is room below the second
            s[-2] = s[-1] + smallest
            s[2:-2][:1] = s[1] - smallest
        a = (u * s) @ (adjoint(u) if words[k] == "P" else vh)
    elif kind in ("huge", "tiny"):  # its square overflows or underflows
        a = a * 2.0 ** (info.maxexp * 5 // 8 * (1 if kind == "huge" else -1))
    args[k] = a
    args = [(x + adjoint(x)) / 2 if word in "PK" else x for x, word in zip(args, words)]
    return [x.astype(info.dtype if word == "r" else dtype) for x, word in zip(args, words)]
