"""Builds cotangents for a few fields of a large argument."""

import jax

from thunks._base.flat import PyTree


def tangent(tree: PyTree, /, **fields: PyTree) -> PyTree:
    """Builds the cotangent of a module or other pytree from a few of its fields.

    The result has the same type as `tree`. Each field that you do not name is `None`, for zero.

    Args:
        tree: The function's argument. It may be a module, dataclass, named tuple or dictionary.
        **fields: Each field's cotangent. It may be an array, pytree, thunk or another `tangent`.

    >>> thunks.tangent({"w": jnp.ones((512, 512)), "scale": 2.0}, scale=1.0)
    {'scale': 1.0, 'w': None}
    """
    keyed, node = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    names = [jax.tree_util.keystr(path, simple=True) for path, _ in keyed]
    for name in fields:
        if name not in names:
            raise ValueError(
                f"tangent: {name!r} is no field of the {type(tree).__name__} that can have a "
                f"cotangent. Choose from: {', '.join(filter(None, names)) or 'it has none'}."
            )
    return jax.tree.unflatten(node, map(fields.get, names))
