"""Inputs with structure, and directions that stay within it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Structure = str | Mapping[Any, str | None] | Sequence[str | None] | None
Projection = Callable[[np.ndarray], np.ndarray]


def _hermitian(v: np.ndarray) -> np.ndarray:
    return (v + v.mT.conj()) / 2


_PROJECTIONS: dict[str, tuple[Projection, ...]] = {
    "hermitian": (_hermitian,),
    "symmetric": (lambda v: (v + v.mT) / 2,),
    "positive_definite": (_hermitian,),  # the steps shrink until they stay inside the cone
    "lower": (np.tril,),
    "upper": (np.triu,),
    "lower_triangular": (np.tril,),
    "upper_triangular": (np.triu,),
    "triangular": (np.tril, np.triu),
}


def projection(kind: str, x: np.ndarray, eps: float) -> Projection | None:
    """The projection onto the structure `kind`, if `x` has that structure."""
    key = str(kind).lower().replace(" ", "_").replace("-", "_")
    if key not in _PROJECTIONS:
        raise ValueError(
            f"check_rule: structure has {kind!r}. Choose from {', '.join(_PROJECTIONS)}."
        )
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        return None
    limit = min(1e3 * eps, 0.05) * abs(x).max(initial=0)
    found = next((p for p in _PROJECTIONS[key] if (abs(p(x) - x) <= limit).all()), None)
    if found and key == "positive_definite" and (np.linalg.eigvalsh(x) <= 0).any():
        return None
    return found


def by_position(structure: Structure, names: Sequence[str]) -> dict[int, str]:
    """Reads a mapping from positions or names, or a sequence with an entry for each argument."""
    items = structure.items() if isinstance(structure, Mapping) else enumerate(structure or ())
    kinds = {}
    for key, kind in items:
        if key not in [*names, *range(-len(names), len(names))]:
            raise ValueError(
                f"check_rule: structure refers to argument {key!r}. Use a position below "
                f"{len(names)}, or one of {', '.join(names)}."
            )
        if kind is not None:
            kinds[names.index(key) if key in names else key % len(names)] = kind
    return kinds
