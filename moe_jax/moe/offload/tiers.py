"""Where the experts lie that are not in a slot, and how a running step copies one into its slot."""

import dataclasses
import functools
from collections.abc import Callable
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

    def copy(self, pool: Gated, slot_of: Int[Array, " experts"]) -> Gated:
        """Put into the pool each expert whose slot is not -1."""

        def row(expert: Number, stack: Array) -> Array:
            stack = jax.device_put(stack, jax.memory.Space.Host)  # It is there, but with no mesh its type does not say.
            taken = lax.dynamic_slice_in_dim(stack, expert, 1, allow_negative_indices=False)
            return jax.device_put(taken, jax.memory.Space.Device)

        return _one_by_one(pool, slot_of, lambda expert: jax.tree.map(functools.partial(row, expert), self.experts))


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

    def copy(self, pool: Gated, slot_of: Array) -> Gated:
        files, (leaves, structure) = self.files, jax.tree.flatten(pool)
        like = [jax.ShapeDtypeStruct((1, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]

        def take(device: Any, expert: Any) -> list[np.ndarray]:
            rows = [np.zeros(row.shape, row.dtype) for row in like]
            with files.noting_faults():
                files.readers[int(device)].take([int(expert)], lambda _, arrays: _write(rows, 0, arrays))
            return rows

        def rows_of(expert: Number) -> Gated:
            return jax.tree.unflatten(structure, io_callback(take, like, self.device, self.first + expert))

        return _one_by_one(pool, slot_of, rows_of)


class DiskOnCpu(Disk):
    """Experts in files, for a CPU, where the host writes straight into the pool."""

    def _call(self, function: Any, *arrays: Array) -> Number:
        return buffer_callback(lambda _, out, *given: np.asarray(out).fill(function(*given)), _NUMBER)(*arrays)

    def copy(self, pool: Gated, slot_of: Array) -> Gated:
        files, (leaves, structure) = self.files, jax.tree.flatten(pool)

        def take(context: Any, out: list[Any], *given: Any) -> None:
            with files.noting_faults():
                (device, first, *slots), stacks = np.asarray(given[-1]).tolist(), list(map(np.asarray, out))
                wanted = {first + expert: slot for expert, slot in enumerate(slots) if slot >= 0}
                files.readers[device].take(list(wanted), lambda expert, arrays: _write(stacks, wanted[expert], arrays))

        like = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        in_place = buffer_callback(take, like, input_output_aliases={i: i for i in range(len(leaves))})
        request = jnp.concatenate([jnp.stack([self.device, self.first]), slot_of])
        # A loop of one turn or none, since XLA may copy what passes through a conditional.
        turns = (slot_of >= 0).any().astype(jnp.int32)
        return jax.tree.unflatten(structure, lax.fori_loop(0, turns, lambda _, own: in_place(*own, request), leaves))


def _write(stacks: list[np.ndarray], slot: int, arrays: list[np.ndarray]) -> None:
    for stack, array in zip(stacks, arrays, strict=True):
        stack[slot] = array


def _one_by_one(pool: Gated, slot_of: Int[Array, " experts"], rows_of: Callable[[Number], Gated]) -> Gated:
    def put(slot: Number, stack: Array, row: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(stack, row, slot, 0, allow_negative_indices=False)

    def copy_one(index: Number, pool: Gated) -> Gated:
        expert = (numbers > index).argmax().astype(jnp.int32)
        return jax.tree.map(functools.partial(put, slot_of[expert]), pool, rows_of(expert))

    numbers = jnp.cumsum(slot_of >= 0)
    return lax.fori_loop(0, numbers[-1], copy_one, pool)


type Tier = Host | Disk
