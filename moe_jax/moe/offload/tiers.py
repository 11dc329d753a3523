"""Where the experts lie that are not in a slot, and how a running step copies one into its slot."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Int

from moe_jax.moe.experts import Gated
from moe_jax.moe.offload.disk import ExpertFiles

type Number = Int[Array, ""]

_NUMBER = jax.ShapeDtypeStruct((), jnp.int32)


@dataclasses.dataclass(frozen=True)
class Host:
    """A layer's experts in the host's pinned memory. XLA copies them, and no Python runs."""

    experts: Gated

    def prepare(self, needed: Int[Array, " experts"], guessed: Int[Array, " n"]) -> Number:
        """Announce this layer's missing experts in the order of their copies, and some that the next one may miss.

        Both are counted from this rank's first expert of this layer, and padded with -1. Returns 0, on which the copies
        must depend.
        """
        return jnp.int32(0)

    def copy(self, pool: Gated, slot: Number, expert: Number) -> Gated:
        def one(stack: Array) -> Array:
            stack = jax.device_put(stack, jax.memory.Space.Host)  # It is there, but with no mesh its type does not say.
            return jax.device_put(_row(stack, expert), jax.memory.Space.Device)

        return _with_row(pool, jax.tree.map(one, self.experts), slot)


@dataclasses.dataclass(frozen=True)
class Disk:
    """Experts in files, for a device whose memory the host cannot write. The page cache keeps as many as it can.

    Attributes:
        first: The number in `files` of this rank's first expert of this layer.
    """

    files: ExpertFiles
    device: Number
    first: Number

    def prepare(self, needed: Array, guessed: Array) -> Number:
        """As `Host.prepare`. A layer that misses nothing does not call the host."""
        files = self.files

        def start_reads(device: Any, first: Any, *lists: Any) -> np.int32:
            with files.noting_faults():
                start, reader = np.asarray(first).item(), files.readers[np.asarray(device).item()]
                reader.prepare(*([start + one for one in np.asarray(own).tolist() if one >= 0] for own in lists))
            return np.int32(0)

        def announce() -> Number:
            return self._call(start_reads, self.device, self.first, needed, guessed)

        return lax.cond(jnp.concatenate([needed, guessed]).max() >= 0, announce, lambda: jnp.int32(0))

    def _call(self, function: Any, *arrays: Array) -> Number:
        return io_callback(function, _NUMBER, *arrays)

    def copy(self, pool: Gated, slot: Number, expert: Number) -> Gated:
        files, (leaves, structure) = self.files, jax.tree.flatten(pool)
        rows = [jax.ShapeDtypeStruct((1, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]

        def take(device: Any, number: Any) -> list[np.ndarray]:
            with files.noting_faults(), files.readers[int(device)].taking(int(number)) as arrays:
                return [array[None].astype(row.dtype) for array, row in zip(arrays, rows, strict=True)]
            return [np.zeros(row.shape, row.dtype) for row in rows]

        taken = io_callback(take, rows, self.device, self.first + expert)
        return _with_row(pool, jax.tree.unflatten(structure, taken), slot)


class DiskOnCpu(Disk):
    """Experts in files, for a CPU, where the host writes straight into the pool."""

    def _call(self, function: Any, *arrays: Array) -> Number:
        return buffer_callback(lambda _, out, *given: np.asarray(out).fill(function(*given)), _NUMBER)(*arrays)

    def copy(self, pool: Gated, slot: Number, expert: Number) -> Gated:
        files, (leaves, structure) = self.files, jax.tree.flatten(pool)

        def take(context: Any, stacks: list[Any], *given: Any) -> None:
            device, number, slot = np.asarray(given[-1]).tolist()
            with files.noting_faults(), files.readers[device].taking(number) as arrays:
                for stack, array in zip(stacks, arrays, strict=True):
                    np.asarray(stack)[slot] = array

        like = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        in_place = buffer_callback(take, like, input_output_aliases={i: i for i in range(len(leaves))})
        return jax.tree.unflatten(structure, in_place(*leaves, jnp.stack([self.device, self.first + expert, slot])))


def _row(stack: Array, index: Number) -> Array:
    return lax.dynamic_slice_in_dim(stack, index, 1, allow_negative_indices=False)


def _with_row(pool: Gated, rows: Gated, slot: Number) -> Gated:
    def put(stack: Array, row: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(stack, row, slot, 0, allow_negative_indices=False)

    return jax.tree.map(put, pool, rows)


type Tier = Host | Disk
