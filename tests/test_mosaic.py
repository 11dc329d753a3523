"""The Mosaic matmul in its interpreter, on one device, which also looks for races."""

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
from moe_jax.kernels.hopper import unpacking
from moe_jax.kernels.pairing import plan_tiles, take
from moe_jax.quant.packed import FORMATS, Packed, Storage
from moe_jax.quant.quantize import quantize_rows
from tests import oracle
from tests.helpers import (
    MOSAIC,
    ON_GPU,
    assert_close,
    extra,
    gathered_matmul,
    kernel_of,
    kernels,
    make_layer,
    with_its_backend,
)

BFLOAT16 = jnp.dtype("bfloat16")


def default(operation, problem):
    """With so few programs that each takes several blocks."""
    return table.kernel_class(operation, "mosaic").default(problem, kernels(MOSAIC).target).with_few_programs()


@pytest.mark.skipif(ON_GPU, reason="The instructions themselves run in the tests below.")
@pytest.mark.parametrize(
    ("format", "scales"),
    [
        ("int4", [0.75, -(2.0**-60), 2.0**50, 0]),
        ("mxfp4", range(10, 240)),
        ("nvfp4", range(127)),
        *(("fp8", [2.0**power]) for power in (-60, -12, 8, 63)),
    ],
)
def test_every_code_unpacks_exactly_in_every_place_and_under_every_scale(format, scales):
    details, rng, rows = FORMATS[format], np.random.default_rng(0), 2**14
    codes = rng.permuted(
        np.arange(256, dtype=np.uint8).repeat(rows // 256)[:, None].repeat(8 * details.bits, 1), axis=0
    )
    scales = rng.choice(np.array(scales, details.scale_dtype), (rows, -(-64 // details.block[1])))
    overall = np.ones((1, 1)) if details.has_overall_scale else None
    wanted = oracle.unpack(Packed(codes.view(np.int32), scales, format, (1, min(64, details.block[1])), overall))
    joined = scales.view(f"uint{8 * scales.shape[1]}") if scales.dtype == np.uint8 else scales
    values = unpacking.unpack(format, codes.view(np.uint32), list(jnp.asarray(joined.T)), interpret=True)
    values, numbers = np.float64(values), ~np.isnan(wanted)  # No checkpoint with FP8's NaN is loaded.
    np.testing.assert_array_equal(values[numbers] * unpacking.LEFT_FOR_THE_SUMS[format], wanted[numbers])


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


def matrix(seed, format, *shape):
    weight = random_matrix(seed, shape, Storage(format, FORMATS[format].block if format in FORMATS else None))
    return weight, oracle.unpack(weight) if format in FORMATS else np.float64(weight.astype(BFLOAT16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "activations", "hidden", "width", "tokens"),
    [
        ("bfloat16", None, 384, 64, 20),
        ("int4", None, 768, 64, 5),
        ("fp8", "fp8", 384, 128, 5),
        ("mxfp4", None, 1344, 64, 150),  # The last block overhangs, in both directions.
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
    weights, values = zip(*(matrix(i, format, *shape) for i, shape in enumerate(shapes)), strict=True)
    biases = [rng.normal(size=shape[:2]).astype(BFLOAT16) for shape in shapes]
    x, shares = rng.normal(size=(tokens, hidden)).astype(BFLOAT16), rng.random((tokens, 2), np.float32)
    ids = rng.permuted(np.tile(np.int32([-1, 0, 2]), (tokens, 1)), axis=1)[:, :2]
    problem = problem_of(weights[0], tokens, 2, 6, BFLOAT16, activations, activation="clamped_swiglu")
    chosen = with_its_backend(default("grouped_matmul", problem).changed({"stages": 2}), problem)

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
    assert_close(run(x, list(map(Projection, weights, biases))), wanted, 8e-3)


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
        tiles, kernel = plan_tiles(ids, 3, rows), kernel_of("grouped_matmul", "mosaic", inputs=64, stages=2)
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
        extra("bfloat16", None, 64),
        extra("int4", None, 1),
    ],
)
def test_several_matrices_in_one_launch_are_right_and_have_no_race(format, activations, tokens):
    weights, values = zip(matrix(0, format, 192, 384), matrix(1, format, 64, 384), strict=True)
    x = np.random.default_rng(0).normal(size=(tokens, 384)).astype(BFLOAT16)
    kernel = default("linear", linear.DenseProblem(tokens, 384, (192, 64), "bfloat16", Storage.of(weights[0])))
    rounder = activations and permute.choose(kernels(MOSAIC), BFLOAT16, "fp8")
    outs = jax.jit(lambda x, weights: linear.multiply_each(kernel, jnp.dtype("float32"), x, weights, rounder))
    # A weight is rounded to bfloat16, and so is FP8's scale, unless the tensor cores take FP8 itself.
    tolerance = 1e-5 if activations else {"int4": 2**-8, "fp8": 2**-7}.get(format, 1e-5)
    for out, wanted in zip(outs(x, list(weights)), values, strict=True):
        assert_close(out, (oracle.through_fp8(x) if activations else np.float64(x)) @ wanted.T, tolerance)


@pytest.mark.parametrize(
    ("width", "dtype", "message"), [(64, "float32", "16-bit activations"), (96, "bfloat16", "multiples of 64")]
)
def test_what_it_cannot_run_is_an_error(width, dtype, message):
    layer = make_layer(MoEConfig(64, width, 4, 2), dtype=dtype, kernels=MOSAIC)
    with pytest.raises(MoEJaxError, match=f"kernels='{MOSAIC}' cannot run: .*{message}"):
        jax.eval_shape(layer, np.zeros((4, 64), np.float32))
