"""The GPU path, compiled for a B200 that is not there."""

import re

import jax
import pytest

from moe_jax.sizing.compiled import largest_steps, lower_for
from moe_jax.sizing.gpus import GPUS, on_absent_gpus
from moe_jax.sizing.report import plan_deployment
from tests.absent_gpu import assert_no_spills, compile_for, in_its_own_process
from tests.attention_compiles import DEEPSEEK, GLM_5, GPT_OSS, QWEN3, assert_runs, compile_attention
from tests.helpers import extra

pytestmark = pytest.mark.h100

TRITON_GRADIENTS = {"moe_flash_attention_dq", "moe_flash_attention_dkv"}
TOKAMAX_GRADIENTS = {"sm100_dq_kernel", "sm100_dkv_kernel"} if jax.__version_info__ >= (0, 12) else TRITON_GRADIENTS


def attention(sizes):
    return compile_attention(*sizes, gpu="b200")


def engine_step(model, step):
    deployment, gpu = plan_deployment(model, {"num_layers": 1}), GPUS["b200"]
    layout, bucket = on_absent_gpus(deployment.runtime.layout, gpu), largest_steps(deployment)[step]
    return compile_for(layout, lambda: lower_for(deployment, gpu, bucket))


@pytest.mark.parametrize(
    ("sizes", "gradients"),
    [*[extra(sizes, TOKAMAX_GRADIENTS) for sizes in (QWEN3, GPT_OSS, DEEPSEEK)], extra(GLM_5, TRITON_GRADIENTS)],
)
def test_attention_and_its_gradients_compile(sizes, gradients):
    assert_runs(in_its_own_process(attention, sizes), {"flash_attention_sm100"} | gradients)


@pytest.mark.parametrize(
    ("model", "step", "matmul"),
    [
        ("qwen3-30b-a3b", "decode", "ragged_dot_sm100"),
        extra("qwen3-30b-a3b", "prefill", "ragged_dot_sm100"),
        extra("gpt-oss-20b", "decode", "moe_grouped_matmul"),
        extra("gpt-oss-20b", "prefill", "moe_grouped_matmul"),
    ],
)
def test_the_engines_steps_compile_and_copy_no_experts(model, step, matmul):
    program = in_its_own_process(engine_step, model, step)
    print(names := {kernel.name for kernel in program.kernels})
    assert names & {"ragged_dot_sm100", "moe_grouped_matmul"} == {matmul}
    assert_no_spills(program)
    moe = plan_deployment(model, {}).config.moe
    sides = f"({moe.hidden_size},{moe.intermediate_size}|{moe.intermediate_size},{moe.hidden_size})"
    makers = re.findall(rf"= \w+\[{moe.num_experts},{sides}\]\S* ([\w-]+)\(", program.text)
    assert {opcode for _, opcode in makers} <= {"parameter", "bitcast"}
