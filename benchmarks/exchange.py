"""What one MoE layer sends between networked machines of 8 H100s, which need not be there.

    python benchmarks/exchange.py

Needs JAX's CUDA plugin. Collectives and network bytes are read from the layer as it is compiled for those GPUs. What a
ragged all-to-all carries depends on the routing, so the rows that a rank receives are counted by dispatching uniformly
routed tokens on simulated devices, and its NVLink bytes are scaled by that count.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.table import Table

import moe_jax
from moe_jax import Layout, MoE
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import place
from moe_jax.kernels.dense import compiler_options
from moe_jax.moe.exchange import RoutedTokens
from moe_jax.moe.exchange_choice import Load, build, count_peers
from moe_jax.moe.weights import ShapesOnly
from moe_jax.sizing.compiled import costs_on
from moe_jax.sizing.gpus import GPUS, on_absent_gpus

CASES = [("kimi-k2.5", 16), ("deepseek-v3", 16), ("glm-5", 32), ("gpt-oss-120b", 64)]
DECODE, PREFILL = 32, 2048


def rows_received(layer: MoE, exchange: str, tokens: int) -> float:
    """The mean over ranks."""
    config, ranks = layer.config, layer.layout.ep
    runtime = dataclasses.replace(layer.runtime, layout=Layout(ep=ranks, ranks_per_machine=8))
    scores = np.random.default_rng(0).random((ranks * tokens, config.num_experts), np.float32)
    ids = scores.argpartition(config.top_k, 1)[:, : config.top_k].astype(np.int32)
    dispatch = build(exchange, runtime, Load(tokens, 4, config.top_k, config.num_experts, 4)).dispatch
    spec = runtime.partition.spec("tokens")
    count = runtime.partition.per_rank(lambda tokens: (dispatch(tokens)[0].ids[:, 0] >= 0).sum()[None], (spec,), spec)
    return float(jax.jit(count)(RoutedTokens(scores[:, :1], ids, np.ones(ids.shape, np.float32))).mean())


def figures(model: str, ranks: int, exchange: str, tokens: int) -> list[str]:
    config, layout = open_source(model).config.moe, on_absent_gpus(Layout(ep=ranks), GPUS["h100"])
    layer = place(MoE(config, layout=layout, exchange=exchange, dtype="bfloat16", rngs=ShapesOnly()))
    partition, row_bytes = layer.runtime.partition, 2 * config.hidden_size
    x = jax.ShapeDtypeStruct((ranks * tokens, config.hidden_size), jnp.bfloat16, sharding=partition.sharding("tokens"))
    forward = jax.jit(lambda layer, x: layer(x), compiler_options=compiler_options(partition.device))
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        collectives = costs_on(forward.lower(layer, x).compile().as_text(), layout, GPUS["h100"]).collectives

    ragged = any(one.kind == "ragged-all-to-all" for one in collectives)
    rows = rows_received(layer, "all_to_all" if ragged else "allgather", tokens)
    nvlink = sum(one.nvlink_bytes for one in collectives if one.kind != "ragged-all-to-all")
    if ragged:
        nvlink += 2 * rows * row_bytes * (1 - 1 / count_peers(partition))  # Less the rows that a rank sends itself.
    network = sum(one.network_bytes for one in collectives)
    name = "two-level" if ragged else "all-gather"
    return [name, str(len(collectives)), f"{network / 1e6:.1f}", f"{nvlink / 1e6:.0f}", f"{rows:,.0f}"]


def main() -> None:
    moe_jax.simulate_devices(64)
    table = Table("Model", "tokens a rank", "option", "exchange", "collectives", "network MB", "NVLink MB", "rows")
    for model, ranks in CASES:
        for exchange, tokens in (("auto", DECODE), ("auto", PREFILL), ("allgather", PREFILL)):
            table.add_row(f"{model}, dep{ranks}", str(tokens), exchange, *figures(model, ranks, exchange, tokens))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
