"""KV transfer: a prompt's keys, values and states, in a form independent of layout, cache manager and page size."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jaxtyping import Array

from moe_jax.engine.cache.manager import PagedSequence
from moe_jax.engine.cache.pages import Cache, DeviceCache, put_rows, take_rows
from moe_jax.engine.cache.plan import CachePlan
from moe_jax.engine.runner.tables import on_ranks
from moe_jax.kernels.paged_attention import Pages
from moe_jax.kernels.pairing import take
from moe_jax.models.decoder import Model
from moe_jax.models.mixers.state import CacheRow, PagedState, cached_heads, own_rows
from moe_jax.moe.runtime import Runtime
from moe_jax.sharding import Partition, hosts

CHUNK = 256  # Tokens per transferred chunk. A fixed size means one compiled program.

type Chunk = list[Pages]
type States = list[dict[str, Any]]  # One sequence's arrays, for each layer that has a `SequenceState`.


class PrefillOrder(NamedTuple):
    """A request to prefill all of a prompt but its last token, which the decode instance runs to get logits.

    `last_token` is sent too, because an MTP draft layer's last cached row depends on it.
    """

    tokens: list[int]
    last_token: int
    cache_salt: str | None
    routed_experts: bool


@dataclasses.dataclass
class Handoff:
    """The KV cache of a prompt's first `length` tokens, on its way from a prefill instance to the decode instance.

    Attributes:
        windows_from: Sliding-window layers hold no data before this position.
        chunks: Keys and values, shaped by `chunk_shapes`, on one device. Empty on a decode instance's other hosts.
        routes: The routed experts, `[length, moe_layers, k]`, if they were asked for.
        states: The linear-attention states after the last token, on the same device as `chunks`.
    """

    length: int
    windows_from: int
    chunks: list[Chunk]
    routes: Any = None
    states: States = dataclasses.field(default_factory=list)


def _places_by_format(plan: CachePlan) -> dict[PagedState, list[tuple[int, int]]]:
    """For each of the layers' own formats, the group and the buffer of each layer that has it, in layer order."""
    places = {layer: (g, j) for g, group in enumerate(plan.groups) for j, layer in enumerate(group.layers)}
    found: dict[PagedState, list[tuple[int, int]]] = {}
    for layer, format in plan.own_formats:
        found.setdefault(format, []).append(places[layer])
    return found


def chunk_shapes(runtime: Runtime, plan: CachePlan) -> Chunk:
    """Return a chunk's shapes: for each format, fields of `[layers, CHUNK, heads, head_dim]`, in layer order."""

    def shapes(format: PagedState, layers: int) -> Pages:
        fields: dict[str, Any] = {
            name: jax.ShapeDtypeStruct((layers, CHUNK, *row.by_token()[:2]), format.dtype or runtime.dtype)
            for name, row in format.fields.items()
        }
        return Pages(**fields)

    return [shapes(format, len(places)) for format, places in _places_by_format(plan).items()]


class KVTransfer:
    """Packs handoffs from one instance's cache, and unpacks them into it."""

    def __init__(self, model: Model, cache: DeviceCache) -> None:
        self._cache, self.shapes = cache, chunk_shapes(model.runtime, cache.plan)
        partition = cache.partition
        whole, rows, anywhere = partition.spec("tokens", "dense"), partition.spec(None, "tokens"), partition.spec()
        pack = functools.partial(_pack_locally, model.runtime, cache.plan)
        unpack = functools.partial(_unpack_locally, model.runtime, cache.plan)
        self.state_shapes: States = [state.arrays for _, state in cache.plan.sequence_states]
        self._pack = on_ranks(partition, pack, (whole, rows), anywhere)
        self._unpack = on_ranks(partition, unpack, (whole, rows, anywhere), whole, donate=1)
        slots = partition.spec("tokens")
        get = functools.partial(_pack_states, partition, self.state_shapes)
        put = functools.partial(_unpack_states, partition)
        self._pack_states = on_ranks(partition, get, (whole, slots), anywhere)
        self._unpack_states = on_ranks(partition, put, (whole, slots, anywhere), whole, donate=1)

    def pack(self, sequence: PagedSequence, rank: int, length: int) -> Handoff:
        plan = self._cache.plan
        chunks = [
            hosts.in_turn(self._pack(self._cache.buffers, self._rows(sequence, rank, first, range(length))))
            for first in range(0, length, CHUNK)
        ]
        windows_from = max(plan.first_page(group, length) for group in plan.groups) * plan.page_size
        return Handoff(length, windows_from, _on_one_device(chunks), states=self._take_states(rank, sequence.slot))

    def unpack(self, handoff: Handoff, sequence: PagedSequence, rank: int, hit: int) -> None:
        """Write a handoff into a sequence's pages from token `hit` on. Earlier pages came from the prefix cache."""
        for first in range(hit // CHUNK * CHUNK, handoff.length, CHUNK):
            chunk = self._spread(handoff.chunks[first // CHUNK] if handoff.chunks else None, self.shapes)
            rows = self._rows(sequence, rank, first, range(hit, handoff.length))
            self._cache.buffers = self._unpack(self._cache.buffers, rows, chunk)
        self._put_states(rank, sequence.slot, handoff.states or None)

    def warm_up(self) -> None:
        """Compile the transfer programs, by packing and unpacking a chunk that has no rows."""
        partition = self._cache.partition
        nowhere = np.full((len(self._cache.plan.groups), partition.size("tokens") * CHUNK), -1, np.int32)
        rows = hosts.put(nowhere, partition.sharding(None, "tokens"))
        # With no mesh, unpacking commits new buffers to their device, and JAX compiles again for those.
        for _ in range(2):
            packed = hosts.in_turn(self._pack(self._cache.buffers, rows))
            chunk = self._spread(_on_one_device(packed), self.shapes)
            self._cache.buffers = hosts.in_turn(self._unpack(self._cache.buffers, rows, chunk))
            self._put_states(0, -1, self._take_states(0, -1))

    def _take_states(self, rank: int, slot: int) -> States:
        if not self.state_shapes:
            return []
        pools = self._cache.buffers[self._cache.plan.num_buffers :]
        return _on_one_device(hosts.in_turn(self._pack_states(pools, self._slots(rank, slot))))

    def _put_states(self, rank: int, slot: int, states: States | None) -> None:
        if self.state_shapes:
            buffers, first = self._cache.buffers, self._cache.plan.num_buffers
            new = self._unpack_states(buffers[first:], self._slots(rank, slot), self._spread(states, self.state_shapes))
            self._cache.buffers = buffers[:first] + new

    def _slots(self, rank: int, slot: int) -> Array:
        """Return an array with an entry for each rank: `slot` for `rank`, and -1 for the others."""
        partition = self._cache.partition
        slots = np.where(np.arange(partition.size("tokens")) == rank, slot, -1).astype(np.int32)
        return hosts.put(slots, partition.sharding("tokens"))

    def _spread(self, arrays: Any, shapes: Any) -> Any:
        """Replicate arrays from the first host to all of this instance's devices. Other hosts may pass None."""
        partition = self._cache.partition
        if jax.process_count() == 1:
            return jax.device_put(arrays, partition.sharding() or partition.device)
        own = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes) if arrays is None else arrays
        return hosts.put(multihost_utils.broadcast_one_to_all(jax.device_get(own)), partition.sharding())

    def _rows(self, sequence: PagedSequence, rank: int, first: int, wanted: range) -> Array:
        """`[groups, ranks * CHUNK]`: the rows of a chunk's `wanted` tokens on their own rank; negative elsewhere."""
        size, partition = self._cache.plan.page_size, self._cache.partition
        rows = np.full((len(sequence.pages), partition.size("tokens"), CHUNK), -1, np.int32)
        position = np.arange(max(first, wanted.start), min(first + CHUNK, wanted.stop))
        for group, pages in enumerate(sequence.pages):
            rows[group, rank, position - first] = np.array(pages)[position // size] * size + position % size
        return hosts.put(rows.reshape(len(rows), -1), partition.sharding(None, "tokens"))


def _on_one_device(replicated: Any) -> Any:
    return jax.tree.map(lambda x: x.addressable_data(0), replicated)


def _pack_states(partition: Partition, shapes: States, pools: States, slot: Array) -> States:
    def whole(pool: Array, like: Any) -> Array:
        own_heads = lax.psum(take(pool, slot[0]), partition.axes("tokens"))  # Other ranks add zeros.
        heads = lax.all_gather(own_heads, partition.axes("dense"), tiled=True)
        return heads[:: len(heads) // like.shape[0]]

    return jax.tree.map(whole, pools, shapes)


def _unpack_states(partition: Partition, pools: States, slot: Array, states: States) -> States:
    def put(pool: Array, state: Array) -> Array:
        repeated = jnp.repeat(state, pool.shape[1] * partition.size("dense") // len(state), 0)
        own_heads = lax.dynamic_slice_in_dim(repeated, partition.rank("dense") * pool.shape[1], pool.shape[1])
        return pool.at[slot[0]].set(own_heads, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(put, pools, states)


def _own_view(runtime: Runtime, plan: CachePlan, row: CacheRow, buffer: Array, rows: Array) -> tuple[Array, Array]:
    """A rank's buffer in rows of a layer's own shape, and where its tokens' `rows` are then."""
    own = buffer.reshape(-1, cached_heads(row.heads, runtime) // runtime.partition.size("dense"), row.lanes)
    return own, own_rows(rows, len(own) // len(buffer), plan.page_size)


def _pack_locally(runtime: Runtime, plan: CachePlan, cache: Cache, rows: Array) -> Chunk:
    partition = runtime.partition

    def whole(name: str, row: CacheRow, places: list[tuple[int, int]]) -> Any:
        views = (_own_view(runtime, plan, row, getattr(cache[j], name), rows[g]) for g, j in places)
        own = jnp.stack([take_rows(plan, *view) for view in views])
        # XLA would widen FP8 to add it.
        x = own.view(jnp.uint8) if own.dtype.itemsize == 1 else own
        x = lax.psum(x, partition.axes("tokens"))  # Other ranks add zeros.
        x = lax.all_gather(x, partition.axes("dense"), axis=2, tiled=True)
        return x[:, :, :: x.shape[2] // row.heads].view(own.dtype)

    return [
        Pages(**{name: whole(name, row, places) for name, row in format.fields.items()})
        for format, places in _places_by_format(plan).items()
    ]


def _unpack_locally(runtime: Runtime, plan: CachePlan, cache: Cache, rows: Array, chunk: Chunk) -> Cache:
    partition, cache = runtime.partition, list(cache)

    def own_heads(x: Array) -> Array:
        heads = cached_heads(x.shape[2], runtime)
        count = heads // partition.size("dense")
        repeated = jnp.repeat(x, heads // x.shape[2], 2)
        return lax.dynamic_slice_in_dim(repeated, partition.rank("dense") * count, count, 2)

    for (format, places), pages in zip(_places_by_format(plan).items(), chunk, strict=True):
        for name, row in format.fields.items():
            for (g, j), values in zip(places, own_heads(getattr(pages, name)), strict=True):
                buffer = getattr(cache[j], name)
                written = put_rows(plan, runtime.kernels, *_own_view(runtime, plan, row, buffer, rows[g]), values)
                cache[j] = cache[j]._replace(**{name: written.reshape(buffer.shape)})
    return cache
