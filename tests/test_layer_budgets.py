"""What one layer of a published model may cost in the engine's steps, compiled for H100s with default options."""

import pytest

from benchmarks.layer_costs import layer_costs
from tests.helpers import extra

pytestmark = [pytest.mark.h100, pytest.mark.usefixtures("unpoisoned")]


@pytest.mark.parametrize(
    ("model", "layout", "exchange", "step", "launches", "glue_megabytes"),
    [
        ("qwen3-30b-a3b", "single", "auto", "decode", 14, 2),
        ("kimi-k2.5", "dep16", "auto", "decode", 29, 7),
        ("kimi-k2.5", "dep16", "auto", "prefill", 85, 1700),  # It lends, and filling the pool takes 1,190 MB.
        extra("kimi-k2.5", "dep16", "all_to_all", "prefill", 110, 500),
        ("glm-5", "dep32", "auto", "decode", 33, 7),
    ],
)
def test_launches_glue_and_loops(model, layout, exchange, step, launches, glue_megabytes):
    costs = layer_costs(model, {"layout": layout, "exchange": exchange}, step)
    print(costs)
    assert 6 <= costs.launches <= launches  # A layer has five matmuls in a row, and attention.
    assert costs.glue_megabytes <= glue_megabytes
    assert costs.dynamic_loops == 0
