"""An equation that reads or writes one window of an array, run on just the rows that it touches."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from thunks._jaxprs import Atom, Equation, apply

READS = {lax.dynamic_slice_p, lax.gather_p}
WRITES = {
    lax.dynamic_update_slice_p,
    lax.scatter_p,
    lax.scatter_add_p,
    lax.scatter_sub_p,
    lax.scatter_mul_p,
    lax.scatter_min_p,
    lax.scatter_max_p,
}
Mode = lax.GatherScatterMode
_MODES = Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS


@dataclass(eq=False)
class Window:
    eqn: Equation
    sizes: Sequence[int]
    indices: Sequence[Atom]
    axes: Sequence[int]  # along which the indices' entries point

    @property
    def is_write(self) -> bool:
        return self.eqn.primitive in WRITES

    @property
    def update(self) -> int:
        """The position of a write's new entries among its operands."""
        return 1 if self.eqn.primitive is lax.dynamic_update_slice_p else 2

    def corners(self, table: np.ndarray) -> np.ndarray:
        """Where it is asked to start at each step, from the entries of its indices."""
        corners = np.zeros((len(table), len(self.sizes)), np.int64)
        corners[:, self.axes] = table
        if self.eqn.primitive is lax.slice_p:
            corners[:] = self.eqn.params["start_indices"]
        return corners


def window(eqn: Equation) -> Window | None:
    primitive, params = eqn.primitive, eqn.params
    if primitive not in (*READS, *WRITES, lax.slice_p):
        return None
    axes = [*range(eqn.invars[0].aval.ndim)]
    if primitive is lax.slice_p:
        is_dense = set(params["strides"] or ()) <= {1}
        return Window(eqn, eqn.outvars[0].aval.shape, [], []) if is_dense else None
    if primitive is lax.dynamic_slice_p:
        return Window(eqn, params["slice_sizes"], eqn.invars[1:], axes)
    if primitive is lax.dynamic_update_slice_p:
        return Window(eqn, eqn.invars[1].aval.shape, eqn.invars[2:], axes)

    index, numbers = eqn.invars[1], params["dimension_numbers"]
    if params["mode"] not in _MODES or numbers.operand_batching_dims:
        return None
    if set(index.aval.shape[:-1]) - {1}:
        return None
    if primitive is lax.gather_p:
        return Window(eqn, params["slice_sizes"], [index], [*numbers.start_index_map])
    given = (eqn.invars[2].aval.shape[i] for i in numbers.update_window_dims)
    sizes = [1 if i in numbers.inserted_window_dims else next(given) for i in axes]
    return Window(eqn, sizes, [index], [*numbers.scatter_dims_to_operand_dims])


class Access:
    """A window at every step of a loop, as rows along `axis` and a place within their block.

    A start that is out of range for the array is as far out of range for the block. So the
    equation itself clamps, drops or fills, and its derivative does what it did.
    """

    def __init__(self, window: Window, corners: np.ndarray, axis: int) -> None:
        self.window, self._axis = window, axis
        eqn, sizes = window.eqn, window.sizes
        shape = eqn.invars[0].aval.shape
        inside = np.clip(corners, 0, np.subtract(shape, sizes))
        mode = eqn.params.get("mode")
        self._is_slice = mode is None
        within = inside.copy() if self._is_slice else corners.copy()
        within[:, axis] -= inside[:, axis]

        is_write = window.is_write
        is_outside = (corners != inside).any(1)
        # Such a write is dropped but its derivative is not, which rows cannot imitate.
        self.breaks_promise = is_write and mode == Mode.PROMISE_IN_BOUNDS and is_outside.any()
        is_skipped = is_outside & (mode == Mode.FILL_OR_DROP)
        # For each step, the rows that it touches, or -1 for none.
        self.rows = np.where(is_skipped[:, None], -1, inside[:, [axis]] + np.arange(sizes[axis]))

        self._block = (*shape[:axis], sizes[axis], *shape[axis + 1 :])
        matters = ~(is_skipped & is_write)  # nothing reads the rows of a dropped write
        is_whole = tuple(sizes) == self._block and not within[matters].any()
        self.overwrites = is_whole and is_write and eqn.params.get("update_jaxpr") is None
        # For each step, its indices within the block, unless it is simply all of the block.
        self.places: np.ndarray | None = None
        if not (
            is_whole and (self.overwrites or not is_write or eqn.primitive is lax.scatter_add_p)
        ):
            self.places = within if self._is_slice else within[:, window.axes]

    def read(self, rows: Sequence[Array], place: Array | None) -> Array:
        block, eqn = jnp.stack(rows, self._axis), self.window.eqn
        if place is None:
            return block.reshape(eqn.outvars[0].aval.shape)
        if self._is_slice:
            return lax.dynamic_slice(block, [*place], self.window.sizes)
        return apply(eqn, [block, self._index(place)])[0]

    def write(self, rows: Sequence[Array], place: Array | None, update: Array) -> list[Array]:
        """The rows after it. It needs none before it if it `overwrites`."""
        if place is None:
            block = jnp.reshape(update, self._block)
            block = block if self.overwrites else jnp.stack(rows, self._axis) + block
        elif self._is_slice:
            block = lax.dynamic_update_slice(jnp.stack(rows, self._axis), update, [*place])
        else:
            operands = [jnp.stack(rows, self._axis), self._index(place), update]
            (block,) = apply(self.window.eqn, operands)
        return [*jnp.moveaxis(block, self._axis, 0)]

    def _index(self, place: Array) -> Array:
        aval = self.window.indices[0].aval
        return place.astype(aval.dtype).reshape(aval.shape)
