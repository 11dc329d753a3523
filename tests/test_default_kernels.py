"""Every default configuration of the matmuls at the published shapes, compiled for GPUs that are not there."""

import re

import jax.numpy as jnp
import pytest

from moe_jax.checkpoint.reading.source import open_source
from moe_jax.kernels import router
from moe_jax.kernels.grouped_matmul import Projection, choose, expert_mlp, problem_of
from moe_jax.kernels.linear import linears
from moe_jax.moe.config import routing_rule
from moe_jax.quant.packed import FORMATS
from moe_jax.quant.quantize import quantize_rows
from tests.absent_gpu import array, assert_no_spills, compile_function, stack
from tests.bank_conflicts import inner_loop_loads
from tests.helpers import extra

pytestmark = pytest.mark.h100

MODELS, TOKENS = ["kimi-k2", "glm-5", "gpt-oss-120b", "qwen3-30b-a3b"], [1, 64, 8192]


def cases(*settings):
    """The routine run takes one size and setting for each model. `make check SUITES=gpu-matrix` takes them all."""
    return [
        pytest.param(model, tokens, *setting, marks=[pytest.mark.matrix] * ((j, k) != (i % 3, i)))
        for i, model in enumerate(MODELS)
        for j, tokens in enumerate(TOKENS)
        for k, setting in enumerate(settings)
    ]


def experts(model, tokens, format, activations=None, backend="auto", gpu="h100"):
    """The router and one rank of 16's experts. Returns the program, and the settings that were chosen."""
    config, chosen = open_source(model).config.moe, []
    held, sizes = config.num_experts // 16, [(config.intermediate_size, config.hidden_size)] * 2
    mlp = [
        Projection(stack(format, held, *s), array(held, s[0]) if config.expert_bias else None)
        for s in [*sizes, sizes[0][::-1]]
    ]

    def layer(kernels, x, logits, mlp):
        ids, weights = router.route(logits, logits[0] if config.selection_bias else None, routing_rule(config), kernels)
        sizes = tokens, config.top_k, config.num_experts
        problem = problem_of(mlp[0].weight, *sizes, x.dtype, activations, config.expert_bias, config.activation)
        chosen.append(choose(problem, kernels, "dep16"))
        rows, ids = quantize_rows(x) if activations else x, jnp.where(ids < held, ids, -1)
        return expert_mlp(chosen[0], rows, ids, weights, mlp)

    inputs = array(tokens, config.hidden_size), array(tokens, config.num_experts, dtype=jnp.float32), mlp
    return compile_function(layer, *inputs, backend=backend, gpu=gpu), chosen[0].forward


def matmuls(program):
    return [kernel for kernel in program.kernels if kernel.name.endswith("matmul")]


# For each packed format: a model, the tokens that give it tiles of 16, 32, 64 and 128 rows, and those that CI compiles.
PACKED = {
    "int4": ("kimi-k2.5", (16, 512, 1024, 8192), (512,)),
    "fp8": ("deepseek-v3", (16, 512, 1024, 8192), (512,)),
    "mxfp4": ("gpt-oss-120b", (1, 512, 1024, 8192), (1, 8192)),
    "nvfp4": ("deepseek-v3", (16, 512, 1024, 8192), (512,)),
}


def hopper_matmuls(model, tokens, format, activations=None):
    program, settings = experts(model, tokens, format, activations)
    assert_no_spills(program, "router", "mosaic_matmul", "spread", "combine")
    for kernel in matmuls(program):
        operands = ".e4m3.e4m3 " if activations else ".bf16.bf16 "
        assert all(operands in line for line in re.findall(r"wgmma\.mma_async.*", kernel.ptx))
        # Weights stay in their thread's registers.
        assert not [one for one in kernel.inner_loop() if one.startswith(("STS", "SHFL"))]
    return matmuls(program), settings


@pytest.mark.parametrize(
    ("format", "tokens"),
    [
        (format, tokens) if tokens in routine else extra(format, tokens)
        for format, (_, sizes, routine) in PACKED.items()
        for tokens in sizes
    ],
)
def test_hopper_unpacks_with_no_bank_conflict_and_few_instructions(format, tokens):
    kernels, settings = hopper_matmuls(PACKED[format][0], tokens, format)
    for kernel in kernels:
        loop, loads = kernel.inner_loop(), inner_loop_loads(kernel.ptx)
        weights = 8 * sum("GMMA" in one for one in loop)  # A wgmma takes 64 x 16, from 128 threads.
        print(f"{len(loop) / weights:.2f} instructions a weight with {settings}")
        assert {load.ways for load in loads} == {1}
        assert sum(load.size == 16 and load.shared for load in loads) == weights * FORMATS[format].bits // 32
        assert weights >= 128  # A step of at least 128 x 128, also where 128 does not divide the matrix.
        # NVFP4 misses the budget in tiles of 128 rows, where the tensor cores take twice as long as the instructions.
        assert len(loop) <= (4.3 if (format, settings.rows) == ("nvfp4", 128) else 4) * weights


@pytest.mark.parametrize(
    ("model", "tokens", "format", "activations"),
    [
        ("glm-5", 8192, "fp8", "fp8"),
        extra("glm-5", 16, "fp8", "fp8"),
        extra("glm-5", 512, "fp8", "fp8"),
        ("qwen3-30b-a3b", 8192, None, None),
        *(extra(model, tokens, None, None) for model in ("qwen3-30b-a3b", "gpt-oss-120b") for tokens in (1, 512)),
        extra("gpt-oss-120b", 8192, None, None),
    ],
)
def test_hoppers_tensor_cores_read_other_weights_themselves(model, tokens, format, activations):
    for kernel in hopper_matmuls(model, tokens, format, activations)[0]:
        assert not [load for load in inner_loop_loads(kernel.ptx) if load.shared]


@pytest.mark.parametrize(
    ("model", "tokens", "gpu", "packed"),
    cases(*((gpu, packed) for gpu in ("a100", "h100") for packed in (True, False))),
)
def test_triton_runs_them_too(model, tokens, gpu, packed):
    format = (open_source(model).format or "int4") if packed else None
    program, _ = experts(model, tokens, format, backend="triton", gpu=gpu)
    assert_no_spills(program, "router", "grouped_matmul", "combine")
    assert all(("wgmma.mma_async" if gpu == "h100" else "mma.sync") in kernel.ptx for kernel in matmuls(program))


@pytest.mark.parametrize(("tokens", "gpu"), [(64, "a100"), extra(8192, "a100"), extra(1, "h100"), extra(8192, "h100")])
def test_triton_runs_nvfp4(tokens, gpu):
    program, _ = experts("glm-5", tokens, "nvfp4", backend="triton", gpu=gpu)
    assert_no_spills(program, "router", "grouped_matmul", "combine")


@pytest.mark.parametrize(
    ("tokens", "format", "activations"),
    [
        (3, None, None),
        (2044, "fp8", "fp8"),
        *(extra(tokens, format, None) for tokens in (1, 64) for format in (None, "fp8", "int4", "nvfp4")),
        *(extra(512, format, None) for format in ("fp8", "int4", "mxfp4", "nvfp4")),
        extra(1, "fp8", "fp8"),
    ],
)
def test_q_k_and_v_take_one_launch_and_no_copy_of_their_weights(tokens, format, activations):
    weights = [stack(format, width, 2048) for width in (4096, 512, 512)]
    program = compile_function(
        lambda kernels, x, weights: linears(x, weights, kernels, x.dtype, activations),
        array(tokens, 2048),
        weights,
        backend="auto",
    )
    assert_no_spills(program, "mosaic_linear")
    assert (program.count("custom-call"), program.count("dot")) == (2 if activations else 1, 0)  # Rounding is another.
    assert program.memory.temp_size_in_bytes <= 4 * max(16, tokens) * 5120


@pytest.mark.parametrize("format", ["int4", extra("fp8")])
def test_many_tokens_meet_packed_weights_that_were_unpacked_once(format):
    program = compile_function(
        lambda kernels, x, weight: linears(x, [weight], kernels, x.dtype),
        array(2048, 2048),
        stack(format, 4096, 2048),
        backend="auto",
    )
    assert not program.kernels
    assert program.memory.temp_size_in_bytes // 2**24 in (1, 2, 3)  # The weights in bfloat16, and cuBLAS's workspace.
    assert re.search(
        r"bf16\[4096,(2048|\d+,\d+|\d+,\d+,\d+)\]\S* fusion\(", program.text[program.text.index("ENTRY") :]
    )
