"""The layer in other people's code, and in a notebook."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import moe_jax
from moe_jax import MoE, MoEConfig, MoEJaxError, balance, plots
from tests import oracle
from tests.helpers import GRANITE, arrays, assert_close, compilations, make_layer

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


def test_linen_can_hold_it():
    module = nnx.bridge.to_linen(MoE, CONFIG)
    variables = module.init(jax.random.key(0), X)
    leaves = jax.tree.flatten_with_path(variables["params"])[0]
    weights = {".".join(key.key for key in path[:2]): np.float64(leaf) for path, leaf in leaves}
    assert_close(module.apply(variables, X), oracle.moe(CONFIG, weights, X)[0])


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
