"""The balance that the docs give, on the real Granite model's routing for three kinds of text."""

import itertools

import numpy as np
import pytest

from moe_jax import balance
from moe_jax.balance.statistics import replay
from tests.helpers import FIXTURES

STEPS = {int(size): counts.astype(int) for size, counts in np.load(FIXTURES / "granite-1b/routing.npz").items()}
LOADS, LATER = STEPS[512][:, :8].sum(1), STEPS[512][:, 8:]


@pytest.mark.parametrize(("ep", "slots", "fresh", "replanned"), [(8, 40, 1.011, 1.019), (16, 48, 1.042, 1.050)])
def test_large_steps_are_level_and_a_replan_moves_at_most_15_percent(ep, slots, fresh, replanned):
    def imbalance(placement, text):
        tokens = replay(LATER[text], placement, ["level"] * 8).sum(3)
        return (tokens.max(2) / tokens.mean(2)).mean()

    plans = [balance.plan(loads, slots, ep) for loads in LOADS]
    assert max(imbalance(placement, text) for text, placement in enumerate(plans)) <= fresh
    for old, text in itertools.permutations(range(3), 2):
        new = balance.plan(LOADS[text], slots, ep, plans[old])
        assert imbalance(new, text) <= replanned
        assert (new.slot_to_expert != plans[old].slot_to_expert).mean(1).max() <= 0.15


@pytest.mark.parametrize("text", range(3))
def test_in_small_steps_the_busiest_rank_reads_fewer_experts_than_with_no_balancer(text):
    placement = balance.plan(LOADS[text], 40, 8)
    for size, most in ((2, 0.87), (4, 0.89), (16, 1.02)):
        counts = STEPS[size][text]
        dealt = replay(counts, placement, ["whole"] * len(counts))
        plain, balanced = ((x.reshape(*x.shape[:2], 8, -1) > 0).sum(3).max(2).mean() for x in (counts, dealt))
        assert balanced <= most * plain
