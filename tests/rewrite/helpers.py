import jax
import jax.numpy as jnp

from thunks._rules.linear._record import Replacement, collect_notes


def decisions(f, *args):
    """The names that tracing `f` replaced, and the reasons for those that it left."""
    with collect_notes() as notes:
        jax.eval_shape(lambda *args: f(*args), *args)
    notes = [n for n in notes if isinstance(n, Replacement)]
    return [n.name for n in notes if n.replaced], {
        n.name: n.reason for n in notes if not n.replaced
    }


def scalar(tree):
    """A loss with a different weight for every entry."""
    leaves = [y.ravel() for y in jax.tree.leaves(tree) if jnp.issubdtype(y.dtype, jnp.inexact)]
    return sum((jnp.cos(jnp.arange(y.size)) * (y.real + y.imag / 2)).sum() for y in leaves)
