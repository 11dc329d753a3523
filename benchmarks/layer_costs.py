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

from moe_jax.sizing.compiled import Launch, costs_on, is_launch, largest_steps, lower_for, parse, shape_bytes
from moe_jax.sizing.gpus import GPUS
from moe_jax.sizing.report import plan_deployment

_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # Which operand has the part.
CASES = [
    ("qwen3-30b-a3b", {"layout": "single"}),
    ("kimi-k2.5", {"layout": "dep16"}),
    ("glm-5", {"layout": "dep32"}),
    ("deepseek-v3", {"layout": "dep16", "activations": "fp8", "kv_cache": {"dtype": "fp8"}}),
]


def glue_bytes(of: Launch) -> float:
    """A launch's memory traffic, if XLA generated it and it is no matmul or collective."""
    launch, computation, module, collective = of
    fused = list(module.computations[launch.callees[0]].values()) if launch.opcode in ("fusion", "fusion-start") else []
    if collective or launch.opcode == "custom-call" or any(one.opcode == "dot" for one in [launch, *fused]):
        return 0
    result = fused[-1] if launch.opcode == "fusion-start" else launch  # The start's own shape lists its operands too.
    total = sum(shape_bytes(one.shape) for one in [result, *(computation[name] for name in launch.operands)])
    shapes = {one.name: one.shape for one in fused}
    for parameter in (one for one in fused if one.opcode == "parameter"):
        views = {parameter.name} | {
            one.name for one in fused if one.opcode == "bitcast" and parameter.name in one.operands
        }
        users = [one for one in fused if one.name not in views and views.intersection(one.operands)]
        kinds = {one.opcode if one.operands[0] in views else "other" for one in users}
        size = shape_bytes(parameter.shape)
        if kinds <= _READS_A_PART:
            total -= max(0, size - sum(shape_bytes(one.shape) for one in users))
        elif kinds <= _WRITES_A_PART.keys():  # In place, so the whole is neither read nor written.
            total += sum(shape_bytes(shapes[one.operands[_WRITES_A_PART[one.opcode]]]) for one in users) - 2 * size
    return total


def beside(launch: Launch) -> tuple[str, ...]:
    """The scopes of the matmuls and kernels that are scheduled between a collective's start and its end."""
    start, computation = launch.instruction, launch.computation
    if not launch.collective or not start.opcode.endswith("-start"):
        return ()
    order = list(computation.values())
    end = next(i for i, one in enumerate(order) if one.opcode.endswith("-done") and start.name in one.operands)
    between = filter(is_launch, order[order.index(start) + 1 : end])
    return tuple(one.scope for one in between if one.opcode == "custom-call" or one.name.startswith("gemm"))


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
        return LayerCosts(len(costs.launches), sum(map(glue_bytes, costs.launches)) / 1e6, loops)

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
