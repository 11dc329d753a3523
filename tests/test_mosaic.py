"""The Mosaic matmul in its interpreter, on one device, which also looks for races."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax import MoEConfig, MoEJaxError
from moe_jax.kernels import linear, permute, table
from moe_jax.kernels.grouped_matmul import Projection, expert_mlp, problem_of
from moe_jax.kernels.grouped_matmul.trial import random_matrix
from moe_jax.kernels.hopper import programs, unpacking
from moe_jax.kernels.pairing import plan_tiles, take
from moe_jax.quant.packed import FORMATS, Packed, Storage, pack_codes
from moe_jax.quant.quantize import quantize_rows
from tests import oracle
from tests.helpers import (
    MOSAIC,
    ON_GPU,
    STORAGES,
    assert_close,
    extra,
    gathered_matmul,
    kernel_of,
    kernels,
    make_layer,
    storage_of,
    with_its_backend,
)

BFLOAT16 = jnp.dtype("bfloat16")


def default(operation, problem):
    """With so few programs that each takes several blocks."""
    return table.kernel_class(operation, "mosaic").default(problem, kernels(MOSAIC).target).with_few_programs()


def unpacked(weight):
    """By the kernel's own instructions, from the bytes of a matrix with 64 inputs."""

    def words(array):
        data = array.view(np.uint8)
        return np.pad(data, [(0, 0), (0, -data.shape[1] % 4)]).view(np.uint32).T

    arrays = {name: getattr(weight, name) for name in ("words", "high_words", "scales", "offsets")}
    arguments = {
        f"{name}{i}": x for name, each in arrays.items() if each is not None for i, x in enumerate(words(each))
    }
    storage = Storage.of(weight)
    return np.float64(programs.run_on_the_host(programs.program(storage), arguments)) * programs.left_for_the_sums(
        storage
    )


def every_code(storage, scales, rows):
    """Each code is in each place equally often."""
    details, rng = FORMATS[storage.format], np.random.default_rng(0)
    codes = rng.permuted(np.tile(np.arange(rows)[:, None] % 2**details.bits, 64).astype(np.uint8), axis=0)
    scales = rng.choice(np.array(scales, storage.scale_dtype), (rows, -(-64 // storage.block[1])))
    others = {"overall_scale": np.ones((1, 1))} if details.has_overall_scale else {}
    others |= {"offsets": rng.integers(256, size=scales.shape, dtype=np.uint8)} if storage.offsets == "uint8" else {}
    return pack_codes(codes, scales, storage.format, (1, min(64, storage.block[1])), **others)


FLOAT16S = [0.7, -0.013, 0, 2.0**-24, -(3.0**-12), 65504]  # Two are subnormal.


@pytest.mark.parametrize(
    ("name", "scales"),
    [
        *((name, [0.75, -(2.0**-60), 2.0**40, 0]) for name in ("int4", "int5", "int6", "int8", "int4-g64", "mxfp8")),
        *((name, FLOAT16S) for name in ("Q4_0", "Q5_0", "Q6_K", "Q8_0", "iq4", "awq", "int8-g128")),
        (Storage("int6", (1, 16), "float32", "uint8"), [0.7, -1e-9, 1e9]),
        ("mxfp4", range(10, 240)),
        ("nvfp4", range(127)),
        ("fp8-channel", [2.0**-60, 0.0007, -300, 2.0**63]),
    ],
    ids=lambda value: str(value) if isinstance(value, Storage) else None,
)
def test_every_code_unpacks_to_its_nearest_bfloat16_in_every_place_once_its_scale_is_rounded(name, scales):
    weight = every_code(storage_of(name), scales, 2**14 if isinstance(scales, range) else 2**11)
    rounded = weight.scales if weight.scales.dtype == np.uint8 else weight.scales.astype(BFLOAT16)
    wanted = oracle.unpack(dataclasses.replace(weight, scales=rounded))
    numbers = ~np.isnan(wanted)  # No checkpoint with FP8's NaN is loaded.
    np.testing.assert_array_equal(unpacked(weight)[numbers], np.float64(wanted.astype(BFLOAT16))[numbers])


@pytest.mark.parametrize(
    "name",
    [
        "Q4_K",
        "Q5_K",
        "Q2_K",
        Storage("int8", (1, 64), "float32", "bfloat16"),
        Storage("int4", (1, 32), None, "float32"),
    ],
    ids=str,
)
def test_an_offset_that_nearly_cancels_costs_little_more_than_rounding_the_exact_weights(name):
    storage, rng = storage_of(name), np.random.default_rng(1)
    weight = every_code(storage, 2.0 ** rng.uniform(-20, 4, 999) * rng.choice([-1, 0, 1], 999), 2**11)
    zeros = rng.uniform(0.4, 0.6, weight.scales.shape) * 2 ** FORMATS[storage.format].bits
    scales = np.float64(weight.scales)
    weight = dataclasses.replace(
        weight, offsets=(-zeros * np.where(scales, scales, 1)).astype(jnp.dtype(storage.offsets))
    )
    wanted = oracle.unpack(weight)

    def error(values):
        return np.linalg.norm((values - wanted) / np.linalg.norm(wanted, axis=1, keepdims=True))

    assert error(unpacked(weight)) < 1.6 * error(np.float64(wanted.astype(BFLOAT16)))


def test_a_thread_holds_the_words_and_the_scale_of_the_rows_that_wgmma_takes_from_it():
    """The unpacking finds its registers by reshaping their arrays to `[bands of 64 rows, columns, 2 rows]`."""

    def place(layout, shape, *element):
        """The warp, the group of four lanes, and the register's band, column and row."""
        layout = layout.to_mgpu()
        index = np.array(layout.tiling.tile_indices(element))
        thread = index[layout.warp_dims[0]], index[layout.lane_dims[0]]
        index[[*layout.warp_dims, *layout.partitioned_lane_dims, layout.vector_dim]] = 0
        registers = layout.registers_shape(shape)
        return *thread, *np.unravel_index(np.ravel_multi_index(index, registers), (2, math.prod(registers) // 4, 2))

    for row, run in np.ndindex(128, 8):
        warp, lanes, band, column, half = place(plgpu.Layout.WGMMA, (128, 64), row, 8 * run)
        assert (band, column, half) == (row // 64, run, row // 8 % 2)
        assert place(unpacking.WORDS, (128, 8), row, run) == (warp, lanes, band, run // 4, half)
        assert place(unpacking.BY_OUTPUT, (128,), row) == (warp, lanes, band, 0, half)


def matrix(seed, name, *shape):
    weight = random_matrix(seed, shape, storage_of(name))
    return weight, oracle.unpack(weight) if isinstance(weight, Packed) else np.float64(weight.astype(BFLOAT16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "activations", "hidden", "width", "tokens"),
    [
        ("bfloat16", None, 384, 64, 20),
        ("int4", None, 768, 64, 5),
        ("fp8", "fp8", 384, 128, 5),
        ("mxfp4", None, 1344, 64, 150),  # The last block overhangs, in both directions.
        ("Q4_K Q4_K Q6_K", None, 512, 64, 5),
        extra("Q5_0 awq bfloat16", None, 1344, 64, 5),
        extra("fp8-channel fp8-channel fp8-32x32", "fp8", 256, 128, 5),
        extra("mxfp8 mxfp8 fp8", "fp8", 256, 128, 5),
        extra("mxfp4", None, 576, 192, 5),
        extra("mxfp4", None, 1024, 64, 5),
        extra("bfloat16", None, 1344, 64, 5),
        extra("nvfp4", None, 768, 64, 5),
        extra("nvfp4", None, 384, 128, 150),
        extra("fp8", None, 512, 256, 150),
        extra("float32", None, 256, 128, 150),
        extra("bfloat16", None, 512, 128, 300),
        extra("int4", None, 384, 128, 150),
        extra("fp8", "fp8", 512, 256, 70),
    ],
)
def test_the_experts_are_right_and_have_no_race(format, activations, hidden, width, tokens):
    rng = np.random.default_rng(0)
    shapes = [(3, width, hidden)] * 2 + [(3, hidden, width)]
    names = (format.split() * 3)[:3]
    weights, values = zip(*(matrix(i, names[i], *shape) for i, shape in enumerate(shapes)), strict=True)
    biases = [rng.normal(size=shape[:2]).astype(BFLOAT16) for shape in shapes]
    x, shares = rng.normal(size=(tokens, hidden)).astype(BFLOAT16), rng.random((tokens, 2), np.float32)
    ids = rng.permuted(np.tile(np.int32([-1, 0, 2]), (tokens, 1)), axis=1)[:, :2]
    problem = problem_of(weights[0], tokens, 2, 6, BFLOAT16, activations, False, "clamped_swiglu", weights[1:])
    chosen = with_its_backend(default("grouped_matmul", problem).changed({"memory": 0}), problem)

    @jax.jit
    def run(x, projections):
        x = quantize_rows(x) if activations else x
        return expert_mlp(chosen, x, ids, shares, projections)

    def project(rows, i, expert):
        rows = np.float64(rows.astype(BFLOAT16))
        return (oracle.through_fp8(rows) if activations else rows) @ values[i][expert].T + np.float64(biases[i][expert])

    wanted = sum(
        project(oracle.activate("clamped_swiglu", project(x, 0, expert), project(x, 1, expert)), 2, expert)
        * (shares * (ids == expert)).sum(1, keepdims=True)
        for expert in (0, 2)
    )
    # Blocks that FP8 wgmma cannot take meet the rounded rows in bfloat16, which tips a few of `down`'s FP8 inputs.
    assert_close(run(x, list(map(Projection, weights, biases))), wanted, 2e-2 if names[0] == "mxfp8" else 8e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "rows", "hidden", "width"), [("float32", 64, 128, 64), extra("bfloat16", 128, 320, 256)]
)
def test_the_gradients_are_right_and_have_no_race(stored, rows, hidden, width):
    """One expert has no rows, one has a few, and one has several tiles."""
    rng, ids = np.random.default_rng(0), np.int32([[0, 2]] * 5 + [[2, -1]] * 260)
    (gate, up), wide = zip(*(matrix(i, stored, 3, width, hidden) for i in (0, 1)), strict=True)
    x, pull = (
        rng.normal(size=(len(ids), hidden)).astype(BFLOAT16),
        rng.normal(size=(*ids.shape, width)).astype(BFLOAT16),
    )

    def loss(x, gate, up):
        tiles, kernel = plan_tiles(ids, 3, rows), kernel_of("grouped_matmul", "mosaic", memory=0)
        gated, raised = (gathered_matmul(x, [projection], tiles, kernel) for projection in (gate, up))
        return (take(gated - raised, tiles.pairing.row) * pull).sum()

    biased = Projection(gate, np.zeros((3, width), np.float32))
    grad_x, (grad_gate, grad_bias), (grad_up, _) = jax.jit(jax.grad(loss, (0, 1, 2)))(x, biased, Projection(up))
    by_expert = np.einsum("tke,tko->teo", ids[:, :, None] == np.arange(3), np.float64(pull))
    assert_close(grad_x, np.tensordot(by_expert, wide[0] - wide[1]), 8e-3)
    assert_close(grad_bias, by_expert.sum(0))
    for grad in (grad_gate, -grad_up):
        assert_close(grad, np.tensordot(by_expert, np.float64(x), (0, 0)), 1e-5 if stored == "float32" else 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "activations", "tokens"),
    [
        ("mxfp4", None, 3),
        ("nvfp4", None, 3),
        ("fp8", None, 20),
        extra("fp8", "fp8", 70),
        extra("fp8-channel", "fp8", 20),
        extra("mxfp8", "fp8", 3),
        extra("bfloat16", None, 64),
        extra("int4", None, 1),
    ],
)
def test_several_matrices_in_one_launch_are_right_and_have_no_race(format, activations, tokens):
    weights, values = zip(matrix(0, format, 192, 384), matrix(1, format, 64, 384), strict=True)
    x = np.random.default_rng(0).normal(size=(tokens, 384)).astype(BFLOAT16)
    kernel = default(
        "linear", linear.DenseProblem(tokens, 384, (192, 64), "bfloat16", Storage.of(weights[0]), bool(activations))
    )
    rounder = activations and permute.choose(kernels(MOSAIC), BFLOAT16, "fp8")
    outs = jax.jit(lambda x, weights: linear.multiply_each(kernel, jnp.dtype("float32"), x, weights, rounder))
    # A weight is rounded to bfloat16, and so is FP8's scale, unless the tensor cores take FP8 itself.
    rounding = {"int4": 2**-8, "fp8": 2**-7, "mxfp8": 2**-7}.get(format, 1e-5)
    tolerance = 1e-5 if activations and format != "mxfp8" else rounding
    for out, wanted in zip(outs(x, list(weights)), values, strict=True):
        assert_close(out, (oracle.through_fp8(x) if activations else np.float64(x)) @ wanted.T, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "outputs", "inputs"),
    [
        ("Q5_K", 64, 1344),  # No array beside the words has rows that TMA can cut.
        ("awq", 64, 1024),  # The scales' box is for four steps, and the zero points come up front.
        ("fp8-32x32", 128, 192),
        *((pytest.param if ON_GPU else extra)(name, 128, 768) for name in [*STORAGES, "int5", "int6", "int8"]),
        *(extra(name, 64, 2688) for name in ("Q6_K", "Q5_0", "int4-g64")),  # The last step overhangs.
        *(extra(name, 1344, 1344) for name in ("fp8-32x32", "fp8", "int8-g128", "int8-channel")),
        extra("awq", 64, 4096),
        extra(Storage("int4", (1, 192), "float32"), 64, 1536),
        extra(Storage("int4", (1, 16), "float32", "uint8"), 64, 512),
        extra(Storage("fp8", (2**20, 2**20), "bfloat16"), 128, 256),
        extra(Storage("fp8", (96, 64)), 384, 256),
    ],
    ids=str,
)
def test_each_weight_meets_its_own_scale_offset_and_high_bits(name, outputs, inputs):
    weight, values = matrix(0, name, outputs, inputs)
    x = np.random.default_rng(0).normal(size=(8, inputs)).astype(BFLOAT16)
    problem = linear.DenseProblem(8, inputs, (outputs,), "bfloat16", Storage.of(weight))
    kernel = kernel_of("linear", "mosaic").with_few_programs()
    assert kernel.suits(problem, kernel.target)
    out = jax.jit(kernel.multiply, static_argnums=2)(x, weight, jnp.dtype("float32"))
    assert_close(out, np.float64(x) @ values.T, 2**-8)


@pytest.mark.parametrize(
    ("down", "width", "message"),
    [
        (Storage("int4", (1, 48)), 192, "cannot unpack int4-in-1x48"),
        (Storage("fp8", (16, 128)), 128, "cannot unpack fp8-in-16x128"),
        (Storage("mxfp4", (1, 16)), 128, "cannot unpack mxfp4-in-1x16"),
        (STORAGES["Q5_K"], 2880, "as long as 2880 inputs to be multiples of 256"),
    ],
)
def test_a_down_projection_that_it_cannot_unpack_is_declined(down, width, message):
    gate, down = Storage.usual("int4").shapes((2, width, 256)), down.shapes((2, 256, width))
    problem = problem_of(gate, 4, 2, 2, BFLOAT16, up_and_down=(gate, down))
    assert message in table.kernel_class("grouped_matmul", "mosaic").obstacle(problem)
    assert not table.kernel_class("grouped_matmul", "triton").obstacle(problem)


@pytest.mark.parametrize(
    ("width", "dtype", "message"), [(64, "float32", "16-bit activations"), (96, "bfloat16", "multiples of 64")]
)
def test_what_it_cannot_run_is_an_error(width, dtype, message):
    layer = make_layer(MoEConfig(64, width, 4, 2), dtype=dtype, kernels=MOSAIC)
    with pytest.raises(MoEJaxError, match=f"kernels='{MOSAIC}' cannot run: .*{message}"):
        jax.eval_shape(layer, np.zeros((4, 64), np.float32))
