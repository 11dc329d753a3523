"""`OffloadedMoE`: an MoE layer that finds its experts in a cache, which all the layers of a model share.

A layer's experts run in waves: first those that are in a slot, while the others are being read, and then the others, a
few at a time. All of an expert's rows are in one wave, and a token's results are summed only after the last. So each
expert is read once, and the output has the bits of the resident layer's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from moe_jax.errors import MoEJaxError
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.grouped_matmul.mlp import ExpertKernels, expert_rows, unfused_rows
from moe_jax.kernels.pairing import Pairing, Tiles, take
from moe_jax.moe import exchange_choice
from moe_jax.moe.exchange import RoutedTokens
from moe_jax.moe.experts import Gated, add_other_parts, choose_kernels, is_reordered, own_ids, projections, routed_input
from moe_jax.moe.layer import MoE, MoEAux, count_by_rank
from moe_jax.moe.offload import tiers
from moe_jax.moe.offload.directory import Directory
from moe_jax.moe.offload.disk import ExpertFiles
from moe_jax.moe.replicas import count_tokens
from moe_jax.moe.routing import routes_to_take
from moe_jax.moe.runtime import plan_chunks, scan_chunks
from moe_jax.moe.weights import specs_in_use, summary, values_of
from moe_jax.quant.packed import expand

_WAVE = 16  # The most experts that are brought in at once. A prompt passes through so many slots, and spares the rest.


type State = tuple[Gated, Directory]  # What one layer changes on one device.


class ExpertCache(NamedTuple):
    """The cache on the devices. The first axis of every array has a share for each device."""

    pools: tuple[Gated, ...]
    directory: Directory


@dataclasses.dataclass(frozen=True)
class OffloadPlan:
    """The shape of each device's cache. Layers whose experts are stored alike share a pool of slots.

    Attributes:
        experts: For each pool, the shapes of one expert's arrays.
        slots: For each pool, how many experts it holds.
        pool_of: For each MoE layer, its pool.
        held: The experts of each layer that a device computes.
        files: Where the experts are read from. None if they lie in the host's memory.
    """

    experts: tuple[Gated, ...]
    slots: tuple[int, ...]
    pool_of: tuple[int, ...]
    held: int
    files: ExpertFiles | None = None

    @functools.cached_property
    def expert_bytes(self) -> np.ndarray:
        """The size of an expert in each pool."""
        return np.array([sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(one)) for one in self.experts])

    @functools.cached_property
    def layer_bytes(self) -> np.ndarray:
        """The size of an expert in each layer."""
        return self.expert_bytes[list(self.pool_of)]

    @property
    def size(self) -> int:
        return int(self.expert_bytes @ self.slots)

    def empty(self, kernels: Kernels) -> ExpertCache:
        """One device's cache, with no expert in it."""
        pools = tuple(
            jax.tree.map(lambda x, count=count: kernels.empty((count, *x.shape), x.dtype), expert)
            for expert, count in zip(self.experts, self.slots, strict=True)
        )
        return ExpertCache(pools, Directory.empty(len(self.pool_of), self.held))


class OffloadedMoE(MoE):
    """The layer that takes the place of a resident one in an engine's model. It runs only in that engine's steps."""

    def __init__(self, layer: MoE, plan: OffloadPlan, pool: int) -> None:
        self.config, self.runtime, self.plan, self.pool = layer.config, layer.runtime, plan, pool
        self.router, self.shared_experts, self.shared_gate = layer.router, layer.shared_experts, layer.shared_gate
        self.latent, self.slots, self.on_host = layer.latent, None, layer.experts if plan.files is None else None

    def check_resident(self) -> None:
        raise MoEJaxError(
            "This model's experts are behind an engine's expert_cache, so it can only generate with that engine. To "
            "call, train, change or save a model, get it from moe_jax.load."
        )

    def __call__(self, *args: Any, **options: Any) -> Any:
        self.check_resident()

    def __repr__(self) -> str:
        return summary(self, config=self.config, layout=self.layout)

    __str__ = __repr__

    def through(
        self,
        cache: ExpertCache,
        x: Float[Array, "tokens hidden"],
        real: Bool[Array, " tokens"],
        routed_experts: Int[Array, "tokens k"] | None,
        router_input: Float[Array, "tokens hidden"] | None,
        guess: Callable[[], Int[Array, "tokens k"]] | None,
    ) -> tuple[Float[Array, "tokens hidden"], MoEAux, ExpertCache]:
        """The layer's output and routing, and the cache after it. `guess` gives the next layer's likely experts."""
        config, runtime, partition = self.config, self.runtime, self.runtime.partition
        router: Any = self.router
        routing = router(x if router_input is None else router_input, mask=real)
        routes = routes_to_take(config, routing, routed_experts, real, router)
        # A rank does not see the guesses for others' tokens, and a step of many tokens needs most experts anyway.
        is_small = len(x) * config.top_k <= partition.size("tokens") * config.num_experts
        reads_ahead = self.plan.files is not None and partition.size("senders") == 1 and is_small
        guessed = guess() if guess and reads_ahead else None

        def on_rank(own: tuple, state: State, guessed: Array | None, *rows: Array) -> tuple:
            on_host, dense = own
            chunks = plan_chunks(len(rows[0]), runtime)
            load = exchange_choice.Load.of(config, chunks.tokens, config.num_experts, x.dtype, runtime.activations)
            exchange, tier = exchange_choice.choose(runtime, load), self._tier(on_host, state[1])

            def one_chunk(state: State, x: Array, real: Array, ids: Array, weights: Array) -> tuple[State, Array]:
                received, receipt = exchange.dispatch(RoutedTokens(routed_input(x, real, dense, runtime), ids, weights))
                state, y = self._run_experts(tier, state, received, guessed, x.dtype, exchange.peers is not None)
                y = add_other_parts(exchange.combine(y, receipt), x, real, dense, config, runtime)
                return state, y

            (pool, directory), y = scan_chunks(one_chunk, chunks, state, *rows)
            return (pool, directory.at_next_layer()), y

        variables = None if self.on_host is None else projections(self.on_host), self.dense_parts()
        devices, tokens = partition.spec("devices"), partition.spec("tokens")
        specs = specs_in_use(variables, partition), devices, *[tokens] * 5
        run = partition.per_rank(on_rank, specs, (devices, tokens))
        state = cache.pools[self.pool], cache.directory
        (pool, directory), y = run(values_of(variables), state, guessed, x, real, routes.ids, routes.weights)
        experts = config.num_experts
        loads = count_tokens(routes.ids, experts), count_by_rank(routes.ids, experts, runtime.layout.ep)
        pools = *cache.pools[: self.pool], pool, *cache.pools[self.pool + 1 :]
        return y, MoEAux._make([*routes.reported, *loads]), ExpertCache(pools, directory)

    def _tier(self, on_host: Gated, directory: Directory) -> tiers.Tier:
        if self.plan.files is None:
            return tiers.Host(on_host)
        partition = self.runtime.partition
        first = directory.layer[0] * self.config.num_experts + partition.rank("experts") * self.plan.held
        kind = tiers.DiskOnCpu if self.runtime.kernels.on_cpu else tiers.Disk
        return kind(self.plan.files, partition.rank("devices"), first)

    @jax.named_scope("experts")
    def _run_experts(
        self,
        tier: tiers.Tier,
        state: State,
        tokens: RoutedTokens,
        guessed: Int[Array, "tokens k"] | None,
        dtype: jnp.dtype,
        skip_unrouted: bool,
    ) -> tuple[State, Float[Array, "rows hidden"]]:
        """`run_experts` through the cache."""
        config, runtime, held, slots = self.config, self.runtime, self.plan.held, self.plan.slots[self.pool]
        pool, directory = state
        ids, is_unfused = own_ids(tokens.ids, held, runtime), is_reordered(pool)
        chosen = choose_kernels(pool, held, config, runtime, ids, dtype, is_unfused=is_unfused)
        x = tokens.x if chosen.problem.fp8_activations else expand(tokens.x, dtype)
        counts = count_tokens(ids, held)
        directory = directory.after_lookup(counts, counts.sum() * runtime.layout.ep / config.top_k)
        missing = jnp.where((counts > 0) & (directory.slots < 0), jnp.arange(held), -1)
        ready = tier.prepare(missing, self._missing_next(directory, guessed))
        bits = jnp.dtype(f"uint{8 * dtype.itemsize}")  # A CPU's scatter would widen a whole buffer of 16-bit floats.

        def admit_one(pending: Array, _: Array, directory: Directory) -> Directory:
            expert = (pending & (directory.slots < 0)).argmax()
            return directory.admit(expert, np.equal(self.plan.pool_of, self.pool), slots, pending)

        def run_wave(carried: tuple) -> tuple:
            pending, pool, directory, results = carried
            count = jnp.where((pending & (directory.slots >= 0)).any(), 0, pending.sum().clip(max=min(slots, _WAVE)))
            directory = lax.fori_loop(0, count, functools.partial(admit_one, pending), directory)
            slot_of = jnp.where(pending, directory.slots, -1)
            pool = tier.copy(pool, jnp.where(count > 0, slot_of, -1))
            tiles = _tiles_by_slot(chosen, ids, slot_of)
            rows = (unfused_rows if is_unfused else expert_rows)(chosen, x, tiles, pool).view(bits)
            results = results.at[tiles.pairing.pair].set(rows, mode="drop", wrap_negative_indices=False)
            return pending & (slot_of < 0), pool, directory, results

        # `ready` is 0. It makes the waves come after the reads have been started.
        start = counts > ready, pool, directory, runtime.kernels.empty((ids.size, config.routed_size), bits)
        _, pool, directory, results = lax.while_loop(lambda carried: carried[0].any(), run_wave, start)
        places = jnp.where(ids >= 0, jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape), -1)
        y = chosen.steps().collect(results.view(dtype), Pairing(places, places.ravel()), tokens.weights, skip_unrouted)
        return (pool, directory), y

    def _missing_next(self, directory: Directory, guessed: Int[Array, "tokens k"] | None) -> Int[Array, " n"]:
        """The next layer's guessed experts that have no slot, the likeliest first, as `prepare` takes them."""
        if guessed is None:
            return jnp.full(1, -1, jnp.int32)
        ids = own_ids(guessed.T.ravel(), self.plan.held, self.runtime)
        return jnp.where(take(directory.at_next_layer().slots, ids) < 0, ids + self.config.num_experts, -1)


def _tiles_by_slot(chosen: ExpertKernels, ids: Int[Array, "tokens k"], slot_of: Int[Array, " experts"]) -> Tiles:
    """The tiles of the experts that have a slot, each with its slot for its expert.

    Pairs are sorted by expert, since the tiles need room for every group that there could be, and slots are many more.
    """
    group_of = jnp.arange(len(slot_of), dtype=jnp.int32)
    if not chosen.forward.any_order:
        group_of = jnp.argsort(jnp.argsort(slot_of)).astype(jnp.int32)
    groups = take(jnp.where(slot_of >= 0, group_of, -1), ids, -1)
    tiles = chosen.steps().sort(groups, len(slot_of), chosen.forward.rows)
    in_order = slot_of if chosen.forward.any_order else jnp.sort(slot_of)
    return dataclasses.replace(tiles, expert=take(in_order, tiles.expert).clip(0))
