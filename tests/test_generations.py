"""Three models' steps with the default kernels, compiled for each generation of GPU, from Ampere to Blackwell."""

import pytest

from moe_jax.sizing.compiled import largest_steps, lower_for
from moe_jax.sizing.gpus import on_absent_gpus
from moe_jax.sizing.report import plan_deployment
from moe_jax.sizing.training import Training, lower_training
from tests.absent_gpu import GPUS, assert_no_spills, compile_for, in_its_own_process

pytestmark = pytest.mark.h100

TARGETS = {"a100": "sm_80", "l40s": "sm_89", "h100": "sm_90a", "b200": "sm_100a", "rtx6000": "sm_120a"}
# Each with one layer of every kind.
OPTIONS = {
    "qwen3-30b-a3b": {"num_layers": 1},
    "kimi-k2.5": {"num_layers": 2, "layout": "dep16"},
    "gpt-oss-120b": {"num_layers": 2},
}
STEPS = [*((model, step) for model in OPTIONS for step in ("decode", "prefill")), ("qwen3-30b-a3b", "training")]
# CI takes one of these for each GPU, and `make check SUITES=gpu-matrix` all.
ROUTINE = {"a100": STEPS[6], "l40s": STEPS[3], "h100": STEPS[4], "b200": STEPS[2], "rtx6000": STEPS[5]}


def compile_step(model, step, gpu):
    deployment, gpu = plan_deployment(model, OPTIONS[model]), GPUS[gpu]
    layout = on_absent_gpus(deployment.runtime.layout, gpu)
    if step == "training":
        return compile_for(layout, lambda: lower_training(Training(deployment, 4096, 1), gpu))
    return compile_for(layout, lambda: lower_for(deployment, gpu, largest_steps(deployment)[step]))


@pytest.mark.parametrize(
    ("gpu", "model", "step"),
    [
        pytest.param(gpu, *case, marks=[pytest.mark.matrix] * (case != ROUTINE[gpu]))
        for gpu in TARGETS
        for case in STEPS
    ],
)
def test_the_step_compiles_with_no_spills(gpu, model, step):
    program = in_its_own_process(compile_step, model, step, gpu) if gpu == "b200" else compile_step(model, step, gpu)
    assert_no_spills(program, "router", "combine", "activate" if step == "training" else "cache_write")
    assert all(f".target {TARGETS[gpu]}" in kernel.ptx for kernel in program.kernels)
    for part in ("attention", "ragged_dot" if (gpu, model) == ("b200", "qwen3-30b-a3b") else "matmul"):
        assert any(part in kernel.name and "mma" in kernel.ptx for kernel in program.kernels), part
