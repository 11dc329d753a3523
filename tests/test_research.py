"""Looking inside a model, changing its parts, creating one, and training for other objectives."""

import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import moe_jax
from moe_jax import MoEJaxError, train
from tests.helpers import (
    CHECKPOINTS,
    FIXTURES,
    GRANITE,
    NEWER,
    arrays,
    assert_close,
    expected,
    extra,
    greedy,
    tokens_of,
)

WANTED = expected("granite")
IDS, LOGITS = WANTED["input_ids"], WANTED["logits"]


@pytest.fixture
def model():
    return moe_jax.load(GRANITE, dtype="float32")


def fields_of(name):
    return json.loads((FIXTURES / name / "config.json").read_text())


def next_log_probs(logits):
    return np.take_along_axis(np.asarray(jax.nn.log_softmax(logits[:, :-1])), IDS[:, 1:, None], -1)[..., 0]


class Wrapped(nnx.Module):
    def __init__(self, block, gain=1.0):
        self.block, self.gain = block, nnx.Param(jnp.float32(gain))

    def __call__(self, x, context):
        return x + self.gain * (self.block(x, context) - x)


class Skipped(nnx.Module):
    def __call__(self, x, context):
        return x


@pytest.mark.parametrize("layout", ["single", extra("dep4"), extra("tep2")])
def test_hidden_states_run_from_the_embeddings_through_each_block_to_transformers_logits(layout):
    model = moe_jax.load(GRANITE, dtype="float32", layout=layout)
    hidden = model.hidden_states(IDS)
    assert hidden.shape == (3, 2, 24, 64)
    assert_close(
        hidden[0], 1.5 * np.float32(load_file(GRANITE / "model.safetensors")["model.embed_tokens.weight"])[IDS]
    )
    assert_close(model.layers[0](hidden[0]), hidden[1])
    assert_close(model.unembed(model.layers[1](hidden[1])), LOGITS, 1e-4)


def test_log_probs_take_a_temperature(model):
    assert_close(model.log_probs(IDS, temperature=0.5), next_log_probs(LOGITS / 0.5), 1e-4)


def test_a_wrapped_block_changes_nothing_and_one_that_is_skipped_routes_nothing(model):
    one_layer = moe_jax.load(GRANITE, dtype="float32", num_layers=1)(IDS)
    model.layers[0] = Wrapped(model.layers[0])
    llm = moe_jax.LLM(model, max_num_tokens=64, max_batch_size=2)
    assert tokens_of(llm.generate(IDS, greedy())) == WANTED["greedy"].tolist()
    model.layers[1] = Skipped()
    logits, aux = model(IDS, return_aux=True)
    assert_close(logits, one_layer)
    assert aux.counts.sum(1).tolist() == [IDS.size * 3, 0]


@pytest.mark.slow
def test_a_wrappers_own_weights_train_and_it_cannot_be_exported(model, tmp_path):
    model.layers[1] = Wrapped(model.layers[1])
    train.Trainer(model, optax.sgd(0.1), balance_loss=0.1).step(IDS)
    assert model.layers[1].gain[...] != 1
    with pytest.raises(MoEJaxError, match="layers.1 is a Wrapped"):
        train.export(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.log_probs(IDS, temperature=0), "temperature must be a positive number"),
        (lambda model: model.hidden_states(IDS, mask=IDS), "Unknown argument 'mask'"),
        (lambda model: model.unembed(LOGITS), "last axis must be 64"),
        (lambda model: model.layers[0](np.zeros((24, 64))), r"shape \[batch, length, 64\]"),
        (lambda model: (model.layers.pop(), model(IDS)), "none may be added or removed"),
        (lambda _: moe_jax.create("config.json"), "as a dict"),
        (lambda _: moe_jax.create({"hidden_size": 8}), "Unknown model_type None"),
        (lambda _: moe_jax.create(fields_of("llama") | {"rope_theta": object()}), "what a config.json can hold"),
        (lambda _: moe_jax.create(fields_of("llama"), seed=-1), "seed must be"),
        (lambda _: moe_jax.create(fields_of("llama"), quantize="int4"), "Unknown option 'quantize'"),
        (lambda _: moe_jax.create({"model_type": "deepseek_v3"}), "The weights take"),
    ],
)
def test_bad_arguments_are_refused(model, call, message):
    with pytest.raises(MoEJaxError, match=message):
        call(model)


def test_a_created_model_starts_as_transformers_does_on_any_layout():
    fields = fields_of("qwen3_next") | {"initializer_range": 0.1, "pad_token_id": 7, "torch_dtype": None}
    weights = arrays(moe_jax.create(fields))
    assert weights["layers.1.moe.experts.up"].std() == pytest.approx(0.1, rel=0.1)
    assert np.flatnonzero(~weights["embedding.weight"].any(1)).tolist() == [7]
    assert (weights["norm.weight"] == 0).all()  # It is added to 1.
    assert (weights["layers.0.attention.norm.weight"] == 1).all()
    assert not np.array_equal(*weights["layers.1.moe.experts.up"][:2])
    for path, value in arrays(moe_jax.create(fields, layout="tep2")).items():
        np.testing.assert_array_equal(value[: len(weights[path])], weights[path])
    assert not np.array_equal(arrays(moe_jax.create(fields, seed=1))["head.weight"], weights["head.weight"])


@pytest.mark.parametrize("name", [name if name == "qwen3_next" else extra(name) for name in CHECKPOINTS])
def test_a_created_model_exports_the_tensors_that_transformers_saves(name, tmp_path):
    train.export(model := moe_jax.create(fields := fields_of(name)), tmp_path / "out")
    np.testing.assert_equal(arrays(moe_jax.load(tmp_path / "out")), arrays(model))
    names = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    if (
        "quantization_config" not in fields.get("text_config", fields) and name not in NEWER
    ):  # Some have other spellings.
        assert names.keys() == load_file(FIXTURES / name / "model.safetensors").keys()


def test_random_weights_take_a_seed():
    first, again, other = (moe_jax.load(GRANITE, random_weights=True, num_layers=1, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_equal(arrays(first), arrays(again))
    assert not np.array_equal(first.embedding.weight[...], other.embedding.weight[...])


@pytest.mark.slow
def test_token_weights_and_a_loss_fn_give_the_gradient_of_their_loss_in_any_number_of_parts(model):
    weights, targets = np.random.default_rng(0).normal(size=(2, *IDS.shape))
    weights[0, 5:] = 0
    targets[0, 5:] = np.nan  # Of tokens that are left out.
    counted = weights[:, 1:] != 0

    def loss_fn(log_probs, wanted):
        return (log_probs - wanted[:, 1:]) ** 2

    def mean_loss(log_probs):
        return (weights[:, 1:] * loss_fn(log_probs, np.nan_to_num(targets))).sum() / counted.sum()

    before, gradient = arrays(model), arrays(nnx.jit(nnx.grad(lambda model: mean_loss(model.log_probs(IDS))))(model))
    trainer = train.Trainer(model, optax.sgd(1.0), loss_fn, accumulate=2, remat=False)
    metrics = trainer.step(IDS, token_weights=weights, extras={"wanted": targets})
    assert_close(metrics["loss"], mean_loss(next_log_probs(LOGITS)), 1e-4)
    for path, after in arrays(model).items():
        assert_close(before[path] - after, gradient[path], 1e-3)


@pytest.mark.parametrize(
    ("loss_fn", "arguments", "message"),
    [
        (None, {"token_weights": np.full(IDS.shape, np.nan)}, "must be finite"),
        (None, {"token_weights": np.ones(2)}, "token_weights has shape"),
        (None, {"extras": {"a": IDS}}, "has a loss_fn"),
        (None, {"routed_experts": np.full((*IDS.shape, 2, 3), 8)}, "routed_experts holds 8"),
        (jnp.negative, {"extras": {"a": np.ones(3)}}, "first axis of 2"),
        (jnp.mean, {}, "a loss for each token"),
    ],
)
def test_a_bad_objective_is_refused(model, loss_fn, arguments, message):
    with pytest.raises(MoEJaxError, match=message):
        train.Trainer(model, optax.sgd(1.0), loss_fn).step(IDS, **arguments)


@pytest.mark.slow
def test_the_grpo_example_raises_its_reward():
    rewards = runpy.run_path(str(Path(__file__).parents[1] / "examples/grpo.py"))["main"]()
    assert rewards[0] < 0.6
    assert min(rewards[-3:]) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "shard_weights"), [("dp2-dep2", True), extra("dep4", False), extra("dp2-tep2", True)]
)
def test_scattered_state_takes_a_share_of_the_memory_and_changes_no_step(layout, shard_weights, tmp_path):
    trainers = [
        train.Trainer(moe_jax.load(GRANITE, dtype="float32", num_layers=1, **own), optax.adam(1e-3), **options)
        for own, options in (({}, {}), ({"layout": layout, "num_slots": 12}, {"shard_weights": shard_weights}))
    ]
    losses = [[trainer.step(np.tile(IDS, (2, 1)))["loss"] for _ in range(3)] for trainer in trainers]
    assert_close(*losses, 1e-5)

    def share(tree):
        leaves = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim > 1]
        return sum(leaf.addressable_shards[0].data.size for leaf in leaves) / sum(leaf.size for leaf in leaves)

    alone, scattered = trainers
    assert share(scattered.optimizer) < 0.26
    assert share(scattered.model.layers[0].attention) == (0.25 if shard_weights else 1)
    with train.Checkpoints(tmp_path / "run") as run:
        run.save(3, scattered.model, scattered.optimizer)
        run.restore(alone.model, alone.optimizer)
    moe_jax.balance.apply(scattered.model, moe_jax.balance.plan(np.arange(8)[None] ** 3, 12, scattered.model.layout.ep))
    assert_close(*(trainer.step(np.tile(IDS, (2, 1)))["loss"] for trainer in trainers))
