"""The compiler's own figures for the engine's largest steps."""

import time
from collections.abc import Callable

import jax

from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.engine.memory import Deployment
from moe_jax.engine.runner.step import Bucket, buckets, lower_step
from moe_jax.models.decoder import Model
from moe_jax.models.lora import add_lora_shapes
from moe_jax.sharding import Layout
from moe_jax.sizing.gpus import Gpu, on_absent_gpus
from moe_jax.sizing.program_costs import Costs, read_costs


def largest_steps(deployment: Deployment) -> dict[str, Bucket]:
    return {"decode" if bucket.decode_only else "prefill": bucket for bucket in buckets(deployment.engine)}


def skeleton_of(deployment: Deployment) -> Model:
    model = skeleton(deployment.config, deployment.runtime, deployment.format, deployment.num_slots)
    if deployment.lora:
        add_lora_shapes(model, **deployment.lora)
    return model


def lower_for(deployment: Deployment, gpu: Gpu, bucket: Bucket) -> jax.stages.Lowered:
    layout = on_absent_gpus(deployment.runtime.layout, gpu)
    model = skeleton_of(deployment.with_layout(layout))
    assert layout.mesh is not None
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        return lower_step(place(model), deployment.engine, bucket)


def costs_on(text: str, layout: Layout, gpu: Gpu, *, dynamic_trips: int = 1) -> Costs:
    per_machine = layout.ranks_per_machine or gpu.per_machine
    return read_costs(text, layout.num_devices, per_machine, dynamic_trips=dynamic_trips)


def read_compiled(lower: Callable[[], jax.stages.Lowered], layout: Layout, gpu: Gpu) -> dict[str, float]:
    """One GPU's memory and traffic in a compiled step. Its arguments are the weights, the cache and the batch."""
    start = time.perf_counter()
    compiled = lower().compile()
    seconds, memory = round(time.perf_counter() - start, 1), compiled.memory_analysis()
    assert memory is not None
    arguments, temporaries = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    total = arguments + temporaries + memory.output_size_in_bytes - memory.alias_size_in_bytes
    figures = {"argument_bytes": arguments, "temporary_bytes": temporaries, "total_bytes": total}
    return {**figures, "compile_seconds": seconds, **costs_on(compiled.as_text() or "", layout, gpu).totals()}
