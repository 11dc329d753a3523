"""What one MoE layer sends between networked machines of 8 H100s, which need not be there.

    python benchmarks/exchange.py

Needs JAX's CUDA plugin. Collectives and network bytes are read from the layer as it is compiled for those GPUs. What a
ragged all-to-all carries depends on the routing, so the rows that a rank receives are counted by dispatching uniformly
routed tokens on simulated devices, and its NVLink bytes are scaled by that count.

The second table has the compiler's figure for the temporaries of layers' gradients, with 4,096 tokens on each GPU.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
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
DECODE, PREFILL, TRAINING = 32, 2048, 4096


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


def training_buffers(model: str, ranks: int, exchange: str, layers: int = 1, *, remat: bool = False) -> int:
    """The bytes of one GPU's temporaries, in the gradient of so many residual MoE layers' weights and input."""
    config, layout = open_source(model).config.moe, on_absent_gpus(Layout(ep=ranks), GPUS["h100"])
    options = {"layout": layout, "exchange": exchange, "dtype": "bfloat16", "rngs": ShapesOnly()}
    stack = nnx.List([place(MoE(config, **options)) for _ in range(layers)])
    partition, (graph, params, rest) = stack[0].runtime.partition, nnx.split(stack, nnx.Param, ...)
    x = jax.ShapeDtypeStruct(
        (ranks * TRAINING, config.hidden_size), jnp.bfloat16, sharding=partition.sharding("tokens")
    )

    def block(layer: MoE, x: jax.Array) -> jax.Array:
        return x + layer(x)

    def loss(params: nnx.State, x: jax.Array, rest: nnx.State) -> jax.Array:
        for layer in nnx.merge(graph, params, rest):
            x = (jax.checkpoint(block) if remat else block)(layer, x)
        return (x.astype(jnp.float32) ** 2).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)), compiler_options=compiler_options(partition.device))
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        return gradient.lower(params, x, rest).compile().memory_analysis().temp_size_in_bytes


def buffers_table(model: str = "qwen3-30b-a3b") -> Table:
    exchanges = ("allgather", "all_to_all", "balanced")
    table = Table(model, *(f"{exchange}, MB" for exchange in exchanges))
    for ranks, layers, remat in ((8, 1, False), (16, 1, False), (32, 1, False), (8, 2, True), (8, 4, True)):
        sizes = (training_buffers(model, ranks, exchange, layers, remat=remat) for exchange in exchanges)
        table.add_row(f"dep{ranks}, {layers} layer(s){', remat' * remat}", *(f"{size / 1e6:,.0f}" for size in sizes))
    return table


def main() -> None:
    moe_jax.simulate_devices(64)
    table = Table("Model", "tokens a rank", "option", "exchange", "collectives", "network MB", "NVLink MB", "rows")
    for model, ranks in CASES:
        for exchange, tokens in (("auto", DECODE), ("all_to_all", PREFILL), ("allgather", PREFILL)):
            table.add_row(f"{model}, dep{ranks}", str(tokens), exchange, *figures(model, ranks, exchange, tokens))
    Console(width=120).print(table, buffers_table())


if __name__ == "__main__":
    main()
