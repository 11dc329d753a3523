"""The memory that an engine takes on one device, estimated from shapes alone."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from moe_jax.checkpoint.packing import Packing, for_layers, storages_in
from moe_jax.checkpoint.skeleton import Site, sites, skeleton
from moe_jax.engine.cache.plan import plan_cache, slot_bytes, stored_format, with_draft_layer
from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.step import buckets
from moe_jax.engine.sampling.sampler import table_bytes
from moe_jax.errors import MoEJaxError
from moe_jax.models.config import ModelConfig
from moe_jax.models.decoder import Model
from moe_jax.models.lora import attach_lora
from moe_jax.models.mixers.state import PagedState, cached_heads
from moe_jax.moe import lending_choice
from moe_jax.moe.runtime import Runtime, plan_chunks, received_rows
from moe_jax.quant.packed import Storage
from moe_jax.sharding.layout import Layout


class Deployment(NamedTuple):
    """A model's config and the options that it is run with: all that sizing needs.

    Attributes:
        lora: `add_lora`'s arguments, if an adapter is loaded.
        cache_limit: The user's own `kv_cache.max_tokens`, which caps a cache that is sized from free memory.
    """

    config: ModelConfig
    format: Packing | None
    runtime: Runtime
    engine: EngineConfig
    num_slots: int | None
    lora: dict[str, Any] | None = None
    cache_limit: int | None = None

    def with_layout(self, layout: Layout) -> "Deployment":
        return self._replace(runtime=dataclasses.replace(self.runtime, layout=layout))

    @property
    def slots_per_rank(self) -> int:
        return -(-(self.num_slots or self.config.moe.num_experts) // self.runtime.layout.ep)

    def offload_obstacle(self) -> str | None:
        """What an expert cache cannot work with here, or None."""
        engine, layout = self.engine, self.runtime.layout
        found = {
            "a model that has no experts": not self.config.moe_layer_ids,
            "load_balancer": engine.load_balancer,
            "num_slots": self.num_slots is not None,
            "an adapter": self.lora,
            "disaggregation": engine.disaggregation,
            "autotune": engine.autotune,
            "kernels='unsorted'": self.runtime.any_derivative,
            "exchange='balanced'": self.runtime.exchange == "balanced",
            f"layout {layout}, which cuts each expert into parts": layout.tp > 1 or layout.fsdp > 1,
            "several machines": layout.num_devices > (layout.ranks_per_machine or math.inf),
        }
        return next((name for name, is_there in found.items() if is_there), None)

    def check_can_offload(self) -> None:
        if obstacle := self.offload_obstacle():
            raise MoEJaxError(f"expert_cache cannot be used with {obstacle}. Leave out one of the two.")

    @property
    def value_bytes(self) -> int:
        assert self.runtime.dtype is not None
        return self.runtime.dtype.itemsize

    def step(self, tokens: int, expert_bits: float) -> lending_choice.Step:
        """The size of an MoE layer's step with so many tokens on each rank."""
        runtime, slots = self.runtime, self.slots_per_rank * self.runtime.layout.ep
        assert runtime.dtype is not None
        return lending_choice.Step.of(self.config.moe, runtime, tokens, slots, expert_bits, runtime.dtype)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The estimated memory of a deployment. Bytes are those of one GPU.

    Attributes:
        parameters: Of the whole model, by kind: `experts`, `embedding`, `vision`, `ngrams`, and the `other` ones
            that every token meets.
        weight_bytes: The weights' size, by the same kinds.
        row_bytes: For each layer that has pages, the cache that one token takes, by field of `Pages`.
        slot_bytes: The arrays that layers keep for each sequence, for a full batch and its snapshots.
        expert_bits: What one of an expert's weights takes, in the layer where that is most.
        offloaded_bytes: With an expert cache, the experts that it stands in for. `weight_bytes` then has its size.
    """

    deployment: Deployment
    parameters: dict[str, int]
    weight_bytes: dict[str, int]
    row_bytes: dict[int, dict[str, int]]
    slot_bytes: int
    temporary_bytes: int
    expert_bits: float
    offloaded_bytes: int = 0

    @property
    def token_bytes(self) -> int:
        """The cache that one token takes, over all layers."""
        return sum(sum(fields.values()) for fields in self.row_bytes.values())

    @property
    def active_parameters(self) -> int:
        moe = self.deployment.config.moe
        idle = self.parameters["experts"] // moe.num_experts * (moe.num_experts - moe.top_k)
        return sum(self.parameters.values()) - idle - sum(self.parameters.get(kind, 0) for kind in ("vision", "ngrams"))

    @property
    def cache_bytes(self) -> int:
        cache = self.deployment.engine.kv_cache
        return (cache.max_tokens + -cache.max_tokens % cache.tokens_per_block) * self.token_bytes

    @property
    def total_bytes(self) -> int:
        return sum(self.weight_bytes.values()) + self.cache_bytes + self.slot_bytes + self.temporary_bytes

    @property
    def longest_request(self) -> int:
        """The most tokens in one request. 0 if the engine would not start, as its cache cannot hold `max_seq_len`."""
        config, engine = self.deployment.config, self.deployment.engine
        limit = int(min(plan_cache(config, engine).longest_sequence(), config.max_positions))
        return limit if engine.max_seq_len is None else engine.max_seq_len * (engine.max_seq_len <= limit)

    @property
    def routed_bytes(self) -> int:
        """The experts that a cache can stand in for. A draft layer keeps its own."""
        layers = len(self.deployment.config.moe_layer_ids)
        with_draft = max(1, layers + self.deployment.engine.uses_draft_layer)
        return self.offloaded_bytes or self.weight_bytes["experts"] * layers // with_draft

    @property
    def token_expert_bytes(self) -> int:
        """The size of all the experts that one token chooses."""
        return self.routed_bytes * self.deployment.config.moe.top_k // self.deployment.slots_per_rank

    def with_expert_cache(self, size: int) -> "Estimate":
        """An estimate of resident experts, with a cache of `size` bytes in their place."""
        experts = self.weight_bytes["experts"] - self.routed_bytes + min(size, self.routed_bytes)
        offloaded = dataclasses.replace(
            self, weight_bytes=self.weight_bytes | {"experts": experts}, offloaded_bytes=self.routed_bytes
        )
        return offloaded.with_engine(self.deployment.engine.with_expert_cache(size))

    def with_engine(self, engine: EngineConfig) -> "Estimate":
        """The estimate for other sizes of the step and the cache, which leave the weights as they are."""
        deployment = self.deployment._replace(engine=engine)
        slots = slot_bytes(plan_cache(deployment.config, engine), deployment.runtime)
        temporary = _temporary_bytes(deployment, self.expert_bits)
        return dataclasses.replace(self, deployment=deployment, slot_bytes=slots, temporary_bytes=temporary)


def estimate(deployment: Deployment) -> Estimate:
    config, runtime = with_draft_layer(deployment.config, deployment.engine), deployment.runtime
    partition = runtime.partition
    # One block of each kind stands for them all, which keeps a search over layouts quick.
    kinds = collections.defaultdict[tuple, list[int]](list)
    for layer in range(config.num_layers):
        kinds[config.with_layers([layer]), storages_in(deployment.format, layer)].append(layer)
    sample = config.with_layers([layers[0] for layers in kinds.values()])
    format = for_layers(deployment.format, [storages for _, storages in kinds])
    model = skeleton(sample, runtime, format, deployment.num_slots)
    if deployment.lora:
        attach_lora(model, **deployment.lora)
    parameters, weight_bytes = collections.Counter[str](experts=0, embedding=0), collections.Counter[str]()
    for site, kind, copies in _classified(model, [len(layers) for layers in kinds.values()]):
        weight, dims = site.variable.get_value(), site.variable.dims
        table = site.path in ("embedding.weight", "head.weight")  # Its padding takes memory, but is no parameter.
        shape = (config.moe.num_experts, *weight.shape[1:]) if kind == "experts" else weight.shape  # Nor are replicas.
        parameters[kind] += copies * (config.vocab_size * config.hidden_size if table else math.prod(shape))
        whole = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(weight))
        weight_bytes[kind] += copies * whole // math.prod(partition.size(dim) for dim in dims if dim)
    if deployment.engine.uses_draft_layer:  # Besides its block, it has a matrix that joins its two inputs.
        parameters["other"] += 2 * config.hidden_size**2
        weight_bytes["other"] += 2 * config.hidden_size**2 * runtime.param_dtype.itemsize
    if tables := [own.shape for layer, own in config.ngrams if layer < config.num_layers]:  # They take no GPU's memory.
        parameters["ngrams"] = sum(map(math.prod, tables))
    row_bytes = {layer: _row_bytes(state, deployment) for layer, state in config.paged_states.items()}
    slots = slot_bytes(plan_cache(deployment.config, deployment.engine), runtime)
    bits = expert_bits_of(model)
    return Estimate(deployment, parameters, weight_bytes, row_bytes, slots, _temporary_bytes(deployment, bits), bits)


def expert_bits_of(model: Model) -> float:
    """What one of an expert's weights takes as it is stored, in the layer where that is most."""
    stacks = (site.variable.get_value() for site in sites(model) if site.path.endswith(".experts.up"))
    return max((Storage.of(stack).bits for stack in stacks), default=0)


def _row_bytes(state: PagedState, deployment: Deployment) -> dict[str, int]:
    runtime, dtype = deployment.runtime, stored_format(state, deployment.engine.kv_cache).dtype
    size = deployment.value_bytes if dtype is None else dtype.itemsize
    return {
        name: -(-cached_heads(heads, runtime) // runtime.partition.size("dense") * head_dim * size // tokens)
        for name, (heads, head_dim, tokens) in state.fields.items()
    }


def _classified(model: Model, copies_of_block: list[int]) -> Iterator[tuple[Site, str, int]]:
    for site in sites(model):
        first, second, *_ = site.path.split(".")
        kind = "experts" if site.variable.dims[0] == "experts" else "other"
        if first == "embedding" and model.head is not None:
            kind = "embedding"
        if first == "vision":
            kind = "vision"
        yield site, kind, copies_of_block[int(second)] if first == "layers" else 1


def _temporary_bytes(deployment: Deployment, expert_bits: float) -> int:
    """A step's temporaries: the fullest prefill's residual stream and largest phase, and the sampling table."""
    config, runtime, engine = (
        deployment.config,
        lending_choice.with_known_machines(deployment.runtime),
        deployment.engine,
    )
    partition, moe, size = runtime.partition, config.moe, deployment.value_bytes
    tokens, routed = engine.max_num_tokens, moe.routed_size

    received = received_rows(tokens, runtime)
    pairs = received * min(moe.top_k, deployment.slots_per_rank)
    in_flight = received * plan_chunks(tokens, runtime).together
    # An activation that has no gate is not fused into the matmul, so the rows before it are held too.
    inner = moe.intermediate_size // runtime.layout.tp * (1 if "gate" in moe.projections else 2)
    experts = (in_flight * routed + pairs * (routed + inner)) * size
    if engine.expert_cache.is_on:  # The waves' results are kept apart until they are summed.
        experts += received * moe.top_k * routed * size
    elif lending_choice.is_estimated_to_lend(runtime, step := deployment.step(tokens, expert_bits)):
        rows = lending_choice.chunk_rows(runtime, step.load)
        experts = lending_choice.pool_bytes(runtime, step) + rows * (2 * routed + inner) * size
    query_width = max(mixer.query_width for mixer in map(config.mixer_of, range(config.num_layers)) if mixer)
    heads = tokens * query_width // partition.size("dense") * (4 + 2 * size)
    mlp = tokens * config.dense_width // partition.size("dense") * (8 + size)
    logits = 4 * buckets(engine)[-1].rows(engine) * config.vocab_size * 4
    largest = max(experts if config.moe_layer_ids else 0, heads, mlp, logits)
    return (
        (3 + config.num_streams) * tokens * config.hidden_size * size + largest + table_bytes(engine, config.vocab_size)
    )
