"""The bytes that one GPU sends in one step, by collective and by link. Routing is taken to be uniform."""

from typing import NamedTuple

from moe_jax.moe.chunking import plan_chunks
from moe_jax.moe.exchange_choice import cheapest
from moe_jax.moe.exchange_costs import Load, Sent, gathering, traffic
from moe_jax.sharding import Dim
from moe_jax.sizing.estimate import Estimate


class Traffic(NamedTuple):
    """The exchange that a step uses, and the bytes that one GPU sends in each kind of collective."""

    exchange: str
    collectives: dict[str, Sent]

    @property
    def total(self) -> Sent:
        sent = self.collectives.values()
        return Sent(sum(one.network for one in sent), sum(one.nvlink for one in sent))


def step_traffic(estimate: Estimate, tokens: int, sequences: int) -> Traffic:
    """The traffic of a step with `tokens` from `sequences` on each rank that holds tokens of its own."""
    deployment = estimate.deployment
    config, runtime, partition = deployment.config, deployment.runtime, deployment.runtime.partition
    row_bytes, chunks = config.hidden_size * deployment.value_bytes, plan_chunks(tokens, runtime)
    slots = deployment.slots_per_rank * runtime.layout.ep
    assert runtime.dtype is not None
    load = Load.of(config.moe, chunks.tokens, slots, runtime.dtype, runtime.activations)
    exchange, collectives = cheapest(runtime, load), dict[str, Sent]()

    def add(name: str, times: int, sent: Sent) -> None:
        before = collectives.get(name, Sent(0, 0))
        if times and any(sent):
            collectives[name] = Sent(before.network + times * sent.network, before.nvlink + times * sent.nvlink)

    def over(dim: Dim, whole_bytes: float) -> Sent:
        return gathering(whole_bytes / partition.size(dim), partition.size(dim), partition.ranks_per_machine(dim))

    for name, sent in traffic(exchange, partition, load):
        add(name, len(config.moe_layer_ids) * chunks.rounds * chunks.together, sent)
    # After the embedding, and after each half of each block. Each is a reduce-scatter and then an all-gather.
    add("all-reduce of activations", 2 * (1 + 2 * config.num_layers), over("dense", tokens * row_bytes))
    add("all-gather of logits", 1, over("dense", sequences * config.vocab_size * 4))
    add("all-gather of weights", 1, over("stored", runtime.layout.fsdp * sum(estimate.weight_bytes.values())))
    return Traffic(exchange, collectives)
