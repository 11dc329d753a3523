"""Packed weights: their values, their matmul, and how they are cut and made at load."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax import MoEJaxError
from moe_jax.checkpoint.reading.shards import read_weight
from moe_jax.kernels.grouped_matmul import Projection
from moe_jax.kernels.pairing import plan_tiles, take
from moe_jax.moe.weights import packed_shapes
from moe_jax.quant.packed import FORMATS, Packed, Storage, expand, random_packed
from moe_jax.quant.quantize import quantize
from moe_jax.sharding import Layout, Partition
from tests import oracle
from tests.helpers import (
    FIXTURES,
    GRANITE,
    assert_close,
    copy_checkpoint,
    expected,
    extra,
    gathered_matmul,
    kernels_of,
    variables,
)


def ones(format, outputs, inputs, scales):
    byte = {"fp8": 0x38, "mxfp4": 0x22, "int4": 0x99}[format]
    words = np.full((outputs, inputs * FORMATS[format].bits // 8), byte, np.uint8).view(np.int32)
    return Packed(words, np.asarray(scales, FORMATS[format].scale_dtype), format, FORMATS[format].block)


def cut_inputs_in_two(view):
    partition, dims = Partition(Layout(tp=2)), (None, "expert_width")
    variable = nnx.Param(jax.ShapeDtypeStruct(view.shape, np.float32), dims=dims, kind="dense")
    like = packed_shapes("w", variable, partition, Storage.of(view)).get_value()
    return read_weight(view, jax.tree.map(lambda x: x.update(sharding=partition.sharding(*dims)), like))


@pytest.mark.parametrize("kernel", kernels_of("grouped_matmul"))
@pytest.mark.parametrize("format", FORMATS)
def test_the_matmul_and_its_input_gradient_use_the_formats_values(kernel, format):
    weight, rng = random_packed(jax.random.key(0), (3, 136, 160), format), np.random.default_rng(0)
    x, ids = rng.normal(size=(20, 160)).astype(np.float32), rng.integers(3, size=(20, 1))

    def run(x):
        tiles = plan_tiles(ids, 3, 16)
        return take(gathered_matmul(x, [Projection(weight)], tiles, kernel), tiles.pairing.row)

    values = oracle.unpack(weight)[ids[:, 0]]
    assert_close(jax.jit(run)(x)[:, 0], np.einsum("toi,ti->to", values, x))
    assert_close(jax.jit(jax.grad(lambda x: run(x).sum()))(x), values.sum(1))


def test_the_last_fp8_block_may_be_partial():
    values = expand(ones("fp8", 576, 128, [[1], [2], [3], [4], [5]]), jnp.float32)
    assert values[[127, 128, 511, 575], 0].tolist() == [1, 2, 4, 5]


def test_a_shard_may_cut_through_fp8_blocks():
    weight = cut_inputs_in_two(ones("fp8", 4, 384, [[1, 2, 3]]))
    second = jax.tree.map(lambda x: x.addressable_shards[1].data, weight)
    assert expand(second, jnp.float32)[0].tolist() == [2] * 64 + [3] * 128


@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_a_shard_that_cuts_through_a_group_of_32_is_refused(format):
    with pytest.raises(MoEJaxError, match=f"96 inputs, which layout dtp2 cuts to 48 on a rank, but {format} packs"):
        cut_inputs_in_two(ones(format, 1, 96, [[1, 2, 3]]))


@pytest.mark.parametrize(("format", "code"), [("fp8", 0x7F), ("fp8", 0xFF), ("mxfp4", 0xFF)])
def test_a_stored_code_for_nan_is_refused(format, code):
    view = ones(format, 1, 128, [[1] * (1 if format == "fp8" else 4)])
    codes = view.words.view(np.uint8) if format == "fp8" else view.scales
    codes[0, -1] = code - 1
    cut_inputs_in_two(view)
    codes[0, -1] = code
    with pytest.raises(MoEJaxError, match=f"holds {format}'s code for NaN"):
        cut_inputs_in_two(view)
    with pytest.raises(MoEJaxError, match=f"kv_up holds {format}'s code for NaN"):
        read_weight(view, jax.ShapeDtypeStruct(view.shape, np.float32), "kv_up")


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_blocks_of_zeros_stay_zero(format):
    matrix = np.zeros((256, 256), np.float32)
    matrix[3, 5] = 1
    values = oracle.unpack(quantize(matrix, format))
    assert np.flatnonzero(values).tolist() == [3 * 256 + 5]
    assert values[3, 5] == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize(
    ("format", "layout", "error"), [("fp8", "tep4", 0.04), extra("int4", "tep4", 0.11), ("int4-all", "tep2", 0.11)]
)
def test_quantising_at_load_is_close_and_the_same_on_every_layout(format, layout, error):
    whole, cut = (moe_jax.load(GRANITE, quantize=format, layout=name, dtype="float32") for name in ("single", layout))
    stored = load_file(GRANITE / "model.safetensors")["model.layers.1.block_sparse_moe.output_linear.weight"]
    values = oracle.unpack(whole.layers[1].moe.experts.down.get_value())
    assert 0 < np.linalg.norm(values - np.float64(stored)) < error * np.linalg.norm(np.float64(stored))
    ids = expected("granite")["input_ids"]
    assert_close(cut(ids), whole(ids), 1e-4)


@pytest.mark.parametrize(
    ("format", "tied", "dense"),
    [("int4", True, ""), ("int4-all", True, "q k v out embedding"), ("int4-all", False, "q k v out head")],
)
def test_a_packed_model_computes_what_its_expanded_weights_do(format, tied, dense, tmp_path):
    folder = copy_checkpoint(GRANITE, tmp_path / "model", tie_word_embeddings=tied)
    tensors = load_file(GRANITE / "model.safetensors")
    head = {} if tied else {"lm_head.weight": tensors["model.embed_tokens.weight"][::-1].copy()}
    save_file(tensors | head, folder / "model.safetensors")
    model = moe_jax.load(folder, quantize=format, dtype="float32")
    paths = [path for path, variable in variables(model).items() if isinstance(variable.get_value(), Packed)]
    assert {path.removesuffix(".weight").split(".")[-1] for path in paths} == {"gate", "up", "down", *dense.split()}
    moe_jax.train.export(model, tmp_path / "expanded")
    ids = expected("granite")["input_ids"]
    assert_close(model(ids), moe_jax.load(tmp_path / "expanded", kernels="xla")(ids), 1e-4)


def test_a_quantised_checkpoint_stays_packed_and_cannot_be_quantised_again():
    model = moe_jax.load(FIXTURES / "deepseek_v3_fp8")
    for variable in (model.layers[0].mlp.up, model.layers[1].attention.out.weight, model.layers[1].moe.experts.gate):
        assert variable.get_value().words.dtype == jnp.int32
    with pytest.raises(MoEJaxError, match="already quantised, as fp8"):
        moe_jax.load(FIXTURES / "deepseek_v3_fp8", quantize="int4")
