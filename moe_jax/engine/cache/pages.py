"""The KV cache's device buffers, and copies between them and the host. A row holds one token of one layer."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from moe_jax.checkpoint.memory import free_host_memory
from moe_jax.engine.cache.manager import CacheManager
from moe_jax.engine.cache.plan import CachePlan, slot_bytes
from moe_jax.engine.config import MAX_CACHE_ROWS
from moe_jax.engine.runner.tables import on_ranks
from moe_jax.engine.stats import Stats
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.cache_write import Heads, write_cache
from moe_jax.kernels.paged_attention import Pages
from moe_jax.kernels.paged_attention.batch import FP8
from moe_jax.kernels.pairing import take
from moe_jax.models.decoder import Model
from moe_jax.models.mixers.state import PagedState, cached_heads
from moe_jax.sharding import Partition, hosts

# The paged buffers of a `CachePlan`, then a dict of arrays for each of its `sequence_states`. Those
# arrays have a row for each batch slot and each snapshot.
type Cache = list[Any]

GROWTH_SHARE = 0.8  # Of the free memory, the most that a growing pool takes. The steps need the rest.
_BATCH = 8  # Pages that each rank moves per call. A fixed size means one compiled program in each direction.


def stack_shapes(model: Model, plan: CachePlan, *, by_token: bool = False) -> list[Pages]:
    """The shapes of one buffer of each stack, or with `by_token`, as `_take_stacks` would give all of it."""
    runtime = model.runtime
    tokens = runtime.partition.size("tokens") * plan.num_pages * plan.page_size
    sharding = runtime.partition.sharding("tokens", "dense")

    def shapes(format: PagedState) -> Pages:
        dtype = format.dtype or runtime.dtype
        rows = {name: row.by_token() if by_token else row for name, row in format.fields.items()}
        fields: dict[str, Any] = {
            name: jax.ShapeDtypeStruct((tokens // pool, cached_heads(heads, runtime), lanes), dtype, sharding=sharding)
            for name, (heads, lanes, pool) in rows.items()
        }
        return Pages(**fields)

    return [shapes(stack.format) for stack in plan.stacks]


def cache_shapes(model: Model, plan: CachePlan) -> Cache:
    partition = model.runtime.partition
    slots = partition.size("tokens") * (plan.num_slots + plan.num_snapshots)

    def pool(one: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = slots, cached_heads(one.shape[0], model.runtime), *one.shape[1:]
        return jax.ShapeDtypeStruct(shape, one.dtype, sharding=partition.sharding("tokens", "dense"))

    pages = [own for stack, own in zip(plan.stacks, stack_shapes(model, plan), strict=True) for _ in stack.buffers]
    return pages + [jax.tree.map(pool, state.arrays) for _, state in plan.sequence_states]


def page_bytes(model: Model, plan: CachePlan) -> int:
    """Return the bytes of one page, summed over the TP devices of a DP rank."""
    return plan.page_size * sum(
        len(stack.buffers) * math.prod(leaf.shape[1:]) * leaf.dtype.itemsize
        for stack, shapes in zip(plan.stacks, stack_shapes(model, plan, by_token=True), strict=True)
        for leaf in jax.tree.leaves(shapes)
    )


def free_bytes(partition: Partition) -> int:
    """Return the free memory of the fullest device on any host. Simulated CPU devices share their host's memory."""
    devices = partition.local_devices
    if stats := [found for device in devices if (found := device.memory_stats())]:
        free = min(found["bytes_limit"] - found["bytes_in_use"] for found in stats)
    else:
        free = free_host_memory() // len(devices)
    return min(hosts.gather(free))


def tokens_that_fit(model: Model, plan: CachePlan, free: int, share: float = GROWTH_SHARE) -> int:
    """Return the `kv_cache.max_tokens` that fills `share` of `free` bytes, less the linear-attention states."""
    room = int(share * max(0, free - slot_bytes(plan, model.runtime)))
    block = page_bytes(model, plan) * len(plan.groups) // model.runtime.partition.size("dense")
    return min(room // block * plan.page_size, MAX_CACHE_ROWS // len(plan.groups))


def _pieces(buffer: Array, rows: Int[Array, " rows"], pool: int) -> Any:
    """For a buffer that has a row for each `pool` tokens: each token's share of its row, as `[rows, lanes, heads]`."""
    lanes = -(-buffer.shape[2] // pool)
    return buffer.at[rows[:, None] // pool, :, rows[:, None] % pool * lanes + jnp.arange(lanes)]


def _pools(plan: CachePlan, buffer: Array) -> int:
    """The tokens that one row of a rank's buffer stands for."""
    return max(1, plan.num_pages * plan.page_size // len(buffer))


def take_rows(plan: CachePlan, buffer: Array, rows: Int[Array, " rows"]) -> Array:
    """Gather a rank's rows as `[rows, heads, lanes]`, with zeros for negative ones.

    A row that stands for several tokens is shared out among them, so that it travels as any other does.
    """
    if (pool := _pools(plan, buffer)) == 1:
        return take(buffer, rows)
    return _pieces(buffer, rows, pool).get(mode="fill", fill_value=0, wrap_negative_indices=False).swapaxes(1, 2)


def put_rows(plan: CachePlan, kernels: Kernels, buffer: Array, rows: Int[Array, " rows"], values: Array) -> Array:
    """The reverse of `take_rows`."""
    if (pool := _pools(plan, buffer)) > 1:
        return _pieces(buffer, rows, pool).set(values.swapaxes(1, 2), mode="drop", wrap_negative_indices=False)
    # On a CPU, XLA's scatter would widen and narrow the whole buffer. The GPU's kernel takes no FP8 input.
    if buffer.dtype == FP8 and kernels.on_cpu and not kernels.target.interpret:
        return write_cache([Heads(values, cache=buffer)], jnp.zeros_like(rows), rows, kernels)[0]
    return buffer.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def _take_stacks(plan: CachePlan, cache: Cache, rows: Int[Array, " rows"]) -> list[Pages]:
    """Gather each stack's rows as `[buffers, rows, heads, lanes]`. Use under `shard_map`."""

    def stacked(*buffers: Array) -> Array:
        return jnp.stack([take_rows(plan, buffer, rows) for buffer in buffers])

    return [jax.tree.map(stacked, *(cache[j] for j in stack.buffers)) for stack in plan.stacks]


def _put_stacks(plan: CachePlan, kernels: Kernels, cache: Cache, rows: Int[Array, " rows"], data: list[Pages]) -> Cache:
    def put(i: int, buffer: Array, values: Array) -> Array:
        return put_rows(plan, kernels, buffer, rows, values[i])

    pages = [
        jax.tree.map(functools.partial(put, i), cache[j], own)
        for stack, own in zip(plan.stacks, data, strict=True)
        for i, j in enumerate(stack.buffers)
    ]
    return pages + cache[plan.num_buffers :]


def _copy_state(plan: CachePlan, cache: Cache, rows: Int[Array, " 2"]) -> Cache:
    """Copy every linear-attention state from row `rows[0]` to row `rows[1]`. Use under `shard_map`."""
    states = jax.tree.map(lambda pool: pool.at[rows[1]].set(pool[rows[0]]), cache[plan.num_buffers :])
    return cache[: plan.num_buffers] + states


class DeviceCache:
    """The KV cache's buffers on the devices. A page's bytes are only the shards that this host's devices hold."""

    def __init__(self, model: Model, plan: CachePlan) -> None:
        self.plan, self._shapes = plan, stack_shapes(model, plan, by_token=True)
        self.partition = partition = model.runtime.partition
        whole, rows = partition.spec("tokens", "dense"), partition.spec("tokens")
        some = partition.spec(None, "tokens", "dense")
        kernels, sharding = model.runtime.kernels, partition.sharding("tokens", "dense")
        self._take = on_ranks(partition, functools.partial(_take_stacks, plan), (whole, rows), some)
        put = functools.partial(_put_stacks, plan, kernels)
        self._put = on_ranks(partition, put, (whole, rows, some), whole, donate=1)
        self._copy = on_ranks(partition, functools.partial(_copy_state, plan), (whole, rows), whole, donate=1)

        def empty(like: Any) -> Array:
            return kernels.empty(sharding.shard_shape(like.shape) if sharding else like.shape, like.dtype)

        allocator = functools.cache(lambda like: on_ranks(partition, functools.partial(empty, like), (), whole))
        self._allocators = jax.tree.map(allocator, cache_shapes(model, plan))

    @functools.cached_property
    def buffers(self) -> Cache:
        """The buffers, allocated on first use. They are uninitialised, since only rows that were written are read."""
        return jax.tree.map(lambda allocate: allocate(), self._allocators)

    def read(self, pages: Sequence[Sequence[int]]) -> Callable[[], list[list[bytes]]]:
        """Start copying some pages of each rank to the host. The function that is returned waits for them."""
        parts = [self._start_copies(self._take(self.buffers, rows)) for rows in self._batches(pages)]

        def page(rank: int, i: int) -> bytes:
            rows = self._rows_of(i % _BATCH)
            return b"".join(np.asarray(data)[:, rows].tobytes() for owner, data in parts[i // _BATCH] if owner == rank)

        return functools.cache(lambda: [[page(rank, i) for i in range(len(own))] for rank, own in enumerate(pages)])

    def write(self, pages: Sequence[dict[int, bytes]]) -> None:
        """Write pages to the devices. Each rank has a mapping from a page to the bytes that `read` returned."""
        streams = [[memoryview(data) for data in own.values()] for own in pages]
        for number, rows in enumerate(self._batches([list(own) for own in pages])):
            data = [
                jax.tree.map(functools.partial(self._assemble, streams, number * _BATCH, len(stack.buffers)), shapes)
                for stack, shapes in zip(self.plan.stacks, self._shapes, strict=True)
            ]
            self.buffers = self._put(self.buffers, rows, data)

    def copy_states(self, copies: Sequence[Sequence[tuple[int, int]]]) -> None:
        """Copy linear-attention states. Each rank has a list of (source row, target row), carried out in order."""
        for pairs in itertools.zip_longest(*copies, fillvalue=(0, 0)):
            rows = hosts.put(np.array(pairs, np.int32).ravel(), self.partition.sharding("tokens"))
            self.buffers = self._copy(self.buffers, rows)

    def _assemble(self, streams: list[list[memoryview]], first: int, buffers: int, like: Any) -> Array:
        """Build a batch's device array for one field of one stack, consuming the front of each page's bytes."""
        alone = jax.sharding.make_single_device_sharding(self.partition.device)
        sharding = self.partition.sharding(None, "tokens", "dense") or alone
        shape = (buffers, len(streams) * _BATCH * self.plan.page_size, *like.shape[1:])
        arrays, indices = [], sharding.addressable_devices_indices_map(shape)
        for device in sorted(indices, key=lambda device: device.id):
            own, shard = streams[self._rank_of(indices[device])], np.zeros(sharding.shard_shape(shape), like.dtype)
            for i in range(first, min(first + _BATCH, len(own))):
                target = shard[:, self._rows_of(i - first)]
                target[...] = np.frombuffer(own[i], like.dtype, target.size).reshape(target.shape)
                own[i] = own[i][target.nbytes :]
            arrays.append(jax.device_put(shard, device))
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays)

    def _start_copies(self, batch: list[Pages]) -> list[tuple[int, Array]]:
        """Start copying a batch's shards to the host. Returns each with its rank, by field and then by device."""
        return [
            (self._rank_of(shard.index), jax.copy_to_host_async(shard.data))
            for leaf in jax.tree.leaves(batch)
            for shard in sorted(leaf.addressable_shards, key=lambda shard: shard.device.id)
        ]

    def _rank_of(self, index: Any) -> int:
        return (index[1].start or 0) // (_BATCH * self.plan.page_size)

    def _rows_of(self, i: int) -> slice:
        return slice(i * self.plan.page_size, (i + 1) * self.plan.page_size)

    def _batches(self, pages: Sequence[Sequence[int]]) -> list[Array]:
        table = np.full((len(pages), -(-max(map(len, pages)) // _BATCH) * _BATCH), -1, np.int32)
        for rank, own in enumerate(pages):
            table[rank, : len(own)] = own
        size, sharding = self.plan.page_size, self.partition.sharding("tokens")
        rows = table[..., None] * size + np.arange(size, dtype=np.int32)  # Negative for -1.
        return [hosts.put(rows[:, i : i + _BATCH].ravel(), sharding) for i in range(0, table.shape[1], _BATCH)]


def move_pages(
    managers: Sequence[CacheManager], cache: DeviceCache, stats: Stats
) -> tuple[list[list[int]], Callable[[], None]]:
    """Move the queued pages. Returns each rank's pages that were lost, and a function that stores the evicted ones.

    Call that function after launching the step, so that the host waits for the copies while the device is busy.
    """
    outgoing, incoming = [manager.outgoing for manager in managers], [manager.incoming for manager in managers]
    if not any(outgoing) and not any(incoming):
        return [[] for _ in managers], lambda: None
    for manager in managers:
        manager.outgoing, manager.incoming = {}, {}
    wait = cache.read([[page for page, _ in own.values()] for own in outgoing])

    arrived: list[dict[int, bytes]] = []
    lost: list[list[int]] = []
    for rank, (manager, leaving, coming) in enumerate(zip(managers, outgoing, incoming, strict=True)):
        assert manager.tiers is not None
        evicted = dict(zip(leaving, wait()[rank], strict=True)) if leaving.keys() & coming.keys() else {}
        from_disk = sum(manager.tiers.on_disk(entry) for entry in coming.keys() - evicted.keys())
        stats.pages_from_disk += from_disk
        stats.pages_from_host += len(coming) - from_disk
        found = {
            page: evicted[entry] if entry in evicted else manager.tiers.take(entry) for entry, page in coming.items()
        }
        arrived.append({page: data for page, data in found.items() if data is not None})
        lost.append([page for page, data in found.items() if data is None])
    if any(incoming):
        cache.write(arrived)
        lost = [sorted(set().union(*by_host)) for by_host in zip(*hosts.gather(lost), strict=True)]
        stats.pages_lost += sum(map(len, lost))

    def store() -> None:
        for manager, leaving, coming, contents in zip(managers, outgoing, incoming, wait(), strict=True):
            assert manager.tiers is not None
            for (entry, (_, routes)), data in zip(leaving.items(), contents, strict=True):
                if entry not in coming:
                    manager.tiers.put(entry, data, routes)

    return lost, store
