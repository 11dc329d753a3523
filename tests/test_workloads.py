"""What the GPU kernels are timed on. If a sound kernel failed its workload, it would be left out for nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from moe_jax.engine.config import EngineConfig
from moe_jax.engine.runner.step import Bucket, lower_step
from moe_jax.gpu_check import models
from moe_jax.kernels import sinkhorn, trust
from moe_jax.kernels.backend import Kernels
from moe_jax.kernels.devices import Target
from moe_jax.kernels.table import OPERATIONS, kernel_class
from moe_jax.sizing.compiled import largest_steps, lower_for
from moe_jax.sizing.report import plan_deployment
from tests.absent_gpu import GPUS, compile_for, on_h100s
from tests.helpers import MOSAIC, TRITON, extra, kernels


def workloads_of(trace):
    """Those that tracing something asks for."""
    found = {}

    def pick(kernels, trial, dtype, problem=None, workload=None, original=Kernels.pick):
        if workload:
            found[workload.name] = workload
        return original(kernels, trial, dtype, problem, workload)

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernels, "pick", pick)
        trace()
    return list(found.values())


def candidates(workload, chosen):
    names = [
        name for name in OPERATIONS[workload.operation] if chosen.can_run(workload.operation, name, workload.problem)
    ]
    return [kernel_class(workload.operation, name).default(workload.problem, chosen.target) for name in names]


@functools.cache
def small_workloads():
    def trace():
        for name in ("latent", "linear", "grouped"):
            model = models.small_model(name, "xla")
            for decode_only in (True, False):
                lower_step(model, EngineConfig(max_seq_len=64), Bucket(8, 8, decode_only))
        models.gradient.lower(model, np.zeros((1, 8), np.int32), None, nnx.Param)

    return [*workloads_of(trace), sinkhorn.workload_for(sinkhorn.SinkhornProblem(4, 3, 1e-6), 8)]


@pytest.mark.slow
@pytest.mark.parametrize("choice", [TRITON, extra(MOSAIC)])
@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name not in ("split", "low_rank")])
def test_every_kernel_passes_its_workloads(operation, choice, monkeypatch):
    monkeypatch.setattr("moe_jax.kernels.paged_attention._TIMED_CONTEXT", 40)
    own = [workload for workload in small_workloads() if workload.operation == operation]
    assert own
    for workload in own:
        reference = kernel_class(operation, "xla").default(workload.problem, Target.of(jax.devices()[0]))
        arguments = jax.jit(lambda workload=workload: (workload.weights(1), workload.inputs(1)))()
        expected = jax.jit(functools.partial(workload.run, reference))(*arguments)
        assert all(jnp.abs(leaf.astype(jnp.float32)).max() > 0 for leaf in jax.tree.leaves(expected)), workload.name
        for kernel in candidates(workload, kernels(choice)):
            if kernel.backend == kernels(choice).backend:
                run = functools.partial(
                    jax.jit(functools.partial(workload.run, kernel.with_few_programs())), *arguments
                )
                fault = trust.departure(run, expected, np.dtype(workload.precision or workload.dtype))
                assert fault is None, workload.name


@pytest.mark.h100
@pytest.mark.parametrize(
    ("model", "layout", "layers", "step"),
    [
        extra("kimi-k2.5", "dep16", 2, "decode"),
        extra("kimi-k2.5", "dep16", 2, "prefill"),
        extra("qwen3.5-35b-a3b", "single", 4, "prefill"),
    ],
)
def test_every_candidate_compiles_at_the_real_widths_in_little_memory(model, layout, layers, step):
    deployment = plan_deployment(model, {"layout": layout, "num_layers": layers, "max_num_tokens": 2048})
    one = on_h100s("single")
    chosen, there = Kernels("auto", one.mesh.devices.flat[0]), jax.NamedSharding(one.mesh, jax.P())
    for workload in workloads_of(lambda: lower_for(deployment, GPUS["h100"], largest_steps(deployment)[step])):
        shapes = jax.eval_shape(lambda workload=workload: (workload.weights(0), workload.inputs(0)))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), shapes)
        reference = kernel_class(workload.operation, "xla").default(workload.problem, chosen.target)
        for kernel in [reference, *candidates(workload, chosen)]:
            lower = functools.partial(jax.jit(functools.partial(workload.run, kernel)).lower, *shapes)
            memory = compile_for(one, lower).memory
            total = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
            print(f"{workload.name}, {kernel.backend}: {total / 1e6:,.0f} MB")
            assert total < 1.7e9, (workload.name, kernel.backend)
