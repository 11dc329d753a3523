"""A prompt's keys and values between instances, in a form that depends on neither's layout, manager or page size."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jaxtyping import Array

from moe_jax.engine.cache.pages import Cache, DeviceCache, on_ranks, put_rows, take_rows
from moe_jax.engine.generation import Generation
from moe_jax.kernels.paged_attention import Pages
from moe_jax.models.context import cached_heads
from moe_jax.models.decoder import Model
from moe_jax.sharding import hosts

CHUNK = 256  # Tokens. One size means one program.


class Order(NamedTuple):
    """What a prefill instance is asked for: all of a prompt but its last token, which decode runs for its logits."""

    tokens: list[int]
    cache_salt: str | None
    routed_experts: bool


@dataclasses.dataclass
class Handoff:
    """Attributes:
    windows_from: Windowed layers hold nothing before this position.
    chunks: Fields of `[layers, CHUNK, heads, lanes]` on one device. Only an instance's first host has them.
    routes: `[length, moe_layers, k]`, if they were asked for.
    """

    length: int
    windows_from: int
    chunks: list[Pages]
    routes: Any = None


def chunk_shapes(model: Model) -> Pages:
    rows, layers = model.config.state_of(0).fields, model.config.num_layers
    shapes: dict[str, Any] = {
        name: jax.ShapeDtypeStruct((layers, CHUNK, *row), model.runtime.dtype) for name, row in rows.items()
    }
    return Pages(**shapes)


class Courier:
    """Packs handoffs from one instance's cache, and unpacks them into it."""

    def __init__(self, model: Model, cache: DeviceCache) -> None:
        self._model, self._cache, self._shapes = model, cache, chunk_shapes(model)
        partition = cache.partition
        whole, rows, anywhere = partition.spec("tokens", "dense"), partition.spec(None, "tokens"), partition.spec()
        self._pack = on_ranks(partition, self._pack_locally, (whole, rows), anywhere)
        self._unpack = on_ranks(partition, self._unpack_locally, (whole, rows, anywhere), whole, donate=True)

    def pack(self, generation: Generation) -> Handoff:
        plan, length = self._cache.plan, generation.cached
        chunks = [
            hosts.in_turn(self._pack(self._cache.buffers, self._rows(generation, first, 0)))
            for first in range(0, length, CHUNK)
        ]
        windows_from = max(plan.first_page(group, length) for group in plan.groups) * plan.page_size
        return Handoff(length, windows_from, jax.tree.map(lambda x: x.addressable_data(0), chunks))

    def unpack(self, generation: Generation, hit: int) -> None:
        """Fill the pages from `hit` on. Those before it are shared, and already right."""
        handoff = generation.handoff
        for first in range(hit // CHUNK * CHUNK, handoff.length, CHUNK):
            chunk = self._spread(handoff.chunks[first // CHUNK] if handoff.chunks else None)
            self._cache.buffers = self._unpack(self._cache.buffers, self._rows(generation, first, hit), chunk)
        generation.windows_from = handoff.windows_from
        if handoff.routes is not None:
            generation.record_routes(0, np.asarray(handoff.routes))

    def warm_up(self) -> None:
        """Pack and unpack a chunk that has no rows."""
        partition = self._cache.partition
        nowhere = np.full((len(self._cache.plan.groups), partition.size("tokens") * CHUNK), -1, np.int32)
        rows = hosts.put(nowhere, partition.sharding(None, "tokens"))
        # With no mesh, unpacking commits new buffers to their device, and JAX compiles again for those.
        for _ in range(2):
            packed = hosts.in_turn(self._pack(self._cache.buffers, rows))
            chunk = self._spread(jax.tree.map(lambda x: x.addressable_data(0), packed))
            self._cache.buffers = hosts.in_turn(self._unpack(self._cache.buffers, rows, chunk))

    def _spread(self, chunk: Pages | None) -> Pages:
        """From one device of the first host to all of this instance's. The other hosts may give None."""
        partition = self._cache.partition
        if jax.process_count() == 1:
            return jax.device_put(chunk, partition.sharding() or partition.device)
        own = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), self._shapes) if chunk is None else chunk
        return hosts.put(multihost_utils.broadcast_one_to_all(jax.device_get(own)), partition.sharding())

    def _rows(self, generation: Generation, first: int, least: int) -> Array:
        """`[groups, ranks * CHUNK]`: the rows of a chunk's cached tokens on their own rank, and negative elsewhere."""
        size, partition = self._cache.plan.page_size, self._cache.partition
        rows = np.full((len(generation.pages), partition.size("tokens"), CHUNK), -1, np.int32)
        position = np.arange(max(first, least), min(first + CHUNK, generation.cached))
        for group, pages in enumerate(generation.pages):
            rows[group, generation.rank, position - first] = np.array(pages)[position // size] * size + position % size
        return hosts.put(rows.reshape(len(rows), -1), partition.sharding(None, "tokens"))

    def _pack_locally(self, cache: Cache, rows: Array) -> Pages:
        partition, groups = self._cache.partition, self._cache.plan.groups
        order = np.argsort([layer for group in groups for layer in group.layers])

        def whole(like: Any, *by_group: Array) -> Array:
            x = lax.psum(jnp.concatenate(by_group)[order], partition.axes("tokens"))  # Other ranks add zeros.
            x = lax.all_gather(x, partition.axes("dense"), axis=2, tiled=True)
            return x[:, :, :: x.shape[2] // like.shape[2]]

        return jax.tree.map(whole, self._shapes, *(take_rows(cache, own) for own in rows))

    def _unpack_locally(self, cache: Cache, rows: Array, chunk: Pages) -> Cache:
        partition = self._cache.partition

        def own_heads(x: Array) -> Array:
            heads = cached_heads(x.shape[2], self._model.runtime)
            count = heads // partition.size("dense")
            return lax.dynamic_slice_in_dim(
                jnp.repeat(x, heads // x.shape[2], 2), partition.rank("dense") * count, count, 2
            )

        chunk = jax.tree.map(own_heads, chunk)
        for group, own in zip(self._cache.plan.groups, rows, strict=True):
            cache = put_rows(cache, own, jax.tree.map(lambda x, layers=group.layers: x[np.array(layers)], chunk))
        return cache
