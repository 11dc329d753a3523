"""The layer in other people's code, and in a notebook."""

import pickle

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import moe_jax
from moe_jax import Layout, MoE, MoEConfig, MoEJaxError, balance, plots, train
from moe_jax.moe.layer import ModelAux, MoEAux, disabled_experts
from tests import oracle
from tests.helpers import GRANITE, arrays, assert_close, assign, compilations, extra, make_layer

CONFIG = MoEConfig(12, 8, 8, 2)
X = np.random.default_rng(0).normal(size=(8, 12)).astype(np.float32)


def test_stacked_layers_run_and_differentiate_under_scan_and_remat():
    layers = nnx.vmap(lambda key: MoE(CONFIG, layout="dep2", rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )

    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    @nnx.remat
    def forward(layer, x):
        return x + layer(x)

    def reference(weights):
        x = X
        for i in range(3):
            x = x + oracle.moe(CONFIG, {name: stack[i] for name, stack in weights.items()}, x)[0]
        return (x**2).sum()

    gradients = nnx.jit(nnx.grad(lambda layers: (forward(layers, X) ** 2).sum()))(layers)
    oracle.check_gradients(reference, arrays(layers), arrays(gradients))


@pytest.mark.parametrize("tokens", [(3,), extra((5,)), extra((3, 3))])
def test_the_routing_losses_of_stacked_layers_are_the_mean_over_them(tokens):
    logits = np.random.default_rng(0).normal(size=(3, *tokens, 8))
    rows = logits.reshape(3, -1, 8)
    ids = np.array([oracle.route(CONFIG, layer)[0] for layer in rows])
    probs, counts = np.apply_along_axis(oracle.softmax, -1, rows), np.eye(8)[ids].sum((1, 2))
    wanted = 8 * (counts / counts.sum(1, keepdims=True) * probs.mean(1)).sum(1).mean()
    fields = [field.reshape(3, *tokens, -1) for field in (ids, ids, logits, probs)]
    layers_last = [np.moveaxis(field, 0, -2) for field in fields]
    for aux in (MoEAux(*fields, counts, None), ModelAux(*layers_last, counts, None)):
        balance_loss, z_loss = jax.jit(lambda aux: (train.balance_loss(aux), train.z_loss(aux)))(aux)
        assert_close(balance_loss, wanted)
        assert_close(z_loss, np.mean(np.log(np.exp(logits).sum(-1)) ** 2))


def test_the_norm_of_stacked_layers_counts_each_expert_once():
    layer = make_layer(CONFIG, layout="dep2", num_slots=10)
    stacked = jax.tree.map(lambda x: np.stack([x, x]), layer)
    once = np.unique(balance.placement_of(layer).slot_to_expert, return_index=True)[1]
    logical = [x[once] if name.startswith("experts") else x for name, x in arrays(layer).items()]
    wanted = np.sqrt(2 * sum((x**2).sum() for x in logical))
    assert_close(jax.jit(train.global_norm)(stacked, nnx.state(stacked, nnx.Param)), wanted)
    with pytest.raises(MoEJaxError, match="stacked.*add_lora"):
        train.add_lora(stacked, targets="experts")


@pytest.mark.parametrize("kernels", ["unsorted", extra("auto")])
def test_lora_adapts_the_experts_of_a_users_own_model(kernels):
    net = nnx.Sequential(layer := make_layer(CONFIG, kernels=kernels))
    with pytest.raises(MoEJaxError, match="For this Sequential, give targets='experts'"):
        train.add_lora(net)
    train.add_lora(net, 2, alpha=6, targets="experts")
    assign(layer.experts.lora["up"].b, 0.5)
    w = arrays(layer)
    w["experts.up"] += 3 * w["experts.lora.up.b"] @ w["experts.lora.up.a"]
    assert_close(net(X), oracle.moe(CONFIG, w, X)[0])
    with pytest.raises(MoEJaxError, match="already has"):
        train.add_lora(net, targets="experts")


def test_flaxs_recipe_for_checkpoints_restores_a_placement(tmp_path):
    import orbax.checkpoint as ocp

    layer, other = (make_layer(CONFIG, layout="dep2", num_slots=10) for _ in range(2))
    placement = balance.Placement([7, 6, 5, 4, 0, 3, 2, 1, 0, 7], ep=2)
    balance.apply(layer, placement)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.to_pure_dict(nnx.state(layer)))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state")
    graph, state = nnx.split(other)
    nnx.replace_by_pure_dict(state, restored)
    assert balance.placement_of(other := nnx.merge(graph, state)) == placement
    jax.tree.map(np.testing.assert_array_equal, other, layer)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_flax_sees_how_the_weights_are_split(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "expert"), (axis_type,) * 2)
    layout = Layout.from_mesh(mesh, fsdp="data", ep="expert")
    with jax.set_mesh(mesh):
        shapes = nnx.eval_shape(lambda: MoE(CONFIG, layout=layout, num_slots=10, rngs=nnx.Rngs(0)))
    specs = nnx.get_partition_spec(nnx.state(shapes))
    assert specs["experts"]["up"].get_value() == shapes.experts.up.sharding.spec == jax.P("expert", None, "data")
    assert specs["router"]["weight"].get_value() == jax.P(None, "data")


def test_stacking_with_flaxs_metadata_adds_an_axis_to_the_specs():
    @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: None})
    def make(key):
        return MoE(CONFIG, layout="dep2", rngs=nnx.Rngs(key))

    layers = nnx.eval_shape(lambda: make(jax.random.split(jax.random.key(0), 3)))
    assert nnx.get_partition_spec(layers.experts.up).get_value() == jax.P(None, "ep", None, None)


@pytest.mark.matrix
def test_a_sharded_layer_has_specs_in_linen_and_can_be_pickled():
    module = nnx.bridge.to_linen(MoE, CONFIG, layout="dep2")
    specs = linen.get_partition_spec(jax.eval_shape(module.init, jax.random.key(0), X))
    assert specs["params"]["experts"]["down"] == jax.P("ep", None, None)
    state = nnx.state(make_layer(CONFIG, layout="dep2"))
    np.testing.assert_equal(arrays(pickle.loads(pickle.dumps(state))), arrays(state))


def test_linen_can_hold_it():
    module = nnx.bridge.to_linen(MoE, CONFIG)
    variables = module.init(jax.random.key(0), X)
    leaves = jax.tree.flatten_with_path(variables["params"])[0]
    weights = {".".join(key.key for key in path[:2]): np.float64(leaf) for path, leaf in leaves}
    assert_close(module.apply(variables, X), oracle.moe(CONFIG, weights, X)[0])


@pytest.mark.slow
def test_a_users_own_model_and_optimiser_train_alike_with_moving_replicas():
    class Net(nnx.Module):
        def __init__(self, **options):
            self.moe, self.out = MoE(CONFIG, rngs=nnx.Rngs(0), **options), nnx.Linear(12, 1, rngs=nnx.Rngs(1))

    @nnx.jit
    def step(net, optimizer):
        loss, grads = nnx.value_and_grad(lambda net: ((net.out(net.moe(X)) - X[:, :1]) ** 2).mean())(net)
        optimizer.update(net, grads)
        return loss

    def losses(net):
        optimizer, found = nnx.Optimizer(net, optax.adam(0.01), wrt=nnx.Param), []
        for i in range(5):
            found.append(step(net, optimizer))
            if net.moe.slots is not None:
                balance.apply(net, balance.plan(np.roll(np.arange(8) ** 3, i), 10, 2), optimizer)
        return found

    assert_close(losses(Net(layout="dep2", num_slots=10)), losses(Net()), 1e-4)


@pytest.mark.parametrize("config", [CONFIG, MoEConfig(12, 8, 8, 2, scoring="sigmoid", selection_bias=True)])
def test_experts_are_switched_off_without_compiling(config):
    layer, kept = make_layer(config), [0, 2, 3, 7]
    before = layer(X)
    with compilations() as compiled:
        layer.router.disable_experts([1, 4, 5, 6])
        without = layer(X)
        layer.router.disable_experts([])
        np.testing.assert_array_equal(layer(X), before)
    assert not compiled
    assert_close(without, oracle.moe(config, {name: x[kept] for name, x in arrays(layer).items()}, X)[0])
    with pytest.raises(MoEJaxError, match="At least top_k = 2"):
        layer.router.disable_experts(range(7))


@pytest.mark.parametrize(("biased", "top_k", "off"), [(False, 1, [0, 1, 2, 4, 5, 6]), (True, 2, [0, 1, 2, 3, 5, 11])])
def test_groups_are_scored_by_the_experts_that_are_on(biased, top_k, off):
    config = MoEConfig(12, 8, 12, top_k, scoring="sigmoid", renormalize=False, selection_bias=biased, num_groups=3)
    layer = make_layer(config)
    layer.router.disable_experts(off)
    assert disabled_experts(layer) == off
    w, wanted = arrays(layer), []
    for keys in oracle.sigmoid(X @ w["router.weight"].T) + w.get("router.selection_bias", 0):
        groups = [sorted(set(range(i, i + 4)) - set(off), key=lambda e: -keys[e]) for i in (0, 4, 8)]
        wanted.append(max(filter(None, groups), key=lambda group: keys[group[:2]].sum())[:top_k])
    assert layer.router(X).ids.tolist() == wanted
    assert not np.isin(layer.router(X * 1e6).ids, off).any()  # Half of these scores underflow.


@pytest.mark.parametrize(
    ("biased", "top_k", "off", "message"),
    [
        (False, 2, [0, 2, 4, 6], "could have only 1 expert.* on, but top_k = 2"),
        (True, 1, [2], "Group 1 would have one expert on"),
        (False, 1, 3, "takes a list of ids"),
    ],
)
def test_disabling_that_groups_cannot_route_around_is_refused(biased, top_k, off, message):
    layer = make_layer(MoEConfig(12, 8, 8, top_k, renormalize=False, selection_bias=biased, num_groups=4))
    with pytest.raises(MoEJaxError, match=message):
        layer.router.disable_experts(off)
    assert disabled_experts(layer) == []


def test_a_model_prints_as_a_summary():
    model = moe_jax.load(GRANITE)
    assert "3 of 8, 32 wide" in repr(model)
    assert max(len(text(module)) for text in (str, repr) for module in (model, model.layers[0].moe)) < 700


def test_plots_show_their_data():
    assert plots.expert_load([[1, 3], [0, 0]]).axes[0].images[0].get_array().tolist() == [[0.5, 1.5], [0, 0]]
    assert [bar.get_height() for bar in plots.rank_load({"before": [5, 1], "after": [3, 3]}).axes[0].patches] == [
        5,
        1,
        3,
        3,
    ]
    assert [text.get_text() for text in plots.placement(balance.Placement([0, 1, 0, -1], 2)).axes[0].texts] == [
        "0",
        "0",
        "1",
        "",
    ]
    figure = plots.tokens(["$a", "b$"], [4, 2])
    assert [text.get_text() for text in figure.axes[0].texts] == ["$a", "4", "b$", "2"]
    assert figure._repr_png_().startswith(b"\x89PNG")
