"""Sending experts' weights to their new slots."""

import jax
import numpy as np
import pytest

from moe_jax import Layout, MoEConfig, balance
from moe_jax.balance import Placement
from moe_jax.balance.moving import find_sources, mover
from moe_jax.sharding import Partition
from tests.helpers import arrays, extra, make_layer


@pytest.mark.parametrize(
    "layout",
    [
        lambda: Layout.from_mesh(jax.make_mesh((2, 2), ("x", "y")), ep=("y", "x")),
        pytest.param(lambda: Layout(ep=24, ranks_per_machine=8), marks=pytest.mark.slow),
        extra(lambda: Layout(fsdp=2, ep=3, tp=2)),
    ],
    ids=["a caller's mesh", "by way of blocks", "with other roles"],
)
def test_slots_reach_their_places_bit_for_bit_even_when_they_swap(layout):
    layout, rng = layout(), np.random.default_rng(0)
    experts = 2 * layout.ep
    layer = make_layer(MoEConfig(4, 4, experts, 2, expert_bias=True), layout=layout, param_dtype="bfloat16")
    logical = {name: value for name, value in arrays(layer).items() if name.startswith("experts")}
    for _ in range(2):
        row = rng.permutation(experts)
        balance.apply(layer, Placement(row, ep=layout.ep))
        for name, value in logical.items():
            np.testing.assert_array_equal(arrays(layer)[name], value[row])


def test_only_changed_slots_are_copied_and_each_from_the_nearest_replica():
    partition = Partition(Layout(ep=4, ranks_per_machine=2))
    old = np.array([0, 1, 2, 3, 4, 5, 0, 2])
    new = np.array([0, 1, 2, 4, 0, 5, 2, 2])
    assert find_sources(old, new, partition).tolist() == [-1, -1, -1, 4, 6, -1, 7, -1]


def test_a_move_is_in_place_and_needs_one_spare_copy_of_a_layer():
    layer = make_layer(MoEConfig(64, 64, 32, 2), layout="dep2", num_slots=40)
    variables = [layer.experts.gate, layer.experts.up, layer.experts.down]
    move = mover(layer.runtime.partition, tuple(v.dims for v in variables), in_place=True)
    memory = move.lower([v[...] for v in variables], np.zeros(40, np.int32)).compile().memory_analysis()
    slot = 3 * 64 * 64 * 4
    assert memory.alias_size_in_bytes == 20 * slot
    assert memory.temp_size_in_bytes <= 24 * slot  # And a few of the slot that is on its way.
