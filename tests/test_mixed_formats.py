"""Models in which each weight has a format of its own: their results and gradients, and reading their shards."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax.checkpoint.copying import copy_weights
from moe_jax.checkpoint.load import LoadOptions, make_runtime
from moe_jax.checkpoint.packing import FormatMap
from moe_jax.checkpoint.reading.shards import read_weight
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.reading.views import Converted
from moe_jax.checkpoint.skeleton import fill_randomly, place, skeleton
from moe_jax.moe.weights import packed_shapes
from moe_jax.quant.packed import FORMATS, Packed, Storage, codes_of, pack_codes, random_packed
from moe_jax.sharding import Layout, Partition
from moe_jax.train import Checkpoints, add_lora
from tests import oracle
from tests.helpers import GRANITE, STORAGES, assert_close, assign, expected, extra, variables

GPTQ = Storage("int4", (1, 16), "float16", "uint8", reordered=True)
EVERY = {name: Storage.usual(name) for name in FORMATS} | STORAGES | {"gptq": GPTQ}
PATHS = [f"attention.{name}.weight" for name in ("q", "k", "v", "out")]
PATHS += [f"moe.experts.{name}" for name in ("gate", "up", "down")]
# For the seven matrices of a layer, and then the embeddings.
MIXES = {
    "gguf": "Q4_K Q5_0 Q8_0 IQ4_XS Q4_K Q5_K Q6_K Q6_K",
    "gptq": "gptq gptq awq gptq gptq gptq gptq int8-channel",
    **{name: f"{name} " * 8 for name in EVERY if name != "gptq"},
}
IDS = expected("granite")["input_ids"]


def packed_model(mix, layout="single"):
    *in_layer, table = (EVERY[name] for name in MIXES[mix].split())
    format = FormatMap(mix, (frozenset(zip(PATHS, in_layer, strict=True)),), frozenset({("embedding.weight", table)}))
    source = open_source(GRANITE, num_layers=1)
    model = place(skeleton(source.config, make_runtime(source, LoadOptions(layout=layout, dtype="float32")), format))
    fill_randomly(model)
    return model


def loss_and_gradients(model):
    add_lora(model, 2)
    for path, variable in variables(model).items():
        if path.endswith(".b"):
            assign(variable, np.random.default_rng(0).normal(0, 0.1, variable.shape))
    gradient = nnx.value_and_grad(lambda model: model.log_probs(IDS).mean(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    return jax.tree.leaves(nnx.jit(gradient)(model))


_IN_CI = [("gguf", "single"), ("gptq", "fsdp2-tep2")]
_OTHERS = [("gptq", "single"), ("gguf", "tep2"), ("gguf", "fsdp2-dep2"), *((mix, "single") for mix in list(MIXES)[2:])]


@pytest.mark.slow
@pytest.mark.parametrize(("mix", "layout"), _IN_CI + [extra(*case) for case in _OTHERS])
def test_logits_and_loras_gradients_are_those_of_the_expanded_weights(mix, layout):
    model = packed_model(mix, layout)
    plain = moe_jax.load(GRANITE, num_layers=1, dtype="float32", kernels="xla")
    for path, variable in variables(plain).items():
        value = variables(model)[path].get_value()
        values = oracle.unpack(value) if isinstance(value, Packed) else np.asarray(value)
        assign(variable, values[: len(variable[...])])
    assert sum(isinstance(one.get_value(), Packed) for one in variables(model).values()) >= 7
    assert_close(model(IDS), plain(IDS), 1e-4)
    for ours, wanted in zip(loss_and_gradients(model), loss_and_gradients(plain), strict=True):
        assert_close(ours, wanted, 1e-4)


@pytest.mark.slow
def test_weights_with_offsets_and_an_order_are_copied_to_another_layout():
    source, target = packed_model("gptq"), packed_model("gptq", "dep2")
    for variable in variables(target).values():
        variable.set_value(jax.tree.map(jnp.zeros_like, variable.get_value()))
    copy_weights(source, target)
    assert_close(target(IDS), source(IDS), 1e-4)
    with pytest.raises(moe_jax.MoEJaxError, match="is int.-in-1x32-float16-scales.* in the new weights"):
        copy_weights(packed_model("gguf"), target)


@pytest.mark.parametrize("name", ["Q5_K", "Q6_K", "awq", "gptq", "int8-channel"])
@pytest.mark.parametrize("dims", [("dense", None), (None, "dense")])
def test_each_rank_converts_only_its_rows_and_gets_their_values(name, dims, monkeypatch):
    monkeypatch.setattr("moe_jax.checkpoint.reading.shards._CONVERTED_AT_ONCE", 512)
    stored, asked = (
        jax.device_get(jax.jit(random_packed, static_argnums=(1, 2))(jax.random.key(0), (7, 128), EVERY[name])),
        [],
    )

    def read(rows):
        asked.extend(rows)
        others = {"offsets": None if stored.offsets is None else stored.offsets[rows], "order": stored.order}
        return pack_codes(np.uint8(codes_of(stored)[rows]), stored.scales[rows], stored.format, stored.block, **others)

    view, wanted = Converted((7, 128), EVERY[name], read).take(np.arange(7)[::-1]), oracle.unpack(stored)[::-1]
    partition = Partition(Layout.parse("tep2"))
    like = jax.ShapeDtypeStruct((8, 128), np.float32)  # A vocabulary is padded so.
    if not (EVERY[name].reordered and dims[1]):
        like = packed_shapes("w", nnx.Param(like, dims=dims, kind="head"), partition, EVERY[name]).get_value()
    weight = read_weight(view, jax.tree.map(lambda x: x.update(sharding=partition.sharding(*dims)), like))
    assert_close(
        oracle.unpack(weight) if isinstance(weight, Packed) else weight, np.pad(wanted, [(0, 1), (0, 0)]), 1e-7
    )
    assert sorted(asked) == sorted([*range(7)] * (1 if dims[0] else 2))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tep2", extra("single")])
def test_a_step_that_trained_a_table_which_is_now_packed_opens_whole(layout, tmp_path):
    """Release 0.2.0 expanded a head or embeddings that were stored packed, so a run with no LoRA trained them."""
    old, new = packed_model("gguf", layout), packed_model("gguf", layout)
    values = oracle.unpack(old.embedding.weight.get_value())
    old.embedding = moe_jax.load(GRANITE, num_layers=1, dtype="float32", layout=layout).embedding
    assign(old.embedding.weight, 2 * values)

    def optimizer_of(model):
        return nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, old, optimizer_of(old))
        with pytest.raises(moe_jax.MoEJaxError, match=r"trained embedding.weight.*Call restore\(model\) before"):
            checkpoints.restore(new, optimizer_of(new))
        checkpoints.expand_trained_tables(new)
        assert_close(new.embedding.weight[...], values, 1e-7)
        checkpoints.restore(new := packed_model("gguf", layout))
        checkpoints.restore(new, optimizer_of(new))
    assert new.embedding.weight[...].sharding.is_equivalent_to(old.embedding.weight[...].sharding, 2)
    assert_close(new.embedding.weight[:259], 2 * values[:259], 1e-7)
