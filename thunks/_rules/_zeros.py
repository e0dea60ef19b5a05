"""Running a jaxpr with some inputs known to be zero.

Filling in arrays of zeros would cost flops, and turn `0 * inf` into NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from thunks._compat import Jaxpr, Literal, zeros

_ALL, _FIRST, _SECOND = slice(None), slice(0, 1), slice(1, 2)

# A primitive gives zero if all the operands in any one of its slices are zero.
_LINEAR_IN: dict[str, tuple[slice, ...]] = {
    **dict.fromkeys(
        """add add_any broadcast_in_dim complex concatenate conj convert_element_type copy cumsum
        fft imag neg pad real reduce_sum reshape reshard rev slice split squeeze stack sub tile
        transpose unstack""".split(),  # noqa: SIM905
        (_ALL,),
    ),
    **dict.fromkeys(["conv_general_dilated", "dot_general", "mul"], (_FIRST, _SECOND)),
    **dict.fromkeys(["div", "dynamic_slice", "gather"], (_FIRST,)),
    "dynamic_update_slice": (slice(0, 2),),
    "scatter-add": (slice(0, 3, 2),),
    "select_n": (slice(1, None),),
    "triangular_solve": (_SECOND,),
}


def eval_with_zeros(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    """Evaluates a jaxpr without constants. `None` stands for zero, in `args` and in the result."""
    env = dict(zip(jaxpr.invars, args))

    def read(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return atom.val if np.any(atom.val) else None
        return env[atom]

    for eqn in jaxpr.eqns:
        name, xs = eqn.primitive.name, [read(atom) for atom in eqn.invars]
        rounds = not jnp.issubdtype(eqn.params.get("new_dtype", float), jnp.inexact)
        parts = () if rounds else _LINEAR_IN.get(name, ())
        if any(all(x is None for x in xs[part]) for part in parts):
            ys = [None] * len(eqn.outvars)
        elif name == "jit" and any(x is None for x in xs) and not eqn.params["jaxpr"].consts:
            ys = eval_with_zeros(eqn.params["jaxpr"].jaxpr, xs)
        else:
            with eqn.ctx.manager:
                xs = [zeros(atom.aval) if x is None else x for x, atom in zip(xs, eqn.invars)]
                ys = eqn.primitive.bind(*xs, **eqn.primitive.get_bind_params(eqn.params))
            ys = ys if eqn.primitive.multiple_results else [ys]
        env.update(zip(eqn.outvars, ys))
    return [read(atom) for atom in jaxpr.outvars]
