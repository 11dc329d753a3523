"""Training keeps what it learns: losses over rows, a caller's own modules and optimiser, and the config's noise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoEConfig, MoEJaxError, balance, train
from moe_jax.kernels.paged_attention import Pages, Queries, Variant
from moe_jax.models.mixers.context import Noise, Sequences
from tests import oracle
from tests.helpers import FIXTURES, arrays, assert_close, assign, copy_checkpoint, extra, kernels, make_layer

IDS = np.random.default_rng(0).integers(3, 40, (6, 5))
X = np.random.default_rng(0).normal(size=(16, 12)).astype(np.float32)
MOVED = balance.Placement([5, 4, 3, 0, 2, 1, 0, 5], ep=2)


def load(folder=FIXTURES / "qwen3", **options):
    return moe_jax.load(folder, dtype="float32", num_layers=1, **options)


def of_neighbours(log_probs):
    """DPO's loss, for each row of a pair."""
    chosen, rejected = log_probs.sum(1).reshape(-1, 2).T
    return -jax.nn.log_sigmoid(chosen - rejected).repeat(2)


def of_halves(log_probs):
    return -jax.nn.log_sigmoid(jnp.subtract(*log_probs.sum(1).reshape(2, -1))).repeat(2)


@pytest.mark.parametrize(
    ("loss_fn", "parts"),
    [pytest.param(of_neighbours, 2, marks=pytest.mark.slow), extra(of_neighbours, 1), extra(of_halves, 3)],
)
def test_a_loss_that_compares_rows_has_its_gradient_in_any_number_of_parts(loss_fn, parts):
    model = load()
    loss, grads = nnx.jit(nnx.value_and_grad(lambda model: loss_fn(model.log_probs(IDS)).mean()))(model)
    before = arrays(model)
    metrics = train.Trainer(model, optax.sgd(1.0), loss_fn, accumulate=parts, remat=False).step(IDS)
    assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    for path, wanted in arrays(grads).items():
        assert_close(before[path] - arrays(model)[path], wanted, 1e-3)


class NoisyRouter(nnx.Module):
    def __init__(self):
        self.linear, self.rngs = nnx.Linear(32, 8, rngs=nnx.Rngs(0)), nnx.Rngs(noise=1)
        self.noises = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x, mask):
        self.noises[...] += (noise := jax.random.normal(self.rngs.noise()))
        best, experts = jax.lax.top_k(logits := self.linear(x) * noise, 2)
        return moe_jax.Routing(experts, jax.nn.softmax(best), logits, jax.nn.softmax(logits))


class Counted(nnx.Module):
    def __init__(self, block):
        self.block, self.calls = block, nnx.BatchStat(jnp.int32(0))

    def __call__(self, x, context):
        self.calls[...] += 1
        return self.block(x, context)


@pytest.mark.parametrize(
    ("wrapped", "layout", "options"),
    [
        pytest.param(False, "single", {"accumulate": 2}, marks=pytest.mark.slow),
        extra(True, "dep2", {"shard_weights": True}),
        extra(True, "single", {"accumulate": 2, "balance_loss": 0.1, "remat": False}),
    ],
)
def test_a_modules_state_advances_once_for_each_part_and_is_saved(wrapped, layout, options, tmp_path):
    def make():
        model = load(layout=layout)
        router = model.layers[0].moe.router = NoisyRouter()
        model.layers[0] = Counted(model.layers[0]) if wrapped else model.layers[0]
        return train.Trainer(model, optax.sgd(0.1), **options), router

    (trainer, router), calls, rngs = make(), 2 * options.get("accumulate", 1), nnx.Rngs(noise=1)
    for _ in range(2):
        trainer.step(IDS)
    wanted = sum(jax.random.normal(rngs.noise()) for _ in range(calls))
    assert float(router.noises[...]) == pytest.approx(float(wanted), rel=1e-5)
    assert not wrapped or trainer.model.layers[0].calls[...] == calls
    other, restored = make()
    with train.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(2, trainer.model, trainer.optimizer)
        checkpoints.restore(other.model, other.optimizer)
    assert (restored.noises[...], restored.rngs.noise()) == (router.noises[...], rngs.noise())


def test_state_advances_in_a_call_of_the_model_too_and_layers_may_share_it():
    model = moe_jax.load(FIXTURES / "qwen3", dtype="float32")
    first, second = model.layers[0], model.layers[1] = [Counted(block) for block in model.layers]
    second.calls = first.calls
    model(IDS)
    model(IDS)
    assert first.calls[...] == 4


class Net(nnx.Module):
    def __init__(self, **options):
        self.moe, self.out = make_layer(MoEConfig(12, 8, 6, 2), **options), nnx.Linear(12, 1, rngs=nnx.Rngs(1))


@nnx.jit
def own_step(net, optimizer):
    loss, grads = nnx.value_and_grad(lambda net: ((net.out(net.moe(X)) - X[:, :1]) ** 2).mean())(net)
    optimizer.update(net, grads)
    return loss


@pytest.mark.slow
def test_a_callers_module_and_optimiser_are_moved_and_saved_together(tmp_path):
    adam, nets = optax.adam(0.01), [Net(layout="dep2", num_slots=8) for _ in range(3)]
    (net, optimizer), (other, other_optimizer) = ((one, nnx.Optimizer(one, adam, wrt=nnx.Param)) for one in nets[:2])
    own_step(net, optimizer)
    first = balance.placement_of(net)
    with pytest.raises(MoEJaxError, match="An optimiser has state for these experts"):
        balance.apply(net, MOVED)
    assert balance.placement_of(net) == first
    balance.apply(nets[2], MOVED)  # The optimisers of its like are none of its own.
    balance.apply(net, balance.Placement(np.roll(first.slot_to_expert, 1), ep=2), optimizer)
    balance.apply(net, MOVED)
    net.moe.router.disable_experts([1])
    with train.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, net, optimizer)
        checkpoints.restore(other, other_optimizer)
    assert_close(*([own_step(*pair) for _ in range(2)] for pair in ((net, optimizer), (other, other_optimizer))))
    np.testing.assert_array_equal(*np.asarray(net.moe.experts.up[...])[[0, 7]])


def test_a_second_optimiser_is_refused_until_it_is_given_too():
    net = Net(layout="dep2", num_slots=8)
    first, second = (nnx.Optimizer(net, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param) for _ in range(2))
    start, momentum = balance.placement_of(net), second.opt_state[0].trace["moe"]["experts"]["up"]
    assign(momentum, np.broadcast_to(np.reshape(start.slot_to_expert, (8, 1, 1)), momentum.shape))
    for given in (first, None):
        with pytest.raises(MoEJaxError, match="An optimiser has state"):
            balance.apply(net, MOVED, given)
    assert balance.placement_of(net) == start
    balance.apply(net, MOVED, second)
    assert np.asarray(momentum[...])[:, 0, 0].tolist() == [5, 4, 3, 0, 2, 1, 0, 5]


def test_optaxs_bare_state_and_an_engine_that_balances_are_refused_too():
    model = load(layout="dep2", num_slots=10)
    state = optax.adam(0.01).init(nnx.state(model, nnx.Param))
    with pytest.raises(MoEJaxError, match="An optimiser has state"):
        moe_jax.LLM(model, load_balancer={"num_slots": 10, "layer_updates_per_iter": 1})
    del state
    moe_jax.LLM(model, load_balancer={"num_slots": 10, "layer_updates_per_iter": 1})


def test_jitter_multiplies_each_lane_by_its_own_uniform_number():
    seeds = jnp.arange(200, dtype=jnp.uint32)
    factors = np.asarray(Noise(seeds, seeds, 0.25, 0.0).jittered(jnp.full((200, 50), 2.0))) / 2
    assert np.histogram(factors, 4, (0.75, 1.25))[0].tolist() == pytest.approx([2500] * 4, abs=200)
    assert abs(np.corrcoef(factors[:, 0], factors[:, 1])[0, 1]) < 0.25


def test_dropout_zeroes_that_share_of_the_attentions_weights_and_scales_the_rest():
    """Each key's value is its own lane, so the result is the weights."""
    rng, length, seeds = np.random.default_rng(0), 40, jnp.arange(40, dtype=jnp.uint32)
    q, k, sinks = rng.normal(size=(length, 2, 4)), rng.normal(size=(length, 1, 4)), rng.normal(size=2)
    context = Sequences(jnp.arange(length), jnp.ones(length, bool), jnp.zeros((1, length), int))
    attend = jax.jit(context._replace(noise=Noise(seeds, seeds, 0.0, 0.25)).attend, static_argnums=(0, 1))
    found = np.asarray(attend(Variant(0.5), kernels("xla"), Queries(q), Pages(k, np.eye(length)[:, None]), sinks))
    wanted = np.zeros(found.shape)
    for place, head in np.ndindex(length, 2):
        wanted[place, head, : place + 1] = oracle.softmax(
            np.append(k[: place + 1, 0] @ q[place, head] / 2, sinks[head])
        )[:-1]
    assert_close(found, np.where(found, wanted / 0.75, 0))
    assert (found[wanted > 0] == 0).mean() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize(
    ("name", "key", "layout"),
    [
        pytest.param("mixtral", "router_jitter_noise", "single", marks=pytest.mark.slow),
        extra("minimax_m2", "router_jitter_noise", "dep2"),
        extra("gpt_oss", "attention_dropout", "tep2"),
        extra("glm_5", "attention_dropout", "single"),
    ],
)
def test_a_configs_noise_is_new_in_each_step_and_absent_from_evaluation(name, key, layout, tmp_path):
    model = load(copy_checkpoint(FIXTURES / name, tmp_path, **{key: 0.3}), layout=layout)
    trainer = train.Trainer(model, optax.sgd(0.0), remat=False)
    total, count = trainer.evaluate(IDS)
    losses = [total / count, *(trainer.step(IDS)["loss"] for _ in range(2))]
    assert np.diff(sorted(losses)).min() > 1e-4
    assert trainer.evaluate(IDS) == (total, count)
    trainer.optimizer.step[...] -= 1  # As when a run resumes.
    assert trainer.step(IDS)["loss"] == losses[2]


def test_16_bit_weights_are_refused_and_their_checkpoint_goes_on_in_float32(tmp_path):
    narrow, tx = moe_jax.load(FIXTURES / "qwen3", dtype="bfloat16", num_layers=1), optax.adam(1e-5)
    with pytest.raises(MoEJaxError, match='bfloat16, .* param_dtype="float32"'):
        train.Trainer(narrow, tx)
    wide = moe_jax.load(FIXTURES / "qwen3", dtype="bfloat16", param_dtype="float32", num_layers=1)
    optimizer, trainer = nnx.Optimizer(narrow, tx, wrt=nnx.Param), train.Trainer(wide, tx)
    for weight in (narrow.head.weight, optimizer.opt_state[0].mu.head.weight):
        weight.set_value(jnp.full_like(weight.get_value(), 0.5))
    with train.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, narrow, optimizer)
        checkpoints.restore(wide, trainer.optimizer)
    for weight in (wide.head.weight, trainer.optimizer.opt_state[0].mu.head.weight):
        assert (weight.get_value().dtype, np.unique(weight.get_value()).tolist()) == (np.float32, [0.5])
