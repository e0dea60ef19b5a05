"""The Schur form of one matrix, for GPUs and TPUs: JAX has `schur` only on a CPU.

Balancing, a reduction to Hessenberg form and Francis's double-shift QR sweeps: O(n³) flops, in
O(n²) steps that follow each other.
"""

import jax.numpy as jnp
from jax import Array, lax

from thunks._kernels.matrices import adjoint
from thunks._kernels.portable.products import matmul


def _or_one(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)


def _unit(x: Array, axis: int = 0) -> Array:
    """`x` over its length, at any scale. Zero stays zero."""
    x /= _or_one(abs(x).max(axis, keepdims=True)).astype(x.dtype)
    return x / _or_one(jnp.linalg.norm(x, axis=axis, keepdims=True)).astype(x.dtype)


def _phase(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.sign(x))


def _with_diagonal(a: Array, d: Array) -> Array:
    return jnp.where(jnp.eye(len(a), dtype=bool), d[None], a)


def balance(a: Array) -> Array:
    """Powers of two d, for which each row of D⁻¹ A D is about as large as its column."""
    size, limit = abs(a), jnp.finfo(a.dtype).maxexp // 3

    def step(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        logs, _, count = state
        scaled = size * jnp.exp2(logs[None] - logs[:, None])
        excess = jnp.log2(scaled.sum(1)) - jnp.log2(scaled.sum(0))
        moved = (logs + jnp.where(jnp.isfinite(excess), excess / 4, 0)).clip(-limit, limit)
        return moved, abs(moved - logs).max(), count + 1

    zeros = jnp.zeros_like(size[0])
    logs, *_ = lax.while_loop(lambda s: (s[1] > 0.1) & (s[2] < 200), step, (zeros, zeros[0] + 1, 0))
    return jnp.ldexp(zeros + 1, logs.astype(jnp.int32))


def _reflector(x: Array, is_head: Array) -> Array:
    """The v for which (I - 2 v vᴴ) x is zero but at its head. Zero if x is that already."""
    is_done = (jnp.where(is_head, 0, x) == 0).all()
    x = _unit(x)
    return jnp.where(is_done, 0, _unit(x + jnp.where(is_head, _phase(x), 0)))[:, None]


def _reflect_rows(v: Array, a: Array) -> Array:
    return a - 2 * v * (v.conj() * a).sum(0, keepdims=True)


def _reflect_columns(a: Array, v: Array) -> Array:
    return a - 2 * (a * v.T).sum(1, keepdims=True) * adjoint(v)


def _hessenberg(a: Array) -> tuple[Array, Array]:
    index = jnp.arange(len(a))

    def clear_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        h, u = state
        v = _reflector(jnp.where(index > k, h[:, k], 0), index == k + 1)
        return _reflect_columns(_reflect_rows(v, h), v), _reflect_columns(u, v)

    eye = jnp.eye(len(a), dtype=a.dtype) + jnp.zeros_like(a)
    h, u = lax.fori_loop(0, len(a) - 2, clear_column, (a, eye))
    return jnp.triu(h, -1), u


def _sweep(h: Array, u: Array, first: Array, last: Array, is_stuck: Array) -> tuple[Array, Array]:
    """A QR step on rows `first` to `last`, shifted by both eigenvalues of their last block."""
    top = lax.dynamic_slice(h, (first, first), (3, 2))
    end = lax.dynamic_slice(h, (last - 1, last - 1), (2, 2))
    scale = jnp.maximum(abs(top).max(), abs(end).max()).astype(h.dtype)
    ((p, q), (r, s), (_, t)), ((a, b), (c, d)) = top / scale, end / scale
    a, d = (jnp.where(is_stuck, d + 0.75 * c, x) for x in (a, d))
    bc = jnp.where(is_stuck, -0.4375 * c * c, b * c)
    start = jnp.stack([(p - a) * (p - d) - bc + q * r, r * ((p - a) + (s - d)), r * t])
    is_head, index = jnp.arange(3) == 0, jnp.arange(len(h) + 1)

    def chase(k: Array, both: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(both, k, 3)
        v = _reflector(jnp.where(k == first, start, rows[:, k - 1]), is_head)
        rows = jnp.where(~is_head[:, None] & (index == k - 1)[None], 0, _reflect_rows(v, rows))
        both = lax.dynamic_update_slice_in_dim(both, rows, k, 0)
        columns = _reflect_columns(lax.dynamic_slice_in_dim(both, k, 3, 1), v)
        return lax.dynamic_update_slice_in_dim(both, columns, k, 1)

    # With a spare row and column, the last reflector has three entries like the others.
    both = lax.fori_loop(first, last, chase, jnp.vstack([jnp.pad(x, (0, 1)) for x in (h, u)]))
    return both[: len(h), :-1], both[len(h) + 1 : -1, :-1]


def _iterate(h: Array, u: Array) -> tuple[Array, Array]:
    """Sweeps until no block on the diagonal has three rows. NaN if that does not happen."""
    eps, index = jnp.finfo(h.dtype).eps, jnp.arange(len(h))

    def deflate(h: Array, tries: Array) -> tuple[Array, Array, Array]:
        """H without its negligible entries, and the bounds of its last large block."""
        beside = abs(jnp.diagonal(h))
        beside = jnp.where(tries < 30, beside[1:] + beside[:-1], 1)
        is_linked = jnp.pad(abs(jnp.diagonal(h, -1)) > eps * beside, (1, 0))
        last = jnp.where(is_linked & jnp.roll(is_linked, 1), index, 0).max()
        first = jnp.where(~is_linked & (index <= last), index, 0).max()
        return jnp.where(is_linked[:, None], h, jnp.triu(h)), first, last

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        h, first, last, u, tries = state
        h, u = _sweep(h, u, first, last, tries % 10 == 9)
        h, first, new_last = deflate(h, tries)
        return h, first, new_last, u, jnp.where(new_last == last, tries + 1, 0)

    zero = jnp.zeros_like(h, int, shape=())
    start: tuple[Array, ...] = *deflate(h, zero), u, zero
    h, _, last, u, _ = lax.while_loop(lambda s: (s[2] > 0) & (s[4] < 300), step, start)
    return jnp.where(last > 0, jnp.nan, h), u


def _blocks(t: Array) -> tuple[Array, ...]:
    """For each [[a, b], [c, d]] on the diagonal: (a - d) / 2, b and c over a scale, and that."""
    d = jnp.diagonal(t)
    entries = jnp.stack([(d[:-1] - d[1:]) / 2, jnp.diagonal(t, 1), jnp.diagonal(t, -1)])
    scale = _or_one(abs(entries).max(0)).astype(t.dtype)
    return *(entries / scale[None]), scale


def _rotate(t: Array, columns: Array, where: Array) -> tuple[Array, Array]:
    """Gᴴ T G and G, whose 2 x 2 blocks are rotations with the given first columns."""
    cos, sin = _unit(columns)
    cos, sin = jnp.where(where, cos, 1), jnp.where(where, sin, 0)
    on = jnp.pad(cos, (0, 1), constant_values=1) * jnp.pad(cos.conj(), (1, 0), constant_values=1)
    g = jnp.diag(on) + jnp.diag(sin, -1) - jnp.diag(sin.conj(), 1)
    return matmul(matmul(adjoint(g), t), g), g


def split_blocks(t: Array) -> tuple[Array, Array]:
    """Gᴴ T G and a unitary G, which makes each 2 x 2 block triangular if T's dtype allows."""
    p, b, c, scale = _blocks(t)
    discriminant, d = p * p + b * c, jnp.diagonal(t)
    can_split = (c != 0) & (jnp.iscomplexobj(t) | (discriminant.real >= 0))
    root = jnp.sqrt(discriminant)
    z = p + jnp.where((p.conj() * root).real >= 0, root, -root)
    t, g = _rotate(t, jnp.stack([z, c]), can_split)
    is_first, is_second = jnp.pad(can_split, (0, 1)), jnp.pad(can_split, (1, 0))
    # The rotation leaves an error in a small eigenvalue, which this formula does not.
    move = b * (c / _or_one(z)) * scale
    d += jnp.where(is_first, jnp.pad(move, (0, 1)), jnp.where(is_second, -jnp.pad(move, (1, 0)), 0))
    return _with_diagonal(jnp.where(is_second[:, None], jnp.triu(t), t), d), g


def _equalize_blocks(t: Array) -> tuple[Array, Array]:
    """Gives each real block with complex eigenvalues their real part on its diagonal."""
    p, b, c, _ = _blocks(t)
    angle, is_pair = jnp.arctan2(-2 * p, b + c) / 2, p * p + b * c < 0
    t, g = _rotate(t, jnp.stack([jnp.cos(angle), jnp.sin(angle)]), is_pair)
    d = jnp.diagonal(t)
    return _with_diagonal(t, jnp.where(jnp.pad(is_pair, (1, 0)), jnp.roll(d, 1), d)), g


def by_qr_iteration(a: Array) -> tuple[Array, Array]:
    """T and a unitary U with A = U T Uᴴ, as LAPACK's `gees` gives them."""
    t, u = a, jnp.eye(len(a), dtype=a.dtype) + jnp.zeros_like(a)
    if len(a) > 2:
        scale = jnp.ldexp(jnp.ones((), a.real.dtype), jnp.frexp(abs(a).max())[1] - 1).astype(
            a.dtype
        )
        t, u = _iterate(*_hessenberg(a / scale))
        t *= scale
    for standardize in [split_blocks] if jnp.iscomplexobj(a) else [_equalize_blocks, split_blocks]:
        t, g = standardize(t)
        u = matmul(u, g)
    return t, u


def triangular_eigenvectors(t: Array) -> Array:
    """All of them at once, a row at a time from the last, each with entries of at most 1."""
    t /= _or_one(abs(t).max()).astype(t.dtype)
    w, index, info = jnp.diagonal(t), jnp.arange(len(t)), jnp.finfo(t.dtype)
    least = jnp.maximum(info.eps * abs(w), info.tiny / info.eps).astype(t.dtype)

    def row(done: Array, y: Array) -> Array:
        i = len(t) - 1 - done
        gaps = jnp.where(abs(w - w[i]) < abs(least), least, w - w[i])
        known = matmul(jnp.where(index > i, t[i], 0)[None], y)[0]
        entries = jnp.where(index == i, 1, known / gaps)
        return y.at[i].set(entries) / jnp.maximum(abs(entries), 1).astype(t.dtype)[None]

    return lax.fori_loop(0, len(t), row, jnp.zeros_like(t))


def normalize_eigenvectors(v: Array) -> Array:
    """As LAPACK's `geev` leaves them: of length 1, with the largest entry real."""
    v = _unit(v)
    is_largest = jnp.arange(len(v))[:, None] == abs(v).argmax(0)[None]
    v *= _phase(jnp.where(is_largest, v, 0).sum(0, keepdims=True)).conj()
    return jnp.where(is_largest, v.real.astype(v.dtype), v)
