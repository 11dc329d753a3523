"""The Mosaic matmul in its interpreter, on one device, which also looks for races."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from moe_jax import MoEConfig, MoEJaxError
from moe_jax.kernels import grouped_matmul, linear, table, trust
from moe_jax.kernels.dense import ACTIVATIONS
from moe_jax.kernels.grouped_matmul import Projection, expert_mlp, mosaic, mosaic_matmul, mosaic_unpack, problem_of
from moe_jax.kernels.grouped_matmul.trial import random_matrix
from moe_jax.kernels.linear import mosaic as mosaic_linear
from moe_jax.quant.activations import quantize_rows
from moe_jax.quant.packed import FORMATS, Packed, Storage
from tests import oracle
from tests.helpers import ON_GPU, assert_close, extra, make_layer

needs_race_detection = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="Older interpreters only print the races that they find."
)
BFLOAT16 = jnp.dtype("bfloat16")


class Experts(mosaic.Mosaic):
    interpret = not ON_GPU


class Linear(mosaic_linear.Mosaic):
    interpret = not ON_GPU


def twin_of_as_pairs(bits, *, keep=2**32 - 1, put=0, factor=1.0):
    """The same arithmetic, by a table of every bfloat16, since XLA's CPU code takes subnormals for zero."""
    with np.errstate(all="ignore"):
        values = (np.float64(np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)) * factor).astype(BFLOAT16)
    halves = lax.bitcast_convert_type(bits & np.uint32(keep) | np.uint32(put), jnp.uint16)
    return jax.pure_callback(values.take, jax.ShapeDtypeStruct(halves.shape, BFLOAT16), halves).reshape(len(bits), -1)


@pytest.fixture(autouse=True)
def with_the_twin(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(mosaic_unpack, "as_pairs", twin_of_as_pairs)
    monkeypatch.setattr(mosaic_matmul, "_MOST_PROGRAMS", 3)  # So that each takes several blocks.


@pytest.mark.skipif(ON_GPU, reason="The instructions themselves run in the tests below.")
@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_every_byte_unpacks_to_its_two_values(format):
    codes = np.arange(256, dtype=np.uint8)[None]
    ones = np.full((1, 16), 127 if format == "mxfp4" else 1, FORMATS[format].scale_dtype)
    values = mosaic_unpack.VALUES[format](jnp.asarray(codes, jnp.uint32))
    np.testing.assert_array_equal(
        np.float64(values), oracle.unpack(Packed(codes.view(np.int32), ones, format, (1, 32)))
    )


def test_every_scale_byte_is_its_power_of_two():
    exponents = np.arange(1, 255, dtype=np.uint8)
    np.testing.assert_array_equal(np.float64(mosaic_unpack.scale_values(exponents)), 2.0 ** (exponents - 127.0))


def test_a_byte_is_read_into_the_register_from_which_wgmma_takes_its_pair():
    def place(layout, *element):
        """The warp, the lane, the register and the place in it."""
        layout = layout.to_mgpu()
        index = np.array(layout.tiling.tile_indices(element))
        thread = [*layout.warp_dims, *layout.lane_dims]
        return *index[thread], *np.delete(index, [*thread, layout.vector_dim]), index[layout.vector_dim]

    for row, byte, half in np.ndindex(128, 16, 2):
        assert place(plgpu.Layout.WGMMA, row, 2 * byte + half) == (*place(mosaic_unpack.PAIRS, row, byte)[:-1], half)


def matrix(seed, format, *shape):
    weight = random_matrix(seed, shape, Storage(format, FORMATS[format].block if format in FORMATS else None))
    return weight, oracle.unpack(weight) if format in FORMATS else np.float64(weight.astype(BFLOAT16))


@needs_race_detection
@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "activations", "hidden", "width", "tokens"),
    [
        ("bfloat16", None, 384, 64, 20),
        ("int4", None, 768, 64, 5),
        ("fp8", "fp8", 384, 128, 5),
        extra("mxfp4", None, 576, 192, 5),
        extra("fp8", None, 512, 256, 70),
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
    kernel = dataclasses.replace(Experts.default(problem_of(weights[0], tokens, 2, 6, BFLOAT16), None), stages=2)

    @jax.jit
    def run(x, mlp):
        x = quantize_rows(x) if activations else x
        return expert_mlp(kernel, ACTIVATIONS["clamped_swiglu"], x, ids, shares, mlp, dtype=BFLOAT16)

    def project(rows, i, expert):
        rows = np.float64(rows.astype(BFLOAT16))
        return (oracle.through_fp8(rows) if activations else rows) @ values[i][expert].T + np.float64(biases[i][expert])

    wanted = sum(
        project(oracle.activate("clamped_swiglu", project(x, 0, expert), project(x, 1, expert)), 2, expert)
        * (shares * (ids == expert)).sum(1, keepdims=True)
        for expert in (0, 2)
    )
    assert_close(run(x, list(map(Projection, weights, biases))), wanted, 8e-3)


@needs_race_detection
@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "activations", "tokens"),
    [
        ("mxfp4", None, 3),
        ("fp8", None, 20),
        extra("fp8", "fp8", 70),
        extra("bfloat16", None, 64),
        extra("int4", None, 1),
    ],
)
def test_several_matrices_in_one_launch_are_right_and_have_no_race(format, activations, tokens):
    weights, values = zip(matrix(0, format, 192, 384), matrix(1, format, 64, 384), strict=True)
    x = np.random.default_rng(0).normal(size=(tokens, 384)).astype(BFLOAT16)
    kernel = Linear.default(linear.Problem(tokens, 384, (192, 64), "bfloat16", Storage.of(weights[0])), None)
    outs = jax.jit(lambda x, weights: linear.multiply(kernel, jnp.dtype("float32"), x, weights, bool(activations)))
    tolerance = 3e-3 if format == "int4" else 1e-5  # Only a code times a bfloat16 scale is rounded.
    for out, wanted in zip(outs(x, list(weights)), values, strict=True):
        assert_close(out, (oracle.through_fp8(x) if activations else np.float64(x)) @ wanted.T, tolerance)


@needs_race_detection
@pytest.mark.matrix
@pytest.mark.parametrize(
    ("trial", "kernel"),
    [
        (grouped_matmul.TRIALS["plain"], Experts),
        (grouped_matmul.TRIALS["fp8-by-fp8"], Experts),
        (linear.TRIALS["int4"], Linear),
    ],
)
def test_it_passes_its_first_use_trials(trial, kernel):
    assert trust.compare(trial, kernel.default(trial.problem, None), BFLOAT16, jax.devices()[0]) is None


@pytest.mark.parametrize(
    ("width", "dtype", "message"), [(64, "float32", "16-bit activations"), (96, "bfloat16", "multiples of 64")]
)
def test_what_it_cannot_run_is_an_error(monkeypatch, width, dtype, message):
    for name in ("pallas", "mosaic"):
        monkeypatch.setitem(
            table.BACKENDS, name, table.BACKENDS[name]._replace(obstacle=lambda _: None, on_trial=False)
        )
    layer = make_layer(MoEConfig(64, width, 4, 2), dtype=dtype, kernels="mosaic")
    with pytest.raises(MoEJaxError, match=f"kernels='mosaic' cannot run: .*{message}"):
        jax.eval_shape(layer, np.zeros((4, 64), np.float32))
