"""What one layer of a published model may cost in the engine's steps, compiled for H100s with default options."""

import pytest

from benchmarks.layer_costs import layer_costs

pytestmark = [pytest.mark.h100, pytest.mark.usefixtures("unpoisoned")]


@pytest.mark.parametrize(
    ("model", "layout", "step", "launches", "glue_megabytes"),
    [
        ("qwen3-30b-a3b", "single", "decode", 14, 2),
        ("kimi-k2.5", "dep16", "decode", 29, 7),
        ("kimi-k2.5", "dep16", "prefill", 110, 500),
        ("glm-5", "dep32", "decode", 33, 7),
    ],
)
def test_launches_glue_and_loops(model, layout, step, launches, glue_megabytes):
    costs = layer_costs(model, {"layout": layout}, step)
    print(costs)
    assert 6 <= costs.launches <= launches  # A layer has five matmuls in a row, and attention.
    assert costs.glue_megabytes <= glue_megabytes
    assert costs.dynamic_loops == 0
