"""The compiler's own figures for the engine's largest steps."""

import dataclasses
import time
from typing import NamedTuple

import jax

from moe_jax.checkpoint.skeleton import place, skeleton
from moe_jax.engine.step import Bucket, buckets, lower_step
from moe_jax.sizing.deployment import Deployment
from moe_jax.sizing.gpus import Gpu, on_absent_gpus


class CompiledStep(NamedTuple):
    """Bytes on one GPU. The arguments are the weights, the cache and the batch."""

    argument_bytes: int
    temporary_bytes: int
    total_bytes: int
    compile_seconds: float


def largest_steps(deployment: Deployment) -> dict[str, Bucket]:
    return {"decode" if bucket.decode_only else "prefill": bucket for bucket in buckets(deployment.engine)}


def lower_for(deployment: Deployment, gpu: Gpu, bucket: Bucket) -> jax.stages.Lowered:
    runtime = dataclasses.replace(deployment.runtime, layout=on_absent_gpus(deployment.runtime.layout, gpu))
    model = place(skeleton(deployment.config, runtime, deployment.format, deployment.num_slots))
    assert runtime.layout.mesh is not None
    with jax.sharding.use_abstract_mesh(runtime.layout.mesh.abstract_mesh):
        return lower_step(model, deployment.engine, bucket)


def compile_step(deployment: Deployment, gpu: Gpu, bucket: Bucket) -> CompiledStep:
    start = time.perf_counter()
    memory = lower_for(deployment, gpu, bucket).compile().memory_analysis()
    assert memory is not None
    arguments, temporaries = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    total = arguments + temporaries + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return CompiledStep(arguments, temporaries, total, round(time.perf_counter() - start, 1))
