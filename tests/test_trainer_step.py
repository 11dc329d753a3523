"""A training step with padding, with an interrupt, and on a model whose experts something else moves."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoEJaxError, balance, train
from tests import oracle
from tests.helpers import FIXTURES, arrays, assert_close, assign, extra, greedy, then_ctrl_c, tokens_of, variables

IDS = np.random.default_rng(0).integers(3, 40, (3, 6))
SEGMENTS = np.array([[0, 0, 0, 0, 0, 0], [0, 0, -1, -1, -1, -1], [0, 0, 0, 1, 1, -1]])


def load(name="qwen3", num_layers=1, **options):
    return moe_jax.load(FIXTURES / name, dtype="float32", num_layers=num_layers, **options)


def trainer_for(name, layout, accumulate=1):
    biased = name == "kimi_k2"
    options = {"balance_loss": 1, "z_loss": 0.1, "bias_update_rate": 0.01 * biased, "remat": False}
    model = load(name, 1 + biased, layout=layout)
    return train.Trainer(model, optax.sgd(0.1), accumulate=accumulate, rebalance_every=9, **options)


@functools.cache
def after_one_step(name, layout):
    """A trainer and its metrics. The step runs on another thread, where signal handlers cannot be set."""
    trainer = trainer_for(name, layout)
    with ThreadPoolExecutor(1) as thread:
        return trainer, thread.submit(trainer.step, IDS, segment_ids=SEGMENTS).result()


@pytest.mark.parametrize(
    ("name", "layout", "accumulate"),
    [("qwen3", "single", 2), extra("qwen3", "dep4", 3), extra("kimi_k2", "fsdp2-tep2", 2), extra("kimi_k2", "dep2", 1)],
)
def test_padding_and_parts_change_no_loss_and_no_update(name, layout, accumulate):
    (plain, wanted), padded = after_one_step(name, layout), trainer_for(name, layout, accumulate)
    # With two parts, one has only the shortest row. With three, one is all padding.
    ids, segments = np.full((6, 9), 10**6), np.full((6, 9), -1)
    ids[[0, 3, 4], 1:7], segments[[0, 3, 4], 1:7] = IDS, SEGMENTS
    assert padded.step(ids, segment_ids=segments) == pytest.approx(wanted, rel=1e-4)
    np.testing.assert_array_equal(padded._loads, plain._loads)
    for path, values in arrays(plain.model).items():
        assert_close(arrays(padded.model)[path], values, 1e-4)


@pytest.mark.matrix
def test_a_steps_routing_losses_follow_their_definitions():
    model, metrics = load(), after_one_step("qwen3", "single")[1]
    aux = model(IDS, segment_ids=SEGMENTS, return_aux=True)[1]
    logits = np.float64(aux.logits)[SEGMENTS >= 0, 0]
    counts = np.bincount(oracle.route(model.config.moe, logits)[0].ravel(), minlength=8)
    np.testing.assert_array_equal(aux.counts, [counts])
    probs = np.mean([oracle.softmax(row) for row in logits], 0)
    assert metrics["balance_loss"] == pytest.approx(8 * counts / counts.sum() @ probs, rel=1e-4)
    assert metrics["z_loss"] == pytest.approx(np.mean(np.log(np.exp(logits).sum(1)) ** 2), rel=1e-4)


@pytest.mark.parametrize("value", [-100, -np.inf])
def test_a_loss_mask_of_labels_or_an_additive_one_is_refused(value):
    with pytest.raises(MoEJaxError, match=f"loss_mask holds {value}"):
        train.Trainer(load(), optax.sgd(0.1)).step(IDS, loss_mask=np.where(SEGMENTS < 0, value, 1))


def test_ctrl_c_leaves_the_next_step_whole():
    whole, interrupted = after_one_step("qwen3", "single")[0], trainer_for("qwen3", "single")
    interrupted._programs = {key: then_ctrl_c(program) for key, program in whole._programs.items()}
    with pytest.raises(KeyboardInterrupt):
        interrupted.step(IDS, segment_ids=SEGMENTS)
    assert interrupted.steps == 1
    np.testing.assert_equal(arrays(interrupted.model), arrays(whole.model))


def test_a_trainers_state_follows_the_experts_whoever_moves_them():
    model = load(num_layers=2, layout="dep2", num_slots=10)
    trainer = train.Trainer(model, optax.sgd(0.1, momentum=0.9))
    state, weights = variables(trainer.optimizer.opt_state[0].trace), variables(model)
    for path, variable in state.items():
        assign(variable, np.asarray(weights[path][...]))
    row = balance.Placement([7, 6, 5, 4, 0, 3, 2, 1, 0, 7], ep=2)
    for move in (
        lambda: balance.apply(model.layers[0].moe, row, trainer.optimizer),
        lambda: balance.apply(model.layers[1].moe, row),
        lambda: moe_jax.LLM(model, load_balancer={"num_slots": 12}, max_batch_size=1),
    ):
        before = balance.placement_of(model)
        move()
        assert balance.placement_of(model) != before
        np.testing.assert_equal(arrays(trainer.optimizer.opt_state[0].trace), arrays(nnx.state(model, nnx.Param)))


@pytest.mark.matrix
@pytest.mark.parametrize("tx", [optax.adam(1e-2), optax.adafactor(1e-2, min_dim_size_to_factor=16)])
def test_replicas_stay_equal_when_a_balancing_engine_shares_the_model(tx):
    model = load(layout="dep2", num_slots=12)
    trainer, first = train.Trainer(model, tx), balance.placement_of(model)
    rolled = balance.Placement(np.roll(first.slot_to_expert, 1), ep=2)
    balancer = {"num_slots": 12, "layer_updates_per_iter": 1, "planner": lambda loads, **options: rolled}
    trainer.step(IDS)
    moe_jax.LLM(model, load_balancer=balancer, max_batch_size=1).generate([5], greedy())
    trainer.step(IDS)
    assert balance.placement_of(model) == rolled
    (row,), up = rolled.slot_to_expert.tolist(), np.asarray(model.layers[0].moe.experts.up[...])
    np.testing.assert_array_equal(up, up[[row.index(expert) for expert in row]])


@pytest.mark.matrix
def test_an_engine_drops_a_plan_for_a_number_of_slots_that_has_changed():
    model = load(num_layers=2, layout="dep2", num_slots=12)
    llm = moe_jax.LLM(model, load_balancer={"num_slots": 12, "layer_updates_per_iter": 1}, max_batch_size=1)
    before = tokens_of(llm.generate([5], greedy(3)))
    balance.apply(model, balance.plan(np.ones((2, 8)), 10, 2))
    assert tokens_of(llm.generate([5], greedy(3))) == before
    assert balance.placement_of(model).num_slots == 10
