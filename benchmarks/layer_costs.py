"""What one layer costs in the engine's largest steps, compiled for H100s that need not be there.

    python benchmarks/layer_costs.py

Needs JAX's CUDA plugin. Decode has 32 tokens a rank, and prefill 2,048. Glue is what XLA's own kernels read and write,
but for its matmuls and collectives.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
from rich.console import Console
from rich.table import Table

from moe_jax.sizing.compiled import costs_on, largest_steps, lower_for, parse
from moe_jax.sizing.gpus import GPUS
from moe_jax.sizing.report import plan_deployment

CASES = [
    ("qwen3-30b-a3b", {"layout": "single"}),
    ("kimi-k2.5", {"layout": "dep16"}),
    ("glm-5", {"layout": "dep32"}),
    ("deepseek-v3", {"layout": "dep16", "activations": "fp8", "kv_cache": {"dtype": "fp8"}}),
]


class LayerCosts(NamedTuple):
    launches: int
    glue_megabytes: float
    dynamic_loops: int


def layer_costs(model: str, options: dict[str, Any], step: str) -> LayerCosts:
    """Those of two layers of experts, less those of one. A small vocabulary only shortens the compilations."""
    whole = plan_deployment(model, options)

    def with_depth(layers: int) -> LayerCosts:
        config = dataclasses.replace(whole.config, num_layers=layers, dense_layers=(), vocab_size=1024)
        text = lower_for(whole._replace(config=config), GPUS["h100"], largest_steps(whole)[step]).compile().as_text()
        costs = costs_on(text, whole.runtime.layout, GPUS["h100"])
        instructions = (one for computation in parse(text).computations.values() for one in computation.values())
        loops = sum(one.opcode == "while" and "known_trip_count" not in one.attributes for one in instructions)
        return LayerCosts(len(costs.launches), costs.glue_bytes / 1e6, loops)

    return LayerCosts._make(two - one for two, one in zip(with_depth(2), with_depth(1), strict=True))


def main() -> None:
    jax.config.update("jax_platforms", "cpu")  # Leave any real GPU alone.
    table = Table("One layer", "step", "launches", "glue, MB", "dynamic loops")
    for model, options in CASES:
        for step in ("decode", "prefill"):
            name = ", ".join(map(str, [model, *options.values()]))
            table.add_row(name, step, *map("{:g}".format, (round(x, 1) for x in layer_costs(model, options, step))))
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
