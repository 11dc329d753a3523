"""The Mosaic matmul in its interpreter, on one device, which also looks for races."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax import MoEConfig, MoEJaxError
from moe_jax.kernels import hopper_unpack, linear, permute, table
from moe_jax.kernels.grouped_matmul import Projection, expert_mlp, problem_of
from moe_jax.kernels.grouped_matmul.trial import random_matrix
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
    ("format", "scale"),
    [("int4", 0.75), ("mxfp4", 120), ("mxfp4", 140), *(("fp8", 2.0**power) for power in (-60, -12, 8, 63))],
)
def test_every_pair_of_codes_unpacks_to_its_values(format, scale):
    details = FORMATS[format]
    pairs = np.arange(4**details.bits, dtype=f"uint{2 * details.bits}")[None]
    scales = np.full((1, 2 * pairs.size // details.block[1]), scale, details.scale_dtype)
    wanted = oracle.unpack(Packed(pairs.view(np.int32), scales, format, details.block))
    values = hopper_unpack.VALUES[format](
        jnp.asarray(pairs, jnp.uint32),
        scales[0, 0] if format == "fp8" else scales[:, 0],
        hopper_unpack.as_pairs_on_the_host,
    )
    numbers = ~np.isnan(wanted)  # No checkpoint with FP8's NaN is loaded.
    values = np.float64(values) * hopper_unpack.LEFT_FOR_THE_SUMS.get(format, 1)
    np.testing.assert_array_equal(values[numbers], wanted[numbers])


@pytest.mark.skipif(ON_GPU, reason="The instructions themselves run in the tests below.")
def test_every_pair_of_nvfp4_codes_unpacks_exactly_under_every_scale():
    pairs, scales = np.tile(np.arange(256, dtype=np.uint8), (127, 1)), np.arange(127, dtype=np.uint8)
    weight = Packed(pairs.view(np.int32), scales[:, None].repeat(32, 1), "nvfp4", (1, 16), np.ones((1, 1)))
    with_other_groups = jnp.asarray(scales, jnp.uint32) | 0x7E7E7E00
    values = np.float64(
        hopper_unpack.VALUES["nvfp4"](
            jnp.asarray(pairs, jnp.uint32), with_other_groups, hopper_unpack.as_pairs_on_the_host
        )
    )
    np.testing.assert_array_equal(values * hopper_unpack.LEFT_FOR_THE_SUMS["nvfp4"], oracle.unpack(weight))


def test_a_pair_is_read_into_the_register_from_which_wgmma_takes_it():
    def place(layout, *element):
        """The warp, the lane, the register and the place in it."""
        layout = layout.to_mgpu()
        index = np.array(layout.tiling.tile_indices(element))
        thread = [*layout.warp_dims, *layout.lane_dims]
        return *index[thread], *np.delete(index, [*thread, layout.vector_dim]), index[layout.vector_dim]

    for row, byte, half in np.ndindex(128, 16, 2):
        assert place(plgpu.Layout.WGMMA, row, 2 * byte + half) == (*place(hopper_unpack.PAIRS, row, byte)[:-1], half)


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
        extra("mxfp4", None, 576, 192, 5),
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
