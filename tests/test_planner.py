"""Planning placements, and splitting tokens over them."""

import numpy as np
import pytest

from moe_jax import MoEJaxError, balance
from moe_jax.balance import Placement
from tests.helpers import backends_of


def assert_valid(placement, experts):
    for row in placement.slot_to_expert:
        assert set(row) == set(range(experts))
        assert all(len(set(rank)) == len(rank) for rank in row.reshape(placement.ep, -1))


def skewed(seed, shape=(6, 32)):
    return np.random.default_rng(seed).lognormal(5, 0.8, shape).astype(int)


def test_a_hot_expert_is_never_twice_on_a_rank():
    placement = balance.plan([1000, 1, 1, 1], 6, 2)
    assert_valid(placement, 4)
    assert (placement.slot_to_expert == 0).sum() == 2


@pytest.mark.parametrize("seed", range(40))
def test_any_loads_give_a_valid_placement_or_a_clear_error(seed):
    rng = np.random.default_rng(seed)
    experts, ep = rng.integers(1, 20), rng.integers(1, 9)
    slots = ep * rng.integers(-(-experts // ep), experts + 1)
    values = np.array([0, 5e-324, 1, 3, 1e18, 1.7e308])
    first, second = rng.choice(values[: seed % 6 + 1], (2, 3, experts))
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert_valid(previous := balance.plan(first, slots, ep), experts)
        assert_valid(placement := balance.plan(second, slots, ep, previous, moves := seed % 5), experts)
    assert (placement.slot_to_expert != previous.slot_to_expert).sum(1).max() <= moves
    assert placement == balance.plan(second.tolist(), slots, ep, previous, moves)
    second[2, -1] = [np.nan, np.inf, -1][seed % 3]
    with pytest.raises(MoEJaxError, match=f"for expert {experts - 1} of layer 2"):
        balance.plan(second, slots, ep, previous)


def test_replanning_levels_new_loads_within_a_quarter_of_the_slots():
    old = balance.plan(skewed(0), 40, 8)
    new = balance.plan(skewed(1), 40, 8, old)
    assert (new.slot_to_expert != old.slot_to_expert).sum(1).max() <= 10
    assert balance.imbalance(skewed(0), old).max() < 1.03
    assert balance.imbalance(skewed(1), new).mean() < 1.04 < 1.2 < balance.imbalance(skewed(1), old).mean()


def test_a_layer_is_left_alone_when_there_is_little_or_nothing_to_gain():
    old = balance.plan(skewed(0), 40, 8)
    assert balance.plan(skewed(0) + 2, 40, 8, old) == old == balance.plan(np.zeros((6, 32)), 40, 8, old)


def test_twins_and_empty_slots_from_elsewhere_are_put_to_use():
    previous = Placement([[0, 0, 1, 2, 3, 0], [0, 1, -1, 2, 3, -1]], ep=2)
    assert_valid(balance.plan([[9, 1, 1, 1]] * 2, 6, 2, previous, max_moves=2), 4)


@pytest.mark.parametrize("kernels", backends_of("split"))
def test_the_split_levels_what_can_be_levelled(kernels):
    # Expert 0 is on ranks 0 and 1, and expert 3 on ranks 1 and 2: one chain. In the second layer rank 0 is past help.
    placement = Placement([[0, 1, 0, 3, 3, 2]] * 2, ep=3)
    slots = balance.split([[130, 20, 60, 90], [30, 150, 10, 20]], placement, kernels=kernels)
    assert slots.tolist() == [[80, 20, 50, 50, 40, 60], [0, 150, 30, 0, 20, 10]]


@pytest.mark.parametrize(("kernels", "even"), [("xla", False), ("interpret", False), ("xla", True)])
def test_the_split_keeps_every_token_with_its_expert(kernels, even):
    rng = np.random.default_rng(0)
    table = np.array([rng.permutation([*range(11), *rng.integers(-1, 4, 9)]) for _ in range(30)])
    counts = rng.integers(0, 10 ** rng.integers(0, 9, (30, 1)), (30, 11))
    slots = np.asarray(balance.split(counts, Placement(table, ep=5), even=even, kernels=kernels))
    assert slots.min() >= 0
    assert not slots[table < 0].any()
    np.testing.assert_array_equal(((table[..., None] == np.arange(11)) * slots[..., None]).sum(1), counts)


def test_an_even_split_ignores_the_ranks_loads():
    assert balance.split([7, 100, 0], Placement([0, 1, 0, 2], ep=2), even=True).tolist() == [[4, 100, 3, 0]]


def test_counts_decay():
    assert balance.accumulate(balance.accumulate(None, np.array([8, 0])), np.array([1, 1]), 0.5).tolist() == [5, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: balance.plan(np.ones(384), 288, 16), "288 cannot hold the 384 experts.*384, 400, 416"),
        (lambda: balance.plan(np.ones(32), 42, 8), "42 cannot be shared evenly.*32, 40, 48"),
        (lambda: balance.plan(np.ones(4), 10, 2), "more than ep = 2"),
        (lambda: balance.plan(np.ones((1, 2, 3)), 4, 2), r"shape \[layers, experts\]"),
        (lambda: balance.plan(np.ones(4), 6, 2, Placement([0, 1, 2, 3], 2)), "num_slots = 4, but the plan is for"),
        (lambda: Placement([[0, 1, 2, 3], [0, 1, 3, 3]], 2), "Layer 1 of the placement has no slot for expert 2"),
        (lambda: balance.split([1.5, 1], Placement([0, 1], 2)), "whole numbers"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(MoEJaxError, match=message):
        call()
