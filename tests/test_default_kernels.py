"""Every default configuration of the matmuls at the published shapes, compiled for GPUs that are not there."""

import itertools
import re

import jax.numpy as jnp
import pytest

from moe_jax.checkpoint.reading.source import open_source
from moe_jax.kernels import router
from moe_jax.kernels.devices import Target
from moe_jax.kernels.grouped_matmul import Projection, choose, expert_mlp, problem_of
from moe_jax.kernels.grouped_matmul.interface import GroupedProblem
from moe_jax.kernels.grouped_matmul.mosaic import Mosaic
from moe_jax.kernels.hopper.blocks import BlockLimits, fitted, side_arrays
from moe_jax.kernels.linear import linears
from moe_jax.kernels.pairing import plan_tiles, take
from moe_jax.kernels.table import kernel_class
from moe_jax.moe.config import routing_rule
from moe_jax.quant.packed import FORMATS
from moe_jax.quant.quantize import quantize_rows
from tests.absent_gpu import GPUS, array, assert_no_spills, compile_function, stack
from tests.bank_conflicts import inner_loop_loads
from tests.helpers import STORAGES, extra, storage_of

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
    """The router and one rank of 16's experts. Returns the program, and the settings that were chosen.

    `format` may be a tuple, with one for each projection.
    """
    config, chosen = open_source(model).config.moe, []
    held, sizes = config.num_experts // 16, [(config.intermediate_size, config.hidden_size)] * 2
    mlp = [
        Projection(stack(own, held, *s), array(held, s[0]) if config.expert_bias else None)
        for own, s in zip(format if isinstance(format, tuple) else [format] * 3, [*sizes, sizes[0][::-1]], strict=True)
    ]

    def layer(kernels, x, logits, mlp):
        ids, weights = router.route(logits, logits[0] if config.selection_bias else None, routing_rule(config), kernels)
        sizes = tokens, config.top_k, config.num_experts
        gate, *others = (projection.weight for projection in mlp)
        problem = problem_of(gate, *sizes, x.dtype, activations, config.expert_bias, config.activation, others)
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
    **dict.fromkeys(["int5", "int6", "int8", *STORAGES], ("qwen3-30b-a3b", (16, 256, 512, 8192), ())),
    **dict.fromkeys(("int8", "Q6_K", "awq", "fp8-32x32"), ("qwen3-30b-a3b", (16, 256, 512, 8192), (16,))),
    "Q4_K": ("qwen3-30b-a3b", (16, 256, 512, 8192), (8192,)),
}
# The budget is 4 instructions a weight. These miss it, and are held to what they take in tiles of each height. In
# tiles of 128 rows, the tensor cores take as long as 8 instructions.
OVER_BUDGET = {
    "nvfp4": {128: 4.3},
    "int5": {128: 4.4},
    "int6": {64: 5.1, 128: 4.7},
    "Q4_K": {128: 4.6},
    "Q5_0": {16: 4.1, 128: 4.6},
    "Q5_K": {16: 5, 32: 4.8, 64: 6.2, 128: 5.7},
    "Q6_K": {16: 4.5, 32: 4.4, 64: 5.6, 128: 5.2},
    "Q2_K": {16: 4.6, 32: 4.5, 64: 5.4, 128: 5.1},
    "IQ4_XS": {128: 4.3},
    "awq": {128: 4.1},
    "int4-g64": {128: 4.2},
    "int8-g128": {16: 4.3, 32: 4.6, 64: 4.7, 128: 4.3},
    "fp8-32x32": {16: 4.1},
    "mxfp8": {16: 4.1, 64: 4.1},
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
        print(f"{format}: {len(loop) / weights:.2f} instructions a weight with {settings}")
        assert {load.ways for load in loads} == {1}
        # Each of a row's four threads loads its codes in 16 bytes at a time, and nothing twice.
        storage, shared = storage_of(format), [load.size for load in loads if load.shared]
        assert shared.count(16) >= weights * FORMATS[storage.format].bits // 32
        assert sum(shared) <= weights * storage.bits / 2 + 16
        assert weights >= 128  # A step of at least 128 x 128, also where 128 does not divide the matrix.
        assert len(loop) <= OVER_BUDGET.get(format, {}).get(settings.rows, 4) * weights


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


@pytest.mark.parametrize(
    ("tokens", "formats", "activations"),
    [
        extra(512, ("int4", None, "Q5_0"), None),
        extra(8192, (None, None, "Q8_0"), None),
        extra(8192, ("Q4_K", "Q5_K", None), None),
        (16, ("fp8-channel", "fp8-channel", "mxfp8"), "fp8"),
        extra(8192, ("fp8-32x32", "fp8-32x32", "fp8-channel"), "fp8"),
    ],
)
def test_hopper_fits_its_blocks_to_each_projections_own_storage(tokens, formats, activations):
    program, _ = experts("qwen3-30b-a3b", tokens, formats, activations)
    assert_no_spills(program, "mosaic_matmul")
    assert len(matmuls(program)) == (2 if formats[0] == formats[1] else 3)
    assert sum(".e4m3.e4m3 " in kernel.ptx for kernel in matmuls(program)) == bool(activations)


def test_every_setting_that_is_tuned_fits_shared_memory_in_every_storage():
    for name, tokens, depth in itertools.product([*FORMATS, *STORAGES, "float32"], (1, 8192), (2048, 2880, 8128)):
        storage = storage_of(name)
        problem = GroupedProblem(tokens, 8, 8, 8, depth, depth, "bfloat16", storage)
        for kernel in [] if Mosaic.obstacle(problem) else Mosaic.candidates(problem, Target(capability=9)):
            limits = BlockLimits(kernel.rows, kernel.outputs, kernel.memory)
            rows, outputs, inputs, stages = fitted(limits, storage, False, [depth], depth)
            arrays = side_arrays(storage, depth)
            codes = inputs * (32 // FORMATS[storage.format].per_word if storage.block else storage.bits) // 8
            stage = 2 * rows * inputs + outputs * (codes + sum(array.step_bytes(inputs) for array in arrays))
            up_front = outputs * sum(array.entries * array.size for array in arrays if not array.inputs_of_a_box)
            assert stages * stage + up_front <= GPUS["h100"].shared_memory - 1024, (name, depth, kernel)


@pytest.mark.parametrize(("tokens", "gpu"), [(64, "a100"), extra(8192, "a100"), extra(1, "h100"), extra(8192, "h100")])
def test_triton_runs_nvfp4(tokens, gpu):
    program, _ = experts("glm-5", tokens, "nvfp4", backend="triton", gpu=gpu)
    assert_no_spills(program, "router", "grouped_matmul", "combine")


ROUTINE_IN_TRITON = [("Q5_K", "a100"), ("awq", "l40s"), ("IQ4_XS", "rtx6000")]


@pytest.mark.parametrize(
    ("name", "gpu"),
    [
        case if case in ROUTINE_IN_TRITON else extra(*case)
        for case in itertools.product(STORAGES, ("a100", "l40s", "h100", "b200", "rtx6000"))
    ],
)
def test_triton_multiplies_by_every_storage_in_both_directions(name, gpu):
    """In the tallest tiles, which take the most registers."""

    def run(kernels, x, inner, ids, gate):
        kernel = kernel_class("grouped_matmul", "triton").default(problem_of(gate, 8192, 8, 8, x.dtype), kernels.target)
        tiles, both = plan_tiles(ids, 8, kernel.rows), [Projection(gate)] * 2
        grads = [take(inner, tiles.pairing.token)] * 2
        return kernel.matmul(x, both, tiles, gather=True, activation="silu"), kernel.input_gradient(grads, both, tiles)

    inputs = array(8, 2048), array(8, 768), array(8, 1, dtype=jnp.int32), stack(name, 8, 768, 2048)
    assert_no_spills(compile_function(run, *inputs, gpu=gpu), "grouped_matmul", "input_gradient")


@pytest.mark.parametrize(
    ("tokens", "format", "activations"),
    [
        (3, None, None),
        (2044, "fp8", "fp8"),
        *(extra(tokens, format, None) for tokens in (1, 64) for format in (None, "fp8", "int4", "nvfp4")),
        *(extra(512, format, None) for format in ("fp8", "int4", "mxfp4", "nvfp4")),
        extra(1, "fp8", "fp8"),
        (1, "int8", None),
        *(extra(tokens, format, None) for tokens in (1, 512) for format in ("Q5_K", "awq", "fp8-32x32")),
        extra(64, "fp8-channel", "fp8"),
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
