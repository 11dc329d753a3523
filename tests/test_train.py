"""Training on every layout, with replicas, and with LoRA."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoEConfig, MoEJaxError, balance, train
from tests import oracle
from tests.helpers import (
    FIXTURES,
    arrays,
    assert_close,
    assign,
    copy_checkpoint,
    expected,
    extra,
    make_layer,
    variables,
)

BATCHES = np.random.default_rng(0).integers(3, 40, (20, 4, 12))
OPTIONS = {"balance_loss": 0.02, "z_loss": 0.01, "clip_norm": 0.5}


def trainer_on(layout, num_slots=None, **options):
    model = moe_jax.load(FIXTURES / "qwen3", layout=layout, dtype="float32", num_slots=num_slots, num_layers=1)
    return train.Trainer(model, optax.adamw(3e-3), **OPTIONS | options)


def history(trainer, batches=BATCHES):
    return [[step["loss"], step["grad_norm"]] for step in map(trainer.step, batches)]


@pytest.fixture(scope="module")
def on_one_device():
    return history(trainer_on("single", remat=False))


@pytest.mark.parametrize("layout", ["tep4", "fsdp2-dep2", extra("dep4"), extra("dtp2ep2")])
@pytest.mark.slow
def test_twenty_steps_give_the_same_losses_on_every_layout(on_one_device, layout):
    trainer = trainer_on(layout)
    np.testing.assert_allclose(history(trainer), on_one_device, atol=1e-4)
    assert on_one_device[-1][0] < on_one_device[0][0] - 0.5
    moment, weight = trainer.optimizer.opt_state[0].mu.layers[0].moe.experts.up, trainer.model.layers[0].moe.experts.up
    assert moment[...].sharding == weight[...].sharding


@pytest.mark.slow
def test_rebalancing_and_restoring_onto_other_slots_leave_the_losses_alone(on_one_device, tmp_path):
    trainer = trainer_on("dep4", 12, rebalance_every=5)
    first = balance.placement_of(trainer.model)
    losses = history(trainer, BATCHES[:7])
    with train.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(7, trainer.model, trainer.optimizer, {"position": 7})
        np.testing.assert_allclose(losses + history(trainer, BATCHES[7:]), on_one_device, atol=1e-4)
        other = trainer_on("dep3")
        assert checkpoints.restore(other.model, other.optimizer) == {"position": 7}
    np.testing.assert_allclose(history(other, BATCHES[7:]), on_one_device[7:], atol=1e-4)
    assert (placement := balance.placement_of(trainer.model)) != first
    assert len(trainer._programs) == 1
    (row,), up = placement.slot_to_expert.tolist(), np.asarray(trainer.model.layers[0].moe.experts.up[...])
    np.testing.assert_array_equal(up, up[[row.index(expert) for expert in row]])


@pytest.mark.parametrize("name", ["qwen3", pytest.param("kimi_k2", marks=pytest.mark.slow)])
def test_a_first_step_follows_transformers_gradient(name, tmp_path):
    shutil.copy(
        FIXTURES / name / "gradients.safetensors", copy_checkpoint(FIXTURES / name, tmp_path) / "model.safetensors"
    )
    wanted, model = arrays(moe_jax.load(tmp_path, dtype="float32")), moe_jax.load(FIXTURES / name, dtype="float32")
    before, ids, rate = arrays(model), expected(name)["input_ids"], 0.01 * (name == "kimi_k2")
    counts = model(ids, return_aux=True)[1].counts if rate else None
    trainer = train.Trainer(model, optax.sgd(100.0), accumulate=2, bias_update_rate=rate)
    trainer.step(ids)
    for path, after in arrays(model).items():
        if path.endswith("selection_bias"):
            assert_close(after - before[path], rate * np.sign(48 * 2 / 12 - counts[int(path.split(".")[1]) - 1]), 1e-3)
        else:
            assert_close((before[path] - after) / 100, wanted[path], 2e-4)

    assign(model.norm.weight, np.inf)
    before = arrays(model)
    with pytest.raises(MoEJaxError, match="Step 2 has loss nan .* not applied"):
        trainer.step(ids)
    np.testing.assert_equal(arrays(model), before)


def test_the_routing_losses_follow_their_definitions_and_ignore_padding():
    layer, x = make_layer(MoEConfig(8, 8, 4, 2)), np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
    mask = np.arange(10).reshape(2, 5) < 7
    aux, logits = layer(x, mask=mask, return_aux=True)[1], x[mask] @ arrays(layer)["router.weight"].T
    shares = np.bincount(oracle.route(layer.config, logits)[0].ravel(), minlength=4) / 14
    assert_close(train.balance_loss(aux), 4 * shares @ np.mean([oracle.softmax(row) for row in logits], 0))
    assert_close(train.z_loss(aux), np.mean(np.log(np.exp(logits).sum(1)) ** 2))


def test_log_probs_need_no_array_of_all_the_logits():
    model, wanted = moe_jax.load(FIXTURES / "qwen3", layout="tep2", dtype="float32"), expected("qwen3")
    ids = np.tile(wanted["input_ids"], (20, 1))  # Two chunks.
    picked = np.take_along_axis(jax.nn.log_softmax(wanted["logits"])[:, :-1], ids[:2, 1:, None], -1)[..., 0]
    assert_close(model.log_probs(ids)[-2:], picked, 1e-4)
    jaxpr = str(jax.make_jaxpr(nnx.grad(lambda model: model.log_probs(ids).sum()))(model))
    assert "f32[512,130]" in jaxpr  # A rank has half of the vocabulary.
    assert not any(f"f32[960,{size}]" in jaxpr for size in (130, 259, 260))


@pytest.mark.parametrize(
    ("name", "options"), [("gpt_oss_mxfp4", {"layout": "ttp2ep2", "num_slots": 10}), extra("kimi_k25_int4", {})]
)
@pytest.mark.slow
def test_lora_trains_over_packed_weights_and_equals_its_merged_export(name, options, tmp_path):
    model, ids = moe_jax.load(FIXTURES / name, dtype="float32", **options), expected(name)["input_ids"]
    train.add_lora(model, 4)
    trainer = train.Trainer(model, optax.adam(1e-2), remat=False)
    losses = [trainer.step(ids)["loss"] for _ in range(4)]
    plain = -jnp.take_along_axis(jax.nn.log_softmax(expected(name)["logits"])[:, :-1], ids[:, 1:, None], -1).mean()
    assert losses[0] == pytest.approx(float(plain), abs=1e-4)
    assert all(np.asarray(x[...]).any() for path, x in variables(model).items() if path.endswith(".b"))
    train.export(model, tmp_path / "merged")
    merged = moe_jax.load(tmp_path / "merged")
    total, count = trainer.evaluate(ids)
    assert total / count == pytest.approx(-float(merged.log_probs(ids).mean()), abs=1e-4)
    assert total / count < losses[0] - 0.5
    with pytest.raises(MoEJaxError, match="already exists"):
        train.export(model, tmp_path / "merged")


def test_a_version_1_checkpoint_still_opens_whole():
    model = moe_jax.load(
        FIXTURES / "qwen3", layout="dep2", num_layers=1, dtype="float32", adapter=FIXTURES / "checkpoint_v1"
    )
    for name, values in arrays(model).items():
        assert ".lora." not in name or (values.ravel() == np.arange(values.size) / 1024).all()
    optimizer = train.Trainer(model, optax.sgd(1.0, momentum=0.9)).optimizer
    with train.Checkpoints(FIXTURES / "checkpoint_v1", read_only=True) as checkpoints:
        assert checkpoints.restore(model, optimizer) == {"position": 12}
        assert (optimizer.step[...], optimizer.opt_state[0].trace.layers[0].moe.experts.lora.up.b[...].min()) == (
            3,
            0.5,
        )
        with pytest.raises(MoEJaxError, match="is absent in .* another model"):
            checkpoints.restore(moe_jax.load(FIXTURES / "qwen3"))
