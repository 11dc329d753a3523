"""Parts that are added to any family, and the fields that `create` refuses."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoEJaxError, surgery, train
from tests.helpers import GRANITE, arrays, assert_close, check_engine, expected, extra, make_layer

FIELDS = {"model_type": "qwen3_moe", "vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "head_dim": 8}
FIELDS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}
FIELDS |= {"moe_intermediate_size": 8, "initializer_range": 0.3}
LINEAR = {"layers": [0], "num_heads": 2, "key_dim": 8, "value_dim": 4}
INDEXER = {"num_heads": 16, "head_dim": 8, "top_k": 2, "pool": 2}
NGRAMS = {"layers": [1], "num_heads": 2, "head_dim": 4, "least_rows": 30, "separator_id": 0}
MIXES = {
    "sinkhorn": {
        "residual": {"kind": "sinkhorn", "count": 2},
        "linear_attention": LINEAR | {"kind": "kda"},
        "indexer": INDEXER | {"pooling": "gated"},
        "ngrams": NGRAMS,
        "experts": {"latent_size": 16, "selection_bias": True},
    },
    "gated": {"residual": {"kind": "gated", "count": 3, "rank": 4}, "linear_attention": LINEAR | {"kind": "mamba2"}},
    "attention": {"residual": {"kind": "attention", "block_size": 1}, "indexer": INDEXER, "ngrams": NGRAMS},
}


@pytest.mark.parametrize("mix", MIXES)
def test_a_model_with_parts_is_exported_under_a_type_of_its_own_and_loads_again(mix, tmp_path):
    train.export(model := moe_jax.create(FIELDS, parts=MIXES[mix]), tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "moe_jax"
    again = moe_jax.load(tmp_path / "out")
    assert again.config == model.config != moe_jax.create(FIELDS).config
    np.testing.assert_equal(arrays(again), arrays(model))


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["sinkhorn", extra("gated"), extra("attention")])
def test_the_engine_continues_a_model_with_parts_as_its_call_does(mix):
    model, text = moe_jax.create(FIELDS, parts=MIXES[mix]), np.random.default_rng(0).integers(1, 64, (2, 32))
    for length in range(24, 32):
        text[:, length] = model(text)[:, length - 1].argmax(-1)
    check_engine(model, text[:, :24], text[:, 24:].tolist())


@pytest.mark.slow
def test_a_loaded_model_gets_a_selection_bias_that_starts_at_zero_and_is_trained():
    wanted, plain = expected("granite"), moe_jax.load(GRANITE, dtype="float32", layout="dep2", num_slots=10)
    model = surgery.extend(plain, {"experts": {"selection_bias": True}})
    logits, aux = model(wanted["input_ids"], return_aux=True)
    assert_close(logits, wanted["logits"], 1e-4)
    train.Trainer(model, optax.sgd(0.0), bias_update_rate=0.01).step(wanted["input_ids"])
    bias, counts = model.layers[0].moe.router.selection_bias[...], np.asarray(aux.counts[0])
    assert bias[counts.argmax()] < 0 < bias[counts.argmin()]


@pytest.mark.parametrize(
    ("changes", "parts", "message"),
    [
        ({"num_expert": 4}, None, "Unknown field 'num_expert'. Did you mean 'num_experts'"),
        ({"depth_of_it": 4}, None, "Unknown field 'depth_of_it'"),
        ({"architectures": ["Mine"], "hiden_size": 4, "a_publishers_key": 1}, None, "Did you mean 'hidden_size'"),
        ({"rope_parameters": {"rope_thetta": 5}}, None, "Did you mean 'rope_theta'"),
        ({}, {"residuals": {}}, "Did you mean 'residual'"),
        ({}, {"residual": {"kind": "sinkhorn", "counts": 2}}, "Did you mean 'count'"),
        ({}, {"residual": {"count": 2}}, "Unknown kind None"),
        ({}, {"linear_attention": LINEAR | {"kind": "kda", "layers": [2]}}, "from 0 to 1"),
        ({}, {"linear_attention": LINEAR | {"kind": "kda", "key_dim": 0}}, "key_dim must be"),
        ({}, {"experts": {"selection_bias": "yes"}}, "True or False"),
        ({"use_sliding_window": True}, {"indexer": INDEXER | {"layers": [0]}}, "Layer 0 cannot take an indexer"),
    ],
)
def test_a_misspelt_field_or_part_is_refused(changes, parts, message):
    with pytest.raises(MoEJaxError, match=message):
        moe_jax.create(FIELDS | changes, parts=parts)


def test_transformers_keys_pass_and_another_familys_gets_a_warning(caplog):
    moe_jax.create(FIELDS | {"num_hidden_layers": 1, "use_cache": True, "router_aux_loss_coef": 0.1, "kv_lora_rank": 4})
    assert [record.getMessage() for record in caplog.records] == [
        "The field 'kv_lora_rank' has no effect on this model."
    ]


class Given(nnx.Module):
    """A router whose choices are fixed."""

    def __init__(self, ids, weights, width):
        self.ids, self.weights, self.width = nnx.data(ids), nnx.Param(weights), width

    def __call__(self, x, mask):
        return moe_jax.Routing(self.ids, self.weights[...], jnp.zeros((len(x), self.width)))


@pytest.mark.parametrize("layout", ["single", "dep2"])
def test_a_router_may_choose_any_number_of_experts_and_those_past_the_last_return_their_input(layout):
    layer, rng = make_layer(moe_jax.MoEConfig(16, 8, 4, 1), layout=layout), np.random.default_rng(0)
    x, weights = np.float32(rng.normal(size=(10, 16))), np.float32(rng.random((10, 5)))
    ids = np.where(rng.random((10, 5)) < 0.3, -1, rng.random((10, 6)).argsort()[:, :5])
    gate, up, down = (np.asarray(getattr(layer.experts, name)[...]) for name in ("gate", "up", "down"))
    each = [(jax.nn.silu(x @ gate[i].T) * (x @ up[i].T)) @ down[i].T for i in range(4)] + [x, x, 0 * x]
    layer.router = Given(jnp.asarray(ids), jnp.asarray(weights), 6)
    y, aux = layer(x, return_aux=True)
    assert_close(y, (weights[..., None] * np.array(each)[ids, np.arange(10)[:, None]]).sum(1))
    np.testing.assert_array_equal(aux.counts, [(ids == expert).sum() for expert in range(4)])
