"""`update_weights` leaves the engine computing what the source computes, or refuses and changes nothing."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoEJaxError, train
from moe_jax.checkpoint import copying
from moe_jax.moe.layer import disabled_experts
from moe_jax.quant.packed import Packed
from tests import oracle
from tests.helpers import FIXTURES, arrays, assert_close, assign, copy_checkpoint, extra, greedy, then_ctrl_c, variables

QWEN = FIXTURES / "qwen3"


def load(folder=QWEN, num_layers=1, **options):
    return moe_jax.load(folder, dtype="float32", num_layers=num_layers, **options)


def engine(model):
    return moe_jax.LLM(model, max_batch_size=1, max_num_tokens=8, kv_cache={"max_tokens": 32})


def assert_refused(source, target, message):
    assign(source.embedding.weight, 0)
    before = arrays(target)
    with pytest.raises(MoEJaxError, match=message):
        engine(target).update_weights(source)
    np.testing.assert_equal(arrays(target), before)


class Scaled(nnx.Module):
    def __init__(self, router, scale):
        self.router, self.scale, self.shift = router, scale, nnx.Param(jax.numpy.zeros(()))

    def __call__(self, x, *, mask):
        routing = self.router(x, mask=mask)
        return routing._replace(weights=routing.weights * self.scale + self.shift[...])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": 9.0}, "rope.theta is 9.0 in the new model, but 500.0 in this one"),
        ({"num_experts_per_tok": 3}, "top_k is 3 in the new model, but 2"),
        ({"norm_topk_prob": False}, "renormalize is False"),
        ({"rms_norm_eps": 0.5}, "norm_eps is 0.5"),
    ],
)
def test_another_config_with_the_same_shapes_is_refused(changes, message, tmp_path):
    assert_refused(load(copy_checkpoint(QWEN, tmp_path, **changes)), load(), message)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [(32, 4, r"add_lora\(model, 2, alpha=32, targets=\['experts'\]\)"), (4, None, "but None"), (None, 4, "without")],
)
def test_other_adapters_are_refused(theirs, ours, message):
    source, target = load(), load()
    for model, alpha in ((source, theirs), (target, ours)):
        if alpha:
            train.add_lora(model, 2, alpha=alpha, targets="experts")
    assert_refused(source, target, message)


def test_a_callers_router_is_copied_only_into_one_like_it():
    source, target = load(), load()
    theirs, ours = source.layers[0].moe, target.layers[0].moe
    theirs.router, ours.router = Scaled(theirs.router, 2), Scaled(ours.router, 3)
    assert_refused(source, target, "router.scale is 2 in the new model, but 3")
    ours.router.scale = 2
    assign(theirs.router.shift, 0.25)
    engine(target).update_weights(source)
    assert ours.router.shift[...] == 0.25
    theirs.router, ours.router = nnx.static(lambda x, mask: None), nnx.static(lambda x, mask: 0)
    assert_refused(source, target, "router is <function")


def test_disabled_experts_are_copied(tmp_path):
    longer = copy_checkpoint(QWEN, tmp_path, max_position_embeddings=1024)  # It changes no output.
    source, target = load(longer), load()
    source.layers[0].moe.router.disable_experts([1, 4])
    target.layers[0].moe.router.disable_experts([7])
    engine(target).update_weights(source)
    assert disabled_experts(target.layers[0].moe) == [1, 4]


@pytest.mark.matrix
def test_the_engine_routes_by_the_sources_selection_bias_and_disabled_experts():
    source, prompt = load(FIXTURES / "kimi_k2", 2), [5, 6, 7, 8]
    llm = engine(load(FIXTURES / "kimi_k2", 2, layout="dep2", num_slots=14))
    source.layers[1].moe.router.disable_experts([10, 11])
    assign(source.layers[1].moe.router.selection_bias, np.arange(12))
    llm.update_weights(source)
    (sample,) = llm.generate(prompt, greedy(1, logprobs=0))[0].outputs
    assert_close(sample.logprobs[0][sample.token_ids[0]].logprob, jax.nn.log_softmax(source([prompt]))[0, -1].max())


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"layout": "tep2"}),
        ({"layout": "ttp2"}, {}),
        extra({"layout": "ttp4"}, {"layout": "dtp2ep2", "num_slots": 10}),
    ],
)
def test_fp8_is_copied_between_layouts_that_cut_its_blocks(theirs, ours):
    source, target, wanted = (load(quantize="fp8", **options) for options in (theirs, ours, ours))
    for variable in variables(target).values():
        variable.set_value(jax.tree.map(lambda x: jax.device_put(np.zeros_like(x), x.sharding), variable.get_value()))
    engine(target).update_weights(source)
    for path, variable in variables(wanted).items():
        if isinstance(value := variable.get_value(), Packed):
            np.testing.assert_array_equal(oracle.unpack(variables(target)[path].get_value()), oracle.unpack(value))


def test_scales_that_larger_blocks_cannot_hold_are_refused_before_any_weight_changes():
    source, coarser = (load(quantize="fp8", layout=layout) for layout in ("ttp2", "single"))
    up = source.layers[0].moe.experts.up
    up.set_value(dataclasses.replace(up.get_value(), scales=up.get_value().scales * np.float32([[1], [2]])))
    assign(source.embedding.weight, 0)
    with pytest.raises(MoEJaxError, match=r"experts.up has a scale for each block of \(8, 128\)"):
        copying.copy_weights(source, coarser)
    assert np.asarray(coarser.embedding.weight[...]).any()


def test_a_source_that_was_consumed_is_refused():
    source = load()
    source.norm.weight[...].delete()
    assert_refused(source, load(), "were consumed")


def test_ctrl_c_leaves_no_mixture_of_old_and_new_weights(monkeypatch):
    source, target = load(), load()
    for variable in variables(source).values():
        assign(variable, 1)
    monkeypatch.setattr(copying, "_plan", then_ctrl_c(copying._plan))
    with engine(target) as llm, pytest.raises(KeyboardInterrupt):
        llm.update_weights(source)
    assert all((values == 1).all() for values in arrays(target).values())
