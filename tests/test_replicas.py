"""A layer whose experts have replicas and move."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from moe_jax import MoEConfig, MoEJaxError, balance
from moe_jax.balance import Placement, moving
from moe_jax.moe.replicas import make_tables, whole_slots
from moe_jax.moe.weights import PackedWeight
from moe_jax.quant.packed import FORMATS, random_packed
from tests import oracle
from tests.helpers import arrays, assert_close, assign, compilations, extra, make_layer, then_ctrl_c, variables

CONFIG = MoEConfig(12, 8, 6, 2, selection_bias=True, expert_bias=True)
X = np.random.default_rng(0).normal(size=(62, 12)).astype(np.float32)
MASK = np.arange(62) % 9 != 0
TWO = [Placement([0, 0, 1, 2, 3, 4, 5, 0, 1, -1], ep=2), Placement([5, 4, 3, 2, 2, 0, 1, 5, 4, 3], ep=2)]
FOUR = [Placement([0, 1, 2, 0, 3, 4, 0, 5, 1, 3, 0, -1], ep=4), Placement([5, 1, 0, 2, 5, 3, 4, 2, 1, 0, 3, 5], ep=4)]


@jax.jit
def forward(layer, x, mask=None):
    return layer(x, mask=mask, return_aux=True)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        pytest.param(
            "dep2", {"exchange": "all_to_all", "replica_split": "level", "kernels": "interpret"}, marks=pytest.mark.slow
        ),
        ("dep2", {"exchange": "allgather", "replica_split": "even"}),
        ("tep2", {"replica_split": "level"}),
        pytest.param("dtp2ep2", {"replica_split": "whole"}, marks=pytest.mark.slow),
        extra("dep2", {"exchange": "all_to_all", "replica_split": "whole", "kernels": "interpret"}),
        extra("dp2-ttp2ep2", {"replica_split": "whole", "moe_max_num_tokens": 16}),
        extra("dp2-ttp2ep2", {"replica_split": "even"}),
        ("fsdp2-dtp2ep2", {"replica_split": "level", "moe_max_num_tokens": 16}),
    ],
)
def test_outputs_and_summed_gradients_equal_the_oracle_on_every_placement(layout, options):
    layer = make_layer(CONFIG, layout=layout, **options)
    logical = arrays(layer)
    wanted, ids = oracle.moe(CONFIG, logical, X, MASK)

    @nnx.jit
    @lambda fn: nnx.grad(fn, has_aux=True)
    def step(layer):
        y, aux = layer(X, mask=MASK, return_aux=True)
        return (y**2).sum(), (y, aux)

    for placement in TWO:
        balance.apply(layer, placement)
        assert balance.placement_of(layer) == placement
        gradients, (y, aux) = step(layer)
        assert_close(y, wanted)
        np.testing.assert_array_equal(aux.ids, ids)
        assert aux.counts.sum() == aux.rank_counts.sum() == 2 * MASK.sum()
        (row,), gradients = placement.slot_to_expert, arrays(gradients)
        for name in (name for name in gradients if name.startswith("experts")):
            first = gradients[name][[row.tolist().index(expert) for expert in range(6)]]
            np.testing.assert_array_equal(gradients[name][row >= 0], first[row[row >= 0]])
            gradients[name] = first
        oracle.check_gradients(lambda w: (oracle.moe(CONFIG, w, X, MASK)[0] ** 2).sum(), logical, gradients)


@pytest.mark.parametrize("layout", ["dep4", "tep4"])
def test_the_layer_deals_tokens_as_split_says_and_moves_compile_nothing(layout):
    layer = make_layer(CONFIG, layout=layout, num_slots=12, replica_split="level")
    for first, placement in zip([True, False], FOUR, strict=True):
        with compilations() as compiled:
            balance.apply(layer, placement)
            aux = forward(layer, X, MASK)[1]
        assert bool(compiled) == first
        np.testing.assert_array_equal(aux.rank_counts, balance.split(aux.counts, placement).reshape(4, -1).sum(1))


@pytest.mark.parametrize("layout", ["dep4", extra("tep4"), extra("dtp2ep4")])
def test_a_small_step_gives_each_expert_whole_to_the_replica_that_split_says(layout):
    layer = make_layer(CONFIG, layout=layout, num_slots=12)
    (row,) = (placement := balance.placement_of(layer)).slot_to_expert
    gathered = jax.jit(lambda ids, tables: whole_slots(ids, tables, layer.runtime.kernels))
    for real in (0, 1, 2, 3, 8):
        aux = forward(layer, X[real : real + 8], np.arange(8) * 3 % 8 < real)[1]
        dealt, ids = np.asarray(balance.split(aux.counts, placement, whole=True))[0], np.asarray(aux.ids)
        np.testing.assert_array_equal(aux.rank_counts, dealt.reshape(4, -1).sum(1))
        slot_of = {-1: -1} | {row[slot]: slot for slot in np.flatnonzero(dealt)}
        assert gathered(ids, make_tables(row, 6, 4)).tolist() == [[slot_of[e] for e in token] for token in ids]


def test_an_expert_count_that_does_not_divide_gets_empty_slots():
    layer = make_layer(CONFIG, layout="dep4")
    assert balance.placement_of(layer).slot_to_expert.tolist() == [[0, 1, 2, 3, 4, -1, 5, -1]]
    logical = {name: x[[0, 1, 2, 3, 4, 6]] if name.startswith("experts") else x for name, x in arrays(layer).items()}
    np.testing.assert_array_equal(logical["experts.up"], arrays(make_layer(CONFIG))["experts.up"])
    assert_close(layer(X), oracle.moe(CONFIG, logical, X)[0])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_scales_and_biases_move_with_their_experts_and_the_router_stays(format):
    layer = make_layer(MoEConfig(32, 32, 4, 2, selection_bias=True, expert_bias=True), layout="dep2")
    packed = random_packed(jax.random.key(0), (4, 32, 32), format)
    factor = np.arange(4)[:, None, None]
    scales = packed.scales + factor if packed.scales.dtype == np.uint8 else packed.scales * 2**factor
    packed = dataclasses.replace(packed, scales=scales.astype(packed.scales.dtype))
    assign(layer.experts.down_bias, factor[:, 0])
    logical, x = arrays(layer) | {"experts.down": oracle.unpack(packed)}, np.resize(X, (8, 32))
    dims = layer.experts.down.dims
    layer.experts.down = PackedWeight(jax.device_put(packed, layer.runtime.partition.sharding(*dims)), dims=dims)
    for row in ([0, 1, 2, 3, 0, 1], [3, 2, 0, 1, 2, 3], [1, 0, 3, 2, 1, 0]):
        balance.apply(layer, Placement(row, ep=2))
        assert_close(forward(layer, x)[0], oracle.moe(layer.config, logical, x)[0])


def test_padding_is_not_load_and_no_load_is_a_valid_plan():
    layer = make_layer(CONFIG, layout="dep2", num_slots=8)
    for real in (3, 0):
        aux = forward(layer, X[:8], jnp.arange(8) < real)[1]
        assert aux.counts.sum() == aux.rank_counts.sum() == 2 * real
    balance.apply(layer, balance.plan(aux.counts, 8, 2))
    assert np.isfinite(forward(layer, X[:8], jnp.arange(8) < 8)[0]).all()


def numbered_optimizer(module):
    """Its state holds the number of each slot."""
    optimizer = nnx.Optimizer(module, optax.trace(0.9), wrt=nnx.Param)
    for variable in variables(optimizer.opt_state.trace).values():
        assign(variable, np.arange(len(variable)).reshape(-1, *[1] * (variable.ndim - 1)))
    return optimizer


def test_only_the_optimiser_state_of_the_moved_layers_moves():
    def first_numbers(state):
        return np.asarray(state["experts"]["up"][...])[:, 0, 0].tolist()

    row, config = [5, 4, 3, 2, 1, 0], MoEConfig(12, 8, 6, 2)
    net = nnx.Dict(moe=make_layer(config), inner=nnx.Dict(moe=make_layer(config)))  # One path ends the other.
    optimizer = numbered_optimizer(net)
    for part in (net["moe"], net["inner"]):
        with pytest.raises(MoEJaxError, match="made for another module"):
            balance.apply(part, Placement(row, ep=1), optimizer)
    balance.apply(net, Placement([range(6), row], ep=1), optimizer)
    assert first_numbers(optimizer.opt_state.trace["inner"]["moe"]) == list(range(6))
    assert first_numbers(optimizer.opt_state.trace["moe"]) == row

    inner = nnx.Dict(moe=make_layer(config))
    with pytest.raises(MoEJaxError, match="made for another module"):
        balance.apply(inner, Placement(row, ep=1), numbered_optimizer(inner["moe"]))
    balance.apply(inner["moe"], Placement(row, ep=1), optimizer := numbered_optimizer(inner))
    assert first_numbers(optimizer.opt_state.trace["moe"]) == row


def test_ctrl_c_in_a_move_waits_for_every_layer(monkeypatch):
    config = MoEConfig(12, 8, 6, 2)
    net = nnx.List([make_layer(config), make_layer(config)])
    logical, placement = arrays(net[1])["experts.up"], Placement([[5, 4, 3, 2, 1, 0]] * 2, ep=1)
    mover = moving.mover
    monkeypatch.setattr(moving, "mover", lambda *args, **options: then_ctrl_c(mover(*args, **options)))
    with pytest.raises(KeyboardInterrupt):
        balance.apply(net, placement)
    assert balance.placement_of(net) == placement
    np.testing.assert_array_equal(net[1].experts.up[...], np.float32(logical[::-1]))


def test_a_placement_for_another_model_is_refused():
    with pytest.raises(MoEJaxError, match="ep = 4, but the model has ep = 2"):
        balance.apply(make_layer(CONFIG, layout="dep2"), FOUR[0])
