"""Like blocks as one loop under remat, against the same blocks one by one with no remat."""

import json
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax import balance, train
from moe_jax.models import stack
from moe_jax.models.looping import Loop, loops_at_start
from tests.helpers import CHECKPOINTS, FIXTURES, arrays, assert_close, extra, rounding_of
from tests.test_research import Wrapped

IDS = np.random.default_rng(0).integers(4, 97, (4, 12))


def deep(layers, name="granite", parts=None, fields=None, **options):
    config = json.loads((FIXTURES / name / "config.json").read_text()) | {"num_hidden_layers": layers} | (fields or {})
    model = moe_jax.create(config, parts=parts, dtype="float32", **options)
    model.unroll = False
    return model


def gradient_of(model, remat, wrt=nnx.Param, **given):
    def loss(model):
        log_probs, aux = model.log_probs(IDS, remat=remat, return_aux=True, **given)
        return log_probs.mean() + train.balance_loss(aux), aux

    return jax.jit(nnx.value_and_grad(loss, argnums=nnx.DiffState(0, wrt), has_aux=True)).trace(model)


def check_loop(model, loops, tolerance=1e-4, **options):
    with mock.patch.object(stack, "_run_loop", wraps=stack._run_loop) as run_loop:
        looped, plain = gradient_of(model, True, **options), gradient_of(model, False, **options)
    assert loops is None or [call.args[0] for call in run_loop.call_args_list] == loops
    found, wanted = (jax.tree.leaves(one.lower().compile()(model)) for one in (looped, plain))
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("kinds", "best"),
    [("aaaa", (1, 4)), ("ababab", (2, 3)), ("aaabaaabaa", (4, 2)), ("abbb", None), (["a", "a", None, "a"], (1, 2))],
)
def test_the_loop_that_saves_most_comes_first(kinds, best):
    assert next(iter(loops_at_start(kinds)), None) == (best and Loop(*best))


def test_a_loop_takes_each_layers_own_weights_routes_and_noise():
    model = deep(3, "mixtral", fields={"router_jitter_noise": 0.1, "attention_dropout": 0.1})
    moe = model.config.moe
    routes = np.random.default_rng(1).random((4, 12, 3, moe.num_experts)).argsort()[..., : moe.top_k]
    check_loop(model, [Loop(1, 3)], routed_experts=routes, noise_key=jax.random.key(0))


@pytest.mark.matrix
def test_a_pattern_of_blocks_is_one_loop():
    check_loop(deep(5, "gpt_oss", fields={"layer_types": None}), [Loop(2, 2)])


@pytest.mark.matrix
def test_blocks_that_start_a_stream_or_are_wrapped_stay_outside_the_loops():
    model = deep(7, parts={"residual": {"kind": "attention", "block_size": 3}})
    model.layers[6] = Wrapped(model.layers[6], 0.5)
    check_loop(model, [Loop(1, 2), Loop(1, 2)])


@pytest.mark.matrix
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name not in ("llama", "smollm2")])
def test_every_familys_adapters_have_the_same_gradient_in_a_loop(name):
    model = moe_jax.load(FIXTURES / name, dtype="float32")
    model.unroll = False
    train.add_lora(model, 2)
    check_loop(model, None, 1e-4 * rounding_of(name), wrt=nnx.LoRAParam)


@pytest.mark.matrix
def test_a_loop_has_second_derivatives():
    model = deep(2, kernels="unsorted")
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def curvature(remat):
        gradient = jax.grad(lambda params: nnx.merge(graph, params, rest).log_probs(IDS, remat=remat).mean())
        return jax.tree.leaves(jax.jit(lambda params: jax.jvp(gradient, (params,), (params,))[1])(params))

    for ours, theirs in zip(curvature(True), curvature(False), strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("layout", [pytest.param("dep4", marks=pytest.mark.slow), extra("fsdp2-tep2")])
def test_a_loop_trains_as_one_device_does_while_its_experts_move(layout):
    plain, looped = deep(3), deep(3, layout=layout, num_slots=12)
    trainers = (
        train.Trainer(plain, optax.sgd(0.1), remat=False),
        train.Trainer(looped, optax.sgd(0.1), rebalance_every=1, shard_weights=True),
    )
    first = balance.placement_of(looped)
    for _ in range(3):
        wanted, found = (trainer.step(IDS) for trainer in trainers)
        assert_close([found["loss"], found["grad_norm"]], [wanted["loss"], wanted["grad_norm"]], 1e-4)
    assert balance.placement_of(looped) != first
    assert_close(arrays(looped.layers[2].attention)["q.weight"], arrays(plain.layers[2].attention)["q.weight"], 1e-4)
