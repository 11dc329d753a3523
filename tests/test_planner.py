"""Planning placements, and splitting tokens over them."""

import itertools

import numpy as np
import pytest

from moe_jax import MoEJaxError, balance
from moe_jax.balance import Placement, cost
from moe_jax.balance.planner import step_towards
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
    machines = {"ranks_per_machine": int(rng.choice([n for n in range(1, ep + 1) if ep % n == 0]))}
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert_valid(previous := balance.plan(first, slots, ep, **machines), experts)
        assert_valid(placement := balance.plan(second, slots, ep, previous, moves := seed % 5, **machines), experts)
    assert (placement.slot_to_expert != previous.slot_to_expert).sum(1).max() <= moves
    assert placement == balance.plan(second.tolist(), slots, ep, previous, moves, **machines)
    second[2, -1] = [np.nan, np.inf, -1][seed % 3]
    with pytest.raises(MoEJaxError, match=f"for expert {experts - 1} of layer 2"):
        balance.plan(second, slots, ep, previous)


def test_replanning_levels_new_loads_within_15_percent_of_the_slots():
    old = balance.plan(skewed(0), 40, 8)
    new = balance.plan(skewed(1), 40, 8, old)
    assert (new.slot_to_expert != old.slot_to_expert).sum(1).max() <= 6
    assert balance.imbalance(skewed(0), old).max() < 1.03
    assert balance.imbalance(skewed(1), new).mean() < 1.04 < 1.2 < balance.imbalance(skewed(1), old).mean()


def test_a_layer_is_left_alone_when_there_is_little_or_nothing_to_gain():
    old = balance.plan(skewed(0), 40, 8)
    assert balance.plan(skewed(0) + 2, 40, 8, old) == old == balance.plan(np.zeros((6, 32)), 40, 8, old)


def test_twins_and_empty_slots_from_elsewhere_are_put_to_use():
    previous = Placement([[0, 0, 1, 2, 3, 0], [0, 1, -1, 2, 3, -1]], ep=2)
    assert_valid(balance.plan([[9, 1, 1, 1]] * 2, 6, 2, previous, max_moves=2), 4)


def machines_of(row, expert, machines):
    return {slot * machines // len(row) for slot in np.flatnonzero(row == expert)}


def test_replicas_are_spread_over_machines():
    def share_spread(**options):
        rows = balance.plan(skewed(0), 48, 16, **options).slot_to_expert
        return np.mean([len(machines_of(row, e, 2)) == 2 for row in rows for e in range(32) if (row == e).sum() > 1])

    assert share_spread() < 0.6 < 0.95 < share_spread(ranks_per_machine=8)


@pytest.mark.parametrize(("slots", "ep"), [(32, 8), (48, 16)])
def test_a_replan_prefers_moves_inside_a_machine(slots, ep):
    old = balance.plan(skewed(0), slots, ep, ranks_per_machine=ep // 2)

    def crossings_and_imbalance(**options):
        new = balance.plan(skewed(1), slots, ep, old, **options)
        pairs = itertools.product(zip(old.slot_to_expert, new.slot_to_expert, strict=True), range(32))
        crossings = sum(len(machines_of(after, e, 2) - machines_of(before, e, 2)) for (before, after), e in pairs)
        return crossings, balance.imbalance(skewed(1), new).mean()

    (blind, best), (aware, imbalance) = crossings_and_imbalance(), crossings_and_imbalance(ranks_per_machine=ep // 2)
    assert aware < 0.7 * blind
    unchanged = balance.imbalance(skewed(1), old).mean()
    assert unchanged - imbalance > 0.8 * (unchanged - best)


def test_the_planners_closed_forms_equal_its_cost_worked_out_afresh():
    loads, ep, rng = np.random.default_rng(0).random(7), 4, np.random.default_rng(1)

    def terms(row):
        even, fixed, matrix, unspread = np.zeros(ep), np.zeros(ep), np.eye(ep), 0
        for expert, load in enumerate(loads):
            holds = (row.reshape(ep, -1) == expert).sum(1)
            even += load * holds / (copies := holds.sum())
            fixed += load * holds * (copies == 1)
            matrix += cost._CONDUCTANCE * load * (np.diag(holds) - np.outer(holds, holds) / copies)
            unspread += min(copies, 2) - len(machines_of(row, expert, 2))
        total = even @ np.linalg.solve(matrix, even) + cost._FIXED * fixed @ fixed + cost._SPREAD * unspread
        return total, np.linalg.det(matrix)

    def gain(row, changes):
        (before, old), (after, new) = terms(row), terms(np.array([changes.get(*each) for each in enumerate(row)]))
        return before - after + cost._JOINED * 2 * (new - old) / (new + old)

    network = cost.Network(np.array([[0, 1, 2, 0, 3, 4, 0, 5, 1, 3, 6, -1]]), loads[None], ep, 2)
    for _ in range(3):
        row, gains, slots = network.table[0], cost.Gains(network), np.arange(12)
        lone = [slot for slot in slots if row[slot] >= 0 and (row == row[slot]).sum() == 1]
        swaps = [(a, b) for a, b in itertools.permutations(lone, 2) if a // 3 != b // 3]
        for a, b in swaps:
            assert gains.of_swaps(slots[None])[0, a, b] == pytest.approx(gain(row, {a: row[b], b: row[a]}), abs=1e-6)
        found = gains.of_replacements(np.arange(7)[None], slots[None])[0]
        moves = [(e, s) for e in range(7) for s in slots if s not in lone and e not in row.reshape(ep, 3)[s // 3]]
        for expert, slot in moves:
            shortfall = gain(row, {slot: expert}) - found[expert, slot]
            share_a_rank = machines_of(row, expert, ep) & machines_of(row, row[slot], ep)
            assert -1e-9 < shortfall < (2 * cost._FIXED if share_a_rank else 1e-9)
        expert, slot = rng.choice(moves)
        network.swap(np.array([0]), *rng.choice(swaps)[:, None])
        if expert not in row.reshape(ep, 3)[slot // 3]:
            network.replace(np.array([0]), np.array([slot]), np.array([expert]))


@pytest.mark.parametrize("seed", range(30))
def test_a_move_goes_a_few_slots_at_a_time_and_every_expert_always_has_one(seed):
    rng, most = np.random.default_rng(seed), 2 + seed % 4
    experts = 12 - seed % 3 * 2
    row, target = random_table(rng, 2, experts, 12)
    while wrong := (row != target).sum():
        row, before = step_towards(row, target, 4, most), row
        assert set(row) >= set(range(experts))
        assert (row != before).sum() <= most
        assert (row != target).sum() <= wrong - min(wrong, max(1, most // 2))


def test_a_steps_moves_go_to_different_ranks():
    row, target = np.array([0, 3, 4, 1, 3, 4, 2, 3, 4]), np.array([0, 1, 2, 1, 0, 2, 2, 3, 4])
    assert (step_towards(row, target, 3, 2) != row).reshape(3, 3).sum(1).tolist() == [1, 1, 0]


def random_table(rng, layers, experts, slots):
    return np.array(
        [rng.permutation([*range(experts), *rng.integers(-1, experts, slots - experts)]) for _ in range(layers)]
    )


@pytest.mark.parametrize("kernels", backends_of("split"))
def test_whole_experts_are_dealt_about_as_evenly_as_by_brute_force(kernels):
    rng = np.random.default_rng(0)
    table = random_table(rng, 120, 10, 15)
    counts = rng.integers(1, 10 ** rng.integers(1, 9, (120, 1)), (120, 10))
    counts[40:] *= rng.random((80, 10)) < 0.6  # In the first 40 layers, every expert is active.
    slots = np.asarray(balance.split(counts, Placement(table, ep=5), whole=True, kernels=kernels))
    excess = []
    for row, count, dealt in zip(table, counts, slots, strict=True):
        assert sorted(zip(row[dealt > 0], dealt[dealt > 0], strict=True)) == [(e, n) for e, n in enumerate(count) if n]
        choices = itertools.product(*(machines_of(row, expert, 5) for expert in np.flatnonzero(count)))
        fewest = min(np.bincount(ranks).max() for ranks in choices)
        excess.append((dealt > 0).reshape(5, 3).sum(1).max() - fewest)
    assert not any(excess[:40])
    assert sum(excess) <= 4


def test_between_ranks_that_read_as_many_experts_a_whole_one_goes_to_the_fewer_tokens():
    slots = balance.split([[5, 9, 2], [5, 2, 9]], Placement([[0, 1, 0, 2]] * 2, ep=2), whole=True)
    assert slots.tolist() == [[0, 9, 5, 2], [5, 2, 0, 9]]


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
        (lambda: balance.split([1, 1], Placement([0, 1], 2), even=True, whole=True), "at most one"),
        (lambda: balance.plan(np.ones(8), 8, 4, ranks_per_machine=3), "3 must divide ep = 4. Choose from: 1, 2, 4"),
        (lambda: balance.plan(np.ones(8), 8, 4, ranks_per_machine=0), "ranks_per_machine must be"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(MoEJaxError, match=message):
        call()
