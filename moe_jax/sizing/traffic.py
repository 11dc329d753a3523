"""The bytes that one GPU sends in one step, by collective. Routing is taken to be uniform."""

import math

from moe_jax.sizing.estimate import Estimate


def bytes_sent(estimate: Estimate, tokens: int, sequences: int) -> dict[str, int]:
    """For a step with `tokens` from `sequences` on each rank that holds tokens of its own."""
    config, _, runtime, _, _ = deployment = estimate.deployment
    moe, layout, partition = config.moe, runtime.layout, runtime.partition
    row, route = config.hidden_size * deployment.value_bytes, 8 * moe.top_k
    moe_layers = len(config.moe_layer_ids)
    sent: dict[str, float] = {}

    all_to_all = runtime.uses_all_to_all(moe.top_k)
    gathered = layout.tp if all_to_all else partition.size("senders")
    sent["all-gather of tokens"] = moe_layers * (gathered - 1) * tokens * (row + route)
    sent["reduce-scatter of results"] = moe_layers * (gathered - 1) * tokens * row
    if all_to_all:
        elsewhere = moe.num_experts - -(-moe.num_experts // layout.ep)
        needed = 1 - math.comb(elsewhere, moe.top_k) / math.comb(moe.num_experts, moe.top_k)  # By any one rank.
        offered = moe_layers * (layout.ep - 1) * gathered * tokens
        sent["all-to-all of routes"] = offered * route
        sent["all-to-all of tokens"] = sent["all-to-all of results"] = offered * needed * row

    others = 1 - 1 / partition.size("dense")
    # After the embedding, and after each half of each block. A ring sends everything twice.
    sent["all-reduce of activations"] = (1 + 2 * config.num_layers) * 2 * others * tokens * row
    sent["all-gather of logits"] = others * sequences * config.vocab_size * 4
    sent["all-gather of weights"] = (layout.fsdp - 1) * sum(estimate.weight_bytes.values())
    return {name: round(count) for name, count in sent.items() if count}
