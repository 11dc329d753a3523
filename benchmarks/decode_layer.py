"""Count one decode layer's kernel launches and bytes, in programs compiled for an H100 that need not be there.

    python benchmarks/decode_layer.py

Needs JAX's CUDA plugin. A layer's figures are the difference between two depths. Activation bytes are twice the size
of every launch's result that is not the cache, for one write and one read. Weight bytes are those of the dense weights
and of the experts that a token uses.
"""

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

from moe_jax.engine.step import Bucket
from moe_jax.sizing.compiled import costs_on, lower_for
from moe_jax.sizing.deployment import plan_deployment
from moe_jax.sizing.estimate import estimate
from moe_jax.sizing.gpus import GPUS
from moe_jax.sizing.hlo import shape_bytes

CASES = [
    ("qwen3-30b-a3b", 1, {"layout": "single"}),
    ("kimi-k2.5", 2, {"layout": "dep16"}),
    ("kimi-k2.5", 2, {"layout": "dep16", "num_slots": 416, "replica_split": "whole"}),
    ("kimi-k2.5", 2, {"layout": "dep16", "num_slots": 416, "replica_split": "level"}),
]


def totals(model: str, layers: int, options: dict) -> list[float]:
    deployment = plan_deployment(model, options | {"num_layers": layers})
    text = lower_for(deployment, GPUS["h100"], Bucket(1, 1, True)).compile().as_text()
    launches = costs_on(text, deployment.runtime.layout, GPUS["h100"]).launches
    results = (launch.instruction.shape for launch in launches)
    activations = sum(shape_bytes(shape) for shape in results if "[65536," not in shape)
    weights, moe = estimate(deployment).weight_bytes, deployment.config.moe
    used = weights["other"] + weights["experts"] * moe.top_k / deployment.slots_per_rank
    return [len(launches), 2 * activations / 1e6, used / 1e6]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")  # Leave any real GPU alone.
    table = Table("One token on each rank", "launches", "activations, MB", "weights, MB")
    for model, layers, options in CASES:
        figures = np.subtract(totals(model, layers + 1, options), totals(model, layers, options))
        table.add_row(", ".join(map(str, [model, *options.values()])), *map("{:.1f}".format, figures))
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
