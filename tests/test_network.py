"""What one layer sends between networked machines of 8 H100s, read from programs compiled for them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.exchange import training_buffers
from benchmarks.layer_costs import beside
from moe_jax import MoE
from moe_jax.balance.moving import mover
from moe_jax.checkpoint.reading.source import open_source
from moe_jax.checkpoint.skeleton import pack_all, place
from moe_jax.kernels.dense import compiler_options
from moe_jax.moe.weights import ShapesOnly
from moe_jax.sizing.compiled import costs_on, groups, parse
from moe_jax.sizing.gpus import GPUS
from tests.absent_gpu import array, on_h100s

pytestmark = pytest.mark.h100

MB = 1e6


def kimi_layer(format=None, **options):
    config = open_source("kimi-k2.5").config.moe
    layer = MoE(config, layout=on_h100s("dep16"), dtype="bfloat16", rngs=ShapesOnly(), **options)
    return place(pack_all(layer, format))


def compiled_for(layout, function, *args):
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        return function.lower(*args).compile()


def costs_of(layer, tokens):
    partition = layer.runtime.partition
    x = jax.ShapeDtypeStruct((16 * tokens, 7168), jnp.bfloat16, sharding=partition.sharding("tokens"))
    forward = jax.jit(lambda layer, x: layer(x), compiler_options=compiler_options(partition.device))
    return costs_on(compiled_for(layer.layout, forward, layer, x).as_text(), layer.layout, GPUS["h100"])


def runs_beside(costs, scope):
    return [one for one in costs.launches if any(scope in other for other in beside(one))]


@pytest.mark.parametrize("num_slots", [None, 416])
def test_decode_has_two_collectives_and_the_shared_expert_runs_beside_them(num_slots):
    costs = costs_of(kimi_layer(num_slots=num_slots), 32)
    assert [one.kind for one in costs.collectives] == ["all-gather", "reduce-scatter"]
    assert 2 * 32 * 7168 * 2 <= sum(one.network_bytes for one in costs.collectives) <= 1 * MB
    assert runs_beside(costs, "shared_experts")


def test_fp8_activations_halve_the_tokens_bytes_but_not_the_results():
    tokens, results = costs_of(kimi_layer(activations="fp8"), 32).collectives
    assert tokens.network_bytes == 32 * (7168 + 4 * 7168 // 128 + 8 * 8)  # Codes, scales and routes.
    assert results.network_bytes == 32 * 7168 * 2


def test_prefill_crosses_the_network_once_each_way_and_one_chunk_travels_while_the_other_is_computed():
    costs = costs_of(kimi_layer(exchange="all_to_all"), 2048)
    assert 2 * 2048 * 7168 * 2 <= sum(one.network_bytes for one in costs.collectives) <= 60 * MB
    assert [one.machines for one in costs.collectives if one.kind == "ragged-all-to-all"] == [1] * 4
    assert len(runs_beside(costs, "experts/gate_up")) >= 2
    assert runs_beside(costs, "shared_experts")


def test_lending_crosses_the_network_no_more_often_and_its_plan_has_no_loop():
    costs = costs_of(kimi_layer("int4"), 2048)
    assert 2 * 2048 * 7168 * 2 <= sum(one.network_bytes for one in costs.collectives) <= 60 * MB
    # The tokens and their results, and the codes and the scales of three projections.
    assert [one.machines for one in costs.collectives if one.kind == "ragged-all-to-all"] == [1] * 8
    assert not [
        one for one in costs.launches if "while" in one.instruction.scope and "route" not in one.instruction.scope
    ]


@pytest.mark.usefixtures("unpoisoned")
def test_lending_takes_a_third_of_the_buffers_in_training_however_many_ranks():
    lending = training_buffers("qwen3-30b-a3b", 8, "auto")
    assert lending <= training_buffers("qwen3-30b-a3b", 8, "all_to_all") / 3
    assert training_buffers("qwen3-30b-a3b", 16, "balanced") <= lending


@pytest.mark.matrix
@pytest.mark.usefixtures("unpoisoned")
@pytest.mark.parametrize("remat", [False, True])
def test_layers_share_one_pool(remat):
    two, four = (training_buffers("qwen3-30b-a3b", 8, "balanced", layers, remat=remat) for layers in (2, 4))
    # A layer keeps its input. Without remat, also its rows and their results, and gate, up and their product.
    kept = 2 * 4096 * 2048 * 2 + (0 if remat else (4096 * 8 + 32 * 128) * (2 * 2048 + 3 * 768) * 2)
    assert (four - two) / 2 <= 1.1 * kept  # A pool is 302 MB more.


def test_moving_eight_slots_sends_their_bytes_once_and_works_in_place():
    layer = kimi_layer("int4", num_slots=416)
    variables = [layer.experts.gate, layer.experts.up, layer.experts.down]
    move = mover(layer.runtime.partition, tuple(variable.dims for variable in variables), in_place=True)
    program = compiled_for(layer.layout, move, [v.get_value() for v in variables], array(416, dtype=jnp.int32))
    slot, memory = 3 * 7168 * 2048 * 18 // 32, program.memory_analysis()
    totals = costs_on(program.as_text(), layer.layout, GPUS["h100"], dynamic_trips=8).totals()
    assert totals["network_bytes"] + totals["nvlink_bytes"] == 8 * slot
    # That counts the busiest GPU of each permute, which is all that is sent if it is the only one.
    instructions = (one for each in parse(program.as_text()).computations.values() for one in each.values())
    permutes = [one for one in instructions if one.opcode in ("collective-permute", "collective-permute-start")]
    assert np.shape([groups(one, 16) for one in permutes]) == (16 * 15, 1, 2)
    assert memory.alias_size_in_bytes == 26 * slot
    assert memory.temp_size_in_bytes < 30 * slot
