"""Cotangents for a few fields of a large argument."""

import jax

from thunks._base.flat import PyTree


def tangent(tree: PyTree, /, **fields: PyTree) -> PyTree:
    """A cotangent shaped like `tree`, with the named fields, and zero (`None`) in the others.

    Args:
        tree: An argument of the function: a module, a dataclass, a named tuple or a dictionary.
        **fields: The cotangent of each field: an array, a pytree, a thunk, or another `tangent`.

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
