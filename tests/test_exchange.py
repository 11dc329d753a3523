"""The layer and its gradients against the oracle, for every layout and exchange."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from moe_jax import Layout, MoEConfig
from tests import oracle
from tests.helpers import arrays, assert_close, assign, extra, make_layer, variables
from tests.layer_checks import CONFIG, check_layer, tokens

PAIRS = [(layout, exchange) for layout in ("dep4", "fsdp2-dtp2ep2") for exchange in ("all_to_all", "allgather")]
PAIRS += [
    ("dp2-dep2", "all_to_all"),
    ("dtp4", "allgather"),
    extra("dp2-dep2", "allgather"),
    extra("dtp4", "all_to_all"),
]
PAIRS += [(layout, "auto") for layout in ("single", "dp4", "tep4", "ttp2ep4")]
PAIRS += [extra(layout, "auto") for layout in ("ttp4", "dp2-tep2")]
PAIRS += [extra(layout, exchange) for layout in ("dep8", "dtp2ep2") for exchange in ("all_to_all", "allgather")]


def check_awkward_batches(layer):
    """35 tokens divide by no rank count. Four ranks hold 9 each, so the second mask gives them [9, 0, 1, 4]."""
    index = np.arange(35)
    masks = [index >= 0, (index < 9) | (index == 18) | (index > 30), index < 0]
    check_layer(layer, tokens(35, 12), masks, biases=[[9, 8, 0, 0, 0, 0, 0, 0]])


@pytest.mark.parametrize(("layout", "exchange"), PAIRS)
def test_every_layout_and_exchange_equals_the_oracle(layout, exchange):
    check_awkward_batches(make_layer(CONFIG, layout=layout, exchange=exchange))


@pytest.mark.parametrize(("layout", "exchange"), [("dep4", "all_to_all"), ("dtp2ep2", "allgather"), ("tep4", "auto")])
@pytest.mark.slow
def test_chunks_that_are_empty_on_some_ranks_equal_the_oracle(layout, exchange):
    check_awkward_batches(make_layer(CONFIG, layout=layout, exchange=exchange, moe_max_num_tokens=16))


@pytest.mark.parametrize(("layout", "exchange"), [("dtp2ep2", "all_to_all"), ("ttp2ep4", "auto")])
@pytest.mark.slow
def test_the_triton_kernels_equal_the_oracle(layout, exchange):
    check_awkward_batches(make_layer(CONFIG, layout=layout, exchange=exchange, kernels="interpret"))


@pytest.mark.parametrize("exchange", ["all_to_all", "allgather"])
def test_all_tokens_on_one_expert(exchange):
    layer = make_layer(dataclasses.replace(CONFIG, top_k=1, renormalize=False), layout="dep4", exchange=exchange)
    assign(layer.router.selection_bias, np.arange(8) == 5)
    x = tokens(16, 12)
    check_layer(layer, x, [np.ones(16, bool)])
    assert oracle.moe(layer.config, arrays(layer), x)[1].ravel().tolist() == [5] * 16


@pytest.mark.parametrize("exchange", ["all_to_all", "allgather"])
@pytest.mark.slow
def test_64_ranks_with_fewer_local_experts_than_top_k(exchange):
    layer = make_layer(MoEConfig(8, 4, 128, 4, selection_bias=True), layout="dep64", exchange=exchange)
    check_layer(layer, tokens(70, 8), [np.arange(70) != 3], biases=[np.arange(128) < 4])


@pytest.mark.parametrize("surrounded", [False, True])
@pytest.mark.parametrize(
    ("types", "roles", "batch"),
    [
        ((AxisType.Auto,) * 2, {"dp": "a", "ep": "b"}, 2),
        ((AxisType.Explicit,) * 2, {"fsdp": "a", "ep": "b", "attention_dp": False}, 2),
        extra((AxisType.Explicit,) * 2, {"ep": ("b", "a")}, 8),
        extra((AxisType.Explicit, AxisType.Auto), {"ep": "b"}, 2),
    ],
)
@pytest.mark.slow
def test_a_callers_mesh_with_or_without_set_mesh(types, roles, batch, surrounded):
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=types)
    with jax.set_mesh(mesh if surrounded else None):
        layer = make_layer(CONFIG, layout=Layout.from_mesh(mesh, **roles))
        sharding = jax.NamedSharding(mesh, jax.P("a"))
        x = tokens(batch, 3, 12)
        check_layer(layer, x, [x[..., 0] < 1], place=lambda x: jax.device_put(x, sharding))
        if AxisType.Auto not in types:
            assert layer(jax.device_put(x, sharding)).sharding.is_equivalent_to(sharding, 3)


@pytest.mark.parametrize("layout", ["single", "dtp2", "dtp4", "ttp4"])
def test_the_output_bias_is_added_once_however_the_width_is_cut(layout):
    layer = make_layer(MoEConfig(4, 4, 2, 2, router_bias=True, expert_bias=True), layout=layout)
    for variable in variables(layer).values():
        assign(variable, 0)
    assign(layer.experts.down_bias, [[1], [3]])
    assign(layer.router.bias, np.log([0.75, 0.25]))
    assert_close(layer(tokens(4, 4)), np.full((4, 4), 1.5))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "tep4"},
        {"layout": "dtp2ep2"},
        {"layout": "dep4", "moe_max_num_tokens": 4},
        {"kernels": "interpret"},
    ],
)
@pytest.mark.slow
def test_the_routed_scale_leaves_the_shared_expert_alone(options):
    config = MoEConfig(4, 4, 4, 2, routed_scaling_factor=2.5, shared_intermediate_size=4, expert_bias=True)
    layer = make_layer(config, **options)
    assign(layer.experts.down, 0)
    assign(layer.experts.down_bias, 1)
    for name, value in {"gate": 8, "up": 1 / 128, "down": 1 / 4}.items():  # silu(32) / 32 in each of four lanes.
        assign(getattr(layer.shared_experts, name), value)
    assert_close(layer(np.ones((8, 4), np.float32)), np.full((8, 4), 3.5))
