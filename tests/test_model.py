"""Whole models against transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import Layout, MoEJaxError
from tests.helpers import GRANITE, TRITON, arrays, assert_close, assign, check_against_transformers, expected, extra

WANTED = expected("granite")
IDS, LOGITS = WANTED["input_ids"], WANTED["logits"]


@pytest.fixture(scope="module")
def model():
    return moe_jax.load(GRANITE, dtype="float32")


@pytest.mark.parametrize(
    ("layout", "kernels"),
    [
        ("dep8", "auto"),
        pytest.param("fsdp2-ttp2", "auto", marks=pytest.mark.slow),
        extra("ttp2ep4", "interpret"),
        *[extra(layout, "auto") for layout in ("tep8", "dtp4", "ttp4", "dtp2ep2", "dp2-dep2")],
        *[extra(layout, "interpret") for layout in ("single", "dep4")],
    ],
)
def test_logits_and_greedy_tokens_match_transformers(layout, kernels):
    check_against_transformers(moe_jax.load(GRANITE, layout=layout, dtype="float32", kernels=kernels), "granite")


@pytest.mark.slow
def test_a_model_runs_on_a_callers_explicit_mesh():
    layout = Layout.from_mesh(jax.make_mesh((2, 2), ("data", "model")), dp="data", ep="model", attention_dp=False)
    with jax.set_mesh(layout.mesh):
        model = moe_jax.load(GRANITE, layout=layout, dtype="float32")
        logits = model(jax.device_put(IDS, jax.P("data")))
    assert logits.sharding.spec[0] == "data"
    check_against_transformers(model, "granite")


def test_the_checkpoints_own_type_is_the_default():
    model = moe_jax.load(GRANITE)
    assert model.layers[0].moe.experts.gate.dtype == jnp.bfloat16
    logits = model(IDS)
    assert logits.dtype == jnp.float32
    # A few tokens are routed differently after rounding.
    assert np.median(np.abs(logits - LOGITS)) < 0.01 * np.abs(LOGITS).max()


@pytest.mark.slow
def test_gradients_match_differences_and_agree_between_layouts(model):
    def loss(model):
        return -jnp.take_along_axis(jax.nn.log_softmax(model(IDS[:, :-1])), IDS[:, 1:, None], -1).mean()

    gradients = arrays(nnx.jit(nnx.grad(loss))(model))
    for layout in ("dep2", "tep4"):
        sharded = arrays(nnx.jit(nnx.grad(loss))(moe_jax.load(GRANITE, layout=layout, dtype="float32")))
        for path, gradient in gradients.items():
            assert_close(sharded[path][: len(gradient)], gradient, 1e-4)

    moved, gradient = nnx.clone(model), gradients["layers.1.attention.k.weight"]
    start, losses = np.asarray(model.layers[1].attention.k.weight[...]), []
    for step in (2e-3, -2e-3):
        assign(moved.layers[1].attention.k.weight, start + step * gradient / np.linalg.norm(gradient))
        losses.append(loss(moved))
    assert_close((losses[0] - losses[1]) / 4e-3, np.linalg.norm(gradient), 1e-2)


def test_padding_on_either_side_changes_nothing_and_is_not_counted(model):
    ids, mask = np.full((2, 24), -100), np.zeros((2, 24), int)
    ids[0, :10], ids[1, 9:] = IDS[0, :10], IDS[1, :15]
    mask[ids >= 0] = 1
    logits, aux = model(ids, attention_mask=mask, return_aux=True)
    assert_close(logits[0, :10], LOGITS[0, :10], 1e-4)
    assert_close(logits[1, 9:], LOGITS[1, :15], 1e-4)
    assert np.isfinite(logits).all()
    assert aux.counts.sum(1).tolist() == [25 * 3] * 2
    assert (aux.ids[mask == 0] == -1).all()


def test_packed_sequences_longer_than_a_block_do_not_see_each_other(model):
    segments, positions = np.divmod(np.arange(12 * 24)[None], 24)
    logits = model(np.tile(IDS.ravel(), 6)[None], segment_ids=segments, positions=positions)
    assert_close(logits.reshape(12, 24, -1), np.tile(LOGITS, (6, 1, 1)), 1e-4)


@pytest.mark.parametrize("kernels", ["auto", extra(TRITON)])
def test_segments_may_interleave_and_padding_may_lie_inside_them(model, kernels):
    model = model if kernels == "auto" else moe_jax.load(GRANITE, dtype="float32", kernels=kernels)
    owner = np.random.default_rng(0).permutation(np.repeat([0, 1, -1], [24, 24, 8]))[None]
    ids, positions = np.zeros((2, *owner.shape), int)
    for sequence in (0, 1):
        ids[owner == sequence], positions[owner == sequence] = IDS[sequence], np.arange(24)
    logits = model(ids, attention_mask=owner >= 0, segment_ids=np.where(owner == 1, 2, 9), positions=positions)
    for sequence in (0, 1):
        assert_close(np.asarray(logits)[owner == sequence], LOGITS[sequence], 1e-4)


@pytest.mark.slow
def test_unsorted_kernels_give_second_derivatives_through_attention():
    model = moe_jax.load(GRANITE, dtype="float32", kernels="unsorted", num_layers=1)
    routes = np.broadcast_to(np.arange(3), (1, 8, 1, 3))  # Fixed, so that the loss is smooth.

    def loss(stretch):
        stretched = jax.tree.map(lambda x: x * stretch if x.dtype == jnp.float32 else x, model)
        return stretched.log_probs(IDS[:1, :8], routed_experts=routes).sum()

    slope_and_curvature = jax.jit(lambda stretch: jax.jvp(jax.grad(loss), (stretch,), (1.0,)))
    (behind, _), (_, curvature), (ahead, _) = map(slope_and_curvature, (0.998, 1.0, 1.002))
    assert_close(curvature, (ahead - behind) / 0.004, 1e-2)


def test_embeddings_may_be_given_in_place_of_ids(model):
    assert_close(model(inputs_embeds=np.asarray(model.embedding.weight[...])[IDS]), LOGITS, 1e-4)


def test_routes_replay(model):
    ids = model(IDS, return_aux=True)[1].ids
    assert ids.shape == (2, 24, len(model.moe_layer_ids), 3)
    assert_close(model(IDS, routed_experts=ids, return_aux=True)[0], LOGITS, 1e-4)
    other = ids.at[:, :, 1].set((ids[:, :, 1] + 1) % 8)
    logits, aux = model(IDS, routed_experts=other, return_aux=True)
    np.testing.assert_array_equal(aux.ids, other)
    assert np.abs(logits - LOGITS).max() > 0.1


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": IDS[0]}, r"must be \[batch, length\]"),
        ({"input_ids": [[1, 2], [3]]}, "rectangular"),
        ({"input_ids": [[259]]}, "holds 259, but ids must be from 0 to 258"),
        ({"input_ids": None}, "Give input_ids"),
        ({"inputs_embeds": np.zeros((2, 24, 3))}, r"must have shape \(2, 24, 64\)"),
        ({"input_ids": [[1.0]]}, "must hold integers"),
        ({"attention_mask": np.ones((2, 3))}, "attention_mask has shape"),
        ({"attention_mask": np.where(IDS > 50, 0, -1e9)}, "attention_mask holds -1000000000.0.*additive"),
        ({"routed_experts": np.zeros((2, 24, 3), int)}, r"must have shape \(2, 24, 2, 3\)"),
    ],
)
def test_bad_inputs_are_refused(model, inputs, message):
    with pytest.raises(MoEJaxError, match=message):
        model(**{"input_ids": IDS} | inputs)
