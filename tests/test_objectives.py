"""`DPO`, `GRPO`, `Distillation` and `muon`, against their formulas in NumPy. `test_trl.py` has the gradients."""

import asyncio

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoEJaxError, balance, train
from tests import oracle
from tests.helpers import arrays, assert_close, assign, variables

SIZES = {"vocab_size": 23, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 0}
DENSE = SIZES | {"model_type": "llama", "intermediate_size": 16, "max_position_embeddings": 64}
SPARSE = DENSE | {"model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
PAIRS = [
    {"prompt": [1, 2, 3], "chosen": [4, 5], "rejected": [6, 7, 8, 9]},
    {"prompt": [9], "chosen": [3, 3, 1], "rejected": [2]},
]
LENGTH = 8


def create(fields=DENSE, seed=0, **options):
    """Its head is large enough for the tokens' probabilities to differ."""
    model = moe_jax.create(fields, seed=seed, **options)
    head = np.random.default_rng(seed).normal(0, 0.5, (64, 16))
    assign(model.head.weight, head[: model.head.weight.shape[0]])
    return model


def next_token_log_probs(model, ids, temperature=1):
    logits = model(np.array([[*ids, *[0] * (LENGTH - len(ids))]]))[0, : len(ids) - 1]
    return np.log([oracle.softmax(row / temperature) for row in np.asarray(logits, np.float64)])


def answer_log_probs(model, prompt, answer, temperature=1):
    return next_token_log_probs(model, prompt + answer, temperature)[len(prompt) - 1 + np.arange(len(answer)), answer]


def margins_of(model, reference, beta):
    def reward(row, key):
        return beta * np.subtract(*(answer_log_probs(one, row["prompt"], row[key]).sum() for one in (model, reference)))

    return np.array([reward(row, "chosen") - reward(row, "rejected") for row in PAIRS])


def test_dpos_loss_is_that_of_the_margin_over_the_reference_and_a_step_raises_it():
    model, reference = create(), create(seed=1)
    margins = margins_of(model, reference, beta=0.3)
    trainer = train.DPO(model, optax.sgd(0.01), reference, beta=0.3, max_length=LENGTH, remat=False)
    wanted = {"loss": -np.log(oracle.sigmoid(margins)).mean(), "rewards/margins": margins.mean()}
    wanted["rewards/accuracies"] = (margins > 0).mean()
    for found in (trainer.evaluate([*PAIRS[:1], *PAIRS, PAIRS[1]], 2), trainer.step(PAIRS)):
        assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-5)
    assert margins_of(model, reference, beta=0.3).mean() > margins.mean()
    alone = trainer.evaluate(PAIRS[:1], 2)  # Its batch is filled up with padding.
    assert alone["rewards/margins"] == pytest.approx(margins_of(model, reference, beta=0.3)[0], rel=1e-4)


@pytest.mark.slow
def test_under_lora_dpos_reference_is_the_frozen_weights_and_takes_no_memory():
    model = create(SPARSE)
    train.add_lora(model, 2)
    for name, variable in variables(model).items():
        if name.endswith(".b"):
            assign(variable, np.random.default_rng(0).normal(0, 0.2, variable.shape))
    before = len(jax.live_arrays())
    trainer = train.DPO(model, optax.sgd(0.1), max_length=LENGTH, remat=False)
    assert len(jax.live_arrays()) <= before + 1  # The number of steps.
    for _ in range(2):
        margins = margins_of(model, create(SPARSE), beta=0.1)
        assert trainer.step(PAIRS)["rewards/margins"] == pytest.approx(margins.mean(), rel=1e-4)


def test_distillations_loss_is_the_divergence_of_the_whole_distributions_at_the_targets():
    model, teacher, ids = create(), create(seed=1), [3, 1, 4, 1, 5, 9, 2, 6]
    ours, theirs = (np.exp(next_token_log_probs(one, ids, temperature=2))[2:] for one in (model, teacher))
    mixture = 0.25 * theirs + 0.75 * ours
    wanted = (0.25 * theirs * np.log(theirs / mixture) + 0.75 * ours * np.log(ours / mixture)).sum(1)
    trainer = train.Distillation(model, optax.sgd(0.1), teacher, beta=0.25, temperature=2, remat=False)
    first, second = (trainer.step([ids], loss_mask=[[0, 0, 0, 1, 1, 1, 1, 1]])["loss"] for _ in range(2))
    assert first == pytest.approx(wanted.mean(), rel=1e-4)
    assert second < first


def test_grpos_loss_weighs_each_token_by_its_completions_advantage_and_its_divergence():
    """With one iteration every ratio is 1. The last completion has no reward, and the second group's are all equal."""
    model, reference, seen = create(), create(seed=1), {}
    rewards = [3.0, 1.0, 0.5, 2.0, 2.0, None]

    async def reward(**arguments):
        await asyncio.sleep(0)
        arguments["log_metric"]("own", 7)
        seen.update(arguments)
        return rewards

    rows = [{"prompt": [1, 2, 3], "answer": "a"}, {"prompt": [9]}]
    options = {"num_generations": 3, "max_completion_length": 5, "beta": 0.5, "temperature": 2, "remat": False}
    sizes = {"max_length": LENGTH, "engine": {"max_batch_size": 6, "max_num_tokens": 8}}
    with train.GRPO(
        model, optax.sgd(0), reward, ref_model=reference, reward_weights=[2], **sizes, **options
    ) as trainer:
        found = trainer.step(rows)
        rewards[1] = float("inf")
        with pytest.raises(MoEJaxError, match="Row 0: The reward function reward gave inf for the completion"):
            trainer.step(rows)
        assert (trainer.steps, seen["trainer_state"].global_step) == (1, 1)
        rewards[1], trainer.optimizer.step[...] = 1.0, jnp.uint32(0)
        later = seen["completion_ids"]
        assert trainer.step(rows) == found
    assert later != seen["completion_ids"]
    assert (seen["prompts"], seen["answer"]) == ([[1, 2, 3]] * 3 + [[9]] * 3, ["a"] * 3 + [None] * 3)

    first = 2 * np.array(rewards[:3])
    advantages, losses = [*(first - first.mean()) / (first.std(ddof=1) + 1e-4), 0, 0, 0], []
    for prompt, ids, advantage in zip(seen["prompts"], seen["completion_ids"], advantages, strict=True):
        ratios = np.exp(np.subtract(*(answer_log_probs(one, prompt, ids, 2) for one in (reference, model))))
        losses += list(-advantage + 0.5 * (ratios - np.log(ratios) - 1))
    wanted = {"loss": np.mean(losses), "reward": 3.4, "rewards/reward/mean": 1.7, "frac_reward_zero_std": 0.5, "own": 7}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def share_of_even_tokens(completion_ids):
    return [np.mean(np.array(ids) % 2 == 0) for ids in completion_ids]


@pytest.mark.slow
def test_grpo_trains_the_experts_that_sampled_even_if_the_router_now_prefers_others():
    model, used = create(SPARSE), np.zeros(4, int)
    router = model.layers[0].moe.router.weight

    def turn_the_router_round(prompts, completion_ids):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            tokens = (prompt + ids)[:-1]
            routes = model(np.array([tokens + [0] * (LENGTH - len(tokens))]), return_aux=True)[1].ids
            used[:] += np.bincount(np.ravel(routes[0, : len(tokens)]), minlength=4)
        assign(router, -router[...])
        return share_of_even_tokens(completion_ids)

    options = {"num_generations": 4, "max_completion_length": 5, "max_length": LENGTH, "remat": False}
    with train.GRPO(model, optax.sgd(0), turn_the_router_round, engine={"max_num_tokens": 8}, **options) as trainer:
        trainer.step([{"prompt": [1, 2, 3]}])
    assert len(set(used)) > 1
    np.testing.assert_array_equal(trainer.expert_counts[0], used)


def make_trainer(objective, layout="single", num_slots=None, **options):
    """A trainer, and what its `step` takes."""
    model, tx = create(SPARSE, layout=layout, num_slots=num_slots), optax.sgd(0.01)
    if objective == "dpo":
        return train.DPO(model, tx, max_length=LENGTH, **options), PAIRS
    if objective == "distill":
        teacher = create(SPARSE | {"num_local_experts": 8}, seed=1, layout=layout)
        return train.Distillation(model, tx, teacher, **options), np.arange(32).reshape(4, 8) % 23
    options |= {"num_generations": 4, "max_completion_length": 5, "max_length": LENGTH, "num_iterations": 2}
    return train.GRPO(model, tx, share_of_even_tokens, beta=0.1, loss_type="grpo", **options), PAIRS


@pytest.mark.matrix
@pytest.mark.parametrize("objective", ["dpo", "grpo", "distill"])
def test_an_objectives_steps_do_not_depend_on_the_layout_the_micro_batches_or_rebalancing(objective):
    spread = {"accumulate": 2, "num_slots": 6, "rebalance_every": 1}
    cases = [{"remat": False}, {"layout": "dp2-tep2", "shard_weights": True} | spread, {"layout": "dep2"} | spread]
    figures = []
    for options in cases:
        trainer, rows = make_trainer(objective, balance_loss=0.01, **options)
        figures.append([trainer.step(rows) | {"rank_imbalance": 1} for _ in range(3)])
        figures[-1].append({"loss": trainer.evaluate(rows)[0]} if objective == "distill" else trainer.evaluate(rows))
    for others in figures[1:]:
        for found, wanted in zip(others, figures[0], strict=True):
            assert found == pytest.approx(wanted, rel=1e-3, abs=1e-5)


def test_what_an_objective_cannot_use_is_refused():
    model, tx = create(), optax.sgd(0.1)
    for make, message in [
        (lambda: train.DPO(model, tx, model), "ref_model shares arrays with the model"),
        (lambda: train.DPO(model, tx, betta=1), "Did you mean 'beta'"),
        (lambda: train.DPO(model, tx, label_smoothing=0.1), "is for the loss_type 'robust'"),
        (lambda: train.DPO(model, tx).step(PAIRS[0]), "a mapping for each row, not a dict"),
        (lambda: train.DPO(model, tx).step([*PAIRS, {"chosen": [1]}]), "Row 2: The row has no 'rejected'"),
        (lambda: train.DPO(model, tx, max_length=3).step(PAIRS), "Row 0: Its answers start after max_length"),
        (lambda: train.DPO(model, tx, accumulate=4).step(PAIRS), "must divide the 2 pairs"),
        (lambda: train.Distillation(model, tx, "name"), "teacher takes a model"),
        (lambda: train.Distillation(model, tx, model, beta=2), "teacher shares arrays"),
        (lambda: train.GRPO(model, tx, []), "needs a reward function"),
        (lambda: train.GRPO(model, tx, len, reward_weights=[1, 2]), "2 reward_weights for 1"),
        (lambda: train.GRPO(model, tx, len, num_generations=1), "num_generations"),
        (lambda: train.GRPO(model, tx, len, ref_model=model), "not used with a beta of 0"),
    ]:
        with pytest.raises(MoEJaxError, match=message):
            make()


def newton_schulz(matrix):
    """Jordan et al.'s five steps, on the singular values."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_muon_orthogonalises_each_experts_matrix_alone_and_leaves_the_rest_to_adamw():
    shapes = {"experts": {"up": (3, 4, 9), "up_bias": (3, 4)}, "q": {"weight": (9, 5)}, "shared_gate": {"": (1, 5)}}
    shapes |= {"embedding": {"weight": (7, 5)}, "head": {"weight": (7, 5)}, "norm": {"weight": (5,)}}
    rng, tx = np.random.default_rng(0), train.muon(0.5, weight_decay=0.1)
    grads = {name: {key: np.float32(rng.normal(size=x)) for key, x in own.items()} for name, own in shapes.items()}
    weights = jax.tree.map(np.ones_like, grads)
    updates = jax.jit(lambda: tx.update(grads, tx.init(weights), weights)[0])()
    wanted = jax.tree.map(np.sign, grads)  # Adam's first step.
    wanted["experts"]["up"] = 0.2 * 9**0.5 * np.array(list(map(newton_schulz, grads["experts"]["up"])))
    wanted["q"]["weight"] = 0.2 * 9**0.5 * newton_schulz(grads["q"]["weight"])
    for name, own in wanted.items():
        for key, direction in own.items():
            decay = 0 if name == "norm" or "bias" in key else 0.1
            assert_close(updates[name][key], -0.5 * (direction + decay), 1e-4)


@pytest.mark.matrix
@pytest.mark.parametrize(("layout", "lora"), [("dp2-dep2", False), ("tep2", False), ("dp2-dep2", True)])
def test_muons_steps_are_the_same_with_replicas_that_move_and_a_scattered_state_that_is_saved(layout, lora, tmp_path):
    def start(**options):
        model = moe_jax.create(SPARSE | {"vocab_size": 24}, **options)
        if lora:
            train.add_lora(model, 2)
        return train.Trainer(model, train.muon(0.01, weight_decay=0.1), remat=False)

    ids = np.random.default_rng(0).integers(0, 24, (3, 8, 16))
    one, spread = start(), start(layout=layout, num_slots=6)
    for trainer in (one, spread):
        trainer.step(ids[0])
    balance.apply(spread.model, balance.Placement([[3, 1, 2, 0, 3, 2]], 2, 4))
    for trainer in (one, spread):
        trainer.step(ids[1])
    ups = next(x for name, x in arrays(spread.model).items() if name.endswith("lora.up.b" if lora else "experts.up"))
    np.testing.assert_array_equal(ups[[0, 2]], ups[[4, 5]])
    if layout == "dp2-dep2" and not lora:
        (momentum,) = (
            x[...]
            for path, x in nnx.to_flat_state(nnx.state(spread.optimizer))
            if path[-1] == "up" and jax.tree.leaves(x)
        )
        assert momentum.addressable_shards[0].data.size == momentum.size // 4
    with train.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(2, spread.model, spread.optimizer)
        one.step(ids[2])
        wanted = arrays(one.model)
        checkpoints.restore(one.model, one.optimizer)
    one.step(ids[2])
    for name, found in arrays(one.model).items():
        assert_close(found, wanted[name], 1e-3)
